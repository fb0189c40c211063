"""The README and the pages under docs/, and their examples."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests.ranks import LOOPBACK

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_FENCED = re.compile(r"^(<!-- not run: .* -->\n)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)
_CI_SERVICES = ("GITHUB_", "GITLAB_", "CI_", "BUILDKITE", "CIRCLE", "JENKINS", "GIT_", "RANKWISE_STORE")


class Block(NamedTuple):
    language: str
    text: str
    runs: bool


def blocks(page, language):
    found = [Block(each[2], each[3], not each[1]) for each in _FENCED.finditer(page.read_text())]
    return [each for each in found if each.language == language]


def script(page, language):
    return "\n".join(each.text for each in blocks(page, language) if each.runs)


def prose(page):
    return _FENCED.sub("", page.read_text())


def shell(text, folder, **variables):
    """What it prints. Each command must succeed, unless its line ends in `# exits with 1`."""
    text = re.sub(r"^(.*?) +# exits with 1$", r"s=0; \1 || s=$?; [ $s = 1 ]", text, flags=re.MULTILINE)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_CI_SERVICES)}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for role in ("AUTHOR", "COMMITTER"):
        environment |= {f"GIT_{role}_NAME": "test", f"GIT_{role}_EMAIL": "test@example.com"}
    command, environment = ["bash", "-exo", "pipefail", "-c", text], environment | LOOPBACK | variables
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=170)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout
