from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class AippFile(_message.Message):
    __slots__ = ("aipp_op",)
    AIPP_OP_FIELD_NUMBER: _ClassVar[int]
    aipp_op: _containers.RepeatedCompositeFieldContainer[Aipp]
    def __init__(self, aipp_op: _Optional[_Iterable[_Union[Aipp, _Mapping]]] = ...) -> None: ...

class Aipp(_message.Message):
    __slots__ = ("aipp_mode", "related_input_rank", "related_input_name", "input_format", "src_image_size_w", "src_image_size_h", "crop", "load_start_pos_w", "load_start_pos_h", "crop_size_w", "crop_size_h", "rbuv_swap_switch", "csc_switch", "matrix_r0c0", "matrix_r0c1", "matrix_r0c2", "matrix_r1c0", "matrix_r1c1", "matrix_r1c2", "matrix_r2c0", "matrix_r2c1", "matrix_r2c2", "input_bias_0", "input_bias_1", "input_bias_2", "output_bias_0", "output_bias_1", "output_bias_2", "mean_chn_0", "mean_chn_1", "mean_chn_2", "mean_chn_3", "min_chn_0", "min_chn_1", "min_chn_2", "min_chn_3", "var_reci_chn_0", "var_reci_chn_1", "var_reci_chn_2", "var_reci_chn_3", "padding", "left_padding_size", "right_padding_size", "top_padding_size", "bottom_padding_size", "padding_value")
    class Mode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        static: _ClassVar[Aipp.Mode]
    static: Aipp.Mode
    class Format(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        YUV420SP_U8: _ClassVar[Aipp.Format]
        RGB888_U8: _ClassVar[Aipp.Format]
        YUV400_U8: _ClassVar[Aipp.Format]
    YUV420SP_U8: Aipp.Format
    RGB888_U8: Aipp.Format
    YUV400_U8: Aipp.Format
    AIPP_MODE_FIELD_NUMBER: _ClassVar[int]
    RELATED_INPUT_RANK_FIELD_NUMBER: _ClassVar[int]
    RELATED_INPUT_NAME_FIELD_NUMBER: _ClassVar[int]
    INPUT_FORMAT_FIELD_NUMBER: _ClassVar[int]
    SRC_IMAGE_SIZE_W_FIELD_NUMBER: _ClassVar[int]
    SRC_IMAGE_SIZE_H_FIELD_NUMBER: _ClassVar[int]
    CROP_FIELD_NUMBER: _ClassVar[int]
    LOAD_START_POS_W_FIELD_NUMBER: _ClassVar[int]
    LOAD_START_POS_H_FIELD_NUMBER: _ClassVar[int]
    CROP_SIZE_W_FIELD_NUMBER: _ClassVar[int]
    CROP_SIZE_H_FIELD_NUMBER: _ClassVar[int]
    RBUV_SWAP_SWITCH_FIELD_NUMBER: _ClassVar[int]
    CSC_SWITCH_FIELD_NUMBER: _ClassVar[int]
    MATRIX_R0C0_FIELD_NUMBER: _ClassVar[int]
    MATRIX_R0C1_FIELD_NUMBER: _ClassVar[int]
    MATRIX_R0C2_FIELD_NUMBER: _ClassVar[int]
    MATRIX_R1C0_FIELD_NUMBER: _ClassVar[int]
    MATRIX_R1C1_FIELD_NUMBER: _ClassVar[int]
    MATRIX_R1C2_FIELD_NUMBER: _ClassVar[int]
    MATRIX_R2C0_FIELD_NUMBER: _ClassVar[int]
    MATRIX_R2C1_FIELD_NUMBER: _ClassVar[int]
    MATRIX_R2C2_FIELD_NUMBER: _ClassVar[int]
    INPUT_BIAS_0_FIELD_NUMBER: _ClassVar[int]
    INPUT_BIAS_1_FIELD_NUMBER: _ClassVar[int]
    INPUT_BIAS_2_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_BIAS_0_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_BIAS_1_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_BIAS_2_FIELD_NUMBER: _ClassVar[int]
    MEAN_CHN_0_FIELD_NUMBER: _ClassVar[int]
    MEAN_CHN_1_FIELD_NUMBER: _ClassVar[int]
    MEAN_CHN_2_FIELD_NUMBER: _ClassVar[int]
    MEAN_CHN_3_FIELD_NUMBER: _ClassVar[int]
    MIN_CHN_0_FIELD_NUMBER: _ClassVar[int]
    MIN_CHN_1_FIELD_NUMBER: _ClassVar[int]
    MIN_CHN_2_FIELD_NUMBER: _ClassVar[int]
    MIN_CHN_3_FIELD_NUMBER: _ClassVar[int]
    VAR_RECI_CHN_0_FIELD_NUMBER: _ClassVar[int]
    VAR_RECI_CHN_1_FIELD_NUMBER: _ClassVar[int]
    VAR_RECI_CHN_2_FIELD_NUMBER: _ClassVar[int]
    VAR_RECI_CHN_3_FIELD_NUMBER: _ClassVar[int]
    PADDING_FIELD_NUMBER: _ClassVar[int]
    LEFT_PADDING_SIZE_FIELD_NUMBER: _ClassVar[int]
    RIGHT_PADDING_SIZE_FIELD_NUMBER: _ClassVar[int]
    TOP_PADDING_SIZE_FIELD_NUMBER: _ClassVar[int]
    BOTTOM_PADDING_SIZE_FIELD_NUMBER: _ClassVar[int]
    PADDING_VALUE_FIELD_NUMBER: _ClassVar[int]
    aipp_mode: Aipp.Mode
    related_input_rank: int
    related_input_name: str
    input_format: Aipp.Format
    src_image_size_w: int
    src_image_size_h: int
    crop: bool
    load_start_pos_w: int
    load_start_pos_h: int
    crop_size_w: int
    crop_size_h: int
    rbuv_swap_switch: bool
    csc_switch: bool
    matrix_r0c0: int
    matrix_r0c1: int
    matrix_r0c2: int
    matrix_r1c0: int
    matrix_r1c1: int
    matrix_r1c2: int
    matrix_r2c0: int
    matrix_r2c1: int
    matrix_r2c2: int
    input_bias_0: int
    input_bias_1: int
    input_bias_2: int
    output_bias_0: int
    output_bias_1: int
    output_bias_2: int
    mean_chn_0: int
    mean_chn_1: int
    mean_chn_2: int
    mean_chn_3: int
    min_chn_0: float
    min_chn_1: float
    min_chn_2: float
    min_chn_3: float
    var_reci_chn_0: float
    var_reci_chn_1: float
    var_reci_chn_2: float
    var_reci_chn_3: float
    padding: bool
    left_padding_size: int
    right_padding_size: int
    top_padding_size: int
    bottom_padding_size: int
    padding_value: float
    def __init__(self, aipp_mode: _Optional[_Union[Aipp.Mode, str]] = ..., related_input_rank: _Optional[int] = ..., related_input_name: _Optional[str] = ..., input_format: _Optional[_Union[Aipp.Format, str]] = ..., src_image_size_w: _Optional[int] = ..., src_image_size_h: _Optional[int] = ..., crop: _Optional[bool] = ..., load_start_pos_w: _Optional[int] = ..., load_start_pos_h: _Optional[int] = ..., crop_size_w: _Optional[int] = ..., crop_size_h: _Optional[int] = ..., rbuv_swap_switch: _Optional[bool] = ..., csc_switch: _Optional[bool] = ..., matrix_r0c0: _Optional[int] = ..., matrix_r0c1: _Optional[int] = ..., matrix_r0c2: _Optional[int] = ..., matrix_r1c0: _Optional[int] = ..., matrix_r1c1: _Optional[int] = ..., matrix_r1c2: _Optional[int] = ..., matrix_r2c0: _Optional[int] = ..., matrix_r2c1: _Optional[int] = ..., matrix_r2c2: _Optional[int] = ..., input_bias_0: _Optional[int] = ..., input_bias_1: _Optional[int] = ..., input_bias_2: _Optional[int] = ..., output_bias_0: _Optional[int] = ..., output_bias_1: _Optional[int] = ..., output_bias_2: _Optional[int] = ..., mean_chn_0: _Optional[int] = ..., mean_chn_1: _Optional[int] = ..., mean_chn_2: _Optional[int] = ..., mean_chn_3: _Optional[int] = ..., min_chn_0: _Optional[float] = ..., min_chn_1: _Optional[float] = ..., min_chn_2: _Optional[float] = ..., min_chn_3: _Optional[float] = ..., var_reci_chn_0: _Optional[float] = ..., var_reci_chn_1: _Optional[float] = ..., var_reci_chn_2: _Optional[float] = ..., var_reci_chn_3: _Optional[float] = ..., padding: _Optional[bool] = ..., left_padding_size: _Optional[int] = ..., right_padding_size: _Optional[int] = ..., top_padding_size: _Optional[int] = ..., bottom_padding_size: _Optional[int] = ..., padding_value: _Optional[float] = ...) -> None: ...
