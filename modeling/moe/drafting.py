"""Speculative decoding with ERNIE's multi-token head, for a whole batch.

Each pass checks a row's last token and one draft. The next token is chosen from the model's own
logits, exactly as without a draft. If it is the draft, the pass has the logits after it too.
"""

from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from ..cache.context import OwnContext
from ..cache.pieces import Piece, in_chunks, token_count
from ..cache.store import KeyStore
from ..engine.step import Pass, Stack
from ..generation.loop import Generated, Loop
from ..hf.inputs import can_overflow, check_overflow
from ..layers.attention import angles_at


@dataclass
class Answer:
    """Rows advance at their own pace, so each is processed and stopped on its own."""

    ids: Tensor  # [1, prompt and answer so far]
    finished: bool = False
    scores: list[Tensor] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)


class DraftingLoop(Loop):
    def run_drafting(self, hidden: Tensor, is_real: Tensor) -> Generated:
        """`hidden` [rows, columns, width] belongs to the prompt's last columns."""
        input_ids = self.request.input_ids
        self.answers = answers = [Answer(row[None]) for row in input_ids]
        self.prompt, self.earlier = input_ids.shape[1], self.store.width - input_ids.shape[1]
        self.draft_store = KeyStore([None])
        self.draft_store.open(len(answers))
        for answer, logits in zip(answers, self.model.logits_of(hidden[:, -1])):
            self.extend(answer, logits)
        # The head pairs each hidden state with the token after it.
        prompts = [
            ids[-len(flags) :][flags] for ids, flags in zip(input_ids, is_real.to(input_ids.device))
        ]
        following = torch.cat(
            [torch.cat([ids[1:], a.ids[0, -1:]]) for ids, a in zip(prompts, answers)]
        )
        rows, counts = list(range(len(answers))), [len(prompt) for prompt in prompts]
        states = self.draft_states(following, hidden[is_real.to(hidden.device)], rows, counts)
        drafts = self.draft(states[torch.tensor(counts).cumsum(0) - 1])

        streamed = self.prompt
        while True:
            streamed = self.stream(streamed)
            self.cache.commit(self.earlier + min(answer.ids.shape[1] for answer in answers) - 1)
            live = [i for i, row in enumerate(rows) if not answers[row].finished]
            if not live:
                return self.collect()
            rows, drafts = [rows[i] for i in live], drafts.to(input_ids.device)[live]
            hidden = self.check(rows, drafts)
            accepted = []
            for row, draft, logits in zip(rows, drafts.tolist(), self.model.logits_of(hidden)):
                answer = answers[row]
                accepted.append(self.extend(answer, logits[0]) == draft and not answer.finished)
                if accepted[-1]:
                    self.extend(answer, logits[1])
                else:
                    self.store.rows[row].columns.pop()
            # Two tokens for every row keep the step's shape fixed; a rejected row's second is a
            # filler.
            following = torch.cat(
                [answers[r].ids[0, [-2, -1] if ok else [-1, -1]] for r, ok in zip(rows, accepted)]
            )
            states = self.draft_states(following, hidden.flatten(0, 1), rows, [2] * len(rows))
            for row, ok in zip(rows, accepted):
                if not ok:
                    self.draft_store.rows[row].columns.pop()
            drafts = self.draft(states[[2 * i + ok for i, ok in enumerate(accepted)]])

    def check(self, rows: list[int], drafts: Tensor | None = None) -> Tensor:
        """The hidden states of these rows' last tokens, and of their drafts."""
        tokens = torch.cat([self.answers[row].ids[:, -1:] for row in rows])
        tokens = tokens if drafts is None else torch.cat([tokens, drafts[:, None]], 1)
        lasts = [self.answers[row].ids.shape[1] - 1 for row in rows]
        ahead = torch.tensor(lasts)[:, None] - self.prompt + torch.arange(tokens.shape[1])
        positions = self.next_positions[rows] + ahead.to(self.next_positions.device)
        x, context = self.advance(tokens, rows, [self.earlier + last for last in lasts])
        angles = angles_at(self.decoder.rotary_emb, positions.view(1, -1), x.device)
        return self.plan.run(x, angles, Pass(context))[0].unflatten(0, tokens.shape)

    def extend(self, answer: Answer, logits: Tensor) -> int:
        if can_overflow(logits):
            check_overflow(logits.isfinite().all())
        raw = logits[None].to(answer.ids.device, torch.float32, copy=True)
        token, scores = self.choose(answer.ids, raw)
        answer.scores += [] if scores is None else [scores]
        answer.logits += [] if self.logits is None else [raw]
        answer.ids = torch.cat([answer.ids, token[None]], 1)
        answer.finished = bool(self.request.criteria(answer.ids, tuple(answer.scores) or None))
        return int(token)

    def draft_states(
        self, following: Tensor, hidden: Tensor, rows: list[int], counts: list[int]
    ) -> Tensor:
        held = [len(self.draft_store.rows[row]) for row in rows]
        pieces = [
            Piece(row, range(past, past + count), past)
            for row, past, count in zip(rows, held, counts)
        ]
        decoder, outputs, start = self.decoder, [], 0
        for chunk in in_chunks(pieces, self.plan.make_ops.prefill_chunk):
            part = slice(start, start := start + token_count(chunk))
            embeddings = self.embed(following[None, part])
            outputs.append(
                decoder.mtp(
                    embeddings, hidden[None, part], decoder.engine, partial(self.run_head, chunk)
                )
            )
        return torch.cat(outputs, 1)[0]

    def run_head(self, pieces: list[Piece], layers: nn.ModuleList, x: Tensor) -> Tensor:
        decoder = self.decoder
        positions = torch.tensor([[column for piece in pieces for column in piece.columns]])
        angles = angles_at(decoder.rotary_emb, positions, x.device)
        plan = decoder.engine.plan(Stack("model.mtp", layers, decoder.norm), decoder.config, x)
        return plan.run(x, angles, Pass(OwnContext(self.draft_store, pieces)))

    def draft(self, states: Tensor) -> Tensor:
        return self.model.logits_of(states).argmax(-1)

    def padded(self, start: int, end: int) -> Tensor:
        block = self.request.input_ids.new_full(
            (len(self.answers), end - start), self.pad_token() or 0
        )
        for target, answer in zip(block, self.answers):
            tokens = answer.ids[0, start:end]
            target[: len(tokens)] = tokens
        return block

    def stream(self, start: int) -> int:
        """Send the columns that every row has reached."""
        longest = max(answer.ids.shape[1] for answer in self.answers)
        end = min(
            (answer.ids.shape[1] for answer in self.answers if not answer.finished), default=longest
        )
        if self.request.streamer is not None:
            for column in self.padded(start, end).cpu().T:
                self.request.streamer.put(column)
        return end

    def collect(self) -> Generated:
        answers = self.answers
        end = max(answer.ids.shape[1] for answer in answers)
        # As after stock's loop, the cache holds all but the last column, so the shorter rows' ends
        # too.
        short = [row for row, answer in enumerate(answers) if answer.ids.shape[1] < end]
        if self.cache_is_seen and short:
            self.check(short)
        self.cache.commit(self.earlier + end - 1)

        def by_step(rows: list[list[Tensor]]) -> list[Tensor]:
            blank, steps = torch.zeros_like(rows[0][0]), range(end - self.prompt)
            return [torch.cat([row[i] if i < len(row) else blank for row in rows]) for i in steps]

        self.scores = (
            None if self.scores is None else by_step([answer.scores for answer in answers])
        )
        self.logits = (
            None if self.logits is None else by_step([answer.logits for answer in answers])
        )
        return self.result(self.padded(0, end))
