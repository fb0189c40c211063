"""The results of vLLM's latency, throughput and serving benchmarks."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec

from rankwise.history.importers.record import FAILED, Result, label, labels, measured

_SERVING = re.compile(r"(?:mean|median|std|p[\d.]+)_(?:ttft|tpot|itl|e2el)_ms")
_RATES = {
    "request_throughput": "requests/s",
    "request_goodput": "requests/s",
    "output_throughput": "tokens/s",
    "total_token_throughput": "tokens/s",
}
_SETTINGS = ("request_rate", "max_concurrency", "num_prompts", "burstiness")


def kind_of(plain: dict[str, Any]) -> str | None:
    if "avg_latency" in plain:
        return "latency"
    if "requests_per_second" in plain and "tokens_per_second" in plain:
        return "throughput"
    return "serving" if any(map(_SERVING.fullmatch, plain)) or "request_throughput" in plain else None


def model_in(stem: str) -> str:
    """Latency and throughput results name their model only in the file's name."""
    return re.sub(r"^(?:latency|throughput|serving)[_-]", "", stem, flags=re.IGNORECASE)


def record(plain: Any, stem: str) -> Iterator[Result]:
    plain = msgspec.convert(plain, dict[str, Any])
    fields: dict[str, Any] = {"suite": "vLLM", "mode": kind_of(plain) or ""}
    if fields["mode"] == "latency":
        samples = msgspec.convert(plain.get("latencies") or [], list[Any])
        yield measured("latency", samples, plain["avg_latency"], unit="s", **fields)
        for share, value in msgspec.convert(plain.get("percentiles") or {}, dict[str, Any]).items():
            if share in ("90", "99"):
                yield measured(f"p{share}_latency", [value], unit="s", **fields)
    elif fields["mode"] == "throughput":
        for name in ("requests_per_second", "tokens_per_second"):
            yield measured(name, [plain[name]], **fields)
        if "elapsed_time" in plain:
            yield measured("elapsed_time", [plain["elapsed_time"]], unit="s", **fields)
    else:
        yield from _serving(plain, stem, fields)


def _serving(plain: dict[str, Any], stem: str, fields: dict[str, Any]) -> Iterator[Result]:
    """The lists of lengths, times and generated texts are left out."""
    model = label(plain.get("model_id"))
    # The number of GPUs, for one, is only in the name that vLLM's own suite gives the file.
    test = [("test", model_in(stem))] * (model_in(stem) != stem)
    fields |= {
        "model": model.rstrip("/").rpartition("/")[2] if model.startswith(("/", ".", "~")) else model,
        "backend": label(plain.get("backend")),
        "params": dict(labels([*((name, plain.get(name)) for name in _SETTINGS), *test])),
    }
    with suppress(ValueError):
        fields["time"] = datetime.strptime(label(plain.get("date")), "%Y%m%d-%H%M%S").replace(tzinfo=UTC)
    completed, asked = plain.get("completed"), plain.get("num_prompts")
    # A server that drops requests answers the rest sooner.
    if isinstance(completed, int) and 20 * completed < 19 * (asked if isinstance(asked, int) else 1):
        fields |= {"status": FAILED, "text": f"only {completed} requests were completed"}
    for name, value in plain.items():
        if value is not None and (_SERVING.fullmatch(name) or name in (*_RATES, "failed")):
            yield measured(name, [value], unit=_RATES.get(name, ""), **fields)
