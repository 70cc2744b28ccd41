"""Timing through plain `generate()`, and the limits that the hardware sets."""

import platform
import statistics
import sys
import time
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.generation import BaseStreamer

K = TypeVar("K", bound=Hashable)
P = ParamSpec("P")
T = TypeVar("T")


class Speed(NamedTuple):
    """Tokens a second over all rows."""

    prefill: float
    decode: float


Result = TypeVar("Result", Speed, float)


class Clock:
    """A streamer that notes when each token arrives, and passes it on."""

    def __init__(self, streamer: BaseStreamer | None = None) -> None:
        self.times: list[float] = []
        self.streamer = streamer

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())
        if self.streamer is not None:
            self.streamer.put(tokens)

    def end(self) -> None:
        if self.streamer is not None:
            self.streamer.end()


def time_generate(
    model: PreTrainedModel,
    input_ids: Tensor,
    new_tokens: int,
    streamer: BaseStreamer | None = None,
    drafts: bool = False,
    **options: object,
) -> Speed:
    """Prefill is the time to the first token.

    Generation runs to `new_tokens` unless `eos_token_id` is given. Drafts are off unless asked for,
    because random weights repeat themselves, which would flatter them.
    """
    if hasattr(model, "set_drafts"):
        model.base_model.engine.drafts = drafts  # `set_drafts` would also free the 4-bit copy
    clock, start = Clock(streamer), time.perf_counter()
    defaults = {
        "do_sample": False,
        "eos_token_id": None,
        "pad_token_id": 0,
        "max_new_tokens": new_tokens,
    }
    model.generate(
        input_ids, attention_mask=torch.ones_like(input_ids), streamer=clock, **defaults | options
    )
    _, first, *later = clock.times
    decode = len(input_ids) * len(later) / (later[-1] - first) if later else float("nan")
    return Speed(input_ids.numel() / (first - start), decode)


def interleaved(
    trials: Mapping[K, Callable[[], Result]], rounds: int, warm_up: bool = True
) -> dict[K, Result]:
    """The median of each trial's results, field by field.

    Taking turns spreads the machine's moods over all.
    """
    for trial in trials.values() if warm_up else ():
        trial()
    results = [{name: trial() for name, trial in trials.items()} for _ in range(rounds)]

    def median(values: list[Result]) -> Result:
        if isinstance(values[0], Speed):
            return Speed(*map(statistics.median, zip(*values)))
        return statistics.median(values)

    return {name: median([result[name] for result in results]) for name in trials}


def seconds(work: Callable[[], object], device: torch.device | None = None) -> float:
    start = time.perf_counter()
    work()
    if device is not None and device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter() - start


def drafts_of(model: PreTrainedModel) -> str:
    """What drafts did in the latest `generate()`."""
    backend = model.last_backend
    return f"drafter: {backend.drafter or 'none'}; {backend.tokens_per_pass:.1f} tokens a pass"


def in_new_process(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """For a peak of memory or a cold start that owes nothing to what ran before."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args, **kwargs).result()


def bandwidth_probe(device: torch.device) -> Callable[[], float]:
    """Bytes a second, reading a buffer far larger than any cache."""
    buffer = torch.ones(1 << 28, device=device)
    return lambda: 4 * buffer.nbytes / seconds(lambda: [buffer.sum() for _ in range(4)], device)


def gemm_probe(device: torch.device) -> Callable[[], float]:
    """Operations a second of torch's GEMM: in float32 on a CPU, in bfloat16 elsewhere."""
    size, dtype = (2048, torch.float32) if device.type == "cpu" else (8192, torch.bfloat16)
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    return lambda: 2 * size**3 / seconds(lambda: matrix @ matrix.T, device)


def _active(model: PreTrainedModel, measure: Callable[[Tensor], int]) -> float:
    """`measure` summed over the layers' weights that one token uses."""
    share = getattr(model.config, "moe_k", 1) / getattr(model.config, "moe_num_experts", 1)
    return sum(
        measure(w) * (share if "experts." in name.replace("shared_experts", "") else 1)
        for name, w in model.model.layers.named_parameters()
    )


def bytes_per_token(model: PreTrainedModel) -> float:
    return _active(model, lambda weight: weight.nbytes) + sum(
        weight.nbytes for weight in model.lm_head.parameters()
    )


def operations_per_token(model: PreTrainedModel, prompt: int) -> float:
    """In prefill: the layers' matrices, and causal attention."""
    config = model.config
    bits = {
        id(module.weight_packed): module.bits
        for module in model.modules()
        if hasattr(module, "weight_packed")
    }
    keys = sum(min(prompt / 2, window or prompt) for window in config.windows)
    weights = _active(model, lambda weight: weight.numel() * (32 // bits.get(id(weight), 32)))
    return 2 * weights + 4 * keys * config.num_attention_heads * config.head_size


def peak_memory(device: torch.device) -> int:
    """Bytes: this process's peak on a GPU, or its peak resident set, mapped weights included."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # getrusage would report the parent's peak if that is higher
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    name = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    return f"{name}, {torch.get_num_threads()} threads"
