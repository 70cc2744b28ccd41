"""The one place that chooses kernels and attention, from device, dtype and the caller's needs."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.utils.generic import is_flash_attention_requested

from ...configuration.configuration_common import CheckedConfig
from ..ops.flash import flash_attention, why_no_flash
from ..ops.plain import Ops
from ..ops.spans import Spans
from ..private import attention_name, is_under_a_transform, logger, sees_what_watches
from .checks import CheckedOps, attention_trial, failure_of
from .modules import is_tokenwise, plain_matrix
from .plan import KernelPlan, Plan
from .recording import Recordings
from .step import AttentionKind, Stack
from .survey import Survey

BACKENDS = ("auto", "torch", "numba", "triton")
# Values of `attn_implementation`. Like SDPA itself, the default takes the best kernel that applies.
DEFAULT_ATTENTION, FLASH = "sdpa", "flash_attention_2"


class Choice(NamedTuple):
    kernels: str
    attention: str
    reason: str | None = None


class Backend(Choice):
    """What a forward pass ran on, and why that was not the fastest.

    After `generate()`, also the drafter that gained the most, and the tokens that a pass gave.
    """

    drafter: str | None = None
    tokens_per_pass = 1.0

    def __repr__(self) -> str:
        drafts = f"drafter={self.drafter!r}, tokens_per_pass={self.tokens_per_pass:.2f}"
        return f"{super().__repr__().removesuffix(')')}, {drafts})"


@cache
def kernels_for(device: torch.device) -> type[Ops] | str:
    """The kernels for a device, or why there are none."""
    try:
        if device.type == "cpu":
            from ..ops.cpu.ops import CpuOps

            return CpuOps
        if device.type != "cuda":
            return f"there are no fused kernels for {device.type} devices"
        if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
            return "the Triton kernels need an NVIDIA GPU, Ampere or newer"
        from ..ops.cuda.ops import CudaOps

        return CudaOps
    except ModuleNotFoundError as error:
        package = "numba" if device.type == "cpu" else "triton"
        return f"{error}; `pip install {package}` makes this model much faster"
    except (ImportError, OSError, AttributeError) as error:
        return str(error)


def is_tracing() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def why_torch_must_see_ops(device: torch.device) -> str | None:
    if torch.is_grad_enabled():
        return "gradients are enabled"
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return "autocast is on"
    if not sees_what_watches():
        return "this version of torch cannot be asked what watches the model"
    if is_tracing() or is_under_a_transform():
        return "the model is being traced"
    return None


def attention_kind(name: str) -> AttentionKind:
    """What an `attn_implementation` asks for."""
    named = {
        DEFAULT_ATTENTION: AttentionKind.SDPA,
        FLASH: AttentionKind.FLASH,
        "eager": AttentionKind.EAGER,
    }
    if name in named:
        return named[name]
    is_flash = is_flash_attention_requested(requested_attention_implementation=name)
    return AttentionKind.OTHER_FLASH if is_flash else AttentionKind.REGISTERED


class FlashOps(Ops):
    def attend(self, q: Tensor, keys: Tensor, values: Tensor, spans: Spans, scale: float) -> Tensor:
        return flash_attention(q, keys, values, spans, scale)


class Engine:
    """A model's choice of backend, and what it has learnt about this machine."""

    def __init__(self, requested: str = "auto", drafts: bool = True) -> None:
        self.requested, self.drafts = requested, drafts
        self.last: Backend | None = None
        self.lock = threading.RLock()
        self.said: set[str] = set()
        self.is_quiet = False
        self.passed: set[Hashable] = set()
        self.failures: dict[type[Ops], str] = {}
        self.flash_verdicts: dict[Hashable, str | None] = {}
        self.surveys: dict[str, tuple[Survey, Recordings]] = {}
        self.experience: object = None  # what generation has learnt about these weights
        self.calls = threading.local()

    def __reduce__(self) -> tuple[type["Engine"], tuple[str, bool]]:
        return Engine, (self.requested, self.drafts)

    @property
    def call(self) -> object:
        """Stands for the `generate()` that this thread is in, if any."""
        return getattr(self.calls, "current", None)

    @contextmanager
    def one_call(self) -> Iterator[None]:
        outer, self.calls.current = self.call, object()
        try:
            yield
        finally:
            self.calls.current = outer

    def note_drafts(self, drafter: str | None, tokens_per_pass: float) -> None:
        if self.last is not None:
            self.last.drafter, self.last.tokens_per_pass = drafter, tokens_per_pass

    def say_once(self, message: str) -> None:
        _say_once(self.said, message)

    def plan(
        self, stack: Stack, config: CheckedConfig, like: Tensor, obstacle: str | None = None
    ) -> Plan:
        """`like` is like the activations.

        `obstacle` is the caller's reason to call every module.
        """
        name = attention_name(config)
        if is_tracing():
            return Plan(stack, attention_kind(name), False, "the model is being traced")
        kind = self._attention(attention_kind(name), stack, config, like)
        reason = obstacle or why_torch_must_see_ops(like.device)
        if self.requested == "torch":
            reason = "the torch backend was requested"
        elif not kind.is_packed:
            reason = f"attn_implementation is {name}"
        elif reason is None:
            make_ops = self._kernels(like)
            if not isinstance(make_ops, str):
                if name == DEFAULT_ATTENTION and make_ops.attend is not Ops.attend:
                    kind = AttentionKind(make_ops.name)
                survey, recordings = self._survey(stack, like, make_ops)
                return KernelPlan(stack, kind, survey, recordings, partial(self.checked, make_ops))
            reason = make_ops
            self._step_down(reason)
        self._refuse_if_forced(reason)
        for _, recordings in self.surveys.values():
            recordings.spares.large = None  # training will want that memory
        return Plan(stack, kind, is_tokenwise(stack.layers) and is_tokenwise(stack.norm), reason)

    def checked(self, make_ops: type[Ops]) -> CheckedOps:
        if make_ops in self.failures:
            return CheckedOps(Ops())
        return CheckedOps(make_ops(), self.passed, partial(self._fail, make_ops))

    def kernels(self, like: Tensor) -> CheckedOps:
        """For a single op outside the layers.

        It gets plain torch where the kernels do not serve.
        """
        if (
            self.requested != "torch"
            and not is_tracing()
            and not why_torch_must_see_ops(like.device)
        ):
            make_ops = self._kernels(like)
            if not isinstance(make_ops, str):
                return self.checked(make_ops)
        return CheckedOps(Ops())

    def linear(self, linear: nn.Module, x: Tensor) -> Tensor:
        matrix = None if is_tracing() or torch.is_grad_enabled() else plain_matrix(linear, x)
        return linear(x) if matrix is None else self.kernels(x).linear(x, [matrix])

    def _attention(
        self, asked: AttentionKind, stack: Stack, config: CheckedConfig, like: Tensor
    ) -> AttentionKind:
        if asked not in (AttentionKind.SDPA, AttentionKind.FLASH):
            return asked
        reason = self._why_no_flash(stack, config, like)
        if reason is None:
            return AttentionKind.FLASH
        if asked == AttentionKind.FLASH:
            raise RuntimeError(f"attn_implementation is {FLASH}, but {reason}")
        if like.is_cuda:
            self.say_once(f"using SDPA attention: {reason}")
        return AttentionKind.SDPA

    def _why_no_flash(self, stack: Stack, config: CheckedConfig, like: Tensor) -> str | None:
        is_autocast = like.is_cuda and torch.is_autocast_enabled("cuda")
        dtype = torch.get_autocast_dtype("cuda") if is_autocast else like.dtype
        devices = {like.device}
        if like.is_cuda:
            weights = (next(layer.parameters(), like) for layer in stack.layers)
            devices |= {weight.device for weight in weights if not weight.is_meta}
        for device in devices:
            if reason := why_no_flash(device, dtype, config.head_size):
                return reason
        key = like.device, dtype
        with self.lock:
            if key not in self.flash_verdicts:
                heads = config.num_attention_heads, config.num_key_value_heads, config.head_size
                trial = attention_trial(like.new_empty(0, dtype=dtype), *heads)
                self.flash_verdicts[key] = failure_of("FlashAttention", trial, FlashOps(), dtype)
            return self.flash_verdicts[key]

    def _kernels(self, like: Tensor) -> type[Ops] | str:
        make_ops = kernels_for(like.device)
        if isinstance(make_ops, str):
            return make_ops
        if self.requested not in ("auto", make_ops.name):
            return f"the model is on {like.device}"
        if like.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            return f"there are no kernels for {like.dtype}"
        return self.failures.get(make_ops, make_ops)

    def _survey(self, stack: Stack, like: Tensor, make_ops: type[Ops]) -> tuple[Survey, Recordings]:
        parts = stack.parts
        with self.lock:
            found = self.surveys.get(stack.name)
            is_current = found and found[0].is_of(list(parts.values()), like, self.call)
            if not (found and is_current and found[1].make_ops is make_ops):
                recordings = Recordings(make_ops, like.device, partial(_say_once, self.said))
                survey = Survey(parts, like)
                if found and found[0].matrices.keys() != survey.matrices.keys():
                    self.experience = None  # but it outlives a change of adapters
                found = self.surveys[stack.name] = survey, recordings
        survey, recordings = found
        if survey.obstacle and not self.is_quiet:
            self.say_once(
                f"{survey.obstacle}, so it is called as usual, and its layer decodes more "
                f"slowly. {survey.remedy}."
            )
        return survey, recordings

    def _fail(self, make_ops: type[Ops], reason: str) -> None:
        self.failures[make_ops] = reason
        self.last = Backend(Ops.name, AttentionKind.SDPA.value, reason)
        self._step_down(reason)

    def _step_down(self, reason: str) -> None:
        self._refuse_if_forced(reason)
        self.say_once(f"running on plain torch: {reason}")

    def _refuse_if_forced(self, reason: str) -> None:
        if self.requested not in ("auto", "torch"):
            raise RuntimeError(f"the {self.requested} backend was requested, but {reason}")


def _say_once(said: set[str], message: str) -> None:
    if message not in said:
        said.add(message)
        logger.warning("exaone-ernie: " + message)
