"""Tries each kernel against its plain-torch op at first use, on the user's weights and hardware."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ..ops.plain import Ops
from ..ops.spans import Spans
from ..ops.weights import Matrix

T = TypeVar("T")
# Several roundings' worth of relative error. A faulty kernel is off by about 1.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
Trial = Callable[[Ops], Sequence[Tensor]]


class ReferenceOps(Ops):
    def linear(self, x: Tensor, matrices: Sequence[Matrix]) -> Tensor:
        """Many CPUs multiply 16-bit matrices far more slowly than they widen them."""
        return super().linear(x.float() if len(x) > 4 else x, matrices).to(x.dtype)


def compare(name: str, got: Tensor, wanted: Tensor, dtype: torch.dtype) -> None:
    # Float16 overflow is the model's fault, and is reported as such later.
    finite = wanted.isfinite()
    got, wanted = got.float()[finite], wanted.float()[finite]
    error = (got - wanted).norm() / wanted.norm().clamp(min=1e-30)
    if not error <= TOLERANCE[dtype]:
        raise RuntimeError(f"{name} differs from plain torch by {error:.2g} of its size")


def failure_of(name: str, trial: Trial, ops: Ops, dtype: torch.dtype) -> str | None:
    try:
        with torch.no_grad():
            for got, wanted in zip(trial(ops), trial(ReferenceOps()), strict=True):
                compare(name, got, wanted, dtype)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # compilers and drivers raise all sorts
        return f"the fast kernels failed their check here ({type(error).__name__}: {error})"
    return None


def attention_trial(like: Tensor, heads: int, kv_heads: int, size: int) -> Trial:
    """A packed prefill, and a decode step on a cache."""

    def trial(ops: Ops) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)  # the caller's random stream stays untouched

        def draw(*shape: int) -> Tensor:
            return torch.randn(*shape, size, generator=generator, device="cpu").to(like)

        prefill = Spans([5, 9], [5, 12], window=4)
        decode = Spans([1, 1], [3, 300], starts=[2, 320], capacity=320)
        outputs = []
        for spans, slots in ((prefill, prefill.end), (decode, 640)):
            q = draw(sum(spans.queries), heads)
            outputs.append(
                ops.attend(q, draw(slots, kv_heads), draw(slots, kv_heads), spans, size**-0.5)
            )
        return outputs

    return trial


class CheckedOps:
    """Hands out the kernels for ops that have passed, and plain torch once one has failed.

    Without `passed`, the set of ops that have, nothing is checked.
    """

    def __init__(
        self,
        ops: Ops,
        passed: set[Hashable] | None = None,
        report: Callable[[str], None] | None = None,
    ) -> None:
        self.ops, self.passed, self.report = ops, passed, report

    @property
    def is_plain(self) -> bool:
        return type(self.ops) is Ops

    def size_class(self, tokens: int) -> int:
        return bisect_left(self.ops.size_steps, tokens)

    def tried(self, name: str, kind: Hashable, like: Tensor, trial: Trial) -> Ops:
        """`kind` tells apart the uses of an op that compile to different kernels."""
        key = name, kind, like.device, like.dtype
        if self.passed is None or key in self.passed:
            return self.ops
        if failure := failure_of(name, trial, self.ops, like.dtype):
            self.ops, self.passed = Ops(), None
            assert self.report is not None
            self.report(failure)
        else:
            self.passed.add(key)
        return self.ops

    def run(
        self,
        name: str,
        kind: Hashable,
        like: Tensor,
        op: Callable[..., Tensor],
        *rows: Tensor | None,
    ) -> Tensor:
        """`op(ops, *rows)`, where each of `rows` has a row for each token and may be written to."""

        def trial(ops: Ops) -> list[Tensor]:
            enough = self.ops.size_steps[-1] + 1
            copies = [None if x is None else x[:enough].clone() for x in rows]
            return [op(ops, *copies), *(x for x in copies if x is not None)]

        first = rows[0]
        assert first is not None
        return op(self.tried(name, (kind, self.size_class(len(first))), like, trial), *rows)

    def linear(self, x: Tensor, matrices: Sequence[Matrix]) -> Tensor:
        """[..., columns] times the matrices, side by side."""
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        if not len(rows):
            return x.new_zeros(*x.shape[:-1], sum(matrix.rows for matrix in matrices))
        kind = tuple(matrix.kind for matrix in matrices)
        out = self.run("linear", kind, x, lambda ops, rows: ops.linear(rows, matrices), rows)
        return out.view(*x.shape[:-1], -1)
