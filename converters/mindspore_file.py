"""The two forms of a MindSpore strategy file, JSON and protobuf, as one plain value."""

import json
from dataclasses import dataclass, field
from typing import Any

from google.protobuf import message

from specc.converters.lost_details import LostDetails
from specc.errors import Faults, SpeccError
from specc.schemas import mindspore_pb2 as ms
from specc.spec.text.item import Item, quoted
from specc.spec.validate import check_ranks

WHOLE = -1

_STAGE, _OPERATORS, _PARAMETERS = "current_stage", "parallel_strategy_item", "parallel_layout_item"
_SAVED_STAGE = 2  # what MindSpore 2.10 writes as `current_stage`, pipeline or not
_UNREAD = {
    "field": "a split by fields is not read",
    "param_split_shape": "a manual split is read as equal blocks",
    "opt_weight_shard_size": "the optimiser's further split of parameters is not read",
    "opt_weight_shard_step": "the optimiser's further split of parameters is not read",
}


@dataclass
class StoredOperator:
    """An operator's entry in a strategy file: the cuts of each operand, and its stage."""

    cuts: list[list[int]]
    stage: int = 0
    place: str = field(default="", compare=False)


@dataclass
class StoredParameter:
    """A parameter's entry in a strategy file: its device matrix and tensor map."""

    matrix: list[int]
    tensor_map: list[list[int]]  # for each dimension, its axes of the matrix, major first, counted from the right
    shape: list[int] | None = None  # the binary form has none
    place: str = field(default="", compare=False)


@dataclass
class StrategyFile:
    """The contents of a MindSpore strategy file, whichever form it is stored in."""

    operators: dict[str, StoredOperator] = field(default_factory=dict)  # by `<Op>_<parameter>`
    parameters: dict[str, StoredParameter] = field(default_factory=dict)


def is_binary_form(content: bytes) -> bool:
    """The tag of `current_stage` comes first, and no text starts with it."""
    return content.startswith(b"\x08")


def is_json_form(document: Item) -> bool:
    return isinstance(document.value, dict) and bool(document.value.keys() & {_STAGE, _OPERATORS, _PARAMETERS})


def from_binary(content: bytes, name: str, losses: LostDetails) -> StrategyFile:
    try:
        proto = ms.ParallelStrategyMap.FromString(content)
    except message.DecodeError:
        proto = ms.ParallelStrategyMap()
    keys = [item.node_name for item in proto.parallel_strategy_item]
    keys += [item.param_name for item in proto.parallel_layout_item]
    if not proto.IsInitialized() or not all(isinstance(key, str) for key in keys):
        raise SpeccError("this is not a spec or a MindSpore strategy file, or it is cut short", place=name)
    operators = {
        item.node_name: {
            "stage": item.parallel_strategys.stage,
            "parallel_strategy": [list(cuts.dim) for cuts in item.parallel_strategys.parallel_strategy],
        }
        for item in proto.parallel_strategy_item
    }
    parameters = {item.param_name: _layout_as_json(item.parallel_layouts) for item in proto.parallel_layout_item}
    if len(operators) + len(parameters) < len(keys):
        raise SpeccError("the file gives an operator or a parameter twice", place=name)
    return from_json(Item.of({_OPERATORS: operators, _PARAMETERS: parameters}, name), losses)


def from_json(document: Item, losses: LostDetails) -> StrategyFile:
    file, faults = StrategyFile(), Faults()
    for section, content in document.entries("a strategy file", "{...}").items():
        if section not in (_OPERATORS, _PARAMETERS):
            losses.add("these sections are not read", *{section} - {_STAGE})
            continue
        for key, item in content.entries(f"`{section}`", "{name: {...}}").items():
            with faults.collect():
                if section == _OPERATORS:
                    file.operators[key] = _read_operator(key, item)
                else:
                    file.parameters[key] = _read_parameter(key, item, losses)
    faults.raise_any()
    return file


