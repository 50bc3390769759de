"""What the flags of `specc serve` say, and the limits that no flag changes. docs/serving.md states them."""

from dataclasses import dataclass, field

MOST_JSON_BYTES = 4 << 20  # of a body under /v1, apart from a recording
MOST_JSON_PARTS = 1 << 16  # its objects, lists and keys, of which each takes far longer to check than a number
MOST_BODIES = 16  # of the largest size, in the memory of all open requests together
MOST_CHOICES = 128  # the prompts of a request, times its `n`
MOST_TEXTS = 2048  # to embed or to rank
MOST_LOGPROBS = 20
MOST_BIASES = 1024
MOST_GRAMMAR_BYTES = 64 << 10
LONGEST_AUDIO_SECONDS = 30 * 60
PATIENCE_SECONDS = 60  # with a client that sends no more of its body, or reads no more of its answer

_CHARACTERS_A_TOKEN, _LEAST_CHARACTERS = 32, 1 << 16


@dataclass(frozen=True)
class ServeSettings:
    """`max_batch` texts or rows run at once, and `max_queue` more requests may be open."""

    bundle: str
    name: str
    api_key: str | None = field(repr=False)
    max_batch: int
    max_queue: int
    max_body: int
    tokenizer: str | None
    pooling: str | None


def most_characters(tokens: int) -> int:
    """Returns the length past which a text is refused unread by a model that takes so many tokens."""
    return max(tokens * _CHARACTERS_A_TOKEN, _LEAST_CHARACTERS)
