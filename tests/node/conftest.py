import shutil
from collections import namedtuple

import pytest

from rankwise.node.checks import network
from tests.node_trees import Tree

Usage = namedtuple("Usage", "total free")


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.setattr(network, "_WATCHED_S", 0)
    monkeypatch.setattr("rankwise.node.software._DISTRIBUTIONS", {})  # this environment may have an NCCL of its own
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: Usage(1 << 34, 1 << (26 if (path / "full").exists() else 34))
    )
    return Tree(tmp_path)
