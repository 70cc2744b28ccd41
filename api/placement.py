"""Where the commands put a model."""

import torch

from .hub_upload.adapters import base_of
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
