"""Hooks, caches, options and splits keep the fast path, and give the plain-torch result."""

import copy
import gc
import pickle
from functools import partial

import pytest
import torch
from test_generate import BATCH, EARLY_ENDS, favour_even_tokens
from tiny import ERNIE, FAMILIES, HYBRID, MOE, assert_exact, assert_recorded, greedy, ours, stock, tokens
from transformers import ContinuousBatchingConfig, DynamicCache, GenerationConfig, GenerationMixin, StaticCache

from exaone_ernie.hub_upload.quantize import quantize
from exaone_ernie.modeling.engine import survey
from exaone_ernie.modeling.engine.plan import KernelPlan
from exaone_ernie.modeling.generation.passes import Passes

pytestmark = pytest.mark.usefixtures("no_grad", "small_buckets")
WHOLE = {"return_dict_in_generate": True, "output_logits": True}


@pytest.fixture
def passes(monkeypatch):
    """The number of rows in each pass of our loop."""
    rows, logits = [], Passes.logits
    monkeypatch.setattr(Passes, "logits", lambda self, ids: rows.append(len(ids)) or logits(self, ids))
    return rows


@pytest.fixture
def replayed(monkeypatch):
    """The layers that have run from a recording."""
    layers, replay = set(), KernelPlan._replay
    monkeypatch.setattr(KernelPlan, "_replay", lambda *args: layers.update(args[1].layers) or replay(*args))
    return layers


def filled(model, cache):
    ids, mask = (rows[:, :-3] for rows in BATCH.values())
    model(ids, mask, (mask.cumsum(1) - 1).clamp(min=0), past_key_values=cache)
    assert cache.layers
    return cache


def keys_of(cache, mask):
    """Of real tokens, and as far back as every window reaches."""
    width = int(cache.get_seq_length())
    tensors = [x[:, :, :width][:, :, -15:] for layer in cache.layers for x in (layer.keys, layer.values)]
    return torch.stack(tensors) * mask[:, None, width - 15 : width, None]


OPTIONS = {
    "static": lambda m: {"cache_implementation": "static"},
    "StaticCache": lambda m: {"past_key_values": StaticCache(m.config, 50)},
    "filled StaticCache": lambda m: {"past_key_values": filled(m, StaticCache(m.config, 50))},
    "read cache": lambda m: {"past_key_values": filled(m, DynamicCache(config=m.config))},
    "hidden states": lambda m: {"output_hidden_states": True},
    "own processor": lambda m: {"logits_processor": [favour_even_tokens]},
    "sampling": lambda m: {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.2},
}


@pytest.mark.parametrize("case", OPTIONS)
@pytest.mark.parametrize("name", FAMILIES)
def test_each_option_runs_on_our_loop_and_gives_stocks_outputs(checkpoint, passes, said, name, case):
    models, outputs = (ours(checkpoint(name), attn_implementation="sdpa"), stock(checkpoint(name))), []
    for model in models:
        options = OPTIONS[case](model)
        torch.manual_seed(0)
        outputs.append(greedy(model, **BATCH, **options, **WHOLE, eos_token_id=EARLY_ENDS[:9]))
        assert options.get("past_key_values", outputs[-1].past_key_values) is outputs[-1].past_key_values
    got, wanted = outputs
    assert_recorded(models[0])
    assert len(passes) == len(got.logits) - 1 and not said
    assert list(got) == list(wanted) and torch.equal(got.sequences, wanted.sequences)
    assert_exact(torch.stack(got.logits), torch.stack(wanted.logits))
    mask = torch.cat([BATCH["attention_mask"], torch.ones_like(got.sequences)], 1)
    assert_exact(keys_of(got.past_key_values, mask), keys_of(wanted.past_key_values, mask))
    assert type(got.past_key_values) is type(wanted.past_key_values)
    torch.testing.assert_close(got.get("hidden_states", ())[1:], wanted.get("hidden_states", ())[1:], atol=2e-4, rtol=0)


