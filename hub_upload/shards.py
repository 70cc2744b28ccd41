"""Writes tensors as safetensors shards, holding one shard in memory at a time."""

import json
from collections.abc import Iterable
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from ..modeling.checkpoint import INDEX, WEIGHTS


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, shard_bytes: int) -> None:
    written: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    total = filled = 0

    def flush() -> None:
        save_file(shard, folder / f"{len(written)}.part", {"format": "pt"})
        written.append(list(shard))
        shard.clear()

    for name, tensor in tensors:
        if shard and filled + tensor.nbytes > shard_bytes:
            flush()
            filled = 0
        shard[name] = tensor.contiguous()
        total, filled = total + tensor.nbytes, filled + tensor.nbytes
    flush()

    count = len(written)  # known only now, and part of every name
    files = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)] if count > 1 else [WEIGHTS]
    for i, file in enumerate(files):
        (folder / f"{i}.part").rename(folder / file)
    if count > 1:
        weight_map = {name: file for file, names in zip(files, written) for name in names}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")
