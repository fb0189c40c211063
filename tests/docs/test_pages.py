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


def is_described(module, name, text):
    """As code that can only mean this name. A word in a sentence or a verb of the command line is not enough."""
    code = "\n".join(re.findall(r"```python\n.*?```|`[^`\n]+`", text, re.DOTALL))
    forms = [rf"\b{module.rpartition('.')[2]}\.{name}\b", rf"from {module} import [\w, ]*\b{name}\b", rf"`{name}\("]
    if not re.fullmatch("[a-z]+", name):
        forms.append(rf"\b{name}\b")
    return any(re.search(form, code) for form in forms)


@pytest.mark.parametrize(
    ("text", "described"),
    [
        ("You can add a file.", False),
        ("Run `add`, or `rankwise history add`.", False),
        ("Use `tensor.add(1)`.", False),
        ("`history.add` stores results.", True),
        ("`add(paths)` stores results.", True),
        ("```python\nfrom rankwise.history import check, add\n```", True),
    ],
)
def test_what_counts_as_a_description(text, described):
    assert is_described("rankwise.history", "add", text) == described


@pytest.mark.parametrize("module", ["rankwise", *(f"rankwise.{name}" for name in MODULES)])
def test_every_public_name_exists_and_is_described(module):
    package = import_module(module)
    assert [name for name in package.__all__ if not is_described(module, name, MANUAL)] == []
    members = {name: getattr(package, name) for name in package.__all__}
    assert [name for name, member in members.items() if callable(member) and not has_docstring(member)] == []
    assert f"::: {module}\n" in (ROOT / "docs/api.md").read_text()


def has_docstring(member):
    """Dataclasses and named tuples make one up from their signature."""
    return bool(member.__doc__) and not member.__doc__.startswith(f"{member.__name__}(")


def test_every_name_that_the_manual_gives_is_public():
    for module, name in re.findall(r"(?<![\w./-])rankwise\.(?:(\w+)\.)?(\w+)\(", MANUAL):
        assert name in (getattr(rankwise, module) if module else rankwise).__all__


def test_every_flag_that_the_manual_gives_exists():
    flags = {flag for command in COMMANDS.values() for each in command.params for flag in each.opts}
    of_nsys = ("--capture-range", "--cuda-graph-trace", "--include-blobs", "--pytorch")
    of_torchrun = ("--nnodes", "--node-rank", "--nproc-per-node")
    described = "".join(prose(page) for page in PAGES if page.stem not in ("performance", "contributing"))
    assert set(re.findall(r"`(--[\w-]+)", described)) - flags == {"--help", *of_nsys, *of_torchrun}


def test_every_kind_of_finding_is_described():
    text = (ROOT / "docs/findings.md").read_text()
    assert [kind for kind in FindingKind if f"`{kind}`" not in text] == []
