"""A check is a function that yields what it sees. The worst of that is its status."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from rankwise.core.text import capitalised
from rankwise.node.node import Node
from rankwise.node.results import NodeCheck, Status

FAIL, WARN, UNKNOWN, OK, SKIPPED = Status
Seen = Iterator[tuple[Status, str]]


class Definition(NamedTuple):
    id: str
    why: str
    fix: str
    look: Callable[[Node], Seen]

    def run(self, node: Node) -> NodeCheck:
        found = sorted(self.look(node), key=lambda each: list(Status).index(each[0]))
        status = found[0][0]
        # Beside a problem, what is fine is not worth a word.
        texts = [text for own, text in found if own is status or own not in (OK, SKIPPED)]
        seen = " ".join(
            (text if text.startswith(("nvidia-", "rocm-", "amd-")) else capitalised(text)).rstrip(".") + "."
            for text in dict.fromkeys(texts)
        )
        return NodeCheck(self.id, status, seen, self.why, self.fix)


def check(why: str, fix: str) -> Callable[[Callable[[Node], Seen]], Definition]:
    return lambda look: Definition(look.__name__, why, fix, look)
