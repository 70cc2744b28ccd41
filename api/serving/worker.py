"""The thread that runs the model: `generate()` on all current requests, again whenever they change.

transformers' continuous batching would cost a lone client its drafts, and has no seed or grammar
for each request.
"""

import math
import threading
import time
from collections import deque
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..modeling.cache.kv_cache import KVCache
from ..modeling.checkpoint.memory import available_memory
from ..modeling.private import CACHE, logger
from .jobs import Job
from .prefixes import NOTHING, Prefix, Prefixes, cache_of
from .protocol import Refusal

MOST_ROWS, MOST_WAITING = 16, 64
# A request joins a batch if there is room for so many more tokens in every row.
USUAL_ANSWER = 512
# A long prompt is read so many tokens at a time, in turns with the answers that are under way.
SLICES = {"cpu": 512, "cuda": 8192}
# Shares of the memory that is free once the model is loaded. A batch's keys exist twice while it
# is regrouped.
BATCH_SHARE, PREFIX_SHARE, MOST_PREFIX_BYTES = 0.3, 0.1, 1 << 30


class Worker:
    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.model, self.tokenizer, self.device = model, tokenizer, model.input_device
        self.defaults, model.generation_config = model.generation_config, GenerationConfig()
        self.windows, config = model.model.windows(), model.config
        if self.device.type == "cuda":
            free = float(torch.cuda.mem_get_info(self.device)[0])
        else:  # mapped weights count as free
            free = max(available_memory() - model.get_memory_footprint(), available_memory() / 4)
        token_bytes = config.cached_numbers_per_token * model.dtype.itemsize
        self.most_slots = int(BATCH_SHARE * free / token_bytes)
        self.context = min(config.context_limit, self.most_slots)
        self.prefixes = Prefixes(int(min(PREFIX_SHARE * free, MOST_PREFIX_BYTES)), self.windows)
        self.slice = SLICES.get(self.device.type, SLICES["cpu"])
        self.turn_end = math.inf
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.change, self.is_closed = threading.Condition(), False
        self.thread = threading.Thread(target=self._work, daemon=True)

    def submit(self, job: Job) -> None:
        with self.change:
            self.waiting = deque(other for other in self.waiting if not other.is_done)
            if len(self.waiting) >= MOST_WAITING:
                raise Refusal(
                    429, f"{MOST_WAITING} requests are waiting already", code="queue_full"
                )
            self.waiting.append(job)
            self.change.notify()

    def close(self) -> None:
        with self.change:
            self.is_closed = True
            self.change.notify()
        self.thread.join()

    @torch.no_grad()
    def _work(self) -> None:
        while True:
            with self.change:
                self.change.wait_for(lambda: self.waiting or self.running or self.is_closed)
                if self.is_closed:
                    return
                while len(self.running) > 1 and not self._has_room(self.running, 1):
                    self.running[-1].prefix = NOTHING  # it waits, and later reads its text again
                    self.waiting.appendleft(self.running.pop())
                newcomers = []
                while self._next_fits():
                    newcomers.append(self.waiting.popleft())
                    self.running.append(newcomers[-1])
            self.running = [job for job in self.running if not job.is_done]
            try:
                for job in newcomers:
                    job.prefix = self.prefixes.best_for(job.text)
                    job.cached_tokens = job.cached_tokens if job.answer else len(job.prefix.tokens)
                self._take_turns()
            except Exception as error:  # the others go on, and read their texts again
                logger.exception("exaone-ernie: generation failed")
                for job in [job for job in self.running if not job.answer] or self.running:
                    job.fail(error)
            self.running = [job for job in self.running if not job.is_done]

    def _next_fits(self) -> bool:
        """Every row of a cache has room for the longest text."""
        with self.change:
            if not self.waiting:
                return False
            jobs = [*(job for job in self.running if not job.is_done), self.waiting[0]]
        return len(jobs) == 1 or (len(jobs) <= MOST_ROWS and self._has_room(jobs, USUAL_ANSWER))

    def _has_room(self, jobs: list[Job], growth: int) -> bool:
        lengths = (len(job.prompt) + min(len(job.answer) + growth, job.most_tokens) for job in jobs)
        return len(jobs) * max(lengths) <= self.most_slots

    def _take_turns(self) -> None:
        """One slice of a long prompt, and then as much time for the answers."""
        start = time.monotonic()
        if readers := [job for job in self.running if job.unread > self.slice]:
            self._read_slice(readers[0])
        ready = [job for job in self.running if job.unread <= self.slice and not job.is_done]
        now = time.monotonic()
        self.turn_end = now + (now - start) if len(ready) < len(self.running) else math.inf
        if ready:
            self._generate(ready)

    def _cache_of(self, jobs: list[Job]) -> KVCache:
        like = torch.empty(0, dtype=self.model.dtype, device=self.device)
        spares = self.model.model.plan(like).spares()
        return cache_of([job.prefix for job in jobs], self.windows, spares)

    def _read_slice(self, job: Job) -> None:
        cache, start = self._cache_of([job]), len(job.prefix.tokens)
        ids = torch.tensor([job.text[start : start + self.slice]], device=self.device)
        self.model.model(ids, use_cache=True, **{CACHE: cache})
        job.prefix = Prefix.of(cache.store, 0, job.text)
        self.prefixes.add(job.prefix)

    def _generate(self, jobs: list[Job]) -> None:
        """Until a job can join, half of them are done, or their memory or their turn is used up."""
        cache = self._cache_of(jobs)
        texts = [(torch.tensor(job.text), len(job.prefix.tokens)) for job in jobs]
        known, new = zip(*((text[:length], text[length:]) for text, length in texts))
        pad = partial(pad_sequence, batch_first=True, padding_value=-1, padding_side="left")
        ids = torch.cat([pad(list(known)), pad(list(new))], 1).to(self.device)
        for job in jobs:
            job.prefix = NOTHING

        first = jobs[0].choosing
        is_alone = len(jobs) == 1 and first.needs_only_processors
        with first.own_random_stream() if is_alone else nullcontext():
            self.model.generate(
                ids.clamp(min=0),
                attention_mask=ids >= 0,
                max_new_tokens=max(job.most_tokens - len(job.answer) for job in jobs),
                do_sample=is_alone and first.do_sample,
                **({"top_k": 0} if is_alone and first.do_sample else {}),
                logits_processor=first.processors if is_alone else [partial(_choose_each, jobs)],
                stopping_criteria=[partial(self._take_tokens, jobs, cache)],
                **{CACHE: cache},
            )
        for index, job in enumerate(jobs):
            prefix = Prefix.of(cache.store, index, job.text)
            if job.is_done:
                self.prefixes.add(prefix)
            else:
                job.prefix = prefix

    def _take_tokens(
        self, jobs: list[Job], cache: KVCache, ids: Tensor, scores: object, **_: object
    ) -> Tensor:
        for index, (job, token) in enumerate(zip(jobs, ids[:, -1].tolist())):
            try:
                if not job.is_done:
                    job.take(token)
            except Exception as error:
                job.fail(error)
            if job.is_done and cache.store.rows[index].pin is None:
                cache.store.pin([index])  # or what pads the row would push its window away
        is_thin = 2 * sum(job.is_done for job in jobs) >= len(jobs)
        is_full = len(self.running) > 1 and not self._has_room(self.running, 1)
        is_over = self.is_closed or time.monotonic() > self.turn_end
        must_regroup = is_thin or is_full or is_over or self._next_fits()
        return ids.new_full((len(ids),), must_regroup, dtype=torch.bool)


def _choose_each(jobs: list[Job], ids: Tensor, logits: Tensor) -> Tensor:
    """Scores that leave each row only the token that its job has chosen."""
    tokens = [0] * len(jobs)
    for index, job in enumerate(jobs):
        try:
            if not job.is_done:
                arguments = logits[index], job.prompt, job.answer, job.reply.is_reasoning
                tokens[index], logprobs = job.choosing.choose(*arguments)
                job.logprobs += [logprobs] if logprobs else []
        except Exception as error:
            job.fail(error)
    return logits.zero_().scatter_(1, ids.new_tensor(tokens)[:, None], 1.0)
