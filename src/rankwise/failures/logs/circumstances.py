"""Advice for lines whose meaning depends on what else the logs show."""

import re

from msgspec.structs import replace

from rankwise.failures.logs.across_ranks import first_collective_failed_for_all
from rankwise.failures.logs.matches import Log, MatchedLine, number_in
from rankwise.failures.logs.opening import read_opening
from rankwise.failures.logs.rules import Retry, Rule

_FIRST_COLLECTIVES = 20  # setting up a model takes a few
_UNANSWERED = re.compile(r"with (?:error |status=)(?:12\b|IBV_WC_RETRY_EXC_ERR)")  # the other end never answered
_ON_ROCE = (
    "The job's first transfer failed, so suspect the settings before the hardware. On RoCE, NCCL_IB_GID_INDEX most "
    "often names a GID that cannot reach the other hosts: choose a RoCE v2 one from show_gids, and test it with "
    "ib_write_bw."
)
_ON_INFINIBAND = (
    "The job's first transfer failed, so suspect the settings before the hardware. Check that NCCL_IB_HCA names ports "
    "that reach each other, and on RoCE also NCCL_IB_GID_INDEX. Test them with ib_write_bw."
)
_FIRST_COLLECTIVE = (
    "Every rank here reached the job's first collective, and none finished it, so suspect the path between the GPUs. "
    "Try NCCL_P2P_DISABLE=1 with NCCL_DEBUG=INFO, and run rankwise doctor, which checks ACS and the IOMMU."
)
_NOT_SHARED = (
    "Several ranks lack the file, and rank 0 does not say so. If rank 0 writes it, put it on storage that every host "
    "sees, and have the others wait for it at a barrier."
)


def in_its_circumstances(chosen: MatchedLine, logs: list[Log], lines: list[MatchedLine], rules: list[Rule]) -> Rule:
    """The chosen line's rule, or one that fits better."""
    rule, text = chosen.rule, chosen.match.line
    if rule.name == "network_fault" and _UNANSWERED.search(text) and _was_starting(chosen, logs, lines):
        uses_roce = "localGid" in text or any(log.scan.opening.uses_roce for log in logs)
        return replace(rule, retry=Retry.UNLIKELY, advice=_ON_ROCE if uses_roce else _ON_INFINIBAND)
    if rule.name in ("collective_timeout", "unfilled_result") and first_collective_failed_for_all(lines):
        return replace(rule, advice=_FIRST_COLLECTIVE)
    if rule.name == "driver" and b"Error 802" in chosen.hit.before:  # PyTorch only warns of that
        return replace(rule, advice=next(other.advice for other in rules if other.name == "fabric_manager"))
    if rule.name == "exception" and text.startswith("FileNotFoundError"):
        ranks = {line.match.rank for line in lines if line.match.line == text}
        if len(ranks) > 1 and not ranks & {0, None}:
            return replace(rule, advice=_NOT_SHARED)
    return rule


def _was_starting(chosen: MatchedLine, logs: list[Log], lines: list[MatchedLine]) -> bool:
    """The logs must show NCCL's start, or they may be just the end of a long run's."""
    openings = [read_opening(chosen.hit.before), *(log.scan.opening for log in logs)]
    last_seq = max(number_in(line.match.captures, "seq") or 0 for line in lines)
    if last_seq > _FIRST_COLLECTIVES or any(opening.shows_progress for opening in openings):
        return False
    return last_seq > 0 or any(opening.shows_nccl_starting for opening in openings)
