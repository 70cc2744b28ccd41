"""Padding, packed documents, windows and caches in combination: every document gives the result of its solo run."""

import copy
import pickle
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from stepping import stepwise_logits
from tiny import FAMILIES, HYBRID, MOE, WINDOW, assert_exact, greedy, left_padded, ours, stock, tokens
from transformers import DynamicCache, StaticCache

from exaone_ernie.modeling.cache.kv_cache import KVCache

pytestmark = pytest.mark.usefixtures("no_grad", "small_buckets")
WIDTH = 44
SETUPS = ["numba", "torch", "sdpa", "eager", "hooked", "static", "dynamic", "gradients"]


@st.composite
def batches(draw):
    """Rows of documents with padding anywhere, and the columns at which to split the batch into calls."""
    rows = draw(st.integers(1, 3))
    mask, positions = torch.ones(rows, WIDTH, dtype=torch.long), torch.zeros(rows, WIDTH, dtype=torch.long)
    documents = []
    for row in range(rows):
        for start, length in draw(st.lists(st.tuples(st.integers(0, WIDTH), st.integers(1, 12)), max_size=3)):
            mask[row, start : start + length] = 0
        real = mask[row].nonzero()[:, 0]
        for columns in real.tensor_split(sorted(draw(st.sets(st.integers(1, len(real) - 1), max_size=2)))):
            positions[row, columns] = torch.arange(len(columns))
            documents.append((row, columns))
    cuts = sorted(draw(st.sets(st.integers(1, WIDTH - 1), max_size=5)))
    return mask, positions, documents, cuts


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("name", [HYBRID, MOE])
def test_each_document_gives_its_solo_logits(checkpoint, name, setup):
    options = {"backend": setup} if setup in ("numba", "torch") else {}
    options |= {"attn_implementation": setup} if setup in ("sdpa", "eager") else {}
    model, peer = ours(checkpoint(name), **options), stock(checkpoint(name))
    if setup == "hooked":
        model.model.layers[1].register_forward_hook(lambda *_: None)

    @given(batches(), st.booleans())
    def check(batch, use_cache):
        mask, positions, documents, cuts = batch
        ids, is_packed = tokens(*mask.shape), len(documents) > len(mask)
        cache = StaticCache(model.config, WIDTH + 3) if setup == "static" else DynamicCache(config=model.config)
        bounds, pieces = [0, *cuts, WIDTH] if use_cache else [0, WIDTH], []
        for start, end in pairwise(bounds):
            inputs = {"attention_mask": None if mask.all() else mask[:, :end], "use_cache": use_cache}
            inputs |= {"position_ids": positions[:, start:end]} if is_packed else {}
            with torch.set_grad_enabled(setup == "gradients"):
                pieces.append(model(ids[:, start:end], past_key_values=cache if use_cache else None, **inputs).logits)
            if setup == "dynamic":
                assert len(cache.layers) == 4 and type(cache) is DynamicCache
        logits = torch.cat(pieces, 1)
        assert logits.isfinite().all()
        for row, columns in documents:
            assert_exact(logits[row, columns], peer(ids[row, columns][None]).logits[0])

    check()


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}, {"use_cache": False}])
@pytest.mark.parametrize("name", FAMILIES)
def test_generation_ignores_padding_wherever_it_is(checkpoint, name, options):
    model, peer, ids = ours(checkpoint(name)), stock(checkpoint(name)), tokens(4, 26)
    mask = torch.ones_like(ids)
    mask[0, :9] = mask[1, -7:] = mask[2, 12:20] = 0
    answers = greedy(model, ids, 20, attention_mask=mask, **options)[:, 26:]
    for row, answer in enumerate(answers):
        solo = greedy(peer, ids[row][mask[row].bool()][None], 20, num_beams=options.get("num_beams", 1))
        assert torch.equal(answer, solo[0, -20:])


def test_generation_continues_only_the_last_packed_document(checkpoint):
    model, ids = ours(checkpoint(HYBRID)), tokens(1, 30)
    positions = torch.cat([torch.arange(22), torch.arange(8)])[None]
    assert torch.equal(
        greedy(model, ids, position_ids=positions)[:, 22:], greedy(stock(checkpoint(HYBRID)), ids[:, 22:])
    )


def test_gaps_in_the_positions_do_not_split_a_document(checkpoint):
    ids, positions = tokens(1, 12), 3 * torch.arange(12)[None] + 5
    inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids)}
    assert_exact(ours(checkpoint(MOE))(**inputs).logits, stock(checkpoint(MOE))(**inputs).logits)


