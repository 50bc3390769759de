"""Checking what a caller gives to a training step."""

from collections.abc import Collection, Container, Mapping
from typing import Any

import numpy as np

from specc.errors import SpeccError
from specc.runtime.feeds import host_values, lengths_of
from specc.schemas.bundle_pb2 import Bundle
from specc.source.constant import Array


class BatchInputs:
    """The inputs of a step that are not its state: the batch, its labels and the step's settings."""

    def __init__(self, manifest: Bundle, state: Collection[str]) -> None:
        inputs = [tensor for tensor in manifest.inputs if tensor.name not in state]
        self._manifest = Bundle(inputs=inputs, requires=manifest.requires, defaults=manifest.defaults)
        self._state, self.names = state, {tensor.name for tensor in inputs}

    def checked(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """Returns the inputs as the step takes them. Narrower integers, such as int32 labels, are widened."""
        if taken := feeds.keys() & self._state:
            raise SpeccError(f'"{min(taken)}" is part of the state, and cannot be given with a batch')
        values = host_values(self._manifest, feeds)
        for name in (it.name for it in self._manifest.inputs if it.dtype == "int64" and it.name in values):
            if values[name].dtype.kind in "biu" and np.can_cast(values[name].dtype, np.int64):
                values[name] = values[name].astype(np.int64, copy=False)
        return values

    def lengths(self, feeds: Mapping[str, Array], absent: Container[str] = ()) -> dict[str, int]:
        """Checks the inputs, apart from those that are still `absent`, and returns the lengths that they bind."""
        whole = self._manifest
        inputs = [tensor for tensor in whole.inputs if tensor.name not in absent]
        return lengths_of(Bundle(inputs=inputs, requires=whole.requires, defaults=whole.defaults), feeds)
