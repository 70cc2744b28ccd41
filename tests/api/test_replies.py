"""Reasoning, content and calls come apart alike, however the answer is cut."""

import json

import pytest
import torch
from formats import EXAONE_CHAT, SCRIPTS
from mock_hub import edit_json, make_source, make_tokenizer
from tiny import ERNIE, ours
from transformers import AutoTokenizer, pipeline

from exaone_ernie.chat import Answer
from exaone_ernie.hub_upload.build import build
from exaone_ernie.replies import Reply

QUESTION = [{"role": "user", "content": "Assistant: <think>?"}]


def parts(message):
    calls = [call["function"] for call in message.get("tool_calls", [])]
    return message.get("reasoning_content", ""), message["content"], calls


def prompt_of(tokenizer, thinking):
    return tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, enable_thinking=thinking)["input_ids"]


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_built_repos_tokenizer_parses_whole_and_cut_at_every_position(checkpoint, tmp_path, script):
    template, thinking, text, end, *wanted = SCRIPTS[script]
    source = make_source(checkpoint(ERNIE), tmp_path / "source", template)
    tokenizer = AutoTokenizer.from_pretrained(build(source, tmp_path / "repo"), trust_remote_code=False)
    prompt, text = prompt_of(tokenizer, thinking), text + end
    assert prompt == prompt_of(make_tokenizer(template), thinking)
    for form in (list, torch.tensor):
        assert list(parts(tokenizer.parse_response(form(tokenizer.encode(text)), prefix=form(prompt)))) == wanted
    for cut in range(len(text) + 1):
        parser = tokenizer.get_response_parser(prefix=prompt)
        parser.feed(text[:cut]), parser.feed(text[cut:])
        assert list(parts(parser.finalize()[0])) == wanted, cut


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_reply_streams_the_same_parts_byte_by_byte(script):
    template, thinking, text, _, *wanted = SCRIPTS[script]
    tokenizer = make_tokenizer(template)
    reply = Reply(tokenizer, prompt_of(tokenizer, thinking))
    assert reply.is_reasoning == thinking
    pieces = [piece for token in tokenizer.encode(text) for piece in reply.feed(token)] + reply.finish()
    streamed = ["".join(value for field, value in pieces if field == name) for name in ("reasoning_content", "content")]
    assert list(parts(reply.message)) == wanted and streamed == wanted[:2]


def test_a_stop_string_is_cut_off_and_a_false_start_is_not():
    tokenizer = make_tokenizer()
    for text, wanted in {"a끝 b끝!c": "a끝 b", "a끝": "a끝"}.items():
        reply = Reply(tokenizer, [5], ["끝!", "zz"], is_chat=False)
        for token in tokenizer.encode(text):
            reply.stops.is_met or reply.feed(token)
        reply.finish()
        assert reply.message["content"] == wanted


def test_a_stop_string_spares_the_reasoning():
    tokenizer = make_tokenizer(EXAONE_CHAT)
    reply = Reply(tokenizer, prompt_of(tokenizer, True), ["\n\n"])
    for token in tokenizer.encode("One.\n\nTwo.\n</think>\n\nYes.\n\nBut"):
        reply.feed(token)
    reply.finish()
    assert parts(reply.message) == ("One.\n\nTwo.", "Yes.", [])


def test_a_long_call_is_not_parsed_again_at_every_token():
    tokenizer, call = make_tokenizer(EXAONE_CHAT), {"name": "write", "arguments": {"text": "a>b " * 5000}}
    reply, feeds = Reply(tokenizer, prompt_of(tokenizer, False)), []
    feed, reply.parser.feed = reply.parser.feed, lambda text: feeds.append(text) or feed(text)
    for token in tokenizer.encode(f"<tool_call>{json.dumps(call)}</tool_call>"):
        reply.feed(token)
    reply.finish()
    assert parts(reply.message) == ("", "", [call]) and len(feeds) < 300


def test_build_keeps_the_sources_own_template_and_adds_none_to_an_unknown_format(checkpoint, tmp_path):
    own = {"start_anchor": "x", "fields": {"content": {}}}
    edit_json(
        make_source(checkpoint(ERNIE), tmp_path / "own", EXAONE_CHAT) / "tokenizer_config.json", response_template=own
    )
    make_source(checkpoint(ERNIE), tmp_path / "unknown")
    for name, wanted in {"own": own, "unknown": None}.items():
        settings = json.loads(
            (build(tmp_path / name, tmp_path / f"{name}-repo") / "tokenizer_config.json").read_bytes()
        )
        assert settings.get("response_template") == wanted


def test_pipeline_returns_the_parts(checkpoint, tmp_path):
    repo = build(make_source(checkpoint(ERNIE), tmp_path / "source", EXAONE_CHAT), tmp_path / "repo")
    tokenizer, (_, _, text, _, *wanted) = (
        AutoTokenizer.from_pretrained(repo, trust_remote_code=False),
        SCRIPTS["exaone calls"],
    )
    script = iter(ids := tokenizer.encode(text))
    options = {"prefix_allowed_tokens_fn": lambda *_: [next(script)], "max_new_tokens": len(ids), "do_sample": False}
    generator = pipeline("text-generation", model=ours(repo), tokenizer=tokenizer)
    chat = generator(QUESTION, tokenizer_encode_kwargs={"enable_thinking": True}, **options)[0]["generated_text"]
    assert list(parts(chat[-1])) == wanted


def test_chat_prints_the_reasoning_apart(capsys):
    template, thinking, text, _, reasoning, content, _ = SCRIPTS["ernie thinks"]
    answer = Answer(tokenizer := make_tokenizer(template), [2])
    for value in (torch.tensor([prompt_of(tokenizer, thinking)]), *torch.tensor([*tokenizer.encode(text), 2])[:, None]):
        answer.put(value)
    answer.end()
    assert tuple(capsys.readouterr()) == (content + "\n", reasoning + "\n\n")
