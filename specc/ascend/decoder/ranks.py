"""Choosing how a decoder is exported for texts up to some length."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence

import onnx

from specc.ascend.chips.target import Target
from specc.ascend.decoder.cache import take_stored
from specc.ascend.decoder.interface import check_lengths, package_manifest, span_bindings, window_bindings
from specc.ascend.decoder.step import static_step_passes
from specc.ascend.legalise.ranks import Ranks
from specc.ascend.legalise.stack import Stack, UnequalLayersError, shorten
from specc.bundle.decoder_feeds import cache_shape
from specc.bundle.ports import tensor_named
from specc.bundle.step import feature_pieces, read_decoder, step_manifest, widen_caches
from specc.decoder.inputs import DecoderInputs
from specc.decoder.padding import padding_obstacle
from specc.decoder.step import cache_widths, make_step
from specc.decoder.switches import Switches, SwitchFinder, merge_switches
from specc.errors import SpeccError, UnsupportedError, warn
from specc.gc_pause import gc_paused
from specc.ir.graph import Graph
from specc.ir.write import write_model
from specc.passes.decompose.grouped import refuse_variations
from specc.passes.fold import infer_shapes
from specc.passes.pipeline import dump_scope, run_passes
from specc.runtime.schedule import Program
from specc.schemas.bundle_pb2 import Bundle, Decoder


def decoder_ranks(
    bundle: Program, batches: Sequence[Mapping[str, int]], longest: int, takes_left_padding: bool, shortens: bool
) -> tuple[Ranks, list[dict[str, int]]]:
    """Returns the ranks, and the lengths of each variant, for each of the batches that the user named."""
    manifest = bundle.manifest
    check_lengths(manifest, batches[0], longest)
    try:
        ranks = _StepRanks(bundle, longest, shortens)
        return ranks, [it for dims in batches for it in span_bindings(manifest, dims, longest)]
    except UnsupportedError as error:
        refusal = f"this decoder cannot be built for any prompt, since {error.reason}"
        if manifest.decoder.encoder.inputs:
            fix = "where the plan is the cause, compile it with --tp, or with fewer stages"
            raise SpeccError(refusal, fix) from None
        if not takes_left_padding:
            raise SpeccError(refusal, "give each length with --dim, or export the model with position_ids") from None
        if obstacle := _padding_obstacle(bundle, longest):
            raise SpeccError(refusal, f"nor can its texts be padded: {obstacle}") from None
        warn(f"this decoder's cache will be copied on every token, since {error.reason}")
    bindings = [it for dims in batches for it in window_bindings(manifest, dims, longest)]
    return Ranks(bundle.folder, manifest), bindings


def fixed_ranks(bundle: Program, bindings: Sequence[Mapping[str, int]]) -> Ranks:
    """Returns the ranks as they are, for the user's lengths. A decoder then generates only if padding is harmless."""
    manifest, longest = copy.deepcopy(bundle.manifest), max(max(dims.values(), default=0) for dims in bindings)
    if manifest.decoder.caches and not manifest.decoder.obstacle:
        manifest.decoder.obstacle = _padding_obstacle(bundle, longest)
    return Ranks(bundle.folder, manifest)


def _padding_obstacle(bundle: Program, longest: int) -> str:
    graphs = (read_decoder(bundle.folder, bundle.manifest, rank) for rank in range(len(bundle.manifest.ranks)))
    return next(filter(None, (padding_obstacle(graph, bundle.manifest.decoder, longest) for graph in graphs)), "")


