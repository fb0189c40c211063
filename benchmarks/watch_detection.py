"""How soon `watch` detects, and how often it is wrong, on simulated records with heavy-tailed noise.

    python -m benchmarks.watch_detection [FIRST_SEED]

Targets: a lasting slowdown of 10% within 5 steps and its start within 3; a stall that recurs and costs 2% by its third
time; under 1 false alert in 100,000 healthy steps.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from rankwise.live.follower import Follower
from tests.step_logs import Fault, Run, simulate, write

NOISES = {
    "steady": Run(jitter=0.005, spikes=0.005, wander=0.003),
    "usual": Run(),
    "rough": Run(jitter=0.025, spikes=0.03, wander=0.01),
}
PHASES = ("loader", "before_forward", "forward", "backward", "optimizer")
TRIALS, HEALTHY_RUNS, HEALTHY_STEPS = 200, 100, 10_000


def alerts_in(run):
    with tempfile.TemporaryDirectory() as folder:
        write(run, Path(folder))
        follower = Follower(Path(folder))
        follower.finish()
        return [found.alert for found in follower.story.found()]


def varied(noise, seed):
    rng = np.random.default_rng(seed)
    return rng, replace(noise, ranks=int(rng.choice([2, 4, 8, 32])), step_s=float(rng.choice([0.1, 1])), seed=seed)


def slowdowns(noise, seeds):
    """The slowdown is a tenth of the healthy run's median step."""
    delays, errors, raised = [], [], 0
    for seed in seeds:
        rng, run = varied(noise, seed)
        start = int(rng.integers(50, 400))
        ranks = ... if rng.random() < 0.3 else [int(rng.integers(run.ranks))]
        # One rank is usually a little ahead of the slowest, and must make that up first.
        fault = Fault(str(rng.choice(PHASES)), 0.1 * run.step_s, range(start, start + 300), ranks)
        fault = calibrated(replace(run, steps=start + 300), fault)
        alerts = alerts_in(replace(run, steps=start + 300, faults=(fault,)))
        alert = min(alerts, key=lambda alert: abs(alert.step - start), default=None)
        raised += len(alerts) == 1
        delays.append(alert.detected_step - start + 1 if alert else np.inf)
        errors.append(abs(alert.step - start) if alert else np.inf)
    delays, errors = np.array(delays), np.array(errors)
    return (
        f"one alert {raised / len(seeds):.1%}, within 5 steps {(delays <= 5).mean():.1%} "
        f"(median {np.median(delays):.0f}), start within 3 {(errors <= 3).mean():.1%}"
    )


def calibrated(run, fault):
    """The fault, with the size that makes the median step a tenth longer."""

    def median_s(*faults):
        return np.median(np.diff(simulate(replace(run, faults=faults), 1)["end_ns"][fault.steps.start :, 0])) / 1e9

    healthy_s = median_s()
    return replace(fault, seconds=fault.seconds + 1.1 * healthy_s - median_s(fault))


def stalls(noise, seeds):
    times = {}
    for seed in seeds:
        rng, run = varied(noise, seed)
        period, first = int(rng.choice([10, 20, 50, 100, 500])), int(rng.integers(50, 400))
        steps = range(first, first + 8 * period, period)
        size_s = 0.02 / 0.98 * period * run.step_s * (1 + 3 * run.jitter)  # the slowest rank sets the pace
        phase = str(rng.choice([*PHASES, "gc", "save"]))
        fault = Fault(phase, size_s, steps, [int(rng.integers(run.ranks))])
        alerts = alerts_in(replace(run, steps=steps.stop, faults=(fault,)))
        seen = [
            alert.detected_step for alert in alerts if alert.kind == "periodic_stall" and alert.detected_step >= first
        ]
        times.setdefault(period, []).append((seen[0] - first) // period + 1 if seen else np.inf)
    every = np.concatenate(list(times.values()))
    by_period = ", ".join(f"{period}: {np.mean(np.array(times[period]) <= 3):.0%}" for period in sorted(times))
    return (
        f"by the third time {(every <= 3).mean():.1%} (by period: {by_period}), by the eighth {(every <= 8).mean():.1%}"
    )


def false_alerts(noise, seeds):
    kinds = [
        alert.kind.value for seed in seeds for alert in alerts_in(replace(varied(noise, seed)[1], steps=HEALTHY_STEPS))
    ]
    return f"{len(kinds)} in {len(seeds) * HEALTHY_STEPS:,} steps {sorted(set(kinds)) or ''}"


def main():
    first = int(sys.argv[1]) if len(sys.argv) > 1 else 0
    for name, noise in NOISES.items():
        print(f"{name} noise")
        print("  slowdown of 10%:", slowdowns(noise, range(first, first + TRIALS)))
        print("  stall of 2%:    ", stalls(noise, range(first, first + TRIALS)))
        print("  false alerts:   ", false_alerts(noise, range(first, first + HEALTHY_RUNS)), flush=True)


if __name__ == "__main__":
    main()
