"""Times `rankwise analyze` against Holistic Trace Analysis on one job: whole processes, in turns, with no cache.

    python -m benchmarks.speed [TRACES] [--hta-python PYTHON]

Target: 16 times as fast as HTA. docs/performance.md says how to make its two jobs, of which one has stacks.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HTA = ("holistictraceanalysis==0.5.0", "pandas<3")
RANKWISE = str(Path(sys.executable).with_name("rankwise"))
SIMULATE = (
    "import sys, tests.simulator as s; s.write_traces(s.Job(8, layers=60, steps=40), sys.argv[1], s.Style('none'))"
)


def measure(command: list[str]) -> tuple[float, float]:
    """Seconds, and the peak memory of the largest process in MB."""
    with tempfile.TemporaryFile() as errors:
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - began, status
        if status:
            errors.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{errors.read().decode()[-2000:]}")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def install_hta(folder: Path) -> str:
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin" / "pip", "install", "--quiet", *HTA], check=True)
    return str(folder / "bin" / "python")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="?", help="a folder of one job's traces; default: a simulated 8-rank job")
    parser.add_argument("--hta-python", help=f"a Python with {' and '.join(HTA)}; default: install them")
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        traces = options.traces or f"{scratch}/job"
        if not options.traces:
            subprocess.run([sys.executable, "-c", SIMULATE, traces], check=True)
        python = options.hta_python or install_hta(Path(scratch, "hta"))
        commands = {
            "HTA": [python, str(Path(__file__).with_name("hta_peer.py")), traces],
            "rankwise analyze": [RANKWISE, "analyze", traces, "--json", "--no-cache"],
            "rankwise --help": [RANKWISE, "--help"],
        }
        turns = [[measure(command) for command in commands.values()] for _ in range(options.turns)]
    seconds = [statistics.median(run[0] for run in runs) for runs in zip(*turns, strict=True)]
    print("| Command | Seconds, median | Largest process, MB |\n|---|---|---|")
    for name, median, runs in zip(commands, seconds, zip(*turns, strict=True), strict=True):
        print(f"| {name} | {median:.2f} | {max(run[1] for run in runs):.0f} |")
    print(f"\nrankwise is {seconds[0] / seconds[1]:.1f} times as fast as HTA, on {os.cpu_count()} cores.")


if __name__ == "__main__":
    main()