class _StepRanks(Ranks):
    @gc_paused()
    def __init__(self, bundle: Program, longest: int, shortens: bool) -> None:
        self._step, old = step_manifest(bundle.manifest, longest), bundle.manifest.decoder
        if len(shape := tensor_named(self._step.outputs, old.logits).shape) != 3 or not shape[1].symbol:
            raise UnsupportedError("it gives logits only for the end of a chunk")
        # A batch that was fixed when compiling has no proof, so it rests on the search for pooling nodes alone.
        is_fixed = bool(tensor_named(self._step.inputs, old.tokens).shape[0].size)
        self._step.decoder.has_independent_rows = bundle.manifest.pads_batch or is_fixed
        self._stacks: dict[int, Stack] = {}
        graphs = [self._rewritten(bundle, rank, shortens) for rank in range(len(self._step.ranks))]
        widen_caches(self._step, (self._cache_widths(graph, rank, old) for rank, graph in enumerate(graphs)))
        super().__init__(bundle.folder, package_manifest(self._step))
        self._models = [self._with_stored_caches(graph, rank) for rank, graph in enumerate(graphs)]

    def model(self, bound: Bundle, rank: int) -> onnx.ModelProto:
        return copy.deepcopy(self._models[rank])

    def shorten(self, graph: Graph, rank: int) -> Stack | None:
        """The models were shortened before they became the step."""
        if stack := self._stacks.get(rank):
            stack.seal(graph)
        return stack

    def prepare(self, graph: Graph, bound: Bundle, target: Target) -> None:
        width = tensor_named(bound.inputs, bound.decoder.tokens).shape[1].size
        run_passes(graph, static_step_passes(bound.decoder, width, target))

    def _rewritten(self, bundle: Program, rank: int, shortens: bool) -> Graph:
        """Returns the rank as the step, with its lengths still symbolic."""
        old, decoder = bundle.manifest.decoder, self._step.decoder
        with dump_scope(f"rank{rank}"):
            graph = read_decoder(bundle.folder, bundle.manifest, rank)
            if shortens and (stack := shorten(graph)):
                _check_ports(stack, self._step, rank)
                self._stacks[rank] = stack
            inputs = DecoderInputs(graph, old)
            switches = merge_switches([SwitchFinder(inputs, decoder.longest).switches, Switches(decoder.switches)])
            if switches.unsteady:
                raise SpeccError(
                    f"this decoder changes how it treats a text with every token from {switches.unsteady} on, "
                    "and a package cannot follow that",
                    f"give --max-length {switches.unsteady - 1} or less",
                )
            decoder.switches[:] = switches.lengths
            # The longest text of a call decides how all its rows are treated.
            decoder.has_independent_rows &= not (inputs.pools_tokens() or switches.lengths)
            make_step(graph, old, self._step, fuses=True)
            run_passes(graph, [_check_attention])
        return graph

    def _cache_widths(self, graph: Graph, rank: int, old: Decoder) -> dict[str, int]:
        widths = cache_widths(graph, old)
        dropped = self._stacks[rank].counterparts if rank in self._stacks else {}
        return widths | {name: widths[kept] for name, kept in dropped.items() if kept in widths}

    def _with_stored_caches(self, graph: Graph, rank: int) -> onnx.ModelProto:
        with dump_scope(f"rank{rank}"):
            run_passes(graph, [self._take_stored_caches, infer_shapes])
        return write_model(graph, typed=bool)

    def _take_stored_caches(self, graph: Graph) -> None:
        for cache in (
            cache for cache in self._step.decoder.caches if cache.past in graph.values and not cache.is_replaced
        ):
            pieces, features = feature_pieces(self._step, cache.past), cache_shape(self._step, cache, 0, 0)[3]
            padded = tensor_named(self.manifest.inputs, cache.past).shape[3].size
            take_stored(graph, graph.values[cache.past], features // pieces, padded // pieces)


def _check_ports(stack: Stack, step: Bundle, rank: int) -> None:
    """Checks that the manifest says the same of a dropped layer's inputs and outputs as of the template's."""
    decoder, ports, said = step.decoder, step.ranks[rank], defaultdict[str, list[object]](list)
    for tensor in step.inputs:
        said[tensor.name].append((tensor.dtype, tensor.shape))
    for tensor in step.outputs:  # their symbols are never bound
        said[tensor.name].append((tensor.dtype, [length.size for length in tensor.shape]))
    for port in (*ports.inputs, *ports.outputs):
        said[port.name].append(port.dims)
    for cache in decoder.caches:
        for name in (cache.past, cache.present):
            said[name].append((stack.kept(cache.past), stack.kept(cache.present), cache.axis, cache.is_replaced))
    for encoding in decoder.encoder.encodings:
        said[encoding.tensor.name].append("encoding")
    for name in (decoder.tokens, decoder.embeddings, decoder.logits):
        said[name].append(name)
    if any(said.get(name) != said.get(kept) for name, kept in stack.counterparts.items()):
        raise UnequalLayersError


def _check_attention(graph: Graph) -> None:
    for node in (node for node in graph if node.op == "GroupQueryAttention"):
        try:
            refuse_variations(node)
        except UnsupportedError as error:
            raise UnsupportedError(f"{node.origin!r} {error.reason}") from None
