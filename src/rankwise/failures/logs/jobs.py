"""Sorts logs into the jobs that wrote them, by their names, the ids in them, their times and their ranks."""

import re
from collections.abc import Container
from dataclasses import dataclass
from itertools import takewhile
from pathlib import PurePath

from rankwise.core.confidence import Confidence
from rankwise.failures.logs.across_ranks import infer
from rankwise.failures.logs.matches import Log, rank_in_path
from rankwise.failures.logs.rules import RuleRole

ONE_FAILURE_S = 86_400  # logs may be in different time zones
_TOGETHER_S = 1800  # the default timeout of most frameworks
_RECENT_JOBS = 64  # in order of name, a job's logs lie together

_ID_IN_NAME = re.compile(
    r"slurm-(\d+_\d+)\.out|(?<![a-z])(?:slurm|job|run|exp|trial|version)[-_]?(?:id[-_=]?)?(\d+|[a-z](?![a-z\d]))|\.[oe](\d+)$"
)
_ID_IN_LINE = re.compile(r"(?:\*\*\* (?:JOB|STEP) |StepId=|step for job )(\d+)")
_ATTEMPT = re.compile(r"/attempt_(\d+)/")  # torchrun's, which starts every rank afresh
_LONG_NUMBER = re.compile(r"(?<!\d)(?!20\d\d(?:[01]\d[0-3]\d)?(?!\d))\d{4,}")  # and no year or date
# Words for one part of a job, with the number that may follow.
_PART = re.compile(
    r"(?<![a-z])(?:(?:local_?)?rank|node|nid|host|worker|master|head|task|proc|pid|attempt|launcher|agent|torchrun|"
    r"server|client|engine|std(?:out|err)|nccl)(?:log)?(?![a-z])[-_=.]?\d*"
)
_ENDINGS = re.compile(r"(?:[._-](?:log|txt|out|err|stdout|stderr|gz|zst))+$")
_SMALL_DIFFERENCE = re.compile(r"(?<!\d)\d{1,3}(?!\d)|(?<=[-_])[a-z](?![a-z\d])")
_HOST_LOG = re.compile(r"dmesg|syslog|journal|kern\.log|(?:^|/)messages[^/]*$")


@dataclass
class _Job:
    """Its names are those of its first log."""

    logs: list[Log]
    ids: dict[str, str]  # by where they were found
    attempt: list[str]
    long_numbers: frozenset[str]
    is_part: bool  # its path has a word for one
    stem: str
    series: str  # the stem without the words, numbers and letters that name a part of a job
    folder: str
    place: str  # likewise, the folder
    is_named: bool  # the user named the file, and not a folder that holds it
    is_a_hosts: bool  # it is the kernel's, and may span many jobs
    ranks: set[int]
    time_s: float | None
    has_failed: bool
    has_cause: bool

    def add(self, other: "_Job") -> None:
        self.logs += other.logs
        self.ids |= other.ids
        self.ranks |= other.ranks
        self.time_s = other.time_s if self.time_s is None else self.time_s
        self.has_failed |= other.has_failed
        self.has_cause |= other.has_cause


