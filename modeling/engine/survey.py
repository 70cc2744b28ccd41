"""Finds a model's plain modules, and notices when that finding goes stale."""

from itertools import repeat
from operator import attrgetter

import torch
from torch import Tensor, nn

from ..ops.weights import Matrix
from ..private import module_marks, own_weights
from .lora import is_lora, lora_settings
from .modules import (
    KNOWN,
    OTHER_REMEDY,
    REMEDIES,
    contents_of,
    is_known,
    is_tokenwise,
    view_of,
    why_not_plain,
)


class Fingerprint:
    """Of all that a survey of these modules rests on. Edits in place need not change it.

    It is read at every call, so it is read in bulk. Unless it `is_whole`, it does not look into
    lists of experts, which are thousands of modules.
    """

    def __init__(self, *roots: nn.Module, is_whole: bool = True) -> None:
        self.modules = list(roots)
        for module in self.modules:
            if is_whole or not isinstance(module, nn.ModuleList):
                self.modules += contents_of(module)[0]
        self.kinds = list(set(map(type, self.modules)))
        self.known = list(filter(is_known, self.modules))
        self.loras = [module for module in self.modules if is_lora(module)]
        self.settings = [(vars(m), name) for m in self.known for name in KNOWN[type(m)].settings]
        self.marks = self._read()

    def holds(self) -> bool:
        return self._read() == self.marks

    def _read(self) -> list[object]:
        held = own_weights(self.known) + [w for m in self.loras for w in contents_of(m)[1]]
        weights = [weight for weight in held if type(weight) is nn.Parameter]
        return [
            *map(type, self.modules),
            *map(attrgetter("forward"), self.kinds),
            *map(dict.get, map(vars, self.modules), repeat("forward")),
            *module_marks(self.modules),
            *(state.get(name) for state, name in self.settings),
            *map(lora_settings, self.loras),
            *map(type, held),
            *map(Tensor.data_ptr, weights),
            *map(Tensor.stride, weights),
            *map(attrgetter("shape", "dtype"), weights),
        ]


class Survey:
    """The plain modules under some roots, and views of their weights. It holds no copy of one.

    Each root is taken to run on the device of its weights.
    """

    def __init__(self, roots: dict[str, nn.Module], like: Tensor) -> None:
        self.dtype, self.like = like.dtype, like.new_empty(0)
        self.roots = list(roots.values())
        self.is_watched = not all(map(is_tokenwise, self.roots))
        # What is the matter with the first module that is not plain, and what would mend it.
        self.obstacle: str | None = None
        self.remedy = OTHER_REMEDY
        self.views: dict[nn.Module, object] = {}
        self.marks: dict[nn.Module, Fingerprint] = {}
        self.weights: list[Tensor] = []
        self.devices: list[torch.device] = []
        for name, root in roots.items():
            devices = (w.device for w in root.parameters() if w.device.type == like.device.type)
            like = like.new_empty(0, device=next(devices, like.device))
            self.devices.append(like.device)
            self._examine(name, root, like)
        self.addresses = list(map(Tensor.data_ptr, self.weights))
        self.whole = Fingerprint(*self.roots)
        self.outline = Fingerprint(*self.roots, is_whole=False)
        outer = (module for module in self.outline.modules if module in self.views)
        self.outer_weights = [weight for module in outer for weight in contents_of(module)[1]]
        self.outer_addresses = list(map(Tensor.data_ptr, self.outer_weights))
        self.call: object = None

    def _examine(self, name: str, module: nn.Module, like: Tensor) -> bool:
        fault = why_not_plain(module, like)
        if fault and not self.obstacle:
            self.obstacle, self.remedy = f"{name} {fault}", REMEDIES.get(fault, OTHER_REMEDY)
        children, weights = contents_of(module)
        names = {child: key for key, child in module.named_children()}
        verdicts = [self._examine(f"{name}.{names[child]}", child, like) for child in children]
        if fault or not all(verdicts):
            return False
        self.views[module] = view_of(module)
        self.weights += weights
        if self.is_watched:
            self.marks[module] = Fingerprint(module, is_whole=False)
        return True

    def is_of(self, roots: list[nn.Module], like: Tensor, call: object) -> bool:
        """Whether it still holds. Within one `call`, single experts are looked at only once."""
        if (roots, like.device, like.dtype) != (self.roots, self.like.device, self.dtype):
            return False
        if call is not None and call is self.call:
            has_lists = len(self.outline.modules) < len(self.whole.modules)
            return self.outline.holds() and not (has_lists and self.has_moved())
        if not self.whole.holds():
            return False
        self.call = call
        return True

    @property
    def matrices(self) -> dict[int, Tensor]:
        """By address, and without their adapters."""
        views = (view for view in self.views.values() if isinstance(view, Matrix))
        return {view.data.data_ptr(): view.data for view in views}

    def is_plain(self, module: nn.Module) -> bool:
        """The module and all below it. A hook may have changed them since the survey."""
        if torch.compiler.is_compiling() or module not in self.views:
            return False
        return not self.is_watched or self.marks[module].holds()

    def has_moved(self, is_whole: bool = True) -> bool:
        """A callback can move any weight, to shared memory for instance. Another thread moves a
        whole model, which shows without a look at its thousands of experts."""
        if not is_whole:
            return self.outer_addresses != list(map(Tensor.data_ptr, self.outer_weights))
        return self.addresses != list(map(Tensor.data_ptr, self.weights))
