"""Reads files of results and hands each to a store or a server."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext

from rankwise.core.compression import Opener, whole_text
from rankwise.core.credentials import is_secret
from rankwise.core.errors import RankwiseError
from rankwise.core.text import count, listing
from rankwise.history.importers.recognise import UnknownFormatError, read_results
from rankwise.history.importers.record import FAILED
from rankwise.history.origin import Setting, with_commits
from rankwise.history.results import SCHEMA, Added, AddedFile, Problem
from rankwise.history.storage.rows import Batch, to_batch
from rankwise.inputs.discover import discover

MOST_BYTES = 256 << 20
# Takes a batch, its setting, and the file's name and text. Returns whether it was new.
Keep = Callable[[Batch, Setting, str, bytes], bool]


def described(batch: Batch, name: str, format: str, new: bool) -> AddedFile:
    failures = batch.table["status"].to_pylist().count(FAILED)
    commits = tuple(filter(None, batch.table["commit"].unique().to_pylist()))
    return AddedFile(name, format, len(batch.table), failures, new, commits)


def problems_of(batch: Batch, name: str) -> list[Problem]:
    repeats = Counter(batch.problems).items()
    return [
        Problem(name, line, f"{name}, line {line}: {text}{f' ({times} times)' * (times > 1)}.")
        for (line, text), times in repeats
    ]


def add_files(names: list[str], setting: Setting, keep: Keep) -> Added:
    files, problems, warnings = [], list[Problem](), list[str]()
    for name, opener, named in _openers(names, problems, warnings):
        try:
            data = whole_text(opener, name, MOST_BYTES)
            reading = read_results(data, name)
        except RankwiseError as error:
            # A folder holds logs and the like, too.
            if isinstance(error, UnknownFormatError) and not named and not name.lower().endswith((".json", ".csv")):
                warnings.append(f"{name} holds no results, and is passed over.")
            else:
                problems.append(Problem(name, None, str(error)))
            continue
        own = with_commits(setting, (each.commit for each in reading.results))
        batch = to_batch(reading, own, name)
        repeats = len(batch.table) - len(batch.table.group_by(["series", "commit", "time", "run"]).aggregate([]))
        if repeats and reading.format in ("CSV", "PyTorch v3"):
            warnings.append(
                f"In {name}, a series is repeated in {count(repeats, 'row')}, which count as attempts. If they are of "
                "different settings, name those: in a CSV, with headings that begin with param_."
            )
        warnings += [f"In {name}, {note}." for note in reading.notes]
        params = {pair for result in reading.results for pair in result.params.items()}
        if secrets := sorted({param for param, value in params if is_secret(param, value)}):
            warnings.append(f"In {name}, {listing(secrets)} may hold a credential, and is left out.")
        problems += problems_of(batch, name)
        if len(batch.table):
            files.append(described(batch, name, reading.format, keep(batch, own, name, data)))
    if not files and not problems:
        raise RankwiseError(f"There are no results in {listing(names, 3)}. Check that the benchmark ran.")
    if any(not each.commits for each in files):
        warnings.append(
            "The commit is unknown, so each file stands for one. Run this in the repository, or give --commit."
        )
    if sum(each.format == "rankwise analyze" for each in files) > 1 and "model" not in setting.labels:
        warnings.append("The analyses count as runs of one job. If they are of different jobs, add each with --model.")
    new, old = (sum(each.results for each in files if each.new is which) for which in (True, False))
    sentences = [f"Added {count(new, 'result')}." if new else "Nothing was added."]
    sentences += [f"The store had {count(old, 'result')} already."] * bool(old)
    sentences += [f"Some input was left out, for {count(len(problems), 'problem')}."] * bool(problems and files)
    return Added(SCHEMA, " ".join(sentences), new, tuple(files), tuple(problems), tuple(warnings))


def _openers(names: list[str], problems: list[Problem], warnings: list[str]) -> Iterator[tuple[str, Opener, bool]]:
    if not names:
        raise RankwiseError("No results were given. Name files, a folder or a glob.")
    for name in names:
        if name == "-":
            yield "stdin", lambda: nullcontext(sys.stdin.buffer), True
            continue
        try:
            sources, unlisted = discover([name], "results")
        except RankwiseError as error:
            problems.append(Problem(name, None, str(error)))
            continue
        warnings += unlisted
        yield from ((each.name, each.open, len(sources) == 1) for each in sources)
