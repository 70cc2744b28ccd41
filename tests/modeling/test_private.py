"""When a library renames something private, the result stays right or the model refuses."""

import ast
import gc
import sys
from types import CodeType, FunctionType, ModuleType

import pytest
import torch
from tiny import HYBRID, MOE, assert_exact, greedy, ours, stock, tokens
from transformers import GenerationMixin

from exaone_ernie.modeling import bundle, private

FEATURES = {name: value for name, value in vars(private).items() if isinstance(value, private.Feature)}
NAMES = {
    entry.partition("(")[0]: feature
    for feature in sorted(FEATURES.values(), key=lambda feature: feature.refuses)
    for entry in feature.names
    if entry.startswith("_")
}
LIBRARIES = ("torch", "transformers", "accelerate")


def test_every_private_name_that_we_use_is_listed():
    modules = [m for family in ("exaone4", "ernie4_5_moe") for m in bundle.reachable(f"modeling/modeling_{family}")]
    nodes = [node for module in modules for node in ast.walk(module.tree)]
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    inherited = {
        name
        for base in (torch.nn.Module, private.PreTrainedModel, private.PreTrainedConfig, GenerationMixin)
        for name in dir(base)
    }
    words = {getattr(node, field, None) for node in nodes for field in ("attr", "name", "id", "arg")}
    words |= {node.value for node in nodes if isinstance(node, ast.Constant)}
    used = {w for w in words if isinstance(w, str) and w.isidentifier() and w[0] == "_" and w[1:2].islower()}
    suffixes = {"_proj", "_shape", "_token_id", "_weight", "_zero_point"}
    not_private = suffixes | {"_replace"}  # a named tuple's method
    assert used - (defined - inherited) - not_private == NAMES.keys() | private.HARMLESS.keys()


def test_everything_works_on_the_versions_that_we_support():
    assert [feature.fault for feature in FEATURES.values() if not feature.works()] == []


@pytest.fixture(scope="module")
def library_code(checkpoint):
    """Every function and namespace of the libraries that a load, a pass and a save go through."""
    greedy(ours(checkpoint(MOE)), tokens(1, 3), 2, prompt_lookup_num_tokens=1), stock(checkpoint(MOE))
    gc.unfreeze()  # frozen objects are not listed
    things = gc.get_objects()

    def is_theirs(name):
        return isinstance(name, str) and name.partition(".")[0] in LIBRARIES

    functions = [f for f in things if type(f) is FunctionType and is_theirs(f.__globals__.get("__name__"))]
    classes = [c for c in things if issubclass(type(c), type) and is_theirs(vars(c).get("__module__"))]
    modules = [m for name, m in sys.modules.items() if is_theirs(name) and type(m) is ModuleType]
    return functions, classes + modules


def rename(monkeypatch, library_code, old):
    """As a new release would: in the libraries' own code too, so that they go on working."""
    functions, namespaces = library_code
    new = f"{old}_renamed"

    def swapped(words):
        return tuple(map(swap, words))

    def swap(word):
        if isinstance(word, CodeType):
            parts = {part: swapped(getattr(word, part)) for part in ("co_names", "co_varnames", "co_consts")}
            return word.replace(**parts)
        return swapped(word) if type(word) is tuple else new if type(word) is str and word == old else word

    def mentions(code):
        inner = (word for word in code.co_consts if isinstance(word, CodeType))
        in_tuples = any(
            old in word for word in code.co_consts if type(word) is tuple and all(type(w) is str for w in word)
        )
        return (
            old in code.co_names
            or old in code.co_varnames
            or in_tuples
            or any(type(w) is str and w == old for w in code.co_consts)
            or any(map(mentions, inner))
        )

    for function in functions:
        if mentions(function.__code__):
            monkeypatch.setattr(function, "__code__", swap(function.__code__))
    for namespace in namespaces:
        if old in vars(namespace):
            monkeypatch.setattr(namespace, new, vars(namespace)[old], raising=False)
            monkeypatch.delattr(namespace, old)
    for mode, method in list((table := sys.modules[GenerationMixin.__module__].GENERATION_MODES_MAPPING).items()):
        monkeypatch.setitem(table, mode, swap(method))


