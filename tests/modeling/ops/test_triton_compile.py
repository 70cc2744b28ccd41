import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
KERNELS = {"norm", "rotate_store", "gate", "route", "combine", "linear", "experts", "down", "adapters"}
SHARED_MEMORY = 99 << 10  # the most that sm_89, the smallest of the three, gives a program


@pytest.mark.parametrize("architecture", [pytest.param(80, marks=pytest.mark.slow), 89, 90])
def test_every_kernel_compiles_at_the_published_shapes_without_spills(architecture):
    command = [sys.executable, Path(__file__).parents[2] / "support" / "compile_kernels.py", str(architecture)]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    reports = json.loads(result.stdout.splitlines()[-1])
    assert {report["kernel"].removesuffix("_kernel") for report in reports} == KERNELS
    assert [
        report for report in reports if report["STACK"] or report["LOCAL"] or report["shared"] > SHARED_MEMORY
    ] == []
