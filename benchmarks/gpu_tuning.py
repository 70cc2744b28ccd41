"""Sweeps the tile sizes of the decode products, for `gpu.py --tune`.

A tile is judged by the model's whole recorded step, so its kernel runs as it will for users: with its folded norm, its
experts, and weights that come from memory.
"""

from argparse import Namespace
from collections.abc import Hashable
from typing import Any
from unittest.mock import patch

from checkout import ROOT
from exaone_ernie import measure
from exaone_ernie.bench import random_prompt
from exaone_ernie.modeling.engine.engine import Engine
from exaone_ernie.modeling.ops.cuda import ops as cuda_ops
from exaone_ernie.modeling.ops.cuda.tuned import TUNED, Tile, TileKey
from gpu_parts import report

TABLE = ROOT / "modeling" / "ops" / "cuda" / "tuned.py"
# The values to try. One field of the tile is varied at a time.
SINGLE_TOKEN = {"rows": (1, 2, 4, 8, 16), "columns": (256, 512, 1024, 2048), "warps": (2, 4, 8)}
SEVERAL_TOKENS = {"rows": (16, 32, 64), "columns": (64, 128, 256, 512), "warps": (2, 4, 8), "stages": (2, 3, 5)}
ROUNDS, ROUND_SECONDS = 8, 0.02
WORTHWHILE = 0.997  # of the whole step, in which one launch is a small part


class Forgetful(set[Hashable]):
    """As an engine's `passed`, it has every launch compared with plain torch, not just the first of its kind."""

    def add(self, passed: Hashable) -> None:
        pass


class Step:
    """A decode step, recorded with the tiles that are in the table now. Raises if one is wrong or too large."""

    def __init__(self, model: Any, batch: int) -> None:
        self.engine = model.model.engine = Engine("triton")
        self.engine.passed, self.device = Forgetful(), model.device
        options = {"max_new_tokens": 2, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        with patch.object(cuda_ops, "tile_for", wraps=cuda_ops.tile_for) as asked:
            # The output holds the cache that the replays write to.
            self.output = model.generate(random_prompt(model, batch, 1), return_dict_in_generate=True, **options)
        self.keys: list[TileKey] = list(dict.fromkeys(call.args[0] for call in asked.call_args_list))
        stretches = self.engine.surveys["model"][1].by_storage.values()
        self.recordings = [found for shelves in stretches for shelf in shelves.values() for found in shelf.values()]
        if len(self.recordings) != 1:
            raise RuntimeError(f"the step is in {len(self.recordings)} recordings, not in one")
        self.repeats = 1
        self.repeats += int(ROUND_SECONDS / self.seconds())

    def seconds(self) -> float:
        replay = self.recordings[0].run
        return measure.seconds(lambda: [replay() for _ in range(self.repeats)], self.device) / self.repeats


def sweep(model: Any, batch: int, key: TileKey, best: Step) -> Step:
    """Leaves the best tile for `key` in the table, and returns the step that has it."""
    start = tile = cuda_ops.tile_for(key)
    refused = {}
    for field, values in (SINGLE_TOKEN if key.tokens == 1 else SEVERAL_TOKENS).items():
        for rival in [tile._replace(**{field: value}) for value in values if value != getattr(tile, field)]:
            TUNED[key] = rival
            try:
                step = Step(model, batch)
            except RuntimeError as error:
                refused[str(rival)] = str(error)[:300]
                continue
            # It must win every round, or the luckiest of many equal tiles would be written down.
            if all(step.seconds() < WORTHWHILE * best.seconds() for _ in range(ROUNDS)):
                tile, best = rival, step
    TUNED[key] = tile
    report(str(key), {"key": key, "tile": tile, "before": start, "refused": refused})
    return best


def tune(model: Any, options: Namespace) -> None:
    swept = set[TileKey]()
    for batch in options.batches:
        first = best = Step(model, batch)
        for key in [key for key in first.keys if key not in swept]:
            best = sweep(model, batch, key, best)
            swept.add(key)
        times = measure.interleaved({"before": first.seconds, "after": best.seconds}, ROUNDS)
        report(f"microseconds a step, batch {batch}", {when: 1e6 * seconds for when, seconds in times.items()})


def write_table(figures: dict[str, Any]) -> None:
    """Adds to the table, which keeps what other GPUs and shapes measured."""
    for found in figures.values():
        if isinstance(found, dict) and "tile" in found and found["tile"] != found["before"]:
            capability, *sizes = found["key"]
            TUNED[TileKey(tuple(capability), *sizes)] = Tile(*found["tile"])
    entries = [f"    TileKey{tuple(key)}: Tile{tuple(tile)},\n" for key, tile in sorted(TUNED.items())]
    head = TABLE.read_text(encoding="utf-8").partition(" = {")[0]
    if entries:
        TABLE.write_text(f"{head} = {{\n{''.join(entries)}}}\n", encoding="utf-8")
