"""`rankwise history`"""

import typer

from rankwise.cli.history import judge, record, serve, store

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
for command in (
    *(record.add, record.run, judge.check, judge.accept, judge.compare),
    *(store.query, store.export, store.compact, serve.serve, serve.dashboard),
):
    app.command()(command)
app.add_typer(serve.tokens, name="token")


@app.callback()
def _history() -> None:
    """Store benchmark results, and tell real regressions from noise.

    Example: rankwise history add results.json && rankwise history check
    """
