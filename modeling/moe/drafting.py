"""Drafts one token with ERNIE's multi-token head."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from ..cache.context import OwnContext
from ..cache.pieces import Piece, in_chunks, token_count
from ..cache.store import KeyStore
from ..engine.plan import FINAL_STATES
from ..engine.step import Pass, Stack
from ..generation.drafters import Drafter, Evidence, Guess
from ..generation.passes import Passes
from ..layers.attention import angles_at
from ..ops.spans import sent

HEADS_GUESS = Evidence("multi-token head", 0.7)
# After a pause, the head catches up on at most this many tokens.
MOST_UNREAD = 8


class HeadDrafter(Drafter):
    """The head reads each final hidden state with the token after it, into a cache of its own."""

    name = "multi-token head"
    prior_cost = 0.25

    def __init__(self, passes: Passes) -> None:
        self.passes, self.decoder = passes, passes.decoder
        passes.recorded.append(FINAL_STATES)
        self.store = KeyStore([None])
        self.store.open(len(passes.rows))
        self.unread: dict[int, Tensor] = {}  # by row: [tokens, width], up to the latest token
        self.rows = passes.rows  # of the latest pass
        self.prompts: dict[int, Tensor] = {}

    def start_from(self, states: Tensor, input_ids: Tensor, is_real: Tensor) -> None:
        """Give it the states of the prompt's last columns. Otherwise it reads only the answer."""
        for row, flags in enumerate(is_real):
            self.unread[row] = states[row, flags.to(states.device)]
            self.prompts[row] = input_ids[row, -len(flags) :][flags.to(input_ids.device)]

    def observe(self, input_ids: Tensor, kept: int, seconds: float) -> None:
        for row, states in zip(self.rows, self.passes.final_states[:, :kept]):
            earlier = self.unread.get(row, states[:0])
            self.unread[row] = torch.cat([earlier, states])[-MOST_UNREAD:]
        self.rows, self.prompts = self.passes.rows, {}

    def outlook(self, input_ids: Tensor, room: int) -> Sequence[Evidence]:
        return [HEADS_GUESS] if self.unread else []

    def guesses(self, input_ids: Tensor) -> Iterator[Guess]:
        pieces, following, self.rows = [], [], self.passes.rows
        for row in self.rows:
            past, count = len(self.store.rows[row]), len(self.unread[row])
            pieces.append(Piece(row, range(past, past + count), past))
            text = input_ids[row]
            if row in self.prompts:  # without its padding
                text = torch.cat([self.prompts[row], text[-1:]])
            following.append(text[-count:])
        states = self._read(
            pieces, torch.cat(following), torch.cat([self.unread[r] for r in self.rows])
        )
        self.unread = {}
        lasts = sent([len(piece.columns) for piece in pieces], states.device).cumsum(0) - 1
        yield Guess(self.choose(states[lasts]), HEADS_GUESS)

    def choose(self, states: Tensor) -> list[int]:
        return self.passes.model.logits_of(states).argmax(-1).tolist()

    def _read(self, pieces: list[Piece], tokens: Tensor, states: Tensor) -> Tensor:
        outputs, end = [], 0
        for chunk in in_chunks(pieces, self.passes.plan.make_ops.prefill_chunk):
            part = slice(end, end := end + token_count(chunk))
            inputs = self.passes.embed(tokens[None, part]), states[None, part]
            outputs.append(
                self.decoder.mtp(*inputs, self.decoder.engine, partial(self._run, chunk))
            )
        return torch.cat(outputs, 1)[0]

    def _run(self, pieces: list[Piece], layers: nn.ModuleList, x: Tensor) -> Tensor:
        decoder = self.decoder
        positions = sent([column for piece in pieces for column in piece.columns], x.device)[None]
        angles = angles_at(decoder.rotary_emb, positions, x.device)
        plan = decoder.engine.plan(Stack("model.mtp", layers, decoder.norm), decoder.config, x)
        return plan.run(x, angles, Pass(OwnContext(self.store, pieces)))
