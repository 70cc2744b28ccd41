"""Rows that repeat a prompt have it read once, and nobody can tell but by the time."""

import pytest
import torch
from test_generate import BATCH
from tiny import ERNIE, FAMILIES, assert_exact, greedy, ours, stock, tokens
from transformers import DynamicCache

from exaone_ernie.modeling.cache.store import KeyStore

pytestmark = pytest.mark.usefixtures("no_grad", "small_buckets")
WHOLE = {"return_dict_in_generate": True, "output_logits": True}
SAMPLES = {"do_sample": True, "num_return_sequences": 3}


@pytest.fixture
def stored(monkeypatch):
    """The number of tokens in each pass."""
    counts, append = [], KeyStore.append

    def spy(store, pieces, *args):
        counts.append(sum(len(piece.columns) for piece in pieces))
        return append(store, pieces, *args)

    monkeypatch.setattr(KeyStore, "append", spy)
    return counts


@pytest.mark.parametrize(
    "options", [SAMPLES, SAMPLES | {"prefill_chunk_size": 8}, {"num_beams": 3, "num_return_sequences": 2}], ids=str
)
@pytest.mark.parametrize("name", FAMILIES)
def test_samples_and_beams_are_stocks_from_one_reading_of_each_prompt(checkpoint, stored, name, options):
    outputs = []
    for load in (ours, stock):
        model = load(checkpoint(name))
        torch.manual_seed(0)
        outputs.append(greedy(model, **BATCH, count=6, **options, **WHOLE))
    got, wanted = outputs
    assert torch.equal(got.sequences, wanted.sequences)
    assert_exact(torch.stack(got.logits), torch.stack(wanted.logits))
    assert sum(stored) == BATCH["attention_mask"].sum() + 5 * 9


@pytest.mark.parametrize("unlike", ["attention_mask", "position_ids"])
def test_the_same_ids_are_not_the_same_prompt(checkpoint, unlike):
    ids = tokens(1, 9).repeat(3, 1)
    inputs = {"attention_mask": torch.ones_like(ids), "position_ids": torch.arange(9).repeat(3, 1)}
    inputs[unlike][2] *= torch.arange(9) > 3 if unlike == "attention_mask" else 2
    got, wanted = (greedy(load(checkpoint(ERNIE)), ids, 3, **inputs, **WHOLE) for load in (ours, stock))
    assert_exact(torch.stack(got.logits), torch.stack(wanted.logits))


@pytest.mark.parametrize("onlooker", ["hook", "dropout", "cache", "hidden states"])
def test_whoever_could_tell_gets_every_row(checkpoint, stored, onlooker):
    model, options = ours(checkpoint(ERNIE)), {}
    if onlooker == "hook":
        model.model.layers[1].mlp.register_forward_hook(lambda *_: None)
    elif onlooker == "dropout":
        model.train().model.layers[1].self_attn.attention_dropout = 0.5
    elif onlooker == "cache":
        options = {"past_key_values": DynamicCache()}
    else:
        options = {"output_hidden_states": True, "return_dict_in_generate": True}
    greedy(model, tokens(1, 4).repeat(3, 1), 1, **options)
    assert sum(stored) == 12
