"""`benchmarks/gpu.py` gets one short stay on a GPU, so what it does around the measurements is tested here."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
ABSENT = ["accelerate", "bitsandbytes", "compressed_tensors", "hypothesis", "peft", "psutil", "trl", "xdist"]
# Only what a bare GPU machine has may be imported, and each process notes where its package came from.
BARE_MACHINE = f"""
import atexit, sys
from pathlib import Path

sys.modules.update(dict.fromkeys({ABSENT}))


@atexit.register
def note_origin():
    with open("origins", "a") as origins:
        print(sys.modules["exaone_ernie"].__path__[0], file=origins)
"""


def beside_the_script(code, *arguments):
    """In a process of its own, because importing the script changes the environment."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT / "benchmarks", stdout=subprocess.PIPE, check=True).stdout


def test_it_runs_from_a_bare_checkout_and_a_failure_stops_nothing_else(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BARE_MACHINE)
    environment = {"PYTHONPATH": str(tmp_path), "TMPDIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    shapes = ["ERNIE-4.5-0.3B-PT", "EXAONE-4.0-1.2B"]
    options = ["--device", "cpu", "--parts", "tests", "speed", "--shapes", *shapes, "--layers", "99", "--out", "out"]
    command = [sys.executable, ROOT / "benchmarks" / "gpu.py", *options]
    assert subprocess.run(command, env=os.environ | environment, cwd=tmp_path).returncode == 1
    results = json.loads((tmp_path / "out").read_bytes())
    assert results["tests"]["ending"] == "done"
    for part in (results[f"{shape}: speed"] for shape in shapes):
        assert part["ending"] == "failed" and "cannot be cut to 99" in part["log"][-1]
    origins = (tmp_path / "origins").read_text().splitlines()
    assert len(origins) == 4 and all(Path(origin).is_relative_to(tmp_path) for origin in origins)


def test_a_part_that_is_cut_off_leaves_its_figures_and_where_it_stood():
    stuck = """import time; print('{"decode": 7}'); time.sleep(600)"""
    code = "import gpu, json, sys; print(json.dumps(gpu.run([sys.executable, '-c', sys.argv[1]], gpu.GRACE_SECONDS)))"
    part = json.loads(beside_the_script(code, stuck))
    assert (part["decode"], part["ending"], part["log"][-1]) == (7, "cut off: out of time", "KeyboardInterrupt")


def test_only_changed_tiles_are_written_to_the_table(tmp_path):
    pytest.importorskip("triton")
    table = shutil.copy(ROOT / "modeling" / "ops" / "cuda" / "tuned.py", tmp_path)
    before, default = runpy.run_path(table)["TUNED"], [4, 512, 4, 3]
    figures = {
        "changed": {"key": [[1, 0], 1, 64, 32, 0], "tile": [8, 256, 2, 3], "before": default},
        "kept": {"key": [[1, 0], 1, 96, 32, 0], "tile": default, "before": default},
        "ending": "done",
    }
    code = "import gpu_tuning as t, json, pathlib, sys; t.TABLE = pathlib.Path(sys.argv[1])"
    beside_the_script(f"{code}; t.write_table(json.loads(sys.argv[2]))", table, json.dumps(figures))
    assert runpy.run_path(table)["TUNED"] == before | {((1, 0), 1, 64, 32, 0): (8, 256, 2, 3)}
