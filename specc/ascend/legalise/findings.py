"""What the pre-flight finds, gathered so that a problem repeated over layers and ranks is told once."""

from collections.abc import Iterator

from specc.ascend.chips.operators import OPSETS
from specc.errors import Faults, SpeccError, UndecidableError, UnsupportedError, warn
from specc.ir.graph import Node
from specc.ir.names import fold_repeats
from specc.ir.schema import SPECC
from specc.passes.opset import OpsetError

_MOST_NAMES = 6

_Places = dict[tuple[str, ...], dict[str, None]]  # (subject with {} for a name, problem, advice...) -> names


class Findings(Faults):
    """Collects the errors and warnings of an export, with the nodes that each concerns."""

    def __init__(self) -> None:
        super().__init__()
        self._refused: _Places = {}
        self._doubted: _Places = {}
        self._moved: _Places = {}
        self._followers: set[str] = set()  # on the host only because of other nodes
        self.refusals = 0

    @property
    def is_clean(self) -> bool:
        return not (self._found or self._refused)

    @property
    def names_nodes(self) -> bool:
        """Whether any node has been refused, doubted or moved to the host."""
        return bool(self._refused or self._doubted or self._moved or self._followers)

    def refuse(self, node: Node, problem: str, *advice: str) -> None:
        self.refusals += 1
        _note(self._refused, node, problem, *advice)

    def doubt(self, node: Node, problem: str, *advice: str) -> None:
        _note(self._doubted, node, problem, *advice)

    def move(self, node: Node, *cause: str) -> None:
        if cause:
            _note(self._moved, node, f"runs on the host, since it {cause[0]}", *cause[1:])
        else:
            self._followers.add(node.origin.name)

    def report(self) -> None:
        """Warns of the doubts and of what moves to the host, then raises the refusals."""
        for note in (*_errors(self._doubted), *_errors(self._moved)):
            warn("; ".join([note.message, *note.details]))
        if count := len(self._followers):
            warn(f"the host also runs {count} more, whose shapes follow from those or which lie between them")
        for error in _errors(self._refused):
            self.add(error)
        self.raise_any()


def cause_of(error: UnsupportedError) -> tuple[str, ...]:
    """The rest of a sentence that starts with a node, then advice."""
    if isinstance(error, UndecidableError):
        return ("has a parameter that is computed at run time, where ATC needs a constant",)
    higher = f"ATC reads opsets {OPSETS[0]} to {OPSETS[-1]}; a higher --opset may have it"
    return (*error.args, higher) if isinstance(error, OpsetError) else error.args


def _note(places: _Places, node: Node, problem: str, *advice: str) -> None:
    """A collective is no node of the source, so it goes by the tensor that it moves."""
    if node.domain == SPECC and node.op != "HostCall":
        subject, name = f'the {node.op} of "{{}}"', (*node.operands, *node.results)[0].name
    else:
        subject, name = f'node "{{}}" ({node.op})', node.origin.name
    places.setdefault((subject, problem, *advice), {})[name] = None


def _errors(places: _Places) -> Iterator[SpeccError]:
    for (subject, problem, *advice), (first, *others) in places.items():
        patterns = [f'"{pattern}"' for pattern in fold_repeats(others)]
        listed = ", ".join(patterns[:_MOST_NAMES]) + (", ..." if len(patterns) > _MOST_NAMES else "")
        repeats = [f"and {len(others)} more: {listed}"] if others else []
        yield SpeccError(f"{subject.replace('{}', first, 1)} {problem}", *repeats, *advice)
