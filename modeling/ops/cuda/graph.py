"""Captures a function's launches as a CUDA graph."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from ..plain import CAPTURE_LOCK


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def clear_blas_workspaces() -> None:
    try:
        torch._C._cuda_clearCublasWorkspaces()
    except AttributeError:
        raise RuntimeError("this version of torch cannot give a graph its own workspace") from None


@contextmanager
def _undisturbed(device: torch.device) -> Iterator[None]:
    """cuBLAS's workspace must come from the graph's own memory: the stream's is freed whenever any
    graph dies. And a graph that the garbage collector destroys meanwhile would spoil the capture.
    """
    was_collecting, generator = gc.isenabled(), torch.cuda.default_generators[device.index or 0]
    state = generator.clone_state()
    clear_blas_workspaces()
    gc.disable()
    try:
        yield
    except BaseException:
        generator.graphsafe_set_state(state)  # a failed capture does not give the generator back
        raise
    finally:
        if was_collecting:
            gc.enable()
        clear_blas_workspaces()


def record_graph(run: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(device)
    with CAPTURE_LOCK, torch.cuda.device(device):
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                run()  # compiling cannot be captured; the step is safe to repeat
                # Frees dead graphs' memory, which the allocator cannot do during a capture.
                torch.cuda.empty_cache()
                with _undisturbed(device):
                    graph.capture_begin(capture_error_mode="thread_local")
                    try:
                        result = run()
                    finally:
                        graph.capture_end()
        finally:
            torch.cuda.current_stream().wait_stream(stream)

    def replay() -> Tensor:
        with torch.cuda.device(device):
            graph.replay()
        return result

    return replay
