"""Slots, the texts that fill them, and what a free slot keeps of its last text for a prompt that starts the same."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

TextInputs = Mapping[str, Any]  # what a text has beside its tokens: the inputs of its encoder, or its embeddings


class Slot(NamedTuple):
    """Where the state of one text is kept."""

    place: int
    bank: int
    lane: int


class SlotCopy(NamedTuple):
    """An order to give a slot the state of the first `length` tokens at another place of its lane, or else zeros."""

    target: Slot
    source: int | None = None
    length: int = 0


@dataclass(eq=False)
class TokenSequence:
    """A prompt and the tokens that have been chosen after it. It will have `longest` tokens at most."""

    tokens: list[int]
    longest: int
    cached: int = 0  # how many of the tokens its slot has read
    turn: int = 0  # the number of the last step that it took part in
    inputs: TextInputs = field(default_factory=dict)
    switch: int = 0  # the latest that the text had reached when its slot read those tokens
    is_rewound: bool = False  # its slot has read other tokens after the `cached` ones
    salt: str = ""  # only texts with the same one share state

    def rewrite(self, tokens: Sequence[int], inputs: TextInputs) -> None:
        """Makes it another text, of which the start that its slot has read need not be read again."""
        kept = min(self.cached, shared_start(self.tokens, tokens), len(tokens) - 1) if inputs is self.inputs else 0
        self.is_rewound |= kept < self.cached
        self.tokens, self.inputs, self.cached = list(tokens), inputs, kept

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.cached


def shared_start(first: Sequence[int], second: Sequence[int]) -> int:
    """Returns how many tokens two texts start with alike."""
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, first, second)))


class FreeSlots:
    """The slots that no text is using. If the runner `reuses` state, each keeps that of its last text.

    Unless it `rewinds`, a kept text serves only a prompt that starts with all of it. If it `stacks`, the running texts
    are kept close together, since a step also computes the places between them.
    """

    def __init__(self, slots: Iterable[Slot], reuses: bool, rewinds: bool, stacks: bool) -> None:
        self._reuses, self._rewinds, self._stacks = reuses, rewinds, stacks
        self._kept = {slot: TokenSequence([], 0) for slot in slots}
        self.copies = defaultdict[int, list[SlotCopy]](list)  # for each bank, those to make before its next step

    def __bool__(self) -> bool:
        return bool(self._kept)

    def take(self, sequence: TokenSequence, running: Collection[Slot]) -> Slot:
        """Returns a slot for the sequence, and counts as cached what that slot has read of it.

        It is the slot of a text that the sequence goes on with. Or else the text that has been idle longest is lost.
        """
        shared = {slot: self._shared(kept, sequence) for slot, kept in self._kept.items()}
        if continued := [slot for slot, count in shared.items() if count and 2 * count >= self._kept[slot].cached]:
            slot = max(continued, key=shared.__getitem__)
        else:
            slot = self._vacated(running)
        sequence.cached, sequence.switch = shared[slot], self._kept.pop(slot).switch
        return slot

    def give_back(self, slot: Slot, sequence: TokenSequence, is_spoiled: bool) -> None:
        """Frees a slot. One that `is_spoiled` may hold NaN, which would spread to its next text."""
        is_kept = self._reuses and not (is_spoiled or sequence.inputs or sequence.is_rewound)
        self._kept[slot] = replace(sequence) if is_kept else TokenSequence([], 0)
        if is_spoiled:
            self.copies[slot.bank].append(SlotCopy(slot))

    def carry(self, slot: Slot, most: int) -> int:
        """Returns the tokens after which a step may write padding into a free slot. It forgets more than `most`."""
        if slot in self._kept and self._kept[slot].cached > most:
            self._kept[slot] = TokenSequence([], 0)
        return self._kept[slot].cached if slot in self._kept else 0

    def _shared(self, kept: TokenSequence, sequence: TokenSequence) -> int:
        if not kept.cached or sequence.inputs or kept.salt != sequence.salt:
            return 0
        count = min(kept.cached, shared_start(kept.tokens, sequence.tokens), max(len(sequence.tokens) - 1, 0))
        return count if self._rewinds or count == kept.cached else 0

    def _vacated(self, running: Collection[Slot]) -> Slot:
        """Returns the free slot nearest to the running texts, whose own text takes the place of the oldest."""
        oldest = min(self._kept, key=lambda slot: (self._kept[slot].turn, slot))
        places = [slot.place for slot in running if slot.bank == oldest.bank]
        if not (self._stacks and places):
            return oldest
        first, last = min(places), max(places)

        def cost(slot: Slot) -> tuple[int, int, Slot]:
            return max(first - slot.place, slot.place - last, 0), self._kept[slot].turn, slot

        nearest = min((slot for slot in self._kept if slot[1:] == oldest[1:]), key=cost)
        if nearest != oldest and (moved := self._kept[nearest]).cached:
            self._kept[oldest] = moved
            self.copies[oldest.bank].append(SlotCopy(oldest, nearest.place, moved.cached))
        return nearest
