"""What an onnxruntime session needs in order to run AllReduces, and to tell why one has failed."""

from typing import Any

from specc.errors import SpeccError
from specc.runtime.backend import AbandonedError

try:
    from specc.runtime.backends.shared import _native as native
except ImportError:
    IS_BUILT = False
else:
    IS_BUILT = True

__all__ = ["IS_BUILT", "native", "raise_failure", "register"]


def register(options: Any) -> None:
    options.register_custom_ops_library(native.__file__)


def raise_failure(subject: str) -> None:
    """Raises the cause of a session's failure, if that lay in an AllReduce."""
    failure = native.take_failure()
    if failure == native.ABANDONED:
        raise AbandonedError from None
    if failure == native.MISMATCHED:
        raise SpeccError(f"the operands of an AllReduce in {subject} differ in size from rank to rank") from None
