"""PEFT adapters: which weights transformers applies one to, and whether it can travel with them."""

from pathlib import Path

from transformers.utils import is_peft_available

from ..configuration.configuration_common import Json, read_json
from ..modeling.checkpoint.files import ADAPTER_CONFIG, CONFIG, Checkpoint
from .companions import check_link
from .source import Source

ADAPTER_WEIGHTS = "adapter_model.safetensors"
BASE = "base_model_name_or_path"
MERGE = "save the result of merge_and_unload() first"


def adapter_settings(checkpoint: Checkpoint) -> Json | None:
    path = checkpoint.fetch(ADAPTER_CONFIG)
    return read_json(path) if path else None


def require_peft(checkpoint: Checkpoint) -> None:
    """Without it, transformers passes over an adapter in silence."""
    if not is_peft_available():
        raise ImportError(
            f"{checkpoint.source} holds an adapter ({ADAPTER_CONFIG}); run `pip install peft`"
        )


def base_of(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint whose weights transformers loads, when it is asked for this one."""
    if (adapter := adapter_settings(checkpoint)) is None:
        return checkpoint
    require_peft(checkpoint)
    if _uses_own_weights(checkpoint, adapter):
        return checkpoint
    if not adapter.get(BASE):
        raise ValueError(f"{ADAPTER_CONFIG} of {checkpoint.source} has no `{BASE}`")
    return Checkpoint(adapter[BASE], **checkpoint.hub | {"revision": None, "subfolder": ""})


def _uses_own_weights(checkpoint: Checkpoint, adapter: Json) -> bool:
    """On the Hub, transformers goes to the base that the adapter names, whatever lies beside it."""
    return Path(checkpoint.source, CONFIG).exists() or adapter.get(BASE) == checkpoint.source


def adapter_beside_weights(source: Source) -> Json | None:
    """The adapter's settings, if there is one. Refuses one that would not work in a new repo."""
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        check_link(source, name)
    if (adapter := adapter_settings(source)) is None:
        return None
    if not _uses_own_weights(source, adapter):
        fault = f"makes transformers load {adapter.get(BASE)}, not the weights beside it"
    elif "num_virtual_tokens" in adapter:
        fault = "is for learned prompts, which transformers cannot apply"
    elif not adapter.get("peft_type"):
        fault = "has no `peft_type`"
    elif source.header(ADAPTER_WEIGHTS) is None:
        fault = f"has no {ADAPTER_WEIGHTS} beside it"
    else:
        return adapter
    raise ValueError(f"{ADAPTER_CONFIG} of {source.source} {fault}; remove it, or {MERGE}")
