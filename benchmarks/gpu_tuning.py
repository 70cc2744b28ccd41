"""Sweeps the tile sizes of the decode products, for `gpu.py --tune`."""

import runpy
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from checkout import ROOT
from exaone_ernie import measure
from exaone_ernie.hub_upload.families import parse_config
from exaone_ernie.hub_upload.random_weights import published_config
from exaone_ernie.modeling.ops.cuda import ops as cuda_ops
from exaone_ernie.modeling.ops.plain import Ops
from exaone_ernie.modeling.ops.weights import Matrix
from gpu_parts import report

TABLE = ROOT / "modeling" / "ops" / "cuda" / "tuned.py"
# For each of a tile's rows, columns, warps and stages, the values to try. One is varied at a time.
SINGLE_TOKEN = (1, 2, 4, 8, 16), (256, 512, 1024, 2048), (2, 4, 8), (3,)
SEVERAL_TOKENS = (16, 32, 64), (64, 128, 256, 512), (2, 4, 8), (2, 3, 5)
# More than any L2 cache, so that the weights come from memory, as they do in a model.
COLD_BYTES = 128 << 20
WORTHWHILE = 0.98


def launches_of(shape: str) -> list[tuple[list[int], int, bool]]:
    """The rows of each launch's matrices, their columns, and whether they are gate and up."""
    config = parse_config(published_config(shape))
    width, queries = config.hidden_size, config.num_attention_heads * config.head_size
    keys, inners = config.num_key_value_heads * config.head_size, [config.intermediate_size]
    if expert := getattr(config, "moe_intermediate_size", 0):
        inners = [expert, expert * config.moe_num_shared_experts]
    mlps = [launch for n in inners for launch in (([n, n], width, True), ([width], n, False))]
    return [
        *mlps,
        ([queries, keys, keys], width, False),
        ([width], queries, False),
        ([config.vocab_size], width, False),
    ]


def cost(product: Callable[..., torch.Tensor], copies: list[list[Matrix]]) -> float:
    """Seconds for one launch in a graph. Infinite if it does not fit the GPU, or is wrong."""
    ops, device = cuda_ops.CudaOps(), copies[0][0].data.device
    try:
        got, wanted = product(ops, copies[0]).float(), product(Ops(), copies[0]).float()
    except OutOfResources:
        return float("inf")
    if not (got - wanted).norm() < 0.02 * wanted.norm():
        return float("inf")
    replay = ops.capture(lambda ops: [product(ops, matrices) for matrices in copies][-1], device)
    return min(measure.seconds(lambda: (replay(), replay()), device) for _ in range(3)) / (2 * len(copies))


def sweep(key: Any, start: tuple[int, ...], time_it: Callable[[], float]) -> dict[str, Any]:
    def with_tile(tile: Any) -> float:
        cuda_ops.TUNED[key] = tile
        return time_it()

    best, costs = start, {start: with_tile(start)}
    for place, values in enumerate(SINGLE_TOKEN if key[1] == 1 else SEVERAL_TOKENS):
        tiles = [(*best[:place], value, *best[place + 1 :]) for value in values]
        costs |= {tile: with_tile(tile) for tile in tiles if tile not in costs}
        best = min(costs, key=lambda tile: costs[tile] * (WORTHWHILE if tile == start else 1))
    return {"key": [*key[0], *key[1:]], "tile": best, "microseconds": 1e6 * costs[best], "before": 1e6 * costs[start]}


def tune(shape: str, options: Namespace) -> None:
    draw = partial(torch.randn, device=options.device, dtype=torch.bfloat16)
    for tokens in options.batches:
        for heights, columns, is_gated in launches_of(shape):
            if tokens > 1 and len(heights) == 1:  # cuBLAS takes those
                continue
            count = -(-COLD_BYTES // (2 * sum(heights) * columns))
            copies, x = [[Matrix(draw(n, columns)) for n in heights] for _ in range(count)], draw(tokens, columns)

            def product(ops: Ops, matrices: list[Matrix], x: torch.Tensor = x, is_gated: bool = is_gated) -> Any:
                return ops.swiglu(x, *matrices) if is_gated else ops.linear(x, matrices)

            tiles = cuda_ops.tiling(tokens, copies[0][0], x.dtype)
            start = tuple(tiles[name] for name in ("BLOCK_N", "BLOCK_K", "num_warps", "num_stages"))
            found = sweep(cuda_ops.tile_key(tokens, copies[0][0]), start, partial(cost, product, copies))
            report(f"{tokens} by {columns} by {heights}", found)


def write_table(figures: dict[str, Any]) -> None:
    """Adds to the table, which keeps what other GPUs measured."""
    table = runpy.run_path(str(TABLE))["TUNED"]
    for found in figures.values():
        if isinstance(found, dict) and found["microseconds"] < found["before"]:
            table[tuple(found["key"][:2]), *found["key"][2:]] = tuple(found["tile"])
    entries = "".join(f"\n    {key}: {tile}," for key, tile in sorted(table.items()))
    head = TABLE.read_text(encoding="utf-8").partition(" = {")[0]
    TABLE.write_text(f"{head} = {{{entries}{chr(10) if entries else ''}}}\n", encoding="utf-8")
