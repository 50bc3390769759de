"""Segments on an NPU, and on its host where ATC cannot take them."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from specc.ascend.device.libraries import ACL_TYPES
from specc.ascend.device.memory import Buffer, Device, byte_size
from specc.ascend.device.models import Launch, Models
from specc.ascend.package.read import PackagedSegment
from specc.runtime.backend import Call, CopyRange, HostValue
from specc.runtime.backends.ort import OrtRunner, Settings
from specc.runtime.schedule import Segment


class AclRunner:
    """Runs segments on an NPU. A value is a `Buffer`, or a host value that no model or transfer has needed."""

    bind = None

    def __init__(self, device: Device) -> None:
        self._device, self._host = device, OrtRunner(Settings())
        self._models: Models | None = None
        self._weight = cache(lambda weight: device.upload(weight.array()))
        self._constants: dict[Path, list[Any]] = {}

    def load(self, segment: Segment) -> Call:
        assert isinstance(segment, PackagedSegment) and isinstance(segment.model, Path)
        if segment.entry.is_aipp:
            return list
        if not (segment.entry.inputs or segment.entry.is_on_host or segment.home.package.format == 1):
            if segment.model not in self._constants:
                self._constants[segment.model] = list(map(self.to_device, self._host.load(segment)([])))
            return lambda _, results=self._constants[segment.model]: results  # type: ignore[misc]
        if segment.entry.is_on_host or not segment.entry.inputs:
            on_host = self._host.load(segment)
            return lambda operands: on_host(list(map(self.to_host, operands)))
        self._models = self._models or Models(self._device, segment.home)
        return Launch(self._device, self._models.load(segment.entry), list(map(self._weight, segment.weights)))

    def to_device(self, value: HostValue) -> Any:
        return self._device.upload(value) if isinstance(value, np.ndarray) and value.dtype.name in ACL_TYPES else value

    def to_host(self, value: Any) -> HostValue:
        return self._device.download(value) if isinstance(value, Buffer) else value

    def shape(self, value: Any) -> tuple[int, ...] | None:
        return value.shape if isinstance(value, Buffer | np.ndarray) else None

    def copy(self, target: Buffer, source: Any, ranges: Iterable[CopyRange]) -> None:
        device, width = self._device, byte_size(target.dtype, ())
        device.enter()
        source = device.resident(source)
        for start, first, length in ranges:
            device.copy(target.address + start * width, source.address + first * width, length * width)

    def rows(self, value: Buffer, rows: range) -> Buffer:
        return self._device.rows(value, rows)

    def wait(self) -> None:
        self._device.wait()

    def close(self) -> None:
        self._host.close()
        self._device.close()
