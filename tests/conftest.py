import gc
import json
import os
import sys
import tempfile
from contextlib import suppress

# Before transformers is imported: remote code loaded by the tests stays out of the user's cache.
os.environ.setdefault("HF_MODULES_CACHE", (MODULES := tempfile.TemporaryDirectory(prefix="exaone-ernie-")).name)

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is imported, which transformers does

from doubles import FlashPackage, torch_flash
from tiny import tiny_config

from exaone_ernie.hub_upload.random_weights import write_random_checkpoint
from exaone_ernie.hub_upload.stand_in import write_stand_in

with suppress(ImportError):  # the gpu tests do without it
    from hypothesis import HealthCheck, settings

    quiet = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    settings.register_profile("quick", max_examples=25, derandomize=True, **quiet)
    settings.load_profile("quick")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already fill the cores


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports leaks at exit


@pytest.fixture(scope="module", autouse=True)
def quick_garbage_collection():
    """Loading, verifying and batching all collect garbage. Each time would walk everything ever imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(name, **config)` is a folder of random weights, shared between tests: do not change it."""
    folders = {}

    def make(name, seed=0, shard_bytes=1 << 30, **overrides):
        key = json.dumps([name, seed, shard_bytes, overrides])
        if key not in folders:
            folder = tmp_path_factory.mktemp("checkpoint") / name
            folders[key] = write_random_checkpoint(tiny_config(name, **overrides), folder, seed, shard_bytes)
        return folders[key]

    return make


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def small_buckets(monkeypatch):
    """Caches that grow and wrap, and prompts that split into chunks, within a few tokens."""
    monkeypatch.setattr("exaone_ernie.modeling.cache.storage.SMALLEST_BUCKET", 4)
    monkeypatch.setattr("exaone_ernie.modeling.ops.plain.Ops.prefill_chunk", 13)


@pytest.fixture
def without_numba(monkeypatch):
    """Each copy of the kernels would be compiled anew. A copy remembers that it found no Numba, so it goes too."""
    before = set(sys.modules)
    monkeypatch.setitem(sys.modules, "numba", None)
    yield
    for name in sys.modules.keys() - before:
        if name.startswith("transformers_modules."):
            del sys.modules[name]


@pytest.fixture
def said(monkeypatch):
    """What the models have logged."""
    messages = []
    monkeypatch.setattr("exaone_ernie.modeling.engine.engine.logger.warning", messages.append)
    return messages


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """The trained stand-in, shared between tests: do not change it."""
    return write_stand_in(tmp_path_factory.mktemp("stand-in") / "stand-in")


@pytest.fixture(params=["torch", "package"])
def flash(request, monkeypatch):
    """FlashAttention on the CPU, through each of its two interfaces. The value lists the calls."""

    def why_no_flash(device, dtype, head_size):
        return "FlashAttention needs float16 or bfloat16" if dtype == torch.float32 else None

    calls = []
    package = FlashPackage(calls) if request.param == "package" else None
    monkeypatch.setattr("exaone_ernie.modeling.ops.flash.flash_package", lambda: package)
    monkeypatch.setattr("exaone_ernie.modeling.engine.engine.why_no_flash", why_no_flash)
    with torch_flash(calls):
        yield calls
