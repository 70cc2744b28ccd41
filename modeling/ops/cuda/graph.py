"""Captures a function's launches as a CUDA graph."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ..plain import CAPTURE_LOCK


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def record_graph(run: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(device)
    with CAPTURE_LOCK, torch.cuda.device(device):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            # Compiling and cuBLAS's first use of a stream cannot be captured; the step is safe to
            # repeat.
            run()
            # Frees dead graphs' memory, which the allocator cannot do during a capture.
            torch.cuda.empty_cache()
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
