"""Finds the modules that a kernel may stand in for: those whose call could do nothing but their
maths."""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ..ops.weights import Matrix
from ..private import is_compiled, is_hooked, is_placed, module_contents

M = TypeVar("M", bound=type[nn.Module])
# Their modules treat every token alike, so they cannot tell packed tokens from a padded batch.
TOKENWISE_PACKAGES = (
    "peft.tuners.lora.",
    "bitsandbytes.",
    "torch.nn.modules.dropout",
    "torch.nn.modules.container",
)


class Known(NamedTuple):
    """What the engine knows of a module class."""

    forward: object  # unpatched
    settings: tuple[str, ...] = ()  # the attributes that steer it
    view: Callable[..., object] | None = None  # its weights, as the kernels take them
    obstacle: Callable[..., str | None] | None = None  # why they cannot
    takes_step: bool = False


def _why_not_a_matrix(linear: nn.Linear) -> str | None:
    return None if linear.bias is None else "has a bias"


KNOWN: dict[type, Known] = {
    nn.Linear: Known(
        nn.Linear.forward, (), lambda linear: Matrix(linear.weight.detach()), _why_not_a_matrix
    ),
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
        and (is_known(module) or type(module).__module__.startswith(TOKENWISE_PACKAGES))
        for module in root.modules()
    )


def why_not_plain(module: nn.Module, like: Tensor) -> str | None:
    """Why this module, apart from its children, must be called for activations like these."""
    if not is_known(module):
        return f"is a {type(module).__name__} that the kernels do not know, or its class is patched"
    if is_hooked(module):
        return "is hooked"
    if is_patched(module):
        return "is placed on a device by hooks" if is_placed(module) else "has a patched forward"
    if is_compiled(module):
        return "is compiled"
    if any(type(value) is Tensor for value in (*vars(module).values(), *module.buffers(False))):
        return "holds tensors that are not parameters"
    for weight in module_contents(module)[1]:
        if type(weight) is not nn.Parameter:
            return "has weights that are sharded, quantised or not parameters"
        if weight.device != like.device:
            return "has weights that are offloaded or on another device"
        if not weight.is_contiguous():
            return "has weights that are not contiguous"
        if weight.dtype != like.dtype and not hasattr(type(module), "keeps_dtype"):
            return f"has {weight.dtype} weights among {like.dtype} activations"
    obstacle = KNOWN[type(module)].obstacle
    return None if obstacle is None else obstacle(module)


def view_of(module: nn.Module) -> object:
    view = KNOWN[type(module)].view
    return None if view is None else view(module)


def plain_matrix(module: nn.Module, like: Tensor) -> Matrix | None:
    """A linear layer's weights, if a kernel may stand in for it."""
    view = None if why_not_plain(module, like) else view_of(module)
    return view if isinstance(view, Matrix) else None


def fingerprint(*roots: nn.Module) -> list[object]:
    """Changes whenever a survey of these modules would go stale. Edits in place need no change."""
    marks: list[object] = []
    modules = list(roots)
    for module in modules:
        children, weights = module_contents(module)
        knows = is_known(module)
        marks += module, type(module), knows, len(children), vars(module).get("forward")
        marks += is_hooked(module), is_compiled(module)
        if knows:
            marks += map(vars(module).get, KNOWN[type(module)].settings)
            for weight in weights:
                is_real = type(weight) is nn.Parameter
                marks += (
                    (weight.data_ptr(), weight.shape, weight.stride(), weight.dtype)
                    if is_real
                    else (None,)
                )
        modules += children
    return marks


class Survey:
    """The plain modules under some roots, and views of their weights. It holds no copy of one."""

    def __init__(self, roots: dict[str, nn.Module], like: Tensor) -> None:
        self.device, self.dtype, self.like = like.device, like.dtype, like.new_empty(0)
        self.experience: object = None  # what generation has learnt about these very weights
        self.is_watched = not all(map(is_tokenwise, roots.values()))
        # What is the matter with the first module that is not plain.
        self.obstacle: str | None = None
        self.views: dict[nn.Module, object] = {}
        self.marks: dict[nn.Module, list[object]] = {}
        self.weights: list[Tensor] = []
        for name, root in roots.items():
            self._examine(name, root, like)
        self.addresses = [weight.data_ptr() for weight in self.weights]

    def _examine(self, name: str, module: nn.Module, like: Tensor) -> bool:
        if fault := why_not_plain(module, like):
            self.obstacle = self.obstacle or f"{name} {fault}"
        children = [
            self._examine(f"{name}.{key}", child, like) for key, child in module.named_children()
        ]
        if fault or not all(children):
            return False
        self.views[module] = view_of(module)
        self.weights += module_contents(module)[1]
        if self.is_watched:
            self.marks[module] = fingerprint(module)
        return True

    def is_plain(self, module: nn.Module) -> bool:
        """The module and all below it. A hook may have changed them since the survey."""
        if torch.compiler.is_compiling() or module not in self.views:
            return False
        return not self.is_watched or self.marks[module] == fingerprint(module)

    def has_moved(self) -> bool:
        """A callback or another thread can move weights, to shared memory for instance."""
        return self.addresses != [weight.data_ptr() for weight in self.weights]
