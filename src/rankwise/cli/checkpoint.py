"""`rankwise checkpoint`"""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from rankwise.cli.options import Json, Verbose
from rankwise.cli.verbs import group
from rankwise.core.text import count, dimensions, size

if TYPE_CHECKING:
    from rankwise.checkpoint.reader import Reader

_ABOUT = """Look into, check and convert checkpoints, offline.

Example: rankwise checkpoint verify runs/step-100
"""
_Checkpoint = Annotated[
    str, typer.Argument(metavar="CHECKPOINT", help="A folder or URL, saved by rankwise or by PyTorch.")
]
_UNVERIFIED = " It was saved by PyTorch with no checksums, so its values are unverified."
_MOST_ROWS = 40


def _open(path: str) -> "Reader":
    from rankwise.checkpoint.folder import Folder
    from rankwise.checkpoint.reader import Reader

    return Reader(Folder(path))


def _say(verdict: str, reader: "Reader", as_json: bool, **fields: object) -> None:
    from rankwise.core.terminal import show_verdict

    show_verdict(verdict + _UNVERIFIED * (not reader.verified), as_json, verified=reader.verified, **fields)


def inspect(checkpoint: _Checkpoint, as_json: Json = False, verbose: Verbose = False) -> None:
    """List what it holds, from its metadata alone.

    Example: rankwise checkpoint inspect runs/step-100
    """
    from rankwise.core.terminal import Text, TextTable, show

    reader = _open(checkpoint)
    entries: list[dict[str, Any]] = [
        {
            "name": name,
            "dtype": item.dtype and str(item.dtype).removeprefix("torch."),
            "shape": item.shape if item.dtype else None,
            "chunks": len(item.chunks),
            "size_bytes": sum(
                box.elements * item.dtype.itemsize if item.dtype else place.length for box, place in item.chunks
            ),
        }
        for name, item in reader.items.items()
    ]
    files = sorted({place.file for item in reader.items.values() for _, place in item.chunks})
    tensors, total = sum(bool(each["dtype"]) for each in entries), sum(each["size_bytes"] for each in entries)
    verdict = (
        f"{count(tensors, 'tensor')} and {count(len(entries) - tensors, 'other value')}: {size(total)} in "
        f"{count(len(files), 'file')}."
    )
    verdict += "" if reader.verified else _UNVERIFIED
    shown = entries if verbose else entries[:_MOST_ROWS]
    rows = [
        (
            each["name"],
            each["dtype"] or "",
            dimensions(each["shape"] or ()),
            str(each["chunks"]),
            size(each["size_bytes"]),
        )
        for each in shown
    ]
    blocks: list[Text | TextTable] = [
        Text(verdict, bold=True),
        *[TextTable("Contents", ("<name", "<dtype", "<shape", "chunks", "size"), rows)] * bool(rows),
    ]
    blocks += [Text(f"{len(entries) - len(shown):,} more are shown with --verbose.", "  ")] * (
        len(shown) < len(entries)
    )
    show(
        {"schema": 1, "verdict": verdict, "checksums": reader.verified, "files": files, "entries": entries},
        None if as_json else blocks,
    )


def verify(checkpoint: _Checkpoint, as_json: Json = False) -> None:
    """Check every byte against its checksum. Exits with 1 on damage.

    Example: rankwise checkpoint verify s3://bucket/runs/step-100
    """
    from rankwise.checkpoint import CorruptCheckpointError
    from rankwise.checkpoint.verifying import damage
    from rankwise.core.terminal import Text, show

    try:
        with _open(checkpoint) as reader:
            problems = list(dict.fromkeys(map(str, damage(reader))))
    except CorruptCheckpointError as error:
        problems = [str(error)]
    if not problems:
        return _say(
            "Every byte is as it was saved." if reader.verified else "No part is missing.", reader, as_json, problems=[]
        )
    verdict = f"It is damaged in {count(len(problems), 'place')}."
    blocks = [Text(verdict, bold=True), *(Text(each, "  ") for each in problems[:_MOST_ROWS])]
    show({"schema": 1, "verdict": verdict, "verified": False, "problems": problems}, None if as_json else blocks)
    raise typer.Exit(1)


def reshard(
    checkpoint: _Checkpoint,
    target: Annotated[str, typer.Argument(metavar="TARGET", help="Where the new one goes. It may be the same place.")],
    ranks: Annotated[int, typer.Option(metavar="N", min=1, max=1 << 20, help="How many ranks will load it.")] = 1,
    dim: Annotated[int, typer.Option(metavar="N", help="The dimension to cut.")] = 0,
    as_json: Json = False,
) -> None:
    """Write it again, in one file for each rank. It gets checksums.

    Loading never needs this, but then reads less.

    Example: rankwise checkpoint reshard runs/step-100 for-8 --ranks 8
    """
    from rankwise.checkpoint import offline
    from rankwise.checkpoint.folder import Folder

    with _open(checkpoint) as reader:
        offline.reshard(reader, folder := Folder(target), ranks, dim)
    _say(f"Wrote {folder.name} for {count(ranks, 'rank')}, from {reader.folder.name}.", reader, as_json)


def export(
    checkpoint: _Checkpoint,
    output: Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="The .safetensors file.")],
    prefix: Annotated[str, typer.Option(metavar="NAME", help="Only the tensors under this name, and without it.")] = "",
    as_json: Json = False,
) -> None:
    """Write its tensors, whole, as safetensors.

    Example: rankwise checkpoint export runs/step-100 -o model.safetensors --prefix model
    """
    from rankwise.checkpoint import offline

    with _open(checkpoint) as reader:
        names = offline.export(reader, output, prefix)
    left = [name for name in reader.items if name not in names]
    verdict = (
        f"Wrote {count(len(names), 'tensor')} to {output}."
        + f" It leaves out {count(len(left), 'other value')}." * bool(left)
    )
    _say(verdict, reader, as_json, tensors=list(names.values()), left_out=left)


app = group(_ABOUT, inspect, verify, reshard, export)
