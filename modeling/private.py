"""Every private name of torch, transformers, accelerate and PEFT that this code leans on.

Published code is frozen, while those libraries move on. So each `Feature` checks its names and
their parameters at first use. If one has gone, it steps down with one warning, or refuses.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import cached_property, wraps
from operator import attrgetter
from pathlib import Path
from types import MethodType, SimpleNamespace
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules
from transformers import Cache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

logger = transformers.logging.get_logger("transformers.exaone_ernie")
T = TypeVar("T", bound=Tensor)
Method = TypeVar("Method", bound=Callable[..., object])


class Feature:
    """Names on `owner()`: "name", or "name(first, second)" for a method that starts with those
    parameters."""

    def __init__(
        self, owner: Callable[[], object], *names: str, otherwise: str, refuses: bool = False
    ) -> None:
        self.owner, self.names, self.otherwise, self.refuses = owner, names, otherwise, refuses

    @cached_property
    def fault(self) -> str | None:
        owner = self.owner()
        changed = next((name for name in self.names if not _has(owner, name)), None)
        if changed is None:
            return None
        versions = f"torch {torch.__version__} with transformers {transformers.__version__}"
        fault = (
            f"{versions} has no {changed}, so {self.otherwise}. `exaone-ernie renew` may mend that"
        )
        if not self.refuses:
            logger.warning(f"exaone-ernie: {fault}")
        return fault

    def works(self) -> bool:
        return self.fault is None

    def require(self) -> None:
        if self.fault:
            raise RuntimeError(self.fault)

    def overrides(self, method: Method) -> Method:
        """For our version of one of the owner's methods, which gives way if the feature does not
        work."""

        @wraps(method)
        def call(*args: object, **kwargs: object) -> object:
            chosen = method if self.works() else getattr(self.owner(), method.__name__)
            return chosen(*args, **kwargs)

        return call  # type: ignore[return-value]


def _has(owner: object, entry: str) -> bool:
    name, _, listed = entry.removesuffix(")").partition("(")
    if not hasattr(owner, name):
        return False
    if not listed:
        return True
    wanted = listed.split(", ")
    parameters = [p for p in inspect.signature(getattr(owner, name)).parameters if p != "self"]
    return parameters[: len(wanted)] == wanted


def mentioned_by(function: Callable[..., object]) -> object:
    """An owner for names that exist only as a function's parameters, attributes or strings."""
    code = inspect.unwrap(function).__code__
    words = *code.co_varnames, *code.co_names, *code.co_consts
    return SimpleNamespace(**{word: None for word in words if isinstance(word, str)})


# These need no check.
HARMLESS = {
    "_old_forward": "accelerate's wrappers would count as the user's, which is only slower",
    "_hf_hook": "modules that accelerate has placed would be called, which is only slower",
    "_did_swap_in_out_features": "PEFT would compute a LoRA on stacked experts, only slower",
    "_cuda_clearCublasWorkspaces": "no CUDA graph would be captured, and the model would say so",
    "_to_copy": "deferred logits would be computed at their first cast",
    "_flash_attention_forward": "it is tried against SDPA at first use, like every kernel",
    "_commit_hash": "only versions of transformers that are already out have it",
    "_adapter_model_path": "another private key in its place is refused",
}


# torch

MODULE_STATE = Feature(
    nn.Module,
    "_modules",
    "_parameters",
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
    "_compiled_call_impl",
    otherwise="every module is called, in plain torch",
)
GLOBAL_HOOKS = Feature(
    lambda: torch_modules,
    "_global_forward_hooks",
    "_global_forward_pre_hooks",
    otherwise="every module is called, in plain torch",
)
TRANSFORMS = Feature(
    lambda: torch._C,
    "_len_torch_dispatch_stack",
    "_are_functorch_transforms_active",
    otherwise="every module is called, in plain torch",
)
FORWARD_MODE = Feature(
    lambda: torch.autograd.forward_ad,
    "_current_level",
    otherwise="every module is called, in plain torch",
)
DEFERRED_TENSORS = Feature(
    lambda: Tensor, "_make_wrapper_subclass", otherwise="the loss holds all of the logits"
)
CASTS = Feature(
    lambda: nn.Module,
    "_apply(fn, recurse)",
    otherwise="`.to()` would round float32 weights",
    refuses=True,
)


def sees_what_watches() -> bool:
    return all(f.works() for f in (MODULE_STATE, GLOBAL_HOOKS, TRANSFORMS, FORWARD_MODE))


def is_hooked(module: nn.Module) -> bool:
    if MODULE_STATE.fault or GLOBAL_HOOKS.fault:
        return True
    forward = module._forward_hooks or module._forward_pre_hooks
    backward = module._backward_hooks or module._backward_pre_hooks
    return bool(forward or backward) or _has_global_hooks()


