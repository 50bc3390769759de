"""A decoder's ranks, rewritten for generating and loaded."""

from collections.abc import Sequence
from typing import Any

import onnx

from specc.bundle.read import read_graph
from specc.collector import collector_paused
from specc.generate.interface import Interface
from specc.ir.schema import SPECC
from specc.ir.source.model import Source
from specc.ir.write import write_model
from specc.passes.fuse import fuse
from specc.passes.last_position import keep_last_position
from specc.passes.load import RELOADING, load_graph
from specc.runtime.backend import Backend
from specc.runtime.loaded import LoadedProgram, load_intact
from specc.runtime.segments import open_bundle


def load_ranks(
    interface: Interface, backend: Backend[Any], fuses: bool, longest: int
) -> tuple[Sequence[LoadedProgram[Any]], bool]:
    """The programs, and whether their caches are shared. A package's segments are run as they are."""
    job, folder = backend.job, interface.programs[0].folder
    if interface.is_package:
        return [load_intact(program, backend) for program in interface.programs], interface.is_shared
    fuses = fuses and backend.runner.bind is not None  # the trials run on the CPU, and prove nothing of other kernels
    shares = fuses and not interface.decoder.counts_tokens and interface.variants_for(1)[-1].past is None
    while True:
        with job.raise_on_all():
            ranks = job.ranks(len(interface.manifest.ranks))
            graphs = {rank: rewritten(interface, rank, fuses, longest if shares else 0) for rank in ranks}
        if all(job.gather(all(graphs.values()))):
            break
        shares = False  # every rank must call its caches in the same way
    with job.raise_on_all():
        program = open_bundle(folder, graphs={rank: graph for rank, graph in graphs.items() if graph})
    return [load_intact(program, backend)], shares or interface.is_shared


@collector_paused()
def rewritten(interface: Interface, rank: int, fuses: bool, longest: int) -> onnx.ModelProto | None:
    """With a `longest` text the caches are to be shared, and the result is `None` if they cannot be."""
    folder, file, decoder = interface.programs[0].folder, interface.manifest.ranks[rank].model, interface.decoder
    stored = read_graph(folder, file)
    graph = load_graph(Source(stored, folder / file), passes=RELOADING)
    if fuses and not fuse(graph, decoder, longest):
        return None
    keep_last_position(graph, decoder.logits)
    model = write_model(graph, typed=bool)
    # Ranks bind a transfer by its declared type, so they must keep the ones that they have in common.
    moved = {name for node in stored.graph.node if node.domain == SPECC for name in (*node.input, *node.output)}
    declared = {info.name: info for info in stored.graph.value_info if info.name in moved}
    for info in model.graph.value_info:
        info.CopyFrom(declared.get(info.name, info))
    return model
