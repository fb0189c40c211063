"""The v3 and v2 records of PyTorch's benchmark database, and ExecuTorch's results from phones."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from rankwise.history.importers.metrics import spelled
from rankwise.history.importers.record import (
    FAILED,
    LONGEST_TEXT,
    SKIPPED,
    BadRecordError,
    Result,
    direction,
    is_private,
    label,
    labels,
    measured,
    moment,
    optional,
)

# What changes from run to run, or is an outcome, must not start a new series.
_PASSING = re.compile(
    r"(?:^|_)(?:date|time|timestamp|path|dir|file|filename|arn|url|uuid|seed|description|port|sha|commit|version|pid)$|"
    r"^(?:job|failure|workflow)_|^(?:id|run_id|run|attempt|run_attempt|output|benchmark_config|benchmark_values|device|"
    r"arch|unit|better|status|message|private|performance|accuracy|tolerance|value|suite)$"
)
# vLLM lists all of its arguments, and each release adds some.
_ARGUMENTS = (
    *("tensor_parallel_size", "pipeline_parallel_size", "input_len", "output_len", "batch_size", "request_rate"),
    *("max_concurrency", "num_prompts", "dataset_name", "quantization", "random_input_len", "random_output_len"),
)
_Info = dict[str, Any] | None


class _Section(msgspec.Struct):
    """The benchmark, the model or the metric."""

    name: str | None = None
    mode: str | None = None
    dtype: str | None = None
    backend: str | None = None
    origins: list[str] | None = None
    benchmark_values: Any = None
    target_value: Any = None
    extra_info: _Info = None


class _V3(msgspec.Struct):
    metric: _Section
    benchmark: _Section = msgspec.field(default_factory=_Section)
    model: _Section = msgspec.field(default_factory=_Section)
    inputs: dict[str, dict[str, Any]] | None = None
    runners: list[dict[str, Any]] | None = None


def record(plain: Any) -> Iterator[Result]:
    if not isinstance(plain, dict) or not plain.get("metric"):
        raise BadRecordError("the record has no metric")
    result = _flat(plain) if isinstance(plain["metric"], str) else _v3(plain)
    result.repo, result.commit = (label(plain.get(key)) or None for key in ("repo", "head_sha"))
    result.branch = label(plain.get("head_branch")) or None
    result.run, result.job = (label(plain.get(key) or None) or None for key in ("workflow_id", "job_id"))
    result.run_attempt = int(optional(plain.get("run_attempt"), "run_attempt") or 0) or None
    result.time = moment(plain.get("timestamp"))
    result.private |= is_private(plain.get("private"))
    if result.value is not None and result.metric.endswith("load_status") and result.value:
        yield _failed(result, f"status {result.value:g}")
    elif result.value == 0 and result.metric in ("speedup", "abs_latency"):
        yield _failed(result, "it did not run")
    else:
        yield result


def _failed(result: Result, text: str) -> Result:
    return msgspec.structs.replace(result, status=FAILED, text=text, value=None, samples=[])


def _v3(plain: dict[str, Any]) -> Result:
    own = msgspec.convert(plain, _V3)
    about, runner = own.metric.extra_info or {}, (own.runners or [{}])[0]
    info = (own.benchmark.extra_info or {}) | (own.model.extra_info or {}) | about
    values = own.metric.benchmark_values
    values = about.get("benchmark_values", values) if values in (None, []) else values
    fields: dict[str, Any] = {}
    if own.metric.name == "FAILURE_REPORT" or about.get("status") in (FAILED, SKIPPED):
        words = [info.get(key) for key in ("message", "job_conclusion", "failure_level")]
        text = " ".join(map(str, filter(None, words)))[:LONGEST_TEXT]
        fields = {"status": SKIPPED if about.get("status") == SKIPPED else FAILED, "text": text or None}
    suite = label(own.benchmark.name or plain.get("name"))
    inductor = suite == "TorchInductor"
    return measured(
        own.metric.name or "",
        values if isinstance(values, list) else [] if values is None else [values],
        about.get("value"),
        suite=label(own.model.origins[0]) if inductor and own.model.origins else suite,
        model=label(own.model.name),
        backend=label(own.model.backend),
        mode=label(own.benchmark.mode),
        dtype=label(own.benchmark.dtype),
        device=label(runner.get("name") or info.get("device")),
        arch=label(runner.get("type") or info.get("arch")),
        # A failed Inductor run has a batch size of 0, and must stay in its series.
        params={key: value for key, value in _params(own, info).items() if not (inductor and key == "batch_size")},
        unit=spelled(label(about.get("unit"))),
        better=direction(about.get("better")),
        target=optional(own.metric.target_value, "target_value"),
        tolerance=optional(about.get("tolerance"), "tolerance"),
        hosts=[label(host) for each in own.runners or () if (host := _info(each).get("hostname"))],
        machine=_machine(runner),
        extra={key: value for key, value in (("info", info), ("dependencies", plain.get("dependencies"))) if value},
        private=is_private(info.get("private")) or is_private(_info(runner).get("private")),
        **fields,
    )


def _info(part: dict[str, Any]) -> dict[str, Any]:
    return found if isinstance(found := part.get("extra_info"), dict) else {}


def _params(own: _V3, info: dict[str, Any]) -> dict[str, str]:
    arguments = info["args"] if isinstance(info.get("args"), dict) else {}
    flat = ((key, str(value) if isinstance(value, list) and len(value) <= 16 else value) for key, value in info.items())
    found = {key: value for key, value in labels(flat) if not _PASSING.search(key.lower())}
    found |= labels((key, arguments.get(key)) for key in _ARGUMENTS)
    for name, given in (own.inputs or {}).items():
        described = _info(given) | {"dtype": given.get("dtype")}
        found |= labels((f"{name}.{key}".removeprefix("params."), str(each or "")) for key, each in described.items())
    return found


def _machine(runner: dict[str, Any]) -> dict[str, str]:
    names = {"cpu_info": "cpu", "cpu_count": "cores", "gpu_info": "gpu", "gpu_count": "gpus", "type": "type"}
    drivers = {key: value for key, value in labels(_info(runner).items()) if "driver" in key}
    return dict(labels((name, runner.get(key) or None) for key, name in names.items())) | drivers


class _FlatRecord(msgspec.Struct):
    """v2, or what the ExecuTorch apps write."""

    metric: str
    model: _Info = msgspec.field(default=None, name="benchmarkModel")
    device: _Info = msgspec.field(default=None, name="deviceInfo")


def _flat(plain: dict[str, Any]) -> Result:
    own = msgspec.convert(plain, _FlatRecord)
    model, device = own.model or plain, own.device or plain
    value = plain.get("actualValue", plain.get("actual"))
    phone = own.model is not None or plain.get("test_name") in ("ANDROID_APP", "IOS_APP")
    arch = label(device.get("os") or device.get("arch"))
    return measured(
        own.metric,
        [] if value is None else [value],
        suite="ExecuTorch" if phone else label(plain.get("filename")),
        model=label(model.get("name")),
        backend=label(model.get("backend")),
        mode="inference" if phone else label(plain.get("mode")),
        dtype=label(model.get("quantization") or model.get("dtype")),
        device=label(device.get("device")),
        arch=arch,
        params=dict(labels([("method", plain.get("method")), ("test", None if phone else plain.get("test_name"))])),
        target=optional(plain.get("targetValue", plain.get("target")), "target"),
        machine={"type": arch} if arch else {},
        **({"status": FAILED} if own.metric == "FAILURE_REPORT" else {}),
    )
