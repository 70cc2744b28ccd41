"""A cache stays right when it is interrupted, shared, copied or read."""

import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.multiprocessing  # which teaches ForkingPickler to share tensors
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from interrupts import interrupted
from peft import LoraConfig, get_peft_model
from tiny import ERNIE, HYBRID, MOE, assert_exact, greedy, ours, stock, tokens
from transformers import DynamicCache, StaticCache, StoppingCriteria

pytestmark = pytest.mark.usefixtures("no_grad", "small_buckets")


class Heard:
    """A streamer that keeps the conversation, as a chat program would."""

    def __init__(self, call=lambda: None):
        self.ids, self.call = None, call

    def put(self, ids):
        self.ids = ids if self.ids is None else torch.cat([self.ids, ids[:, None]], 1)
        self.call()

    def end(self):
        pass


def assert_continues(model, peer, cache, ids):
    """The cache holds a start of `ids`, and the rest gives the logits of an uncached run."""
    held = int(cache.get_seq_length())
    assert held < ids.shape[1]
    assert_exact(model(ids[:, held:], past_key_values=cache).logits, peer(ids).logits[:, held:])


def shared(cache):
    """What `queue.put` and `queue.get` do."""
    return pickle.loads(ForkingPickler.dumps(cache))


@pytest.mark.parametrize("where", ["exaone_ernie.modeling", "exaone_ernie.modeling.cache"])
@pytest.mark.parametrize(
    ("name", "kind"), [(HYBRID, "own"), (HYBRID, "stock's"), (MOE, "own"), (MOE, "drafts"), (ERNIE, "static")]
)
def test_ctrl_c_at_any_moment_leaves_whole_steps(checkpoint, name, kind, where):
    model, peer, ids = ours(checkpoint(name)), stock(checkpoint(name)), tokens(2, 50)
    filled = StaticCache(model.config, 70) if kind == "static" else DynamicCache(config=model.config)
    (peer if kind == "stock's" else model)(ids[:, :20], past_key_values=filled)

    def turn(moment):
        cache, heard = copy.deepcopy(filled), Heard()
        with interrupted(moment, where) as moments:
            greedy(model, ids, 10, past_key_values=cache, streamer=heard, use_mtp=kind == "drafts")
        said = ids if heard.ids is None else heard.ids
        assert_continues(model, peer, cache, torch.cat([said, tokens(2, 3, seed=1)], 1))
        return moments.count

    turn(None)  # the first call also checks the kernels
    for moment in random.Random(0).sample(range(1, turn(None)), 15):
        turn(moment)


def test_a_static_sliding_cache_that_cannot_be_mended_is_refused(checkpoint):
    model, ids = ours(checkpoint(HYBRID)), tokens(1, 21)
    cache = StaticCache(model.config, 40)
    model(ids[:, :20], past_key_values=cache)
    with model.model.layers[1].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(ids[:, 20:], past_key_values=cache)
    with pytest.raises(ValueError, match="half written"):
        model(ids[:, 20:], past_key_values=cache)
    cache.reset()
    assert_continues(model, stock(checkpoint(HYBRID)), cache, ids)


def share_buffers(model, cache):
    for pair in cache.storage.layers.values():
        for buffer in pair:
            buffer.share_memory_()


SHARES = {
    "cache": lambda model, cache: shared(cache),
    "buffers": share_buffers,
    "weights": lambda model, cache: [weight.share_memory_() for weight in model.parameters()],
}


@pytest.mark.parametrize("what", SHARES)
@pytest.mark.parametrize("name", [HYBRID, MOE])
def test_no_recording_outlives_the_memory_that_it_points_to(checkpoint, monkeypatch, name, what):
    monkeypatch.setattr("exaone_ernie.modeling.cache.storage.SMALLEST_BUCKET", 256)
    model, ids, cache, bystanders = ours(checkpoint(name)), tokens(1, 9), DynamicCache(), []

    def share_once():
        if heard.ids.shape[1] == 13:
            sizes = [t.numel() for t in (*model.parameters(), *cache.storage.layers[0] * 4)]
            SHARES[what](model, cache)
            bystanders.extend(torch.full((size,), 7.0) for size in sizes)  # they take the freed memory

    heard = Heard(share_once)
    assert torch.equal(greedy(model, ids, past_key_values=cache, streamer=heard), greedy(stock(checkpoint(name)), ids))
    assert bystanders and all((tensor == 7).all() for tensor in bystanders)


