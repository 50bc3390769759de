from specc.schemas import spec_pb2 as _spec_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Bundle(_message.Message):
    __slots__ = ("format", "requires", "ranks", "mesh", "inputs", "outputs", "fixed", "fingerprint", "weights", "plan", "batch", "pads_batch", "broadcasts_rows", "graphs", "defaults", "decoder", "text_files", "model", "reshaped", "dtype")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    REQUIRES_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    MESH_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    FIXED_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    PADS_BATCH_FIELD_NUMBER: _ClassVar[int]
    BROADCASTS_ROWS_FIELD_NUMBER: _ClassVar[int]
    GRAPHS_FIELD_NUMBER: _ClassVar[int]
    DEFAULTS_FIELD_NUMBER: _ClassVar[int]
    DECODER_FIELD_NUMBER: _ClassVar[int]
    TEXT_FILES_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    RESHAPED_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    format: int
    requires: _containers.RepeatedCompositeFieldContainer[Requirement]
    ranks: _containers.RepeatedCompositeFieldContainer[Rank]
    mesh: _containers.RepeatedCompositeFieldContainer[_spec_pb2.MeshAxis]
    inputs: _containers.RepeatedCompositeFieldContainer[Tensor]
    outputs: _containers.RepeatedCompositeFieldContainer[Tensor]
    fixed: _containers.RepeatedCompositeFieldContainer[_spec_pb2.FixedInput]
    fingerprint: str
    weights: _containers.RepeatedCompositeFieldContainer[WeightFile]
    plan: str
    batch: str
    pads_batch: bool
    broadcasts_rows: bool
    graphs: _containers.RepeatedCompositeFieldContainer[WeightFile]
    defaults: _containers.RepeatedCompositeFieldContainer[Default]
    decoder: Decoder
    text_files: _containers.RepeatedScalarFieldContainer[str]
    model: str
    reshaped: _containers.RepeatedCompositeFieldContainer[ReshapedLength]
    dtype: str
    def __init__(self, format: _Optional[int] = ..., requires: _Optional[_Iterable[_Union[Requirement, _Mapping]]] = ..., ranks: _Optional[_Iterable[_Union[Rank, _Mapping]]] = ..., mesh: _Optional[_Iterable[_Union[_spec_pb2.MeshAxis, _Mapping]]] = ..., inputs: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., fixed: _Optional[_Iterable[_Union[_spec_pb2.FixedInput, _Mapping]]] = ..., fingerprint: _Optional[str] = ..., weights: _Optional[_Iterable[_Union[WeightFile, _Mapping]]] = ..., plan: _Optional[str] = ..., batch: _Optional[str] = ..., pads_batch: _Optional[bool] = ..., broadcasts_rows: _Optional[bool] = ..., graphs: _Optional[_Iterable[_Union[WeightFile, _Mapping]]] = ..., defaults: _Optional[_Iterable[_Union[Default, _Mapping]]] = ..., decoder: _Optional[_Union[Decoder, _Mapping]] = ..., text_files: _Optional[_Iterable[str]] = ..., model: _Optional[str] = ..., reshaped: _Optional[_Iterable[_Union[ReshapedLength, _Mapping]]] = ..., dtype: _Optional[str] = ...) -> None: ...

class ReshapedLength(_message.Message):
    __slots__ = ("length", "copied")
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    COPIED_FIELD_NUMBER: _ClassVar[int]
    length: str
    copied: str
    def __init__(self, length: _Optional[str] = ..., copied: _Optional[str] = ...) -> None: ...

