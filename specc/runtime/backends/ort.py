"""Segments on onnxruntime. A value is a host value, or an `OrtValue` while it stays on a provider's device."""

import copy
import ctypes
import os
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, numpy_helper

from specc.bundle.arrays import is_custom
from specc.errors import OutsideError, SpeccError
from specc.ir.schema import parse_type
from specc.runtime.backend import Bound, Buffers, Call, CopyRange, HostValue
from specc.runtime.backends.portable import portable
from specc.runtime.backends.shared import kernel
from specc.runtime.inlining import SHARED
from specc.runtime.schedule import Segment, StoredWeight
from specc.source.constant import Array, onnx_type, to_bytes
from specc.source.seeds import salt_seeds

CPU = "CPUExecutionProvider"

# The providers that have memory of their own, and onnxruntime's name for it.
_DEVICES = {
    "CUDAExecutionProvider": "cuda",
    "TensorrtExecutionProvider": "cuda",
    "CANNExecutionProvider": "cann",
    "DmlExecutionProvider": "dml",
}
_MOST_THREADS = 8192
_SHARES_OF_THREADS = 64  # a session takes at most one such share of the threads that are left
_NUMPY_TYPES = "bool float16 float double int8 int16 int32 int64 uint8 uint16 uint32 uint64 string"
_PLAIN = frozenset(TensorProto.DataType.Value(name) for name in _NUMPY_TYPES.upper().split())


@dataclass(frozen=True)
class Settings:
    """How an onnxruntime session is made."""

    threads: int = 1
    optimize: bool = True
    provider: str = CPU
    device: int = 0
    takes_turns: bool = False  # with other sessions, as segments do
    profiles: bool = False
    is_random: bool = False  # the model draws numbers


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def provider_named(name: str | None) -> str:
    """Takes `cuda` for `CUDAExecutionProvider`."""
    available: list[str] = ort.get_available_providers()
    for provider in available:
        if (name or CPU).lower() in (provider.lower(), provider.lower().removesuffix("executionprovider")):
            return provider
    raise OutsideError(f'this onnxruntime has no provider "{name}"', f"it has {', '.join(available)}")


