import os

import pytest


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """An empty folder, outside git and any CI service."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    for name in list(os.environ):
        if name.startswith(("GITHUB_", "CI_", "BUILDKITE_", "CIRCLE_", "GIT_COMMIT", "RANKWISE_STORE")):
            monkeypatch.delenv(name)
