"""Checks and times the CUDA path within a time limit, from a bare checkout, and writes the results as it goes.

Weights are random and drawn on the device. The parts run in order of importance, each in its own process, so a failure
leaves its traceback in the results and stops nothing else. What the limit cuts off is marked.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from checkout import ROOT

# isort: split
import torch

from common import RESULTS, Results
from exaone_ernie.subjects import load_subject
from gpu_parts import PARTS
from gpu_tuning import tune, write_table

SHAPES = ("ERNIE-4.5-0.3B-PT", "EXAONE-4.0-1.2B", "ERNIE-4.5-21B-A3B-PT", "EXAONE-4.0-32B")
# The most of the time that the tests, and then any one part, may take.
TESTS_SHARE, PART_SHARE = 0.3, 0.2
# Exactness needs room for a float32 copy. Tuning needs only enough layers to overflow the L2 cache.
DEPTHS = {"exactness": 4, "tuning": 8}
GRACE_SECONDS = 5
LOG_LINES = 500  # from each end


def output_of(command: list[str], seconds: float) -> tuple[list[str], int | None]:
    """The lines that the command printed, and its exit status. That is None if it had to be stopped."""
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", "HF_HUB_OFFLINE": "1"}
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job's children would ignore it
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, process_group=0)
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
            process.send_signal(signal.SIGINT)  # pytest then prints its failures, and a part where it stood
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # workers would hold on to the GPU's memory
            process.wait()
        output.seek(0)
        return output.read().splitlines(), status


def run(command: list[str], seconds: float) -> dict[str, object]:
    """The figures that the command printed within the time, how it ended, and its log if it did not end well."""
    if seconds < GRACE_SECONDS:
        return {"ending": "not started: out of time"}
    lines, status = output_of(command, seconds)
    figures = {key: value for line in lines if line.startswith('{"') for key, value in json.loads(line).items()}
    log = [line for line in lines if not line.startswith('{"')]
    if status == 0:
        return figures | {"ending": "done", "log": [line for line in log[:-1] if "exaone-ernie:" in line] + log[-1:]}
    has_failed = status is not None or any(line.startswith(("FAILED ", "ERROR ")) for line in log)
    if len(log) > 2 * LOG_LINES:  # the first fault often causes the later ones
        log[LOG_LINES:-LOG_LINES] = ["..."]
    return figures | {"ending": "failed" if has_failed else "cut off: out of time", "log": log}


def tests(selection: str) -> list[str]:
    workers = ["-n", "auto", "--maxprocesses=8"] if find_spec("xdist") else []
    options = ["-q", "-o", "addopts=", "-p", "no:cacheprovider", "--tb=short", "-k", selection, *workers]
    return [sys.executable, "-m", "pytest", *options, str(ROOT / "tests" / "modeling" / "test_gpu.py")]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tune", action="store_true", help="sweep tile sizes, and write the table that the kernels read"
    )
    parser.add_argument("--out", type=Path, help="default: gpu.json or gpu-tuning.json in benchmarks/results")
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--parts", nargs="+", choices=["tests", *PARTS], default=["tests", *PARTS])
    parser.add_argument("--tests", default="", metavar="EXPRESSION", help="as for pytest -k")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8, 32])
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--part", nargs=2, help=argparse.SUPPRESS)
    return parser.parse_args()


def run_part(part: str, shape: str, options: argparse.Namespace) -> None:
    model = load_subject(shape, options.layers or DEPTHS.get(part), torch.bfloat16, options.device)
    (tune if part == "tuning" else PARTS[part])(model, options)


def main() -> int:
    options = arguments()
    if options.part:
        with torch.no_grad():
            run_part(*options.part, options)
        return 0
    seconds = 60 * options.minutes
    deadline, parts = time.monotonic() + seconds, ["tuning"] if options.tune else options.parts
    results = Results(options.out or RESULTS / ("gpu-tuning.json" if options.tune else "gpu.json"), options.device)
    endings = []
    if "tests" in parts:
        results.add("tests", run(tests(options.tests), TESTS_SHARE * seconds))
        endings.append(results["tests"]["ending"])
    for part in (part for part in parts if part != "tests"):
        for done, shape in enumerate(options.shapes):
            left = deadline - time.monotonic()
            allowed = left / (len(options.shapes) - done) if options.tune else min(left, PART_SHARE * seconds)
            command = [sys.executable, __file__, *sys.argv[1:], "--part", part, shape]
            figures = run(command, allowed)
            results.add(f"{shape}: {part}", figures)
            endings.append(figures["ending"])
            if options.tune:
                write_table(figures)
    return int("failed" in endings)


if __name__ == "__main__":
    sys.exit(main())
