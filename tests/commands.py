"""The tree of commands, for tests of all of them."""

import typer

from rankwise.cli.main import build_app


def _walk(command, path):
    yield path, command
    for name, child in getattr(command, "commands", {}).items():
        yield from _walk(child, (*path, name))


COMMANDS = dict(_walk(typer.main.get_command(build_app()), ()))


def check_arguments(words):
    """Raises unless a verb would accept these words. It runs nothing."""
    path = max((path for path in COMMANDS if tuple(words[: len(path)]) == path), key=len)
    assert not hasattr(COMMANDS[path], "commands"), f"{words} names no verb"
    COMMANDS[path].make_context(" ".join(path), words[len(path) :])
