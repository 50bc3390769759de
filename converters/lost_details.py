"""Telling the user what did not survive a conversion."""

from collections.abc import Iterator
from contextlib import contextmanager

from specc.errors import warn
from specc.spec.text.item import quoted

_SHOWN = 3


class LostDetails:
    """Collects what a conversion could not carry over, to give one warning for each kind of loss."""

    def __init__(self) -> None:
        self._names: dict[str, dict[str, None]] = {}

    def add(self, kind: str, *names: str) -> None:
        for name in names:
            self._names.setdefault(kind, {})[name] = None

    def messages(self) -> Iterator[str]:
        for kind, names in self._names.items():
            shown = ", ".join(quoted(str(name)) for name in list(names)[:_SHOWN])
            yield f"{kind}: {shown}" + (f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else "")


@contextmanager
def reporting_lost_details(place: str) -> Iterator[LostDetails]:
    """Warns of what was lost, if the conversion succeeds."""
    losses = LostDetails()
    yield losses
    for message in losses.messages():
        warn(f"{place}: {message}")
