"""The passes that every model goes through, in order."""

from collections.abc import Collection, Mapping, Sequence

from specc.errors import SpeccError
from specc.ir.graph import Graph
from specc.ir.read import read_model
from specc.ir.text import graph_text
from specc.ir.weights import mark_weight_inputs
from specc.layout.size import Size
from specc.passes.canonicalise.blocks import free_quantized_blocks
from specc.passes.canonicalise.experts import stack_experts
from specc.passes.canonicalise.lengths import forget_branch_shapes, spell_out_lengths
from specc.passes.canonicalise.loops import unroll_short_loops
from specc.passes.canonicalise.masks import look_up_masks_by_row
from specc.passes.canonicalise.packed_qkv import split_packed_qkv
from specc.passes.canonicalise.rows import free_rows
from specc.passes.canonicalise.sequences import resolve_sequences
from specc.passes.canonicalise.slices import simplify_slices
from specc.passes.fold import fold_constants, infer_shapes, remove_dead_nodes
from specc.passes.inline import inline_branches, inline_functions
from specc.passes.opset import raise_joined_opset
from specc.passes.pipeline import Pass, dump, run_passes
from specc.source.folder import DECODER
from specc.source.model import ModelLike, Source, open_graphs

LOADING: Sequence[Pass] = (
    inline_functions,
    mark_weight_inputs,
    infer_shapes,
    unroll_short_loops,
    resolve_sequences,
    inline_branches,
    forget_branch_shapes,
    simplify_slices,
    spell_out_lengths,
    look_up_masks_by_row,
    free_rows,
    fold_constants,
    remove_dead_nodes,
    raise_joined_opset,
)

# For a rank's graph, which was made from one that had been through the others.
RELOADING: Sequence[Pass] = (inline_functions, infer_shapes, fold_constants, remove_dead_nodes)

# Each tells whether it changed the graph. They come after `LOADING`, once the spec has said what must stay.
CANONICALISING: Sequence[Pass] = (split_packed_qkv, stack_experts, free_quantized_blocks)


def load_graph(
    model: ModelLike | Source,
    dims: Mapping[str, Size] | None = None,
    fix: Mapping[str, str] | None = None,
    variables: Collection[str] = (),
    passes: Sequence[Pass] = LOADING,
) -> Graph:
    """Reads a model. See `read_model` for `dims`, `fix` and `variables`."""
    source = open_graphs(model)[DECODER]
    try:
        graph = read_model(source, dims or {}, fix or {}, variables)
        dump("read_model", graph_text, graph)
        run_passes(graph, passes)
    except SpeccError as error:
        for fault in error.faults:
            fault.place = fault.place or source.place
        raise
    return graph


def canonicalise(graph: Graph) -> None:
    for run in CANONICALISING:
        if run(graph):
            fold_constants(graph)
            remove_dead_nodes(graph)
        dump(run.__name__, graph_text, graph)
