"""`generate()` and the rest of transformers' API give stock's results."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import ERNIE, FAMILIES, HYBRID, MOE, VOCAB, assert_exact, greedy, left_padded, ours, stock, tokens
from transformers import (
    AutoTokenizer,
    DynamicCache,
    GenerationConfig,
    LogitsProcessorList,
    StaticCache,
    TopKLogitsWarper,
    TopPLogitsWarper,
    pipeline,
)

from exaone_ernie.modeling.generation import sampling
from exaone_ernie.modeling.generation.passes import Passes

pytestmark = pytest.mark.usefixtures("no_grad", "small_buckets")
BATCH = left_padded([tokens(21), tokens(5, seed=1), tokens(12, seed=2)])
EARLY_ENDS = list(range(3, 40))


class Recorder:
    def __init__(self):
        self.events = []

    def put(self, value):
        self.events.append(value.tolist())

    def end(self):
        self.events.append("end")


def favour_even_tokens(input_ids, scores):
    return scores + (torch.arange(VOCAB) % 2 == 0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"eos_token_id": EARLY_ENDS},
        {"do_sample": True},
        {"do_sample": True, "top_p": 0.8, "top_k": 0, "temperature": 0.7, "eos_token_id": EARLY_ENDS},
        {"do_sample": True, "min_p": 0.1, "num_return_sequences": 2},
        {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "min_new_tokens": 5, "eos_token_id": EARLY_ENDS},
        {"logits_processor": [favour_even_tokens]},
        {"num_beams": 3, "num_return_sequences": 2},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 4},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.parametrize("name", FAMILIES)
def test_tokens_and_streams_equal_stocks(checkpoint, name, options):
    results = []
    for model in (ours(checkpoint(name), backend="numba"), stock(checkpoint(name))):
        torch.manual_seed(0)
        streamer = None if "num_beams" in options else Recorder()
        ids = greedy(model, **BATCH, streamer=streamer, **options)
        results.append((ids.tolist(), streamer and streamer.events, torch.rand(1)))
    assert results[0] == results[1]


def test_plain_calls_take_our_loop_and_finished_rows_stop_costing(checkpoint, monkeypatch):
    sizes, logits = [], Passes.logits
    monkeypatch.setattr(Passes, "logits", lambda self, ids: sizes.append(len(ids)) or logits(self, ids))
    model = ours(checkpoint(MOE))
    torch.manual_seed(0)
    answers = greedy(model, **BATCH, count=60, do_sample=True, eos_token_id=EARLY_ENDS, suppress_tokens=[0])[:, 21:]
    assert sum(sizes) == (answers != 0).sum() - 3 < answers.numel() - 3


@pytest.mark.parametrize("name", FAMILIES)
def test_scores_and_logits_equal_stocks(checkpoint, name):
    flags = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    options = {"eos_token_id": EARLY_ENDS, "repetition_penalty": 1.2, **flags}
    got, wanted = (greedy(load(checkpoint(name)), **BATCH, **options) for load in (ours, stock))
    assert list(got) == list(wanted)
    assert_exact(torch.stack(got.scores + got.logits), torch.stack(wanted.scores + wanted.logits))


def assert_stocks_choice(scores, seed, top_p, top_k, least):
    cuts = (TopKLogitsWarper, top_k), (TopPLogitsWarper, top_p)
    warpers = LogitsProcessorList(kind(cut, min_tokens_to_keep=least) for kind, cut in cuts if cut is not None)
    torch.manual_seed(seed)
    drawn, kept = sampling.Chooser(warpers, True, True)(None, scores)
    torch.manual_seed(seed)
    assert torch.equal(drawn, torch.multinomial(warpers(None, scores).softmax(-1), 1)[:, 0])
    assert torch.equal(kept, warpers(None, scores))


@given(st.integers(0, 99), st.none() | st.floats(0, 0.999), st.none() | st.integers(1, 1200), st.integers(1, 4))
def test_top_k_and_top_p_keep_and_draw_what_stock_does_among_ties(seed, top_p, top_k, least):
    scores = (torch.randn(9, 999, generator=torch.Generator().manual_seed(seed)) * 2).round()
    scores[1, :500] = -torch.inf
    assert_stocks_choice(scores, seed, top_p, top_k, least)


@given(st.integers(0, 99), st.none() | st.floats(0, 1), st.sampled_from([None, None, 1, 50, 5000]), st.integers(1, 4))
def test_top_k_and_top_p_keep_and_draw_what_stock_does_in_a_real_vocabulary(seed, top_p, top_k, least):
    spreads = torch.tensor([0.1, 3, 4, 4, 4, 6, 40])[:, None]
    scores = (torch.randn(7, 20011, generator=torch.Generator().manual_seed(seed)) * spreads).bfloat16().float()
    scores[2, :-30], scores[3], scores[4, -1] = -torch.inf, scores[3].round(), 18
    assert_stocks_choice(scores, seed, top_p, top_k, least)


def test_top_p_sorts_the_whole_vocabulary_only_where_rounding_decides(monkeypatch):
    scores = torch.randn(1, 20011, generator=torch.Generator().manual_seed(0)) * 4
    shares = scores[0].sort().values.softmax(-1).cumsum(-1)[-40:-1].double()
    for share in shares.tolist():
        assert_stocks_choice(scores, 0, 1 - share, None, 1)
    monkeypatch.delattr(sampling, "_exact_cut")
    for share in ((shares[1:] + shares[:-1]) / 2).tolist():
        assert_stocks_choice(scores, 0, 1 - share, None, 1)


@pytest.mark.parametrize("cut", [TopKLogitsWarper(50), TopPLogitsWarper(0.9)], ids=["top-k", "top-p"])
@pytest.mark.parametrize("place", [7, -1])
def test_one_nan_in_a_real_vocabulary_is_refused(cut, place):
    scores = torch.randn(1, 20011, generator=torch.Generator().manual_seed(0)) * 4
    scores[0, place] = torch.nan
    with pytest.raises(RuntimeError, match="NaN"):
        sampling.Chooser([cut], True, False)(None, scores)


def test_a_seed_gives_stocks_sample_from_logits_full_of_ties(checkpoint):
    samples = []
    for model in (ours(checkpoint(ERNIE)), stock(checkpoint(ERNIE))):
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight[:4].repeat(VOCAB // 4, 1))
        torch.manual_seed(0)
        samples.append(greedy(model, **BATCH, do_sample=True, top_p=0.6, top_k=0))
    assert torch.equal(*samples)


@pytest.mark.parametrize("name", FAMILIES)
def test_inputs_embeds(checkpoint, name):
    model, peer = ours(checkpoint(name)), stock(checkpoint(name))
    inputs = {
        "inputs_embeds": model.get_input_embeddings()(BATCH["input_ids"]),
        "attention_mask": BATCH["attention_mask"],
    }
    assert torch.equal(greedy(model, None, **inputs), greedy(peer, None, **inputs))


@pytest.mark.parametrize("kind", ["returned", "dynamic", "static"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_cache_carries_a_batch_between_turns(checkpoint, name, kind):
    model, peer = ours(checkpoint(name)), stock(checkpoint(name))
    cache = {"returned": None, "dynamic": DynamicCache(), "static": StaticCache(model.config, 200)}[kind]
    torch.manual_seed(0)
    options = {"do_sample": True, "eos_token_id": EARLY_ENDS, "return_dict_in_generate": True}
    first = greedy(model, **BATCH, count=60, past_key_values=cache, **options)
    ids = torch.cat([first.sequences, tokens(3, 6, seed=3)], 1)
    assert (first.sequences[:, -5:] == 0).any()  # a row ended early, and the next turn masks what followed
    inputs = {"attention_mask": (ids != 0).long(), "past_key_values": first.past_key_values}
    if (name, kind) == (HYBRID, "static"):  # stock's sliding layers have overwritten that row's window with padding
        with pytest.raises(ValueError, match="no longer hold"):
            greedy(model, ids, **inputs)
        return
    second = greedy(model, ids, **inputs)
    for row, prompt in zip(second, ids):
        assert torch.equal(row[-24:], greedy(peer, prompt[prompt != 0][None])[0, -24:])


def test_router_logits_left_on_do_not_break_generation(checkpoint):
    model = ours(checkpoint(MOE), output_router_logits=True)
    assert model(**BATCH).aux_loss > 0
    for options in ({}, {"num_beams": 2}):
        assert torch.equal(greedy(model, **BATCH, **options), greedy(stock(checkpoint(MOE)), **BATCH, **options))
        assert model.last_backend.kernels == "numba"


def test_a_huge_max_new_tokens_allocates_nothing_ahead(checkpoint):
    model = ours(checkpoint(ERNIE))
    end = int(greedy(model, tokens(1, 5), 3)[0, -1])
    output = greedy(model, tokens(1, 5), 10**12, eos_token_id=end, return_dict_in_generate=True)
    assert output.past_key_values.storage.nbytes < 1 << 20


def test_two_threads_share_a_model(checkpoint):
    model, prompts = ours(checkpoint(MOE), backend="numba"), [tokens(1 + i % 2, 7 + i, seed=i) for i in range(6)]
    wanted = [greedy(stock(checkpoint(MOE)), prompt) for prompt in prompts]
    together = threading.Barrier(2, timeout=120)
    with ThreadPoolExecutor(2) as pool:
        got = list(pool.map(lambda prompt: (together.wait(), greedy(model, prompt))[1], prompts))
    assert all(map(torch.equal, got, wanted))


@pytest.mark.parametrize("name", FAMILIES)
def test_generate_batch_gives_each_request_its_solo_tokens(checkpoint, name):
    from transformers import ContinuousBatchingConfig

    model, prompts = ours(checkpoint(name)), [tokens(n, seed=n) for n in (3, 40, 17, 9)]
    paging = ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=14)
    config = GenerationConfig(max_new_tokens=22, do_sample=False, eos_token_id=-1, pad_token_id=0)
    outputs = model.generate_batch([prompt.tolist() for prompt in prompts], config, paging)
    assert model.last_backend.kernels == "numba"
    answers = {tuple(output.prompt_ids): output.generated_tokens for output in outputs.values()}
    for prompt in prompts:
        assert answers[tuple(prompt.tolist())] == greedy(stock(checkpoint(name)), prompt[None], 22)[0, -22:].tolist()


def test_pipeline_and_stop_strings_on_trained_weights(stand_in):
    model, tokenizer = ours(stand_in, torch.bfloat16), AutoTokenizer.from_pretrained(stand_in)
    generator = pipeline("text-generation", model=model, tokenizer=tokenizer)
    options = {"max_new_tokens": 30, "do_sample": False, "stop_strings": ["Paris"], "tokenizer": tokenizer}
    chat = generator([{"role": "user", "content": "What is the capital of France?"}], **options)
    assert chat[0]["generated_text"][-1]["content"].endswith("Paris")
    assert model.last_backend.kernels == "numba"
