"""Tile sizes measured to beat the default ones. `benchmarks/gpu.py --tune` writes them."""

# Compute capability, tokens in a tile, and the matrix's rows, columns and bits.
TileKey = tuple[tuple[int, int], int, int, int, int]
# Rows and columns in a tile, warps and stages.
TUNED: dict[TileKey, tuple[int, int, int, int]] = {}
