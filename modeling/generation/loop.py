"""The decode loop for greedy search and ordinary sampling, with drafts or without.

A pass takes the latest token and any drafts. Every token is then chosen from the model's own
logits, in the same way and order as without drafts. If it is the draft, the pass has the logits
after it too.
"""

from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import BaseStreamer, GenerateDecoderOnlyOutput

from ..cache.kv_cache import GENERATING, KVCache
from ..engine.lora import has_lora
from ..engine.plan import FINAL_STATES
from ..hf.inputs import can_overflow, check_overflow
from ..private import CACHE
from .passes import HiddenStates, Passes
from .sampling import Chooser
from .speculation import Drafts, Speculation

Generated: TypeAlias = Tensor | GenerateDecoderOnlyOutput


class Request(NamedTuple):
    """What `generate()` has prepared from its arguments."""

    input_ids: Tensor
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    config: GenerationConfig
    streamer: BaseStreamer | None
    cache: KVCache

    @property
    def chooser(self) -> Chooser:
        keeps_scores = self.config.return_dict_in_generate and self.config.output_scores
        return Chooser(self.processors, self.config.do_sample, bool(keeps_scores))


class Fetch:
    """A copy to the host that waits only for the work queued before it."""

    def __init__(self, tensor: Tensor) -> None:
        self.copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self.done = None
        if tensor.is_cuda:
            self.done = torch.cuda.current_stream(tensor.device).record_event()

    def wait(self) -> Tensor:
        if self.done is not None:
            self.done.synchronize()
        return self.copy


