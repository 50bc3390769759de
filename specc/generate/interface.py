"""Which calls the decoder in a bundle or a package takes."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from specc.bundle.encoder import encoder_manifest
from specc.bundle.ports import part_of, tensor_named, unit_of
from specc.bundle.step import read_encoder
from specc.errors import SpeccError, flag_text
from specc.runtime.schedule import Program
from specc.runtime.segments import program_of
from specc.schemas.bundle_pb2 import Bundle, Requirement, Tensor


class Variant(NamedTuple):
    """A program's lengths, each `None` where it is symbolic."""

    number: int  # among the programs
    batch: int | None
    new: int | None
    past: int | None
    total: int | None  # the mask's


class Interface:
    """A decoder's programs and their lengths. It raises unless they can take one token at a time."""

    def __init__(self, programs: Sequence[Program]) -> None:
        self.manifest, self.place = programs[0].manifest, str(programs[0].folder)
        self.decoder = self.manifest.decoder
        self._refuse_others()
        self.programs = [program for program in programs if program.manifest.decoder.caches]
        self.encoder = self._encoder(programs) if self.decoder.encoder.inputs else None
        self.vocabulary = tensor_named(self.manifest.outputs, self.decoder.logits).shape[-1].size
        variants = [self._variant(number, program.manifest) for number, program in enumerate(self.programs)]
        steps = [variant for variant in variants if variant.new in (None, 1) and self._can_continue(variant)]
        if not steps:
            fix = "give `export` --max-length, or compile with its lengths left symbolic"
            raise SpeccError("this decoder cannot take one token after another", fix, place=self.place)
        self._variants = [variant for variant in variants if self._can_continue(variant)]
        self._steps = sorted(steps, key=lambda variant: (variant.batch or 0, -(variant.total or 0)))

    def variants_for(self, prompts: int) -> list[Variant]:
        """Returns the variants of the batch size that suits so many prompts, widest first. The last takes one token."""
        step = next((it for it in self._steps if (it.batch or prompts) >= prompts), None)
        step = step or max(self._steps, key=lambda variant: variant.batch or 0)
        wider = (it for it in self._variants if it.batch == step.batch and (it.new or 0) > 1)
        return [*sorted((it for it in wider if it.total == step.total), key=lambda it: -(it.new or 0)), step]

    def longest(self) -> int | None:
        """The most tokens that the graphs take."""
        limits = self.decoder.longest, self.variants_for(1)[-1].total, *(n.at_most for n in self._length_needs())
        return min(filter(None, limits), default=None)

    @property
    def batches(self) -> list[int]:
        """The batch sizes that a step is built for. Any other decoder is only called with its smallest."""
        sizes = sorted({step.batch or self.row_unit for step in self._steps})
        return sizes if self.decoder.span else sizes[:1]

    @property
    def is_package(self) -> bool:
        return not self.manifest.ranks[0].model

    @property
    def row_unit(self) -> int:
        """The number that a symbolic batch must be a multiple of."""
        return unit_of(self.manifest, tensor_named(self.manifest.inputs, self.decoder.tokens).shape[0].symbol)

    @property
    def row_pieces(self) -> int:
        """Into how many pieces the ranks cut the batch of a cache, at the least."""
        caches = {cache.past for cache in self.decoder.caches}
        parts = (part_of(port) for rank in self.manifest.ranks for port in rank.inputs if port.name in caches)
        return min((math.prod(share.pieces for share in chain(*part[:1])) for part in parts), default=1)

    @property
    def has_one_row_a_rank(self) -> bool:
        """Whether each rank has a single row of its caches in the smallest batch."""
        return self.row_pieces == self.batches[0]

    @property
    def keeps_caches_in_place(self) -> bool:
        """Whether the plan lets a cache's input and output be one buffer, with a row for each text."""
        for rank in self.manifest.ranks:
            parts = {port.name: part_of(port) for port in (*rank.inputs, *rank.outputs)}
            if any(parts.get(cache.past) != parts.get(cache.present) for cache in self.decoder.caches):
                return False
        return self.has_one_row_a_rank and self._steps[0].new is None and self._steps[0].past is None

    @property
    def gives_every_position(self) -> bool:
        shape = tensor_named(self.manifest.outputs, self.decoder.logits).shape
        return len(shape) == 3 and bool(shape[1].symbol)

    @property
    def takes_left_padding(self) -> bool:
        decoder = self.decoder
        has_both = bool(decoder.mask and decoder.positions) and not decoder.counts_tokens
        return has_both and len(tensor_named(self.manifest.inputs, decoder.positions).shape) == 2

    def _encoder(self, programs: Sequence[Program]) -> Program:
        """A package has the encoder as a variant. A bundle's is a part of its ranks' graphs."""
        if not self.is_package:
            folder = programs[0].folder
            return program_of(folder, encoder_manifest(self.manifest), partial(read_encoder, folder, self.manifest))
        if encoder := next((program for program in programs if not program.manifest.decoder.caches), None):
            return encoder
        fix = "export it again with --max-length"
        raise SpeccError("this package would run its encoder again for every token", fix, place=self.place)

    def _refuse_others(self) -> None:
        switches = [flag_text("--fix", f"{it.name}=true") for it in self.manifest.inputs if _is_switch(it)]
        fixes = (
            [f"if a switch turns its cache on, compile it with {' '.join(switches)}, or compile its folder"]
            if switches
            else []
        )
        if self.decoder.obstacle:
            raise SpeccError(f"cannot generate from this decoder: {self.decoder.obstacle}", *fixes, place=self.place)
        if not self.decoder.caches:
            raise SpeccError(
                "this is no decoder: it does not take a KV cache and give it back with the new tokens added",
                *fixes,
                "export the model with its cache; a decoder that an earlier specc compiled must be compiled again",
                place=self.place,
            )
        parts = (part_of(it) for rank in self.manifest.ranks for it in rank.outputs if it.name == self.decoder.logits)
        if any(need.multiple_of > 1 for need in self._length_needs()) or any(any(part[1:-1]) for part in parts):
            fix = "compile it with --tp, --dp, --pp or --auto"
            raise SpeccError("this plan splits the tokens, so it cannot take one at a time", fix, place=self.place)

    def _length_needs(self) -> list[Requirement]:
        batch = tensor_named(self.manifest.inputs, self.decoder.tokens).shape[0].symbol
        return [need for need in self.manifest.requires if need.dim != batch]

    def _variant(self, number: int, manifest: Bundle) -> Variant:
        def size(name: str, dim: int) -> int | None:
            length = tensor_named(manifest.inputs, name).shape[dim] if name else Tensor.Length()
            return length.size if length.HasField("size") else None

        # Beside the keys and values there may be state of a fixed size, such as a window's or a convolution's.
        tokens, appended = self.decoder.tokens, (it for it in self.decoder.caches if not it.is_replaced)
        slots = [size(it.past, it.axis) for it in appended if not it.window]
        past = None if None in slots else max(filter(None, slots), default=None)
        return Variant(number, size(tokens, 0), size(tokens, 1), past, size(self.decoder.mask, 1))

    def _can_continue(self, variant: Variant) -> bool:
        """A cache of fixed length must have room for the mask, or else be a window that padding fills."""
        if self.decoder.span:
            return True
        is_shared = all(cache.is_shared or cache.is_replaced for cache in self.decoder.caches)
        if variant.past is None:
            return variant.total is None or is_shared
        if is_shared:
            return variant.total == variant.past
        return self.takes_left_padding and variant.total == variant.past + (variant.new or -1)


def _is_switch(tensor: Tensor) -> bool:
    return tensor.dtype == "bool" and all(length.size == 1 for length in tensor.shape)
