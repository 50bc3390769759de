from specc.schemas import spec_pb2 as _spec_pb2
from specc.schemas import training_pb2 as _training_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PlanRecord(_message.Message):
    __slots__ = ("format", "layouts", "holdings", "spec", "stage_axis", "sizes", "shapes", "rules", "forms", "causes", "values", "nodes", "actions", "inputs", "outputs", "collectives", "hardware", "gap", "training", "checksum")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    LAYOUTS_FIELD_NUMBER: _ClassVar[int]
    HOLDINGS_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    STAGE_AXIS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    SHAPES_FIELD_NUMBER: _ClassVar[int]
    RULES_FIELD_NUMBER: _ClassVar[int]
    FORMS_FIELD_NUMBER: _ClassVar[int]
    CAUSES_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    COLLECTIVES_FIELD_NUMBER: _ClassVar[int]
    HARDWARE_FIELD_NUMBER: _ClassVar[int]
    GAP_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    format: int
    layouts: _containers.RepeatedCompositeFieldContainer[HeldLayout]
    holdings: _containers.RepeatedCompositeFieldContainer[Holding]
    spec: _spec_pb2.Spec
    stage_axis: HeldLayout.Digit
    sizes: _containers.RepeatedCompositeFieldContainer[PlanSize]
    shapes: _containers.RepeatedCompositeFieldContainer[PlanShape]
    rules: _containers.RepeatedCompositeFieldContainer[PlanRule]
    forms: _containers.RepeatedCompositeFieldContainer[PlanForm]
    causes: _containers.RepeatedCompositeFieldContainer[PlanCause]
    values: _containers.RepeatedCompositeFieldContainer[PlanValue]
    nodes: _containers.RepeatedCompositeFieldContainer[PlanNode]
    actions: _containers.RepeatedCompositeFieldContainer[PlanAction]
    inputs: _containers.RepeatedCompositeFieldContainer[PlanHeld]
    outputs: _containers.RepeatedCompositeFieldContainer[PlanHeld]
    collectives: _containers.RepeatedScalarFieldContainer[str]
    hardware: str
    gap: float
    training: _training_pb2.TrainingStep
    checksum: int
    def __init__(self, format: _Optional[int] = ..., layouts: _Optional[_Iterable[_Union[HeldLayout, _Mapping]]] = ..., holdings: _Optional[_Iterable[_Union[Holding, _Mapping]]] = ..., spec: _Optional[_Union[_spec_pb2.Spec, _Mapping]] = ..., stage_axis: _Optional[_Union[HeldLayout.Digit, _Mapping]] = ..., sizes: _Optional[_Iterable[_Union[PlanSize, _Mapping]]] = ..., shapes: _Optional[_Iterable[_Union[PlanShape, _Mapping]]] = ..., rules: _Optional[_Iterable[_Union[PlanRule, _Mapping]]] = ..., forms: _Optional[_Iterable[_Union[PlanForm, _Mapping]]] = ..., causes: _Optional[_Iterable[_Union[PlanCause, _Mapping]]] = ..., values: _Optional[_Iterable[_Union[PlanValue, _Mapping]]] = ..., nodes: _Optional[_Iterable[_Union[PlanNode, _Mapping]]] = ..., actions: _Optional[_Iterable[_Union[PlanAction, _Mapping]]] = ..., inputs: _Optional[_Iterable[_Union[PlanHeld, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[PlanHeld, _Mapping]]] = ..., collectives: _Optional[_Iterable[str]] = ..., hardware: _Optional[str] = ..., gap: _Optional[float] = ..., training: _Optional[_Union[_training_pb2.TrainingStep, _Mapping]] = ..., checksum: _Optional[int] = ...) -> None: ...

class Holding(_message.Message):
    __slots__ = ("value", "local_name", "layout", "stage", "node", "op")
    VALUE_FIELD_NUMBER: _ClassVar[int]
    LOCAL_NAME_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    value: str
    local_name: str
    layout: int
    stage: int
    node: str
    op: str
    def __init__(self, value: _Optional[str] = ..., local_name: _Optional[str] = ..., layout: _Optional[int] = ..., stage: _Optional[int] = ..., node: _Optional[str] = ..., op: _Optional[str] = ...) -> None: ...

class HeldLayout(_message.Message):
    __slots__ = ("rank", "cuts", "partial", "reduction")
    class Digit(_message.Message):
        __slots__ = ("stride", "size")
        STRIDE_FIELD_NUMBER: _ClassVar[int]
        SIZE_FIELD_NUMBER: _ClassVar[int]
        stride: int
        size: int
        def __init__(self, stride: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...
    class Cut(_message.Message):
        __slots__ = ("dim", "outer", "outer_symbols", "size", "axes", "overlaps")
        DIM_FIELD_NUMBER: _ClassVar[int]
        OUTER_FIELD_NUMBER: _ClassVar[int]
        OUTER_SYMBOLS_FIELD_NUMBER: _ClassVar[int]
        SIZE_FIELD_NUMBER: _ClassVar[int]
        AXES_FIELD_NUMBER: _ClassVar[int]
        OVERLAPS_FIELD_NUMBER: _ClassVar[int]
        dim: int
        outer: int
        outer_symbols: _containers.RepeatedScalarFieldContainer[str]
        size: int
        axes: _containers.RepeatedCompositeFieldContainer[HeldLayout.Digit]
        overlaps: bool
        def __init__(self, dim: _Optional[int] = ..., outer: _Optional[int] = ..., outer_symbols: _Optional[_Iterable[str]] = ..., size: _Optional[int] = ..., axes: _Optional[_Iterable[_Union[HeldLayout.Digit, _Mapping]]] = ..., overlaps: _Optional[bool] = ...) -> None: ...
    RANK_FIELD_NUMBER: _ClassVar[int]
    CUTS_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    REDUCTION_FIELD_NUMBER: _ClassVar[int]
    rank: int
    cuts: _containers.RepeatedCompositeFieldContainer[HeldLayout.Cut]
    partial: _containers.RepeatedCompositeFieldContainer[HeldLayout.Digit]
    reduction: str
    def __init__(self, rank: _Optional[int] = ..., cuts: _Optional[_Iterable[_Union[HeldLayout.Cut, _Mapping]]] = ..., partial: _Optional[_Iterable[_Union[HeldLayout.Digit, _Mapping]]] = ..., reduction: _Optional[str] = ...) -> None: ...

class PlanSize(_message.Message):
    __slots__ = ("terms",)
    class Symbol(_message.Message):
        __slots__ = ("name", "kind", "sizes")
        NAME_FIELD_NUMBER: _ClassVar[int]
        KIND_FIELD_NUMBER: _ClassVar[int]
        SIZES_FIELD_NUMBER: _ClassVar[int]
        name: str
        kind: str
        sizes: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, name: _Optional[str] = ..., kind: _Optional[str] = ..., sizes: _Optional[_Iterable[int]] = ...) -> None: ...
    class Term(_message.Message):
        __slots__ = ("numerator", "denominator", "symbols")
        NUMERATOR_FIELD_NUMBER: _ClassVar[int]
        DENOMINATOR_FIELD_NUMBER: _ClassVar[int]
        SYMBOLS_FIELD_NUMBER: _ClassVar[int]
        numerator: int
        denominator: int
        symbols: _containers.RepeatedCompositeFieldContainer[PlanSize.Symbol]
        def __init__(self, numerator: _Optional[int] = ..., denominator: _Optional[int] = ..., symbols: _Optional[_Iterable[_Union[PlanSize.Symbol, _Mapping]]] = ...) -> None: ...
    TERMS_FIELD_NUMBER: _ClassVar[int]
    terms: _containers.RepeatedCompositeFieldContainer[PlanSize.Term]
    def __init__(self, terms: _Optional[_Iterable[_Union[PlanSize.Term, _Mapping]]] = ...) -> None: ...

class PlanShape(_message.Message):
    __slots__ = ("sizes",)
    SIZES_FIELD_NUMBER: _ClassVar[int]
    sizes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, sizes: _Optional[_Iterable[int]] = ...) -> None: ...

