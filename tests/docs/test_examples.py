"""The examples in the manual, run as they stand."""

import os
import re
import shlex

import pytest

from tests.commands import check_arguments
from tests.manual import PAGES, ROOT, blocks, script, shell
from tests.programs import free_ports
from tests.ranks import run_ranks

RUNNABLE = [page for page in PAGES if page.stem != "tutorial" and (script(page, "python") or script(page, "sh"))]


def as_a_readers_script(rank, text, folder, size, port):
    import torch
    import torch.distributed as dist

    if "init_process_group" in text:
        dist.destroy_process_group()
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.chdir(folder)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.RMSNorm(4))
    readers_own = {"model": model, "loader": torch.ones(32, 4), "train_step": dist.all_reduce}
    exec(compile(text, "the page", "exec"), {"__name__": "__main__", **readers_own})


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.stem)
def test_a_pages_examples_run(page, project):
    if text := script(page, "python"):
        size = 2 if "init_process_group" in text else 1
        run_ranks(as_a_readers_script, size, text, project, size, *free_ports(1))
    shell(script(page, "sh"), project)


@pytest.mark.parametrize("block", [each for page in PAGES for each in blocks(page, "console")], ids=lambda _: "")
def test_a_transcript_is_what_the_command_prints(block, project):
    command, *shown = block.text.splitlines()
    pattern = "".join("(?s:.*)" if line.strip() == "..." else re.escape(f"{line}\n") for line in shown)
    printed = shell(command.removeprefix("$ "), project)
    assert re.fullmatch(pattern, printed), printed


def test_commands_that_cannot_run_here_are_well_formed():
    text = "".join(each.text for page in PAGES for each in blocks(page, "sh") if not each.runs)
    commands = re.findall(r"(?:^|[ '])rankwise ([^>'#\n]+)", text, re.MULTILINE)
    assert len(commands) > 5
    for command in commands:
        check_arguments(shlex.split(command))


@pytest.mark.parametrize(
    ("page", "language", "command", "said"),
    [
        ("history", "csv", "rankwise history add {}", "6 results (3 failed)"),
        ("suites", "toml", "rankwise history run {} --dry-run", "of 12 jobs would run here"),
        ("logs", "toml", "echo loss is nan | rankwise logs - --rules {}", "rule diverged"),
    ],
)
def test_a_sample_file_is_read(page, language, command, said, project):
    (project / f"sample.{language}").write_text(script(ROOT / "docs" / f"{page}.md", language))
    assert said in shell(command.format(f"sample.{language}"), project)
