"""Each remedy's predicted gain beside its measured one, on two gloo ranks.

    python -m benchmarks.remedies [--rounds 3] [NAME...]

Target: a prediction within a fifth of the measured gain.
"""

import argparse
import shutil
import statistics
import tempfile

import rankwise
from tests import remedy_jobs as jobs
from tests.manual import ROOT, shell
from tests.ranks import run_ranks

CASES = {
    "llama": (jobs.llama, {}),
    "small_vocabulary": (jobs.llama, {"vocabulary": 2048, "layers": 1}),
    "large_vocabulary": (jobs.llama, {"vocabulary": 32_000, "width": 128, "layers": 2, "rows": 16}),
    "hugging_face": (jobs.hugging_face, {}),
    "norms": (jobs.norms, {}),
    "bias_adds": (jobs.bias_adds, {}),
    "moments": (jobs.moments, {}),
    "early_reductions": (jobs.early_reductions, {}),
    "garbage": (jobs.garbage, {}),
    "checkpoints": (jobs.checkpoints, {}),
}


def analysed(name, fixed):
    with tempfile.TemporaryDirectory() as folder:
        if name == "tutorial":
            shutil.copytree(ROOT / "examples/llama", folder, dirs_exist_ok=True)
            record = "rankwise record -- torchrun --standalone --nproc-per-node 2 train.py"
            shell("git apply advice.patch; " * fixed + record, folder)
        else:
            job, sizes = CASES[name]
            run_ranks(jobs.record, 2, job, fixed, folder, 12, sizes)
        return rankwise.analyze(f"{folder}/traces", cache=False, workers=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["tutorial", *CASES])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in options.names:
        rounds = []
        for _ in range(options.rounds):
            before, after = analysed(name, False), analysed(name, True)
            bounds = [each.remedy.gain_us for each in before.findings if each.remedy and each.remedy.upper_bound]
            predicted = sum(bounds) or before.combined_gain_us
            rounds.append((before.step_us, predicted, before.step_us - after.step_us))
        step, predicted, measured = (statistics.median(column) / 1000 for column in zip(*rounds, strict=True))
        ratios = ", ".join(f"{each[1] / each[2]:.2f}" for each in rounds)
        print(
            f"{name}: step {step:.1f} ms, {'at most' if bounds else 'predicted'} {predicted:.1f}, "
            f"measured {measured:.1f}; predicted over measured by round: {ratios}",
            flush=True,
        )


if __name__ == "__main__":
    main()
