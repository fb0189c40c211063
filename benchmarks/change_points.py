"""Change detection beside ruptures' Binseg and Apache Otava, on labelled and on simulated series.

    pip install ruptures apache-otava
    python -m benchmarks.change_points FOLDER_OF_LABELLED_SERIES

A labelled series is a JSON file with `values`, and `labels` that give each labeller's indices.

Targets: a mean F1 no more than 0.02 under Binseg's. On every kind of noise, alarms in at most 1.5% of steady series,
and 95% of the shifts of 3 deviations found.
"""

import argparse
import json
import math
import time
from pathlib import Path

import numpy as np

from rankwise.history.detect.changes import change_points

MARGIN = 5


def binseg(values):
    import ruptures

    standard = (values - values.mean()) / (values.std() or 1)
    return ruptures.Binseg(model="l2").fit(standard).predict(pen=3 * math.log(len(values)))[:-1]


def otava(values):
    from otava.series import Metric, Series

    series = Series("series", None, list(range(len(values))), {"value": Metric(1, 1.0)}, {"value": list(values)}, {})
    return [each.index for each in series.analyze().change_points["value"]]


def f1(labels, found):
    """As van den Burg and Williams define it (arXiv:2003.06222): index 0 counts, and a find serves one label."""

    def hits(true):
        left, count = {0, *found}, 0
        for index in sorted(true):
            if near := sorted((abs(index - each), each) for each in left if abs(index - each) <= MARGIN):
                left.remove(near[0][1])
                count += 1
        return count

    sets = [{0, *each} for each in labels]
    precision = hits(set().union(*sets)) / len({0, *found})
    recall = np.mean([hits(each) / len(each) for each in sets])
    return 2 * precision * recall / (precision + recall)


def spiked(random, length):
    spikes = (random.random(length) < 0.02) * random.uniform(10, 50, length) * random.choice([-1, 1], length)
    return random.normal(size=length) + spikes


def wandering(random, length):
    values = random.normal(size=length)
    for at in range(1, length):
        values[at] += 0.5 * values[at - 1]
    return values * math.sqrt(0.75)


NOISES = {
    "normal": lambda random, length: random.normal(size=length),
    "2% spikes": spiked,
    "Student's t, 3": lambda random, length: random.standard_t(3, length) / math.sqrt(3),
    "log-normal": lambda random, length: random.lognormal(size=length) / 2.161,
    "two values, even": lambda random, length: 2.0 * (random.random(length) < 0.5),
    "two modes, 10%": lambda random, length: (random.random(length) < 0.1) / 0.3 + random.normal(0, 0.05, length),
    "autocorrelated, 0.5": wandering,
}


def simulated(detect, noise, trials, seed):
    """The shares of steady series with an alarm, of shifts found, and of those found beside one 100 times as large."""
    random, counts, places = np.random.default_rng(seed), np.zeros(3), np.arange(200)
    for _ in range(trials):
        counts[0] += bool(detect(100 + noise(random, 200)))
        at = int(random.integers(20, 181))
        shift = 3 * random.choice([-1, 1]) * (places >= at)
        huge = 300 * (places >= random.choice([each for each in range(20, 181) if abs(each - at) >= 20]))
        for column, signal in ((1, shift), (2, shift + huge)):
            counts[column] += any(abs(each - at) <= MARGIN for each in detect(100 + noise(random, 200) + signal))
    return counts / trials


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--trials", type=int, default=2000, help="for rankwise; the slower peers get a twentieth")
    parser.add_argument("--seed", type=int, default=2026)
    parser.add_argument("--alone", action="store_true", help="without the peers")
    options = parser.parse_args()
    labelled = [json.loads(path.read_text()) for path in sorted(options.folder.rglob("*.json"))]
    for detect in (change_points,) if options.alone else (change_points, binseg, otava):
        scores, began = [], time.perf_counter()
        for each in labelled:
            values = np.array(each["values"], float)
            known = np.flatnonzero(np.isfinite(values))
            scores.append(f1(each["labels"].values(), known[detect(values[known])].tolist()))
        print(f"{detect.__name__}: mean F1 {np.mean(scores):.3f} on {len(scores)}, {time.perf_counter() - began:.2f} s")
        for name, noise in NOISES.items():
            trials = options.trials if detect is change_points else options.trials // 20
            alarms, found, beside = simulated(detect, noise, trials, options.seed)
            print(
                f"  {name:20} alarms {alarms:6.1%}   found {found:6.1%}   beside a huge one {beside:6.1%}", flush=True
            )


if __name__ == "__main__":
    main()
