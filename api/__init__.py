"""EXAONE 4.0 and ERNIE 4.5 for transformers: exact, fast, and with no change to your scripts."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from .configuration.version import __version__

if TYPE_CHECKING:
    from transformers import PreTrainedModel

__all__ = ["__version__", "from_pretrained"]


def from_pretrained(source: str | Path, **kwargs: Any) -> "PreTrainedModel":
    """Load an official checkpoint, a fine-tune or a PEFT adapter of one as our causal language
    model.

    Takes the arguments of transformers' `from_pretrained`. No code from `source` is run.
    """
    # Imported here so that the command line starts without torch.
    from .hub_upload.adapters import base_of
    from .hub_upload.families import causal_lm_class
    from .hub_upload.preflight import check_before_download
    from .modeling.checkpoint.files import HUB_ARGUMENTS, Checkpoint

    checkpoint = Checkpoint(source, **{key: kwargs[key] for key in HUB_ARGUMENTS if key in kwargs})
    base = base_of(checkpoint)
    if base is checkpoint:  # transformers would look for an adapter's commit in its base too
        kwargs |= checkpoint.pinned
        check_before_download(checkpoint, kwargs)
    return causal_lm_class(base.config()).from_pretrained(source, **kwargs)
