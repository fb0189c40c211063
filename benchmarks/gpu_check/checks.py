"""Each check puts its figures into a dict as it goes, and returns what is wrong, or None."""

import json
import shutil
import sys
from xml.etree import ElementTree

import rankwise
from benchmarks.gpu_check.running import ROOT, CommandFailedError
from rankwise.core.documents import Documents

DELAY_MS = 60
_MOST_GAIN_ERROR = 0.15  # of the faulty step
_MOST_NCCL_S = 45  # for the first job, in case two ranks on one GPU hang
_JOBS = "benchmarks.gpu_check"


def _recorded(context, label, *job, options=()):
    """Runs the job under `rankwise record`, and returns the folder."""
    shutil.rmtree(folder := context.folder / "traces" / f"{context.name}-{label}", ignore_errors=True)
    context.run(label, "-m", "rankwise", "record", "-o", folder, *options, "--", sys.executable, *job)
    return folder


def planted_fault(context, figures):
    """Rank 1's loader is slow. The gain that is predicted for fixing it stands beside a run without the fault."""

    def job(delay_ms, backend):
        return "-m", f"{_JOBS}.training_job", context.device, backend, delay_ms

    if context.gpus:
        try:
            context.run("nccl", *job(0, "nccl"), most_s=_MOST_NCCL_S)
            context.backend = "nccl"
        except CommandFailedError as error:
            figures["why_not_nccl"] = str(error)
    if context.backend == "gloo":
        context.run("gloo", *job(0, "gloo"))
    figures["backend"] = context.backend
    figures["healthy_step_ms"] = healthy_ms = context.figures_of(context.backend)["step_ms"]

    result = rankwise.analyze(_recorded(context, "faulty", *job(DELAY_MS, context.backend), options=["--shapes"]))
    figures["faulty_step_ms"] = faulty_ms = context.figures_of("faulty")["step_ms"]
    figures |= {"verdict": result.verdict, "warnings": result.warnings, "replay_error": result.replay_error}
    figures["measured_gain_ms"] = faulty_ms - healthy_ms
    found = next((finding for finding in result.findings if not finding.upper_bound), None)
    if found is None or (found.ranks, found.cause) != ((1,), "data_loading"):
        return "Rank 1's data loader was not named."
    figures["predicted_gain_ms"] = found.gain_us / 1000
    figures["gain_error"] = abs(figures["predicted_gain_ms"] - figures["measured_gain_ms"]) / faulty_ms
    if context.gpus and not all(rank.device for rank in result.ranks):
        return "A trace holds no device events."

    healthy = rankwise.analyze(_recorded(context, "healthy", *job(0, context.backend)))
    figures |= {"healthy_verdict": healthy.verdict, "recorded_step_ms": context.figures_of("healthy")["step_ms"]}
    if context.gpus and figures["gain_error"] > _MOST_GAIN_ERROR:  # a rehearsal may share its cores with anything
        return f"The predicted gain is off by {figures['gain_error']:.0%} of the step."
    return None


def graph_capture(context, figures):
    job = ("-m", f"{_JOBS}.graph_job", context.device)
    context.run("plain", *job)
    figures["plain"] = context.figures_of("plain")
    folder = _recorded(context, "recorded", *job)
    figures["recorded"] = context.figures_of("recorded")
    figures["recorded_steps"] = rankwise.analyze(folder).steps
    if figures["plain"]["digest"] != figures["recorded"]["digest"]:
        return "Recording changed the job's results."
    return None if figures["recorded_steps"] == 8 else "The window does not hold 8 steps."


def _kernels(context, figures, part, **variables):
    try:
        context.run(part, "-m", f"{_JOBS}.kernel_job", part, context.device, **variables)
    finally:
        figures["cases"] = context.figures_of(part)
    failed = [name for name, value in figures["cases"].items() if isinstance(value, dict) and "error" in value]
    return f"These failed: {', '.join(failed)}." if failed else None


def kernel_accuracy(context, figures):
    interpreter = {} if context.gpus else {"TRITON_INTERPRET": "1", "RANKWISE_KERNELS": "triton"}
    return _kernels(context, figures, "accuracy", **interpreter)


def kernel_speed(context, figures):
    figures["unit"] = "milliseconds for a forward and a backward pass"
    return _kernels(context, figures, "speed")


def doctor(context, figures):
    """It may rightly find fault with the node, and exit with 1. It must see the GPUs, and understand their tools."""
    text = context.run("doctor", "-m", "rankwise", "doctor", "--json", statuses=(0, 1))
    found = next(document.value for document in Documents(text, amid_text=True) if "checks" in document.value)
    figures["verdict"] = found["verdict"]
    figures["statuses"] = statuses = {check["id"]: check["status"] for check in found["checks"]}
    blind = [name for name in ("gpu_count", "gpu_health") if statuses[name] in ("skipped", "unknown")]
    return f"It could not judge {' or '.join(blind)}." if context.gpus and blind else None


def bench(context, figures):
    """With one GPU it has one rank. The marked tests run its collectives between two."""
    saved, ranks = context.folder / "bench.json", min(context.gpus, 2) or 2
    options = ("--ranks", ranks, "--ops", "all_reduce,all_gather", "--sizes", "1K,1M", "--iterations", 5)
    context.run("bench", "-m", "rankwise", "bench", *options, "-o", saved)
    figures["verdict"] = json.loads(saved.read_text())["verdict"]


def marked_tests(context, figures):
    saved = context.folder / "marked_tests.xml"
    saved.unlink(missing_ok=True)
    options = ("-m", "gpu", "-v", "-p", "no:cacheprovider", "--continue-on-collection-errors", f"--junitxml={saved}")
    # Other test files import libraries that this machine may lack.
    files = [path for path in sorted(ROOT.glob("tests/*/test_*.py")) if "\n@pytest.mark.gpu" in path.read_text()]
    sharing = {"RANKWISE_TEST_SHARE_GPU": "1"} if context.backend == "nccl" else {}
    context.run("pytest", "-m", "pytest", *options, *files, statuses=(0, 1), **sharing)
    figures["tests"] = outcomes = {}
    for case in ElementTree.parse(saved).iter("testcase"):
        marks = [child.tag for child in case if child.tag in ("failure", "error", "skipped")]
        outcomes[f"{case.get('classname')}.{case.get('name')}"] = marks[0] if marks else "passed"
    if set(outcomes.values()) == {"skipped"}:
        figures["skipped"] = "none of them can run here"
    failed = [name for name, outcome in outcomes.items() if outcome in ("failure", "error")]
    return f"These failed: {', '.join(failed)}." if failed else None
