"""Rounds each matrix for the inputs that it really meets.

The text goes through the mapped checkpoint once, and a matrix is rounded as the text reaches it.
So only one layer's inputs are ever held.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from ..modeling.ops.cpu.ops import CpuOps
from ..modeling.ops.weights import Matrix
from .calibration_text import Text
from .rounding import Feedback, rounded

# An expert that fewer tokens reach is left to plain rounding.
FEWEST_TOKENS = 64
# Columns make up for each other only within stretches of this length, which bounds time and memory.
MOST_COLUMNS = 4096
# The fewer tokens there are for each column, the less their correlations are trusted.
DOUBT, FLOOR = 0.3, 0.003


def feedback_from(inputs: Tensor, group: int) -> list[Feedback] | None:
    """`inputs` is [tokens, columns]."""
    if len(inputs) < FEWEST_TOKENS:
        return None
    groups, feedback = inputs.unflatten(1, (-1, group)), []
    for stretch in groups.tensor_split(-(-inputs.shape[1] // MOST_COLUMNS), 1):
        columns = stretch.flatten(1).T.contiguous()
        columns = columns.float() if columns.dtype == torch.float64 else columns
        moments = CpuOps().products(columns, [Matrix(columns)], torch.float32)
        squares = moments.diagonal()
        if not (moments.isfinite().all() and squares.median() > 0):
            return None
        squares += squares * DOUBT * len(columns) / len(inputs) + FLOOR * squares.median()
        feedback.append(Feedback.of(moments, group))
    return feedback


@torch.no_grad()
def calibrate(
    model: PreTrainedModel, text: Text, groups: dict[str, int], keep: Callable[[str, Matrix], None]
) -> None:
    """Round the linear layers named in `groups` to 4 bits. This uses up the model."""
    engine, ids = model.model.engine, torch.cat(text)
    latest: tuple[Tensor, list[Feedback] | None] = ids, None

    def forward(name: str, linear: nn.Linear, x: Tensor) -> Tensor:
        nonlocal latest
        if latest[0] is not x:  # q, k and v share their inputs, as do gate and up
            latest = x, feedback_from(x.flatten(0, -2), groups[name])
        if latest[1] and linear.weight.isfinite().all():
            keep(name, rounded(linear.weight.detach(), 4, groups[name], latest[1]))
        return engine.kernels(x).linear(x, [Matrix(linear.weight.detach(), bias=linear.bias)])

    for name in groups:
        linear = model.get_submodule(name)
        linear.forward = partial(forward, name, linear)
    with tqdm(total=len(model.model.layers), desc="Calibrating", unit="layer") as progress:
        for layer in model.model.layers:
            layer.register_forward_hook(lambda *_: progress.update() and None)
        engine.is_quiet = True  # about all these patches
        positions = torch.cat([torch.arange(len(document)) for document in text])
        model.model(ids[None], position_ids=positions[None], use_cache=False)
