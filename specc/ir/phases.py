"""The phases of a training step. Where a batch runs in parts, all but the last run once for each."""

import enum

MARKER = "Phase"  # of the domain `ai.specc`. It starts a phase, in the ranks' graphs that a trainer runs.


class Phase(enum.IntEnum):
    """The phases in their order. In a rank's graph, a marker node starts each but the first."""

    FORWARD = 0  # and all of any other model
    BACKWARD = 1
    ADD = 2  # its marker takes a part's gradients, and gives the sums of the earlier parts'
    UPDATE = 3  # its marker takes the new sums