@pytest.fixture
def first_use():
    """Features are checked once, so they must forget that here."""

    def forget():
        for feature in FEATURES.values():
            vars(feature).pop("fault", None)

    forget()
    yield
    forget()


IDS, MASK = tokens(2, 70), (torch.arange(70) < torch.tensor([[70], [61]])).long()


@pytest.fixture(scope="module")
def wanted(checkpoint):
    peer = stock(checkpoint(MOE))
    with torch.no_grad():
        rows = [greedy(peer, IDS[i : i + 1, :length], 4)[0, -4:] for i, length in enumerate((70, 61))]
        return torch.stack(rows), peer(IDS, labels=IDS).loss, peer(IDS).logits


def exercise(folder, wanted, saved):
    """The outcome of each use: right, or an error."""
    answers, loss, logits = wanted

    def plain():
        assert torch.equal(greedy(ours(folder), IDS[:1], 4)[0, -4:], answers[0])

    def right_padding():
        got = greedy(ours(folder), IDS, 4, attention_mask=MASK, prefill_chunk_size=64)
        assert torch.equal(got[:, -4:], answers)

    def drafts():
        assert torch.equal(greedy(ours(folder), IDS[:1], 4, prompt_lookup_num_tokens=2)[0, -4:], answers[0])

    def losses():
        model = ours(folder)
        torch.testing.assert_close(model(IDS, labels=IDS).loss, loss)
        model.loss_function = lambda *args, **kwargs: torch.tensor(7.0)
        assert model(IDS, labels=IDS).loss == 7

    @torch.no_grad()
    def hook():
        model = ours(folder)
        model.model.norm.register_forward_hook(lambda _, __, out: -out)
        assert_exact(model(IDS).logits, -logits)

    @torch.no_grad()
    def cast_and_save():
        ours(folder, "auto", experts_on_demand=True).save_pretrained(saved)
        assert_exact(ours(saved).bfloat16().float()(IDS).logits, logits)

    errors = []
    for use in (plain, right_padding, drafts, losses, hook, cast_and_save):
        try:
            use()
        except RuntimeError as error:
            errors.append(str(error))
    return errors


@pytest.mark.parametrize("name", NAMES)
def test_a_renamed_name_is_survived_with_one_warning_or_refused(
    checkpoint, wanted, library_code, first_use, monkeypatch, said, tmp_path, name
):
    folder = checkpoint(MOE)
    if name == "_make_wrapper_subclass":  # it lies in a class written in C, where it can only be hidden
        monkeypatch.setattr(private.DEFERRED_TENSORS, "owner", object)
        monkeypatch.setattr(torch.Tensor, name, None, raising=False)
    else:
        rename(monkeypatch, library_code, name)
    errors = exercise(folder, wanted, tmp_path)
    assert all(name in error for error in errors) and bool(errors) == NAMES[name].refuses
    assert not NAMES[name].works()
    assert NAMES[name].refuses or sum(name in message for message in said) == 1


def test_a_changed_signature_counts_as_a_change(checkpoint, first_use, monkeypatch, said):
    sample = GenerationMixin._sample

    def with_a_new_parameter(self, input_ids, novelty=None, **kwargs):
        return sample(self, input_ids, **kwargs)

    monkeypatch.setattr(GenerationMixin, "_sample", with_a_new_parameter)
    assert torch.equal(*(greedy(load(checkpoint(HYBRID)), IDS, 4) for load in (ours, stock)))
    assert len(said) == 1 and "_sample(" in said[0]


def test_an_unknown_pointer_to_an_adapter_is_refused(checkpoint):
    with pytest.raises(RuntimeError, match="_adapter_path, which may name an adapter"):
        ours(checkpoint(HYBRID), adapter_kwargs={"_adapter_path": "somewhere"})
