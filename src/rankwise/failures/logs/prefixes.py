"""Splits a line into what launchers and loggers put before it, and its message."""

import re
from typing import NamedTuple

_MONTHS = b"Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split()
_PREFIX = re.compile(
    rb"""[ \t]*(?:
      \[?(?:\d{4}[-/])(?P<date>\d\d[-/]\d\d)[T ](?P<time>\d\d:\d\d:\d\d)(?:[.,](?P<fraction>\d+))?
        (?:Z|[+-]\d\d:?\d\d)?(?:(?P<shard>(?:\ (?:DP|PP|TP|EP|ATTN_CP|MOE_DP)\d{1,5})+)\]|\]?:?)  # or SGLang's
    | \[(?P<bare_shard>(?:(?:DP|PP|TP|EP)\d{1,5}\ ?)+)\]
    | (?P<american_date>\d\d/\d\d)/\d{4}\ (?P<american_time>\d\d:\d\d:\d\d)(?=\ -\ )  # Hugging Face's scripts
    | \[\w{1,20}\](?=\ \d{4}-\d\d-\d\d\ )                                # a program's name before the time
    | \[?[EFIW](?P<glog_date>\d{3,4})\ (?P<glog_time>\d\d:\d\d:\d\d)\.(?P<glog_fraction>\d+)[^\]]{0,200}\]
    | \[?(?:[A-Z][a-z]{2}\ )?(?P<month>"""
    + b"|".join(_MONTHS)
    + rb""")\ +(?P<day>\d\d?)
        \ (?P<time_of_day>\d\d:\d\d:\d\d)(?:\ \d{4}\]?)?                    # dmesg -T and syslog
    | [^\[\]]{0,200}\[[\d:]+(?:<[\d:?]+)?,[^\]]{0,200}(?:it/s|s/it)[^\]]{0,200}\]  # tqdm
    | \[[EFIW]\ \w+\.cpp:\d+\]
    | \[(?:rank|Rank|RANK)\ ?(?P<rank>\d{1,7})\]:?                      # PyTorch
    | \[\d+,(?P<mpi>\d{1,7})\]\ ?<std(?:out|err)>:                      # mpirun --tag-output
    | \[(?:default|trainer|worker)(?P<local>\d{1,4})\]:                 # torchrun --tee
    | (?P<task>\d{1,7}):(?=\ |$)                                        # srun --label
    | \((?P<process>[\w.= -]{1,60}pid=\d+[^)]{0,80})\)                  # Ray and vLLM
    | \[pod/[^\]]{1,200}\] | \[\ *\d+\.\d{6}\] | std(?:out|err)\ [FP]\b # kubectl, dmesg, containerd
    | (?:[\w.-]{1,60}-\d+\ +|[a-z][\w.-]{1,60}\ {2,})\|(?=\ )           # docker compose
    | (?:[\w-]{1,60}\d|\d{1,3}(?:\.\d{1,3}){3}):(?=\ )                  # pdsh
    | \#\d+\ \d+\.\d+(?=\ )                                             # docker build
    | \#\#\[error\]
    )""",
    re.VERBOSE,
)
_GH_COLUMNS = re.compile(rb"[^\t]{1,200}\t[^\t]{1,200}\t(?:\xef\xbb\xbf)?(?=\d{4}-\d\d-\d\dT)")  # gh run view --log
_OWN_RANK = re.compile(rb"\[(?:PG[^\]]{0,120} )?Rank (\d{1,7})\]")
_OTHER_GROUP = re.compile(rb"\[PG (?:ID )?[1-9]")


