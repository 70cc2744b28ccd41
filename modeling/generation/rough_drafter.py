"""Drafts with a private 4-bit copy of the model's own weights, on the exact model's cache."""

import threading
import time
from bisect import bisect
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import torch
import transformers
from torch import Tensor

from ..checkpoint.memory import surely_fits
from ..engine.checks import CheckedOps
from ..engine.plan import FINAL_STATES, KernelPlan
from ..engine.recording import Recordings
from ..engine.step import Pass, Records
from ..engine.survey import Survey
from ..ops.weights import Matrix, NormWeights
from ..private import logger
from .drafters import Drafter, Evidence, Guess
from .passes import Passes
from .sampling import Chooser

if TYPE_CHECKING:
    from ..ops.cpu.rough import RoughMatrix

# Making the copy takes about a second for each gigabyte, and it then saves about 40% of the time.
SECONDS_TO_REPAY = 2.5e-9  # for each byte
COPY_SHARE = 0.3
# So many of the rough head's best tokens are scored again by the exact one.
HEAD_BITS, CANDIDATES = 2, 64
# The lead of the best candidate over the next, and how often that makes it the model's choice.
MARGINS, PRIORS = (0.15, 0.4, 0.8, 1.5, 3), (0.5, 0.65, 0.8, 0.92, 0.98, 0.995)
UNSEEN = Evidence("4-bit copy", 0.88)
# Processors without state, which a draft may therefore use. The first kind ignores token ids.
WARPERS = ("Temperature", "TopK", "TopP", "MinP")
PENALTIES = ("RepetitionPenalty", "NoRepeatNGram", "SuppressTokens", "MinNewTokensLength")