class Decoder(_message.Message):
    __slots__ = ("tokens", "mask", "positions", "logits", "caches", "longest", "counts_tokens", "obstacle", "span", "best_scores", "best_places", "has_independent_rows", "embeddings", "takes_one_token", "encoder", "switches")
    class Cache(_message.Message):
        __slots__ = ("past", "present", "axis", "is_shared", "window", "is_replaced")
        PAST_FIELD_NUMBER: _ClassVar[int]
        PRESENT_FIELD_NUMBER: _ClassVar[int]
        AXIS_FIELD_NUMBER: _ClassVar[int]
        IS_SHARED_FIELD_NUMBER: _ClassVar[int]
        WINDOW_FIELD_NUMBER: _ClassVar[int]
        IS_REPLACED_FIELD_NUMBER: _ClassVar[int]
        past: str
        present: str
        axis: int
        is_shared: bool
        window: int
        is_replaced: bool
        def __init__(self, past: _Optional[str] = ..., present: _Optional[str] = ..., axis: _Optional[int] = ..., is_shared: _Optional[bool] = ..., window: _Optional[int] = ..., is_replaced: _Optional[bool] = ...) -> None: ...
    class Encoder(_message.Message):
        __slots__ = ("inputs", "encodings", "ranks", "tokens", "mask", "vocabulary", "longest")
        class Encoding(_message.Message):
            __slots__ = ("tensor", "value")
            TENSOR_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            tensor: Tensor
            value: str
            def __init__(self, tensor: _Optional[_Union[Tensor, _Mapping]] = ..., value: _Optional[str] = ...) -> None: ...
        class Rank(_message.Message):
            __slots__ = ("encodings", "encoder_transfers", "step_transfers")
            ENCODINGS_FIELD_NUMBER: _ClassVar[int]
            ENCODER_TRANSFERS_FIELD_NUMBER: _ClassVar[int]
            STEP_TRANSFERS_FIELD_NUMBER: _ClassVar[int]
            encodings: _containers.RepeatedCompositeFieldContainer[Port]
            encoder_transfers: _containers.RepeatedScalarFieldContainer[int]
            step_transfers: _containers.RepeatedScalarFieldContainer[int]
            def __init__(self, encodings: _Optional[_Iterable[_Union[Port, _Mapping]]] = ..., encoder_transfers: _Optional[_Iterable[int]] = ..., step_transfers: _Optional[_Iterable[int]] = ...) -> None: ...
        INPUTS_FIELD_NUMBER: _ClassVar[int]
        ENCODINGS_FIELD_NUMBER: _ClassVar[int]
        RANKS_FIELD_NUMBER: _ClassVar[int]
        TOKENS_FIELD_NUMBER: _ClassVar[int]
        MASK_FIELD_NUMBER: _ClassVar[int]
        VOCABULARY_FIELD_NUMBER: _ClassVar[int]
        LONGEST_FIELD_NUMBER: _ClassVar[int]
        inputs: _containers.RepeatedScalarFieldContainer[str]
        encodings: _containers.RepeatedCompositeFieldContainer[Decoder.Encoder.Encoding]
        ranks: _containers.RepeatedCompositeFieldContainer[Decoder.Encoder.Rank]
        tokens: str
        mask: str
        vocabulary: int
        longest: int
        def __init__(self, inputs: _Optional[_Iterable[str]] = ..., encodings: _Optional[_Iterable[_Union[Decoder.Encoder.Encoding, _Mapping]]] = ..., ranks: _Optional[_Iterable[_Union[Decoder.Encoder.Rank, _Mapping]]] = ..., tokens: _Optional[str] = ..., mask: _Optional[str] = ..., vocabulary: _Optional[int] = ..., longest: _Optional[int] = ...) -> None: ...
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    MASK_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    CACHES_FIELD_NUMBER: _ClassVar[int]
    LONGEST_FIELD_NUMBER: _ClassVar[int]
    COUNTS_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OBSTACLE_FIELD_NUMBER: _ClassVar[int]
    SPAN_FIELD_NUMBER: _ClassVar[int]
    BEST_SCORES_FIELD_NUMBER: _ClassVar[int]
    BEST_PLACES_FIELD_NUMBER: _ClassVar[int]
    HAS_INDEPENDENT_ROWS_FIELD_NUMBER: _ClassVar[int]
    EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    TAKES_ONE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    ENCODER_FIELD_NUMBER: _ClassVar[int]
    SWITCHES_FIELD_NUMBER: _ClassVar[int]
    tokens: str
    mask: str
    positions: str
    logits: str
    caches: _containers.RepeatedCompositeFieldContainer[Decoder.Cache]
    longest: int
    counts_tokens: bool
    obstacle: str
    span: str
    best_scores: str
    best_places: str
    has_independent_rows: bool
    embeddings: str
    takes_one_token: bool
    encoder: Decoder.Encoder
    switches: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tokens: _Optional[str] = ..., mask: _Optional[str] = ..., positions: _Optional[str] = ..., logits: _Optional[str] = ..., caches: _Optional[_Iterable[_Union[Decoder.Cache, _Mapping]]] = ..., longest: _Optional[int] = ..., counts_tokens: _Optional[bool] = ..., obstacle: _Optional[str] = ..., span: _Optional[str] = ..., best_scores: _Optional[str] = ..., best_places: _Optional[str] = ..., has_independent_rows: _Optional[bool] = ..., embeddings: _Optional[str] = ..., takes_one_token: _Optional[bool] = ..., encoder: _Optional[_Union[Decoder.Encoder, _Mapping]] = ..., switches: _Optional[_Iterable[int]] = ...) -> None: ...