def _has_global_hooks() -> bool:
    return bool(torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks)


def module_contents(module: nn.Module) -> tuple[list[nn.Module], list[nn.Parameter]]:
    """Its own children and parameters, several times sooner than torch lists them."""
    if MODULE_STATE.fault:
        return list(module.children()), list(module.parameters(recurse=False))
    children = [child for child in module._modules.values() if child is not None]
    return children, [weight for weight in module._parameters.values() if weight is not None]


def own_weights(modules: list[nn.Module]) -> list[nn.Parameter | None]:
    if MODULE_STATE.fault:
        return [weight for module in modules for weight in module.parameters(recurse=False)]
    return [weight for module in modules for weight in module._parameters.values()]


def module_marks(modules: list[nn.Module]) -> list[object]:
    """These change with the modules' children, and with `is_hooked` or `is_compiled` of any."""
    if MODULE_STATE.fault or GLOBAL_HOOKS.fault:
        return [child for module in modules for child in module.children()]
    hooks = attrgetter(
        "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    )
    return [
        _has_global_hooks(),
        *map(any, map(hooks, modules)),
        *map(attrgetter("_compiled_call_impl"), modules),
        *[child for module in modules for child in module._modules.values()],
    ]


def is_compiled(module: nn.Module) -> bool:
    return not MODULE_STATE.works() or module._compiled_call_impl is not None


def is_under_a_transform() -> bool:
    is_dispatched = torch._C._len_torch_dispatch_stack() > 0
    has_tangents = torch.autograd.forward_ad._current_level >= 0
    return is_dispatched or has_tangents or torch._C._are_functorch_transforms_active()


def tensor_without_memory(
    kind: type[T], shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> T:
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def is_placed(module: nn.Module) -> bool:
    """Its `forward` is the wrapper of accelerate or a parallel plan, and nobody else's."""
    wrapper = vars(module).get("forward")
    # Not `__module__`, which `functools.wraps` copies.
    origin = getattr(getattr(wrapper, "func", wrapper), "__globals__", {}).get("__name__", "")
    wrapped = vars(module).get("_old_forward", MethodType(type(module).forward, module))
    is_accelerates = origin == "accelerate.hooks" and "_old_forward" in vars(module)
    is_placer = is_accelerates or origin.startswith("transformers.distributed.")
    return is_placer and wrapped == MethodType(type(module).forward, module)


def only_moves_inputs(module: nn.Module, device: torch.device) -> bool:
    """accelerate's wrapper does nothing to this module but bring its inputs to `device`."""
    hook = vars(module).get("_hf_hook")
    if not is_placed(module) or hook is None or type(hook).__name__ != "AlignDevicesHook":
        return False
    target = device if hook.execution_device is None else hook.execution_device
    target = torch.device(device.type, target) if isinstance(target, int) else torch.device(target)
    return target == device and not (hook.offload or hook.io_same_device)


def is_lora_like_linear(layer: object) -> bool:
    """Older versions of PEFT take each matrix of a stack for its transpose."""
    return bool(getattr(layer, "_did_swap_in_out_features", False))


# transformers

MODEL_CLASS = Feature(
    lambda: PreTrainedModel,
    "_init_weights(module)",
    "_tied_weights_keys",
    "_keep_in_fp32_modules_strict",
    otherwise="the model would be loaded wrongly",
    refuses=True,
)
ABILITIES = Feature(
    lambda: PreTrainedModel,
    "_can_compile_fullgraph",
    "_can_record_outputs",
    "_can_set_attn_implementation",
    "_can_set_experts_implementation",
    "_fsdp_plan",
    "_no_split_modules",
    "_skip_keys_device_placement",
    "_supports_attention_backend",
    "_supports_flash_attn",
    "_supports_flex_attn",
    "_supports_sdpa",
    "_tp_plan",
    otherwise="it may refuse some ways to attend, compile or split the model",
)
CONFIG_READER = Feature(
    lambda: PreTrainedConfig,
    "_dict_from_json_file(json_file)",
    otherwise="config.json must be plain UTF-8",
)
OPTIONAL_FILES = Feature(
    lambda: mentioned_by(transformers.utils.hub.cached_files),
    "_raise_exceptions_for_missing_entries",
    otherwise="a missing file cannot be told from a failed download",
    refuses=True,
)
EXPERT_MODULES = Feature(
    lambda: PreTrainedModel,
    "_load_pretrained_model(model, state_dict, checkpoint_files, load_config)",
    otherwise="experts can be neither quantised nor left in their files",
    refuses=True,
)
RENAMINGS = Feature(
    lambda: mentioned_by(transformers.modeling_utils.revert_weight_conversion),
    "_weight_conversions",
    otherwise="tensors may be saved under other names than the published ones",
)
UNSAVED_KEYS = Feature(
    lambda: PreTrainedModel,
    "_keys_to_ignore_on_save",
    otherwise="expanded weights are saved with stale scales, and then refused",
)
ATTENTION_SETTING = Feature(
    PreTrainedConfig,
    "_attn_implementation",
    otherwise="the choice of attention is unknown",
    refuses=True,
)
FLASH_WITHOUT_PACKAGE = Feature(
    lambda: PreTrainedModel,
    "_check_and_adjust_attn_implementation(attn_implementation)",
    otherwise='attn_implementation="flash_attention_2" needs the flash-attn package',
)
STEP_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
DECODING = (
    "input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus, streamer"
)
PREFILL = "_prefill(input_ids, generation_config, model_kwargs, is_first_iteration)"
OWN_LOOP = Feature(
    lambda: GenerationMixin,
    f"_sample({DECODING}, model_kwargs)",
    PREFILL,
    *STEP_METHODS,
    otherwise="generate() runs on transformers' slower loop",
)
RIGHT_PADDING = Feature(
    lambda: GenerationMixin,
    "_prepare_position_ids_for_generation(inputs_tensor, model_kwargs)",
    PREFILL,
    otherwise="generate() takes padding only on the left",
    refuses=True,
)
ASSISTED = Feature(
    lambda: GenerationMixin,
    f"_assisted_decoding({DECODING}, inputs_tensor, assistant_model, assistant_tokenizer, "
    "tokenizer, model_kwargs)",
    "_get_candidate_generator(generation_config)",
    otherwise="drafts run as in transformers, and need an empty cache of the default kind",
)

# `past_key_values` became `cache`, in arguments and outputs alike.
CACHE = (
    "cache"
    if "cache" in {field.name for field in fields(CausalLMOutputWithPast)}
    else "past_key_values"
)


def check_model_interface() -> None:
    for feature in (MODEL_CLASS, ATTENTION_SETTING, CASTS):
        feature.require()
    for feature in (ABILITIES, CONFIG_READER):
        feature.works()


def optional_file(source: str, name: str, hub: Mapping[str, object]) -> Path | None:
    """A file of a folder or a Hub repo, by way of transformers' cache; None if there is no such
    file."""
    OPTIONAL_FILES.require()
    path = transformers.utils.cached_file(
        source, name, _raise_exceptions_for_missing_entries=False, **hub
    )
    return Path(path) if path else None


def adapter_found_by_auto_class(options: Mapping[str, object]) -> str | None:
    if unknown := [key for key in options if key.startswith("_") and key not in HARMLESS]:
        raise RuntimeError(
            f"transformers passed {unknown[0]}, which may name an adapter; use load_adapter()"
        )
    found = options.get("_adapter_model_path")
    return None if found is None else str(found)


def renamings_of(model: PreTrainedModel) -> list[object] | None:
    """Those of its latest load, which saving undoes. With None, it undoes those of its class."""
    return getattr(model, "_weight_conversions", None)


def set_renamings(model: PreTrainedModel, renamings: list[object] | None) -> None:
    if RENAMINGS.works():
        model._weight_conversions = renamings


def leave_out_of_saves(model: PreTrainedModel, names: set[str]) -> None:
    if UNSAVED_KEYS.works():
        model._keys_to_ignore_on_save = names


def attention_name(config: PreTrainedConfig) -> str:
    return (config._attn_implementation or "sdpa").removeprefix("paged|")


def pages_of(
    cache: Cache, layer: int, batch: Mapping[str, Any]
) -> tuple[Tensor, Tensor, Tensor] | None:
    """A global layer's keys and values [pages, tokens, heads, size], and the slots that the batch
    sees. None if this version of transformers does not show them."""
    allocator = getattr(cache, "layer_to_allocator", {}).get(layer)
    if not getattr(allocator, "supports_block_table", False) or allocator is None:
        return None
    read, written = batch["read_index"][allocator.index], batch["write_index"][allocator.index]
    keys, values = allocator.get_cache_for_block_table(layer)
    return keys, values, read if len(read) else written


def update_paged_cache(
    cache: Cache, k: Tensor, v: Tensor, layer: int, batch: Mapping[str, Any]
) -> tuple[Tensor, Tensor]:
    """Store [tokens, heads, size] keys and values, and return all that the batch sees, laid out
    alike."""
    k, v = k.transpose(0, 1)[None], v.transpose(0, 1)[None]
    if not hasattr(cache, "layer_to_allocator"):  # transformers 5.17
        return cache.update(
            k, v, layer, read_index=batch["read_index"], write_index=batch["write_index"]
        )
    k, v = cache.update(k, v, layer, kwargs=dict(batch))
    return k[0].transpose(0, 1), v[0].transpose(0, 1)
