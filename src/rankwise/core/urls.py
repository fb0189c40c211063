"""What all users of fsspec URLs need."""

import os
import re
from typing import Any

_WHOLE_OBJECTS = {"s3", "s3a", "gs", "gcs", "az", "abfs", "memory"}  # an upload that is cut short leaves nothing


def without_secrets(text: str) -> str:
    """Drops the login and the query, which may be signed, from any URL in the text."""
    return re.sub(r"(://[^\s?]{0,2000})\?[^\s'\"=]{0,500}=[^\s'\"]*", r"\1", without_login(text))


def without_login(text: str) -> str:
    """A password may hold @ or /, which is not valid but works with many clients. A port or a digest is none."""
    return re.sub(r"(?<=://)(?:[^/\s:@]{0,500}:(?!\d+/)\S{0,500}|[^/\s]{0,2000})@(?!sha256:)", "", text)


def put_whole(files: Any, address: str, content: bytes) -> None:
    """So that a reader sees the old content or the new."""
    if _WHOLE_OBJECTS & ({files.protocol} if isinstance(files.protocol, str) else set(files.protocol)):
        files.pipe_file(address, content)
        return
    partial = f"{address}.{os.urandom(4).hex()}.partial"
    files.makedirs(address.rpartition("/")[0], exist_ok=True)
    files.pipe_file(partial, content)
    files.mv(partial, address)
