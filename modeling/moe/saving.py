"""Saves experts that compressed-tensors has expanded, as it does at the first forward pass.

Saved as they are, with their scales beside them, stock would fail on them or apply the scales a
second time.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers import PreTrainedModel

from ..checkpoint.loading import save_as_expanded
from ..checkpoint.packing import as_scheme


@contextmanager
def readable_by_stock(model: PreTrainedModel) -> Iterator[None]:
    scheme = as_scheme(getattr(model.config, "quantization_config", None))
    if scheme.get("quantization_status") != "decompressed" or hasattr(model, "peft_config"):
        yield
        return
    groups = scheme["config_groups"].values()
    if scheme.get("kv_cache_scheme") or any(
        g.get("input_activations") or g.get("output_activations") for g in groups
    ):
        with _compressed_again(model):
            yield
    else:  # nothing is rounded any more, so this is an ordinary model
        model.hf_quantizer.remove_quantization_config(model)
        save_as_expanded(model)
        yield


@contextmanager
def _compressed_again(model: PreTrainedModel) -> Iterator[None]:
    weights = {
        name: weight for name, weight in model.named_parameters() if name.endswith(".weight")
    }
    model.hf_quantizer.compressor.compress_model(model)
    try:
        yield
    finally:
        model.hf_quantizer.compressor.decompress_model(model)
        for name, weight in weights.items():  # an optimiser may hold these
            model.get_submodule(name.removesuffix(".weight")).weight = weight
