"""Drafts change the speed of generation, never its result."""

import pytest
import torch
from test_generate import BATCH, EARLY_ENDS, Recorder
from tiny import FAMILIES, HYBRID, MOE, THINKING, assert_exact, greedy, ours, stock, tokens
from transformers import DynamicCache, StaticCache

from exaone_ernie.modeling.generation.speculation import Speculation
from exaone_ernie.modeling.moe.drafting import HeadDrafter

pytestmark = pytest.mark.usefixtures("no_grad", "small_buckets")
# With few tokens to choose from, even a random head is often right.
FEW_TOKENS = {"suppress_tokens": [0, 1, 2, *range(6, 512)]}


@pytest.fixture
def verdicts(monkeypatch):
    """Keeps drafts to the FEW_TOKENS, and lists how many tokens each round gave."""
    rounds, end_round = [], Speculation.end_round

    def note(self, input_ids, kept, **kwargs):
        rounds.append(kept)
        end_round(self, input_ids, kept, **kwargs)

    def choose(self, states):
        return (self.passes.model.logits_of(states)[:, 3:6].argmax(-1) + 3).tolist()

    monkeypatch.setattr(HeadDrafter, "choose", choose)
    monkeypatch.setattr(Speculation, "end_round", note)
    return rounds


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("options", [{"no_repeat_ngram_size": 5}, {"eos_token_id": 5, "min_new_tokens": 9}])
def test_greedy_output_is_unchanged_for_a_batch(checkpoint, verdicts, backend, options):
    streams = Recorder(), Recorder()
    two_rows = {name: rows[:2] for name, rows in BATCH.items()}  # a draft counts if it is right in all
    options = options | FEW_TOKENS | two_rows | {"count": 70}
    got = greedy(ours(checkpoint(MOE), backend=backend), **options, streamer=streams[0], use_mtp=True)
    assert torch.equal(got, greedy(stock(checkpoint(MOE)), **options, streamer=streams[1]))
    assert streams[0].events == streams[1].events
    assert set(verdicts) == {1, 2}


def test_sampling_keeps_its_distribution(checkpoint, verdicts):
    """One row draws its tokens in the same order with and without drafts, so a seed gives the very same sample."""
    samples = []
    for model, options in ((ours(checkpoint(MOE)), {"use_mtp": True}), (stock(checkpoint(MOE)), {})):
        torch.manual_seed(0)
        samples.append(greedy(model, tokens(1, 9), 60, do_sample=True, top_p=0.95, **FEW_TOKENS, **options))
    assert torch.equal(*samples)
    assert set(verdicts) == {1, 2}


def test_the_heads_logits_equal_stocks(checkpoint, monkeypatch):
    pytest.importorskip("transformers", minversion="5.27")  # in 5.17, stock cannot load this head
    from transformers.generation.candidate_generator import MTPCandidateGenerator

    got, wanted, draft, candidates = [], [], HeadDrafter.choose, MTPCandidateGenerator.get_candidates

    def our_spy(self, states):
        got.append(self.passes.model.logits_of(states))
        return draft(self, states)

    def stock_spy(*args, **kwargs):
        ids, logits = candidates(*args, **kwargs)
        wanted.extend([] if logits is None else [logits[0]])
        return ids, logits

    monkeypatch.setattr(HeadDrafter, "choose", our_spy)
    monkeypatch.setattr(MTPCandidateGenerator, "get_candidates", stock_spy)
    for load in (ours, stock):
        greedy(load(checkpoint(MOE)), tokens(1, 30), 12, use_mtp=True)
    assert_exact(torch.cat(got[:10]), torch.cat(wanted[:10]))


def test_the_cache_of_a_drafted_turn_serves_the_next(checkpoint, verdicts):
    model, options = ours(checkpoint(MOE)), {"eos_token_id": 5, "return_dict_in_generate": True, **FEW_TOKENS}
    first = greedy(model, **BATCH, use_mtp=True, **options)
    ids = torch.cat([first.sequences, tokens(3, 4)], 1)
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    assert torch.equal(
        greedy(model, **inputs, past_key_values=first.past_key_values, use_mtp=True), greedy(model, **inputs)
    )


def test_a_checkpoint_without_the_head_says_so(checkpoint):
    with pytest.raises(ValueError, match="has none"):
        greedy(ours(checkpoint(THINKING)), tokens(1, 4), use_mtp=True)


def drafting_options(method, folder):
    if method != "assistant":
        return {"lookup": {"prompt_lookup_num_tokens": 5}, "early exit": {"assistant_early_exit": 2}}[method]
    assistant = ours(folder)
    assistant.model.layers[3].self_attn.o_proj.weight.mul_(0.5)  # often right, but not always
    assistant.generation_config.update(assistant_confidence_threshold=0, num_assistant_tokens=6)
    return {"assistant_model": assistant}


@pytest.mark.parametrize("kind", ["default", "dynamic", "static", "filled", "filled by stock"])
@pytest.mark.parametrize("method", ["lookup", "assistant", "early exit"])
@pytest.mark.parametrize("name", FAMILIES)
def test_other_drafts_work_with_every_cache_past_the_window(checkpoint, name, method, kind):
    if kind == "static":
        pytest.importorskip("transformers", minversion="5.27")  # 5.17 refuses it
    model, prompt = ours(checkpoint(name)), tokens(1, 7).repeat(1, 3)
    cache = {"default": None, "static": StaticCache(model.config, 90)}.get(kind, DynamicCache(config=model.config))
    if kind.startswith("filled"):
        (model if kind == "filled" else stock(checkpoint(name)))(prompt[:, :18], past_key_values=cache)
    got = greedy(model, prompt, 40, past_key_values=cache, **drafting_options(method, checkpoint(name)))
    assert torch.equal(got, greedy(stock(checkpoint(name)), prompt, 40))


@pytest.mark.parametrize("options", [{"assistant_early_exit": 1}, {"prompt_lookup_num_tokens": 3}, {}])
def test_a_failed_call_leaves_the_model_usable(checkpoint, options):
    def fail_later(input_ids, scores):
        if input_ids.shape[1] > 9:
            raise KeyError
        return scores

    model = ours(checkpoint(HYBRID))
    with pytest.raises(KeyError):
        greedy(model, tokens(1, 9), logits_processor=[fail_later], **options)
    assert torch.equal(
        greedy(model, **BATCH, eos_token_id=EARLY_ENDS),
        greedy(stock(checkpoint(HYBRID)), **BATCH, eos_token_id=EARLY_ENDS),
    )


def test_a_drafted_turn_given_only_its_new_tokens_leaves_a_right_cache(checkpoint, verdicts):
    model, ids, cache = ours(checkpoint(MOE)), tokens(1, 26), DynamicCache()
    model(ids[:, :22], past_key_values=cache)
    options = {"attention_mask": torch.ones_like(ids), "past_key_values": cache, "use_mtp": True, **FEW_TOKENS}
    whole = torch.cat([ids[:, :22], greedy(model, ids[:, 22:], 9, **options)], 1)
    assert_exact(model(whole[:, -1:], past_key_values=cache).logits, model(whole).logits[:, -1:])