def test_drafts_leave_the_hidden_states_and_a_static_cache_as_they_are(checkpoint, monkeypatch):
    monkeypatch.setattr("exaone_ernie.modeling.generation.controller.Controller.best_length", lambda *a: (1, 3))
    options = {"output_hidden_states": True, "suppress_tokens": range(5, 512), **WHOLE}
    outputs = []
    for drafts in (False, True):
        model = ours(checkpoint(HYBRID), drafts=drafts)
        out = greedy(model, tokens(1, 9), 40, past_key_values=StaticCache(model.config, 49), **options)
        outputs.append((out.hidden_states, [layer.keys for layer in out.past_key_values.layers]))
    assert model.last_backend.tokens_per_pass > 1.2
    torch.testing.assert_close(*outputs, atol=0, rtol=0)


def test_a_static_cache_that_is_too_short_is_named(checkpoint):
    model = ours(checkpoint(ERNIE))
    with pytest.raises(ValueError, match="holds 25 tokens, not 26"):
        greedy(model, **BATCH, past_key_values=StaticCache(model.config, 25))


def test_a_filled_cache_that_would_lose_keys_is_left_as_it_is(checkpoint, said):
    model, peer, ids = ours(checkpoint(ERNIE)), stock(checkpoint(ERNIE)), tokens(1, 12)
    caches = [peer(ids[:, :9]).past_key_values for _ in range(2)]
    for width, hidden in ((10, [2, 3]), (11, [2]), (12, [])):
        inputs = {"attention_mask": torch.ones(1, width).index_fill(1, torch.tensor(hidden).long(), 0)}
        inputs |= {"input_ids": ids[:, width - 1 : width], "position_ids": torch.tensor([[width - 1]])}
        assert_exact(*(m(**inputs, past_key_values=cache).logits for m, cache in zip((model, peer), caches)))
    assert len(said) == 1 and "DynamicCache is copied from" in said[0]


def test_a_processor_that_edits_the_model_acts_from_the_next_token(checkpoint):
    def steered(model):
        def steer(input_ids, scores):
            if input_ids.shape[1] == 12:
                model.model.layers[1].mlp.register_forward_hook(lambda _, args, out: -3 * out)
            return scores

        return greedy(model, tokens(1, 9), logits_processor=[steer])

    got = steered(ours(checkpoint(ERNIE)))
    assert torch.equal(got, steered(stock(checkpoint(ERNIE))))
    assert not torch.equal(got, greedy(ours(checkpoint(ERNIE)), tokens(1, 9)))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_hook_sees_what_it_sees_in_stock_and_the_other_layers_are_replayed(checkpoint, passes, replayed, name):
    seen = [], []
    for model, outputs in zip((ours(checkpoint(name)), stock(checkpoint(name))), seen):
        model.model.layers[2].register_forward_hook(lambda _, args, out, kept=outputs: kept.append(out.clone()))
        outputs.append(greedy(model, **BATCH, eos_token_id=EARLY_ENDS))
    torch.testing.assert_close(seen[0][1:], seen[1][1:], atol=2e-4, rtol=0)
    assert replayed == {0, 1, 3} and set(passes) == {3}


@pytest.mark.parametrize("name", [ERNIE, MOE])
def test_biases_stay_inside_the_recorded_step(checkpoint, name):
    model, peer = ours(checkpoint(name, use_bias=True)), stock(checkpoint(name, use_bias=True))
    got, wanted = (torch.stack(greedy(m, **BATCH, **WHOLE).logits) for m in (model, peer))
    assert_exact(got, wanted)
    assert_recorded(model)


@pytest.mark.parametrize("name", FAMILIES)
def test_layers_in_memory_are_replayed_around_one_on_disk(checkpoint, tmp_path, passes, replayed, said, name):
    places = dict.fromkeys(["model.embed_tokens", "lm_head", "model.norm", "model.rotary_emb"], "cpu")
    places |= {f"model.layers.{i}": "disk" if i == 1 else "cpu" for i in range(4)}
    model = ours(checkpoint(name), device_map=places, offload_folder=tmp_path)
    got, wanted = (torch.stack(greedy(m, **BATCH, **WHOLE).logits) for m in (model, stock(checkpoint(name))))
    assert_exact(got, wanted)
    assert replayed == {0, 2, 3} and len(passes) == 23
    assert len(said) == 1 and "model.layers.1." in said[0] and "offloaded" in said[0] and "max_memory" in said[0]


