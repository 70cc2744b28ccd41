"""Plain `generate()` drafts by itself, and gives the very bits that it gives without drafts."""

import copy
import gc
import itertools
import pickle
import random
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_generate import Recorder
from tiny import ERNIE, EXAONE, HYBRID, MOE, VOCAB, greedy, ours, tokens
from transformers import AutoTokenizer, DynamicCache

from exaone_ernie.hub_upload.quantize import quantize
from exaone_ernie.modeling.checkpoint import memory
from exaone_ernie.modeling.generation import rough_drafter, speculation
from exaone_ernie.modeling.generation.controller import Controller
from exaone_ernie.modeling.generation.drafters import Drafter, Evidence, Guess, SuffixDrafter
from exaone_ernie.modeling.generation.passes import Passes

pytestmark = pytest.mark.usefixtures("no_grad")
SURE = Evidence("sure", 1.0)
EVERYTHING = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
OPTIONS = [
    {},
    {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
    {"eos_token_id": list(range(3, 40)), "min_new_tokens": 4},
    {"do_sample": True, "temperature": 0.7},
    {"do_sample": True, "temperature": 0.3, "top_p": 0.8, "top_k": 0, "output_scores": False},
]


class Scripted(Drafter):
    """Knows the answer, and tells it with this chance for each token."""

    name = "script"

    def __init__(self, answer, chance, seed):
        self.answer, self.chance, self.random = answer, chance, random.Random(seed)

    def outlook(self, input_ids, room):
        return [SURE] * self.random.randint(0, room)

    def guesses(self, input_ids):
        for token in self.answer[input_ids.shape[1] :] + [3] * 16:
            yield Guess([token if self.random.random() < self.chance else (token + 1) % VOCAB], SURE)


@pytest.fixture
def eager(monkeypatch):
    """A controller that takes the longest offer whatever the clock says, and a copy that is due at once."""

    def longest(self, drafter, made, coming):
        length = len(made) + len(coming)
        return float(length), length

    monkeypatch.setattr(Controller, "best_length", longest)
    monkeypatch.setattr(rough_drafter, "SECONDS_TO_REPAY", 0)


def only(monkeypatch, drafter):
    monkeypatch.setattr(speculation, "SuffixDrafter", lambda _: drafter)
    monkeypatch.setattr(rough_drafter, "SECONDS_TO_REPAY", float("inf"))


def turn(model, ids, count, cache, **options):
    """All that a caller can see of one."""
    streamer = Recorder()
    out = greedy(model, ids, count, past_key_values=cache, streamer=streamer, **EVERYTHING | options)
    held = [tensor for layer in copy.deepcopy(cache).layers for tensor in (layer.keys, layer.values)]
    events = torch.tensor([event[0] for event in streamer.events[1:-1]])
    return [out.sequences, events, *(out.scores or ()), *out.logits, *held, torch.get_rng_state()]


def assert_same_bits(got, wanted):
    assert len(got) == len(wanted) and all(map(torch.equal, got, wanted))


def copy_of(model):
    return model.model.engine.experience.copy


@pytest.mark.parametrize(
    ("name", "dtype", "bits", "workers"),
    [
        (HYBRID, torch.bfloat16, 0, 1),
        (HYBRID, torch.float32, 0, 3),
        (ERNIE, torch.float16, 0, 1),
        (ERNIE, torch.float32, 4, 1),
        (MOE, torch.float32, 0, 1),
    ],
)
def test_drafts_that_are_right_wrong_or_random_change_no_bit(
    checkpoint, tmp_path, monkeypatch, eager, small_buckets, threads, name, dtype, bits, workers
):
    threads(workers)
    folder = checkpoint(name, **{"moe_num_experts": 16, "moe_k": 6} if name == MOE else {})
    if bits:
        quantize(folder, folder := tmp_path / "packed", bits, fast=True)
    plain, drafting, gains = ours(folder, dtype, drafts=False), ours(folder, dtype), []
    turns = st.lists(st.tuples(st.integers(1, 90), st.integers(1, 30)), min_size=1, max_size=2)

    @settings(max_examples=12)
    @given(turns, st.sampled_from(OPTIONS), st.sampled_from([1, 0.7, 0]), st.integers(0, 99))
    def check(turns, options, chance, seed):
        ids, caches = tokens(1, 0), (DynamicCache(), DynamicCache())
        for said, count in turns:
            ids = torch.cat([ids, tokens(1, said, seed=seed)], 1)
            torch.manual_seed(seed)
            wanted = turn(plain, ids, count, caches[0], **options)
            only(monkeypatch, Scripted(wanted[0][0].tolist(), chance, seed))
            torch.manual_seed(seed)
            assert_same_bits(turn(drafting, ids, count, caches[1], **options), wanted)
            ids = wanted[0]
            gains.append(drafting.last_backend.tokens_per_pass)

    check()
    assert max(gains) > 2 and plain.last_backend.tokens_per_pass == 1


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("name", [HYBRID, ERNIE])
def test_the_4_bit_copy_guesses_well_and_changes_no_bit(checkpoint, monkeypatch, eager, small_buckets, name, options):
    monkeypatch.setattr(SuffixDrafter, "outlook", lambda *_: [])
    results = []
    for model in (ours(checkpoint(name), drafts=False), ours(checkpoint(name))):
        greedy(model, tokens(1, 5), 40)
        torch.manual_seed(0)
        results.append(turn(model, tokens(1, 20), 40, DynamicCache(), **options))
    assert_same_bits(*results)
    assert model.last_backend.drafter == "4-bit copy" and model.last_backend.tokens_per_pass > 1.5


def test_the_multi_token_head_drafts_without_being_asked(checkpoint, monkeypatch, eager):
    monkeypatch.setattr(SuffixDrafter, "outlook", lambda *_: [])
    monkeypatch.setattr("exaone_ernie.modeling.moe.drafting.HeadDrafter.choose", lambda *_: [3])
    options = {"suppress_tokens": [0, 1, 2, *range(5, VOCAB)], "no_repeat_ngram_size": 6}
    models = ours(checkpoint(MOE), drafts=False), ours(checkpoint(MOE))
    assert_same_bits(*(turn(model, tokens(1, 9), 30, DynamicCache(), **options) for model in models))
    assert models[1].last_backend.drafter == "multi-token head"


def test_a_stop_string_in_the_middle_of_a_copied_passage(stand_in, eager):
    model, tokenizer = ours(stand_in), AutoTokenizer.from_pretrained(stand_in)
    text = "The quick brown fox jumps over the lazy dog near the old river bank today. "
    ids, results = tokenizer(text * 3 + "The", return_tensors="pt").input_ids, []
    for drafts in (False, True):
        model.set_drafts(drafts)
        results.append(turn(model, ids, 20, DynamicCache(), stop_strings="river", tokenizer=tokenizer))
    assert_same_bits(*results)
    assert tokenizer.decode(results[1][1]).endswith("old river") and model.last_backend.drafter == "text"


@given(st.lists(st.integers(0, 2), min_size=1, max_size=40), st.integers(1, 5))
def test_the_text_drafter_continues_the_latest_longest_match(text, stride):
    drafter = SuffixDrafter(VOCAB)
    for end in range(1, len(text) + 1, stride):
        ids, seen = torch.tensor([text[:end]]), text[:end]
        matches = [(n, i) for i in range(1, end) for n in range(1, min(i, 24) + 1) if seen[i - n : i] == seen[-n:]]
        assert bool(drafter.outlook(ids, 3)) == bool(matches)
        if matches and max(matches)[0] < 24:
            assert next(drafter.guesses(ids)).tokens == [seen[max(matches)[1]]]


def test_placeholders_in_the_prompt_are_not_drafted(checkpoint, eager):
    model, ids = ours(checkpoint(ERNIE)), torch.tensor([[5, -200, 6, 9999, 7]])
    options = {"inputs_embeds": model.get_input_embeddings()(tokens(1, 5)), "suppress_tokens": range(7, VOCAB)}
    got = greedy(model, ids, 12, bad_words_ids=[[n] for n in range(5)], **options)
    assert got.shape == (1, 17) and set(got[0, 5:].tolist()) <= {5, 6}


def test_the_controller_backs_off_and_later_tries_again():
    controller, drafter, evidence = Controller(8), Drafter(), Evidence("kind", 0.9)
    drafter.name, drafter.prior_cost = "costly", 0.3

    def length():
        return controller.best_length(drafter, (), [evidence] * 7)[1]

    assert length() >= 3
    for _ in range(10):
        controller.note_round([{evidence}], 1, 0.0)
    assert length() == 0
    for _ in range(200):
        controller.note_round([], 1, 0.0)
    assert length() > 0


def test_the_controller_drafts_less_where_checking_is_dear():
    controller, evidence = Controller(8), [Evidence("kind", 0.8)] * 7
    before = controller.best_length(SuffixDrafter(VOCAB), (), evidence)[1]
    for _ in range(40):
        for count in range(1, 9):
            controller.note_pass(count, float(count))
    assert before > 3 and controller.best_length(SuffixDrafter(VOCAB), (), evidence)[1] == 0


def test_the_controller_tries_longer_passes_where_checking_is_cheap():
    controller, drafter, evidence = Controller(16), SuffixDrafter(VOCAB), [Evidence("kind", 0.8)] * 15
    before = length = controller.best_length(drafter, (), evidence)[1]
    for _ in range(40):
        controller.note_pass(1, 1.0)
        controller.note_pass(length + 1, 1.0)
        length = controller.best_length(drafter, (), evidence)[1]
    assert length >= before + 2


def test_a_head_that_moves_during_an_answer_changes_no_bit(checkpoint, monkeypatch, eager):
    monkeypatch.setattr(SuffixDrafter, "outlook", lambda *_: [])
    model, ids, streamer = ours(checkpoint(HYBRID)), tokens(1, 5), Recorder()
    wanted, steps = greedy(model, ids, 60), itertools.count()
    streamer.put = lambda _: next(steps) == 20 and model.lm_head.weight.share_memory_()
    assert torch.equal(greedy(model, ids, 60, streamer=streamer), wanted)
    assert model.last_backend.drafter == "4-bit copy" and model.lm_head.weight.is_shared()


def test_drafts_stop_if_a_check_rounds_differently(checkpoint, monkeypatch, eager, said):
    ids, logits = tokens(1, 7).repeat(1, 3), Passes.logits
    wanted = turn(ours(checkpoint(ERNIE), drafts=False), ids, 30, DynamicCache())
    monkeypatch.setattr(Passes, "logits", lambda self, ids: logits(self, ids) * (1 + 1e-6 * (ids.shape[1] > 1)))
    only(monkeypatch, Scripted(wanted[0][0].tolist(), 1, 0))
    model = ours(checkpoint(ERNIE))
    for _ in range(2):
        assert_same_bits(turn(model, ids, 30, DynamicCache()), wanted)
    assert len(said) == 1 and "round differently" in said[0]


def test_the_copy_is_small_private_and_goes_when_the_weights_change(checkpoint, eager):
    model = ours(checkpoint(EXAONE), torch.bfloat16)
    size, names = len(pickle.dumps(model)), list(model.state_dict())

    def made():
        greedy(model, tokens(1, 5), 40)
        return weakref.ref(copy_of(model).copies[-1].words)

    changes = [
        lambda: (model.model.layers[1].mlp.up_proj.weight.mul_(1.1), greedy(model, tokens(1, 5), 1)),
        lambda: ([weight.share_memory_() for weight in model.parameters()], greedy(model, tokens(1, 5), 1)),
        lambda: model.to(torch.bfloat16),
        lambda: model.set_drafts(False),
    ]
    made()
    held = sum(matrix.words.nbytes for matrix in copy_of(model).by_address.values())
    assert 0 < held <= 0.3 * model.get_memory_footprint()
    assert len(pickle.dumps(model)) < size + held / 10 and list(model.state_dict()) == names
    for change in changes:
        head = made()
        change()
        gc.collect()
        assert head() is None


@pytest.mark.parametrize("reason", ["too early", "first token", "container", "failure"])
def test_no_copy_is_made(checkpoint, monkeypatch, tmp_path, eager, said, reason):
    wanted, count = greedy(ours(checkpoint(ERNIE), drafts=False), tokens(1, 5), 40), 40
    if reason == "too early":
        monkeypatch.setattr(rough_drafter, "SECONDS_TO_REPAY", 1)
    elif reason == "first token":
        count = 1
    elif reason == "container":
        (tmp_path / "memory.max").write_text("1000000000\n")
        (tmp_path / "memory.stat").write_text("anon 999000000\nfile 5\n")
        monkeypatch.setattr(memory, "CONTAINER_LIMIT", tmp_path / "memory.max")
    else:
        monkeypatch.setattr("exaone_ernie.modeling.ops.cpu.rough.RoughOps.product", lambda *_: 1 / 0)
    model = ours(checkpoint(ERNIE))
    assert torch.equal(greedy(model, tokens(1, 5), count), wanted[:, : 5 + count])
    assert not copy_of(model).copies and len(said) == (reason == "failure")


def test_the_switch_takes_only_a_bool(checkpoint):
    with pytest.raises(ValueError, match="True or False"):
        ours(checkpoint(ERNIE), drafts="no")
