"""Decode steps are recorded once and replayed: as a CUDA graph, or as a list of CPU calls."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..cache.context import Context, StoredContext
from ..cache.storage import Spares, Storage
from ..ops.plain import Ops
from ..ops.spans import staged
from .checks import CheckedOps, compare
from .step import Records

MOST_QUERIES, MOST_TOKENS, MOST_RECORDINGS = 16, 256, 20
MOST_FAILURES = 3
# A pass over the hidden states and their angles, which fills the records.
Compute = Callable[[CheckedOps, Tensor, Tensor, Records], Tensor]


class Inputs(NamedTuple):
    x: Tensor
    angles: Tensor
    context: StoredContext
    records: Records


class Recording:
    """One step over one storage.

    What changes between steps lives in tensors that are overwritten.
    """

    def __init__(self, ops: Ops, compute: Compute, inputs: Inputs) -> None:
        x, angles = self.x, self.angles = inputs.x.clone(), inputs.angles.clone()
        records: Records = {name: {} for name in inputs.records}
        self.tables = {w: spans.on(x.device).whole for w, spans in inputs.context.spans.items()}
        self.run = ops.capture(lambda ops: compute(CheckedOps(ops), x, angles, records), x.device)
        self.records, self.addresses = records, _addresses(inputs.context.storage)

    def replay(self, inputs: Inputs) -> Tensor:
        self.x.copy_(inputs.x)
        self.angles.copy_(inputs.angles)
        for window, table in self.tables.items():
            columns = inputs.context.spans[window].columns()
            table.copy_(staged(columns, table.device), non_blocking=table.is_cuda)
        out = self.run().clone()
        for name, tensors in self.records.items():
            inputs.records[name] |= {index: tensor.clone() for index, tensor in tensors.items()}
        return out


Shelf = dict[Hashable, Recording]  # those of one stretch, the least recently used first


def _addresses(storage: Storage) -> list[int]:
    return [buffer.data_ptr() for buffer in storage.tensors]


class Recordings:
    """Those of one survey. They die with it, or with the storage that they were recorded over."""

    def __init__(
        self, make_ops: type[Ops], device: torch.device, say: Callable[[str], None]
    ) -> None:
        self.make_ops, self.device, self.say = make_ops, device, say
        self.by_storage: WeakKeyDictionary[Storage, dict[Hashable, Shelf]] = WeakKeyDictionary()
        self.rehearsed: set[Hashable] = set()
        self.spares = Spares(make_ops.spare_bytes, device)
        self.failures = 0  # in a row

    def __del__(self) -> None:
        self.spares.close()

    @property
    def works(self) -> bool:
        return self.failures < MOST_FAILURES

    def another(self) -> "Recordings":
        """For the same layers on other ops."""
        return Recordings(self.make_ops, self.device, self.say)

    def suits(self, context: Context) -> bool:
        if not isinstance(context, StoredContext):
            return False
        queries = context.spans_of(0).queries
        is_small = min(queries) == max(queries) <= MOST_QUERIES and sum(queries) <= MOST_TOKENS
        return self.works and context.is_decoding and is_small

    def run(
        self,
        compute: Compute,
        stretch: Hashable,
        kind: Hashable,
        checked: Callable[[], CheckedOps],
        inputs: Inputs,
    ) -> Tensor:
        """`kind` tells apart the passes that `compute` may stand for."""
        storage, queries = inputs.context.storage, inputs.context.spans_of(0).queries
        key = kind, inputs.x.shape, inputs.context.spans_of(0).layout, torch.get_num_threads()
        recordings = self.by_storage.setdefault(storage, {}).setdefault(stretch, {})
        recording = recordings.pop(key, None)
        if recording is None or recording.addresses != _addresses(storage):
            kernels = checked()
            unrecorded = partial(compute, kernels, inputs.x, inputs.angles, inputs.records)
            # The first of its size runs unrecorded too, which checks its kernels and its replay.
            size = kind, kernels.size_class(sum(queries)), queries[0] > 1
            wanted = None if size in self.rehearsed else unrecorded()
            recording = (
                None if kernels.is_plain else self._record(kernels.ops, compute, inputs, wanted)
            )
            if recording is None:
                return unrecorded()  # which also mends what a faulty replay stored
            self.rehearsed.add(size)
        recordings[key] = recording
        if len(recordings) > MOST_RECORDINGS:
            del recordings[next(iter(recordings))]
        return recording.replay(inputs)

    def _record(
        self, ops: Ops, compute: Compute, inputs: Inputs, wanted: Tensor | None
    ) -> Recording | None:
        try:
            with torch.inference_mode(False), torch.no_grad():  # replays may be in either mode
                recording = Recording(ops, compute, inputs)
            if wanted is not None:
                compare("a replayed step", recording.replay(inputs), wanted, inputs.x.dtype)
        except torch.OutOfMemoryError:
            return None
        except RuntimeError as error:
            self.failures += 1  # other code can spoil a capture now and then
            if not self.works:
                self.say(f"decode steps are not recorded, because recording failed: {error}")
            return None
        self.failures = 0
        return recording
