"""Streams tensors out of and into safetensors shards, in little memory."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..modeling.checkpoint import INDEX, WEIGHTS
from ..modeling.placement import DTYPES

STORED_DTYPES = DTYPES | {"I64": torch.int64, "I32": torch.int32, "U8": torch.uint8, "BOOL": torch.bool}


def read_shard(path: Path) -> Iterator[tuple[str, Tensor]]:
    """One tensor at a time, in the file's order. Mapping the file would keep all its pages resident, and fails if it
    is larger than the machine's memory."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        start = file.tell()
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in STORED_DTYPES:
                raise ValueError(f"{name} is stored as {entry['dtype']}, which cannot be read")
            tensor = torch.empty(entry["shape"], dtype=STORED_DTYPES[entry["dtype"]])
            file.seek(start + entry["data_offsets"][0])
            if file.readinto(tensor.view(-1).view(torch.uint8).numpy().data) != tensor.nbytes:
                raise ValueError(f"{path.name} is truncated: it ends inside {name}")
            yield name, tensor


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