def into_jobs(logs: list[Log], named: Container[str]) -> list[list[Log]]:
    jobs: list[_Job] = []
    by_id: dict[str, _Job] = {}
    # The folders that all share, whatever their names, tell nothing.
    levels = zip(*(PurePath(log.name).parent.parts for log in logs), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    singly = [_alone(log, shared, log.name in named) for log in sorted(logs, key=lambda log: log.name)]
    of_hosts = [alone for alone in singly if alone.is_a_hosts]
    for alone in (alone for alone in singly if not alone.is_a_hosts):
        job = next((by_id[id_] for id_ in alone.ids.values() if id_ in by_id and _agree(alone, by_id[id_])), None)
        job = job or next((job for job in reversed(jobs[-_RECENT_JOBS:]) if _are_one(alone, job)), None)
        if job:
            job.add(alone)
        else:
            jobs.append(job := alone)
        by_id |= dict.fromkeys(alone.ids.values(), job)
    # A file with no failure and no id may be anything, such as a job's settings.
    known = [
        job
        for job in jobs
        if job.has_failed or job.ids or (job.long_numbers and job.logs[0].name.endswith((".out", ".err")))
    ]
    if len(known) < 2:
        return [logs]
    for alone in of_hosts:
        beside = [job for job in known if job.place == alone.place and _agree(alone, job)]
        if len(beside) == 1:
            beside[0].add(alone)
        elif alone.has_failed:
            known.append(alone)
    return [job.logs for job in known]


def _is_a_hosts(log: Log) -> bool:
    is_from_kernel = bool(log.lines) and all("NVRM: " in line.match.line for line in log.lines)
    return is_from_kernel or bool(_HOST_LOG.search(PurePath(log.name).name.lower()))


def _alone(log: Log, shared_folders: int, is_named: bool) -> _Job:
    path = PurePath("/", *PurePath(log.name.lower()).parts[shared_folders:])
    stem, folder = _ENDINGS.sub("", path.name), str(path.parent).rstrip("/")
    ids = {}
    if named := _ID_IN_NAME.findall(str(path)):
        ids["name"] = " ".join("".join(groups) for groups in named)
    if told := next(filter(None, (_ID_IN_LINE.search(line.match.line) for line in log.lines)), None):
        ids["slurm"] = told[1]
    ranks = {
        line.hit.parts.rank for line in log.lines if line.hit.parts.time or line.match.role is not RuleRole.SUMMARY
    }
    times = [line.time_s for line in log.lines if line.time_s is not None]
    inference = infer([log], log.lines)
    return _Job(
        logs=[log],
        ids=ids,
        attempt=_ATTEMPT.findall(str(path)),
        is_part=bool(_PART.search(str(path))),
        long_numbers=frozenset(_LONG_NUMBER.findall(_PART.sub("", path.name))),
        stem=stem,
        series=_without_parts(stem),
        folder=folder,
        place=_without_parts(folder),
        is_named=is_named,
        is_a_hosts=_is_a_hosts(log),
        ranks={rank for rank in (*ranks, rank_in_path(log.name)) if rank is not None},
        time_s=max(times, default=None),
        has_failed=bool(log.lines),
        has_cause=any(line.match.role is RuleRole.CAUSE for line in log.lines)
        or (inference is not None and inference.confidence is Confidence.HIGH),
    )


def _without_parts(name: str) -> str:
    return re.sub(r"[-_. ]", "", _SMALL_DIFFERENCE.sub("", _PART.sub("", name))).rstrip("/")


def _agree(one: _Job, other: _Job) -> bool:
    """Whether they may be one job, by their ids and times."""
    if one.attempt and other.attempt and one.attempt != other.attempt:
        return False
    if any(one.ids[kind] != other.ids[kind] for kind in one.ids.keys() & other.ids.keys()):
        return False
    return one.time_s is None or other.time_s is None or abs(one.time_s - other.time_s) <= ONE_FAILURE_S


def _are_one(one: _Job, other: _Job) -> bool:
    if not _agree(one, other):
        return False
    if one.folder == other.folder and (one.stem == other.stem or one.long_numbers & other.long_numbers):
        return True
    places = sorted((one.place + "/", other.place + "/"), key=len)
    is_alike = places[1].startswith(places[0]) and (one.series == other.series or not (one.series and other.series))
    if one.ranks & other.ranks:  # a rank fails in only one log, unless a launcher's log repeats its lines
        folders = sorted((one.folder + "/", other.folder + "/"), key=len)
        return is_alike and folders[1].startswith(folders[0]) and not (one.series and other.series)
    has_two_causes = one.has_cause and other.has_cause
    if is_alike and has_two_causes:
        is_by_host = (one.is_part and other.is_part) or not (one.series and other.series) or (one.ranks and other.ranks)
        return bool(is_by_host) and not (one.long_numbers and other.long_numbers)
    if is_alike:
        return not (one.long_numbers and other.long_numbers) or bool(one.ranks and other.ranks)
    # Hosts may have any names. Then one log has the cause, and the others what followed from it.
    if one.is_named and other.is_named:
        return not has_two_causes
    if one.time_s is None or other.time_s is None or not (one.ranks and other.ranks):
        return False
    return abs(one.time_s - other.time_s) <= _TOGETHER_S and not has_two_causes
