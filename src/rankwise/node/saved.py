"""Compares the examinations that several nodes have saved."""

from rankwise.core.errors import RankwiseError
from rankwise.inputs.discover import Paths, discover, listed
from rankwise.inputs.saved import saved_results, saved_text
from rankwise.inputs.sources import Source
from rankwise.node import results as node
from rankwise.node.fleet import compare


def compare_nodes(paths: Paths) -> node.NodeComparison:
    sources, warnings = discover(listed(paths), "saved examinations")
    found: list[tuple[Source, node.Examination]] = []
    for source in sources:
        try:
            own = saved_results(saved_text(source), source.name, node.FORMAT, node.VERSION, node.Examination)
            warnings += [] if own else [f"{source.name} is not the JSON of rankwise doctor, and is passed over."]
            found += [(source, each) for each in own]
        except RankwiseError as error:
            warnings.append(str(error))
    if len(found) < 2:
        raise RankwiseError(
            f"A comparison needs two nodes or more, and there {'is 1' if found else 'are none'}. "
            f"{''.join(f'{each} ' for each in warnings[:3])}Save each node's with: rankwise doctor --json > "
            "$(hostname).json"
        )
    names = [each.inventory.host for _, each in found]
    if len(set(names)) < len(names):  # as in containers
        names = [f"{name} ({source.name})" for name, (source, _) in zip(names, found, strict=True)]
    if len(set(names)) < len(names):
        names = [f"{name} #{number}" for number, name in enumerate(names, 1)]
    return compare({name: each for name, (_, each) in zip(names, found, strict=True)}, warnings)
