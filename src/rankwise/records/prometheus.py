"""Parts of Prometheus's text format."""

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})


def family(name: str, kind: str, meaning: str) -> list[str]:
    return [f"# HELP rankwise_{name} {meaning}", f"# TYPE rankwise_{name} {kind}"]


def labels(**values: object) -> str:
    return ",".join(f'{name}="{str(value).translate(_ESCAPES)}"' for name, value in values.items())
