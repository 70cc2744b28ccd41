"""The models that a benchmark compares."""

from itertools import groupby
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from . import from_pretrained
from .hub_upload.families import causal_lm_class, parse_config
from .hub_upload.random_weights import SHAPES, published_config, random_tensors


def is_shape(model: str) -> bool:
    return model in SHAPES and not Path(model).exists()


def load_subject(
    model: str, layers: int | None, dtype: torch.dtype, device: torch.device
) -> PreTrainedModel:
    """A checkpoint, or a published shape with weights drawn on the device."""
    if not is_shape(model):
        depth = {} if layers is None else {"num_hidden_layers": layers}
        return from_pretrained(model, dtype=dtype, device_map=str(device), **depth)
    settings = published_config(model, layers)
    with torch.device("meta"):
        subject = causal_lm_class(settings)._from_config(parse_config(settings), dtype=dtype)
    subject.to_empty(device=device).eval().tie_weights()
    rope = subject.model.rotary_emb
    rope.inv_freq.copy_(rope.frequencies()[0])
    # A layer at a time: all would double the memory, and each expert alone would restack the rest.
    tensors = random_tensors(settings, device=str(device))
    for _, layer in groupby(tensors, key=lambda named: named[0].split(".")[:3]):
        subject.load_state_dict(dict(layer), strict=False)
    return subject


def stock_twin(model: PreTrainedModel, **options: object) -> PreTrainedModel | None:
    """transformers' own class over the same tensors; None if it cannot use them as they lie."""
    settings = {key: value for key, value in model.config.to_dict().items() if key != "auto_map"}
    with torch.device("meta"):
        twin = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**settings), dtype=model.dtype, **options
        )
    if twin.load_state_dict(model.state_dict(), strict=False, assign=True).missing_keys:
        return None
    twin.model.rotary_emb = type(twin.model.rotary_emb)(twin.config).to(model.device)
    twin.generation_config = model.generation_config
    return twin.eval()
