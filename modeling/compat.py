"""What differs between the versions of transformers that we support."""

from dataclasses import fields
from typing import Any

from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

# `past_key_values` became `cache`, in arguments and outputs alike.
CACHE = "cache" if "cache" in {field.name for field in fields(CausalLMOutputWithPast)} else "past_key_values"


def update_paged_cache(cache: Any, k: Tensor, v: Tensor, layer: int, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Store [tokens, heads, size] keys and values, and return all that the batch sees, laid out the same way."""
    k, v = k.transpose(0, 1)[None], v.transpose(0, 1)[None]
    if not hasattr(cache, "layer_to_allocator"):
        return cache.update(k, v, layer, read_index=batch["read_index"], write_index=batch["write_index"])
    k, v = cache.update(k, v, layer, kwargs=dict(batch))
    return k[0].transpose(0, 1), v[0].transpose(0, 1)
