"""What a drafter is, and the one that needs only the text so far."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

LONGEST_MATCH = 24  # beyond this, a longer match is no better evidence


class Evidence(NamedTuple):
    """Grounds for a guess. The controller learns how often each kind is right, from `prior` on."""

    kind: Hashable
    prior: float


class Guess(NamedTuple):
    tokens: list[int]  # one for each row
    evidence: Evidence


class Drafter:
    """Guesses the next tokens of one call. It can change the speed, and never the result."""

    name: str
    prior_cost = 0.0  # of a guess, in plain steps

    def outlook(self, input_ids: Tensor, room: int) -> Sequence[Evidence]:
        """What is known, before any work, of up to `room` guesses. Empty if it has none to give."""
        raise NotImplementedError

    def guesses(self, input_ids: Tensor) -> Iterator[Guess]:
        """Each follows the one before. The work for one is done only when it is asked for."""
        raise NotImplementedError

    def observe(self, input_ids: Tensor, kept: int, seconds: float) -> None:
        """The latest round took so long, and gave the last `kept` tokens."""


class SuffixDrafter(Drafter):
    """Finds the longest end of the text that occurred before, and guesses what followed it then."""

    name = "text"

    def __init__(self, vocabulary: int) -> None:
        self.vocabulary = vocabulary
        self.text = np.empty(0, np.int64)
        # For each token, how far the text up to it agrees with the end of the whole text.
        self.matches = np.empty(0, np.int64)
        self.source = 0

    def outlook(self, input_ids: Tensor, room: int) -> Sequence[Evidence]:
        self._read(input_ids[0].numpy())
        earlier = self.matches[-2::-1]  # the latest match wins
        if not len(earlier) or not earlier[back := int(earlier.argmax())]:
            return []
        self.source = len(earlier) - back
        return [_match_of(int(earlier[back]) + i) for i in range(room)]

    def guesses(self, input_ids: Tensor) -> Iterator[Guess]:
        # Beside `inputs_embeds`, a prompt may hold placeholders that are no token.
        following = self.text[self.source :].clip(0, self.vocabulary - 1).tolist()
        matched = int(self.matches[self.source - 1])
        for i, token in enumerate(following):
            following.append(token)  # a match near the end is a loop, which goes on
            yield Guess([token], _match_of(matched + i))

    def _read(self, text: np.ndarray) -> None:
        matches = np.zeros(len(text), np.int64)
        matches[: len(self.matches)] = self.matches
        for token in text[max(len(self.text), len(text) - LONGEST_MATCH) :]:
            matches[1:] = matches[:-1] + 1
            matches[0] = 1
            matches *= text == token
        self.text, self.matches = text, matches


def _match_of(length: int) -> Evidence:
    length = min(length, LONGEST_MATCH)
    rounded = length if length < 4 else 1 << length.bit_length() - 1
    return Evidence(("text", rounded), rounded / (rounded + 2.5))
