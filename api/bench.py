"""`exaone-ernie bench`: prefill, decode and peak memory beside stock and the hardware's limit."""

import json
from functools import partial
from typing import NamedTuple

import torch
import transformers
from transformers import PreTrainedModel

from . import measure
from .configuration.configuration_common import Json
from .subjects import is_shape, load_subject, stock_twin


class Subject(NamedTuple):
    """What another process needs to load the same model."""

    model: str
    layers: int | None
    dtype: torch.dtype
    device: torch.device


def random_prompt(model: PreTrainedModel, batch: int, length: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, (batch, length), generator=generator).to(
        model.device
    )


def _peak(is_stock: bool, subject: Subject, batch: int, prompt: int, new_tokens: int) -> int | None:
    model = load_subject(*subject)
    model = stock_twin(model) if is_stock else model
    if model is None:
        return None
    measure.time_generate(model, random_prompt(model, batch, prompt), new_tokens)
    return measure.peak_memory(model.device)


def bench(
    model: str,
    layers: int | None = None,
    dtype: str = "bfloat16",
    device: str | None = None,
    batch: int = 1,
    prompt_tokens: int = 256,
    new_tokens: int = 32,
    rounds: int = 5,
    as_json: bool = False,
) -> None:
    if new_tokens < 2:
        raise ValueError("--new-tokens must be at least 2: the first token belongs to prefill")
    place = torch.device(
        device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
    )
    subject = Subject(model, layers, getattr(torch, dtype), place)
    report = _speeds(load_subject(*subject), batch, prompt_tokens, new_tokens, rounds)
    if place.type == "cuda":
        torch.cuda.empty_cache()
    for name in ("ours", "stock"):
        if name in report:
            report[name]["peak_bytes"] = measure.in_new_process(
                _peak, name == "stock", subject, batch, prompt_tokens, new_tokens
            )
    report = {
        "model": model, "random_weights": is_shape(model), "dtype": dtype, "batch": batch,
        "prompt_tokens": prompt_tokens, "new_tokens": new_tokens,
        "hardware": measure.describe(place),
        "torch": torch.__version__, "transformers": transformers.__version__, **report,
    }  # fmt: skip
    print(json.dumps(report, indent=2) if as_json else table(report))


def _speeds(ours: PreTrainedModel, batch: int, prompt: int, new_tokens: int, rounds: int) -> Json:
    ids = random_prompt(ours, batch, prompt)
    models = {
        name: model
        for name, model in (("ours", ours), ("stock", stock_twin(ours)))
        if model is not None
    }
    trials: Json = {
        name: partial(measure.time_generate, m, ids, new_tokens) for name, m in models.items()
    }
    trials["drafted"] = partial(measure.time_generate, ours, ids, new_tokens, drafts=True)
    probes = {
        "bandwidth": measure.bandwidth_probe(ours.device),
        "gemm": measure.gemm_probe(ours.device),
    }
    results: Json = measure.interleaved(trials | probes, rounds)
    limit = measure.Speed(
        results["gemm"] / measure.operations_per_token(ours, prompt),
        batch * results["bandwidth"] / measure.bytes_per_token(ours),
    )
    return {
        "layers": ours.config.num_hidden_layers,
        "backend": ours.last_backend._asdict(),
        **{name: results[name]._asdict() for name in trials},
        "drafter": ours.last_backend.drafter,
        "tokens_per_pass": ours.last_backend.tokens_per_pass,
        "limit": limit._asdict()
        | {"bytes_per_second": results["bandwidth"], "gemm_per_second": results["gemm"]},
    }


def table(report: Json) -> str:
    ours, stock, limit = report["ours"], report.get("stock"), report["limit"]
    lines = [
        "{model}, {layers} layers, {dtype}".format(**report)
        + ", random weights" * report["random_weights"],
        "batch {batch}, {prompt_tokens} + {new_tokens} tokens; ".format(**report)
        + "{hardware}; {backend[kernels]} kernels".format(**report),
        "",
        f"{'':14}{'prefill tok/s':>15}{'decode tok/s':>15}{'peak MB':>10}",
    ]
    for name in ("ours", "stock"):
        if row := report.get(name):
            peak = f"{row['peak_bytes'] / 1e6:10.0f}" if "peak_bytes" in row else ""
            lines.append(f"{name:14}{row['prefill']:15.1f}{row['decode']:15.1f}{peak}")
    if stock:
        lines.append(
            f"{'ours / stock':14}"
            + "".join(f"{ours[key] / stock[key]:14.2f}x" for key in ("prefill", "decode"))
        )
    else:
        lines.append("stock cannot run these weights as they are stored")
    lines += [
        "",
        f"Those are without drafts. With them, decode is {report['drafted']['decode']:.1f} "
        f"(drafter: {report['drafter'] or 'none'}; {report['tokens_per_pass']:.1f} tokens a pass).",
        "The prompt is random tokens, so `demo` says more about drafts on real text.",
        f"Reading each weight once a step, at {limit['bytes_per_second'] / 1e9:.0f} GB/s, "
        f"limits plain decode to {limit['decode']:.1f} tokens a second.",
        f"At the rate of torch's GEMM, {limit['gemm_per_second'] / 1e9:.0f} GFLOP/s "
        f"(float32 on a CPU), prefill would reach {limit['prefill']:.1f}.",
    ]
    return "\n".join(lines)
