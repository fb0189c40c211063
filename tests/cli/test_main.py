"""What every command does alike."""

import json
import os
import pty
import re
import shlex
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from rankwise.cli.main import build_app
from tests.commands import COMMANDS, check_arguments

RANKWISE = [sys.executable, "-m", "rankwise"]
VERBS = {path: command for path, command in COMMANDS.items() if not hasattr(command, "commands")}


@pytest.mark.parametrize("path", COMMANDS, ids=" ".join)
def test_its_help_has_an_example_that_it_accepts(path):
    text = CliRunner().invoke(build_app(*path[:1]), [*path, "-h"], prog_name="rankwise").output
    examples = re.findall(r"(?:Examples?:\s+|&& |-m )rankwise (.+?)(?= &&|, where|$)", text, re.MULTILINE)
    assert examples and all(tuple(each.split()[: len(path)]) == path for each in examples)
    for example in examples:
        check_arguments(shlex.split(example))


def test_every_verb_has_json_and_a_short_flag_has_one_meaning():
    options = {path: [each.opts for each in verb.params] for path, verb in VERBS.items()}
    assert [path for path, own in options.items() if ["--json"] not in own] == []
    spellings = {frozenset(each) for own in options.values() for each in own if {"-o", "-v", "--output"} & set(each)}
    assert spellings == {frozenset({"-o", "--output"}), frozenset({"-v", "--verbose"})}


@pytest.mark.parametrize("arguments", ["analyze", "analyse x", "ops x --top 0", "history token list --nope"])
def test_a_wrong_call_is_one_line_and_status_2(cli, arguments):
    result = cli(*arguments.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert re.fullmatch(r"rankwise: .* See rankwise [a-z ]*--help\.\n", result.stderr)


@pytest.mark.parametrize(("environment", "styled"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_a_terminal_gets_bold_unless_it_asks_not_to(slow_loader, environment, styled):
    terminal, child = pty.openpty()
    plain = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | {"TERM": "xterm"}
    subprocess.run([*RANKWISE, "analyze", slow_loader], stdout=child, env=plain | environment, check=True)
    assert (b"\x1b" in os.read(terminal, 1 << 16)) == styled
    os.close(terminal), os.close(child)


def test_a_closed_pipe_ends_it_in_silence(slow_loader):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*RANKWISE, "analyze", slow_loader], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (-signal.SIGPIPE, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")  # noqa: PTH110
def test_a_full_disk_is_one_line(slow_loader):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        result = subprocess.run([*RANKWISE, "analyze", slow_loader], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr.count("\n"), "No space" in result.stderr) == (2, 1, True)


@pytest.mark.parametrize(("typed", "offered"), [("history c", "check compact compare"), ("diff --fa", "--fail-above")])
def test_the_shell_completes(cli, typed, offered):
    asked = {"_RANKWISE_COMPLETE": "complete_bash", "COMP_WORDS": f"rankwise {typed}", "COMP_CWORD": "2"}
    assert sorted(cli(env=os.environ | asked).stdout.split()) == offered.split()


def test_a_verb_that_writes_a_file_names_it_in_its_json(cli, slow_loader, tmp_path):
    printed = json.loads(cli("timeline", slow_loader, "-o", tmp_path / "merged.json", "--json").stdout)
    assert (printed["schema"], printed["path"], printed["ranks"]) == (1, str(tmp_path / "merged.json"), [0, 1, 2, 3])
