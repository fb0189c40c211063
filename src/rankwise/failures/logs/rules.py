"""The rules that recognise a line, in order."""

from collections.abc import Iterable
from enum import StrEnum
from functools import lru_cache
from importlib.resources import as_file, files
from typing import Annotated, Any

import msgspec
import re2

from rankwise.core.errors import RankwiseError
from rankwise.core.toml import read_toml
from rankwise.failures.logs.prefixes import SplitLine

VERSION = 1
MOST_RULES = 1000


class RuleRole(StrEnum):
    """From the best explanation to the worst."""

    CAUSE = "cause"
    SYMPTOM = "symptom"  # follows from a failure elsewhere
    SUMMARY = "summary"  # only says that something failed
    IGNORE = "ignore"


class Retry(StrEnum):
    LIKELY = "likely"
    ELSEWHERE = "elsewhere"  # on other hardware
    UNLIKELY = "unlikely"
    UNKNOWN = "unknown"


class Rule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: Annotated[str, msgspec.Meta(min_length=1)]
    pattern: str
    category: str = "other"
    role: RuleRole = RuleRole.CAUSE
    retry: Retry | bool = Retry.UNKNOWN
    advice: str = ""
    last: bool = False  # take its last line in a file, since a program may log such errors and go on
    traceback: bool = False  # its line opens a traceback, and the exception that ends that is the one to take
    every_rank: bool = False  # keep its line of every rank, however many there are

    @property
    def outlook(self) -> Retry:
        return self.retry if isinstance(self.retry, Retry) else Retry.LIKELY if self.retry else Retry.UNLIKELY


class _File(msgspec.Struct, forbid_unknown_fields=True):
    rule: list[Rule]
    version: int = VERSION


def _options() -> Any:
    """RE2 takes linear time whatever the pattern. Latin-1 lets it match any bytes."""
    options = re2.Options()
    options.encoding = options.Encoding.LATIN1
    options.log_errors = False
    options.never_nl = True
    options.max_mem = 128 << 20
    return options


def read_rules(name: str) -> list[Rule]:
    keys = Rule.__struct_fields__
    help = f"It must hold [[rule]] tables, whose keys are {', '.join(keys)}."
    parsed = read_toml(name, _File, VERSION, (*keys, *_File.__struct_fields__), help)
    if len(parsed.rule) > MOST_RULES:
        raise RankwiseError(f"{name} has over {MOST_RULES:,} rules. Join like ones with |.")
    for rule in parsed.rule:
        try:
            matches_nothing = re2.compile(rule.pattern.encode(), _options()).search(b"")
        except re2.error as error:
            problem = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error
            raise RankwiseError(
                f"{name}: the pattern of rule {rule.name!r} is wrong: {problem}. "
                "Patterns are RE2's, with no look-around."
            ) from None
        if matches_nothing:
            raise RankwiseError(f"{name}: the pattern of rule {rule.name!r} matches an empty line. Make it stricter.")
    return parsed.rule


def built_in_rules() -> list[Rule]:
    with as_file(files(__package__).joinpath("rules.toml")) as path:
        return read_rules(str(path))


class RuleSet:
    def __init__(self, rules: Iterable[Rule]) -> None:
        self.rules = list(rules)
        self._each = [re2.compile(rule.pattern.encode(), _options()) for rule in self.rules]
        self._all = re2.Set.SearchSet(_options())
        for rule in self.rules:
            self._all.Add(rule.pattern.encode())
        self._all.Compile()
        self.finder = lru_cache(maxsize=32)(self._finder)

    def first_match(self, message: bytes) -> int | None:
        return min(self._all.Match(message) or (), default=None)

    def match(self, parts: SplitLine) -> tuple[int | None, SplitLine]:
        """A rule may match the message alone, or with its logger's prefix, which is then left on it."""
        index = self.first_match(parts.message)
        if parts.logged is not parts.message:
            logged = self.first_match(parts.logged)
            if logged is not None and (index is None or logged < index):
                return logged, parts._replace(message=parts.logged)
        return index, parts

    def captures(self, index: int, message: bytes) -> dict[str, str]:
        found = self._each[index].search(message)  # none, for the end of a traceback
        groups = found.groupdict() if found else {}
        return {
            name.decode() if isinstance(name, bytes) else name: text.decode(errors="replace")
            for name, text in groups.items()
            if text
        }

    def _finder(self, without: frozenset[int]) -> Any:
        """One pattern for raw text that finds every line that a rule might match, once its prefixes are gone."""
        wanted = [
            rule for index, rule in enumerate(self.rules) if index not in without and rule.role is not RuleRole.IGNORE
        ]
        options = _options()
        options.never_capture = True
        return re2.compile("|".join(f"(?:{_unanchored(rule.pattern)})" for rule in wanted).encode() or rb"\z.", options)


def _unanchored(pattern: str) -> str:
    """Without its `^` and `$`, and with its groups unnamed, since rules share names."""
    pieces = re2.findall(
        r"(?s)\\Q.*?\\E|\\[pPx]\{[^}]*\}|\\.|\[\^?\]?(?:\[:\^?[a-z]+:\]|\\.|[^\]])*\]|\(\?P?<\w+>|.", pattern
    )
    changed = {"^": "(?:)", "$": "(?:)", r"\A": "(?:)", r"\z": "(?:)"}
    return "".join("(?:" if piece.startswith("(?") else changed.get(piece, piece) for piece in pieces)
