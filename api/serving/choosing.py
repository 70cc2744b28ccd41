"""How one request's tokens are chosen. It has its own random stream, alone or in a batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
import transformers
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor

from ..configuration.configuration_common import Json
from ..modeling.generation.sampling import Chooser
from .protocol import Refusal, Request

# Below this, dividing the logits would overflow, and the likeliest token wins in any case.
COLDEST = 1e-4


class Logprobs(NamedTuple):
    token: int
    own: float
    top: list[tuple[int, float]]


def grammar_for(schema: Json, vocabulary: LLTokenizer) -> LLMatcher:
    """Without free white space, in which a small model can get lost."""
    layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    try:
        grammar = LLMatcher.grammar_from_json_schema(schema, defaults=layout)  # type: ignore[arg-type]
        matcher = LLMatcher(vocabulary, grammar, log_level=0)
        if matcher.is_error():
            raise ValueError(matcher.get_error())
    except ValueError as error:
        raise Refusal(
            400, f"the JSON schema cannot be enforced: {error}", "response_format"
        ) from None
    return matcher


class Choosing:
    """What a request leaves unsaid comes from the model's own `defaults`."""

    def __init__(
        self,
        request: Request,
        defaults: GenerationConfig,
        grammar: LLMatcher | None,
        ends: list[int],
        device: torch.device,
    ) -> None:
        def setting(name: str, neutral: float) -> float:
            values = getattr(request, name), getattr(defaults, name), neutral
            return next(value for value in values if value is not None)

        self.request, self.grammar, self.ends, self.device = request, grammar, ends, device
        temperature, top_k = setting("temperature", 1.0), int(setting("top_k", 0))
        self.do_sample = temperature >= COLDEST
        self.processors: list[LogitsProcessor] = []
        if (penalty := setting("repetition_penalty", 1.0)) != 1:
            self.processors.append(transformers.RepetitionPenaltyLogitsProcessor(float(penalty)))
        if self.do_sample and temperature != 1:
            self.processors.append(transformers.TemperatureLogitsWarper(float(temperature)))
        if self.do_sample and top_k > 0:
            self.processors.append(transformers.TopKLogitsWarper(top_k))
        if self.do_sample and (top_p := setting("top_p", 1.0)) < 1:
            self.processors.append(transformers.TopPLogitsWarper(top_p))
        if self.do_sample and (min_p := setting("min_p", 0.0)):
            self.processors.append(transformers.MinPLogitsWarper(min_p))
        generator = torch.Generator(device)
        generator.seed() if request.seed is None else generator.manual_seed(request.seed)
        self.random_state = generator.get_state()

    @property
    def needs_only_processors(self) -> bool:
        """Then `generate()` can choose, and so draft."""
        request = self.request
        extras = request.frequency_penalty, request.presence_penalty, request.logit_bias
        return not any(extras) and self.grammar is None and request.alternatives is None

    @contextmanager
    def own_random_stream(self) -> Iterator[None]:
        module = torch if self.device.type == "cpu" else torch.get_device_module(self.device)
        where = () if self.device.type == "cpu" else (self.device,)
        module.set_rng_state(self.random_state, *where)
        yield
        self.random_state = module.get_rng_state(*where)

    def choose(
        self, logits: Tensor, prompt: list[int], answer: list[int], is_reasoning: bool
    ) -> tuple[int, Logprobs | None]:
        request, scores = self.request, logits.clone()
        if bias := request.logit_bias:
            scores[list(bias)] += scores.new_tensor(list(bias.values()))
        if answer and (request.frequency_penalty or request.presence_penalty):
            ids, counts = torch.tensor(answer, device=scores.device).unique(return_counts=True)
            scores[ids] -= counts * (request.frequency_penalty or 0) + (
                request.presence_penalty or 0
            )
        grammar = None if is_reasoning else self.grammar
        if self.grammar and is_reasoning:  # the answer is still to come
            scores[self.ends] = -torch.inf
        if grammar:
            bits = np.frombuffer(grammar.compute_bitmask(), np.uint8)
            allowed = np.unpackbits(bits, count=len(scores), bitorder="little")
            scores.masked_fill_(torch.from_numpy(allowed == 0).to(scores.device), -torch.inf)
        text = torch.tensor([prompt + answer if self.processors else []], device=scores.device)
        with self.own_random_stream():
            token = int(Chooser(self.processors, self.do_sample, False)(text, scores[None])[0])
        if grammar and not grammar.consume_token(token):
            raise Refusal(400, f"the JSON schema could not be followed: {grammar.get_error()}")
        if request.alternatives is None:
            return token, None
        logprobs = logits.log_softmax(-1)
        values, top = logprobs.topk(request.alternatives)
        return token, Logprobs(
            token, float(logprobs[token]), list(zip(top.tolist(), values.tolist()))
        )
