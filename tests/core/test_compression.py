import io

import pytest

from rankwise.core.compression import text_chunks


def read(data):
    return b"".join(text_chunks(io.BytesIO(data)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_json_reads_alike_in_any_encoding(encoding):
    assert read('{"café": 1}'.encode(encoding)) == '{"café": 1}'.encode()


@pytest.mark.parametrize("start", [b"\0" * 64, b"\xff\0\0", b"a\0"])
def test_zero_bytes_before_a_log_are_no_encoding(start):
    assert read(start + b"[rank0]: error\n") == start + b"[rank0]: error\n"
