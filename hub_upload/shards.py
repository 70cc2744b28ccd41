"""Streams tensors out of and into safetensors shards, in little memory."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..modeling.checkpoint.files import INDEX, WEIGHTS


def read_shard(path: Path) -> Iterator[tuple[str, Tensor]]:
    """One tensor at a time, in the file's order."""
    # A mapped file would keep all its pages resident, and may be larger than the machine's memory.
    with safe_open(path, "pt", backend="pread") as file:
        for name in file.offset_keys():
            yield name, file.get_tensor(name)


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
    files = (
        [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
        if count > 1
        else [WEIGHTS]
    )
    for i, file in enumerate(files):
        (folder / f"{i}.part").rename(folder / file)
    if count > 1:
        weight_map = {name: file for file, names in zip(files, written) for name in names}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")
