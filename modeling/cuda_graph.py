"""Captures a function's launches as a CUDA graph."""

import threading
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

# A capture claims the default random generator, so another thread's sampling has to wait for it.
CAPTURE_LOCK = threading.Lock()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def record_graph(run: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(device)
    with CAPTURE_LOCK, torch.cuda.device(device):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run()  # compiling and cuBLAS's first use of a stream cannot be captured; the step is safe to repeat
            torch.cuda.empty_cache()  # frees dead graphs' memory, which the allocator cannot do during a capture
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                result = run()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)

    def replay() -> Tensor:
        with torch.cuda.device(device):
            graph.replay()
        return result

    return replay
