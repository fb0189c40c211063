import os
import pickle
import zlib

import pytest

import rankwise
from rankwise.traces.kineto import reader
from tests.handmade import save, text_of


@pytest.fixture
def reads(monkeypatch):
    calls, read = [], reader.read_trace
    monkeypatch.setattr(reader, "read_trace", lambda file, **options: calls.append(file.name) or read(file, **options))
    return calls


def test_a_second_run_reads_nothing_and_leaves_the_traces_folder_alone(slow_loader, reads):
    before = sorted(slow_loader.iterdir())
    assert rankwise.analyze(slow_loader) == rankwise.analyze(slow_loader)
    assert (len(reads), sorted(slow_loader.iterdir())) == (4, before)


def test_an_edit_that_keeps_the_size_and_the_time_is_seen(slow_loader, tmp_path, reads):
    text = text_of(slow_loader, 0)
    path = save(tmp_path / "rank0.json", text)
    status, first = path.stat(), rankwise.analyze(path)
    middle = text.index(b"sm90_gemm_mlp_backward", len(text) * 4 // 5)
    path.write_bytes(text[:middle] + b"X" + text[middle + 1 :])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert rankwise.analyze(path).ranks[0].top_kernels != first.ranks[0].top_kernels


def test_other_options_or_other_code_miss(slow_loader, reads, monkeypatch):
    rankwise.analyze(slow_loader)
    rankwise.analyze(slow_loader, step_marker="ProfilerStep")
    monkeypatch.setattr("rankwise.pipeline.cache.code_version", lambda: "later")
    rankwise.analyze(slow_loader)
    assert len(reads) == 12


def test_damaged_entries_are_read_afresh_and_replaced(slow_loader, cache_folder, reads):
    expected = rankwise.analyze(slow_loader)
    entries = sorted(cache_folder.iterdir())
    data = [entry.read_bytes() for entry in entries]
    flipped = data[0][:-900] + bytes([data[0][-900] ^ 1]) + data[0][-899:]
    for entry, damaged in zip(entries, (flipped, data[1][:500], b"", data[0]), strict=True):
        entry.write_bytes(damaged)
    assert rankwise.analyze(slow_loader) == expected == rankwise.analyze(slow_loader)
    assert len(reads) == 8


def test_an_entry_cannot_run_code(slow_loader, cache_folder, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    expected, payload = rankwise.analyze(slow_loader), pickle.dumps(Payload())
    for entry in cache_folder.iterdir():
        key = entry.read_bytes()[: len(b"rankwise summary 1\n") + 32]
        entry.write_bytes(key + zlib.crc32(payload).to_bytes(4) + payload)
    assert rankwise.analyze(slow_loader) == expected
    assert not (tmp_path / "ran").exists()


def test_no_cache_and_a_cache_that_cannot_be_written(cli, slow_loader, cache_folder):
    expected = cli("analyze", slow_loader, "--no-cache").stdout
    assert list(cache_folder.iterdir()) == []
    blocked = save(cache_folder / "file", b"") / "cache"
    assert cli("analyze", slow_loader, env=os.environ | {"RANKWISE_CACHE_DIR": str(blocked)}).stdout == expected


def test_the_cache_keeps_to_its_limit(slow_loader, cache_folder, monkeypatch):
    monkeypatch.setattr("rankwise.pipeline.cache.MOST_BYTES", 40_000)
    rankwise.analyze(slow_loader)
    assert 0 < sum(entry.stat().st_size for entry in cache_folder.iterdir()) <= 40_000
