"""Decode steps recorded once and replayed: as a CUDA graph on a GPU, as a list of kernel calls on a CPU."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers.utils import logging

from .cache_storage import Spares, Storage
from .context import Context, OwnContext
from .fused import Stack, run_stack
from .ops import Ops
from .spans import staged
from .weights import Matrix

logger = logging.get_logger("transformers.exaone_ernie")
MOST_QUERIES, MOST_TOKENS, MOST_GRAPHS = 16, 256, 8


class Graph:
    """One step over one storage. What changes between steps lives in tensors, which `replay` overwrites."""

    def __init__(self, ops: Ops, stack: Stack, x: Tensor, context: OwnContext, attention: str) -> None:
        self.x, self.stack = x.clone(), stack  # the recording holds only the addresses of the weights
        self.positions = context.positions_on(x.device)
        self.tables = {window: spans.on(x.device).whole for window, spans in context.spans.items()}
        self.run = ops.capture(lambda ops: run_stack(ops, stack, self.x, context, attention), x.device)

    def replay(self, x: Tensor, context: OwnContext) -> Tensor:
        self.x.copy_(x)
        self.positions.copy_(staged([context.positions], x.device), non_blocking=x.is_cuda)
        for window, table in self.tables.items():
            table.copy_(staged(context.spans[window].columns(), x.device), non_blocking=x.is_cuda)
        return self.run().clone()


class Runner:
    """Runs one stack of weights. Its graphs die with it, or with the storage they were recorded over."""

    def __init__(self, stack: Stack, make_ops: type[Ops]) -> None:
        self.stack, self.make_ops = stack, make_ops
        self.graphs: WeakKeyDictionary[Storage, dict[object, Graph]] = WeakKeyDictionary()
        self.spares = Spares(make_ops.spare_bytes, stack.frequencies.device)
        self.can_capture = make_ops is not Ops
        self._companion: Runner | None = None

    def companion(self, describe: Callable[[], Stack]) -> "Runner":
        """A runner for the multi-token head, which goes stale together with this one."""
        if self._companion is None:
            self._companion = Runner(describe(), self.make_ops)
        return self._companion

    def __del__(self) -> None:
        self.spares.close()

    def __call__(
        self,
        x: Tensor,
        context: Context,
        attention: str,
        depth: int | None = None,
        keep: Tensor | None = None,
        states: list[Tensor] | None = None,
        head: Matrix | None = None,
    ) -> Tensor:
        stack, x = self.stack._replace(blocks=self.stack.blocks[:depth], head=head), x.contiguous()
        if states is None and isinstance(context, OwnContext) and (graph := self._graph(stack, x, context, attention)):
            hidden = graph.replay(x, context)
            return hidden if keep is None else hidden[keep]
        return run_stack(self.make_ops(), stack, x, context, attention, keep, states)

    def _graph(self, stack: Stack, x: Tensor, context: OwnContext, attention: str) -> Graph | None:
        queries = next(iter(context.spans.values())).queries
        small = min(queries) == max(queries) <= MOST_QUERIES and len(x) <= MOST_TOKENS
        # SDPA takes the number of keys from Python, where a recording would freeze it.
        if not (self.can_capture and context.is_decoding and small and attention != "sdpa"):
            return None
        graphs = self.graphs.setdefault(context.storage, {})
        key: tuple[object, ...] = len(x), len(queries), len(stack.blocks), attention, torch.get_num_threads()
        key += (stack.head.addresses, stack.head.rows) if stack.head else ()
        graph = graphs.pop(key, None)
        if graph is None:
            try:
                with torch.inference_mode(False), torch.no_grad():  # later replays may be in either mode
                    graph = Graph(self.make_ops(), stack, x, context, attention)
            except torch.OutOfMemoryError:
                return None
            except RuntimeError as error:
                self.can_capture = False
                logger.warning(f"exaone-ernie: decode steps run without a graph, because recording one failed: {error}")
                return None
        graphs[key] = graph
        if len(graphs) > MOST_GRAPHS:
            del graphs[next(iter(graphs))]
        return graph