class PlanRule(_message.Message):
    __slots__ = ("loops", "operands", "results", "exchanges", "matrix", "reduction", "features", "strategy_on_result", "is_fallback", "fixed_layout", "in_float32", "in_float64")
    class Window(_message.Message):
        __slots__ = ("extent", "stride", "before")
        EXTENT_FIELD_NUMBER: _ClassVar[int]
        STRIDE_FIELD_NUMBER: _ClassVar[int]
        BEFORE_FIELD_NUMBER: _ClassVar[int]
        extent: int
        stride: int
        before: int
        def __init__(self, extent: _Optional[int] = ..., stride: _Optional[int] = ..., before: _Optional[int] = ...) -> None: ...
    class Loop(_message.Message):
        __slots__ = ("name", "size", "kind", "in_blocks", "least", "window")
        NAME_FIELD_NUMBER: _ClassVar[int]
        SIZE_FIELD_NUMBER: _ClassVar[int]
        KIND_FIELD_NUMBER: _ClassVar[int]
        IN_BLOCKS_FIELD_NUMBER: _ClassVar[int]
        LEAST_FIELD_NUMBER: _ClassVar[int]
        WINDOW_FIELD_NUMBER: _ClassVar[int]
        name: str
        size: int
        kind: str
        in_blocks: bool
        least: int
        window: PlanRule.Window
        def __init__(self, name: _Optional[str] = ..., size: _Optional[int] = ..., kind: _Optional[str] = ..., in_blocks: _Optional[bool] = ..., least: _Optional[int] = ..., window: _Optional[_Union[PlanRule.Window, _Mapping]] = ...) -> None: ...
    class Loops(_message.Message):
        __slots__ = ("loops",)
        LOOPS_FIELD_NUMBER: _ClassVar[int]
        loops: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, loops: _Optional[_Iterable[int]] = ...) -> None: ...
    class Tensor(_message.Message):
        __slots__ = ("shape", "dims")
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        DIMS_FIELD_NUMBER: _ClassVar[int]
        shape: int
        dims: _containers.RepeatedCompositeFieldContainer[PlanRule.Loops]
        def __init__(self, shape: _Optional[int] = ..., dims: _Optional[_Iterable[_Union[PlanRule.Loops, _Mapping]]] = ...) -> None: ...
    class Exchange(_message.Message):
        __slots__ = ("tensor", "dtype", "reduction", "axis")
        TENSOR_FIELD_NUMBER: _ClassVar[int]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        REDUCTION_FIELD_NUMBER: _ClassVar[int]
        AXIS_FIELD_NUMBER: _ClassVar[int]
        tensor: PlanRule.Tensor
        dtype: int
        reduction: str
        axis: int
        def __init__(self, tensor: _Optional[_Union[PlanRule.Tensor, _Mapping]] = ..., dtype: _Optional[int] = ..., reduction: _Optional[str] = ..., axis: _Optional[int] = ...) -> None: ...
    LOOPS_FIELD_NUMBER: _ClassVar[int]
    OPERANDS_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    EXCHANGES_FIELD_NUMBER: _ClassVar[int]
    MATRIX_FIELD_NUMBER: _ClassVar[int]
    REDUCTION_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_ON_RESULT_FIELD_NUMBER: _ClassVar[int]
    IS_FALLBACK_FIELD_NUMBER: _ClassVar[int]
    FIXED_LAYOUT_FIELD_NUMBER: _ClassVar[int]
    IN_FLOAT32_FIELD_NUMBER: _ClassVar[int]
    IN_FLOAT64_FIELD_NUMBER: _ClassVar[int]
    loops: _containers.RepeatedCompositeFieldContainer[PlanRule.Loop]
    operands: _containers.RepeatedCompositeFieldContainer[PlanRule.Tensor]
    results: _containers.RepeatedCompositeFieldContainer[PlanRule.Tensor]
    exchanges: _containers.RepeatedCompositeFieldContainer[PlanRule.Exchange]
    matrix: _containers.RepeatedScalarFieldContainer[int]
    reduction: str
    features: _containers.RepeatedScalarFieldContainer[int]
    strategy_on_result: bool
    is_fallback: bool
    fixed_layout: int
    in_float32: bool
    in_float64: bool
    def __init__(self, loops: _Optional[_Iterable[_Union[PlanRule.Loop, _Mapping]]] = ..., operands: _Optional[_Iterable[_Union[PlanRule.Tensor, _Mapping]]] = ..., results: _Optional[_Iterable[_Union[PlanRule.Tensor, _Mapping]]] = ..., exchanges: _Optional[_Iterable[_Union[PlanRule.Exchange, _Mapping]]] = ..., matrix: _Optional[_Iterable[int]] = ..., reduction: _Optional[str] = ..., features: _Optional[_Iterable[int]] = ..., strategy_on_result: _Optional[bool] = ..., is_fallback: _Optional[bool] = ..., fixed_layout: _Optional[int] = ..., in_float32: _Optional[bool] = ..., in_float64: _Optional[bool] = ...) -> None: ...

