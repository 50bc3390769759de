"""Writing the steps of the layers that `legalise/stack.py` dropped, from those of the layers that it kept."""

from collections.abc import Container, Iterable, Iterator, Sequence

from specc.ascend.legalise.stack import TEMPLATE, Stack, UnequalLayersError
from specc.ascend.package.segments import SegmentWriter, WrittenStep
from specc.schemas.package_pb2 import Package


def whole_inputs(stack: Stack, inputs: Sequence[str]) -> list[str]:
    """Returns the inputs of the whole graph, given those of the shortened one. Passes add theirs at the end."""
    remaining, original = set(inputs), set(stack.inputs)
    return [*(it for it in stack.inputs if stack.kept(it) in remaining), *(it for it in inputs if it not in original)]


def whole_steps(
    stack: Stack, inputs: Sequence[str], steps: Iterator[WrittenStep], writer: SegmentWriter
) -> list[WrittenStep]:
    """Returns the steps of the whole graph, which has these inputs, given the steps of the shortened one.

    The template's steps must be those of the layer before it, with each name one layer later.
    """
    whole = _take(steps, stack.transfers_before + (TEMPLATE - 1) * stack.transfers_each)
    previous, template = _take(steps, stack.transfers_each), _take(steps, stack.transfers_each)
    moving = stack.inner_values.union(*(it.step.outputs for it in (*previous, *template)))
    moving |= {it.step.transfer.name for it in template if it.step.HasField("transfer")}

    def shifted(steps: Iterable[WrittenStep], layers: int) -> list[WrittenStep]:
        return [_shifted(it, layers, moving, stack, writer) for it in steps]

    if [it.step for it in shifted(template, -1)] != [it.step for it in previous]:
        raise UnequalLayersError
    whole += previous + template
    for layers in range(1, stack.dropped + 1):
        whole += shifted(template, layers)
    whole += shifted(steps, stack.dropped)  # what read the template now reads its last copy
    _check_flow(inputs, (it.step for it in whole))
    return whole


def _take(steps: Iterator[WrittenStep], transfers: int) -> list[WrittenStep]:
    """Takes steps until so many of them are no segments."""
    taken = []
    while transfers:
        if (written := next(steps, None)) is None:
            raise UnequalLayersError
        taken.append(written)
        transfers -= not written.step.HasField("segment")
    return taken


def _shifted(
    written: WrittenStep, layers: int, moving: Container[str], stack: Stack, writer: SegmentWriter
) -> WrittenStep:
    """Returns the step with each of the `moving` values, weights and nodes so many layers later."""

    def shift(name: str) -> str:
        return stack.shifted(name, layers) if name in moving else name

    step, sealed = Package.Step(), [shift(name) for name in written.sealed]
    step.CopyFrom(written.step)
    step.inputs[:], step.outputs[:] = map(shift, written.step.inputs), map(shift, written.step.outputs)
    if step.HasField("transfer"):
        step.transfer.name = shift(step.transfer.name)
    for index, name in enumerate(sealed):
        if name:
            step.weights[index] = writer.weight_file(stack.weights[name])
    return WrittenStep(step, {local: shift(name) for local, name in written.names.items()}, sealed)


def _check_flow(inputs: Iterable[str], steps: Iterable[Package.Step]) -> None:
    """Checks that each value is given once, and before it is read. A shifted name might be one that is in use."""
    given = set(inputs)
    for step in steps:
        if not (given.issuperset(step.inputs) and given.isdisjoint(step.outputs)):
            raise UnequalLayersError
        given.update(step.outputs)
