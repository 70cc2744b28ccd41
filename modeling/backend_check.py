"""Tries the kernels against the plain-torch ops, on the user's own hardware and weights, before trusting them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from .attention_flash import flash_attention
from .cache import KVCache
from .cache_storage import Storage
from .context import OwnContext
from .fused import Stack, run_stack
from .graphs import Graph
from .ops import Ops
from .spans import Spans
from .weights import Block, Mlp

# Several roundings' worth of relative error. A faulty kernel is off by about 1.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
WRITTEN_IN_PLACE = {"add_norm": (0,), "norm_add": (0,), "rotate_store": (3, 4)}


def compare(name: str, got: Tensor, wanted: Tensor, dtype: torch.dtype) -> None:
    finite = wanted.isfinite()  # float16 overflow is the model's fault, and is reported as such later
    got, wanted = got.float()[finite], wanted.float()[finite]
    error = (got - wanted).norm() / wanted.norm().clamp(min=1e-30)
    if not error <= TOLERANCE[dtype]:
        raise RuntimeError(f"{name} differs from plain torch by {error:.2g} of its size")


class CheckedOps(Ops):
    """Runs every op both ways on the same inputs, so that errors cannot add up or cancel."""

    def __init__(self, ops: Ops, dtype: torch.dtype, attention: str = "sdpa") -> None:
        self.name, self.dtype = attention, dtype
        for op in ("add_norm", "norm_add", "linear", "swiglu", "rotate_store", "experts"):
            setattr(self, op, self._both_ways(op, getattr(ops, op)))
        self.attend = self._both_ways("attend", flash_attention if attention == "flash" else ops.attend)  # type: ignore[method-assign]
        self.fast_route = ops.route

    def _both_ways(self, op: str, fast: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def run(*inputs: Any) -> Tensor:
            written = WRITTEN_IN_PLACE.get(op, ())
            copies = [value.clone() if i in written else value for i, value in enumerate(inputs)]
            got, wanted = fast(*inputs), getattr(Ops(), op)(*copies)
            for pair in ((got, wanted), *((inputs[i], copies[i]) for i in written)):
                compare(op, *pair, self.dtype)
            return got

        return run

    def route(self, x: Tensor, routing: Any) -> tuple[Tensor, Tensor]:
        # Distinct steps in the bias rule out the near-ties that two right answers could break differently.
        routing = routing._replace(bias=torch.arange(len(routing.bias), device=x.device).roll(1) * 2.0)
        (chosen, weights), wanted = self.fast_route(x, routing), Ops().route(x, routing)
        compare("route", chosen + 1, wanted[0] + 1, torch.float32)
        compare("route", weights, wanted[1], self.dtype)
        return chosen, weights


def kind_of(block: Block) -> tuple[object, ...]:
    """Blocks of one kind run the same compiled kernels."""
    mlp = block.mlp
    mlps = [mlp] if isinstance(mlp, Mlp) else [mlp.bank.experts[0], *filter(None, [mlp.shared])]
    matrices = [*block.qkv, block.output, *(matrix for mlp in mlps for matrix in mlp)]
    return block.window, block.heads[:4], *((matrix.format, matrix.rows) for matrix in matrices)


def check_stack(make_ops: type[Ops], stack: Stack, like: Tensor, attention: str) -> None:
    """Raises unless a prefill, a decode step and a replayed graph all agree with plain torch."""
    blocks = [block._replace(cache_index=i) for i, block in enumerate({kind_of(b): b for b in stack.blocks}.values())]
    stack = stack._replace(blocks=blocks)
    cache = KVCache.adopt(DynamicCache(), [block.window for block in blocks])
    cache.open(2, None)
    generator = torch.Generator().manual_seed(0)  # the caller's random stream stays untouched
    graphs: dict[Storage, Graph] = {}
    for counts in (*((prompt, 2) for prompt in make_ops.check_prompts), (1, 1), (1,), (1,)):
        x = torch.randn(sum(counts), like.shape[-1], generator=generator, device="cpu").to(like)
        context = OwnContext(cache, [cache.continuation(row, count) for row, count in enumerate(counts)])
        run_stack(CheckedOps(make_ops(), like.dtype, attention), stack, x, context, attention)
        if counts == (1,) and attention != "sdpa":
            if context.storage not in graphs:
                graphs[context.storage] = Graph(make_ops(), stack, x, context, attention)
            eager = run_stack(make_ops(), stack, x, context, attention)
            compare("a replayed step", graphs[context.storage].replay(x, context), eager, like.dtype)


def check_flash(like: Tensor, config: Any) -> None:
    """Raises unless FlashAttention agrees with SDPA on packed prefill and on decode from a cache."""
    generator = torch.Generator().manual_seed(0)
    for spans in (Spans([5, 9], [5, 12], window=4), Spans([1, 1], [3, 7], starts=[2, 16], capacity=16)):
        slots = 2 * spans.capacity or spans.end
        shapes = (sum(spans.queries), config.num_attention_heads), *[(slots, config.num_key_value_heads)] * 2
        q, k, v = (torch.randn(*s, config.head_size, generator=generator, device="cpu").to(like) for s in shapes)
        compare("FlashAttention", flash_attention(q, k, v, spans), Ops().attend(q, k, v, spans), like.dtype)
