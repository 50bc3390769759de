from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Spec(_message.Message):
    __slots__ = ("format", "mesh", "devices", "dims", "tensors", "nodes", "fix", "reduce_in")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    MESH_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    FIX_FIELD_NUMBER: _ClassVar[int]
    REDUCE_IN_FIELD_NUMBER: _ClassVar[int]
    format: int
    mesh: _containers.RepeatedCompositeFieldContainer[MeshAxis]
    devices: int
    dims: _containers.RepeatedCompositeFieldContainer[BoundDim]
    tensors: _containers.RepeatedCompositeFieldContainer[TensorAnnotation]
    nodes: _containers.RepeatedCompositeFieldContainer[NodeAnnotation]
    fix: _containers.RepeatedCompositeFieldContainer[FixedInput]
    reduce_in: str
    def __init__(self, format: _Optional[int] = ..., mesh: _Optional[_Iterable[_Union[MeshAxis, _Mapping]]] = ..., devices: _Optional[int] = ..., dims: _Optional[_Iterable[_Union[BoundDim, _Mapping]]] = ..., tensors: _Optional[_Iterable[_Union[TensorAnnotation, _Mapping]]] = ..., nodes: _Optional[_Iterable[_Union[NodeAnnotation, _Mapping]]] = ..., fix: _Optional[_Iterable[_Union[FixedInput, _Mapping]]] = ..., reduce_in: _Optional[str] = ...) -> None: ...

class MeshAxis(_message.Message):
    __slots__ = ("name", "size")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    name: str
    size: int
    def __init__(self, name: _Optional[str] = ..., size: _Optional[int] = ...) -> None: ...

class BoundDim(_message.Message):
    __slots__ = ("name", "size")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    name: str
    size: int
    def __init__(self, name: _Optional[str] = ..., size: _Optional[int] = ...) -> None: ...

class FixedInput(_message.Message):
    __slots__ = ("name", "value")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    name: str
    value: str
    def __init__(self, name: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...

class TensorAnnotation(_message.Message):
    __slots__ = ("pattern", "layout", "place", "priority")
    PATTERN_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    pattern: str
    layout: Layout
    place: str
    priority: int
    def __init__(self, pattern: _Optional[str] = ..., layout: _Optional[_Union[Layout, _Mapping]] = ..., place: _Optional[str] = ..., priority: _Optional[int] = ...) -> None: ...

class NodeAnnotation(_message.Message):
    __slots__ = ("pattern", "column", "row", "strategy", "out_strategy", "inputs", "outputs", "stage", "place", "priority", "experts")
    PATTERN_FIELD_NUMBER: _ClassVar[int]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    ROW_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    OUT_STRATEGY_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    EXPERTS_FIELD_NUMBER: _ClassVar[int]
    pattern: str
    column: _containers.RepeatedCompositeFieldContainer[Axis]
    row: _containers.RepeatedCompositeFieldContainer[Axis]
    strategy: Strategy
    out_strategy: Strategy
    inputs: Layouts
    outputs: Layouts
    stage: int
    place: str
    priority: int
    experts: _containers.RepeatedCompositeFieldContainer[Axis]
    def __init__(self, pattern: _Optional[str] = ..., column: _Optional[_Iterable[_Union[Axis, _Mapping]]] = ..., row: _Optional[_Iterable[_Union[Axis, _Mapping]]] = ..., strategy: _Optional[_Union[Strategy, _Mapping]] = ..., out_strategy: _Optional[_Union[Strategy, _Mapping]] = ..., inputs: _Optional[_Union[Layouts, _Mapping]] = ..., outputs: _Optional[_Union[Layouts, _Mapping]] = ..., stage: _Optional[int] = ..., place: _Optional[str] = ..., priority: _Optional[int] = ..., experts: _Optional[_Iterable[_Union[Axis, _Mapping]]] = ...) -> None: ...

class Strategy(_message.Message):
    __slots__ = ("operands",)
    class Cuts(_message.Message):
        __slots__ = ("pieces",)
        PIECES_FIELD_NUMBER: _ClassVar[int]
        pieces: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, pieces: _Optional[_Iterable[int]] = ...) -> None: ...
    OPERANDS_FIELD_NUMBER: _ClassVar[int]
    operands: _containers.RepeatedCompositeFieldContainer[Strategy.Cuts]
    def __init__(self, operands: _Optional[_Iterable[_Union[Strategy.Cuts, _Mapping]]] = ...) -> None: ...

class Layouts(_message.Message):
    __slots__ = ("layouts",)
    LAYOUTS_FIELD_NUMBER: _ClassVar[int]
    layouts: _containers.RepeatedCompositeFieldContainer[Layout]
    def __init__(self, layouts: _Optional[_Iterable[_Union[Layout, _Mapping]]] = ...) -> None: ...

class Layout(_message.Message):
    __slots__ = ("dims",)
    DIMS_FIELD_NUMBER: _ClassVar[int]
    dims: _containers.RepeatedCompositeFieldContainer[Dimension]
    def __init__(self, dims: _Optional[_Iterable[_Union[Dimension, _Mapping]]] = ...) -> None: ...

class Dimension(_message.Message):
    __slots__ = ("factors", "open")
    FACTORS_FIELD_NUMBER: _ClassVar[int]
    OPEN_FIELD_NUMBER: _ClassVar[int]
    factors: _containers.RepeatedCompositeFieldContainer[Factor]
    open: bool
    def __init__(self, factors: _Optional[_Iterable[_Union[Factor, _Mapping]]] = ..., open: _Optional[bool] = ...) -> None: ...

class Factor(_message.Message):
    __slots__ = ("size", "symbols", "axes")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SYMBOLS_FIELD_NUMBER: _ClassVar[int]
    AXES_FIELD_NUMBER: _ClassVar[int]
    size: int
    symbols: _containers.RepeatedScalarFieldContainer[str]
    axes: _containers.RepeatedCompositeFieldContainer[Axis]
    def __init__(self, size: _Optional[int] = ..., symbols: _Optional[_Iterable[str]] = ..., axes: _Optional[_Iterable[_Union[Axis, _Mapping]]] = ...) -> None: ...

class Axis(_message.Message):
    __slots__ = ("name", "major", "minor", "stride", "size")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MAJOR_FIELD_NUMBER: _ClassVar[int]
    MINOR_FIELD_NUMBER: _ClassVar[int]
    STRIDE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    name: str
    major: int
    minor: int
    stride: int
    size: int
    def __init__(self, name: _Optional[str] = ..., major: _Optional[int] = ..., minor: _Optional[int] = ..., stride: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...
