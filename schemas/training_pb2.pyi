from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TrainingStep(_message.Message):
    __slots__ = ("format", "loss", "optimizer", "parameters", "state", "statistics", "learning_rate", "number", "share", "first_row", "sums", "totals", "is_finite")
    class Carried(_message.Message):
        __slots__ = ("input", "output")
        INPUT_FIELD_NUMBER: _ClassVar[int]
        OUTPUT_FIELD_NUMBER: _ClassVar[int]
        input: str
        output: str
        def __init__(self, input: _Optional[str] = ..., output: _Optional[str] = ...) -> None: ...
    class Total(_message.Message):
        __slots__ = ("input", "value")
        INPUT_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        input: str
        value: str
        def __init__(self, input: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class Parameter(_message.Message):
        __slots__ = ("input", "output", "gradient")
        INPUT_FIELD_NUMBER: _ClassVar[int]
        OUTPUT_FIELD_NUMBER: _ClassVar[int]
        GRADIENT_FIELD_NUMBER: _ClassVar[int]
        input: str
        output: str
        gradient: str
        def __init__(self, input: _Optional[str] = ..., output: _Optional[str] = ..., gradient: _Optional[str] = ...) -> None: ...
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    STATISTICS_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    SUMS_FIELD_NUMBER: _ClassVar[int]
    TOTALS_FIELD_NUMBER: _ClassVar[int]
    IS_FINITE_FIELD_NUMBER: _ClassVar[int]
    format: int
    loss: str
    optimizer: str
    parameters: _containers.RepeatedCompositeFieldContainer[TrainingStep.Parameter]
    state: _containers.RepeatedCompositeFieldContainer[TrainingStep.Carried]
    statistics: _containers.RepeatedCompositeFieldContainer[TrainingStep.Carried]
    learning_rate: str
    number: str
    share: str
    first_row: str
    sums: _containers.RepeatedScalarFieldContainer[str]
    totals: _containers.RepeatedCompositeFieldContainer[TrainingStep.Total]
    is_finite: str
    def __init__(self, format: _Optional[int] = ..., loss: _Optional[str] = ..., optimizer: _Optional[str] = ..., parameters: _Optional[_Iterable[_Union[TrainingStep.Parameter, _Mapping]]] = ..., state: _Optional[_Iterable[_Union[TrainingStep.Carried, _Mapping]]] = ..., statistics: _Optional[_Iterable[_Union[TrainingStep.Carried, _Mapping]]] = ..., learning_rate: _Optional[str] = ..., number: _Optional[str] = ..., share: _Optional[str] = ..., first_row: _Optional[str] = ..., sums: _Optional[_Iterable[str]] = ..., totals: _Optional[_Iterable[_Union[TrainingStep.Total, _Mapping]]] = ..., is_finite: _Optional[str] = ...) -> None: ...
