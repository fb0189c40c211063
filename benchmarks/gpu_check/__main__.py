"""Runs the checks in order of worth, and rewrites result.json after each, so that whatever ends it leaves a result."""

import argparse
import json
import os
import platform
import sys
import time
import traceback
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from benchmarks.gpu_check import checks
from benchmarks.gpu_check.running import Context
from rankwise.core.files import atomic

TOTAL_S = 450  # which leaves room for start-up within 8 minutes
# Each with the seconds that are kept for it. It may also use whatever those before it left.
CHECKS = {
    "planted_fault": (checks.planted_fault, 130),
    "graph_capture": (checks.graph_capture, 50),
    "kernel_accuracy": (checks.kernel_accuracy, 80),
    "kernel_speed": (checks.kernel_speed, 80),
    "doctor": (checks.doctor, 20),
    "bench": (checks.bench, 25),
    "marked_tests": (checks.marked_tests, 65),
}


def installed(name):
    try:
        return version(name)
    except PackageNotFoundError:
        return None


def run_check(check, context):
    began, figures = time.monotonic(), {}
    try:
        problem = check(context, figures)
    except Exception:  # the figures so far are kept, and the next check runs
        problem = traceback.format_exc(limit=-2)[-4000:]
    status = "failed" if problem else "skipped" if "skipped" in figures else "passed"
    return {"status": status, "problem": problem, "seconds": round(time.monotonic() - began, 1), **figures}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where result.json, the traces and the logs go")
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    arguments = parser.parse_args()
    deadline, gpus = time.monotonic() + TOTAL_S, torch.cuda.device_count()
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")
    context = Context(arguments.folder.resolve(), "cuda" if gpus else "cpu", gpus)
    context.folder.mkdir(parents=True, exist_ok=True)
    result = {
        "schema": 1,
        "rehearsal": not gpus,
        "gpus": [torch.cuda.get_device_name(index) for index in range(gpus)],
        "versions": {
            "python": platform.python_version(),
            **{name: installed(name) for name in ("torch", "triton", "liger-kernel")},
        },
        "checks": {},
    }
    names = [name for name in CHECKS if name in arguments.only]
    for position, name in enumerate(names):
        context.name = name
        context.deadline = deadline - sum(CHECKS[later][1] for later in names[position + 1 :])
        result["checks"][name] = outcome = run_check(CHECKS[name][0], context)
        with atomic(context.folder / "result.json") as file:
            file.write(json.dumps(result, indent=1).encode())
        print(f"{name}: {outcome['status']} in {outcome['seconds']} s. {outcome['problem'] or ''}", flush=True)
    print(
        f"{'' if gpus else 'This was a rehearsal, with no GPU. '}The figures are in {context.folder / 'result.json'}."
    )
    return int(any(outcome["status"] == "failed" for outcome in result["checks"].values()))


if __name__ == "__main__":
    sys.exit(main())
