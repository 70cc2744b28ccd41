"""The decode loop for greedy search and ordinary sampling."""

from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from .backend import Route
from .cache import KVCache
from .compat import CACHE
from .context import OwnContext
from .inputs import can_overflow, check_overflow
from .sampling import choose, process
from .weights import Matrix


class Fetch:
    """A copy to the host that waits only for the work queued before it."""

    def __init__(self, tensor: Tensor) -> None:
        self.copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self.done = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> Tensor:
        if self.done is not None:
            self.done.synchronize()
        return self.copy


class Loop:
    """Gives what stock's loop gives. It looks at the model once, not at every token, and skips finished rows."""

    def __init__(self, model: Any, route: Route, processors: Any, criteria: Any, config: Any, streamer: Any) -> None:
        self.model, self.decoder, self.route = model, model.model, route
        self.depth = model.model.config.num_hidden_layers
        self.processors, self.criteria, self.config, self.streamer = processors, criteria, config, streamer
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None

    def advance(self, tokens: Tensor, rows: list[int], cache: KVCache, head: Matrix | None = None) -> Tensor:
        """Continue those rows of the cache with `tokens` [rows, count]. Returns their hidden states, packed, or the
        product of these with `head`."""
        context = OwnContext(cache, [cache.continuation(row, tokens.shape[1]) for row in rows])
        x, runner = self.embed(tokens.flatten()), self.route.runner
        cache.width += tokens.shape[1]
        if runner is None:
            return self.decoder.run(x, context, self.route)
        return runner(x, context, self.route.attention, self.depth, head=head)

    def embed(self, tokens: Tensor) -> Tensor:
        weight = self.decoder.embed_tokens.weight
        return self.decoder.embed_tokens(
            tokens if weight.is_meta else tokens.to(weight.device, non_blocking=weight.is_cuda)
        )

    def run(self, input_ids: Tensor, logits: Tensor, cache: KVCache) -> Any:
        """Continue from the prompt's last `logits`."""
        config, device, batch = self.config, input_ids.device, len(input_ids)
        pads = any(hasattr(criterion, "eos_token_id") for criterion in self.criteria)
        pad = config._pad_token_tensor.to(device) if pads else None
        # On a GPU the next step is queued before this one's tokens are read, so that the device never waits for us.
        runs_ahead = self.route.runner is not None and self.route.runner.make_ops.is_asynchronous
        finished = torch.zeros(batch, dtype=torch.bool, device=device)
        rows, index, stopped = list(range(batch)), None, set[int]()

        # The prefill has checked the head's kernel, so the head can now be part of the recorded step.
        head = self.model.fused_head(logits) if self.route.runner and self.decoder.engine.all_passed else None

        def step(tokens: Tensor) -> Tensor:
            new = self.advance((tokens if index is None else tokens[index])[:, None], rows, cache, head)
            new = (new if head else self.model.logits_of(new)).to(device)
            return new if index is None else logits.index_copy_(0, index, new)

        logits = logits.to(device)
        while True:
            raw = logits.to(torch.float32, copy=True)
            overflowed = ~raw.isfinite().all(-1) if can_overflow(logits) else None
            if overflowed is not None:
                raw.nan_to_num_()  # so that the error is ours, and not the sampler's
            scores = process(self.processors, input_ids, raw)
            self.scores = None if self.scores is None else (*self.scores, scores)
            self.logits = None if self.logits is None else (*self.logits, raw)
            tokens = choose(scores, config.do_sample)
            if pad is not None:
                tokens = torch.where(finished, pad, tokens)
            input_ids = torch.cat([input_ids, tokens[:, None]], 1)
            finished = finished | self.criteria(input_ids, self.scores)
            news = Fetch(torch.stack([tokens, finished, *([] if overflowed is None else [overflowed])]))
            queued = runs_ahead and input_ids.shape[1] < config.max_length
            if queued:
                logits = step(tokens)

            host_tokens, done, *overflow = news.wait()
            check_overflow(not any(flags.any() for flags in overflow))
            if self.streamer is not None:
                self.streamer.put(host_tokens)
            live = [row for row, flag in enumerate(done.tolist()) if not flag]
            if not live:
                cache.crop_to(cache.width - queued)
                return self.result(input_ids, cache)
            if self.cache_is_seen(
                cache
            ):  # the next turn may mask what follows a row's end, and then needs the keys before it
                newly = set(rows).difference(live, stopped)
                cache.pin(list(newly), back=int(queued))
                stopped |= newly
            elif pads and len(live) <= (len(rows) // 2 if runs_ahead else len(rows) - 1):  # a new size is a new graph
                rows, index = live, torch.tensor(live, device=device)
            if not queued:
                logits = step(tokens)

    def cache_is_seen(self, cache: KVCache) -> bool:
        """A caller who gets the cache or the scores expects in them what stock computes for finished rows."""
        return self.config.return_dict_in_generate or getattr(cache, "_is_user_defined", False)

    def result(self, sequences: Tensor, cache: KVCache) -> Any:
        if self.streamer is not None:
            self.streamer.end()
        if not self.config.return_dict_in_generate:
            return sequences
        return GenerateDecoderOnlyOutput(sequences=sequences, scores=self.scores, logits=self.logits, **{CACHE: cache})
