"""Numbers, ranks and names as a person would write them."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence

_COLOURS = re.compile(rb"\x1b(?:\[[0-9;?]{0,40}[@-~]|\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\)|\(B)")
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.1f}"


def duration(us: float) -> str:
    if abs(us) >= 1e6:
        return f"{us / 1e6:.2f} s"
    return f"{_figure(us / 1e3)} ms" if abs(us) >= 1e3 else f"{_figure(us)} us"


def seconds(time_s: float) -> str:
    """For times that may be hours."""
    if time_s < 120:
        return duration(time_s * 1e6)
    return f"{time_s / 60:.0f} min" if time_s < 7200 else f"{time_s / 3600:,.1f} h"


def size(size_bytes: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size_bytes >= scale:
            return f"{_figure(size_bytes / scale)} {unit}"
    return f"{size_bytes:.0f} B"


def rate(gb_per_s: float) -> str:
    return f"{gb_per_s:,.{0 if gb_per_s >= 100 else 2 if gb_per_s >= 0.1 else 4}f}"


def dimensions(shape: Sequence[object]) -> str:
    """`15360x4096`, or `[3 tensors]` for a list of shapes."""
    return f"[{count(len(shape), 'tensor')}]" if shape and isinstance(shape[0], tuple) else "x".join(map(str, shape))


def percent(share: float) -> str:
    return f"{share:.0%}" if abs(share) >= 0.0995 else f"{share:.1%}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def a_step(kind: str | None) -> str:
    """`a step`, `a decode step`, `an evaluation step`."""
    return f"{'an' if kind[0] in 'aeio' else 'a'} {kind} step" if kind else "a step"


def listing(items: Sequence[str], most: int = 6) -> str:
    """`a, b and c`, or `a, b and 5 more`."""
    shown = [*items[: most - 1], f"{len(items) - most + 1:,} more"] if len(items) > most else list(items)
    return " and ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """`rank 2`, `ranks 6 and 7`, `steps 0-3 and 8`."""
    ordered = sorted(set(numbers))
    runs: list[list[int]] = []
    for number in ordered:
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    words = [word for run in runs for word in ([f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run))]
    if len(words) > 8:
        return f"{len(ordered):,} {noun}s ({', '.join(words[:6])}, ...)"
    return f"{noun}{'' if len(ordered) == 1 else 's'} {listing(words, 8)}"


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def printable(text: str) -> str:
    """Text from a file, with nothing left in it that a terminal would act on."""
    return _UNPRINTABLE.sub("?", text)


def without_colours(text: bytes) -> bytes:
    """A log has few different codes, and replacing each is several times quicker than a pattern."""
    for _ in range(6):
        if (at := text.find(b"\x1b")) < 0:
            return text
        if not (code := _COLOURS.match(text, at)):
            break
        text = text.replace(code[0], b"")
    return _COLOURS.sub(b"", text)


def inert(cell: str) -> str:
    """For CSV. A spreadsheet would run a cell that begins like a formula, and a terminal act on an escape."""
    cell = _UNPRINTABLE.sub(lambda found: found[0] if found[0] in "\t\n" else ascii(found[0])[1:-1], cell)
    return "'" + cell if cell.lstrip(" ").startswith(tuple("=+-@\t\n")) else cell


def name_matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """Tests whether a name holds any of the patterns, in any case. Only `*` and `?` are special."""
    glob = re.compile("|".join(fnmatch.translate(f"*{each.replace('[', '[[]')}*") for each in patterns), re.IGNORECASE)
    return lambda name: bool(glob.match(name))


def short_name(name: str, most: int = 60) -> str:
    """An event's name without the C++ that surrounds it."""
    plain = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    plain = plain.removeprefix("autograd::engine::evaluate_function: ")
    if len(plain) > most:
        plain = plain.replace("at::native::", "")
    return printable(plain if len(plain) <= most else plain[: most - 3] + "...")
