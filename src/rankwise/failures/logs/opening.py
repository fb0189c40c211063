"""What the start of a log tells about its job. None of it is a failure, so no rule is about it."""

from typing import NamedTuple

import re2

_BYTES = 256 << 10
_MOST_MATCHES = 200


def _compiled(pattern: bytes) -> "re2._Regexp":
    options = re2.Options()
    options.encoding = options.Encoding.LATIN1
    return re2.compile(pattern, options)


_WORLD_SIZE = _compiled(rb"(?i)(?:\b(?:dist_)?world[_ ]size[=: ]+|NCCL INFO .* nranks |MEMBER: \d+/)(\d{1,7})\b")
_NCCL_STARTS = _compiled(rb"NCCL INFO (?:Bootstrap|NET/IB : Using|.* Init COMPLETE)|(?m:^NCCL version )")
_ROCE = _compiled(rb"/RoCE|localGid ")
_PROGRESS = _compiled(
    rb"(?i)\bloss\b\W{1,4}\d|\b(?:step|epoch|iter|iteration)\W{1,8}[1-9]|(?:token|sample)s?/s|\" 200 OK"
    rb"|\[(?:\d+:\d\d|[1-9]\d):\d\d<"  # a progress bar that has run for ten minutes
)


class Opening(NamedTuple):
    world_size: int = 0  # where it is told
    shows_nccl_starting: bool = False
    uses_roce: bool = False
    shows_progress: bool = False  # that the job had trained or served


def read_opening(text: bytes) -> Opening:
    text = text[:_BYTES]
    sizes = [int(found[1]) for found, _ in zip(_WORLD_SIZE.finditer(text), range(_MOST_MATCHES), strict=False)]
    return Opening(
        world_size=max(sizes, default=0),
        shows_nccl_starting=bool(_NCCL_STARTS.search(text)),
        uses_roce=bool(_ROCE.search(text)),
        shows_progress=bool(_PROGRESS.search(text)),
    )