class PlanForm(_message.Message):
    __slots__ = ("op", "domain", "opset", "rule", "layout", "layouts", "carried")
    OP_FIELD_NUMBER: _ClassVar[int]
    DOMAIN_FIELD_NUMBER: _ClassVar[int]
    OPSET_FIELD_NUMBER: _ClassVar[int]
    RULE_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    LAYOUTS_FIELD_NUMBER: _ClassVar[int]
    CARRIED_FIELD_NUMBER: _ClassVar[int]
    op: str
    domain: str
    opset: int
    rule: int
    layout: int
    layouts: _containers.RepeatedScalarFieldContainer[int]
    carried: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, op: _Optional[str] = ..., domain: _Optional[str] = ..., opset: _Optional[int] = ..., rule: _Optional[int] = ..., layout: _Optional[int] = ..., layouts: _Optional[_Iterable[int]] = ..., carried: _Optional[_Iterable[int]] = ...) -> None: ...

class PlanCause(_message.Message):
    __slots__ = ("place", "axes")
    PLACE_FIELD_NUMBER: _ClassVar[int]
    AXES_FIELD_NUMBER: _ClassVar[int]
    place: str
    axes: _containers.RepeatedCompositeFieldContainer[HeldLayout.Digit]
    def __init__(self, place: _Optional[str] = ..., axes: _Optional[_Iterable[_Union[HeldLayout.Digit, _Mapping]]] = ...) -> None: ...

