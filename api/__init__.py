"""EXAONE 4.0 and ERNIE 4.5 for transformers: exact, fast, and with no change to your scripts."""

from pathlib import Path
from typing import Any

__all__ = ["from_pretrained"]


def from_pretrained(source: str | Path, **kwargs: Any) -> Any:
    """Load an official checkpoint, or any other of these architectures, as our causal language model.

    Takes the arguments of transformers' `from_pretrained`. No code from `source` is run.
    """
    # Imported here so that the command line starts without torch.
    from .hub_upload.families import causal_lm_class
    from .modeling.checkpoint import HUB_ARGUMENTS, Checkpoint

    checkpoint = Checkpoint(source, **{key: kwargs[key] for key in HUB_ARGUMENTS if key in kwargs})
    return causal_lm_class(checkpoint.config()).from_pretrained(source, **kwargs)
