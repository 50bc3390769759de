"""Checkpoints: one safetensors file with every tensor of the state, so that any mesh can resume from it.

It is written and read a tensor at a time, so that no process holds more.
"""

import json
import math
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open

from specc.bundle.read import DTYPES
from specc.errors import OutsideError, SpeccError
from specc.files import PathLike, whole_file
from specc.layout.size import shape_text
from specc.runtime.backend import Job
from specc.source.constant import Array, to_bytes

FORMAT = 1

_CODES = {"float16": "F16", "float32": "F32", "float64": "F64", "int64": "I64", "bfloat16": "BF16"}


class Form(NamedTuple):
    """The element type and the shape of one tensor of the state."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return int(DTYPES[self.dtype].itemsize * math.prod(self.shape))

    def __str__(self) -> str:
        return f"{self.dtype} {shape_text(self.shape)}"


class RunInfo(NamedTuple):
    """What a checkpoint says of its run."""

    steps: int
    optimizer: str
    model: str  # its fingerprint, which the checkpoints of the first two releases lack


def write_checkpoint(
    job: Job, path: PathLike, run: RunInfo, forms: Mapping[str, Form], fetch: Callable[[str], Array]
) -> dict[str, int]:
    """Every process fetches each tensor, and process 0 writes it. Gives where each starts in the file.

    The library can only write tensors that are all in memory.
    """
    digest, entries, end = xxhash.xxh3_64(f"{run.steps} {run.optimizer}".encode()), dict[str, Any](), 0
    for name, form in sorted(forms.items()):
        entries[name] = {
            "dtype": _CODES[form.dtype],
            "shape": form.shape,
            "data_offsets": [end, end := end + form.nbytes],
        }

    def header() -> bytes:  # a checksum's length does not vary
        fields = {"format": FORMAT, **run._asdict(), "checksum": digest.hexdigest()}
        text = json.dumps({"__metadata__": {f"specc.{key}": str(it) for key, it in fields.items()}, **entries}).encode()
        return struct.pack("<Q", length := len(text) + -len(text) % 8) + text.ljust(length)

    first = len(header())
    starts = {name: first + entry["data_offsets"][0] for name, entry in entries.items()}
    with ExitStack() as stack:
        with job.raise_on_all():
            file = stack.enter_context(stack.enter_context(whole_file(path)).open("wb")) if job.rank == 0 else None
        for name in entries:
            data = to_bytes(fetch(name))
            with job.raise_on_all(), _writing(path):
                if file:
                    digest.update(name.encode())
                    digest.update(data)
                    file.seek(starts[name])
                    file.write(data)
        with job.raise_on_all(), _writing(path):
            if file:
                file.seek(0)
                file.write(header())
            stack.close()
    return starts


@contextmanager
def _writing(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutsideError(f"cannot write: {error.strerror}", place=str(path)) from None


class Checkpoint:
    """A file that has been read through once, and is whole."""

    def __init__(self, path: PathLike) -> None:
        self._path, self.forms = Path(path), dict[str, Form]()
        with self._opened() as file:
            fields = {key.removeprefix("specc."): it for key, it in (file.metadata() or {}).items() if "specc." in key}
            _check_format(fields.get("format"), path)
            self.steps, self.optimizer, names = int(fields["steps"]), fields["optimizer"], sorted(file.keys())
            self.model = fields.get("model")
        digest = xxhash.xxh3_64(f"{self.steps} {self.optimizer}".encode())
        for name in names:
            digest.update(name.encode())
            digest.update(to_bytes(array := self.tensor(name)))
            self.forms[name] = Form(array.dtype.name, array.shape)
        self.checksum = digest.hexdigest()
        if fields.get("checksum") != self.checksum:
            raise SpeccError("the checkpoint is damaged: its checksum does not match", place=str(path))

    def tensor(self, name: str) -> Array:
        with self._opened() as file:  # for each tensor anew, or the pages of the whole file would stay mapped
            return np.asarray(file.get_tensor(name))

    def sources(self, run: RunInfo, state: Mapping[str, Form], older: Mapping[str, str]) -> dict[str, str]:
        """Returns the stored tensor that gives each of `state`, or raises if the checkpoint is of another run.

        `older` says what stands for a tensor that earlier releases did not store. Where that is nothing, so is its
        source, and the checkpoint may have it or not.
        """
        place = str(self._path)
        if self.optimizer != run.optimizer:
            raise SpeccError(f"the checkpoint was trained with {self.optimizer}, not {run.optimizer}", place=place)
        sources = {name: name if name in self.forms else older.get(name, name) for name in state}
        extra = {name: name for name in self.forms.keys() - state.keys() - older.keys()}
        for name, source in sorted((sources | extra).items()):
            has, wants = self.forms.get(source, "absent"), state.get(name, "absent")
            if source and has != wants:
                raise SpeccError(
                    "the checkpoint is of another model, or other weights were frozen or tied",
                    f'"{name}" is {has} in the checkpoint, and {wants} in this step',
                    "--tie, --untie and --freeze can make this step's weights those of the checkpoint",
                    place=place,
                )
        if self.model not in (None, run.model):
            raise SpeccError(
                "the checkpoint is of another model: the graph, or a weight that is not trained, differs",
                "give the model that it was trained on, or another checkpoint file",
                place=place,
            )
        return sources

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        place = str(self._path)
        try:
            with safe_open(self._path, "numpy") as file:
                yield file
        except OSError as error:
            raise SpeccError(f"cannot read the checkpoint: {error.strerror or error}", place=place) from None
        except (SafetensorError, KeyError, TypeError, ValueError, AttributeError) as error:
            raise SpeccError("this is not a checkpoint, or it is cut short", str(error)[:200], place=place) from None


def _check_format(stored: str | None, path: PathLike) -> None:
    if stored is None:
        raise SpeccError("this is a safetensors file, but not a checkpoint of specc", place=str(path))
    if stored != str(FORMAT):
        message = f"the checkpoint has format {stored[:20]}, and this specc reads {FORMAT}"
        raise SpeccError(message, "upgrade specc", place=str(path))
