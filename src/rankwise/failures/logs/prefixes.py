"""Splits a line into what launchers and loggers put before it, and its message."""

import re
from typing import NamedTuple

_MONTHS = b"Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split()
_PREFIX = re.compile(
    rb"""[ \t]*(?:
      \[?(?:\d{4}[-/])(?P<date>\d\d[-/]\d\d)[T ](?P<time>\d\d:\d\d:\d\d)(?:[.,](?P<fraction>\d+))?
        (?:Z|[+-]\d\d:?\d\d)?\]?:?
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
    | \([\w. ]{1,60}pid=\d+[^)]{0,80}\)                                 # Ray and vLLM
    | \[pod/[^\]]{1,200}\] | \[\ *\d+\.\d{6}\] | std(?:out|err)\ [FP]\b # kubectl, dmesg, containerd
    | [\w.-]{1,60}-\d+\ +\|(?=\ )                                       # docker compose
    | (?:[\w-]{1,60}\d|\d{1,3}(?:\.\d{1,3}){3}):(?=\ )                  # pdsh
    | \#\d+\ \d+\.\d+(?=\ )                                             # docker build
    | \#\#\[error\]
    )""",
    re.VERBOSE,
)
_GH_COLUMNS = re.compile(rb"[^\t]{1,200}\t[^\t]{1,200}\t(?:\xef\xbb\xbf)?(?=\d{4}-\d\d-\d\dT)")  # gh run view --log
_OWN_RANK = re.compile(rb"\[(?:PG[^\]]{0,120} )?Rank (\d{1,7})\]")
_OTHER_GROUP = re.compile(rb"\[PG (?:ID )?[1-9]")


class SplitLine(NamedTuple):
    message: bytes
    rank: int | None
    local_rank: int | None
    time: tuple[int, int, float] | None  # month, day and second


def split(line: bytes) -> SplitLine:
    found: dict[str, bytes] = {}
    position = columns.end() if b"\t" in line and (columns := _GH_COLUMNS.match(line)) else 0
    while prefix := _PREFIX.match(line, position):
        found.update((name, text) for name, text in prefix.groupdict().items() if text)
        position = prefix.end()
    message = line[position:].strip()
    # A watchdog's own rank counts within its group. With torchrun under srun, a task is a host.
    own = None if _OTHER_GROUP.search(message, 0, 300) else _OWN_RANK.search(message, 0, 300)
    labelled = None if "local" in found else found.get("mpi") or found.get("task")
    rank = found.get("rank") or (own and own[1]) or labelled
    return SplitLine(
        message, int(rank) if rank else None, int(found["local"]) if "local" in found else None, _time(found)
    )


def _time(found: dict[str, bytes]) -> tuple[int, int, float] | None:
    if "month" in found:
        date = b"%d%02d" % (_MONTHS.index(found["month"]) + 1, int(found["day"]))
        found = {"date": date, "time": found["time_of_day"]}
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
