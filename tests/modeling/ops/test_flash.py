"""The FlashAttention call sites, against strict doubles of both interfaces; and SDPA against the definition."""

from functools import partial

import op_cases
import pytest
import torch
from stepping import assert_as_precise, stepwise_logits, with_fixed_experts
from tiny import HYBRID, MOE, WINDOW, left_padded, ours, stock, tokens

from exaone_ernie.modeling.ops import sdpa
from exaone_ernie.modeling.ops.flash import flash_attention
from exaone_ernie.modeling.ops.plain import Ops
from exaone_ernie.modeling.ops.spans import Spans

pytestmark = pytest.mark.usefixtures("small_buckets")


class FlashOps:
    attend = staticmethod(flash_attention)


@pytest.mark.parametrize("case", [op_cases.attend, op_cases.attend_pages])
def test_sdpa_equals_the_definition(monkeypatch, case):
    monkeypatch.setattr(sdpa, "QUERY_BLOCK", 16)
    op_cases.run(case, Ops(), torch.float32)


def test_the_padded_decode_of_accelerators_equals_the_definition():
    spans, (q, keys, values) = Spans([1, 1], [2, 5], 5, [1, 9], 8), (torch.randn(n, 2, 8) for n in (2, 16, 16))
    got = sdpa._ragged_decode(q, keys, values, spans, sdpa.Weighing(0.3, 0.0))
    torch.testing.assert_close(got, op_cases.attention_by_definition(q, keys, values, spans, 0.3))


def test_flash_equals_the_definition(flash):
    op_cases.run(partial(op_cases.attend, sizes=(8, 72)), FlashOps, torch.float16)


@pytest.mark.parametrize("name", [HYBRID, MOE])
def test_models_prefill_and_decode_on_flash(checkpoint, flash, name, no_grad):
    folder, ids = checkpoint(name), tokens(2, 3 * WINDOW)
    models = ours(folder, torch.float16, backend="torch"), stock(folder, torch.float16), stock(folder)
    model, peer, wide = map(with_fixed_experts, models)
    got, stocks = (stepwise_logits(narrow, ids, prompt=30) for narrow in (model, peer))
    assert_as_precise(got, stocks, wide(ids).logits, prompt=30)
    assert_as_precise(model(ids, use_cache=False).logits, peer(ids).logits, wide(ids).logits, prompt=30)
    assert model.last_backend.attention == "flash"
    # Only an unwindowed call is split along the keys.
    assert {call["window"] for call in flash if call["max_q"] == 1} == {(-1, -1)}
    assert name != HYBRID or (WINDOW - 1, 0) in {call["window"] for call in flash}


@pytest.mark.parametrize("use_cache", [False, True])
def test_gradients_flow_through_flash(checkpoint, flash, use_cache):
    batch, grads = left_padded([tokens(40), tokens(7, seed=1)]), []
    for dtype, attention in ((torch.float32, "eager"), (torch.float16, "eager"), (torch.float16, "flash_attention_2")):
        model = ours(checkpoint(HYBRID), dtype, attn_implementation=attention).train()
        model(**batch, labels=batch["input_ids"], use_cache=use_cache).loss.backward()
        grads.append(torch.cat([weight.grad.flatten().float() for weight in model.parameters()]))
    assert (grads[2] - grads[0]).norm() <= 1.25 * (grads[1] - grads[0]).norm()
    assert {call["api"] for call in flash} & {"torch backward", "varlen"}


def test_a_faulty_flash_attention_is_found_out(checkpoint, flash, monkeypatch, no_grad):
    monkeypatch.setattr("exaone_ernie.modeling.engine.engine.flash_attention", lambda q, *_: q)
    model = ours(checkpoint(HYBRID), torch.float16, backend="torch")
    model(tokens(1, 5))
    assert model.last_backend.attention == "sdpa"
