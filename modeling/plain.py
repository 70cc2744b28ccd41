"""Decides whether modules may be bypassed: only while calling them could do nothing but their own maths."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules import module as torch_hooks

M = TypeVar("M", bound=type[nn.Module])
# Each class that the kernels understand, its unpatched `forward`, and the attributes that steer it.
KNOWN: dict[type, tuple[Any, tuple[str, ...]]] = {
    kind: (kind.forward, ()) for kind in (nn.Linear, nn.Embedding, nn.ModuleList, nn.SiLU)
}
TOKENWISE_PACKAGES = ("peft.tuners.lora.", "bitsandbytes.", "torch.nn.modules.dropout", "torch.nn.modules.container")


class NotFusable(Exception):
    """Says why the modules must run one by one."""


def fusable(*settings: str) -> Callable[[M], M]:
    def register(kind: M) -> M:
        KNOWN[kind] = kind.forward, settings
        return kind

    return register


def is_hooked(module: nn.Module) -> bool:
    own = module._forward_hooks or module._forward_pre_hooks
    return bool(own or torch_hooks._global_forward_hooks or torch_hooks._global_forward_pre_hooks)


def is_patched(module: object, method: str = "forward") -> bool:
    """Libraries that unwrap a method put the bound original back on the instance, which is no patch."""
    patch = vars(module).get(method)
    return patch is not None and getattr(patch, "__func__", None) is not getattr(type(module), method)


def is_known(module: nn.Module) -> bool:
    kind = type(module)
    return kind in KNOWN and KNOWN[kind][0] is kind.forward


def is_plain(module: nn.Module) -> bool:
    return is_known(module) and not is_hooked(module) and not is_patched(module)


def is_unobserved(module: nn.Module) -> bool:
    """No user code sees this module's inputs or outputs. Placement by accelerate or a parallel plan does not count."""
    placed = "_hf_hook" in vars(module) or "_is_hooked" in vars(module)
    return not is_hooked(module) and (placed or not is_patched(module))


def is_tokenwise(root: nn.Module) -> bool:
    """Nothing under `root` can tell packed tokens from a padded batch."""
    return all(
        (is_known(module) or type(module).__module__.startswith(TOKENWISE_PACKAGES)) and is_unobserved(module)
        for module in root.modules()
    )


def fingerprint(*roots: nn.Module) -> list[object]:
    """Changes whenever a view of these modules' weights and settings would go stale. In-place edits need no change."""
    marks: list[object] = []
    modules: list[Any] = list(roots)
    for module in modules:
        if module is None:
            continue
        if not is_plain(module):
            raise NotFusable(f"a {type(module).__name__} module is hooked, wrapped, offloaded or replaced")
        state = vars(module)
        if "_is_replica" in state:
            raise NotFusable("DataParallel copies the weights at every call")
        marks += type(module), len(state["_modules"]), *[state[name] for name in KNOWN[type(module)][1]]
        for tensor in (*state["_parameters"].values(), *state["_buffers"].values()):
            if tensor is None:
                continue
            if type(tensor) not in (nn.Parameter, torch.Tensor) or tensor.is_meta:
                raise NotFusable(f"the weights of a {type(module).__name__} module are sharded, quantised or offloaded")
            marks += tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        modules += state["_modules"].values()
    return marks