class RoughCopy:
    """It is made a little at a time, between tokens. It is never saved, pickled or trained."""

    def __init__(self, survey: Survey, head: Matrix) -> None:
        views = [view for view in survey.views.values() if view is not None]
        self.sources, self.head = list(survey.matrices.values()), Matrix(head.data)
        self.is_possible = all(isinstance(view, Matrix | NormWeights) for view in views) and all(
            matrix.is_floating_point() and matrix.shape[1] % 32 == 0
            for matrix in (*self.sources, head.data)
        )
        self.nbytes = sum(matrix.nbytes for matrix in (*self.sources, head.data))
        self.probes = [m.view(-1)[:: m.numel() // 13 + 1] for m in (*self.sources, head.data)]
        self.sample = torch.cat(self.probes)
        self.addresses = self._addresses(head)
        self.seconds = 0.0  # spent on decoding without the copy
        self.copies: list[RoughMatrix] = []  # of the sources, and last of the head
        self.filled = 0
        self.by_address: dict[int, RoughMatrix] = {}  # empty until all are filled
        self.recordings: WeakKeyDictionary[Survey, Recordings] = WeakKeyDictionary()
        self.lock = threading.Lock()

    def is_of(self, head: Matrix) -> bool:
        """A few weights of each matrix tell whether training or a merge has changed them."""
        is_in_place = self._addresses(head) == self.addresses and head.rows == self.head.rows
        return is_in_place and torch.equal(torch.cat(self.probes), self.sample)

    def _addresses(self, head: Matrix) -> list[int]:
        """Views follow their storage when it moves, so only numbers can tell that it has."""
        return [matrix.data_ptr() for matrix in (*self.sources, head.data)]

    def grow(self, seconds: float) -> None:
        """Note that a round took so long. Once the copy is due, spend as long again on it."""
        self.seconds += seconds
        is_due = self.is_possible and self.seconds >= SECONDS_TO_REPAY * self.nbytes
        if self.by_address or not is_due:
            return
        # Mapped weights count as available memory, so they are asked for again.
        if not self.copies and not surely_fits(int((1 + COPY_SHARE) * self.nbytes)):
            self.seconds = 0.0
            return
        try:
            with self.lock, torch.inference_mode(False):
                self._copy_until(time.perf_counter() + seconds)
        except Exception as error:  # memory or the compiler; the answer needs neither
            self.is_possible, self.copies = False, []
            logger.warning(f"exaone-ernie: drafting without a 4-bit copy: {error!r}")

    def _copy_until(self, end: float) -> None:
        from ..ops.cpu.rough import RoughOps, blank_copies
        from ..ops.cpu.shortlist import shortlist

        head = self.head.data
        if not self.copies:
            sizes = [(len(matrix), matrix.shape[1], 4) for matrix in self.sources]
            self.copies = blank_copies([*sizes, (len(head), head.shape[1], HEAD_BITS)])
        while self.filled < len(self.sources):
            self.copies[self.filled].fill(self.sources[self.filled])
            self.filled += 1
            if time.perf_counter() > end:
                return
        if self.by_address:  # another thread has finished it
            return
        self.copies[-1].fill(head, centre=head[:: len(head) // 1024 + 1].float().mean(0))
        by_address = dict(zip(self._addresses(self.head), self.copies))
        # Compile the kernels here, where a failure is harmless.
        ops, first = RoughOps(by_address), self.sources[0]
        ops.linear(first[:1], [Matrix(first)])
        shortlist(ops.linear(head[:1], [self.head]), self.head, head[:1], CANDIDATES)
        self.by_address = by_address


class RoughDrafter(Drafter):
    name = "4-bit copy"
    prior_cost = 0.3

    def __init__(self, copy: RoughCopy, passes: Passes, plan: KernelPlan, choose: Chooser) -> None:
        self.copy, self.passes, self.exact, self.do_sample = copy, passes, plan, choose.do_sample
        warpers = tuple(getattr(transformers, f"{name}LogitsWarper") for name in WARPERS)
        penalties = tuple(getattr(transformers, f"{name}LogitsProcessor") for name in PENALTIES)
        self.warpers = [rule for rule in choose.processors if type(rule) in warpers]
        self.penalties = [rule for rule in choose.processors if type(rule) in penalties]
        self.generator = torch.Generator()

    def outlook(self, input_ids: Tensor, room: int) -> Sequence[Evidence]:
        is_ready = self.copy.by_address and self.passes.plan is self.exact
        return [UNSEEN] * room if is_ready else []

    def observe(self, input_ids: Tensor, kept: int, seconds: float) -> None:
        self.copy.grow(seconds)

    def guesses(self, input_ids: Tensor) -> Iterator[Guess]:
        from ..ops.cpu.rough import RoughOps
        from ..ops.cpu.shortlist import shortlist

        copy, exact, ops = self.copy, self.exact, RoughOps(self.copy.by_address)
        if exact.has_moved() or copy.head.data.data_ptr() not in copy.by_address:
            return
        if (recordings := copy.recordings.get(exact.survey)) is None:
            recordings = copy.recordings[exact.survey] = exact.recordings.another()
        plan = KernelPlan(
            exact.stack, exact.kind, exact.survey, recordings, lambda: CheckedOps(ops)
        )
        if self.do_sample:  # the exact choices will take these very draws from the default one
            self.generator.set_state(torch.get_rng_state())
        start = input_ids.shape[1]
        while True:
            x, angles, context = self.passes.inputs(input_ids[:, -1:], input_ids.shape[1] - start)
            records: Records = {FINAL_STATES: {}}
            rough = plan.run(x, angles, Pass(context, records=records), copy.head)[0]
            ids, scores = shortlist(rough, copy.head, records[FINAL_STATES][0][0], CANDIDATES)
            scores = self._processed(input_ids, ids, scores)
            (best, second), places = (values.tolist() for values in scores.topk(2))
            token, certainty = ids[places[0]], bisect(MARGINS, best - second)
            yield Guess([int(token)], Evidence(("4-bit copy", certainty), PRIORS[certainty]))
            input_ids = torch.cat([input_ids, token.view(1, 1)], 1)

    def _processed(self, input_ids: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        """The candidates' scores, such that the highest is the choice."""
        head = self.copy.head
        if self.penalties:
            whole = scores.new_full((1, head.rows), -torch.inf).index_copy_(1, ids, scores)
            for penalty in self.penalties:
                whole = penalty(input_ids, whole)
            scores = whole[:, ids]
        if not self.do_sample:
            return scores[0]
        for warper in self.warpers:
            scores = warper(input_ids, scores)
        draws = torch.rand(head.rows, dtype=torch.float64, device="cpu", generator=self.generator)
        return scores[0] - draws[ids].neg_().log1p_().neg_().log_()
