"""Everything that a graph shows of why ATC or HCCL would fail, found at once and before ATC spends minutes on it."""

from collections.abc import Iterator, Mapping

from specc.ascend.chips.target import Target, target_for
from specc.ascend.legalise.findings import Findings
from specc.ascend.legalise.graph import Legal, legalise
from specc.ascend.legalise.ranks import Ranks, newest_opset, static_ranks
from specc.ascend.legalise.stack import Stack, UnequalLayersError
from specc.ascend.package.variants import bind
from specc.errors import SpeccError, flag_text, warn
from specc.files import PathLike
from specc.passes.pipeline import dump_scope
from specc.runtime.feeds import declared_text
from specc.runtime.segments import open_bundle
from specc.schemas.bundle_pb2 import Bundle


def preflight(bundle: PathLike, soc: str, dims: Mapping[str, int] | None = None) -> None:
    """Raises every problem that `export` would meet with the default opset and precision. Writes nothing."""
    program, findings, dims = open_bundle(bundle), Findings(), dims or {}
    ranks = Ranks(program.folder, program.manifest)
    target = target_for(soc, len(program.manifest.ranks), opset=newest_opset(ranks.folder, ranks.manifest))
    for _ in legal_ranks(ranks, bind(program.manifest, dims, findings), dims, target, findings):
        pass
    findings.report()


def legal_ranks(
    ranks: Ranks, bound: Bundle, dims: Mapping[str, int], target: Target, findings: Findings
) -> Iterator[tuple[int, Legal, Stack | None]]:
    """The graphs of those ranks that ATC can take. Why it cannot take the others goes to `findings`."""
    with findings.collect():
        target.family.check_devices(target.soc, target.devices)
    if target.devices > 1 and target.family.caveat:
        warn(target.family.caveat)
    for error in _interface_errors(bound):
        findings.add(error)
    caches = {it.past: it.present for it in bound.decoder.caches if bound.decoder.span and not it.is_replaced}
    try:
        for rank, graph, stack in static_ranks(ranks, bound, target):
            with dump_scope(f"rank{rank}_legal"):
                legal = legalise(graph, target, findings, caches)
            if stack and findings.names_nodes:  # the report must name those of the dropped layers too
                raise UnequalLayersError
            if legal:
                yield rank, legal, stack
    except SpeccError as error:
        sizes = " ".join(flag_text("--dim", f"{name}={size}") for name, size in dims.items())
        advice = [f"this is with {sizes}: check that the model takes those sizes"] if dims else []
        for fault in error.faults:
            findings.add(SpeccError(fault.message, *fault.details, *advice, place=fault.place))


def _interface_errors(bound: Bundle) -> Iterator[SpeccError]:
    for tensor in (tensor for tensor in bound.inputs if tensor.unknown_rank and tensor.dtype):
        yield SpeccError(f'"{tensor.name}" is {declared_text(tensor)}, and ATC needs static shapes')
