"""`specc.inspect`, which lists what a model holds and the names that a spec can match."""

from collections.abc import Mapping, Sequence
from typing import Any

from specc.ir.inputs import bound_dims
from specc.passes.join.model import open_model
from specc.passes.load import load_graph
from specc.report.inspect import inspection
from specc.source.model import ModelLike
from specc.spec.text.item import Item
from specc.spec.text.read import read_document


def inspect(
    model: ModelLike,
    *,
    dtype: str | None = None,
    dim: Mapping[str, int] | None = None,
    fix: Mapping[str, Any] | None = None,
    input_shape: Mapping[str, Sequence[int]] | None = None,
) -> dict[str, Any]:
    """The model's inputs, outputs, weights, modules and nodes, as `specc inspect --json` prints them.

    Annotations are not read, so this also works on a model whose annotations are wrong.
    """
    given = read_document(Item.of({"dims": dim, "fix": fix}, ""), "")
    dims, fixed = {one.name: one.size for one in given.dims}, {one.name: one.value for one in given.fix}
    source = open_model(model, dtype)
    return inspection(load_graph(source, bound_dims(source.proto.graph, dims, input_shape), fixed))
