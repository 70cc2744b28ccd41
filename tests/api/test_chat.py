import io
import signal
import sys

import pytest
import torch
from mock_hub import TEMPLATE, edit_json, make_tokenizer, one_thread, refusal, source_fixture  # noqa: F401
from tiny import ERNIE, FAMILIES, HYBRID, ours, stock

from exaone_ernie.chat import Answer, Conversation
from exaone_ernie.cli import main
from exaone_ernie.modeling.cache.kv_cache import KVCache

# As the official templates drop past thoughts, this one keeps only the start of past answers.
FORGETFUL = TEMPLATE.replace("m.content", "m.content[:2] if m.role == 'assistant' else m.content")
pytestmark = pytest.mark.usefixtures("one_thread")


def expected(model, tokenizer, messages, count, **template):
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", **template)
    output = model.generate(**inputs, max_new_tokens=count, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(output).removesuffix("</s>").rstrip("\ufffd")


def pipe(monkeypatch, content):
    """Pipes as Windows makes them, in an encoding that has no Korean or Chinese. Returns the output's bytes."""
    output = io.BytesIO()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content), "cp1252"))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output, "cp1252"))
    return output


@pytest.mark.parametrize("template", [TEMPLATE, FORGETFUL], ids=["whole", "forgetful"])
@pytest.mark.parametrize("name", FAMILIES)
def test_each_turn_is_what_stock_answers_from_scratch(checkpoint, small_buckets, capsys, name, template):
    tokenizer, reference = make_tokenizer(template), stock(checkpoint(name))
    conversation = Conversation(ours(checkpoint(name)), tokenizer, "Be brief.", max_new_tokens=30)
    for question in ("Hello", "안녕하세요", "你好"):
        answer = conversation.ask(question)
        assert answer == expected(reference, tokenizer, conversation.messages[:-1], 30)
        assert capsys.readouterr().out == answer + "\n"
    assert len(conversation.messages) == 7 and type(conversation.cache) is KVCache


def test_a_later_turn_feeds_only_what_is_new(checkpoint):
    model, fed = ours(checkpoint(ERNIE)), []
    conversation = Conversation(model, make_tokenizer(), max_new_tokens=1)
    model.model.embed_tokens.register_forward_pre_hook(lambda module, inputs: fed.append(inputs[0].numel()))
    conversation.ask("a long question " * 10)
    assert max(fed) > 160
    fed.clear()
    conversation.ask("more")
    assert len("[user]more[assistant]") < max(fed) < 40


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_stops_the_answer_and_keeps_the_conversation(checkpoint, monkeypatch, presses):
    tokenizer, reference, calls, put = make_tokenizer(), stock(checkpoint(HYBRID)), [], Answer.put
    conversation = Conversation(ours(checkpoint(HYBRID)), tokenizer, max_new_tokens=30)

    def pressing(self, value):
        put(self, value)
        calls.append(value)
        for _ in range(presses if len(calls) == 5 else 0):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Answer, "put", pressing)
    handler = signal.getsignal(signal.SIGINT)
    cut = conversation.ask("Hello")
    assert cut == expected(reference, tokenizer, conversation.messages[:1], 6 - presses)
    assert signal.getsignal(signal.SIGINT) is handler and bool(conversation.cached) == (presses == 1)
    assert conversation.ask("Go on") == expected(reference, tokenizer, conversation.messages[:3], 30)


def test_korean_and_chinese_stream_in_whole_characters(capsys):
    text, tokenizer, pieces = "<think>\n하늘은 파랗다. 天空是蓝色的 🌏\n끝", make_tokenizer(), []
    answer = Answer(tokenizer, [2])
    answer.put(torch.tensor([[5, 6]]))
    for token in [*tokenizer.encode(text), 2]:
        answer.put(torch.tensor([token]))
        pieces.append(capsys.readouterr().out)
    answer.end()
    assert answer.reply.message["content"] == text and "".join(pieces) + capsys.readouterr().out == text + "\n"
    assert "天" in pieces


@pytest.mark.parametrize(("flag", "thinking"), [("--thinking", True), ("--no-thinking", False)])
def test_a_piped_prompt(source, monkeypatch, flag, thinking):
    edit_json(source / "generation_config.json", do_sample=True, cache_implementation="static", use_cache=False)
    messages = [{"role": "user", "content": "안녕\n你好"}]
    reference = stock(source)
    reference.generation_config.cache_implementation = None
    wanted = [expected(reference, make_tokenizer(), messages, 12, enable_thinking=on) for on in (False, True)]
    output = pipe(monkeypatch, "안녕\r\n你好\r\n".encode("utf-8-sig"))
    assert main(["chat", str(source), flag, "--greedy", "--max-new-tokens", "12", "--dtype", "float32"]) == 0
    assert wanted[0] != wanted[1] and output.getvalue().decode() == wanted[thinking] + "\n"


def test_the_models_own_sampling_is_the_default(source):
    edit_json(source / "generation_config.json", do_sample=True, temperature=2.0, max_new_tokens=8)
    model = ours(source)
    assert len({Conversation(model, make_tokenizer()).ask("Hello") for _ in range(3)}) == 3


def test_the_terminal_survives_ctrl_c_and_a_turn_that_is_too_long(source, monkeypatch, capsys):
    edit_json(source / "config.json", max_position_embeddings=40)
    typed = iter([KeyboardInterrupt, "", "long " * 20, "Hello", EOFError])

    def type_next(prompt):
        if isinstance(line := next(typed), str):
            return line
        raise line

    monkeypatch.setattr("builtins.input", type_next)
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    assert main(["chat", str(source), "--dtype", "float32"]) == 0
    printed = capsys.readouterr()
    room = 40 - len("[user]Hello.[assistant]")
    assert expected(stock(source), make_tokenizer(), [{"role": "user", "content": "Hello"}], room) in printed.out
    assert "context limit of 40" in printed.err


def test_what_cannot_chat_is_named(source, checkpoint, monkeypatch, capsys):
    def cause(model, *options, prompt="Hello"):
        monkeypatch.setattr(sys, "stdin", io.StringIO(prompt))
        return refusal(capsys, "chat", model, *options)

    assert "is empty" in cause(source, prompt=" \n")
    assert "no tokenizer" in cause(checkpoint(ERNIE))
    (source / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    assert "no switch for thinking" in cause(source, "--no-thinking")
    (source / "chat_template.jinja").unlink()
    assert "no chat template" in cause(source)