class OrtModel:
    """One session, which takes and gives values by position, of any type."""

    def __init__(self, model: onnx.ModelProto, folder: Path | None, settings: Settings, subject: str) -> None:
        self._subject, self._settings = subject, settings
        self._device = _DEVICES.get(settings.provider, "cpu")
        self._communicates = any(opset.domain == SHARED for opset in model.opset_import) and kernel.IS_BUILT
        self.is_widened = False  # it computes in float32 what the model has in bfloat16
        self._session = self._load(model, folder)
        self.inputs: list[str] = [arg.name for arg in self._session.get_inputs()]
        self.outputs: list[str] = [arg.name for arg in self._session.get_outputs()]
        self.output_types = [
            parse_type(arg.type, [n if isinstance(n, int) else None for n in arg.shape])
            for arg in self._session.get_outputs()
        ]
        self._is_bound = self._needs_binding()
        self._weights: dict[str, Array] = {}

    def given(self, weights: Sequence[Array]) -> "OrtModel":
        """The same session, with these as its last operands."""
        twin, count = copy.copy(self), len(self.inputs) - len(weights)
        twin.inputs, twin._weights = (
            self.inputs[:count],
            dict(zip(self.inputs[count:], map(_to_ort, weights), strict=True)),
        )
        return twin

    def _load(self, model: onnx.ModelProto, folder: Path | None) -> Any:
        settings = self._settings
        provider = (settings.provider, {"device_id": settings.device} if self._device != "cpu" else {})
        options = _options(settings, folder)
        if self._communicates:
            kernel.register(options)
        if settings.profiles:
            self._profiles = tempfile.TemporaryDirectory()
            options.enable_profiling, options.profile_file_prefix = True, f"{self._profiles.name}/profile"
        model, self.is_widened = portable(model, folder, settings.provider == CPU)
        try:
            return ort.InferenceSession(model.SerializeToString(), options, [provider], enable_fallback=0)
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise SpeccError(f"onnxruntime cannot load {self._subject}", _cause(error)) from None

    def _needs_binding(self) -> bool:
        """Only I/O binding gives bfloat16 or leaves results on a device, but it takes nothing except numeric tensors.

        Elsewhere a plain run is quicker, and reuses buffers just as well: it copies nothing in or out of the arena.
        """
        taken = [parse_type(arg.type).tensor_type.elem_type for arg in self._session.get_inputs()]
        given = [kind.tensor_type.elem_type for kind in self.output_types]
        is_numeric = self._is_numeric = {TensorProto.UNDEFINED, TensorProto.STRING}.isdisjoint([*taken, *given])
        custom = [name for name, dtype in zip(self.outputs, given, strict=True) if dtype and dtype not in _PLAIN]
        if custom and not is_numeric:
            raise SpeccError(f'onnxruntime cannot give "{custom[0]}" of {self._subject} beside a sequence or a string')
        return is_numeric and (bool(custom) or self._device != "cpu")

    def __call__(self, operands: Sequence[Any]) -> list[Any]:
        feeds = dict(zip(self.inputs, map(_to_ort, operands), strict=True)) | self._weights
        try:
            return self._run_bound(feeds) if self._is_bound else list(self._session.run(self.outputs, feeds))
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> NoReturn:
        if self._communicates:
            kernel.raise_failure(self._subject)
        raise SpeccError(f"onnxruntime cannot run {self._subject}", _cause(error)) from None

    def bind(self, operands: Buffers, results: Buffers) -> Bound:
        """Ties the session to buffers, as `SegmentRunner.bind` describes."""
        updates_in_place = any(result is not None and result is it for result in results for it in operands)
        if not self._is_numeric or not (updates_in_place or all(result is not None for result in results)):
            return Bound(partial(self._run_copying, operands, results))
        binding = self._session.io_binding()
        # The Python method around this one checks each call again, which takes as long as several small nodes.
        run = partial(self._session._sess.run_with_iobinding, binding._iobinding, ort.RunOptions())
        _bind_inputs(binding, self._weights)
        for name, buffer in zip(self.inputs, operands, strict=True):
            if buffer is not None:
                binding.bind_input(name, *_placed(buffer))
        for name, buffer in zip(self.outputs, results, strict=True):
            binding.bind_output(name, *(() if buffer is None else _placed(buffer)))
        taken = [name for name, buffer in zip(self.inputs, operands, strict=True) if buffer is None]
        given = [index for index, buffer in enumerate(results) if buffer is None]

        def call(values: Sequence[Any], _buffers: object = (operands, results)) -> list[Any]:  # it keeps them alive
            try:
                if taken:
                    _bind_inputs(binding, dict(zip(taken, map(_to_ort, values), strict=True)))
                run()
            except Exception as error:
                self._fail(error)
            if not given:
                return []
            made = binding._iobinding.get_outputs()  # the public method would wrap every cache too
            arrays = [np.array(to_host(ort.OrtValue(made[index]))) for index in given]
            for index in given:
                binding.bind_output(self.outputs[index])
            return arrays

        return Bound(call, None if taken or given or self._communicates else run)

    def _run_copying(self, operands: Buffers, results: Buffers, values: Sequence[Any]) -> list[Any]:
        unbound = iter(values)
        made = self([next(unbound) if buffer is None else buffer for buffer in operands])
        for buffer, value in zip(results, made, strict=True):
            if buffer is not None:
                buffer[...] = value
        return [value for buffer, value in zip(results, made, strict=True) if buffer is None]

    def end_profile(self) -> str:
        """The record of the runs so far, which names each node that ran."""
        with self._profiles:
            return Path(self._session.end_profiling()).read_text(errors="replace")

    def _run_bound(self, feeds: dict[str, Any]) -> list[Any]:
        binding = self._session.io_binding()
        _bind_inputs(binding, feeds)
        for name in self.outputs:
            binding.bind_output(name, self._device, self._settings.device if self._device != "cpu" else 0)
        self._session.run_with_iobinding(binding)
        binding.clear_binding_inputs()  # the results keep the binding alive
        results: list[Any] = binding.get_outputs()
        return list(map(to_host, results)) if self._device == "cpu" else results