def test_padding_costs_no_work(checkpoint, monkeypatch):
    model, seen = ours(checkpoint(MOE), backend="torch"), []
    linear = torch.nn.functional.linear
    monkeypatch.setattr(
        "torch.nn.functional.linear", lambda x, *rest: seen.append(x[..., 0].numel()) or linear(x, *rest)
    )
    logits = model(**left_padded([tokens(30), tokens(2), tokens(3)]), use_cache=False).logits
    assert max(seen) == 35 and logits.shape[:2] == (3, 30)


@pytest.mark.parametrize("keep", [1, 4, torch.tensor([0, 7, 20])])
def test_logits_to_keep(checkpoint, keep):
    model, batch = ours(checkpoint(HYBRID)), left_padded([tokens(30), tokens(12, seed=1)])
    columns = slice(-keep, None) if isinstance(keep, int) else keep
    assert_exact(model(**batch, logits_to_keep=keep).logits, model(**batch).logits[:, columns])


def test_a_4d_mask_is_obeyed(checkpoint):
    ids, mask = tokens(1, 10), torch.ones(10, 10).tril().bool()
    mask[:4, :4] = True
    assert_exact(*(load(checkpoint(MOE))(ids, attention_mask=mask[None, None]).logits for load in (ours, stock)))


def test_the_cache_is_written_in_place_and_sliding_layers_hold_one_window(checkpoint, monkeypatch):
    monkeypatch.setattr("exaone_ernie.modeling.cache.storage.SMALLEST_BUCKET", 8)
    model, cache, addresses = ours(checkpoint(HYBRID)), DynamicCache(), set()
    model(tokens(1, 200), past_key_values=cache)
    for token in tokens(40, 1, 1):
        model(token, past_key_values=cache)
        addresses.add(cache.storage)
    assert len(addresses) <= 3
    assert [len(keys) <= 2 * WINDOW for keys, _ in cache.storage.layers.values()] == [True, True, True, False]


def test_the_cache_reads_like_stocks_and_serves_a_stock_model(checkpoint):
    model, peer, ids = ours(checkpoint(HYBRID)), stock(checkpoint(HYBRID)), tokens(2, 41)
    cache, wanted = (m(ids[:, :40]).past_key_values for m in (model, peer))
    assert type(cache) is KVCache
    for layer, stock_layer in zip(cache.layers, wanted.layers, strict=True):
        torch.testing.assert_close(
            (layer.keys, layer.values), (stock_layer.keys, stock_layer.values), atol=2e-4, rtol=0
        )
    assert_exact(peer(ids[:, 40:], past_key_values=cache).logits, peer(ids).logits[:, 40:])
    assert_exact(model(ids[:, 40:], past_key_values=wanted).logits, peer(ids).logits[:, 40:])


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_copies_of_a_cache_are_independent(checkpoint, duplicate):
    model, ids = ours(checkpoint(HYBRID)), tokens(1, 31)
    cache = model(ids[:, :30]).past_key_values
    stepwise_logits(model, tokens(1, 20, seed=1), 2, duplicate(cache))
    assert_exact(model(ids[:, 30:], past_key_values=cache).logits, model(ids).logits[:, 30:])


def test_cropping_is_right_or_refused(checkpoint):
    model, ids, cache = ours(checkpoint(HYBRID)), tokens(1, 60), DynamicCache()
    stepwise_logits(model, ids, cache=cache)
    with pytest.raises(ValueError, match="no longer hold"):
        copy.deepcopy(cache).crop(-30)
    cache.crop(-1)
    assert_exact(model(ids[:, 59:], past_key_values=cache).logits, model(ids).logits[:, 59:])


def test_a_cache_made_in_inference_mode_works_outside_it(checkpoint):
    model, ids, cache = ours(checkpoint(HYBRID)), tokens(1, 40), DynamicCache()
    with torch.inference_mode():
        stepwise_logits(model, ids[:, :12], cache=cache)
        duplicate = copy.deepcopy(cache)
    for held, backend in ((cache, "numba"), (duplicate, "torch")):
        model.set_backend(backend)
        assert_exact(stepwise_logits(model, ids[:, 12:], 1, held), model(ids).logits[:, 12:])


def test_storage_of_another_dtype_is_never_reused(checkpoint, monkeypatch):
    monkeypatch.setattr("exaone_ernie.modeling.ops.plain.Ops.spare_bytes", 1 << 30)  # as on a GPU
    model, ids, cache = ours(checkpoint(MOE)), tokens(1, 4), DynamicCache()
    with torch.autocast("cpu", torch.bfloat16):
        model(ids, past_key_values=cache)
    with pytest.raises(ValueError, match="does not fit"):
        model(ids[:, :1], past_key_values=cache)
    cache.reset()
    assert_exact(model(ids, past_key_values=cache).logits, stock(checkpoint(MOE))(ids).logits)
