"""Where results come from: the commit, the run and the machine."""

import json
import os
import re
import socket
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from pathlib import Path

import msgspec

from rankwise.history import git

# By the variable that shows the service. Of alternatives, the first that is set counts.
_SERVICES = {
    "GITHUB_SHA": {
        "repo": "GITHUB_REPOSITORY",
        "branch": "GITHUB_HEAD_REF GITHUB_REF_NAME GITHUB_REF",
        "run": "GITHUB_RUN_ID",
        "job": "GITHUB_JOB",
        "run_attempt": "GITHUB_RUN_ATTEMPT",
    },
    "CI_COMMIT_SHA": {
        "repo": "CI_PROJECT_PATH",
        "branch": "CI_COMMIT_REF_NAME",
        "run": "CI_PIPELINE_ID",
        "job": "CI_JOB_ID",
    },
    "BUILDKITE_COMMIT": {"branch": "BUILDKITE_BRANCH", "run": "BUILDKITE_BUILD_NUMBER", "job": "BUILDKITE_JOB_ID"},
    "CIRCLE_SHA1": {"branch": "CIRCLE_BRANCH", "run": "CIRCLE_WORKFLOW_ID", "job": "CIRCLE_BUILD_NUM"},
    "GIT_COMMIT": {"branch": "BRANCH_NAME GIT_BRANCH", "run": "BUILD_NUMBER", "job": "JOB_NAME"},  # Jenkins
}
_PULL_REQUESTS = ("GITHUB_HEAD_REF", "CI_MERGE_REQUEST_IID")


class Origin(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """None means unknown."""

    repo: str | None = None
    branch: str | None = None
    commit: str | None = None
    commit_time: datetime | None = None
    parent: str | None = None
    run: str | None = None
    job: str | None = None
    run_attempt: int | None = None
    time: datetime | None = None


class Setting(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """What is known besides a file. `given` and `labels` beat the file's own words, and those beat `found`."""

    given: Origin = msgspec.field(default_factory=Origin)
    found: Origin = msgspec.field(default_factory=Origin)
    commits: dict[str, Origin] = {}  # what git knows of those that the file names
    labels: dict[str, str] = {}
    model: str = ""  # for results that name none, in place of the file's name
    host: str = ""
    machine: dict[str, str] = {}
    private: bool = False


def setting_here(given: Origin, labels: Mapping[str, str], private: bool) -> Setting:
    found = _from_service(os.environ)
    head = git.resolve("HEAD")
    # A service names the commit that started the run, but the job may have checked out another.
    if head and (not found.commit or git.resolve(found.commit) or head == _pull_request_head()):
        if found.commit not in (None, head) and not any(map(os.environ.get, _PULL_REQUESTS)):
            found.branch = git.branch_of(head) or "detached"
        found.commit = head
    known = git.resolve(given.commit or found.commit or "")
    if known:
        if given.commit:
            given = msgspec.structs.replace(given, commit=known)
        found.commit = known
        found.commit_time, found.parent = git.time_and_parent(known)
    found.branch = found.branch or git.branch_of(known)
    found.repo = found.repo or git.remote()
    host, machine = socket.gethostname(), this_machine()
    return Setting(given=given, found=found, labels=dict(labels), host=host, machine=machine, private=private)


def with_commits(setting: Setting, names: Iterable[str | None]) -> Setting:
    commits = {}
    for name in set(names) if not setting.given.commit and git.resolve("HEAD") else ():
        if name and re.fullmatch("[0-9a-f]{7,64}", name) and (whole := git.resolve(name)):
            time, parent = git.time_and_parent(whole)
            branch = None if whole == setting.found.commit else git.branch_of(whole)
            commits[name] = Origin(commit=whole, commit_time=time, parent=parent, branch=branch)
    return msgspec.structs.replace(setting, commits=commits)


@lru_cache(maxsize=1)
def this_machine() -> dict[str, str]:
    from rankwise.history.importers.ours import machine_of
    from rankwise.node import inventory

    return machine_of(msgspec.to_builtins(inventory()))


def _from_service(environment: Mapping[str, str]) -> Origin:
    shown = next((name for name in _SERVICES if environment.get(name)), None)
    if shown is None:
        return Origin()
    values = {
        field: next(filter(None, map(environment.get, names.split())), None)
        for field, names in _SERVICES[shown].items()
    }
    attempt = values.pop("run_attempt", None) or ""
    found = msgspec.convert(values | {"commit": environment[shown]}, Origin)
    found.run_attempt = int(attempt) if re.fullmatch("[0-9]{1,9}", attempt) else None
    found.branch = found.branch and found.branch.removeprefix("origin/")
    if found.branch in git.TRUNKS and any(map(environment.get, _PULL_REQUESTS)):  # a fork's main is not ours
        found.branch = f"pull/{found.branch}"
    return found


def _pull_request_head() -> str | None:
    with suppress(KeyError, OSError, ValueError, TypeError):
        return json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())["pull_request"]["head"]["sha"]
    return None
