"""The errors of a spec, with what they left unread, so that later phases can check the rest."""

from collections.abc import Iterator
from contextlib import contextmanager

from specc.errors import Faults, SpeccError
from specc.schemas import spec_pb2 as pb


class SpecFaults(Faults):
    """Collects a spec's errors, and remembers the annotations that they left unread."""

    def __init__(self) -> None:
        super().__init__()
        self.lacks_mesh = False  # an error hid the mesh, so nothing can be said of axes and devices
        self.unread: list[pb.TensorAnnotation | pb.NodeAnnotation] = []  # their patterns can still be matched

    @contextmanager
    def collect_in_mesh(self) -> Iterator[None]:
        """As `collect`, for the reading of something that may give the mesh."""
        try:
            yield
        except SpeccError as error:
            self.add(error)
            self.lacks_mesh = True