class Loop:
    """Gives what stock's loop gives, from a cache that holds the prompt.

    It looks at the model once, not at every token, and skips finished rows.
    """

    def __init__(
        self,
        request: Request,
        passes: Passes,
        speculation: Speculation | None,
        logits: Tensor,
        prompt_states: HiddenStates | None = None,
    ) -> None:
        self.request, self.passes, self.speculation = request, passes, speculation
        self.input_ids, self.cache, config = request.input_ids, request.cache, request.config
        self.device, self.choose = self.input_ids.device, request.chooser
        returns = config.return_dict_in_generate
        self.scores: list[Tensor] | None = [] if self.choose.keeps_scores else None
        self.raw_logits: list[Tensor] | None = [] if returns and config.output_logits else None
        self.hidden_states = [prompt_states] if returns and prompt_states else None
        if self.hidden_states:
            passes.recorded += "hidden_states", FINAL_STATES
        self.cache_is_seen = returns or id(self.cache.shown) in GENERATING
        is_watched = passes.is_wary or not passes.plan.is_tokenwise
        # Whoever sees a finished row's numbers expects what stock computes for it.
        outputs = self.scores, self.raw_logits, self.hidden_states
        self.needs_all_rows = (
            is_watched
            or any(output is not None for output in outputs)
            or self.cache.shown is not self.cache
            or passes.decoder.config.rope_follows_length
            or (self.cache_is_seen and (any(passes.unseen) or speculation is not None))
            # A skipped row's keys could not be made up for once its adapter was switched.
            or (self.cache_is_seen and len(passes.rows) > 1 and has_lora(passes.decoder))
        )
        self.pad = self._pad_token()
        self.finished = torch.zeros(len(self.input_ids), dtype=torch.bool, device=self.device)
        self.ended: set[int] = set()
        # On a GPU a step is queued before its tokens are read, so that the device never waits.
        is_asynchronous = passes.plan.make_ops.is_asynchronous
        self.runs_ahead = is_asynchronous and speculation is None and not is_watched

        self.logits = logits.to(self.device)  # for the next token
        self.drafts: Drafts = []
        self.checked = self.logits[:, None]  # the logits after the latest token and each draft
        self.kept = 0  # how many tokens the latest pass has given
        self.pass_count = 0

    def run(self) -> Generated:
        while True:
            tokens, news = self._next_tokens()
            # The first token does not wait for the first pass, which may have to be captured.
            is_queued = self.runs_ahead and self.pass_count > 0 and self._room() >= 0
            if is_queued:
                self._run_pass(tokens)

            host_tokens, done, *overflowed = news.wait()
            check_overflow(not any(flags.any() for flags in overflowed))
            if self.request.streamer is not None:
                self.request.streamer.put(host_tokens)
            live = [row for row, flag in enumerate(done.tolist()) if not flag]
            if not live:
                return self._result()

            self.kept += not is_queued
            rows, values = self.passes.rows, host_tokens.tolist()
            self._note_ends(live)
            if not self.cache_is_seen:
                self._retire_rows(live)
            is_drafted = self.drafts[self.kept - 1 : self.kept] == [[values[row] for row in rows]]
            if is_drafted and rows == self.passes.rows:
                self._take_logits()
            elif not is_queued:
                self._run_pass(tokens)
            self.cache.commit(self.passes.store.width + 1)
            if self.cache_is_seen:  # a row's last token belongs in the cache
                self._retire_rows(live)

    def _next_tokens(self) -> tuple[Tensor, Fetch]:
        """Also sends for them, for which rows have finished and, in float16, which overflowed."""
        raw = self.logits.to(torch.float32, copy=True)
        overflowed = [~raw.isfinite().all(-1)] if can_overflow(self.logits) else []
        if overflowed:
            raw.nan_to_num_()  # so that the error is ours, and not the sampler's
        if self.hidden_states and self.pass_count:
            choice = self.request.config.output_hidden_states
            self.hidden_states.append(self.passes.hidden_states(self.kept, choice))
        tokens, scores = self.choose(self.input_ids, raw)
        if self.scores is not None and scores is not None:
            self.scores.append(scores)
        if self.raw_logits is not None:
            self.raw_logits.append(raw)
        if self.pad is not None:
            tokens = torch.where(self.finished, self.pad, tokens)
        self.input_ids = torch.cat([self.input_ids, tokens[:, None]], 1)
        all_scores = None if self.scores is None else tuple(self.scores)
        self.finished = self.finished | self.request.criteria(self.input_ids, all_scores)
        return tokens, Fetch(torch.stack([tokens, self.finished, *overflowed]))

    def _room(self) -> int:
        """How many drafts could still become tokens, beside the one that follows them."""
        return self.request.config.max_length - self.input_ids.shape[1] - 1

    def _run_pass(self, tokens: Tensor) -> None:
        passes, speculation = self.passes, self.speculation
        block = (tokens if passes.index is None else tokens[passes.index])[:, None]
        if speculation is None:
            self.checked = passes.logits(block)
        else:
            passes.store.settle()  # drops the drafts that were wrong
            if self.pass_count:
                speculation.end_round(self.input_ids, self.kept)
            self.drafts = speculation.draft(self.input_ids, self._room())
            self.checked = speculation.check(block, self.drafts)
            del self.drafts[self.checked.shape[1] - 1 :]
        self.kept, self.pass_count = 0, self.pass_count + 1
        self._take_logits()

    def _take_logits(self) -> None:
        new, index = self.checked[:, self.kept].to(self.device), self.passes.index
        self.logits = new if index is None else self.logits.index_copy(0, index, new)

    def _note_ends(self, live: list[int]) -> None:
        """The next turn may mask what follows a row's end, and then needs the keys before it."""
        if self.cache_is_seen:
            newly = set(self.passes.rows).difference(live, self.ended)
            self.passes.store.pin(newly)
            self.ended |= newly

    def _retire_rows(self, live: list[int]) -> None:
        rows = self.passes.rows
        # A new size is a new recording, which on a GPU costs more than a few idle rows.
        most = len(rows) // 2 if self.passes.plan.make_ops.is_asynchronous else len(rows) - 1
        if self.needs_all_rows or self.pad is None or len(live) > most:
            return
        if self.cache_is_seen:
            self.passes.skip_rows(set(rows).difference(live), self.pad)
        self.passes.keep_rows(live, self.device)

    def _pad_token(self) -> int | None:
        """What follows the end of a row. Without an end token, rows go on until all stop."""
        if not any(hasattr(criterion, "eos_token_id") for criterion in self.request.criteria):
            return None
        config = self.request.config
        token = config.eos_token_id if config.pad_token_id is None else config.pad_token_id
        return None if token is None else int(torch.as_tensor(token, device="cpu").flatten()[0])

    def _result(self) -> Generated:
        self.passes.store.settle()  # drops drafts, or a step that was queued in vain
        if self.speculation is not None and self.pass_count:
            self.speculation.end_round(self.input_ids, self.kept + 1, is_last=True)
            later_tokens = self.input_ids.shape[1] - self.request.input_ids.shape[1] - 1
            best = next((name for name, n in self.speculation.accepted.most_common() if n), None)
            self.passes.decoder.engine.note_drafts(best, later_tokens / self.pass_count)
        if self.request.streamer is not None:
            self.request.streamer.end()
        if not self.request.config.return_dict_in_generate:
            return self.input_ids
        return GenerateDecoderOnlyOutput(
            sequences=self.input_ids,
            scores=None if self.scores is None else tuple(self.scores),
            logits=None if self.raw_logits is None else tuple(self.raw_logits),
            hidden_states=None if self.hidden_states is None else tuple(self.hidden_states),
            **{CACHE: self.cache.shown},
        )
