"""Whether a job gets the same answer from Nsight Systems as from PyTorch's profiler, and what reading each costs.

python -m benchmarks.trace_formats agreement [--jobs 190]
python -m benchmarks.trace_formats speed

Target: the same verdict and gain from each.
"""

import argparse
import gc
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.scale import analyse
from tests.analysis.test_trace_formats import assert_same_answer
from tests.simulator import Job, Style, write_traces
from tests.simulator.cases import faulty_case, healthy_case
from tests.simulator.nsight import write_exports

FIRST_SEED = 950_000


def difference(seed: int) -> str | None:
    """One job in five is healthy. Half have an export for each host, and half for each rank."""
    gc.collect()
    gc.disable()
    case = faulty_case(seed) if seed % 5 else healthy_case(seed)
    with tempfile.TemporaryDirectory() as folder:
        try:
            assert_same_answer(case.job, case.style, Path(folder), by_rank=seed % 2)
        except AssertionError as error:
            line = error.__traceback__.tb_next.tb_lineno
            return f"seed {seed}, {case.family}, {case.layout}: differs at line {line}"
    return None


def agreement(jobs: int) -> None:
    with ProcessPoolExecutor() as pool:
        differences = list(filter(None, pool.map(difference, range(FIRST_SEED, FIRST_SEED + jobs))))
    print(*differences, f"{jobs - len(differences)} of {jobs} jobs get the same answer", sep="\n")


def write_both(folder: Path) -> None:
    gc.disable()
    job = Job(dp=4, tp=2, layers=48, steps=40, ranks_per_host=8)
    write_traces(job, folder / "Kineto", Style())
    write_exports(job, folder / "Nsight", Style())


def speed() -> None:
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(1) as pool:  # so that this process stays small
            pool.submit(write_both, Path(folder)).result()
        for traces in sorted(Path(folder).iterdir()):
            best = min((analyse(traces, "--no-cache") for _ in range(3)), key=lambda run: run.seconds)
            size_mb = sum(path.stat().st_size for path in traces.iterdir()) / 1e6
            print(f"{traces.name}, {size_mb:.0f} MB on disk: {best.seconds:.1f} s and {best.megabytes:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("agreement", "speed"))
    parser.add_argument("--jobs", type=int, default=190)
    options = parser.parse_args()
    agreement(options.jobs) if options.what == "agreement" else speed()
