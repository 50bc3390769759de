"""Loading a rank's OM models, and queueing them."""

import os
import platform
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_size_t, c_uint32, c_void_p, sizeof
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from specc.ascend.chips.socs import family_of
from specc.ascend.device import libraries
from specc.ascend.device.memory import Buffer, Device, byte_size, padded
from specc.ascend.package.built import host_cpu_of, model_path, shared_weights
from specc.ascend.package.read import MODELS, RankHome, model_inputs, shape_of
from specc.ascend.package.script import SCRIPT
from specc.ascend.package.workspace import Workspace, best_shared_bytes, port_bytes
from specc.errors import OutsideError, SpeccError, warn
from specc.schemas.bundle_pb2 import Tensor
from specc.schemas.package_pb2 import Package


class _Port(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    size: int  # in bytes, as the model has it


class Model(NamedTuple):
    name: str
    identifier: int
    takes: list[_Port]
    gives: list[_Port]


class Models:
    """A rank's models. The workspace that they may share is allocated before any is loaded."""

    def __init__(self, device: Device, home: RankHome) -> None:
        self._device, self._home = device, home
        self._paths = {segment.name: _usable_model(home.folder, segment) for segment in home.segments}
        self._loaded: dict[str, Model] = {}
        self._weights: dict[Path, Buffer] = {}
        family_of(home.package.soc).check_streams(len(self._paths))
        device.enter()
        self._needs = {segment.name: self._workspace_of(segment) for segment in home.segments}
        self._workspace_size = best_shared_bytes(self._needs.values())
        self._workspace = device.allocate(self._workspace_size) if self._workspace_size else None
        self._shares = home.package.shares_constants and device.acl.has("aclmdlSetExternalWeightAddress")
        if home.package.shares_constants and not self._shares:
            warn("this CANN cannot share weights between models, so each variant takes its own memory; 8.5 can")

    def load(self, segment: Package.Segment) -> Model:
        if segment.name not in self._loaded:
            acl, path = self._device.acl, self._paths[segment.name]
            self._device.enter()
            identifier = self._load(segment)
            self._device.held.callback(acl.aclmdlUnload, identifier)
            description = acl.aclmdlCreateDesc()
            try:
                acl.aclmdlGetDesc(description, identifier)
                takes = _ports(acl, description, "Input", model_inputs(segment), path)
                gives = _ports(acl, description, "Output", segment.outputs, path)
            finally:
                acl.aclmdlDestroyDesc(description)
            self._loaded[segment.name] = Model(segment.name, identifier.value, takes, gives)
        return self._loaded[segment.name]

    def _workspace_of(self, segment: Package.Segment) -> Workspace:
        work, weights = c_size_t(), c_size_t()
        self._device.acl.aclmdlQuerySize(os.fsencode(self._paths[segment.name]), byref(work), byref(weights))
        return Workspace(max(work.value - port_bytes(segment), 0), work.value)

    def _load_options(self, segment: Package.Segment) -> dict[int, Any]:
        path: dict[int, Any] = {libraries.MODEL_PATH: c_char_p(os.fsencode(self._paths[segment.name]))}
        if self._workspace and self._needs[segment.name].shared <= self._workspace_size:
            return path | {
                libraries.LOAD_TYPE: c_size_t(libraries.FROM_FILE_WITH_MEMORY),
                libraries.WORKSPACE_ADDRESS: c_void_p(self._workspace),
                libraries.WORKSPACE_SIZE: c_size_t(self._workspace_size),
            }
        return path | {
            libraries.LOAD_TYPE: c_size_t(libraries.FROM_FILE),
            libraries.OPTIMISE_WORKSPACE: c_size_t(libraries.WITHOUT_INPUTS_AND_OUTPUTS),
        }

    def _load(self, segment: Package.Segment) -> c_uint32:
        """ATC names each weight's file after its contents, so models that have one in common get one address."""
        acl, options, identifier = self._device.acl, self._load_options(segment), c_uint32()
        handle = acl.aclmdlCreateConfigHandle()
        try:
            for option, value in options.items():
                acl.aclmdlSetConfigOpt(handle, option, byref(value), sizeof(value))
            for path in shared_weights(self._home.folder, segment) if self._shares else ():
                if path not in self._weights:
                    self._weights[path] = self._device.upload(np.fromfile(path, np.uint8))
                weight = self._weights[path]
                acl.aclmdlSetExternalWeightAddress(handle, os.fsencode(path.name), weight.address, padded(weight.size))
            acl.aclmdlLoadWithConfig(handle, byref(identifier))
        finally:
            acl.aclmdlDestroyConfigHandle(handle)
        return identifier


class Launch:
    """One step of a schedule, with datasets of its own."""

    def __init__(self, device: Device, model: Model, weights: Sequence[Buffer]) -> None:
        self._device, self._model, self._weights = device, model, weights
        self._inputs, self._outputs = _Dataset(device, model.takes), _Dataset(device, model.gives)

    def __call__(self, values: Sequence[Any]) -> list[Buffer]:
        device, model = self._device, self._model
        device.enter()
        operands = [*map(device.resident, values), *self._weights]
        if [(buffer.dtype, buffer.shape) for buffer in operands] != [port[:2] for port in model.takes]:
            raise SpeccError(f"the schedule gives segment {model.name} operands of other types or shapes than it takes")
        results = [device.empty(port.dtype, port.shape) for port in model.gives]
        datasets = self._inputs.holding(operands), self._outputs.holding(results)
        device.queue(device.acl.aclmdlExecuteAsync, model.identifier, *datasets)
        return results


class _Dataset:
    def __init__(self, device: Device, ports: Sequence[_Port]) -> None:
        self._acl, self._ports = device.acl, ports
        self._handle, self._entries, self._addresses = self._acl.aclmdlCreateDataset(), [], [0] * len(ports)
        device.held.callback(self._acl.aclmdlDestroyDataset, self._handle)
        for _ in ports:
            self._entries.append(entry := self._acl.aclCreateDataBuffer(None, 0))
            device.held.callback(self._acl.aclDestroyDataBuffer, entry)
            self._acl.aclmdlAddDatasetBuffer(self._handle, entry)

    def holding(self, buffers: Sequence[Buffer]) -> Any:
        for index, buffer in enumerate(buffers):
            if buffer.address != self._addresses[index]:
                self._acl.aclUpdateDataBuffer(self._entries[index], buffer.address, self._ports[index].size)
                self._addresses[index] = buffer.address
        return self._handle


def _usable_model(folder: Path, segment: Package.Segment) -> Path:
    if (path := model_path(folder, segment)) is None:
        fix = f"build the package with CANN: export it again, or run its {SCRIPT}"
        raise OutsideError(
            "this OM model is missing or damaged", fix, place=str(folder / MODELS / f"{segment.name}.om")
        )
    if (cpu := host_cpu_of(path)) not in ("", here := platform.machine()):
        message = f"this OM model was built for an {cpu} host, and this one is {here}"
        raise OutsideError(message, f"export the package with --host-cpu {here}", place=str(path))
    return path


def _ports(acl: libraries.Library, description: int, side: str, tensors: Sequence[Tensor], path: Path) -> list[_Port]:
    """ATC renames outputs, so tensors are bound by position, once their number, types and sizes are checked."""
    fix, ports = "it was not built from this segment with these flags; remove it and build again", []
    if (count := getattr(acl, f"aclmdlGetNum{side}s")(description)) != len(tensors):
        raise SpeccError(f"the model has {count} {side.lower()}s, not {len(tensors)}", fix, place=str(path))
    for index, tensor in enumerate(tensors):
        size = getattr(acl, f"aclmdlGet{side}SizeByIndex")(description, index)
        dtype = getattr(acl, f"aclmdlGet{side}DataType")(description, index)
        needed = byte_size(tensor.dtype, shape_of(tensor))
        if dtype != libraries.ACL_TYPES.get(tensor.dtype) or not needed <= size <= padded(needed):
            message = f"the model's {tensor.name} is {size} bytes of ACL's type {dtype}, not {needed} of {tensor.dtype}"
            raise SpeccError(message, fix, place=str(path))
        ports.append(_Port(tensor.dtype, shape_of(tensor), size))
    return ports
