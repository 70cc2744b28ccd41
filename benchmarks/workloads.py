"""Ragged batches, samples, many requests, long context and drafted tokens, on a CPU with random bfloat16 weights."""

import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import ContinuousBatchingConfig, DynamicCache, GenerationConfig, StoppingCriteria

import exaone_ernie
from common import CPU, SHAPES, Results, checkpoint, parser
from exaone_ernie.bench import random_prompt
from exaone_ernie.measure import in_new_process, interleaved, peak_memory, seconds, time_generate
from exaone_ernie.subjects import stock_twin

NARROW = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 4, "num_key_value_heads": 2}


def padded(prompts: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    ids = pad_sequence([prompt + 1 for prompt in prompts], batch_first=True, padding_side="left")
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def timed(function: Any, *args: Any, **kwargs: Any) -> Any:
    return partial(seconds, partial(function, *args, **kwargs))


def ragged(models: dict[str, Any], rounds: int) -> dict[str, float]:
    """Seconds for one long and five short prompts: as a padded batch, and the same tokens as one row."""
    prompts = [torch.randint(1000, (length,)) for length in (512, 24, 24, 24, 24, 24)]
    cases = {"padded": padded(prompts), "real tokens": padded([torch.cat(prompts)])}
    trials = {
        f"{name}, {case}": timed(model, **inputs, logits_to_keep=1)
        for name, model in models.items()
        for case, inputs in cases.items()
    }
    return interleaved(trials, rounds)


def samples(models: dict[str, Any], rounds: int) -> dict[str, float]:
    """Seconds for eight samples of 16 tokens after a prompt of 512."""
    ids = random_prompt(models["ours"], 1, 512)
    options = {"do_sample": True, "num_return_sequences": 8, "max_new_tokens": 16, "min_new_tokens": 16}
    return interleaved({name: timed(model.generate, ids, **options) for name, model in models.items()}, rounds)


class OwnLengths(StoppingCriteria):
    def __init__(self, lengths: torch.Tensor) -> None:
        self.lengths = lengths
        self.eos_token_id = None  # which makes generate() pad the rows that end

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        return input_ids.shape[1] >= self.lengths


def requests(models: dict[str, Any], rounds: int) -> dict[str, float]:
    """Answer tokens a second for 32 prompts of 16 to 255 tokens, with answers of 8 to 127."""
    prompts = [torch.randint(1000, (int(length),)) for length in torch.randint(16, 256, (32,))]
    answers, batch = torch.randint(8, 128, (32,)), padded(prompts)
    options = {"do_sample": False, "max_new_tokens": 128, "pad_token_id": 0}

    def with_generate(model: Any) -> None:
        ends = [OwnLengths(batch["input_ids"].shape[1] + answers)]
        model.generate(**batch, **options, eos_token_id=None, stopping_criteria=ends)

    def with_paged_cache(model: Any) -> None:
        """The manager behind generate_batch, which takes a length for each request."""
        config, paging = GenerationConfig(**options, eos_token_id=-1), ContinuousBatchingConfig(num_blocks=96)
        with model.continuous_batching_context_manager(config, continuous_batching_config=paging) as manager:
            for prompt, length in zip(prompts, answers.tolist()):
                manager.add_request(prompt.tolist(), max_new_tokens=length)
            finished = [manager.get_result(timeout=3600) for _ in prompts]
        assert sum(len(request.generated_tokens) for request in finished) == answers.sum()

    routes = {"generate": with_generate, "generate_batch": with_paged_cache}
    trials = {f"{name}, {route}": timed(run, model) for name, model in models.items() for route, run in routes.items()}
    return {name: int(answers.sum()) / time for name, time in interleaved(trials, rounds).items()}


def extra_memory(folder: Path, length: int, is_stock: bool) -> float:
    """Megabytes of a prefill's peak beyond the loaded, warmed-up model and the cache that it leaves."""
    model = exaone_ernie.from_pretrained(folder)
    model = stock_twin(model) if is_stock else model
    time_generate(model, random_prompt(model, 1, 300), 2)
    before, cache = peak_memory(CPU), DynamicCache(config=model.config)
    time_generate(model, random_prompt(model, 1, length), 2, past_key_values=cache)
    held = sum(layer.keys.nbytes * 2 for layer in cache.layers) if is_stock else cache.storage.nbytes
    return (peak_memory(CPU) - before - held) / 1e6


def long_context(folder: Path) -> dict[str, float]:
    figures = {}
    for name in ("ours", "stock"):
        for length in (3000, 30000):
            figures[f"{name}, {length}"] = in_new_process(extra_memory, folder, length, name == "stock")
    return figures


def checking(models: dict[str, Any], rounds: int) -> dict[str, float]:
    """Seconds for a cached step of one token, and of two: a token and its draft."""

    def steps(model: Any, filled: Any, width: int) -> float:
        cache, tokens = copy.deepcopy(filled), random_prompt(model, 1, width)
        model(tokens, past_key_values=cache)
        return seconds(lambda: [model(tokens, past_key_values=cache) for _ in range(10)]) / 10

    caches = {
        name: model(random_prompt(model, 1, 256), logits_to_keep=1).past_key_values for name, model in models.items()
    }
    return interleaved(
        {f"{n}, {w}": partial(steps, m, caches[n], w) for n, m in models.items() for w in (1, 2)}, rounds
    )


def drafting(model: Any, rounds: int) -> dict[str, float]:
    """Random weights accept no drafts, so a drafted round yields one token and shows its whole cost."""
    ids = random_prompt(model, 1, 64)
    speeds = interleaved({mtp: partial(time_generate, model, ids, 17, use_mtp=mtp) for mtp in (False, True)}, rounds)
    cost = speeds[False].decode / speeds[True].decode
    return {"plain steps a round": cost, "break-even acceptance": cost - 1}


@torch.no_grad()
def main() -> None:
    options = parser(__doc__, "workloads")
    every = ["ragged", "samples", "requests", "checking", "drafting", "context"]
    options.add_argument("--parts", nargs="+", default=every)
    arguments = options.parse_args()
    results, work, rounds = Results(arguments.out), arguments.work, arguments.rounds
    ours = exaone_ernie.from_pretrained(checkpoint(work, *SHAPES["ERNIE 0.3B"]), backend="numba", drafts=False)
    models = {"ours": ours, "stock": stock_twin(ours)}
    parts = {
        "ragged": lambda: ragged(models, rounds),
        "samples": lambda: samples(models, min(rounds, 2)),
        "requests": lambda: requests(models, 1),
        "checking": lambda: checking(models, 2 * rounds - 1),
        "drafting": lambda: drafting(
            exaone_ernie.from_pretrained(checkpoint(work, *SHAPES["ERNIE 21B, 4 layers"])), rounds
        ),
        "context": lambda: long_context(checkpoint(work, "EXAONE-4.0-32B", 4, **NARROW)),
    }
    for part in arguments.parts:
        torch.manual_seed(0)
        results.add(part, parts[part]())


if __name__ == "__main__":
    main()
