"""The manual against the code, and against itself."""

import re
from importlib import import_module

import pytest

import rankwise
from rankwise.analysis.results import FindingKind
from tests.commands import COMMANDS
from tests.manual import PAGES, ROOT, prose

MANUAL = "".join(page.read_text() for page in PAGES)
MODULES = ("checkpoint", "comms", "embedding", "graph", "history", "kernels", "node", "parallel")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_its_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_readme_lists_every_page_and_every_command_has_one():
    listed = set(re.findall(r"\]\(docs/([\w-]+)\.md\)", prose(PAGES[0])))
    assert listed == {page.stem for page in PAGES[1:]}
    assert ({path[0] for path in COMMANDS if path} | set(MODULES)) - listed == {"request", "node"}  # in record, doctor


@pytest.mark.parametrize("module", ["rankwise", *(f"rankwise.{name}" for name in MODULES)])
def test_every_public_name_exists_and_is_described(module):
    package = import_module(module)
    assert all(hasattr(package, name) for name in package.__all__)
    assert [name for name in package.__all__ if not re.search(rf"\b{name}\b", MANUAL)] == []


def test_every_name_that_the_manual_gives_is_public():
    for module, name in re.findall(r"(?<![\w./-])rankwise\.(?:(\w+)\.)?(\w+)\(", MANUAL):
        assert name in (getattr(rankwise, module) if module else rankwise).__all__


def test_every_flag_that_the_manual_gives_exists():
    flags = {flag for command in COMMANDS.values() for each in command.params for flag in each.opts}
    described = "".join(prose(page) for page in PAGES if page.stem not in ("performance", "contributing"))
    assert set(re.findall(r"`(--[\w-]+)", described)) - flags == {"--help"}


def test_every_kind_of_finding_is_described():
    text = (ROOT / "docs/findings.md").read_text()
    assert [kind for kind in FindingKind if f"`{kind}`" not in text] == []
