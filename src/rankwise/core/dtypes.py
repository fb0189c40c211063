"""Element types, under the names that PyTorch's profiler gives them."""

from functools import lru_cache

_SPELLINGS = {
    "fp64": (8, ("double", "float64")),
    "fp32": (4, ("float", "float32")),
    "fp16": (2, ("half", "float16")),
    "bf16": (2, ("bfloat16",)),
    "int64": (8, ("long", "long int", "long long", "int64", "uint64", "long unsigned int", "unsigned long")),
    "int32": (4, ("int", "int32", "uint32", "unsigned int")),
    "int16": (2, ("short", "short int", "int16", "uint16", "short unsigned int", "unsigned short")),
    "int8": (1, ("byte", "char", "signed char", "unsigned char", "int8", "uint8", "qint8", "quint8")),
    "bool": (1, ("bool",)),
    "complex64": (8, ("complexfloat", "complex<float>")),
    "complex128": (16, ("complexdouble", "complex<double>")),
}
_SHORT = {spelling: short for short, (_, spellings) in _SPELLINGS.items() for spelling in spellings}
_BYTES = {short: size for short, (size, _) in _SPELLINGS.items()} | {"fp8": 1, "fp4": 1}  # fp4 is packed in pairs


@lru_cache(maxsize=256)
def dtype_of(spelling: str) -> str | None:
    """The short name, such as `bf16`, or None for what is no tensor type (`Scalar`, `TensorList`)."""
    plain = spelling.lower().removeprefix("c10::").removeprefix("torch.")
    if plain.startswith(("float8", "float4")):
        return f"fp{plain[5]}"
    return _SHORT.get(plain)


def element_bytes(spelling: str) -> int | None:
    return _BYTES.get(dtype_of(spelling) or "")
