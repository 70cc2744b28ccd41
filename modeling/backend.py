"""The one place that chooses kernels and attention, from device, dtype and what the caller needs."""

import threading
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .attention_flash import why_no_flash
from .backend_check import CheckedOps, check_flash, check_stack, kind_of
from .graphs import Runner, logger
from .ops import Ops
from .plain import NotFusable, fingerprint, is_tokenwise, is_unobserved

BACKENDS = ("auto", "torch", "numba", "triton")
# The default `attn_implementation`. transformers sees "flash" in it and builds no masks.
DEFAULT_ATTENTION = "flash_or_sdpa"
FLASH = "flash_attention_2"


class Backend(NamedTuple):
    """What a forward pass ran on, and why that was not the fastest."""

    kernels: str
    attention: str
    reason: str | None = None


class Route:
    """How one call runs: on `runner` if there is one, else module by module, on packed tokens if `tokenwise`."""

    def __init__(self, attention: str, runner: Runner | None = None, tokenwise: bool = True) -> None:
        self.attention, self.runner, self.tokenwise = attention, runner, tokenwise

    @property
    def is_packed(self) -> bool:
        return self.attention in ("sdpa", "numba") or "flash" in self.attention


@cache
def kernels_for(device: torch.device) -> type[Ops] | str:
    """The kernels for a device, or why there are none."""
    if device.type == "cpu":
        try:
            from .cpu_ops import CpuOps
        except (ImportError, OSError, AttributeError) as error:
            return str(error)
        return CpuOps
    if device.type != "cuda":
        return f"there are no fused kernels for {device.type} devices"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "the Triton kernels need an NVIDIA GPU, Ampere or newer"
    try:
        from .cuda_ops import CudaOps
    except ImportError as error:
        return str(error)
    return CudaOps


def is_tracing() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def why_torch_must_see_ops(device: torch.device) -> str | None:
    if torch.is_grad_enabled():
        return "gradients are enabled"
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return "autocast is on"
    if is_tracing() or torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        return "the model is being traced"
    return None


class Engine:
    """A model's choice of backend, and what it has learnt about this machine."""

    def __init__(self, requested: str = "auto") -> None:
        self.requested = requested
        self.last: Backend | None = None
        self.lock = threading.RLock()
        self.said: set[str] = set()
        self.verdicts: dict[Hashable, str | None] = {}
        self.current: tuple[list[object], Runner | str] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.requested,)

    @property
    def all_passed(self) -> bool:
        with self.lock:
            return not any(self.verdicts.values())

    def say_once(self, message: str) -> None:
        if message not in self.said:
            self.said.add(message)
            logger.warning("exaone-ernie: " + message)

    def choose(self, decoder: Any, like: Tensor, obstacle: str | None = None) -> Route:
        """`like` has the device and dtype of the activations. `obstacle` is the caller's reason to use the modules."""
        requested = (decoder.config._attn_implementation or DEFAULT_ATTENTION).removeprefix("paged|")
        if is_tracing():
            return Route("sdpa" if "flash" in requested else requested, tokenwise=False)
        attention = self._attention(requested, decoder, like)
        reason = obstacle or why_torch_must_see_ops(like.device)
        if self.requested == "torch":
            reason = "the torch backend was requested"
        elif attention not in ("flash", "sdpa"):
            reason = f"attn_implementation is {requested}"
        elif reason is None:
            try:
                runner, attention = self._runner(decoder, like, attention, own_attention=requested == DEFAULT_ATTENTION)
            except NotFusable as error:
                reason = str(error)
                if self.requested == "auto":
                    self.say_once(f"running on plain torch: {reason}")
            else:
                self.last = Backend(runner.make_ops.name, attention)
                return Route(attention, runner, is_unobserved(decoder))
        if self.requested not in ("auto", "torch"):
            raise RuntimeError(f"the {self.requested} backend was requested, but {reason}")
        self.last = Backend("torch", attention, reason)
        return Route(attention, None, is_unobserved(decoder) and all(map(is_tokenwise, decoder.stack_modules())))

    def run_op(self, x: Tensor, kind: Hashable, op: Callable[[Ops], Tensor]) -> Tensor:
        """One op outside the fused stack, on the kernels where they serve."""
        if self.requested != "torch" and not why_torch_must_see_ops(x.device):
            try:
                make_ops = self._kernels(x)
                size = (len(x) > 1) + (len(x) > 32)  # one token, a few and many take different kernels
                self._verify((x.device, x.dtype, size, kind), lambda: op(CheckedOps(make_ops(), x.dtype)))
                return op(make_ops())
            except NotFusable as error:
                self.say_once(f"running on plain torch: {error}")
        return op(Ops())

    def _attention(self, requested: str, decoder: Any, like: Tensor) -> str:
        if requested not in (DEFAULT_ATTENTION, FLASH):
            return requested
        autocast = like.is_cuda and torch.is_autocast_enabled("cuda")
        dtype = torch.get_autocast_dtype("cuda") if autocast else like.dtype
        places = {like.device, *(decoder.attention_devices() if like.is_cuda else ())}
        reason = next(filter(None, (why_no_flash(place, dtype, decoder.config.head_size) for place in places)), None)
        if reason is None:
            try:
                self._verify((like.device, dtype, "flash"), lambda: check_flash(like.to(dtype), decoder.config))
                return "flash"
            except NotFusable as error:
                reason = str(error)
        if requested == FLASH:
            raise RuntimeError(f"attn_implementation is {FLASH}, but {reason}")
        if like.is_cuda:
            self.say_once(f"using SDPA attention: {reason}")
        return "sdpa"

    def _kernels(self, like: Tensor) -> type[Ops]:
        kernels = kernels_for(like.device)
        if isinstance(kernels, str):
            raise NotFusable(kernels)
        if self.requested not in ("auto", kernels.name):
            raise NotFusable(f"the model is on {like.device}")
        if like.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise NotFusable(f"there are no kernels for {like.dtype}")
        return kernels

    def _runner(self, decoder: Any, like: Tensor, attention: str, own_attention: bool) -> tuple[Runner, str]:
        make_ops = self._kernels(like)
        if own_attention and make_ops.attend is not Ops.attend:
            attention = make_ops.name
        windows = getattr(decoder.config, "sliding_window", None), tuple(getattr(decoder.config, "layer_types", ()))
        try:
            marks = [make_ops, attention, like.device, like.dtype, windows, *fingerprint(*decoder.stack_modules())]
        except NotFusable:
            self.current = None
            raise
        with self.lock:
            if self.current is None or self.current[0] != marks:
                self.current = None
                try:
                    stack = decoder.fused(like)
                    kinds = like.device, like.dtype, attention, frozenset(map(kind_of, stack.blocks))
                    self._verify(kinds, lambda: check_stack(make_ops, stack, like, attention))
                    self.current = marks, Runner(stack, make_ops)
                except NotFusable as error:
                    self.current = marks, str(error)
            runner = self.current[1]
        if isinstance(runner, str):
            raise NotFusable(runner)
        return runner, attention

    def _verify(self, key: Hashable, check: Callable[[], object]) -> None:
        with self.lock:
            if key not in self.verdicts:
                try:
                    with torch.no_grad():
                        check()
                    self.verdicts[key] = None
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:  # compilers and drivers raise all sorts
                    self.verdicts[key] = f"the fast kernels failed their check here ({type(error).__name__}: {error})"
        if failure := self.verdicts[key]:
            raise NotFusable(failure)
