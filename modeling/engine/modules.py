"""Whether a kernel may stand in for a module: only if its call could do nothing but its maths."""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

from ..ops.weights import Matrix
from ..private import is_compiled, is_hooked, is_placed, module_contents, only_moves_inputs
from .lora import (
    LORA_DROPOUT,
    UNUSUAL_LORA,
    active_adapters,
    is_lora,
    low_ranks,
    why_not_lora,
)

M = TypeVar("M", bound=type[nn.Module])
# Their modules treat every token alike, so they cannot tell packed tokens from a padded batch.
TOKENWISE_PACKAGES = (
    "peft.tuners.lora.",
    "bitsandbytes.",
    "torch.nn.modules.dropout",
    "torch.nn.modules.container",
)
HOOKED, OFFLOADED = "is hooked", "has weights that are offloaded or on another device"
REMEDIES = {
    HOOKED: "Remove the hook while you do not need it",
    OFFLOADED: "Raise max_memory, or make the model fit with `exaone-ernie quantize`",
    UNUSUAL_LORA: "Merge the adapter with merge_and_unload()",
    LORA_DROPOUT: "Call model.eval(), or set lora_dropout=0",
}
OTHER_REMEDY = "Restore that module as it was loaded"


class Known(NamedTuple):
    """What the engine knows of a module class."""

    forward: object  # unpatched
    settings: tuple[str, ...] = ()  # the attributes that steer it
    view: Callable[..., object] | None = None  # its weights, as the kernels take them
    obstacle: Callable[..., str | None] | None = None  # why they cannot
    takes_step: bool = False


def _matrix_of(linear: nn.Linear) -> Matrix:
    bias = None if linear.bias is None else linear.bias.detach()
    return Matrix(linear.weight.detach(), bias=bias)


KNOWN: dict[type, Known] = {
    nn.Linear: Known(nn.Linear.forward, (), _matrix_of),
    **{kind: Known(kind.forward) for kind in (nn.Embedding, nn.ModuleList, nn.SiLU)},
}


def known(*settings: str) -> Callable[[M], M]:
    """Registers a class of ours, with its `view` and `obstacle` methods if it has them."""

    def register(kind: M) -> M:
        methods = getattr(kind, "view", None), getattr(kind, "obstacle", None)
        inherited = [
            name for base in kind.__bases__ if base in KNOWN for name in KNOWN[base].settings
        ]
        takes_step = "step" in inspect.signature(kind.forward).parameters
        KNOWN[kind] = Known(kind.forward, (*inherited, *settings), *methods, takes_step)
        return kind

    return register


def is_known(module: nn.Module) -> bool:
    kind = type(module)
    return kind in KNOWN and KNOWN[kind].forward is kind.forward


def is_patched(module: object, method: str = "forward") -> bool:
    """Libraries that unwrap a method put the bound original back on the instance, which is no
    patch."""
    patch = vars(module).get(method)
    return patch is not None and patch != MethodType(getattr(type(module), method), module)


def has_own_forward(module: nn.Module) -> bool:
    """Placement by accelerate or a parallel plan wraps `forward`, but passes its arguments on."""
    return not is_patched(module) or is_placed(module)


def takes_step(module: nn.Module) -> bool:
    return is_known(module) and KNOWN[type(module)].takes_step and has_own_forward(module)


def is_unwatched(module: nn.Module) -> bool:
    """No user code sees this module's inputs or outputs."""
    return not is_hooked(module) and has_own_forward(module)


def is_tokenwise(root: nn.Module) -> bool:
    """Nothing under `root` can tell packed tokens from a padded batch."""
    return all(
        is_unwatched(module)
        and (
            is_known(module)
            or type(module) is nn.Identity
            or type(module).__module__.startswith(TOKENWISE_PACKAGES)
        )
        for module in root.modules()
    )


def contents_of(module: nn.Module) -> tuple[list[nn.Module], list[nn.Parameter]]:
    """Its children and its own weights. A LoRA layer's are its base layer and its active pairs."""
    if not is_lora(module):
        return module_contents(module)
    linears = (linear for a in active_adapters(module) for linear in (a.down, a.up))
    return [module.base_layer], [w for linear in linears for w in module_contents(linear)[1]]


def _why_called(module: nn.Module, device: torch.device) -> str | None:
    if is_hooked(module):
        return HOOKED
    if is_patched(module) and not only_moves_inputs(module, device):
        if any(weight.is_meta for weight in module.parameters()):
            return OFFLOADED
        return "is placed on a device by hooks" if is_placed(module) else "has a patched forward"
    return "is compiled" if is_compiled(module) else None


def why_not_plain(module: nn.Module, like: Tensor) -> str | None:
    """Why this module, apart from its children, must be called for activations like these."""
    if not (is_known(module) or is_lora(module)):
        return f"is a {type(module).__name__} that the kernels do not know, or its class is patched"
    if fault := _why_called(module, like.device):
        return fault
    if any(type(value) is Tensor for value in (*vars(module).values(), *module.buffers(False))):
        return "holds tensors that are not parameters"
    keeps_dtype = hasattr(type(module), "keeps_dtype") or is_lora(module)
    for weight in contents_of(module)[1]:
        if type(weight) is not nn.Parameter:
            return "has weights that are sharded, quantised or not parameters"
        if weight.device != like.device:
            return OFFLOADED
        if not weight.is_contiguous():
            return "has weights that are not contiguous"
        if weight.dtype != like.dtype and not keeps_dtype:
            return f"has {weight.dtype} weights among {like.dtype} activations"
    if is_lora(module):
        parts = (part for a in active_adapters(module) for part in (a.dropout, a.down, a.up))
        faults = filter(None, (_why_called(part, like.device) for part in parts))
        fault = why_not_lora(module) or next(faults, None) or why_not_plain(module.base_layer, like)
        return fault or (None if hasattr(view_of(module.base_layer), "adapted") else UNUSUAL_LORA)
    obstacle = KNOWN[type(module)].obstacle
    return None if obstacle is None else obstacle(module)


def view_of(module: nn.Module) -> object:
    if is_lora(module):
        base = cast(Matrix, view_of(module.base_layer))  # or a bank of experts
        for adapter in low_ranks(module):
            base = base.adapted(adapter, getattr(module, "parameter_name", "weight"))
        return base
    view = KNOWN[type(module)].view
    return None if view is None else view(module)


def plain_matrix(module: nn.Module, like: Tensor) -> Matrix | None:
    """A linear layer's weights, if a kernel may stand in for it."""
    view = None if why_not_plain(module, like) else view_of(module)
    return view if isinstance(view, Matrix) else None
