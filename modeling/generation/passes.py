"""Takes more tokens through a model whose cache holds the prompt."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..cache.context import OwnContext
from ..cache.documents import latest
from ..cache.kv_cache import KVCache
from ..cache.pieces import Padding, Piece
from ..cache.store import Skipped
from ..engine.plan import FINAL_STATES, Plan
from ..engine.step import Pass, Records
from ..hf.batch import tie_last_states
from ..hf.tasks import CausalLM
from ..layers.attention import angles_at
from ..ops.spans import sent
from .padding_keys import PaddingKeys, embedded

ANGLES_AHEAD = 64
HiddenStates = tuple[Tensor | None, ...]


class Passes:
    """Each pass appends to the cache. Nothing counts until the loop commits it."""

    def __init__(
        self, model: CausalLM, plan: Plan, cache: KVCache, mask: Tensor | None, positions: Tensor
    ) -> None:
        self.model, self.decoder, self.plan = model, model.model, plan
        self.store, self.prompt = cache.store, cache.store.width
        self.rows = list(range(len(self.store.rows)))  # those that still go through the model
        self.index: Tensor | None = None  # the same, unless that is all of them
        self.has_callbacks = True  # whether the caller's code runs between passes
        self.is_wary = False  # whether that code may change the model's modules
        self.padding_keys: PaddingKeys | None = None
        self.recorded: list[str] = []  # what to keep of each pass
        self.records: Records = {}  # of the latest, each [rows, tokens, width]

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
        self.rows, self.index = rows, sent(rows, device)

    def skip_rows(self, rows: set[int], pad: int) -> None:
        """From here on they hold `pad`, whose keys are computed only if a later call sees them."""
        self.padding_keys = self.padding_keys or PaddingKeys(self.decoder)
        self.store.compute_skipped = self.padding_keys.compute
        for row in rows:
            position = int(self.first_positions[row]) + self.store.width - self.prompt
            self.store.rows[row].skipped = Skipped(self.store.width, position, pad)

    def logits(self, tokens: Tensor) -> Tensor:
        """[rows, count, vocabulary] after `tokens` [rows, count]."""
        x, angles, context = self.inputs(tokens)
        if self.is_wary or self.plan.has_moved(self.has_callbacks):
            self.plan = self.decoder.plan(x)
        padding = None
        if not self.plan.is_tokenwise:  # whatever watches the modules expects a row for each row
            padding = Padding(torch.ones(tokens.shape, dtype=torch.bool, device="cpu"))
            x, angles = padding.unpack(x[0]), padding.unpack(angles[0])
        head = self.plan.head_matrix(self.model.lm_head)
        records: Records = {name: {} for name in self.recorded}
        out = self.plan.run(x, angles, Pass(context, None, padding, records), head)
        self.records = {
            name: {index: t.reshape(*tokens.shape, -1) for index, t in tensors.items()}
            for name, tensors in records.items()
        }
        out = out.reshape(*tokens.shape, -1)
        return out if head else self.model.logits_of(out)

    @property
    def final_states(self) -> Tensor:
        return self.records[FINAL_STATES][0]

    def hidden_states(self, token: int, choice: bool | int | list[int]) -> HiddenStates:
        """Of one token of the latest pass, as `forward` would give them."""
        tie_last_states(self.records, self.final_states, self.decoder.config)
        states = {i: t[:, token : token + 1] for i, t in self.records["hidden_states"].items()}
        return self.decoder.recorded("hidden_states", states, choice)

    def inputs(self, tokens: Tensor, ahead: int = 0) -> tuple[Tensor, Tensor, OwnContext]:
        """For `tokens` [rows, count] that stand `ahead` columns past those that count."""
        start, count = self.store.width + ahead, tokens.shape[1]
        held: Sequence[int] = [len(self.store.rows[row]) - self.unseen[row] for row in self.rows]
        pieces = [Piece(row, range(start, start + count), n) for row, n in zip(self.rows, held)]
        x = self.embed(tokens.reshape(1, -1))
        return x, self._angles(start - self.prompt, count), OwnContext(self.store, pieces)

    def embed(self, tokens: Tensor) -> Tensor:
        return embedded(self.decoder, tokens)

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
