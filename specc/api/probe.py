"""The verb behind `specc doctor --probe`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from specc.api.compile import compile
from specc.api.export import export
from specc.ascend.probe.run import Report, run_probe


def probe(only: Sequence[str] = ()) -> Report:
    """Tests specc's assumptions about CANN on this machine's NPUs. `only` names the cases to run."""
    return run_probe(_build, only)


def _build(model: Path, ranks: int, soc: str, options: Mapping[str, Any]) -> Path:
    bundle = compile(model, model.with_name("bundle"), tp=ranks, soc=soc)
    return export(bundle, model.with_name("package"), soc=soc, **options).path