def to_binary(file: StrategyFile) -> bytes:
    proto = ms.ParallelStrategyMap(current_stage=_SAVED_STAGE)
    for key, operator in file.operators.items():
        cuts = [ms.ParallelStrategy(dim=operand) for operand in operator.cuts]
        strategy = ms.ParallelStrategys(stage=operator.stage, parallel_strategy=cuts)
        proto.parallel_strategy_item.add(node_name=key, parallel_strategys=strategy)
    for name, parameter in sorted(file.parameters.items()):
        layouts = ms.ParallelLayouts(
            dev_matrix=[ms.DevMatrix(dim=parameter.matrix)],
            tensor_map=[ms.TensorMap(dim=_flat(parameter.tensor_map))],
            param_split_shape=[ms.ParamSplitShape()],
            indices_offset=[ms.IndicesOffset()],
            field=0,
            opt_weight_shard_step=0,
            opt_weight_shard_size=0,
        )
        proto.parallel_layout_item.add(param_name=name, parallel_layouts=layouts)
    return proto.SerializeToString()


def to_json(file: StrategyFile) -> bytes:
    operators = {key: {"stage": op.stage, "parallel_strategy": op.cuts} for key, op in file.operators.items()}
    parameters = {
        name: {
            "dev_matrix": parameter.matrix,
            "tensor_map": _flat(parameter.tensor_map),
            "tensor_shape": parameter.shape,
        }
        | dict.fromkeys(("field", "opt_weight_shard_step", "opt_weight_shard_size"), 0)
        for name, parameter in file.parameters.items()
    }
    data = {_STAGE: _SAVED_STAGE, _OPERATORS: operators, _PARAMETERS: parameters}
    return json.dumps(data, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()


def _flat(tensor_map: list[list[int]]) -> list[int]:
    """What is written has at most one axis for each dimension, which is all that the JSON form can say."""
    return [axis for (axis,) in (axes or [WHOLE] for axes in tensor_map)]


def _layout_as_json(layouts: ms.ParallelLayouts) -> dict[str, Any]:
    maps = [list(tensor_map.dim) for tensor_map in layouts.tensor_map]
    return {
        "dev_matrix": [size for matrix in layouts.dev_matrix for size in matrix.dim],
        # Of several maps, an empty one is padding: it tells one dimension's axes from one axis for each dimension.
        "tensor_map": maps[0] if len(maps) == 1 else [axes for axes in maps if axes],
        "param_split_shape": [size for shape in layouts.param_split_shape for size in shape.dim],
        "field": layouts.field,
        "opt_weight_shard_size": layouts.opt_weight_shard_size,
        "opt_weight_shard_step": layouts.opt_weight_shard_step,
    }


def _required(key: str, item: Item, *fields: str) -> dict[str, Item]:
    entries = item.entries(quoted(key), f"{{{fields[0]}: ...}}")
    if missing := [name for name in fields if name not in entries]:
        raise SpeccError(f"{quoted(key)} has no `{missing[0]}`", place=item.place)
    return entries


def _numbers(item: Item, what: str, least: int) -> list[int]:
    return [entry.number(f"each entry of {what}", least) for entry in item.elements(what, "[2, 4]")]


def _read_operator(key: str, item: Item) -> StoredOperator:
    entries, what = _required(key, item, "parallel_strategy", "stage"), f"the strategy of {quoted(key)}"
    cuts = [_numbers(operand, what, 1) for operand in entries["parallel_strategy"].elements(what, "[[2, 1], [1, 4]]")]
    return StoredOperator(cuts, entries["stage"].number(f"the stage of {quoted(key)}", least=0), item.place)


def _read_parameter(name: str, item: Item, losses: LostDetails) -> StoredParameter:
    entries, what = _required(name, item, "dev_matrix", "tensor_map"), f"the tensor map of {quoted(name)}"
    for key, loss in _UNREAD.items():
        if key in entries and entries[key].value not in ([], "0"):
            losses.add(loss, name)
    matrix = _numbers(entries["dev_matrix"], f"the device matrix of {quoted(name)}", 1)
    check_ranks(matrix, item.place)
    tensor_map = [
        [axis for entry in dim.one_or_more() if (axis := entry.number(f"each entry of {what}", WHOLE)) != WHOLE]
        for dim in entries["tensor_map"].elements(what, "[-1, 0]")
    ]
    used = [axis for axes in tensor_map for axis in axes]
    if len(set(used)) < len(used) or any(axis >= len(matrix) for axis in used):
        raise SpeccError(f"{what} names an axis twice, or one that its device matrix {matrix} lacks", place=item.place)
    shape = _numbers(entries["tensor_shape"], f"the shape of {quoted(name)}", 0) if "tensor_shape" in entries else None
    return StoredParameter(matrix, tensor_map, shape, item.place)
