"""What a metric's name says: its unit, which way is better, and what it is to an overview."""

import re
from functools import lru_cache

SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0}
BYTES = {"B": 1.0, "kB": 1e3, "MB": 1e6, "GB": 1e9, "KiB": 2.0**10, "MiB": 2.0**20, "GiB": 2.0**30}
SCALES = SECONDS | BYTES
_SPELLINGS = {name.lower(): name for name in (*SECONDS, *BYTES)} | {
    "\u00b5s": "us",
    "\u03bcs": "us",
    "sec": "s",
    "seconds": "s",
    "milliseconds": "ms",
    "microseconds": "us",
    "nanoseconds": "ns",
    "bytes": "B",
}
_KNOWN = {
    "speedup": "x",
    "compression_ratio": "x",
    "abs_latency": "ms",
    "compilation_latency": "s",
    "eager_peak_mem": "GB",
    "dynamo_peak_mem": "GB",
}
_RATE = re.compile(
    r"(?: per |/)(?:s|sec|second)\b|throughput|goodput|bandwidth|\b(?:bus|alg)bw|[tg]?flops\b|\b[qft]ps\b"
)
_TIME_EACH = re.compile(r"(?:^|[ (])(?:[num]s|s|secs?|seconds)(?: per |/)")
_HIGHER = re.compile(
    r"speedup|compression ratio|accuracy|pass ?rate|\b(?:score|mfu|utili[sz]ation|hit rate|ops|f1|auc)\b"
)
_LOWER = re.compile(
    r"\b(?:time|latency|duration|elapsed|mem|memory|ttft|tpot|itl|e2el|loss|perplexity|errors?|instructions?|cycles|"
    r"runtime|walltime|breaks|allocs|skips|overhead|failed|misses)\b"
)


def _words(metric: str) -> str:
    return re.sub(r"[_\-. ]+", " ", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", metric)).lower()


def spelled(unit: str) -> str:
    return _SPELLINGS.get(unit.strip().lower(), unit.strip()) if unit.strip() not in ("b", "Mb", "Gb") else unit.strip()


@lru_cache(maxsize=1024)  # a file has few metrics and many rows
def unit_of(metric: str) -> str:
    if bracketed := re.search(r"[(\[]([^()\[\]]{1,12})[)\]]\s*$", metric):
        return spelled(bracketed[1])
    words = _words(metric)
    if rate := re.search(r"(\w+) per (?:s|sec|second)$", words):
        return f"{spelled(rate[1])}/s"
    *first, last = words.split() or [""]
    suffix = _SPELLINGS.get(last, "") if first and last not in ("min", "b") else ""
    return _KNOWN.get(metric) or suffix or ("instructions" if "instruction count" in words else "")


@lru_cache(maxsize=1024)
def without_unit(metric: str) -> str:
    """`latency (ms)` and `latency (us)` are one metric."""
    name = re.sub(r"\s*[(\[][^()\[\]]{1,12}[)\]]\s*$", "", metric)
    unit = unit_of(metric) if name != metric else ""
    return f"{name} in time" if unit in SECONDS else f"{name} in bytes" if unit in BYTES else metric


@lru_cache(maxsize=1024)
def better_of(metric: str, unit: str) -> str | None:
    """None where the name does not tell. A guess would turn regressions into improvements."""
    words = _words(metric)
    if _TIME_EACH.search(f"{words} {unit.lower()}"):
        return "lower"
    if re.search(r"\b(?:errors?|faults?|misses|failures|drops?|std|stddev|stdev|variance)\b", words):
        return "lower"
    if re.search(r"\b(?:free|available|saved|savings?)\b", words):
        return None
    if _RATE.search(f"{words} {unit.lower()}"):
        return "higher"
    if unit in SECONDS:
        return "lower"
    higher, lower = bool(_HIGHER.search(words)), bool(_LOWER.search(words)) or unit in BYTES
    return "higher" if "speedup" in words or (higher and not lower) else "lower" if lower and not higher else None


def is_scatter(metric: str) -> bool:
    return bool(re.search(r"\b(?:std|stddev|stdev|sd|var|variance|iqr|ci|jitter)\b", _words(metric)))


def role_of(metric: str, unit: str) -> str | None:
    """`speedup`, `compile` or `execution`. The time to load, a spread or a tail is none of them."""
    words = _words(metric)
    if "speedup" in words:
        return "speedup"
    if unit not in SECONDS or re.search(r"\b(?:load|std|p9\d+|cpu|wall|wait)\b", words):
        return None
    return "compile" if "compil" in words else "execution"


def unit_factor(unit: str, wanted: str) -> float:
    return SCALES[unit] / SCALES[wanted] if unit in SCALES and wanted in SCALES else 1.0
