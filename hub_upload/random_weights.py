"""Random weights in the published shapes and layout, for tests and for benchmarks that need no
download."""

import json
from collections.abc import Iterator
from importlib.resources import files
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from ..configuration.configuration_common import Json
from ..modeling.checkpoint.layout import published_shapes
from ..modeling.moe.layout import FLOAT32_SUFFIXES
from .families import parse_config
from .shards import write_shards

PUBLISHED = files(f"{__package__.rpartition('.')[0]}.configuration") / "published"
SHAPES = sorted(path.name.removesuffix(".json") for path in PUBLISHED.iterdir())
NOISE = 1 << 22


def published_config(name: str, layers: int | None = None) -> Json:
    config = json.loads((PUBLISHED / f"{name}.json").read_bytes())
    if layers is not None:
        if not 0 < layers <= config["num_hidden_layers"]:
            raise ValueError(
                f"{name} has {config['num_hidden_layers']} layers, so it cannot be cut to {layers}"
            )
        config["num_hidden_layers"] = layers
        if "layer_types" in config:
            config["layer_types"] = config["layer_types"][:layers]
        if "moe_layer_end_index" in config:
            config["moe_layer_end_index"] = layers - 1
    return config


def draw(name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Norm weights that are not 1, and a router bias like the real one: dropping or rounding either
    shows."""
    count, device = prod(shape), generator.device
    # A large matrix repeats its noise, with a period that is prime to its width so that no two rows
    # agree.
    noise = torch.randn(min(count, NOISE - 3), generator=generator, device=device)
    if name.endswith("correction_bias"):
        noise = 40 + noise * (0.5 / shape[-1])
    else:
        noise = 1 + 0.2 * noise if len(shape) == 1 else noise * shape[-1] ** -0.5
    noise = noise if name.endswith(FLOAT32_SUFFIXES) else noise.bfloat16()
    return noise.repeat(-(-count // len(noise)))[:count].view(shape)


def random_tensors(
    config: Json, seed: int = 0, device: str = "cpu"
) -> Iterator[tuple[str, Tensor]]:
    generator = torch.Generator(device).manual_seed(seed)
    for name, shape in published_shapes(parse_config(config)).items():
        yield name, draw(name, shape, generator)


def write_random_checkpoint(
    config: Json, folder: Path, seed: int = 0, shard_bytes: int = 2 << 30
) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    write_shards(random_tensors(config, seed), folder, shard_bytes)
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    return folder
