"""The step that runs on kernels. Each op falls back to calling its modules if one is not plain."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..ops.plain import Ops
from ..ops.weights import Matrix, NormWeights, OwedNorm, Rotation
from .checks import CheckedOps, attention_trial
from .modules import takes_step
from .step import AttentionKind, AttentionModule, Hidden, PackedStep, Pass, Qkv, Residual
from .survey import Survey

V = TypeVar("V")


def token_rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous()


class KernelStep(PackedStep):
    # Past its keys, the last layer serves only the tokens in `keep`.
    trims = False
    may_owe = True

    def __init__(
        self, angles: Tensor, kind: AttentionKind, work: Pass, survey: Survey, kernels: CheckedOps
    ) -> None:
        super().__init__(angles, kind, work)
        self.survey, self.kernels = survey, kernels
        self.owed: list[OwedNorm] = []  # at most one; a list, which every layer's step shares

    def takes(self, x: Tensor) -> bool:
        """A module that is not plain may have changed the device, the dtype or the class."""
        if torch.compiler.is_compiling():  # inside a module that the user compiled
            return False
        return type(x) is Tensor and x.dtype == self.survey.dtype and x.device == self.angles.device

    def view(self, module: nn.Module, kind: type[V]) -> V | None:
        """The module's weights, if a kernel may stand in for it."""
        view = self.survey.views[module] if self.survey.is_plain(module) else None
        return view if isinstance(view, kind) else None

    def run_layer(self, layer: nn.Module, x: Hidden) -> Hidden:
        if not self.survey.is_plain(layer) or not (isinstance(x, Residual) or self.takes(x)):
            self.settle()
            return super().run_layer(layer, x)
        self.trims = self.keep is not None and self.index == len(self.windows) - 1
        return layer.forward(self.residual(x), self)

    def finish(self, norm: nn.Module, x: Hidden) -> Tensor:
        self.may_owe = False
        if self.keep is not None and isinstance(x, Residual):
            return self.norm(norm, x)[:, : len(self.keep)]  # the last layer has trimmed it
        return super().finish(norm, x)

    def call(self, mlp: nn.Module, x: Tensor) -> Tensor:
        if not takes_step(mlp):
            self.settle()
        return super().call(mlp, x)

    # Norms that the next product computes

    def _owe(
        self, x: Residual, delta: Tensor | None, norm: NormWeights, is_pre_norm: bool
    ) -> Tensor | None:
        """The norm's output, still unwritten. Only in plain layers, where no module can read it."""
        if not (self.may_owe and self.kernels.ops.folds_norms and len(x.total) == 1):
            return None
        new_total, out = (
            torch.empty_like(x.total),
            torch.empty_like(x.total, dtype=self.survey.dtype),
        )
        self.owed.append(OwedNorm(x.total, delta, new_total, out, norm, is_pre_norm))
        x.total = new_total
        return out

    def take_owed(self, x: Tensor) -> OwedNorm | None:
        """The norm whose output `x` is, if the caller is to compute it."""
        if self.owed and self.owed[0].out.data_ptr() == x.data_ptr():
            return self.owed.pop()
        self.settle()
        return None

    def settle(self) -> None:
        if self.owed:
            self.kernels.ops.settle(self.owed.pop())

    def _normed_products(self, owed: OwedNorm, matrices: list[Matrix], is_gated: bool) -> Tensor:
        def op(
            ops: Ops, total: Tensor, delta: Tensor | None, new_total: Tensor, out: Tensor
        ) -> Tensor:
            return ops.normed_products(
                OwedNorm(total, delta, new_total, out, *owed[4:]), matrices, is_gated
            )

        kind = owed.delta is None, owed.is_pre_norm, is_gated, *(matrix.kind for matrix in matrices)
        return self.kernels.run("normed_products", kind, owed.out, op, *owed[:4])

    # The residual stream

    def read(self, x: Hidden) -> Tensor:
        if isinstance(x, Tensor):
            return x
        if x.rounded is None:
            total = self.kernels.ops.torch_op(_rounded_sum, x.total, x.pending, self.survey.dtype)
            x.rounded = total.unflatten(0, x.shape)
        return x.rounded

    def norm(self, norm: nn.Module, x: Hidden) -> Tensor:
        self.settle()
        weights, is_in_plain_layer = self.view(norm, NormWeights), isinstance(x, Residual)
        if weights is None or not (isinstance(x, Residual) or self.takes(x)):
            return super().norm(norm, x)
        x = self.residual(x)
        delta, x.pending = x.pending, None
        if (
            is_in_plain_layer
            and (owed := self._owe(x, delta, weights, is_pre_norm=True)) is not None
        ):
            return owed.unflatten(0, x.shape)

        def op(ops: Ops, total: Tensor, delta: Tensor | None) -> Tensor:
            return ops.add_norm(total, delta, weights)

        out = self.kernels.run("add_norm", delta is None, weights.weight, op, x.total, delta)
        return out.unflatten(0, x.shape)

    def add(self, x: Hidden, delta: Tensor) -> Hidden:
        if isinstance(x, Tensor):
            return super().add(x, delta)
        self._make_ready(x)
        x.pending, x.rounded = token_rows(delta), None
        return x

    def add_normed(self, x: Hidden, norm: nn.Module, delta: Tensor) -> Hidden:
        weights = self.view(norm, NormWeights)
        if weights is None or isinstance(x, Tensor):
            return super().add_normed(x, norm, delta)
        self._make_ready(x)

        def op(ops: Ops, total: Tensor, delta: Tensor) -> Tensor:
            return ops.norm_add(total, delta, weights)

        out = self._owe(x, token_rows(delta), weights, is_pre_norm=False)
        if out is None:
            out = self.kernels.run("norm_add", None, delta, op, x.total, token_rows(delta))
        x.rounded = out.unflatten(0, x.shape)
        return x

    def residual(self, x: Hidden) -> Residual:
        if isinstance(x, Residual):
            return x
        total = self.kernels.ops.torch_op(_float32_copy, x)
        return Residual(total, x if x.dtype == self.survey.dtype else None)

    def unrounded(self, x: Hidden) -> Tensor:
        """The stream as one float32 tensor, which `residual` takes up again."""
        x = self.residual(x)
        total = self.kernels.ops.torch_op(_rounded_sum, x.total, x.pending, torch.float32)
        return total.unflatten(0, x.shape)

    def _make_ready(self, x: Residual) -> None:
        """For another addend."""
        self.settle()
        if x.pending is not None:
            self.kernels.ops.torch_op(Tensor.add_, x.total, x.pending)
            x.pending = None
        if self.trims:
            x.total, self.trims = self._trimmed(x.total), False
            x.shape = torch.Size((1, len(x.total)))

    def _trimmed(self, x: Tensor) -> Tensor:
        """The kernels need a token, even if none is wanted."""
        assert self.keep is not None
        return x[self.keep.to(x.device)] if len(self.keep) else x[:1]

    # Matrices

    def linear(self, linear: nn.Module, x: Tensor) -> Tensor:
        self.settle()
        matrix = self.view(linear, Matrix)
        return self.kernels.linear(x, [matrix]) if matrix and self.takes(x) else linear(x)

    def linears(self, linears: Sequence[nn.Module], x: Tensor) -> Sequence[Tensor]:
        matrices = [matrix for linear in linears if (matrix := self.view(linear, Matrix))]
        if len(matrices) < len(linears) or not self.takes(x):
            return super().linears(linears, x)
        owed = self.take_owed(x)
        out = (
            self._normed_products(owed, matrices, False)
            if owed
            else self.kernels.linear(x, matrices)
        )
        return out.view(*x.shape[:-1], -1).split_with_sizes([m.rows for m in matrices], -1)

    def gated(self, activation: nn.Module, gate: nn.Module, up: nn.Module, x: Tensor) -> Tensor:
        gate_matrix, up_matrix = self.view(gate, Matrix), self.view(up, Matrix)
        is_silu = type(activation) is nn.SiLU and self.survey.is_plain(activation)
        if not (gate_matrix and up_matrix and is_silu and self.takes(x)):
            return super().gated(activation, gate, up, x)
        if owed := self.take_owed(x):
            return self._normed_products(owed, [gate_matrix, up_matrix], True).view(
                *x.shape[:-1], -1
            )

        def op(ops: Ops, rows: Tensor) -> Tensor:
            return ops.swiglu(rows, gate_matrix, up_matrix)

        kind = gate_matrix.kind, up_matrix.kind
        return self.kernels.run("swiglu", kind, x, op, token_rows(x)).view(*x.shape[:-1], -1)

    # Attention

    def rotate_and_store(self, module: AttentionModule, q: Tensor, k: Tensor, v: Tensor) -> Qkv:
        norms = None
        if module.qk_norms:
            q_norm, k_norm = (self.view(norm, NormWeights) for norm in module.qk_norms)
            if not (q_norm and k_norm):
                return super().rotate_and_store(module, q, k, v)
            norms = q_norm, k_norm
        if not all(self.takes(x) and x.stride()[-2:] == (x.shape[-1], 1) for x in (q, k, v)):
            return super().rotate_and_store(module, q, k, v)

        q, k, v = self.pack(q), self.pack(k), self.pack(v)
        rotation = Rotation(self.pack(self.angles), module.rope, norms)
        to = self.context.destination(self.index, k)
        if not self.takes(to.keys):
            raise ValueError(f"a {to.keys.dtype} cache on {to.keys.device} does not fit this model")

        def trial(ops: Ops) -> list[Tensor]:
            return [ops.rotate_store(q, k, v, rotation, to), to.keys[to.slots], to.values[to.slots]]

        kind = module.rope, norms is None, q.shape[1:], k.shape[1]
        q = self.kernels.tried("rotate_store", kind, q, trial).rotate_store(q, k, v, rotation, to)
        return q, *self.context.visible(self.index, to.keys, to.values)

    def attend_packed(
        self, module: AttentionModule, q: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        if self.trims and self.keep is not None and not len(self.keep):
            return q[:1]
        is_ours = self.kind == AttentionKind.NUMBA and module.scaling > 0 and not module.dropout
        if is_ours and self.takes(q) and self.takes(keys):
            shape = q.shape[1], *keys.shape[1:]
            ops = self.kernels.tried("attend", shape, q, attention_trial(q, *shape))
            if keys.stride() != values.stride() or keys.stride(2) != 1:
                keys, values = keys.contiguous(), values.contiguous()
            spans = self.context.spans_of(self.index)
            out = ops.attend(q.contiguous(), keys, values, spans, module.scaling)
        else:
            out = super().attend_packed(module, q, keys, values)
        return self._trimmed(out) if self.trims else out


def _float32_copy(x: Tensor) -> Tensor:
    return x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _rounded_sum(total: Tensor, pending: Tensor | None, dtype: torch.dtype) -> Tensor:
    return (total if pending is None else total + pending).to(dtype, copy=True)
