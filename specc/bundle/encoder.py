"""An encoder in a bundle's manifest: where the ranks' graphs part, and the manifests of the two parts."""

import copy

from specc.bundle.layouts import port_of
from specc.bundle.ports import declared_tensor
from specc.decoder.encoder import sides_of
from specc.ir.names import fresh
from specc.lower.names import LocalNames
from specc.lower.rank import RankModel
from specc.plan.plan import Plan
from specc.plan.schedule.actions import Compute
from specc.schemas.bundle_pb2 import Bundle, Decoder


class EncoderWriter:
    """Completes the `encoder` of a decoder's entry, a rank at a time.

    An encoding is kept in the layout and on the stage in which the steps read it, so that no step moves it.
    """

    def __init__(self, plan: Plan, names: LocalNames, decoder: Decoder) -> None:
        self._decoder, self._sides, taken = decoder, sides_of(plan.graph, decoder), dict(plan.graph.taken)
        computing = (action for action in plan.actions if isinstance(action, Compute))
        read = (held for it in computing if not self._sides.step.isdisjoint(it.node.results) for held in it.operands)
        self._held = [
            held for held in dict.fromkeys([*read, *plan.outputs]) if held and held.value in self._sides.encoder
        ]
        self._names = {held[:2]: "" for held in self._held}
        for value, layout in self._names:
            tensor = declared_tensor(value)
            tensor.name = self._names[value, layout] = fresh(taken, "specc.encoding")
            decoder.encoder.encodings.add(tensor=tensor, value=names[value, layout])

    def add(self, rank: int, model: RankModel) -> None:
        entry = self._decoder.encoder.ranks.add()
        for value, layout, _ in (held for held in self._held if held in model.held):
            entry.encodings.append(port_of(self._names[value, layout], value.dims, layout, rank))
        for position, values in enumerate(model.transfers):
            if not self._sides.encoder.isdisjoint(values):
                entry.encoder_transfers.append(position)
            elif not self._sides.step.isdisjoint(values):
                entry.step_transfers.append(position)


def encoder_manifest(manifest: Bundle) -> Bundle:
    """Returns the manifest of the ranks' graphs after `keep_encoder`."""
    part, encoder = copy.deepcopy(manifest), manifest.decoder.encoder
    for field in ("decoder", "inputs", "outputs", "requires", "reshaped"):
        part.ClearField(field)
    part.inputs.extend(tensor for tensor in manifest.inputs if tensor.name in encoder.inputs)
    part.outputs.extend(encoding.tensor for encoding in encoder.encodings)
    dims = {length.symbol for tensor in part.inputs for length in tensor.shape}
    part.requires.extend(need for need in manifest.requires if need.dim in dims)
    for rank, whole, own in zip(part.ranks, manifest.ranks, encoder.ranks, strict=True):
        del rank.inputs[:], rank.outputs[:]
        rank.inputs.extend(port for port in whole.inputs if port.name in encoder.inputs)
        rank.outputs.extend(own.encodings)
    return part


def decoder_manifest(manifest: Bundle) -> Bundle:
    """Returns the manifest of the ranks' graphs after `drop_encoder`. Without an encoder it is the same."""
    part, encoder = copy.deepcopy(manifest), manifest.decoder.encoder
    del part.inputs[:]
    part.inputs.extend(tensor for tensor in manifest.inputs if tensor.name not in encoder.inputs)
    part.inputs.extend(encoding.tensor for encoding in encoder.encodings)
    for rank, whole, own in zip(part.ranks, manifest.ranks, encoder.ranks, strict=False):
        del rank.inputs[:]
        rank.inputs.extend([*(port for port in whole.inputs if port.name not in encoder.inputs), *own.encodings])
    return part


def encoded_length(decoder: Decoder) -> str:
    """Returns the formula for the length in which the encodings of texts differ, or nothing if they have none."""
    tensors = (encoding.tensor for encoding in decoder.encoder.encodings)
    return next((length.symbol for tensor in tensors for length in tensor.shape[1:] if length.symbol), "")