class Default(_message.Message):
    __slots__ = ("tensor", "is_compiled_in", "value")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    IS_COMPILED_IN_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    tensor: Tensor
    is_compiled_in: bool
    value: str
    def __init__(self, tensor: _Optional[_Union[Tensor, _Mapping]] = ..., is_compiled_in: _Optional[bool] = ..., value: _Optional[str] = ...) -> None: ...

class Requirement(_message.Message):
    __slots__ = ("dim", "multiple_of", "at_most")
    DIM_FIELD_NUMBER: _ClassVar[int]
    MULTIPLE_OF_FIELD_NUMBER: _ClassVar[int]
    AT_MOST_FIELD_NUMBER: _ClassVar[int]
    dim: str
    multiple_of: int
    at_most: int
    def __init__(self, dim: _Optional[str] = ..., multiple_of: _Optional[int] = ..., at_most: _Optional[int] = ...) -> None: ...

class Rank(_message.Message):
    __slots__ = ("model", "inputs", "outputs", "stage", "defaults")
    class Stored(_message.Message):
        __slots__ = ("default", "port")
        DEFAULT_FIELD_NUMBER: _ClassVar[int]
        PORT_FIELD_NUMBER: _ClassVar[int]
        default: str
        port: Port
        def __init__(self, default: _Optional[str] = ..., port: _Optional[_Union[Port, _Mapping]] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    DEFAULTS_FIELD_NUMBER: _ClassVar[int]
    model: str
    inputs: _containers.RepeatedCompositeFieldContainer[Port]
    outputs: _containers.RepeatedCompositeFieldContainer[Port]
    stage: int
    defaults: _containers.RepeatedCompositeFieldContainer[Rank.Stored]
    def __init__(self, model: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[Port, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[Port, _Mapping]]] = ..., stage: _Optional[int] = ..., defaults: _Optional[_Iterable[_Union[Rank.Stored, _Mapping]]] = ...) -> None: ...

class Port(_message.Message):
    __slots__ = ("name", "dims")
    class Factor(_message.Message):
        __slots__ = ("size", "count", "index", "overlap")
        SIZE_FIELD_NUMBER: _ClassVar[int]
        COUNT_FIELD_NUMBER: _ClassVar[int]
        INDEX_FIELD_NUMBER: _ClassVar[int]
        OVERLAP_FIELD_NUMBER: _ClassVar[int]
        size: int
        count: int
        index: int
        overlap: Port.Overlap
        def __init__(self, size: _Optional[int] = ..., count: _Optional[int] = ..., index: _Optional[int] = ..., overlap: _Optional[_Union[Port.Overlap, _Mapping]] = ...) -> None: ...
    class Overlap(_message.Message):
        __slots__ = ("count", "index")
        COUNT_FIELD_NUMBER: _ClassVar[int]
        INDEX_FIELD_NUMBER: _ClassVar[int]
        count: int
        index: int
        def __init__(self, count: _Optional[int] = ..., index: _Optional[int] = ...) -> None: ...
    class Dimension(_message.Message):
        __slots__ = ("factors",)
        FACTORS_FIELD_NUMBER: _ClassVar[int]
        factors: _containers.RepeatedCompositeFieldContainer[Port.Factor]
        def __init__(self, factors: _Optional[_Iterable[_Union[Port.Factor, _Mapping]]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    name: str
    dims: _containers.RepeatedCompositeFieldContainer[Port.Dimension]
    def __init__(self, name: _Optional[str] = ..., dims: _Optional[_Iterable[_Union[Port.Dimension, _Mapping]]] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("name", "dtype", "shape", "unknown_rank", "is_optional")
    class Length(_message.Message):
        __slots__ = ("size", "symbol", "aliases")
        SIZE_FIELD_NUMBER: _ClassVar[int]
        SYMBOL_FIELD_NUMBER: _ClassVar[int]
        ALIASES_FIELD_NUMBER: _ClassVar[int]
        size: int
        symbol: str
        aliases: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, size: _Optional[int] = ..., symbol: _Optional[str] = ..., aliases: _Optional[_Iterable[str]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_RANK_FIELD_NUMBER: _ClassVar[int]
    IS_OPTIONAL_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedCompositeFieldContainer[Tensor.Length]
    unknown_rank: bool
    is_optional: bool
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[_Union[Tensor.Length, _Mapping]]] = ..., unknown_rank: _Optional[bool] = ..., is_optional: _Optional[bool] = ...) -> None: ...

class WeightFile(_message.Message):
    __slots__ = ("path", "bytes", "checksum")
    PATH_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    path: str
    bytes: int
    checksum: str
    def __init__(self, path: _Optional[str] = ..., bytes: _Optional[int] = ..., checksum: _Optional[str] = ...) -> None: ...
