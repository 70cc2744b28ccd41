"""What the benchmarks share: random checkpoints kept between runs, and a file of results."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from llvmlite.binding import get_host_cpu_name

from exaone_ernie.hub_upload.build import new_folder
from exaone_ernie.hub_upload.quantize import quantize
from exaone_ernie.hub_upload.random_weights import published_config, write_random_checkpoint
from exaone_ernie.measure import describe

CPU = torch.device("cpu")
SHAPES = {
    "ERNIE 0.3B": ("ERNIE-4.5-0.3B-PT", None),
    "EXAONE 1.2B": ("EXAONE-4.0-1.2B", None),
    "ERNIE 21B, 4 layers": ("ERNIE-4.5-21B-A3B-PT", 4),
}
RESULTS = Path(__file__).with_name("results")
transformers.logging.disable_progress_bar()


def parser(description: str | None, name: str) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("work", type=Path, help="a folder for random checkpoints, which later runs reuse")
    options.add_argument("--out", type=Path, default=RESULTS / f"{name}.json", help="default: %(default)s")
    options.add_argument("--rounds", type=int, default=5)
    return options


def checkpoint(work: Path, name: str, layers: int | None = None, bits: int = 0, **settings: Any) -> Path:
    folder = work / "-".join(map(str, filter(None, (name, layers, bits and f"{bits}bit", settings and "narrow"))))
    if not folder.exists() and bits:
        quantize(checkpoint(work, name, layers), folder, bits, fast=True)
    elif not folder.exists():
        with new_folder(folder) as staging:
            write_random_checkpoint(published_config(name, layers) | settings, staging)
    return folder


def generation(device: torch.device) -> str:
    """A virtual machine's processor has one name for several generations."""
    return f", {get_host_cpu_name()}, {torch.backends.cpu.get_cpu_capability()}" if device.type == "cpu" else ""


class Results(dict[str, Any]):
    """Printed and written as they come. Earlier cases stay if they come from the same hardware and versions."""

    def __init__(self, path: Path, device: torch.device = CPU) -> None:
        super().__init__(
            hardware=describe(device) + generation(device),
            torch=torch.__version__,
            transformers=transformers.__version__,
        )
        self.path = path
        earlier = json.loads(path.read_bytes()) if path.exists() else {}
        if all(earlier.get(key) == value for key, value in self.items()):
            self.update(earlier)

    def add(self, case: str, figures: dict[str, Any]) -> None:
        self[case] = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.4g}"))
        print(case, self[case], flush=True)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(self, indent=1) + "\n", encoding="utf-8")
