"""The two ops that a mixture of experts adds to a step, on kernels or by their modules."""

import torch
from torch import Tensor, nn

from ..engine.checks import CheckedOps
from ..engine.kernel_step import KernelStep
from ..engine.step import Step
from ..ops.experts import ExpertBank, ExpertOps, RouterWeights
from ..ops.plain import Ops


def expert_ops(ops: Ops) -> ExpertOps:
    if ops.name == "numba":
        from ..ops.cpu.experts import CpuExpertOps

        return CpuExpertOps(ops)
    if ops.name == "triton":
        from ..ops.cuda.experts import CudaExpertOps

        return CudaExpertOps(ops)
    return ExpertOps(ops)


def route(step: Step, gate: nn.Module, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The logits, and each token's weights and experts."""
    if not isinstance(step, KernelStep):
        return gate(x)
    if not (step.takes(x) and (router := step.view(gate, RouterWeights))):
        step.settle()
        return gate(x)
    owed, x = step.take_owed(x), x.contiguous()

    def trial(ops: Ops) -> list[Tensor]:
        # Distinct steps in the bias rule out the near-ties that two right answers could break
        # differently.
        bias = torch.arange(len(router.bias), dtype=torch.float32, device=x.device).roll(1) * 2
        logits, weights, chosen = expert_ops(ops).route(x, router._replace(bias=bias), owed)
        is_chosen = torch.zeros_like(logits).scatter_(1, chosen.clamp(0, len(bias) - 1), 1.0)
        return [logits, weights, is_chosen, *([x.clone(), owed.new_total.clone()] if owed else ())]

    sizes = router.weight.shape, router.top_k, len(router.adapters), step.kernels.size_class(len(x))
    ops = step.kernels.tried("route", (*sizes, owed is None), x, trial)
    return expert_ops(ops).route(x, router, owed)


def mix(
    step: Step,
    experts: nn.Module,
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    shared: Tensor | None,
) -> Tensor:
    """The weighted sum of the chosen experts' outputs, plus `shared`."""
    if isinstance(step, KernelStep) and (bank := step.view(experts, ExpertBank)):
        fits = step.takes(x) and (
            shared is None or (step.takes(shared) and shared.shape == x.shape)
        )
        if fits and type(chosen) is type(weights) is Tensor:
            return mix_on_kernels(step.kernels, bank, x, chosen, weights, shared)
    out = experts(x, chosen, weights.to(x.dtype))
    return (out if shared is None else out + shared).to(x.dtype)


def mix_on_kernels(
    kernels: CheckedOps,
    bank: ExpertBank,
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    shared: Tensor | None,
) -> Tensor:
    def op(ops: Ops, x: Tensor, chosen: Tensor, weights: Tensor, shared: Tensor | None) -> Tensor:
        return expert_ops(ops).mix(x, chosen, weights, bank, shared)

    kind = bank.kind, shared is None
    rows = (
        None if t is None else t.contiguous() for t in (x, chosen.long(), weights.float(), shared)
    )
    return kernels.run("experts", kind, x, op, *rows)
