"""What gpu.py measures on each shape, in order of importance. Each figure is printed as soon as it is known."""

import json
from argparse import Namespace
from functools import partial
from typing import Any

import torch
from stepping import assert_as_precise, stepwise_logits, with_fixed_experts

from exaone_ernie import measure
from exaone_ernie.bench import random_prompt
from exaone_ernie.subjects import stock_twin

PROFILED_TOKENS, DECODED_TOKENS = 16, 8


def report(case: str, figures: Any) -> None:
    print(json.dumps({case: figures}), flush=True)


def exactness(model: Any, options: Namespace) -> None:
    """The error against float32, over stock's."""
    ids = random_prompt(with_fixed_experts(model), 1, options.prompt + DECODED_TOKENS)
    peer = stock_twin(model, experts_implementation="eager")
    got, stocks = (stepwise_logits(subject, ids, options.prompt) for subject in (model, peer))
    report("backend", model.last_backend)
    truth = stock_twin(model.float(), experts_implementation="eager")(ids).logits
    for phase, part in {"prefill": slice(options.prompt), "decode": slice(options.prompt, None)}.items():
        report(phase, float((got - truth)[:, part].norm() / (stocks - truth)[:, part].norm()))
    assert_as_precise(got, stocks, truth, options.prompt)


def speed(model: Any, options: Namespace) -> None:
    """Tokens a second, and what the hardware allows."""
    ids = random_prompt(model, 1, options.prompt)
    report("first call, seconds", measure.seconds(lambda: measure.time_generate(model, ids, 3), model.device))
    report("backend", model.last_backend)
    limits = measure.interleaved({0: measure.bandwidth_probe(model.device), 1: measure.gemm_probe(model.device)}, 3)
    report("decode limit", limits[0] / measure.bytes_per_token(model))
    for batch in options.batches:
        trial = partial(measure.time_generate, model, random_prompt(model, batch, options.prompt), options.new_tokens)
        report(f"decode, batch {batch}", measure.interleaved({0: trial}, 1)[0].decode)
    ids, pair = random_prompt(model, 1, 8 * options.prompt), {"ours": model, "stock": stock_twin(model)}
    speeds = measure.interleaved({name: partial(measure.time_generate, m, ids, 1) for name, m in pair.items()}, 3)
    limit = limits[1] / measure.operations_per_token(model, ids.shape[1])
    report("long prefill", {name: speed.prefill for name, speed in speeds.items()} | {"limit": limit})


def profile(model: Any, options: Namespace) -> None:
    """For each kernel, its launches and its microseconds in one decoded token."""
    ids, profiler = random_prompt(model, 1, options.prompt), torch.profiler.profile()
    measure.time_generate(model, ids, 4)

    class FromThirdToken(measure.Clock):
        def put(self, tokens: torch.Tensor) -> None:
            super().put(tokens)
            if len(self.times) == 4:
                profiler.start()

    measure.time_generate(model, ids, 4 + PROFILED_TOKENS, FromThirdToken())
    torch.accelerator.synchronize(model.device)
    profiler.stop()
    events = sorted(profiler.key_averages(), key=lambda event: -event.self_device_time_total)[:20]
    report(
        "kernels", {e.key[:80]: [e.count / PROFILED_TOKENS, e.self_device_time_total / PROFILED_TOKENS] for e in events}
    )


def stock(model: Any, options: Namespace) -> None:
    """At its best: on CUDA, a static cache makes generate() compile the step."""
    for batch in options.batches:
        for experts in ("batched_mm", "grouped_mm") if hasattr(model.config, "moe_k") else (None,):
            twin, ids = stock_twin(model, experts_implementation=experts), random_prompt(model, batch, options.prompt)
            trial = partial(measure.time_generate, twin, ids, options.new_tokens, cache_implementation="static")
            try:
                report(f"decode, batch {batch}, {experts or 'dense'}", measure.interleaved({0: trial}, 1)[0].decode)
            except torch.OutOfMemoryError:
                report(f"decode, batch {batch}, {experts or 'dense'}", "out of memory")
            torch.compiler.reset()


PARTS = {"exactness": exactness, "speed": speed, "profile": profile, "stock": stock}