@pytest.mark.parametrize("path", ["model.layers.1", "model.layers.1.mlp.experts"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_packed_experts_are_examined_once_a_call(checkpoint, tmp_path, monkeypatch, path, options):
    model, reads, read = (
        ours(quantize(checkpoint(MOE), tmp_path / "packed", 4, fast=True)),
        [],
        survey.Fingerprint._read,
    )
    model.get_submodule(path).register_forward_hook(lambda *_: None)
    expert, wanted = model.model.layers[1].mlp.experts[0].up_proj, greedy(model, **BATCH, **options)
    monkeypatch.setattr(survey.Fingerprint, "_read", lambda self: reads.append(expert in self.modules) or read(self))
    assert torch.equal(greedy(model, **BATCH, **options), wanted) and 1 <= sum(reads) <= 2
    calls = []
    expert.register_forward_hook(lambda *_: calls.append(1))
    greedy(model, **BATCH, **options)
    assert calls


def first_turn(model):
    torch.manual_seed(0)
    options = {"do_sample": True, "suppress_tokens": [0], "eos_token_id": EARLY_ENDS}
    return greedy(model, **BATCH, count=60, return_dict_in_generate=True, **options)


USES = {
    "as it is": lambda cache: cache,
    "read": lambda cache: cache.layers and cache,
    "copied": copy.deepcopy,
    "pickled": lambda cache: pickle.loads(pickle.dumps(cache)),
    "cropped": lambda cache: cache.crop(-2) or cache,
    "reordered": lambda cache: cache.reorder_cache(torch.arange(3)) or cache,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("shows_padding", [False, True])
@pytest.mark.parametrize("name", [HYBRID, MOE])
def test_finished_rows_stop_costing_though_the_cache_is_kept(checkpoint, passes, name, shows_padding, use):
    model = ours(checkpoint(name))
    first = first_turn(model)
    answers = first.sequences[:, 21:]
    assert sum(passes) == (answers[:, :-1] != 0).sum() < answers[:, :-1].numel() - 5
    ids = torch.cat([first.sequences, tokens(3, 2)], 1)
    mask = (ids != 0).long()
    mask[:, 21:] |= shows_padding
    cache = USES[use](first.past_key_values)
    step = partial(model, ids[:, cache.get_seq_length() :], attention_mask=mask, past_key_values=cache)
    if (name, use, shows_padding) == (HYBRID, "read", False):  # stock's sliding layers hold only the padding
        with pytest.raises(ValueError, match="no longer hold"):
            step()
        return
    got = step().logits[:, -1]
    assert_exact(got, model(ids, attention_mask=mask, use_cache=False).logits[:, -1])


@pytest.mark.parametrize("use", ["as it is", "read", "pickled"])
@pytest.mark.parametrize("change", ["gone", "trained", "hooked"])
def test_skipped_keys_never_come_from_another_model(checkpoint, change, use):
    first = first_turn(model := ours(checkpoint(ERNIE)))
    if change == "gone":
        model = ours(checkpoint(ERNIE))
        gc.collect()
    elif change == "trained":
        model.model.layers[0].self_attn.k_proj.weight.data.mul_(1.1)
    else:
        model.model.layers[0].register_forward_hook(lambda *_: None)
    mask = torch.cat([BATCH["attention_mask"], torch.ones_like(first.sequences[:, 21:])], 1)
    with pytest.raises(ValueError, match="has changed or gone"):
        model(first.sequences[:, -1:], attention_mask=mask, past_key_values=USES[use](first.past_key_values))


def test_chunks_of_nothing_but_padding_reach_a_static_cache(checkpoint):
    mask, keys = torch.arange(16)[None] >= 8, []
    for model in (ours(checkpoint(ERNIE)), stock(checkpoint(ERNIE))):
        cache = StaticCache(model.config, 30)
        greedy(model, tokens(1, 16), 4, attention_mask=mask.long(), past_key_values=cache, prefill_chunk_size=4)
        assert cache.get_seq_length() == 19
        keys.append(cache.layers[-1].keys[:, :, 8:])
    assert_exact(*keys)


def test_a_cache_that_keeps_its_whole_past_can_still_be_cropped(checkpoint):
    model, peer, ids = ours(checkpoint(HYBRID)), stock(checkpoint(HYBRID)), tokens(1, 40)
    cache = peer(ids[:, :30], past_key_values=DynamicCache()).past_key_values
    greedy(model, ids, 4, past_key_values=cache)
    assert cache.layers
    cache.crop(-23)
    assert_exact(model(ids[:, 20:], past_key_values=cache).logits, peer(ids).logits[:, 20:])


@pytest.mark.parametrize("name", FAMILIES)
def test_assisted_generation_reuses_a_filled_cache(checkpoint, name):
    model, prompt, widths = ours(checkpoint(name)), tokens(1, 7).repeat(1, 4), []
    cache = model(prompt[:, :25]).past_key_values
    model.model.embed_tokens.register_forward_hook(lambda _, args, out: widths.append(out.shape[1]))
    got = greedy(model, prompt, past_key_values=cache, prompt_lookup_num_tokens=4)
    assert torch.equal(got, greedy(stock(checkpoint(name)), prompt)) and max(widths) == 3 + 4


@pytest.mark.parametrize("name", [ERNIE, MOE])
def test_generate_batch_reads_its_pages_in_place_and_replays(checkpoint, monkeypatch, replayed, name):
    if "page_size" not in ContinuousBatchingConfig.__dataclass_fields__:
        pytest.skip("this version of transformers does not show its pages")
    monkeypatch.setattr("exaone_ernie.modeling.cache.paged.update_paged_cache", None)
    shared = tokens(9, seed=1)
    prompts = [torch.cat([shared, tokens(n, seed=n)]) for n in (1, 60, 17, 9, 3)]
    paging = ContinuousBatchingConfig(num_blocks=64, page_size=4, max_batch_tokens=40)
    config = GenerationConfig(max_new_tokens=22, do_sample=False, eos_token_id=-1, pad_token_id=0)
    outputs = ours(checkpoint(name)).generate_batch([prompt.tolist() for prompt in prompts], config, paging)
    answers = {tuple(output.prompt_ids): output.generated_tokens for output in outputs.values()}
    for prompt in prompts:
        assert answers[tuple(prompt.tolist())] == greedy(stock(checkpoint(name)), prompt[None], 22)[0, -22:].tolist()
    assert replayed == {0, 1, 2, 3}


@pytest.fixture
def batching_configs(monkeypatch):
    """Those that reach transformers' manager."""
    configs, start = [], GenerationMixin.init_continuous_batching

    def spy(model, generation_config, config, *args, **kwargs):
        configs.append(config)
        return start(model, generation_config, config, *args, **kwargs)

    monkeypatch.setattr(GenerationMixin, "init_continuous_batching", spy)
    return configs


@pytest.mark.parametrize(("lengths", "answers"), [((1,), 1), ((250,), 1), ((248,), 3), ((5, 300, 20, 9, 9, 9), 1)])
def test_generate_batch_takes_only_the_pages_that_the_job_needs(checkpoint, batching_configs, lengths, answers):
    model, prompts = ours(checkpoint(ERNIE)), [tokens(n, seed=i).tolist() for i, n in enumerate(lengths)]
    options = {"max_new_tokens": 8, "eos_token_id": -1, "pad_token_id": 0, "num_return_sequences": answers}
    outputs = model.generate_batch(prompts, GenerationConfig(**options, do_sample=True, top_k=1))
    assert {tuple(output.prompt_ids) for output in outputs.values()} == set(map(tuple, prompts))
    for output in outputs.values():
        assert output.generated_tokens == greedy(model, torch.tensor([output.prompt_ids]), 8)[0, -8:].tolist()
    assert batching_configs[0].num_blocks <= 3 * len(prompts) * answers + 2


def test_generate_batch_keeps_the_sizes_that_it_was_given(checkpoint, batching_configs):
    model, config = ours(checkpoint(ERNIE)), GenerationConfig(max_new_tokens=2, eos_token_id=-1, pad_token_id=0)
    config.continuous_batching_config = ContinuousBatchingConfig(num_blocks=17, max_batch_tokens=33)
    model.generate_batch([[3, 4]], config)
    assert (batching_configs[0].num_blocks, batching_configs[0].max_batch_tokens) == (17, 33)
