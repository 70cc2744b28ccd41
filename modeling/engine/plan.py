"""How one call runs through the layers: by calling every module, or on kernels and recordings."""

from collections.abc import Callable
from functools import partial
from typing import cast

from torch import Tensor

from ..cache.context import OwnContext
from ..cache.storage import Spares
from ..ops.plain import Ops
from ..ops.weights import Matrix
from .checks import CheckedOps
from .kernel_step import KernelStep
from .recording import Inputs, Recordings
from .step import AttentionKind, PackedStep, Pass, Records, Stack
from .survey import Survey

# A record of the states that went into the head.
FINAL_STATES = "final states"


class Plan:
    """Calls every module."""

    make_ops = Ops

    def __init__(
        self, stack: Stack, kind: AttentionKind, is_tokenwise: bool, reason: str | None
    ) -> None:
        self.stack, self.kind, self.reason = stack, kind, reason
        self.is_tokenwise = is_tokenwise  # no module can tell one long row from a padded batch

    def spares(self) -> Spares:
        return Spares()

    def has_moved(self) -> bool:
        return False

    def run(self, x: Tensor, angles: Tensor, work: Pass, head: Matrix | None = None) -> Tensor:
        """The final hidden states, or their product with `head`."""
        step = PackedStep(angles, self.kind, work)
        hidden = self.stack.run(x, step)
        step.record(FINAL_STATES, hidden)
        return hidden if head is None else CheckedOps(Ops()).linear(hidden, [head])


class KernelPlan(Plan):
    """Runs the plain modules on kernels and calls the others."""

    def __init__(
        self,
        stack: Stack,
        kind: AttentionKind,
        survey: Survey,
        recordings: Recordings,
        kernels: Callable[[], CheckedOps],
    ) -> None:
        super().__init__(stack, kind, not survey.is_watched, survey.obstacle)
        self.survey, self.recordings, self.kernels = survey, recordings, kernels
        self.make_ops = recordings.make_ops

    def spares(self) -> Spares:
        return self.recordings.spares

    def has_moved(self) -> bool:
        return self.survey.has_moved()

    def tokens_alike(self) -> int:
        """How many tokens of a row give the same bits in one pass as they do one by one."""
        is_all_ours = self.kind == AttentionKind.NUMBA and not self.survey.obstacle
        return self.kernels().ops.tokens_alike(self.survey.dtype) if is_all_ours else 1

    def run(self, x: Tensor, angles: Tensor, work: Pass, head: Matrix | None = None) -> Tensor:
        def compute(
            work: Pass, kernels: CheckedOps, x: Tensor, angles: Tensor, records: Records
        ) -> Tensor:
            work = work._replace(records=records)
            step = KernelStep(angles, self.kind, work, self.survey, kernels)
            hidden = self.stack.run(x, step)
            step.record(FINAL_STATES, hidden)
            return hidden if head is None else kernels.linear(hidden, [head])

        context, records = work.context, work.records or {}
        x, angles = x.contiguous(), angles.to(x.device).contiguous()
        # SDPA takes the number of keys from Python, where a recording would freeze it.
        is_recordable = self.kind in (AttentionKind.NUMBA, AttentionKind.FLASH)
        is_recordable &= not (self.survey.obstacle or work.padding)
        if not (is_recordable and self.recordings.suits(context)):
            return compute(work, self.kernels(), x, angles, records)
        weights = head and (head.addresses, head.rows, head.format)
        kind = self.kind, tuple(context.windows), tuple(records), weights
        inputs = Inputs(x, angles, cast(OwnContext, context), records)
        out = self.recordings.run(partial(compute, Pass(context)), kind, self.kernels, inputs)
        return out if work.keep is None else out[:, work.keep.to(out.device)]
