"""The format's version, and the limits past which a spec is refused. docs/spec.md states them."""

FORMAT = 1

MOST_RANKS = 4096
MOST_BYTES = 16 << 20
MOST_VALUES = 1_000_000  # with every alias written out
DEEPEST = 32
LARGEST_NUMBER = 2**31 - 1
