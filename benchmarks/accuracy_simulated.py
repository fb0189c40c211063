"""How often `analyze` is right on simulated jobs, and how close its gains come to a rerun without the fault.

    python -m benchmarks.accuracy_simulated [--faulty 760] [--healthy 280] [--first-seed 910000]

Targets: the first finding is right in 97% of jobs, and in 90% of the worst family of faults. No fault that costs 5%
or more gets an all-clear, and no innocent rank or healthy job is blamed. The gain's error is at most 0.5% of the step
at the median, and 2% at p90.
"""

import argparse
import gc
import tempfile
from concurrent.futures import ProcessPoolExecutor

from benchmarks.scoring import Outcome, outcome_of, report
from tests.simulator import write_traces
from tests.simulator.cases import faulty_case, healthy_case


def run(seed: int, faulty: bool) -> Outcome:
    gc.collect()
    gc.disable()  # collections would walk the simulator's many tasks, and double its time
    case = faulty_case(seed) if faulty else healthy_case(seed)
    with tempfile.TemporaryDirectory() as folder:
        return outcome_of(f"seed {seed}", case, write_traces(case.job, folder, case.style))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faulty", type=int, default=760)
    parser.add_argument("--healthy", type=int, default=280)
    parser.add_argument("--first-seed", type=int, default=910_000, help="tune on seeds below that only")
    options = parser.parse_args()
    faulty = [True] * options.faulty + [False] * options.healthy
    with ProcessPoolExecutor() as pool:
        report(list(pool.map(run, range(options.first_seed, options.first_seed + len(faulty)), faulty)))


if __name__ == "__main__":
    main()
