from collections.abc import Callable

MEMBER_BYTES: int  # of shared memory, for each member of a channel
ABANDONED: int
MISMATCHED: int

def open_channel(key: int, address: int, size: int, own: int, wait: Callable[[], object], /) -> None:
    """Opens a channel for good, on zeros at `address`. `wait` is called when the other members are late."""

def has_arrived(key: int, /) -> bool:
    """Tells whether all members have posted the round that this one is in."""

def take_failure() -> int:
    """Returns and forgets why the latest AllReduce failed, or 0. If its `wait` raised, this raises the same."""

def abandon(key: int, /) -> int:
    """Takes part in the next AllReduce without a tensor, which makes it fail on every member."""

def tally() -> tuple[int, float]:
    """Returns how many AllReduces onnxruntime has run in this process, and the seconds that they took."""
