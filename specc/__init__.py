"""specc, a sharding compiler for ONNX. The names in `__all__` are public; every submodule is private."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specc.errors import OutsideError, SpeccError, SpeccWarning, UnprovedError, UsageError

if TYPE_CHECKING:
    from specc.api.compile import check, compile
    from specc.api.convert import convert
    from specc.api.explain import explain
    from specc.api.export import export
    from specc.api.generator import Generator
    from specc.api.inspect import inspect
    from specc.api.session import Session
    from specc.api.trainer import Trainer
    from specc.api.training import training_step
    from specc.api.verify import verify
    from specc.trace.arguments import mutable
    from specc.trace.grad import grad, stop_gradient, value_and_grad
    from specc.trace.host import host_call
    from specc.trace.jit import jit
    from specc.trace.ops import ops
    from specc.trace.parameter import Parameter
    from specc.trace.per_rank import per_rank
    from specc.trace.sharding import constrain, shard, stage
    from specc.train.optimizers import SGD, AdamW, Momentum

# Imported on first use, so that the command starts quickly.
_HOMES: dict[str, str] = {
    "convert": "specc.api.convert",
    "check": "specc.api.compile",
    "compile": "specc.api.compile",
    "verify": "specc.api.verify",
    "explain": "specc.api.explain",
    "export": "specc.api.export",
    "inspect": "specc.api.inspect",
    "Session": "specc.api.session",
    "Generator": "specc.api.generator",
    "training_step": "specc.api.training",
    "Trainer": "specc.api.trainer",
    **dict.fromkeys(["SGD", "Momentum", "AdamW"], "specc.train.optimizers"),
    "Parameter": "specc.trace.parameter",
    "constrain": "specc.trace.sharding",
    "shard": "specc.trace.sharding",
    "stage": "specc.trace.sharding",
    "stop_gradient": "specc.trace.grad",
    "grad": "specc.trace.grad",
    "value_and_grad": "specc.trace.grad",
    "host_call": "specc.trace.host",
    "jit": "specc.trace.jit",
    "mutable": "specc.trace.arguments",
    "ops": "specc.trace.ops",
    "per_rank": "specc.trace.per_rank",
}

__all__ = [
    "SGD",
    "AdamW",
    "Generator",
    "Momentum",
    "OutsideError",
    "Parameter",
    "Session",
    "SpeccError",
    "SpeccWarning",
    "Trainer",
    "UnprovedError",
    "UsageError",
    "check",
    "compile",
    "constrain",
    "convert",
    "explain",
    "export",
    "grad",
    "host_call",
    "inspect",
    "jit",
    "mutable",
    "ops",
    "per_rank",
    "shard",
    "stage",
    "stop_gradient",
    "training_step",
    "value_and_grad",
    "verify",
]

# Installed, `schemas` and `converters` are inside the package. In a clone, they stand beside it.
if not Path(__file__).with_name("schemas").is_dir():
    __path__.append(str(Path(__file__).parent.parent))


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'specc' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
