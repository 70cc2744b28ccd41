"""Speculative decoding with ERNIE's multi-token head, for a whole batch.

Each pass checks a row's last token and one draft. The next token is chosen from the model's own logits, exactly as
without a draft; if it happens to be the draft, the pass has already computed the logits after it, and yields two.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from .cache import KVCache
from .context import OwnContext
from .generation_loop import Loop
from .inputs import can_overflow, check_overflow
from .ops import Ops
from .runs import in_chunks, token_count
from .sampling import choose, process


@dataclass
class Answer:
    """Rows advance at their own pace, so each is processed and stopped on its own."""

    ids: Tensor  # [1, prompt and answer so far]
    finished: bool = False
    scores: list[Tensor] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)


class DraftingLoop(Loop):
    def run_drafting(self, input_ids: Tensor, hidden: Tensor, real: Tensor, cache: KVCache) -> Any:
        """`hidden` [rows, columns, width] belongs to the prompt's last columns, of which `real` are not padding."""
        answers = [Answer(row[None]) for row in input_ids]
        self.earlier = cache.width - input_ids.shape[1]  # cached columns that `input_ids` leaves out
        self.draft_cache = KVCache.adopt(DynamicCache(), [None])
        self.draft_cache.open(len(answers), None)
        for answer, logits in zip(answers, self.model.logits_of(hidden[:, -1])):
            self.extend(answer, logits)
        # The head pairs each hidden state with the token after it.
        prompts = [ids[-real.shape[1] :][flags] for ids, flags in zip(input_ids, real.to(input_ids.device))]
        following = torch.cat([torch.cat([ids[1:], answer.ids[0, -1:]]) for ids, answer in zip(prompts, answers)])
        rows, counts = list(range(len(answers))), [len(prompt) for prompt in prompts]
        states = self.draft_states(following, hidden[real.to(hidden.device)], rows, counts)
        drafts = self.draft(states[torch.tensor(counts).cumsum(0) - 1])

        streamed = input_ids.shape[1]
        while True:
            streamed = self.stream(answers, streamed)
            live = [i for i, row in enumerate(rows) if not answers[row].finished]
            if not live:
                return self.collect(answers, input_ids.shape[1], cache)
            rows, drafts = [rows[i] for i in live], drafts.to(input_ids.device)[live]
            tokens = torch.stack([torch.cat([answers[row].ids[0, -1:] for row in rows]), drafts], 1)
            hidden = self.advance(tokens, rows, cache).unflatten(0, tokens.shape)
            accepted = []
            for row, draft, logits in zip(rows, drafts.tolist(), self.model.logits_of(hidden)):
                answer, held = answers[row], cache.rows[row]
                column = self.earlier + answer.ids.shape[1] - 1
                held.columns[-2:] = column, column + 1
                accepted.append(self.extend(answer, logits[0]) == draft and not answer.finished)
                if accepted[-1]:
                    self.extend(answer, logits[1])
                else:
                    cache.truncate(row, len(held) - 1)
            # Two tokens for every row keep the step's shape fixed; a rejected row's second is a filler.
            following = torch.cat([answers[r].ids[0, [-2, -1] if ok else [-1, -1]] for r, ok in zip(rows, accepted)])
            states = self.draft_states(following, hidden.flatten(0, 1), rows, [2] * len(rows))
            for row, ok in zip(rows, accepted):
                self.draft_cache.truncate(row, len(self.draft_cache.rows[row]) - (not ok))
            drafts = self.draft(states[[2 * i + ok for i, ok in enumerate(accepted)]])

    def extend(self, answer: Answer, logits: Tensor) -> int:
        if can_overflow(logits):
            check_overflow(logits.isfinite().all())
        raw = logits[None].to(answer.ids.device, torch.float32, copy=True)
        scores = process(self.processors, answer.ids, raw)
        answer.scores += [] if self.scores is None else [scores]
        answer.logits += [] if self.logits is None else [raw]
        token = choose(scores, self.config.do_sample)
        answer.ids = torch.cat([answer.ids, token[None]], 1)
        answer.finished = bool(self.criteria(answer.ids, tuple(answer.scores) or None))
        return int(token)

    def draft_states(self, following: Tensor, hidden: Tensor, rows: list[int], counts: list[int]) -> Tensor:
        runs, outputs, start = [self.draft_cache.continuation(*pair) for pair in zip(rows, counts)], [], 0
        rope = self.decoder.rotary_emb.inv_freq, self.decoder.rotary_emb.attention_scaling
        for chunk in in_chunks(runs, Ops.prefill_chunk):
            part = slice(start, start := start + token_count(chunk))
            context = OwnContext(self.draft_cache, chunk)
            outputs.append(self.decoder.mtp(self.embed(following[part]), hidden[part], context, self.route, rope))
        return torch.cat(outputs)

    def draft(self, states: Tensor) -> Tensor:
        return self.model.logits_of(self.decoder.norm(states)).argmax(-1)

    def padded(self, answers: list[Answer], start: int, end: int) -> Tensor:
        pad = self.config._pad_token_tensor
        block = answers[0].ids.new_full((len(answers), end - start), 0 if pad is None else int(pad))
        for target, answer in zip(block, answers):
            tokens = answer.ids[0, start:end]
            target[: len(tokens)] = tokens
        return block

    def stream(self, answers: list[Answer], start: int) -> int:
        """Send the columns that every row has reached."""
        lengths = [answer.ids.shape[1] for answer in answers]
        end = min((n for n, answer in zip(lengths, answers) if not answer.finished), default=max(lengths))
        if self.streamer is not None:
            for column in self.padded(answers, start, end).cpu().T:
                self.streamer.put(column)
        return end

    def collect(self, answers: list[Answer], prompt: int, cache: KVCache) -> Any:
        end = max(answer.ids.shape[1] for answer in answers)
        # As after stock's loop, the cache holds all but the last column, so it holds the ends of the shorter rows.
        if self.cache_is_seen(cache) and (short := [i for i, a in enumerate(answers) if a.ids.shape[1] < end]):
            self.advance(torch.cat([answers[row].ids[:, -1:] for row in short]), short, cache)
            for row in short:
                cache.rows[row].columns[-1] = self.earlier + answers[row].ids.shape[1] - 1
        cache.width = self.earlier + end - 1

        def by_step(rows: list[list[Tensor]]) -> tuple[Tensor, ...]:
            blank = torch.zeros_like(rows[0][0])
            return tuple(torch.cat([row[i] if i < len(row) else blank for row in rows]) for i in range(end - prompt))

        self.scores = None if self.scores is None else by_step([answer.scores for answer in answers])
        self.logits = None if self.logits is None else by_step([answer.logits for answer in answers])
        return self.result(self.padded(answers, 0, end), cache)
