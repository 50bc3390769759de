"""Loading a model with one symbol for its batch, which exporters often name anew in each input."""

from collections.abc import Mapping

from specc.ir.batch import batch_names, batch_of
from specc.ir.graph import Graph
from specc.layout.size import Size, symbols
from specc.passes.load import load_graph
from specc.rules import rule_of
from specc.rules.rows import independent_batch
from specc.source.model import Source


def load_with_one_batch(source: Source, dims: Mapping[str, int], fix: Mapping[str, str]) -> Graph:
    """The graph, with one symbol for the batch where the inputs name it differently but must agree on it."""
    graph = load_graph(source, dims, fix)
    batch, equal, broadcast = batch_of(graph), batch_names(graph, False), batch_names(graph, True)

    def renamed(names: set[Size]) -> Graph:
        aliases = {str(name): batch for name in sorted(names - {batch}, key=str)}
        tied = load_graph(source, {**dims, **aliases}, fix)
        tied.batch_aliases, tied.broadcasts_rows = aliases, names != equal
        return tied

    # Repeating a single row is the same as broadcasting it, if rows are independent and every output gets them all.
    if broadcast != equal and _outputs_have_all(graph, broadcast):
        tied = renamed(broadcast)
        if independent_batch(tied, {node: rule_of(node) for node in tied.nodes}):
            return tied
    return renamed(equal) if len(equal) > 1 else graph


def _outputs_have_all(graph: Graph, names: set[Size]) -> bool:
    wanted = {atom for name in names for atom in symbols(name)}
    found = (set(symbols(length)) for value in graph.outputs for length in value.dims)
    return all(wanted <= atoms or (not wanted & atoms and all(a.kind == "input" for a in atoms)) for atoms in found)
