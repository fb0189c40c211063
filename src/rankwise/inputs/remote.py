"""Lists the files at an fsspec URL."""

from pathlib import Path
from typing import Any

from rankwise.core.errors import RankwiseError
from rankwise.core.extras import require
from rankwise.core.urls import without_secrets
from rankwise.inputs.filenames import is_nsight_file, looks_like_trace
from rankwise.inputs.sources import Source

# What stores call the fields that change with an object's content.
_VERSIONS = ("ETag", "etag", "md5Hash", "generation", "VersionId", "LastModified", "last_modified", "mtime", "created")


def remote_sources(url: str) -> list[Source]:
    fsspec, shown = require("fsspec", "remote", "Reading a URL"), without_secrets(url)
    try:
        filesystem, root = fsspec.core.url_to_fs(url)
        filesystem.invalidate_cache()  # fsspec keeps listings for the life of the process
        found, named = _listing(filesystem, root)
    except ImportError as error:
        raise RankwiseError(f"Cannot read {shown}: {error}. For S3, run: pip install 'rankwise[remote]'") from None
    except Exception as error:  # each store has errors of its own
        reason = without_secrets(str(error)) or type(error).__name__
        raise RankwiseError(f"Cannot list {shown}: {reason}. Check the address and your credentials.") from None
    if not found:
        raise RankwiseError(f"There are no files at {shown}. Check the address and your credentials.")
    sources = []
    for address, info in found.items():
        name = without_secrets(filesystem.unstrip_protocol(address))
        version = [str(info[key]) for key in _VERSIONS if info.get(key)]
        stamp = repr(version) if version else None
        path = Path(name)
        if named or not path.name.startswith("."):
            sources.append(
                Source(path, name, address, info.get("size") or 0, stamp, named or looks_like_trace(path), filesystem)
            )
    return sources


def _listing(filesystem: Any, root: str) -> tuple[dict[str, dict[str, Any]], bool]:
    """The files by address, and whether the user named the one file itself."""
    is_http = root.startswith(("http://", "https://"))
    if any(mark in root for mark in ("*[" if is_http else "*?[")) and not filesystem.exists(root):
        found: dict[str, dict[str, Any]] = {}
        for address, info in filesystem.glob(root, detail=True).items():
            found |= {address: info} if info["type"] == "file" else filesystem.find(address, detail=True)
        return found, False
    # A web server shows a folder as a page of links, which is a file too.
    if (
        not root.endswith("/")
        and (not is_http or ".json" in root.lower() or is_nsight_file(Path(root)))
        and filesystem.isfile(root)
    ):
        return {root: filesystem.info(root)}, True
    return {
        address: info for address, info in filesystem.find(root, detail=True).items() if info["type"] == "file"
    }, False