class PlanReason(_message.Message):
    __slots__ = ("cause", "neighbour")
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    NEIGHBOUR_FIELD_NUMBER: _ClassVar[int]
    cause: int
    neighbour: int
    def __init__(self, cause: _Optional[int] = ..., neighbour: _Optional[int] = ...) -> None: ...

class PlanValue(_message.Message):
    __slots__ = ("name", "dtype", "shape", "is_constant", "is_known", "from_weights", "reasons", "pin")
    class Pin(_message.Message):
        __slots__ = ("cause", "asked_layout", "open", "layout")
        CAUSE_FIELD_NUMBER: _ClassVar[int]
        ASKED_LAYOUT_FIELD_NUMBER: _ClassVar[int]
        OPEN_FIELD_NUMBER: _ClassVar[int]
        LAYOUT_FIELD_NUMBER: _ClassVar[int]
        cause: int
        asked_layout: int
        open: _containers.RepeatedScalarFieldContainer[int]
        layout: int
        def __init__(self, cause: _Optional[int] = ..., asked_layout: _Optional[int] = ..., open: _Optional[_Iterable[int]] = ..., layout: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    IS_CONSTANT_FIELD_NUMBER: _ClassVar[int]
    IS_KNOWN_FIELD_NUMBER: _ClassVar[int]
    FROM_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    REASONS_FIELD_NUMBER: _ClassVar[int]
    PIN_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: int
    shape: int
    is_constant: bool
    is_known: bool
    from_weights: bool
    reasons: _containers.RepeatedCompositeFieldContainer[PlanReason]
    pin: PlanValue.Pin
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[int] = ..., shape: _Optional[int] = ..., is_constant: _Optional[bool] = ..., is_known: _Optional[bool] = ..., from_weights: _Optional[bool] = ..., reasons: _Optional[_Iterable[_Union[PlanReason, _Mapping]]] = ..., pin: _Optional[_Union[PlanValue.Pin, _Mapping]] = ...) -> None: ...

class PlanNode(_message.Message):
    __slots__ = ("name", "path", "form", "operands", "results", "reasons", "attributes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    FORM_FIELD_NUMBER: _ClassVar[int]
    OPERANDS_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    REASONS_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    path: str
    form: int
    operands: _containers.RepeatedScalarFieldContainer[int]
    results: _containers.RepeatedScalarFieldContainer[int]
    reasons: _containers.RepeatedCompositeFieldContainer[PlanReason]
    attributes: str
    def __init__(self, name: _Optional[str] = ..., path: _Optional[str] = ..., form: _Optional[int] = ..., operands: _Optional[_Iterable[int]] = ..., results: _Optional[_Iterable[int]] = ..., reasons: _Optional[_Iterable[_Union[PlanReason, _Mapping]]] = ..., attributes: _Optional[str] = ...) -> None: ...

class PlanHeld(_message.Message):
    __slots__ = ("value", "layout", "stage")
    VALUE_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    value: int
    layout: int
    stage: int
    def __init__(self, value: _Optional[int] = ..., layout: _Optional[int] = ..., stage: _Optional[int] = ...) -> None: ...

class PlanAction(_message.Message):
    __slots__ = ("node", "stage", "source", "target_layout", "steps", "joins")
    class Step(_message.Message):
        __slots__ = ("op", "source_layout", "target_layout")
        OP_FIELD_NUMBER: _ClassVar[int]
        SOURCE_LAYOUT_FIELD_NUMBER: _ClassVar[int]
        TARGET_LAYOUT_FIELD_NUMBER: _ClassVar[int]
        op: str
        source_layout: int
        target_layout: int
        def __init__(self, op: _Optional[str] = ..., source_layout: _Optional[int] = ..., target_layout: _Optional[int] = ...) -> None: ...
    NODE_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TARGET_LAYOUT_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    JOINS_FIELD_NUMBER: _ClassVar[int]
    node: int
    stage: int
    source: PlanHeld
    target_layout: int
    steps: _containers.RepeatedCompositeFieldContainer[PlanAction.Step]
    joins: bool
    def __init__(self, node: _Optional[int] = ..., stage: _Optional[int] = ..., source: _Optional[_Union[PlanHeld, _Mapping]] = ..., target_layout: _Optional[int] = ..., steps: _Optional[_Iterable[_Union[PlanAction.Step, _Mapping]]] = ..., joins: _Optional[bool] = ...) -> None: ...
