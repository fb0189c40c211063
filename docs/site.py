"""MkDocs hooks. The pages are written to be read in the repository, and these make them fit the site too."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_ROOT = Path(__file__).parents[1]
_PAGES_AT_THE_ROOT = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for name, page in _PAGES_AT_THE_ROOT.items():
        files.append(File.generated(config, page, content=(_ROOT / name).read_text().replace("](docs/", "](")))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    for name, page in _PAGES_AT_THE_ROOT.items():
        markdown = re.sub(rf"\]\((?:\.\./)?{name}", f"]({page}", markdown)
    # Source files are not part of the site, so a link to one becomes its path.
    return re.sub(r"\[([^\]]+)\]\(\.\./([^)]+)\)", _with_path, markdown)


def _with_path(link: re.Match[str]) -> str:
    text, path = link.groups()
    return text if path in text else f"{text} (`{path}`)"
