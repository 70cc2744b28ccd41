"""Capture itself, against a double of `torch.cuda` that has the faults of the real one."""

import gc
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from exaone_ernie.modeling.ops.cuda import graph as graph_module
from exaone_ernie.modeling.ops.cuda.graph import record_graph

DEVICE = torch.device("cuda", 0)


class Cuda:
    """As in torch 2.13: a dying graph frees its stream's workspace, and spoils a capture that is under way."""

    def __init__(self):
        self.capturing = self.workspace = None
        self.generator_is_claimed = False
        generator = SimpleNamespace(clone_state=lambda: False, graphsafe_set_state=self.set_generator)
        self.default_generators = [generator]
        self.Stream = self.current_stream = lambda *_: SimpleNamespace(wait_stream=lambda _: None)
        self.stream = self.device = nullcontext
        self.empty_cache = lambda: None
        self.CUDAGraph = lambda: Graph(self)

    def set_generator(self, is_claimed):
        self.generator_is_claimed = is_claimed

    def clear_workspaces(self):
        if self.workspace:
            self.workspace.is_freed = True
        self.workspace = None

    def matmul(self):
        self.workspace = self.workspace or SimpleNamespace(pool=self.capturing and id(self.capturing), is_freed=False)
        if self.capturing:
            self.capturing.workspace = self.workspace


class Graph:
    def __init__(self, cuda):
        self.cuda, self.workspace, self.is_spoilt = cuda, None, False

    def capture_begin(self, **_):
        self.cuda.capturing, self.cuda.generator_is_claimed = self, True

    def capture_end(self):
        self.cuda.capturing = None
        if self.is_spoilt:
            raise RuntimeError("operation failed due to a previous error during capture")
        self.cuda.generator_is_claimed = False

    def replay(self):
        assert not self.workspace or self.workspace.pool == id(self) or not self.workspace.is_freed

    def __del__(self):
        self.cuda.clear_workspaces()
        if self.cuda.capturing:
            self.cuda.capturing.is_spoilt = True


@pytest.fixture
def cuda(monkeypatch):
    cuda = Cuda()
    private = SimpleNamespace(_cuda_clearCublasWorkspaces=cuda.clear_workspaces)
    monkeypatch.setattr(graph_module, "torch", SimpleNamespace(cuda=cuda, _C=private))
    yield cuda
    graph_module._side_stream.cache_clear()


def test_a_graph_keeps_its_workspace_when_another_dies(cuda):
    replays = [record_graph(cuda.matmul, DEVICE) for _ in range(2)]
    del replays[1]
    replays[0]()
    assert cuda.workspace is None  # nor may later work use the graph's


def test_the_garbage_collector_waits_for_the_capture(cuda):
    held = [record_graph(cuda.matmul, DEVICE)]

    def run():
        if cuda.capturing:
            cycle = [held.pop()]
            cycle.append(cycle)
            del cycle
            return [[] for _ in range(10 * gc.get_threshold()[0])]

    assert record_graph(run, DEVICE)() and gc.isenabled()


def test_a_spoilt_capture_gives_the_random_generator_back(cuda):
    with pytest.raises(RuntimeError, match="during capture"):
        record_graph(lambda: Graph(cuda) and None, DEVICE)
    assert not cuda.generator_is_claimed and gc.isenabled()
