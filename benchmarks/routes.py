"""What adapters, hooks, caches and options leave of plain decode's speed, and whole jobs beside stock.

Random bfloat16 weights, with drafts off. Needs the `test` extra.
"""

import copy
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, DynamicCache, StaticCache, pipeline
from trl import GRPOConfig, GRPOTrainer

import exaone_ernie
from common import SHAPES, Results, checkpoint, parser
from exaone_ernie.bench import random_prompt
from exaone_ernie.hub_upload.stand_in import SOURCE
from exaone_ernie.measure import Clock, interleaved, seconds, time_generate
from exaone_ernie.modeling.private import CACHE
from exaone_ernie.subjects import stock_twin

NEW_TOKENS = 8
SAMPLING = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1}
GREEDY = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}


def twin(model: Any) -> Any:
    """Other modules over the same weights."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def lora(targets: str | list[str]) -> LoraConfig:
    """In an MoE, "all-linear" includes the routed experts and the routers."""
    return LoraConfig(r=16, target_modules=targets, init_lora_weights=False)


def token_time(model: Any, ids: torch.Tensor, make_cache: Callable[[], Any], **options: Any) -> float:
    """The median time between two tokens."""
    clock = Clock()
    time_generate(model, ids, NEW_TOKENS, clock, **options, **{CACHE: make_cache()})
    return median(b - a for a, b in pairwise(clock.times[1:]))


def in_a_thread(trial: Callable[[], float]) -> float:
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(trial).result()


@torch.no_grad()
def shares(model: Any, context: int, rounds: int) -> dict[str, float]:
    """Each case takes turns with plain decode."""
    ids, past = random_prompt(model, 1, context), context - 1
    filled = model(ids[:, :-1], logits_to_keep=1)[CACHE]
    layers = copy.deepcopy(filled).layers

    def own() -> Any:
        filled.crop(past)
        return filled

    def stocks(cache: Any) -> Any:
        for index, layer in enumerate(layers):
            cache.update(layer.keys, layer.values, index, {})
        return cache

    def static() -> Any:
        return stocks(StaticCache(model.config, context + NEW_TOKENS))

    hooked, named = twin(model), twin(model)
    hooked.model.layers[2].register_forward_hook(lambda module, inputs, output: None)
    named.set_attn_implementation("sdpa")
    case = partial(partial, token_time)
    cases = {
        "LoRA": case(get_peft_model(twin(model), lora("all-linear")).eval().get_base_model(), ids, own),
        "hook": case(hooked, ids, own),
        "StaticCache": case(model, ids, static),
        "filled DynamicCache": case(model, ids, lambda: stocks(DynamicCache(config=model.config))),
        "sdpa": case(named, ids, own),
        "hidden states": case(model, ids, own, output_hidden_states=True, return_dict_in_generate=True),
        "own processor": case(model, ids, own, logits_processor=[lambda input_ids, scores: scores]),
        "sampling": case(model, ids, own, **SAMPLING),
        "sampling, no top-k": case(model, ids, own, **SAMPLING, top_k=0),
        "another thread": partial(in_a_thread, case(model, ids, own)),
        "stock": case(stock_twin(model), ids, lambda: stocks(DynamicCache(config=model.config))),
    }
    if context < 100:  # it cannot start from a filled cache
        cases['cache_implementation="static"'] = case(model, ids, lambda: None, cache_implementation="static")
    plain, figures = case(model, ids, own), {}
    for name, trial in cases.items():
        trial()
        figures[name] = median(plain() / trial() for _ in range(1 if name == "stock" else rounds))
    return figures


def grpo_step(model: Any, tokenizer: Any) -> Callable[[], object]:
    """A LoRA's step on 4 answers of 32 tokens, with TRL's defaults otherwise."""
    settings = GRPOConfig(
        tempfile.mkdtemp(), per_device_train_batch_size=4, num_generations=4, max_completion_length=32,
        max_steps=1, use_cpu=True, report_to=[], save_strategy="no", logging_strategy="no", disable_tqdm=True,
    )  # fmt: skip
    trainer = GRPOTrainer(
        model, lambda completions, **_: [float(len(text)) for text in completions], settings,
        Dataset.from_dict({"prompt": ["Tell me about the sea."] * 4}),
        processing_class=tokenizer, peft_config=lora(["q_proj", "v_proj"]),
    )  # fmt: skip
    return trainer.train


def jobs(make_model: Callable[[], Any], tokenizer: Any) -> dict[str, Callable[[], object]]:
    model = make_model()
    prompt, requests = random_prompt(model, 1, 32), random_prompt(model, 4, 128)
    generator = pipeline("text-generation", model=model, tokenizer=tokenizer)
    return {
        "pipeline": partial(generator, "Tell me about the sea.", max_new_tokens=16, **GREEDY),
        # As lm-eval scores a batch: no mask, and the log-probabilities at every position.
        "scoring": torch.no_grad()(lambda: model(requests).logits.log_softmax(-1)),
        "4 beams": partial(model.generate, prompt, num_beams=4, max_new_tokens=12, **GREEDY),
        "GRPO step": grpo_step(make_model(), tokenizer),
    }


def beside_stock(model: Any, rounds: int) -> dict[str, float]:
    """Stock's time over ours."""
    tokenizer = AutoTokenizer.from_pretrained(SOURCE.format("135M"))
    ours, stocks = jobs(lambda: twin(model), tokenizer), jobs(lambda: stock_twin(twin(model)), tokenizer)
    figures = {}
    for name in ours:
        times = interleaved({0: partial(seconds, ours[name]), 1: partial(seconds, stocks[name])}, rounds)
        figures[name] = times[1] / times[0]
    return figures


def main() -> None:
    options = parser(__doc__, "routes")
    options.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    options.add_argument("--parts", nargs="+", default=["16", "4096", "jobs"])
    arguments = options.parse_args()
    results = Results(arguments.out)
    for title in arguments.shapes:
        model = exaone_ernie.from_pretrained(checkpoint(arguments.work, *SHAPES[title]), drafts=False)
        for part in arguments.parts:
            if part == "jobs":
                results.add(f"{title}: times as fast as stock", beside_stock(model, max(arguments.rounds // 3, 1)))
            else:
                results.add(f"{title}: {part} of context", shares(model, int(part), arguments.rounds))


if __name__ == "__main__":
    main()
