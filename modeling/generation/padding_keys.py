"""Computes the keys of the padding after a row's end, if a later call wants to see them."""

import weakref

import torch
from torch import Tensor

from ..cache.context import OwnContext
from ..cache.pieces import Piece, in_chunks
from ..cache.store import KeyStore
from ..engine.step import Pass
from ..hf.decoder import Decoder
from ..layers.attention import angles_at


def embedded(decoder: Decoder, tokens: Tensor) -> Tensor:
    weight = next(decoder.embed_tokens.parameters())
    device = tokens.device if weight.is_meta else weight.device
    return decoder.embed_tokens(tokens.to(device, non_blocking=device.type == "cuda"))


class PaddingKeys:
    """They must come from the model as it was, so it remembers what that made of two tokens."""

    def __init__(self, decoder: Decoder) -> None:
        self.model, self.witness = weakref.ref(decoder), _witness(decoder)

    @torch.no_grad()
    def compute(self, store: KeyStore, row: int, end: int) -> bool:
        skipped, decoder = store.rows[row].skipped, self.model()
        if decoder is None or skipped is None:
            return False
        x = embedded(decoder, torch.tensor([[skipped.token]], device="cpu"))
        plan = decoder.plan(x)
        if not (plan.is_tokenwise and _is_alike(_witness(decoder), self.witness)):
            return False
        nothing = torch.empty(0, dtype=torch.long, device="cpu")
        whole = Piece(row, range(skipped.column, end), len(store.rows[row]))
        for (piece,) in in_chunks([whole], plan.make_ops.prefill_chunk):
            offsets = torch.tensor([piece.columns], device="cpu") - skipped.column
            angles = angles_at(decoder.rotary_emb, skipped.position + offsets, x.device)
            work = Pass(OwnContext(store, [piece]), nothing)
            plan.run(x.repeat(1, len(piece.columns), 1), angles, work)
        return True


def _witness(decoder: Decoder) -> Tensor:
    tokens, store = torch.arange(2, device="cpu")[None], KeyStore(decoder.windows())
    store.open(1)
    x = embedded(decoder, tokens)
    angles = angles_at(decoder.rotary_emb, tokens, x.device)
    work = Pass(OwnContext(store, [Piece(0, range(2), 0)]))
    return decoder.plan(x).run(x, angles, work).to("cpu", copy=True)


def _is_alike(now: Tensor, before: Tensor) -> bool:
    """Other kernels may round differently."""
    rounding = torch.finfo(before.dtype).eps ** 0.5 / 4
    return bool((now.float() - before.float()).norm() <= rounding * before.float().norm())