def test_a_callback_may_move_just_the_experts(checkpoint):
    model, ids, bystanders = ours(checkpoint(MOE)), tokens(1, 9), []
    model.unstack_experts()
    experts = [weight for name, weight in model.named_parameters() if ".experts." in name]

    def move_once():
        for weight in experts if heard.ids.shape[1] == 13 else ():
            old, weight.data = weight.data, weight.data.clone()
            bystanders.append(old.fill_(7))

    heard = Heard(move_once)
    assert torch.equal(greedy(model, ids, streamer=heard), greedy(stock(checkpoint(MOE)), ids)) and bystanders


def test_a_shared_cache_and_its_original_go_their_own_ways(checkpoint):
    model, peer = ours(checkpoint(HYBRID)), stock(checkpoint(HYBRID))
    first = greedy(model, tokens(1, 9), 3, return_dict_in_generate=True)
    caches = first.past_key_values, shared(first.past_key_values)
    turns = [torch.cat([first.sequences, tokens(1, 3, seed=seed)], 1) for seed in (1, 2)]
    for cache, ids in zip(caches, turns):
        model(ids[:, 11:13], past_key_values=cache)
    for cache, ids in zip(caches, turns):
        assert_continues(model, peer, cache, ids)


@pytest.mark.parametrize("reader", ["streamer", "criterion", "processor", "hook"])
@pytest.mark.parametrize("name", [HYBRID, MOE])
def test_reading_the_cache_during_generation(checkpoint, name, reader):
    def run(model):
        cache, seen = DynamicCache(config=model.config), []

        def read():
            if cache.get_seq_length() > 20:
                seen.append(cache.layers[3].keys[:, :, :20].clone())

        class Reads(StoppingCriteria):
            def __call__(self, input_ids, scores, **kwargs):
                read()
                return torch.tensor([False])

        options = {
            "streamer": {"streamer": Heard(read)},
            "criterion": {"stopping_criteria": [Reads()]},
            "processor": {"logits_processor": [lambda ids, scores: read() or scores]},
        }
        if reader == "hook":
            model.model.layers[1].register_forward_hook(lambda *_: read())
        return greedy(model, tokens(1, 20), 8, past_key_values=cache, **options.get(reader, {})), seen[-1]

    (got, keys), (wanted, stock_keys) = run(ours(checkpoint(name))), run(stock(checkpoint(name)))
    assert torch.equal(got, wanted)
    if name == HYBRID:  # ERNIE's rotation leaves the channels of its keys in another order
        assert_exact(keys, stock_keys)


def test_a_reader_in_another_thread_gets_a_copy_and_leaves_the_cache_alone(checkpoint):
    model, cache, ids, lengths = ours(checkpoint(HYBRID)), DynamicCache(), tokens(1, 20), []

    def read_from_a_thread(_, scores):
        lengths.append(pool.submit(lambda: cache.layers[3].keys.shape[2]).result())
        assert type(cache) is not DynamicCache  # turning back under the model's feet would be a race
        return scores

    with ThreadPoolExecutor() as pool:
        got = greedy(model, ids, 3, past_key_values=cache, logits_processor=[read_from_a_thread])
    assert torch.equal(got, greedy(stock(checkpoint(HYBRID)), ids, 3)) and lengths == [20, 21, 22]


def test_a_step_recorded_in_inference_mode_is_replayed_outside_it(checkpoint, monkeypatch):
    monkeypatch.setattr("exaone_ernie.modeling.cache.storage.SMALLEST_BUCKET", 256)
    model, ids = ours(checkpoint(ERNIE)), tokens(1, 9)
    with torch.inference_mode():
        first = greedy(model, ids, 4, return_dict_in_generate=True)
    second = greedy(model, first.sequences.clone(), 4, past_key_values=first.past_key_values)
    assert torch.equal(second, greedy(stock(checkpoint(ERNIE)), ids, 8))


def test_tokens_that_a_mask_hid_cannot_silently_come_back(checkpoint):
    model, ids, mask = ours(checkpoint(ERNIE)), tokens(1, 9), torch.ones(1, 9, dtype=torch.long)
    cache = model(ids[:, :8]).past_key_values
    model(ids[:, 8:], attention_mask=mask.index_fill(1, torch.arange(2, 6), 0), past_key_values=cache)
    cache.crop(-1)
    for shows_all in (mask, None):
        with pytest.raises(ValueError, match="an earlier mask hid"):
            model(ids[:, 8:], attention_mask=shows_all, past_key_values=cache)
    cache.crop(2)
    assert_continues(model, stock(checkpoint(ERNIE)), cache, ids)


def test_a_static_cache_stays_static_under_right_padding(checkpoint):
    model, ids, mask = ours(checkpoint(HYBRID)), tokens(1, 20), (torch.arange(20) < 18).long()[None]
    cache = StaticCache(model.config, 40)
    got = greedy(model, ids, 6, attention_mask=mask, past_key_values=cache)
    assert torch.equal(got[:, 20:], greedy(stock(checkpoint(HYBRID)), ids[:, :18], 6)[:, 18:])
    assert [layer.keys.shape[2] for layer in cache.layers] == [40] * 4


