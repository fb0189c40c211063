import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

import rankwise
from tests.handmade import save, text_of

EXAMPLE = Path(__file__).parents[2] / "examples" / "slow_loader"


def test_the_example_gets_its_verdict_first_on_one_screen(cli):
    result = cli("analyze", EXAMPLE)
    assert result.stdout.startswith("Rank 2's data loader holds the job back")
    assert len(result.stdout.splitlines()) <= 24
    assert (result.returncode, result.stderr) == (0, "")


def test_verbose_adds_the_tables(cli, slow_loader):
    output = cli("analyze", slow_loader, "--verbose").stdout
    for expected in ("Made others wait", "Bus GB/s", "sm90_gemm_mlp_backward", "Last to arrive"):
        assert expected in output


def test_json_keeps_its_contract_and_mirrors_the_objects(cli, slow_loader):
    printed, result = json.loads(cli("analyze", slow_loader, "--json").stdout), rankwise.analyze(slow_loader)
    assert (printed["schema"], printed["world_size"], printed["steps"], printed["step_us"]) == (1, 4, 6, result.step_us)
    assert (printed["collectives"]["matched"], printed["collectives"]["unmatched"], printed["warnings"]) == (24, 0, [])
    first, rank = printed["findings"][0], printed["ranks"][0]
    assert [first[key] for key in ("kind", "ranks", "cause", "confidence")] == [
        "straggler",
        [2],
        "data_loading",
        "high",
    ]
    assert (first["gain_us"], first["summary"], first["advice"]) == (
        result.findings[0].gain_us,
        result.verdict,
        result.findings[0].advice,
    )
    assert (rank["rank"], rank["clock_offset_us"]) == (0, 0)
    parts = [rank["device"][key] for key in ("compute_us", "exposed_comm_us", "exposed_memory_us", "idle_us")]
    assert sum(parts) == pytest.approx(rank["device"]["span_us"])


@pytest.mark.parametrize(
    ("name", "message"), [("", "No usable trace"), ("nope", "does not exist"), ("*.zst", "matches no files")]
)
def test_nothing_usable_is_one_message_and_status_2(cli, tmp_path, name, message):
    save(tmp_path / "notes.txt", b"hello")
    result = cli("analyze", tmp_path / name)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


def test_names_from_traces_cannot_drive_the_terminal(cli, slow_loader, tmp_path):
    for rank in range(4):
        text = text_of(slow_loader, rank).replace(b"sm90_gemm_mlp", "\\u001b[2J[bold]核".encode())
        save(tmp_path / f"rank{rank}\x1b[31m.json", text)
    save(tmp_path / os.fsdecode(b"rank9\x1b[0m\xff.json"), b"broken")
    narrow = os.environ | {"PYTHONIOENCODING": "ascii"}
    output = cli("analyze", tmp_path, "-v", env=narrow).stdout
    assert "\x1b" not in output
    assert "?[2J[bold]" in output
    printed = json.loads(cli("analyze", tmp_path, "--json", env=narrow).stdout)
    assert printed["ranks"][0]["top_kernels"][0]["name"] == "\x1b[2J[bold]核_backward"


def test_a_terminal_gets_a_progress_bar(slow_loader):
    terminal, child = pty.openpty()
    command = [sys.executable, "-m", "rankwise", "analyze", slow_loader, "--json"]
    result = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=child, env=os.environ | {"TERM": "xterm"}, check=True
    )
    assert b"Reading traces" in os.read(terminal, 1 << 16)
    assert json.loads(result.stdout)["steps"] == 6
    os.close(terminal), os.close(child)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "rankwise", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "rich", "msgspec", "torch"}
