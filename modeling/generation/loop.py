"""The decode loop for greedy search and ordinary sampling."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import BaseStreamer, GenerateDecoderOnlyOutput

from ..cache.context import OwnContext
from ..cache.documents import latest
from ..cache.kv_cache import GENERATING, KVCache
from ..cache.pieces import Piece
from ..engine.plan import Plan
from ..engine.step import Pass
from ..engine.survey import plain_matrix
from ..hf.inputs import can_overflow, check_overflow
from ..hf.tasks import CausalLM
from ..layers.attention import angles_at
from ..private import CACHE
from .sampling import Chooser

Generated: TypeAlias = Tensor | GenerateDecoderOnlyOutput
ANGLES_AHEAD = 32


class Request(NamedTuple):
    """What `generate()` has prepared from its arguments."""

    input_ids: Tensor
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    config: GenerationConfig
    streamer: BaseStreamer | None
    mask: Tensor | None
    positions: Tensor
    cache: KVCache


class Fetch:
    """A copy to the host that waits only for the work queued before it."""

    def __init__(self, tensor: Tensor) -> None:
        self.copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self.done = (
            torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None
        )

    def wait(self) -> Tensor:
        if self.done is not None:
            self.done.synchronize()
        return self.copy


class Loop:
    """Gives what stock's loop gives, from a cache that holds the prompt.

    It looks at the model once, not at every token, and skips finished rows.
    """

    def __init__(self, model: CausalLM, plan: Plan, request: Request) -> None:
        self.model, self.decoder, self.plan, self.request = model, model.model, plan, request
        self.cache, self.store, config = request.cache, request.cache.store, request.config
        returns = config.return_dict_in_generate
        self.scores: list[Tensor] | None = [] if returns and config.output_scores else None
        self.logits: list[Tensor] | None = [] if returns and config.output_logits else None
        self.choose = Chooser(request.processors, config.do_sample, self.scores is not None)
        # A caller who gets the cache or the scores expects what stock computes for finished rows.
        self.cache_is_seen = returns or id(self.cache) in GENERATING

        positions = request.positions.expand(len(request.input_ids), -1)
        if request.mask is not None:
            last_real = latest(request.mask[:, -positions.shape[1] :].bool())[:, -1:]
            positions = positions.gather(1, last_real.clamp(min=0).to(positions.device))
        self.next_positions = positions[:, -1:] + 1
        self.coming_angles = deque[Tensor]()
        # Tokens of each row that belong to earlier documents.
        self.unseen = [0] * len(positions)
        if getattr(self.cache, "holds_documents", False):
            lengths = self.next_positions.flatten().clamp(min=0).long().tolist()
            self.unseen = [
                max(len(row) - length, 0) for row, length in zip(self.store.rows, lengths)
            ]

    def advance(
        self, tokens: Tensor, rows: Sequence[int], columns: Sequence[int]
    ) -> tuple[Tensor, OwnContext]:
        """The inputs that continue these rows, from these columns, with `tokens` [rows, count]."""
        count = tokens.shape[1]
        pieces = [
            Piece(row, range(column, column + count), len(self.store.rows[row]) - self.unseen[row])
            for row, column in zip(rows, columns)
        ]
        x = self.embed(tokens.view(1, -1))
        if self.plan.has_moved():
            self.plan = self.decoder.plan(x)
        return x, OwnContext(self.store, pieces)

    def embed(self, tokens: Tensor) -> Tensor:
        embedding = self.decoder.embed_tokens
        weight = next(embedding.parameters())
        device = tokens.device if weight.is_meta else weight.device
        return embedding(tokens.to(device, non_blocking=device.type == "cuda"))

    def step(self, tokens: Tensor, rows: list[int], index: Tensor | None) -> Tensor:
        """The logits after one more token in each of these rows. The step does not count yet."""
        if not self.coming_angles:
            # Dynamic RoPE would take the last of these positions for the length of the text.
            ahead = 1 if self.decoder.config.rope_follows_length else ANGLES_AHEAD
            positions = self.next_positions + torch.arange(ahead, device=self.next_positions.device)
            angles = angles_at(self.decoder.rotary_emb, positions, self.next_positions.device)
            self.coming_angles += angles.transpose(0, 1).contiguous().split(1)
            self.next_positions = positions[:, -1:] + 1
        angles = self.coming_angles.popleft()
        if index is not None:
            tokens, angles = tokens[index], angles[:, index.to(angles.device)]
        x, context = self.advance(tokens[:, None], rows, [self.store.width] * len(rows))
        # With the head inside it, the recorded step is all of the model.
        head = plain_matrix(self.model.lm_head, x) if self.plan.reason is None else None
        out = self.plan.run(x, angles, Pass(context), head)[0]
        return self.model.logits_of(out) if head is None else out

    def run(self, logits: Tensor) -> Generated:
        """Continue from the prompt's last `logits`."""
        input_ids, criteria, streamer = (
            self.request.input_ids,
            self.request.criteria,
            self.request.streamer,
        )
        device, batch = input_ids.device, len(input_ids)
        pad = self.pad_token()
        # On a GPU a step is queued before its tokens are read, so that the device never waits.
        runs_ahead = self.plan.make_ops.is_asynchronous
        skips_rows = (
            pad is not None
            and not self.cache_is_seen
            and not self.decoder.config.rope_follows_length
        )
        finished = torch.zeros(batch, dtype=torch.bool, device=device)
        rows, index, pinned = list(range(batch)), None, set[int]()
        logits = logits.to(device)

        def next_logits(tokens: Tensor) -> Tensor:
            new = self.step(tokens, rows, index).to(device)
            return new if index is None else logits.index_copy_(0, index, new)

        while True:
            tokens, overflowed = self.pick(input_ids, logits)
            if pad is not None:
                tokens = torch.where(finished, pad, tokens)
            input_ids = torch.cat([input_ids, tokens[:, None]], 1)
            finished = finished | criteria(
                input_ids, None if self.scores is None else tuple(self.scores)
            )
            news = Fetch(torch.stack([tokens, finished, *overflowed]))
            is_queued = runs_ahead and input_ids.shape[1] < self.request.config.max_length
            if is_queued:
                logits = next_logits(tokens)

            host_tokens, done, *overflow = news.wait()
            check_overflow(not any(flags.any() for flags in overflow))
            if streamer is not None:
                streamer.put(host_tokens)
            live = [row for row, flag in enumerate(done.tolist()) if not flag]
            if not live:
                return self.result(input_ids)
            if self.cache_is_seen:
                # The next turn may mask what follows a row's end, and then needs the keys before
                # it.
                ended = set(rows).difference(live, pinned)
                self.store.pin(ended)
                pinned |= ended
            elif skips_rows and len(live) <= (len(rows) // 2 if runs_ahead else len(rows) - 1):
                # A new size is a new recording.
                rows, index = live, torch.tensor(live, device=device)
            if not is_queued:
                logits = next_logits(tokens)
            self.cache.commit(self.store.width + 1)

    def pick(self, input_ids: Tensor, logits: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The next tokens and, in float16, which rows have overflowed."""
        raw = logits.to(torch.float32, copy=True)
        overflowed = [~raw.isfinite().all(-1)] if can_overflow(logits) else []
        if overflowed:
            raw.nan_to_num_()  # so that the error is ours, and not the sampler's
        tokens, scores = self.choose(input_ids, raw)
        if self.scores is not None and scores is not None:
            self.scores.append(scores)
        if self.logits is not None:
            self.logits.append(raw)
        return tokens, overflowed

    def pad_token(self) -> int | None:
        """What follows the end of a row.

        Without an end token, rows go on until all have stopped.
        """
        if not any(hasattr(criterion, "eos_token_id") for criterion in self.request.criteria):
            return None
        config = self.request.config
        token = config.eos_token_id if config.pad_token_id is None else config.pad_token_id
        return None if token is None else int(torch.as_tensor(token, device="cpu").flatten()[0])

    def result(self, sequences: Tensor) -> Generated:
        self.store.settle()  # drops a step that was queued in vain
        if self.request.streamer is not None:
            self.request.streamer.end()
        if not self.request.config.return_dict_in_generate:
            return sequences
        scores, logits = (
            None if kept is None else tuple(kept) for kept in (self.scores, self.logits)
        )
        return GenerateDecoderOnlyOutput(
            sequences=sequences, scores=scores, logits=logits, **{CACHE: self.cache}
        )
