"""The runners, which carry a step out on the ranks and keep each slot's state there.

There is one for each way that a cache is kept: written in place by the CPU's attention, appended to a package's by a
copy, or replaced by each call.
"""

from specc.generate.load import LoadedDecoder
from specc.generate.runners.appending import AppendingRunner
from specc.generate.runners.base import Runner
from specc.generate.runners.in_place import InPlaceRunner
from specc.generate.runners.replacing import ReplacingRunner


def runner_for(decoder: LoadedDecoder, slots: int) -> Runner:
    """Returns a runner with state of its own, for that many texts at once or as many as the decoder takes."""
    if not decoder.programs[0].manifest.decoder.span:
        return ReplacingRunner(decoder, slots)
    return (AppendingRunner if decoder.interface.is_package else InPlaceRunner)(decoder, slots)
