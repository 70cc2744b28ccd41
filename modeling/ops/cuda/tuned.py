"""Tile sizes measured to beat the default ones. `benchmarks/gpu.py --tune` writes them."""

from typing import NamedTuple


class TileKey(NamedTuple):
    """One launch. `tokens` are those in a tile, and `rows` those of all its matrices."""

    capability: tuple[int, int]
    tokens: int
    rows: int
    columns: int
    bits: int


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int = 4
    stages: int = 3


TUNED: dict[TileKey, Tile] = {}
