"""What a package is built for."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx

from specc.ascend.chips.operators import OPSETS
from specc.ascend.chips.socs import ChipFamily, check_name, family_of
from specc.ascend.device.libraries import ACL_TYPES
from specc.errors import UsageError
from specc.schemas.aipp_pb2 import Aipp

DEFAULT_OPSET = 17
FUSING_OPSET = 16  # the newest in which ATC parses all of Huawei's operators
PRECISIONS = ("origin", "fp16", "cube_fp16in_fp32out", "mixed_float16", "mixed_bfloat16", "mixed_hif8", "cube_hif8")
HOST_CPUS = ("aarch64", "x86_64")
KERNELS = "kernels"  # beside the folders that ATC runs in: the kernels that one call compiles serve the next

# These decide what a model takes and gives, or where it is written.
_OWN_FLAGS = re.compile(
    r"framework|mode|model|output|output_type|out_nodes|soc_version|input_\w+|is_\w+put_adjust_hw_layout|dynamic_\w+"
    r"|precision_mode(_v2)?|keep_dtype|insert_op_conf|external_weight|host_env_\w+"
)


@dataclass(frozen=True)
class Target:
    """The chip that a package is built for, and the settings that it is built with."""

    soc: str
    devices: int
    precision: str
    opset: int
    protects: bool = False  # the user chose no precision, so a narrowing one must not break a float32 model
    flags: tuple[str, ...] = ()  # for every call of ATC
    keeps: Callable[[str], bool] = frozenset().__contains__  # whether a node of the bundle is to keep its precision
    accepts: Callable[[onnx.ModelProto], bool] | None = None  # tries one of Huawei's operators, if they are wanted
    aipp: Aipp | None = None
    takes_weights: bool = False  # segments take their weights as inputs
    shares_constants: bool = False
    shortens: bool = False  # whether a few of a stack's equal layers may stand for all

    @property
    def family(self) -> ChipFamily:
        return family_of(self.soc)

    @property
    def narrows(self) -> bool:
        """Whether ATC may compute a float32 node in float16."""
        return self.precision not in ("origin", "mixed_bfloat16")

    def has_type(self, name: str) -> bool:
        return name in ACL_TYPES and (name != "bfloat16" or self.family.has_bfloat16)


def target_for(
    soc: str, devices: int, precision: str | None = None, opset: int = DEFAULT_OPSET, has_aipp: bool = False
) -> Target:
    """AIPP needs a precision that narrows, since ATC declares its result float32 and its kernels give float16."""
    check_name(soc)
    target = Target(soc, devices, precision or ("fp16" if has_aipp else family_of(soc).precision), opset, not precision)
    if opset not in OPSETS:
        raise UsageError(f"ATC reads opsets {OPSETS[0]} to {OPSETS[-1]}, not {opset}")
    if target.precision not in PRECISIONS:
        raise UsageError(f'ATC has no precision "{precision}"', f"choose one of {', '.join(PRECISIONS)}")
    lacks_bfloat16 = "bfloat16" in target.precision and not target.family.has_bfloat16
    if lacks_bfloat16 or ("hif8" in target.precision and target.family.key != "newer"):
        raise UsageError(f"{soc} lacks the type that the precision {precision} needs")
    if has_aipp and not target.narrows:
        raise UsageError(f"AIPP gives float16, which the precision {precision} forbids", "leave --precision out")
    return target


def common_flags(target: Target, host_cpu: str | None, further: Sequence[str]) -> tuple[str, ...]:
    """One of the user's `further` flags replaces a default of the same name."""
    defaults = ["--log=error", "--op_compiler_cache_mode=enable", f"--op_compiler_cache_dir=../{KERNELS}"]
    if target.precision == target.family.precision == "origin":  # or convolutions would round float32 to 11 bits
        defaults.append("--allow_hf32=false")
    if target.devices > 1:  # a rank then has many models, and an NPU only so many streams
        defaults.append("--enable_single_stream=true")
    if host_cpu is not None:
        if host_cpu not in HOST_CPUS:
            raise UsageError(f'ATC builds for the hosts {" and ".join(HOST_CPUS)}, not "{host_cpu}"')
        defaults += ["--host_env_os=linux", f"--host_env_cpu={host_cpu}"]
    for flag in further:
        if not (parts := re.fullmatch(r"--(\w+)(=[^\0]*)?", flag, re.ASCII)):
            raise UsageError(f"{flag!r} is not a flag of ATC", "write it as --NAME=VALUE")
        if _OWN_FLAGS.fullmatch(parts[1]):
            raise UsageError(
                f"specc sets ATC's --{parts[1]} itself", "`specc export --help` has the flags that decide it"
            )
    return tuple({flag.partition("=")[0]: flag for flag in (*defaults, *further)}.values())
