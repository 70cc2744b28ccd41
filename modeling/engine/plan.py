"""How one call runs through the layers: by calling every module, or on kernels and recordings."""

from collections.abc import Callable
from functools import cache, partial
from itertools import groupby
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from ..cache.context import StoredContext
from ..cache.storage import Spares
from ..ops.plain import Ops
from ..ops.weights import Matrix
from .checks import CheckedOps
from .kernel_step import KernelStep
from .modules import plain_matrix
from .recording import Inputs, Recordings
from .step import AttentionKind, Hidden, PackedStep, Pass, Records, Residual, Stack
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

    def has_moved(self, is_whole: bool = True) -> bool:
        return False

    def say_once(self, message: str) -> None:
        """For what slows the kernels down."""

    def head_matrix(self, head: nn.Module) -> Matrix | None:
        """Its weights, if `run` may take them, so that a recording holds all of the model."""
        return None

    def run(self, x: Tensor, angles: Tensor, work: Pass, head: Matrix | None = None) -> Tensor:
        """The final hidden states, or their product with `head`."""
        step = PackedStep(angles, self.kind, work)
        hidden = self.stack.run(x, step)
        step.record(FINAL_STATES, hidden)
        return hidden


class Stretch(NamedTuple):
    """Neighbouring layers on one device, which are all plain, or all not."""

    layers: range
    has_norm: bool  # the final one
    device: torch.device
    is_plain: bool


class KernelPlan(Plan):
    """Runs the plain modules on kernels and calls the others.

    In decode, each plain stretch is replayed from a recording of its own.
    """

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
        self.stretches = cache(partial(_stretches, survey))

    def spares(self) -> Spares:
        return self.recordings.spares

    def has_moved(self, is_whole: bool = True) -> bool:
        return self.survey.has_moved(is_whole)

    def say_once(self, message: str) -> None:
        self.recordings.say(message)

    def head_matrix(self, head: nn.Module) -> Matrix | None:
        if not self.survey.is_plain(self.stack.norm):
            return None
        return plain_matrix(head, self.survey.like.to(self.survey.devices[-1]))

    def tokens_alike(self, head: Matrix) -> int:
        """How many tokens of a row give the same bits in one pass as they do one by one."""
        views = head, *self.survey.views.values()
        has_bias = any(isinstance(view, Matrix) and view.bias is not None for view in views)
        is_all_ours = self.kind == AttentionKind.NUMBA and not (self.survey.obstacle or has_bias)
        return self.kernels().ops.tokens_alike(self.survey.dtype) if is_all_ours else 1

    def run(self, x: Tensor, angles: Tensor, work: Pass, head: Matrix | None = None) -> Tensor:
        # SDPA takes the number of keys from Python, where a recording would freeze it.
        is_recordable = self.kind in (AttentionKind.NUMBA, AttentionKind.FLASH)
        is_recordable &= work.padding is None or work.padding.real is None
        is_recordable = is_recordable and self.recordings.suits(work.context)
        keep = work.keep if is_recordable else None  # a recording serves every token
        work = work._replace(keep=None) if is_recordable else work

        hidden: Hidden = x.contiguous()
        for stretch in self.stretches(len(work.context.windows)):
            angles = angles.to(stretch.device).contiguous()
            if is_recordable and self._takes(stretch, hidden):
                hidden = self._replay(stretch, hidden, angles, work, head)
            else:
                step = KernelStep(angles, self.kind, work, self.survey, self.kernels())
                hidden = self._compute(stretch, _moved(hidden, stretch.device), step, head)
        assert isinstance(hidden, Tensor)
        return hidden if keep is None else hidden[:, keep.to(hidden.device)]

    def _takes(self, stretch: Stretch, x: Hidden) -> bool:
        """A hook may have changed these layers, or the class or dtype of their input."""
        fits = isinstance(x, Residual) or (type(x) is Tensor and x.dtype == self.survey.dtype)
        if not (stretch.is_plain and fits and self.survey.is_watched):
            return stretch.is_plain and fits
        parts = [self.survey.roots[index] for index in stretch.layers]
        return all(map(self.survey.is_plain, parts + [self.stack.norm] * stretch.has_norm))

    def _compute(
        self, stretch: Stretch, x: Hidden, step: KernelStep, head: Matrix | None
    ) -> Hidden:
        # A stretch's last norm has no product after it.
        x = self.stack.run_layers(x, step, stretch.layers)
        step.settle()
        if not stretch.has_norm:
            return x
        hidden = self.stack.finish(x, step)
        step.record(FINAL_STATES, hidden)
        return hidden if head is None else step.kernels.linear(hidden, [head])

    def _replay(
        self, stretch: Stretch, x: Hidden, angles: Tensor, work: Pass, head: Matrix | None
    ) -> Hidden:
        def compute(kernels: CheckedOps, x: Tensor, angles: Tensor, records: Records) -> Tensor:
            step = KernelStep(
                angles, self.kind, work._replace(records=records), self.survey, kernels
            )
            out = self._compute(stretch, step.residual(x), step, head)
            return step.read(out) if stretch.has_norm else step.unrounded(out)

        x = (x.summed() if isinstance(x, Residual) else x).to(stretch.device).contiguous()
        records = {} if work.records is None else work.records
        weights = head.identity if head and stretch.has_norm else None
        kind = stretch, self.kind, tuple(work.context.windows), tuple(records), weights, x.dtype
        inputs = Inputs(x, angles, cast(StoredContext, work.context), records)
        out = self.recordings.run(compute, stretch, kind, self.kernels, inputs)
        return out if stretch.has_norm else Residual(out)


def _stretches(survey: Survey, depth: int) -> list[Stretch]:
    norm, stretches = len(survey.roots) - 1, []

    def standing(index: int) -> tuple[torch.device, bool]:
        return survey.devices[index], survey.roots[index] in survey.views

    for (device, is_plain), group in groupby([*range(depth), norm], standing):
        indices = list(group)
        layers = range(min(indices[0], depth), min(indices[-1] + 1, depth))
        stretches.append(Stretch(layers, norm in indices, device, is_plain))
    return stretches


def _moved(x: Hidden, device: torch.device) -> Hidden:
    if isinstance(x, Residual):
        return x if x.total.device == device else Residual(x.summed().to(device))
    return x.to(device) if isinstance(x, Tensor) else x
