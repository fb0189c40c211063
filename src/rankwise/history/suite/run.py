"""Runs a suite's jobs one after another. Every attempt leaves a record, whether or not it finished."""

import glob
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from rankwise.core.errors import RankwiseError
from rankwise.core.files import reason_of
from rankwise.core.text import count, listing
from rankwise.failures.logs.api import logs
from rankwise.failures.logs.rules import Retry
from rankwise.history.adding import add_files
from rankwise.history.importers.record import FAILED, OK, SKIPPED
from rankwise.history.origin import Setting
from rankwise.history.results import SCHEMA, Added, Outcome, SuiteRun
from rankwise.history.storage.rows import digest
from rankwise.history.storage.store import Location
from rankwise.history.suite.plan import SuiteJob, filled, unfit
from rankwise.history.suite.processes import run_command
from rankwise.history.uploads import keeper
from rankwise.node import inventory

_WORDS = {
    "ok": "passed",
    "failed": "failed",
    "timeout": "timed out",
    "interrupted": "interrupted",
    "not_run": "not run",
    "unfit": "unfit for this machine",
}


@dataclass(frozen=True)
class SuiteRunner:
    setting: Setting
    store: Location
    server: str | None
    folder: Path  # for logs and outputs
    report: Callable[[Outcome], None]

    def run(self, jobs: list[SuiteJob], fail_fast: bool) -> SuiteRun:
        machine, outcomes, stopped = inventory(), list[Outcome](), ""
        keeper(self.store, self.server)  # fails now, and not after the first job
        for job in jobs:
            if reason := unfit(job, machine):
                outcome = Outcome(job.id, "unfit", reason=reason)
            elif stopped:
                self._record(job, SKIPPED, stopped)
                outcome = Outcome(job.id, "not_run", reason=stopped)
            else:
                outcome = self._run(job)
                if outcome.status == "interrupted" or (fail_fast and outcome.status != OK):
                    stopped = f"the suite stopped at {job.id}"
            outcomes.append(outcome)
            self.report(outcome)
        counts = Counter(each.status for each in outcomes)
        verdict = (
            f"{count(len(jobs), 'job')}: "
            f"{listing([f'{counts[key]} {word}' for key, word in _WORDS.items() if counts[key]])}."
        )
        return SuiteRun(SCHEMA, verdict, counts.keys() <= {OK, "unfit"}, tuple(outcomes))

    def _run(self, job: SuiteJob) -> Outcome:
        for attempt in range(1, job.retries + 2):
            folder = self._folder(job, str(attempt))
            began = time.monotonic()
            outcome, transient = self._attempt(job, folder)
            outcome = replace(outcome, attempts=attempt, log=str(folder / "log.txt"))
            outcome = replace(outcome, seconds=outcome.seconds or round(time.monotonic() - began, 3))
            # A log's line may name other hosts, so only its class is stored.
            self._record(
                job, OK if outcome.status == OK else FAILED, outcome.reason.partition(": ")[0], outcome.seconds
            )
            if not transient:
                break
        return outcome

    def _folder(self, job: SuiteJob, name: str) -> Path:
        folder = self.folder / f"{re.sub(r'[^A-Za-z0-9_-]+', '_', job.id)[:100]}-{digest(job.id, 6)}" / name
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise RankwiseError(f"Cannot make {folder}: {error.strerror}. Choose another place with --logs.") from None
        return folder

    def _attempt(self, job: SuiteJob, folder: Path) -> tuple[Outcome, bool]:
        """Also says whether another try may pass."""
        log, output = folder / "log.txt", (folder / "output").absolute()
        values = job.values | {"output": str(output), "python": sys.executable}
        environment = os.environ | {name: filled(text, values) for name, text in job.env.items()}
        environment["RANKWISE_OUTPUT"] = str(output)
        command = [filled(each, values) for each in job.command]
        pattern = filled(job.results, {name: glob.escape(value) for name, value in values.items()})
        before, began = _matches(pattern), time.monotonic()
        try:
            status = run_command(command, environment, job.timeout_s, log)
        except KeyboardInterrupt:
            return Outcome(job.id, "interrupted", reason="interrupted"), False
        except (OSError, ValueError) as error:
            return Outcome(job.id, FAILED, reason=f"it did not start: {command[0]}: {reason_of(error)}"), False
        seconds = round(time.monotonic() - began, 3)
        written = [name for name, stamp in _matches(pattern).items() if before.get(name) != stamp]
        promised = job.results != "{output}" or any("{output}" in each for each in job.command)
        if status != 0 or (promised and not written):
            missing = Outcome(job.id, FAILED, reason=f"no results: it wrote nothing to {pattern}"), False
            outcome, transient = missing if status == 0 else _failure(job, status, log)
            return replace(outcome, results=self._add(job, written).added if written else 0), transient
        # With no file, it may have printed its results. If not, its time is the result.
        added = self._add(job, written or [str(log)])
        if added.problems and (written or added.files):
            reason = f"bad results: {added.problems[0].message}"
            return Outcome(job.id, FAILED, results=added.added, reason=reason), False
        failures = sum(each.failures for each in added.files)
        reason = f"{failures:,} of its results are failures" * bool(failures)
        return Outcome(job.id, OK, seconds=seconds, results=added.added, reason=reason), False

    def _add(self, job: SuiteJob, files: list[str]) -> Added:
        labels = {"suite": job.suite} | job.values | self.setting.labels
        setting = msgspec.structs.replace(self.setting, labels=labels, model=job.benchmark)
        return add_files(files, setting, keeper(self.store, self.server))

    def _record(self, job: SuiteJob, status: str, text: str, seconds: float | None = None) -> None:
        """As a v3 file, which a store and a server both take."""
        info = {"unit": "s", "better": "lower", "status": status, "message": text}
        record = {
            "timestamp": datetime.now(UTC).isoformat(),
            "metric": {"name": "wall_time", "benchmark_values": [seconds], "extra_info": info},
        }
        path = self._folder(job, "") / "wall_time.json"
        path.write_bytes(msgspec.json.encode(record))
        if problems := self._add(job, [str(path)]).problems:
            raise RankwiseError(problems[0].message)


def _matches(pattern: str) -> dict[str, int]:
    """With their times, so that a file from an earlier job is not taken for this one's."""
    return {name: Path(name).stat().st_mtime_ns for name in sorted(glob.glob(pattern, recursive=True))}  # noqa: PTH207


def _failure(job: SuiteJob, status: int | None, log: Path) -> tuple[Outcome, bool]:
    reason = (
        f"timeout after {job.timeout_s:g} s"
        if status is None
        else f"signal {-status}"
        if status < 0
        else f"exit status {status}"
    )
    transient = False
    with suppress(RankwiseError):
        found = logs(log)
        transient = found.retry is Retry.LIKELY
        # What a job says as it is ended is no cause of its being late.
        if found.cause and (status is not None or transient):
            reason += f", {found.cause.rule.replace('_', ' ')}: {found.cause.line[:200]}"
    return Outcome(job.id, "timeout" if status is None else FAILED, reason=reason), transient
