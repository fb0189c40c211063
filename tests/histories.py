"""Stores with planted histories, and a git repository to go with them."""

import csv
import os
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from rankwise import history


def noisy(*levels, seed=0, noise=0.005):
    """`(level, length), ...`"""
    values = np.concatenate([np.full(length, float(level)) for level, length in levels])
    return (values * (1 + noise * np.random.default_rng(seed).normal(size=len(values)))).tolist()


def plant(series, first=0, store=None, **options):
    """Values by `model` or `model/metric`, for the commits c0, c1, ... None is no result."""
    with tempfile.NamedTemporaryFile("w", suffix=".csv", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["model", "metric", "value", "commit", "time"])
        for name, values in series.items():
            model, metric = (
                name.rsplit("/", 1) if name.rpartition("/")[2].isidentifier() and "/" in name else (name, "latency_ms")
            )
            rows = [(at, value) for at, value in enumerate(values, first) if value is not None]
            writer.writerows([model, metric, value, f"c{at}", 1_700_000_000 + 3600 * at] for at, value in rows)
        file.flush()
        added = history.add(file.name, store, **{"branch": "main"} | options)
    assert added.problems == ()


def rows(sql, store=None):
    return [tuple(each.values()) for each in history.query(sql, store).to_pylist()]


def write(name, text):
    Path(name).write_text(text, "utf-8")
    return name


def git(*arguments):
    """Every commit has the same time, as after a rebase."""
    who = {
        f"GIT_{role}_{part}": value
        for role in ("AUTHOR", "COMMITTER")
        for part, value in (("NAME", "test"), ("EMAIL", "test@example.com"), ("DATE", "2026-01-01T00:00:00Z"))
    }
    return subprocess.run(
        ["git", *arguments], env=os.environ | who, check=True, capture_output=True, text=True
    ).stdout.strip()


def commit(message):
    git("commit", "--allow-empty", "-m", message)
    return git("rev-parse", "HEAD")


@contextmanager
def serving(*options):
    command = [sys.executable, "-m", "rankwise", "history", "serve", "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.kill()


def ask(address, data=None, **headers):
    try:
        with urllib.request.urlopen(urllib.request.Request(address, data, headers)) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