_LEVEL = rb"(?:DEBUG|INFO|WARN(?:ING)?|ERROR|CRITICAL|FATAL)"
_LOGGER = re.compile(
    rb"""[ \t]*(?:
      LEVEL\ (?P<date>\d\d-\d\d)\ (?P<time>\d\d:\d\d:\d\d)(?:\.(?P<fraction>\d+))?\ \[?[\w./-]{1,200}:\d+\]  # vLLM
    | LEVEL:(?:[\w.]{1,200}:|\ {2,})                                     # logging's default, and uvicorn's
    | \[LEVEL\|[\w.]{1,200}:\d+\]\ [\d-]{10}\ [\d:,]{8,12}\ >>            # transformers
    | (?:\[[^\]]{1,200}\]\ ?){0,2}\[LEVEL\ *\]                            # DeepSpeed's and Hydra's
        (?:\ ?\[[a-z_][\w.]{0,200}(?<![0-9])(?::\d+[\w:<>]{0,200})?\])?(?:\ -(?=\ ))?
    )""".replace(b"LEVEL", _LEVEL),
    re.VERBOSE,
)
# What formats like `%(asctime)s - %(name)s - %(levelname)s - ` put after the time.
_AFTER_TIME = re.compile(
    rb"""[ \t]*(?:[-|]\ )?(?:[\w.:]{1,200}\ +(?:[-|]\ )?){0,2}?LEVEL\b(?!:\S)\ *(?:[|:]|-(?!-))?
    (?:\ *(?:\[[\w.:]{1,200}\]|[\w.:<>]{1,200}(?<!Error:)\ +(?:--?|\|)(?=\ )|[a-z_][a-z\d_.]{0,200}:(?=\ ))){0,2}
    """.replace(b"LEVEL", _LEVEL),
    re.VERBOSE,
)
_SHARD = re.compile(rb"(DP|PP|TP|rank=)(\d{1,7})")
_ENGINE = re.compile(rb"Engine|Worker|\bTP\d|\b(?:core|engine|worker_base|multiproc_executor)\.py:\d")


class Writer(NamedTuple):
    """The process that printed a line, as far as its launcher tells."""

    rank: int | None = None
    local_rank: int | None = None
    process: bytes | None = None


class SplitLine(NamedTuple):
    message: bytes
    logged: bytes  # the message with what a logger put before it, such as its level
    writer: Writer
    rank: int | None  # the writer's, or else the one that the line itself gives
    time: tuple[int, int, float] | None  # month, day and second
    is_from_engine: bool  # a server's engine or a worker wrote it, and not a client or a front end


def split(line: bytes) -> SplitLine:
    found: dict[str, bytes] = {}
    position = columns.end() if b"\t" in line and (columns := _GH_COLUMNS.match(line)) else 0
    logged_at, follows_time = None, False
    while True:
        if not (prefix := _PREFIX.match(line, position)):
            prefix = _LOGGER.match(line, position) or (_AFTER_TIME.match(line, position) if follows_time else None)
            if not prefix:
                break
            logged_at = position if logged_at is None else logged_at
        groups = {name: text for name, text in prefix.groupdict().items() if text}
        # The times that CI services add, with a T in them, are followed by whatever a program printed.
        follows_time = "american_time" in groups or ("time" in groups and line[prefix.start("time") - 1] == ord(" "))
        found |= groups
        position = prefix.end()
    message = line[position:].strip()
    # With torchrun under srun, a task is a host.
    labelled = None if "local" in found else found.get("mpi") or found.get("task")
    writer = Writer(_number(found.get("rank") or labelled), _number(found.get("local")), found.get("process"))
    # A watchdog's own rank counts within its group.
    own = None if _OTHER_GROUP.search(message, 0, 300) else _OWN_RANK.search(message, 0, 300)
    rank = _number(found.get("rank") or (own and own[1]) or _rank_of_shard(found) or labelled)
    logged = message if logged_at is None else line[logged_at:].strip()
    return SplitLine(message, logged, writer, rank, _time(found), bool(_ENGINE.search(line, 0, position)))


def _number(digits: bytes | None) -> int | None:
    return int(digits) if digits else None


def _rank_of_shard(found: dict[str, bytes]) -> bytes | None:
    """A server's worker is named by its place in each dimension. That is its rank only if the others are 0."""
    places = dict(_SHARD.findall(found.get("shard") or found.get("bare_shard") or found.get("process") or b""))
    if b"rank=" in places:
        return places[b"rank="]
    is_first_replica = "process" not in found or places.get(b"DP", b"0") == b"0"  # SGLang counts TP through DP
    return places.get(b"TP") if is_first_replica and places.get(b"PP", b"0") == b"0" else None


def _time(found: dict[str, bytes]) -> tuple[int, int, float] | None:
    if "month" in found:
        date = b"%d%02d" % (_MONTHS.index(found["month"]) + 1, int(found["day"]))
        found = {"date": date, "time": found["time_of_day"]}
    if "american_date" in found and int(found["american_date"][:2]) <= 12:
        found = {"date": found["american_date"], "time": found["american_time"]}
    style = "" if "time" in found else "glog_"
    if f"{style}time" not in found:
        return None
    day = int(found[f"{style}date"].translate(None, b"-/"))
    hours, minutes, seconds = map(int, found[f"{style}time"].split(b":"))
    return (
        day // 100,
        day % 100,
        hours * 3600 + minutes * 60 + seconds + float(b"0." + found.get(f"{style}fraction", b"0")),
    )
