"""What the git repository in the current folder knows. With no git or no repository, it knows nothing."""

import subprocess
from datetime import UTC, datetime

TRUNKS = ("main", "master", "trunk")


def _git(*arguments: str) -> str | None:
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, stdin=subprocess.DEVNULL, timeout=60)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None
    return None if done.returncode else done.stdout.decode(errors="replace").strip()


def resolve(name: str) -> str | None:
    return _git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")


def time_and_parent(commit: str) -> tuple[datetime | None, str | None]:
    """From the object itself, since `git log` hides the parent in a shallow clone."""
    header = (_git("cat-file", "commit", commit) or "").partition("\n\n")[0]
    fields = dict(line.partition(" ")[::2] for line in reversed(header.split("\n")))
    seconds = fields.get("committer", "").split()[-2:-1]
    return datetime.fromtimestamp(int(seconds[0]), UTC) if seconds else None, fields.get("parent")


def branch_of(commit: str | None) -> str | None:
    """The branch that is checked out, or the trunk if that holds a commit which is not."""
    current = _git("symbolic-ref", "--quiet", "--short", "HEAD")
    if commit is None or (current and commit == resolve("HEAD")):
        return current
    for trunk in TRUNKS:
        if any(_git("merge-base", "--is-ancestor", commit, name) is not None for name in (trunk, f"origin/{trunk}")):
            return trunk
    holding = _git("for-each-ref", "--count=1", "--format=%(refname:short)", "--contains", commit, "refs/heads")
    return holding or None


def remote() -> str | None:
    """`owner/name`, without the address or any password in it."""
    parts = (_git("remote", "get-url", "origin") or "").replace(":", "/").rstrip("/").removesuffix(".git").split("/")
    return "/".join(parts[-2:]) if len(parts) > 1 and "@" not in parts[-2] else None


def merge_base(one: str, other: str) -> str | None:
    return _git("merge-base", one, other)


def ancestors(commit: str, most: int) -> list[str]:
    """Itself first."""
    return (_git("rev-list", "--first-parent", f"--max-count={most}", commit) or "").split()
