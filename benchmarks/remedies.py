"""Each remedy's predicted gain beside its measured one, on two gloo ranks.

python -m benchmarks.remedies [--rounds 3] [NAME...]
"""

import argparse
import statistics
import tempfile

import rankwise
from tests import remedy_jobs as jobs
from tests.ranks import run_ranks

CASES = {
    "tutorial": (jobs.llama, {}),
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


def analysed(job, fixed, options):
    with tempfile.TemporaryDirectory() as folder:
        run_ranks(jobs.record, 2, job, fixed, folder, 12, options)
        return rankwise.analyze(f"{folder}/traces", cache=False, workers=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in options.names:
        job, sizes = CASES[name]
        rounds = []
        for _ in range(options.rounds):
            before, after = analysed(job, False, sizes), analysed(job, True, sizes)
            bounds = [each.remedy.gain_us for each in before.findings if each.remedy and each.remedy.upper_bound]
            predicted = before.combined_gain_us or sum(bounds)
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
