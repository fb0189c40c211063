"""Picks the job that the user asked for, or lists the jobs so that they can choose."""

import os
import shlex
from collections import Counter
from pathlib import Path

from rankwise.core.errors import MixedJobsError, RankwiseError
from rankwise.core.text import count, numbered
from rankwise.pipeline.jobs import JobFiles

_MOST_LISTED = 20


def choose_job(jobs: list[JobFiles], number: int | None, *, label: str, shown: dict[Path, str], flag: str) -> JobFiles:
    """The job with this number, counted from 1, or the only job.

    The rest is for messages: what to call the user's paths, what to call each file, and the option that takes a number.
    """
    if number is not None:
        if not 1 <= number <= len(jobs):
            raise RankwiseError(f"There is no job {number}: {label} holds {count(len(jobs), 'job')}, counted from 1.")
        return jobs[number - 1]
    if len(jobs) == 1:
        return jobs[0]
    lines = [f"{label} holds {len(jobs)} different jobs. Choose one:", *_choices(jobs, shown, flag)]
    files = tuple(tuple(shown[trace.path] for trace in job.traces) for job in jobs)
    raise MixedJobsError("\n".join(lines), files)


def _choices(jobs: list[JobFiles], shown: dict[Path, str], flag: str) -> list[str]:
    jobs_under: Counter[Path] = Counter()
    for job in jobs:
        jobs_under.update({folder for trace in job.traces for folder in trace.path.parents})
    lines = [
        f"  {flag} {number}  {_whereabouts(job, jobs_under, shown)} ({_describe(job)})"
        for number, job in enumerate(jobs[:_MOST_LISTED], 1)
    ]
    if len(jobs) > _MOST_LISTED:
        lines.append(f"  and {len(jobs) - _MOST_LISTED:,} more")
    lines.append(f"Add that {flag} option, or name that job's files or folder alone.")
    if sum(trace.rank is None for job in jobs for trace in job.traces) > 1:
        lines.append("Some traces state no rank. If they are one job's, put it in their names, as in rank3.json.")
    return lines


def _whereabouts(job: JobFiles, jobs_under: Counter[Path], shown: dict[Path, str]) -> str:
    """A path that holds this job alone, ready to paste into a shell, or else the job's first file."""
    paths = [trace.path for trace in job.traces]
    first = shown[paths[0]]
    if len({path.is_absolute() for path in paths}) == 1:  # a mix of absolute and relative paths has no common path
        common = Path(os.path.commonpath(paths))
        if len(paths) == 1 or jobs_under[common] == 1:
            # The name that is shown may be a URL, so what lies below the common path is cut from its end.
            chars_below = len(str(paths[0])) - len(str(common))
            return shlex.quote(first[: len(first) - chars_below])
    return f"{first} and {count(len(paths) - 1, 'more file')}"


def _describe(job: JobFiles) -> str:
    ranks = {trace.rank for trace in job.traces if trace.rank is not None}
    marked = [trace.summary.steps for trace in job.traces if trace.summary.steps.marked]
    step_numbers = {number for steps in marked for number in steps.number.tolist()}
    ranks_text = f"{numbered('rank', ranks)} of {job.world_size}" if ranks else "no rank"
    steps_text = numbered("step", step_numbers) if step_numbers else "no steps"
    return f"{ranks_text}, {steps_text}"
