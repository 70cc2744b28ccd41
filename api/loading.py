"""How the commands load a model and its tokenizer. They run none of its repo's code."""

import torch
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from . import from_pretrained
from .hub_upload.adapters import base_of
from .hub_upload.companions import VOCABULARIES
from .hub_upload.families import parse_config
from .modeling.checkpoint.files import Checkpoint
from .modeling.checkpoint.memory import HEADROOM


def device_map_for(checkpoint: Checkpoint, dtype: str = "auto") -> str:
    """One GPU if the weights fit it. "auto" would spread them over all, which only adds hops."""
    if torch.cuda.device_count() < 2:
        return "auto"
    free = [torch.cuda.mem_get_info(index)[0] for index in range(torch.cuda.device_count())]
    tensors = (base_of(checkpoint).tensors() or {}).values()
    is_widened = dtype == "float32"
    size = sum(t.nbytes * (2 if is_widened and t.dtype.endswith("16") else 1) for t in tensors)
    return f"cuda:{free.index(max(free))}" if 0 < size <= (1 - HEADROOM) * max(free) else "auto"


def load_model(checkpoint: Checkpoint, dtype: str, device: str | None) -> PreTrainedModel:
    # From the commit that the tokenizer came from.
    is_whole = base_of(checkpoint) is checkpoint
    revision = checkpoint.revision if is_whole else checkpoint.hub.get("revision")
    device_map = device or device_map_for(checkpoint, dtype)
    return from_pretrained(checkpoint.source, revision=revision, dtype=dtype, device_map=device_map)


def load_tokenizer(checkpoint: Checkpoint) -> PreTrainedTokenizerBase:
    """Before the weights, so that a model without one is refused at once."""
    base = base_of(checkpoint)
    config = parse_config(base.config())
    owner = next(filter(has_tokenizer, (checkpoint, base)), None)  # an adapter may use its base's
    if owner is None:
        raise ValueError(f"{checkpoint.source} has no tokenizer")
    return AutoTokenizer.from_pretrained(
        owner.source, config=config, trust_remote_code=False, **owner.pinned
    )


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    return any(map(checkpoint.at_hand, VOCABULARIES)) or any(
        map(checkpoint.fetch, sorted(VOCABULARIES))
    )
