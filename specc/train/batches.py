"""Drawing batches from a set of samples."""

from collections.abc import Iterator, Mapping

import numpy as np

from specc.errors import SpeccError
from specc.source.constant import Array


def batches_of(data: Mapping[str, Array], size: int | None, taken: int) -> Iterator[Mapping[str, Array]]:
    """Yields shuffled batches, each fixed by its number so that a run can resume. A pass leaves out the odd rows."""
    counts = {name: len(array) for name, array in data.items() if array.ndim}
    rows = min(counts.values(), default=0)
    if counts and not max(counts.values()):
        raise SpeccError("the data has no rows")
    if size is not None and (len(set(counts.values())) > 1 or rows < size):
        found = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise SpeccError(f"all arrays must have the same number of rows, and at least a batch of {size}", found)
    while size is None:
        yield data
    epoch, first = divmod(taken, rows // size)
    while True:
        order = np.random.RandomState(epoch).permutation(rows)  # unlike `Generator`, the same in every NumPy
        for start in range(first * size, rows - size + 1, size):
            yield {name: array[order[start : start + size]] if array.ndim else array for name, array in data.items()}
        epoch, first = epoch + 1, 0
