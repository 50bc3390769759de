"""Writing a plan as a bundle."""

import json
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import xxhash
from google.protobuf import json_format

from specc.bundle.encoder import EncoderWriter
from specc.bundle.layouts import port_of
from specc.bundle.overlap import with_plain_ports
from specc.bundle.ports import declared_tensor
from specc.bundle.read import FORMAT, MANIFEST, RECORD
from specc.bundle.record.write import record_bytes
from specc.bundle.weights import write_weights
from specc.decoder.interface import interface_of
from specc.decoder.padding import padding_obstacle
from specc.errors import SpeccError
from specc.files import PathLike, whole_folder
from specc.gc_pause import gc_paused
from specc.ir.graph import Value
from specc.ir.infer.shapes import may_copy
from specc.ir.inputs import names_of
from specc.lower.names import LocalNames, local_names
from specc.lower.rank import rank_models
from specc.lower.weights import WeightGroups
from specc.passes.load import load_graph
from specc.plan.plan import Plan
from specc.rules.rows import independent_batch
from specc.schemas.bundle_pb2 import Bundle, Decoder, Default, ReshapedLength
from specc.source.fingerprint import fingerprinting
from specc.source.folder import PLAIN

_OWN_FILE = re.compile(rf"{MANIFEST}|{RECORD}|rank\d+\.onnx|weights\d+-\d+\.bin|\.DS_Store")


def write_bundle(plan: Plan, path: PathLike, text_files: Mapping[str, Path] | None = None) -> None:
    """Whole or not at all, and the same bytes every time."""
    with whole_folder(path, "a bundle", _is_bundle) as folder:
        manifest, weight_groups = write_graphs(plan, lambda name, data: (folder / name).write_bytes(data))
        with fingerprinting(plan.graph.source) as fingerprint:
            manifest.weights.extend(write_weights(weight_groups, folder))
            manifest.fingerprint, manifest.model = fingerprint(), plan.graph.source.name
        for name, source in (text_files or {}).items():
            shutil.copyfile(source, folder / name)
            manifest.text_files.append(name)
        fields = {"format": FORMAT, "requires": []} | json_format.MessageToDict(
            manifest, preserving_proto_field_name=True
        )
        (folder / MANIFEST).write_text(json.dumps(fields, indent=1) + "\n")


@gc_paused()
def write_graphs(plan: Plan, save: Callable[[str, bytes], object]) -> tuple[Bundle, WeightGroups]:
    """All that does not take reading the weights. `save` is given each file's name and content."""
    names, weight_groups, manifest = local_names(plan), WeightGroups(plan), _manifest(plan)
    encoder = _encoder_writer(plan, names, manifest.decoder)
    for rank, model in enumerate(rank_models(plan, names, weight_groups)):
        if encoder:
            encoder.add(rank, model)
        entry = manifest.ranks.add(model=f"rank{rank}.onnx", stage=plan.stage_axis.coordinate(rank))
        entry.inputs.extend(port_of(value.name, value.dims, plan.inputs[value], rank) for value in model.inputs)
        entry.outputs.extend(port_of(it.name, it.dims, layout, rank, is_output=True) for it, layout, _ in model.outputs)
        for value, layout, _ in model.defaults:
            entry.defaults.add(default=value.name, port=port_of(names[value, layout], value.dims, layout, rank))
        data = with_plain_ports(model.data, entry, manifest)
        manifest.graphs.add(path=entry.model, bytes=len(data), checksum=xxhash.xxh3_128_hexdigest(data))
        save(entry.model, data)
    save(RECORD, record_bytes(plan, names))
    return manifest, weight_groups


def _encoder_writer(plan: Plan, names: LocalNames, decoder: Decoder) -> EncoderWriter | None:
    try:
        return EncoderWriter(plan, names, decoder) if decoder.encoder.inputs else None
    except SpeccError as error:  # a bundle that cannot generate still runs
        decoder.obstacle = error.message
        return None


def _manifest(plan: Plan) -> Bundle:
    graph, batch = plan.graph, independent_batch(plan.graph, plan.shardings.rules)
    written = graph.source.proto.graph
    manifest = Bundle(
        format=FORMAT,
        mesh=plan.spec.mesh,
        inputs=map(declared_tensor, graph.inputs),
        outputs=(declared_tensor(graph.values[info.name]) for info in written.output),
        defaults=map(_default, graph.defaults),
        fixed=plan.spec.fix,
        plan=RECORD,
        batch=batch,
        pads_batch=bool(batch),
        broadcasts_rows=graph.broadcasts_rows,
        decoder=_decoder(plan),
        dtype="" if graph.source.dtype == PLAIN else graph.source.dtype,
    )
    for name in plan.requires | graph.longest:
        manifest.requires.add(dim=name, multiple_of=plan.requires.get(name, 1), at_most=graph.longest.get(name))
    manifest.reshaped.extend(
        ReshapedLength(length=str(length), copied=str(copied))
        for length, copied in dict.fromkeys(pair for node in graph.nodes + graph.removed for pair in may_copy(node))
    )
    infos = {info.name: info for info in written.input}
    for tensor in manifest.inputs:
        for dim, length in enumerate(tensor.shape):
            if length.symbol:
                length.aliases.extend(name for name in names_of(infos[tensor.name], dim) if name != length.symbol)
    return manifest


def _decoder(plan: Plan) -> Decoder | None:
    """Where `--dim` has fixed the length of the mask, a shorter text is padded, which must not change its answer."""
    decoder, bound = interface_of(plan.graph), {dim.name: dim.size for dim in plan.spec.dims}
    if decoder and decoder.mask and bound and isinstance(slots := plan.graph.values[decoder.mask].dims[1], int):
        unbound = load_graph(plan.graph.source, fix={it.name: it.value for it in plan.spec.fix})
        decoder.obstacle = padding_obstacle(unbound, decoder, slots)
    return decoder


def _default(value: Value) -> Default:
    if value.known is None:
        return Default(tensor=declared_tensor(value))
    return Default(tensor=declared_tensor(value), is_compiled_in=True, value=json.dumps(value.known.tolist()))


def _is_bundle(folder: Path) -> bool:
    """A bundle with anything of the user's in it is not ours to replace."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return False
    if not isinstance(manifest, dict) or not {"format", "ranks"} <= manifest.keys():
        return False
    copied = manifest["text_files"] if isinstance(manifest.get("text_files"), list) else []
    return all(_OWN_FILE.fullmatch(entry.name) or entry.name in copied for entry in folder.iterdir())
