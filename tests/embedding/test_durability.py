"""Damage, kills and exits."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rankwise.embedding import Table, TableError

VERSION_1 = Path(__file__).parents[1] / "released/d222e43/table"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def everything(folder):
    with Table(folder) as table:
        ids = table.ids().sort().values
        return ids.tolist(), table.get([*ids.tolist(), 12345], with_state=True).tolist()


def test_any_flipped_bit_cut_or_lost_file_raises_and_changes_no_byte(tmp_path):
    with Table(tmp_path, 2, state_width=1) as table:
        for commit in range(3):
            table.put(torch.arange(4) + 4 * commit, torch.full((4, 3), commit + 1.0))
            table.commit()
    sound, expected = contents(tmp_path), everything(tmp_path)
    for name, data in sound.items():
        flips = [data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :] for at in range(len(data))]
        cuts = [data[:length] for length in range(0, len(data), 4)]
        for damaged in (*flips, *cuts, bytes(len(data)), None):
            (tmp_path / name).unlink() if damaged is None else (tmp_path / name).write_bytes(damaged)
            before = contents(tmp_path)
            with pytest.raises(TableError):
                everything(tmp_path)
            assert contents(tmp_path) == before
        (tmp_path / name).write_bytes(data)
    assert everything(tmp_path) == expected


def test_a_damaged_row_is_named_and_the_others_can_be_read(tmp_path):
    with Table(tmp_path, 2) as table:
        table.put([7, 8], torch.ones(2, 2))
    with (tmp_path / "rows").open("r+b") as file:
        file.write(b"\1")
    with Table(tmp_path) as table:
        with pytest.raises(TableError, match="row of id 7 has a wrong checksum"):
            table.get([8, 7])
        assert table.get([8]).tolist() == [[1, 1]]


def replaced(old, new):
    return lambda data: data.replace(old, new)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("journal", lambda data: bytes(64) + data[64:]),
        ("journal", lambda data: data[:100]),
        ("journal", lambda data: data[:-4]),
        ("journal", lambda data: data[:-100] + bytes(100)),
        ("journal", lambda data: b""),
        ("rows", lambda data: data[:400]),
        ("table.json", replaced(b'"dim":4', b'"dim":3')),
        ("table.json", replaced(b'"dim":4', b'"dim":9')),
        ("table.json", replaced(b'"state_width":1', b'"state_width":0')),
    ],
)
def test_a_damaged_table_of_version_1_is_not_migrated(tmp_path, name, damage):
    folder = shutil.copytree(VERSION_1, tmp_path / "table")
    os.truncate(folder / "rows", 47 * 20)  # as after a clean close
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    before = contents(folder)
    with pytest.raises(TableError, match="Nothing was changed"):
        Table(folder)
    assert contents(folder) == before


def killed_at(call_number, work):
    """Whether `work` was killed, as it came to that sync or rename."""
    if not (child := os.fork()):
        calls = iter(range(call_number))

        def counted(function):
            return lambda *given: (
                function(*given) if next(calls, None) is not None else os.kill(os.getpid(), signal.SIGKILL)
            )

        os.fsync, Path.replace = counted(os.fsync), counted(Path.replace)
        try:
            torch.set_num_threads(1)
            work()
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] != 0


def test_a_kill_at_any_step_of_the_migration_loses_nothing(tmp_path):
    expected, versions = everything(shutil.copytree(VERSION_1, tmp_path / "whole")), []
    for call_number in range(20):
        folder = shutil.copytree(VERSION_1, tmp_path / str(call_number))
        was_killed = killed_at(call_number, lambda folder=folder: Table(folder).close())
        versions.append(b'"version":2' in (folder / "table.json").read_bytes())
        assert everything(folder) == expected
        if not was_killed:
            break
    assert versions == sorted(versions)
    assert versions.count(False) >= 3
    assert versions.count(True) >= 3


@pytest.mark.parametrize("clears", [False, True])
def test_a_kill_at_any_step_of_a_commit_leaves_the_old_rows_or_the_new(tmp_path, clears):
    ids, is_new = torch.arange(5000), []

    def overwrite(folder):
        table = Table(folder, cache_bytes=4000)
        table.clear() if clears else None
        table.put(ids, torch.ones(5000, 8))
        table.commit()

    for call_number in range(40):
        with Table(folder := tmp_path / str(call_number), 8, cache_bytes=4000) as table:
            table.put(ids, torch.zeros(5000, 8))
        was_killed = killed_at(call_number, lambda folder=folder: overwrite(folder))
        with (folder / "journal").open("ab") as journal:
            journal.write(b"torn")
        with Table(folder) as table:
            (value,) = table.get(ids).unique().tolist()
            table.put([0], torch.full((1, 8), 5.0))
        assert everything(folder)[1][:2] == [[5] * 8, [value] * 8]
        is_new.append(value)
        if not was_killed:
            break
    assert is_new == sorted(is_new)
    assert (is_new[0], is_new[-1], was_killed) == (0, 1, False)


ENDINGS = """
import multiprocessing, sys, torch
from rankwise.embedding import Table

def filled(name):
    table = Table(f"{sys.argv[1]}/{name}", 2)
    table.put([1], torch.ones(1, 2))
    return table

def child(name):
    kept.append(filled(name))
    assert name == "child"

kept = [filled("kept")]
filled("dropped")
for name in ("child", "failed_child"):
    process = multiprocessing.get_context("fork").Process(target=child, args=(name,))
    process.start()
    process.join()

def main():
    local = filled("local")
    try:
        sys.exit("this one is caught")
    except SystemExit:
        pass
    with filled("with"):
        exec(sys.argv[2])

main()
"""


@pytest.mark.parametrize(
    ("ending", "commits"), [("", True), ("sys.exit(0)", True), ("sys.exit(1)", False), ("1 / 0", False)]
)
def test_an_exit_commits_unless_it_is_a_failure(tmp_path, ending, commits):
    done = subprocess.run([sys.executable, "-c", ENDINGS, tmp_path, ending], capture_output=True, text=True)
    assert done.returncode == (0 if commits else 1), done.stderr
    found = {folder.name: everything(folder)[0] == [1] for folder in tmp_path.iterdir()}
    assert found == {"dropped": True, "child": True, "failed_child": False} | dict.fromkeys(
        ("kept", "local", "with"), commits
    )
