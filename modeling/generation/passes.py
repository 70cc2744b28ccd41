"""Takes more tokens through a model whose cache holds the prompt."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..cache.context import OwnContext
from ..cache.documents import latest
from ..cache.kv_cache import KVCache
from ..cache.pieces import Piece
from ..engine.plan import FINAL_STATES, Plan
from ..engine.step import Pass, Records
from ..engine.survey import plain_matrix
from ..hf.tasks import CausalLM
from ..layers.attention import angles_at

ANGLES_AHEAD = 64


class Passes:
    """Each pass appends to the cache. Nothing counts until the loop commits it."""

    def __init__(
        self, model: CausalLM, plan: Plan, cache: KVCache, mask: Tensor | None, positions: Tensor
    ) -> None:
        self.model, self.decoder, self.plan = model, model.model, plan
        self.store, self.prompt = cache.store, cache.store.width
        self.rows = list(range(len(self.store.rows)))  # those that still go through the model
        self.index: Tensor | None = None  # the same, unless that is all of them
        self.keeps_states = False
        self.states: Tensor | None = None  # the latest pass's [rows, tokens, width], if kept

        positions = positions.expand(len(self.rows), -1)
        if mask is not None:
            last_real = latest(mask[:, -positions.shape[1] :].bool())[:, -1:]
            positions = positions.gather(1, last_real.clamp(min=0).to(positions.device))
        self.first_positions = positions[:, -1:] + 1
        self.angles, self.angles_from = torch.empty(0, 0), 0
        # Tokens of each row that belong to earlier documents.
        self.unseen = [0] * len(self.rows)
        if getattr(cache, "holds_documents", False):
            lengths = self.first_positions.flatten().clamp(min=0).long().tolist()
            self.unseen = [max(len(row) - n, 0) for row, n in zip(self.store.rows, lengths)]

    def keep_rows(self, rows: list[int], device: torch.device) -> None:
        self.rows, self.index = rows, torch.tensor(rows, device=device)

    def logits(self, tokens: Tensor) -> Tensor:
        """[rows, count, vocabulary] after `tokens` [rows, count]."""
        x, angles, context = self.inputs(tokens)
        if self.plan.has_moved():
            self.plan = self.decoder.plan(x)
        # With the head inside it, the recorded step is all of the model.
        head = plain_matrix(self.model.lm_head, x) if self.plan.reason is None else None
        records: Records = {FINAL_STATES: {}} if self.keeps_states and head else {}
        out = self.plan.run(x, angles, Pass(context, records=records), head)
        if self.keeps_states:
            self.states = (records[FINAL_STATES][0] if head else out).view(*tokens.shape, -1)
        return (out if head else self.model.logits_of(out[0])).view(*tokens.shape, -1)

    def inputs(self, tokens: Tensor, ahead: int = 0) -> tuple[Tensor, Tensor, OwnContext]:
        """For `tokens` [rows, count] that stand `ahead` columns past those that count."""
        start, count = self.store.width + ahead, tokens.shape[1]
        held: Sequence[int] = [len(self.store.rows[row]) - self.unseen[row] for row in self.rows]
        pieces = [Piece(row, range(start, start + count), n) for row, n in zip(self.rows, held)]
        x = self.embed(tokens.reshape(1, -1))
        return x, self._angles(start - self.prompt, count), OwnContext(self.store, pieces)

    def embed(self, tokens: Tensor) -> Tensor:
        embedding = self.decoder.embed_tokens
        weight = next(embedding.parameters())
        device = tokens.device if weight.is_meta else weight.device
        return embedding(tokens.to(device, non_blocking=device.type == "cuda"))

    def _angles(self, offset: int, count: int) -> Tensor:
        if not self.angles_from <= offset <= self.angles_from + self.angles.shape[1] - count:
            # Dynamic RoPE would take the last of these positions for the length of the text.
            ahead = count if self.decoder.config.rope_follows_length else ANGLES_AHEAD
            device = self.first_positions.device
            positions = self.first_positions + torch.arange(offset, offset + ahead, device=device)
            self.angles = angles_at(self.decoder.rotary_emb, positions, device)
            self.angles_from = offset
        angles = self.angles.narrow(1, offset - self.angles_from, count)
        if self.index is not None:
            angles = angles[self.index.to(angles.device)]
        return angles.flatten(0, 1)[None]