def test_an_edit_during_generation_is_refused_and_not_lost(checkpoint):
    model, cache = ours(checkpoint(ERNIE)), DynamicCache()
    heard = Heard(lambda: cache.get_seq_length() and cache.layers[0].values.zero_())
    with pytest.raises(ValueError, match="edit them between calls"):
        greedy(model, tokens(1, 5), past_key_values=cache, streamer=heard)


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}], ids=str)
def test_right_padding_with_a_chunked_prefill(checkpoint, options):
    model, peer, ids = ours(checkpoint(HYBRID)), stock(checkpoint(HYBRID)), tokens(1, 20)
    mask = (torch.arange(20) < 10).long()[None]
    got = greedy(model, ids, 6, attention_mask=mask, prefill_chunk_size=8, **options)
    assert torch.equal(got[:, 20:], greedy(peer, ids[:, :10], 6, **options)[:, 10:])


@pytest.mark.parametrize("count", [2, 3, 7])
def test_prompt_lookup_stays_inside_a_static_cache(checkpoint, count):
    pytest.importorskip("transformers", minversion="5.27")  # 5.17 refuses it
    ids = tokens(1, 7).repeat(1, 4)
    got = greedy(ours(checkpoint(ERNIE)), ids, count, prompt_lookup_num_tokens=6, cache_implementation="static")
    assert torch.equal(got, greedy(stock(checkpoint(ERNIE)), ids, count))


@pytest.mark.parametrize("name", [HYBRID, MOE])
def test_any_sequence_of_calls_equals_an_uncached_run(checkpoint, tmp_path_factory, name):
    folder, adapter = checkpoint(name), tmp_path_factory.mktemp("adapter")
    torch.manual_seed(0)
    lora = LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = get_peft_model(stock(folder), lora).eval()
    adapted.save_pretrained(adapter)
    plain, counts, seeds = stock(folder), st.integers(1, 30), st.integers(0, 99)

    class Conversation(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.model, self.peer, self.cache, self.ids = ours(folder), plain, DynamicCache(), tokens(2, 3)

        def say(self, count, seed):
            self.ids = torch.cat([self.ids, tokens(2, count, seed=seed)], 1)

        @rule(count=counts, seed=seeds)
        def forward(self, count, seed):
            self.say(count, seed)
            assert_continues(self.model, self.peer, self.cache, self.ids)
            self.say(1, seed)

        @rule(count=st.integers(1, 12), moment=st.none() | st.integers(1, 9000))
        def generate(self, count, moment):
            heard = Heard()
            with interrupted(moment):
                greedy(self.model, self.ids, count, past_key_values=self.cache, streamer=heard)
            start, self.ids = self.ids.shape[1], self.ids if heard.ids is None else heard.ids
            assert torch.equal(self.ids[:, start:], self.peer(self.ids).logits[:, start - 1 : -1].argmax(-1))

        @precondition(lambda self: self.cache.get_seq_length() > 3)
        @rule(count=st.integers(1, 3), seed=seeds)
        def crop(self, count, seed):
            try:
                self.cache.crop(-count)
            except (ValueError, RuntimeError) as error:  # ours and stock's, for keys past the window
                assert name == HYBRID and "sliding" in str(error)
            self.ids = self.ids[:, : self.cache.get_seq_length()]
            self.say(1, seed)

        @rule(
            how=st.sampled_from([copy.copy, copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c)), shared]),
            keeps=st.booleans(),
        )
        def duplicate(self, how, keeps):
            twin = how(self.cache)
            self.cache = twin if keeps else self.cache

        @rule()
        def read(self):
            assert all(layer.get_seq_length() == self.cache.get_seq_length() for layer in self.cache.layers)

        @precondition(lambda self: self.peer is plain)
        @rule(reloads=st.booleans())
        def save(self, reloads):
            self.model.save_pretrained(saved := tmp_path_factory.mktemp("saved"))
            self.model = ours(saved) if reloads else self.model

        @precondition(lambda self: self.peer is plain)
        @rule()
        def load_adapter(self):
            self.model.load_adapter(str(adapter))
            self.peer = adapted
            self.cache = DynamicCache()  # its keys were the other model's

        @invariant()
        def a_copy_of_the_cache_continues_exactly(self):
            assert_continues(self.model, self.peer, copy.deepcopy(self.cache), self.ids)

    run_state_machine_as_test(Conversation, settings=settings(max_examples=10, stateful_step_count=12))
