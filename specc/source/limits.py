"""The limits past which a model is refused. docs/limits.md states them."""

MOST_BYTES = 2**31 - 1  # protobuf's own, for a model without its external data
MOST_NODES = 1_000_000  # with every function inlined
DEEPEST = 100  # function calls and subgraphs together
DEEPEST_SUBGRAPH = 24  # protobuf reads no more than 100 nested messages, and each subgraph takes three
MOST_DIMENSIONS = 32
LONGEST_DIMENSION = 2**31 - 1
LONGEST_TEXT = 1 << 20  # tokens of a prompt and its answer
MOST_ELEMENTS = 2**48
MOST_DENSE_BYTES = 1 << 30  # of all sparse tensors together


LONGEST_ENCODED_TEXT = 1 << 13  # tokens, for an encoder that has no limit of its own. Its memory grows with the square.
