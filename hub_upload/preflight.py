"""Refuses a checkpoint that cannot load, before its weights are downloaded or copied."""

from contextlib import suppress

from transformers import PreTrainedConfig
from transformers.quantizers import AutoQuantizationConfig

from ..configuration.configuration_common import Json
from ..modeling.checkpoint.contents import Contents, check_tensors
from ..modeling.checkpoint.files import WEIGHTS, Checkpoint, Stored
from ..modeling.checkpoint.packing import as_scheme, check_readable, quantised_names
from .families import parse_config
from .hub_errors import is_transient, response_of
from .source import Source

# Part of the name of a tensor that each method's checkpoints must hold.
MARKS = {
    "awq": (".qweight",),
    "gptq": (".qweight",),
    "bitsandbytes": (".absmax", ".SCB"),
    "fp8": (".weight_scale",),
}
# With these, the tensors that transformers reads are not the ones in the usual files.
OTHER_WEIGHTS = ("config", "gguf_file", "key_mapping", "state_dict", "variant")
# These say how to load the weights, and do not describe those that are stored.
NOT_OVERRIDES = ("dtype", "torch_dtype", "quantization_config")


def check_before_download(checkpoint: Checkpoint, arguments: Json) -> None:
    """For `from_pretrained(**arguments)`. The model checks its files again once they are here, so
    a Hub that will not list them is no reason to stop."""
    reads_other_files = any(arguments.get(key) for key in OTHER_WEIGHTS)
    if checkpoint.folder or reads_other_files or arguments.get("use_safetensors") is False:
        return
    source = Source(checkpoint.source, **checkpoint.pinned)
    try:
        _check_load(source, arguments)
    except Exception as error:
        is_hubs_fault = source.offline or is_transient(error) or response_of(error) is not None
        if not is_hubs_fault:
            raise


def _check_load(source: Source, arguments: Json) -> None:
    config = parse_config(source.config())
    for key, value in arguments.items():
        if key in vars(config) and key not in NOT_OVERRIDES:
            setattr(config, key, value)
    config.check()
    if getattr(config, "transformers_weights", None):
        return
    if (tensors := source.tensors()) is not None:
        check_tensors(config, tensors, check_shapes=not arguments.get("ignore_mismatched_sizes"))
    elif not any(name.endswith(".bin") for name in source.file_names()):
        raise ValueError(source.why_unreadable(WEIGHTS))


def check_weights(config: PreTrainedConfig, tensors: dict[str, Stored]) -> Contents:
    """For a new repo, which nobody loads before it is published."""
    if getattr(config, "quantization", None) or any(".switch_mlp." in name for name in tensors):
        raise ValueError(
            "the checkpoint is in MLX's format; use the one that it was converted from"
        )
    contents = check_tensors(config, tensors)
    scheme = getattr(config, "quantization_config", None)
    if scheme and not contents.packed:
        try:
            _check_scheme(scheme, tensors)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(
                f"config.json: `quantization_config` cannot be loaded: {error}"
            ) from None
    return contents


def _check_scheme(scheme: Json, tensors: dict[str, Stored]) -> None:
    check_readable(as_scheme(scheme), {})
    with suppress(ImportError):  # the machine that builds need not have the quantiser's package
        AutoQuantizationConfig.from_dict(dict(scheme))
    method = scheme.get("quant_method", "bitsandbytes")
    quantised = quantised_names(tensors)
    is_marked = any(mark in name for name in quantised for mark in MARKS.get(method, ("",)))
    if not is_marked and scheme.get("format") != "dense":
        raise ValueError(f"no tensor is stored as {method} stores them")