class OrtRunner:
    """Runs each segment in an onnxruntime session of its own."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._spare_threads = settings, _MOST_THREADS
        self.bind = None if settings.provider in _DEVICES else OrtModel.bind
        self._types: dict[str, onnx.TypeProto] = {}
        self._files: dict[Path, OrtModel] = {}
        self._weight = cache(StoredWeight.array)

    def load(self, segment: Segment) -> Call:
        if isinstance(segment.model, Path):
            if segment.model not in self._files or segment.is_random:
                self._files[segment.model] = self._session(segment)
            return self._files[segment.model].given(list(map(self._weight, segment.weights)))
        for name, info in zip(segment.inputs, segment.model.graph.input, strict=False):
            if not info.type.WhichOneof("value"):
                if name not in self._types:
                    raise SpeccError(f'the graph does not declare the type of "{name}"')
                info.type.CopyFrom(self._types[name])
        model = self._session(segment)
        self._types.update(zip(segment.outputs, model.output_types, strict=True))
        return model.given(list(map(self._weight, segment.weights)))

    def _session(self, segment: Segment) -> OrtModel:
        model, settings = segment.proto(), replace(self._next_settings(), is_random=segment.is_random)
        if segment.is_random and segment.salt is not None:
            model = copy.deepcopy(model)
            salt_seeds(model, segment.salt)
        return OrtModel(model, segment.folder, settings, segment.name)

    def _next_settings(self) -> Settings:
        """Gives the next session its threads. Each has a pool, and thousands of pools must not use up all."""
        extra = min(self._settings.threads - 1, self._spare_threads // _SHARES_OF_THREADS)
        self._spare_threads -= extra
        return replace(self._settings, threads=1 + extra, takes_turns=True)

    def to_device(self, value: HostValue) -> Any:
        return value

    def to_host(self, value: Any) -> HostValue:
        return to_host(value)

    def shape(self, value: Any) -> tuple[int, ...] | None:
        if isinstance(value, ort.OrtValue):
            return tuple(value.shape())
        return value.shape if isinstance(value, np.ndarray) else None

    def copy(self, target: Array, source: Any, ranges: Iterable[CopyRange]) -> None:
        written, read = target.reshape(-1), to_host(source).reshape(-1)
        for start, first, length in ranges:
            written[start : start + length] = read[first : first + length]

    def rows(self, value: Array, rows: range) -> Array:
        return value[rows.start : rows.stop]

    def wait(self) -> None:
        pass

    def close(self) -> None:
        self._files.clear()
        self._weight.cache_clear()


def _placed(buffer: Array) -> tuple[str, int, int, tuple[int, ...], int]:
    return "cpu", 0, onnx_type(buffer.dtype), buffer.shape, buffer.ctypes.data


def _bind_inputs(binding: Any, feeds: dict[str, Any]) -> None:
    for name, value in feeds.items():
        (binding.bind_cpu_input if isinstance(value, np.ndarray) else binding.bind_ortvalue_input)(name, value)


def to_host(value: Any) -> HostValue:
    if not isinstance(value, ort.OrtValue):
        return value
    dtype = value.element_type()
    if dtype in _PLAIN:
        return value.numpy()
    if value.device_name() != "cpu":
        on_device, value = value, ort.OrtValue.ortvalue_from_shape_and_type(value.shape(), dtype)
        ort.copy_tensors([on_device], [value])
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return numpy_helper.to_array(TensorProto(data_type=dtype, dims=value.shape(), raw_data=data))


def _to_ort(value: Any) -> Any:
    if not isinstance(value, np.ndarray) or not is_custom(value.dtype):
        return value
    tensor, data = ort.OrtValue.ortvalue_from_shape_and_type(value.shape, onnx_type(value.dtype)), to_bytes(value)
    ctypes.memmove(tensor.data_ptr(), bytes(data), len(data))
    return tensor


def _options(settings: Settings, folder: Path | None) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = settings.threads, 4
    if not settings.optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    unwanted = {
        # Its CPU kernel is slower than the nodes that it replaces, and the pattern follows every AllReduce.
        "SkipLayerNormFusion": settings.provider == CPU,
        "EliminateDropout": settings.is_random,  # it removes a Dropout even in training mode
    }
    if disabled := ";".join(name for name, is_unwanted in unwanted.items() if is_unwanted):
        options.add_session_config_entry("optimization.disable_specified_optimizers", disabled)
    if folder is not None:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder.resolve()))
    if settings.takes_turns:
        # One session's threads must not spin while the next loads or runs, and its buffers can serve the next.
        options.add_session_config_entry("session.intra_op.spin_duration_us", "200")
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.enable_mem_pattern = False  # it would be planned again for each length of a cache
        _share_arena()
    return options


@cache
def _share_arena() -> None:
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, None)


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:600]
