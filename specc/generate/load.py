"""Loading a decoder's ranks for generating, rewritten as the step where their graphs allow it."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from specc.bundle.encoder import decoder_manifest
from specc.bundle.step import read_decoder, step_manifest, widen_caches
from specc.decoder.cpu import keep_whole_scores, reshape_weights_in_place
from specc.decoder.head import keep_last_position
from specc.decoder.inputs import DecoderInputs
from specc.decoder.step import cache_widths, make_step, spread_biases
from specc.decoder.switches import Switches, SwitchFinder, merge_switches
from specc.errors import UnsupportedError
from specc.gc_pause import gc_paused
from specc.generate.interface import Interface
from specc.ir.graph import Graph
from specc.passes.fuse import FUSING
from specc.passes.pipeline import Pass, dump_scope, run_passes
from specc.runtime.backend import Backend
from specc.runtime.loaded import load_intact
from specc.runtime.schedule import Program
from specc.runtime.segments import program_of
from specc.schemas.bundle_pb2 import Bundle

_CHUNK = 128  # tokens of a prompt in one call, whose activations then stay in the processor's caches


class LoadedDecoder:
    """A decoder's ranks, ready to take steps. All processes make one at the same point.

    `fuses` allows fused operators, `longest` is the most tokens that a text can have, and `edit` may change each
    program before it is loaded.
    """

    def __init__(
        self,
        interface: Interface,
        backend: Backend[Any],
        fuses: bool,
        longest: int,
        edit: Callable[[Program], Program] = lambda program: program,
    ) -> None:
        self.interface, self.backend, self.longest = interface, backend, longest
        self.switches, self.pools_tokens, programs = (
            Switches(list(interface.decoder.switches)),
            False,
            interface.programs,
        )
        if not interface.is_package:
            with gc_paused():
                programs = [self._rewritten(fuses and backend.runner.bind is not None)]
        self.programs = [load_intact(edit(program), backend) for program in programs]
        self.encoder = load_intact(edit(interface.encoder), backend) if interface.encoder else None

    @property
    def chunk(self) -> int:
        """The most tokens of a prompt that a step reads."""
        return 1 if self.interface.decoder.takes_one_token else self.longest if self.pools_tokens else _CHUNK

    def _rewritten(self, fuses: bool) -> Program:
        """Every rank must be called in the same way, so either all become the step or none does."""
        job, (program,) = self.backend.job, self.interface.programs
        decoder, graphs = program.manifest.decoder, self._read()
        self._examine([DecoderInputs(graph, decoder) for graph in graphs.values()])
        if self.backend.runner.bind and self.interface.keeps_caches_in_place:
            with job.raise_on_all():
                step = _as_step(graphs, program.manifest, self.longest, self.chunk, fuses)
            if all(job.gather(step is not None)) and step:
                for widths in job.gather([cache_widths(graph, step.decoder) for graph in graphs.values()]):
                    widen_caches(step, widths)
                return program_of(program.folder, step, graphs.pop)
            graphs = self._read()
        with job.raise_on_all():
            for rank, graph in graphs.items():
                with dump_scope(f"rank{rank}"):
                    run_passes(graph, [*(FUSING if fuses else ()), partial(keep_last_position, logits=decoder.logits)])
        return program_of(program.folder, decoder_manifest(program.manifest), graphs.pop)

    def _read(self) -> dict[int, Graph]:
        job, (program,) = self.backend.job, self.interface.programs
        with job.raise_on_all():
            ranks = job.ranks(len(program.manifest.ranks))
            return {rank: read_decoder(program.folder, program.manifest, rank) for rank in ranks}

    def _examine(self, ranks: Sequence[DecoderInputs]) -> None:
        """Finds the short cuts that any rank's graph forbids."""
        job = self.backend.job
        with job.raise_on_all():
            own = [(SwitchFinder(inputs, self.longest).switches, inputs.pools_tokens()) for inputs in ranks]
        found = list(itertools.chain(*job.gather(own)))
        self.switches = merge_switches([Switches(*switches) for switches, _ in found])
        self.pools_tokens = any(pools for _, pools in found)


def _as_step(graphs: Mapping[int, Graph], manifest: Bundle, longest: int, chunk: int, fuses: bool) -> Bundle | None:
    """Rewrites the graphs and returns their manifest. If that cannot be done, they are of no more use."""
    try:
        step = step_manifest(manifest, longest)
        tuning: list[Pass] = [partial(keep_whole_scores, pairs=chunk * longest), reshape_weights_in_place] * fuses
        for rank, graph in graphs.items():
            with dump_scope(f"rank{rank}"):
                make_step(graph, manifest.decoder, step, fuses)
                run_passes(graph, [partial(spread_biases, span=step.decoder.span), *tuning])
    except UnsupportedError:
        return None
    return step
