"""`rankwise history`"""

from rankwise.cli.history import judge, record, serve, store
from rankwise.cli.verbs import group

_ABOUT = """Store benchmark results, and tell real regressions from noise.

Example: rankwise history add results.json && rankwise history check
"""
_TOKENS = """Let runners upload to `history serve`.

Example: rankwise history token create gpu-box-1
"""

app = group(
    _ABOUT,
    *(record.add, record.run, judge.check, judge.accept, judge.compare),
    *(store.query, store.export, store.compact, serve.serve, serve.dashboard),
)
app.add_typer(group(_TOKENS, serve.create, serve.list_, serve.revoke), name="token")
