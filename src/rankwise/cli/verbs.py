"""What all verbs do alike: their help, and what they say on standard error."""

import inspect
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import typer

from rankwise.core.text import printable

if TYPE_CHECKING:
    from rankwise.core.terminal import Block


def group(about: str, *verbs: Callable[..., None], completion: bool = False) -> typer.Typer:
    """A verb is named after its function, and its docstring is its help."""
    # Rich's help pages would double the start-up time.
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=completion,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
        **_help(about),
    )
    for verb in verbs:
        # What follows the job's program is the job's.
        settings = {"allow_interspersed_args": "command" not in inspect.signature(verb).parameters}
        app.command(name_of(verb), context_settings=settings, **_help(verb.__doc__ or ""))(verb)
    return app


def name_of(verb: Callable[..., None]) -> str:
    return verb.__name__.strip("_").replace("_", "-")


def _help(text: str) -> dict[str, Any]:
    """The examples are left unwrapped, so that they can be copied."""
    text = inspect.cleandoc(text)
    return {"help": text.replace("\n\nExample", "\n\n\b\nExample"), "short_help": text.split(".")[0] + "."}


def complain(message: object) -> None:
    print("rankwise: " + "\n".join(map(printable, str(message).split("\n"))), file=sys.stderr)


def write_and_show(result: Any, html: str | None, blocks: "Iterable[Block] | None") -> None:
    """The result is printed even if its page cannot be written. With no blocks, it is printed as JSON."""
    from rankwise.core.terminal import show

    try:
        if html is not None:
            result.write_html(html)
    finally:
        show(result, blocks)
    wrote(html)


def wrote(*paths: str | None) -> None:
    """For files that a verb writes besides what it prints."""
    for path in filter(None, paths):
        print(printable(f"Wrote {path}."), file=sys.stderr)
