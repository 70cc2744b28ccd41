"""The real `openai` client against the server, on loopback."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import openai
import pytest
import torch
from formats import CALL, EXAONE_CHAT, SCRIPTS
from mock_hub import make_tokenizer, refusal
from server import NAME, serving, wait_until
from tiny import ERNIE, HYBRID, greedy, ours, stock, tokens
from transformers import AutoTokenizer

from exaone_ernie.serving import worker as worker_module
from exaone_ernie.serving.choosing import Choosing
from exaone_ernie.serving.jobs import Job

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/name"}, "size": {"enum": ["large", "small"]}},
    "required": ["city", "size"],
    "additionalProperties": False,
    "$defs": {"name": {"type": "string", "maxLength": 9}},
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]


@pytest.fixture(scope="module")
def trained(stand_in):
    model, tokenizer = ours(stand_in, torch.bfloat16), AutoTokenizer.from_pretrained(stand_in)
    with serving(model, tokenizer) as (client, worker):
        yield client, worker


@pytest.fixture
def tiny(checkpoint, small_buckets):
    with serving(ours(checkpoint(HYBRID)), make_tokenizer(EXAONE_CHAT)) as (client, worker):
        yield client, worker


def chat(client, messages=FRANCE, **options):
    return client.chat.completions.create(
        model=NAME, messages=messages, **{"temperature": 0, "max_tokens": 20} | options
    )


def complete(client, prompt, **options):
    return client.completions.create(model=NAME, prompt=prompt, **{"temperature": 0, "max_tokens": 30} | options)


def post(client, body, path="/v1/chat/completions", **headers):
    connection = HTTPConnection("127.0.0.1", client.base_url.port)
    content = body if isinstance(body, bytes) else json.dumps({"model": NAME, "messages": FRANCE} | body)
    connection.request("POST", path, content, {"Content-Type": "application/json"} | headers)
    return connection


@pytest.fixture
def gate(monkeypatch):
    """Holds the model at its next token while it is cleared. `gate.jobs` has every job that took one."""
    gate, take = threading.Event(), Job.take
    gate.jobs = []

    def held(job, token):
        gate.jobs += [job] * (job not in gate.jobs)
        assert gate.wait(120)
        take(job, token)

    monkeypatch.setattr(Job, "take", held)
    yield gate
    gate.set()


# On trained weights


def test_a_chat_whole_and_streamed_is_what_generate_gives(trained):
    client, worker = trained
    whole, chunks = chat(client), list(chat(client, stream=True, stream_options={"include_usage": True}))
    ids = worker.tokenizer.apply_chat_template(FRANCE, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    wanted = greedy(worker.model, ids, 20, eos_token_id=2)[0, ids.shape[1] :]
    assert whole.choices[0].message.content == worker.tokenizer.decode(wanted[:-1]) and "Paris" in str(whole)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == whole.choices[0].message.content
    assert whole.choices[0].finish_reason == chunks[-2].choices[0].finish_reason == "stop"
    usage = chunks[-1].usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (ids.shape[1], len(wanted))
    assert usage.prompt_tokens_details.cached_tokens == ids.shape[1] - 1
    assert [model.id for model in client.models.list()] == [client.models.retrieve(NAME).id] == [NAME]


def test_stop_strings_lengths_and_biases(trained):
    client, worker = trained
    assert chat(client, stop=["ris"]).choices[0].message.content.endswith("is Pa")
    assert chat(client, max_completion_tokens=2).choices[0].finish_reason == "length"
    assert "Paris" in chat(client, stop=[""], service_tier="auto", modalities=["text"]).choices[0].message.content
    with pytest.raises(openai.BadRequestError, match="one prompt in each request"):
        complete(client, ["a", "b"])
    (paris,) = worker.tokenizer.encode(" Paris")
    assert complete(client, ["The capital of France is"], max_tokens=1).choices[0].text == " Paris"
    assert (
        "Paris"
        not in complete(client, "The capital of France is", max_tokens=1, logit_bias={paris: -100}).choices[0].text
    )


def test_a_json_schema_and_a_forced_call_are_enforced(trained):
    form = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    answer = json.loads(chat(trained[0], response_format=form, max_tokens=60).choices[0].message.content)
    choice = chat(trained[0], tools=TOOLS, tool_choice="required", max_tokens=60).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name, choice.message.content) == ("tool_calls", "weather", None)
    for found in (answer, json.loads(call.function.arguments)):
        assert list(found) == ["city", "size"] and found["size"] in ("large", "small") and len(found["city"]) <= 9


REFUSED = {
    "not json": (b"{", 400, "Invalid JSON"),
    "a lone surrogate": (rb'{"model": "test/model", "messages": [{"role": "user", "content": "\ud800"}]}', 400, "JSON"),
    "too large": (b" " * (5 << 20), 413, "larger than"),
    "another model": ({"model": "../other"}, 404, NAME),
    "no messages": ({"messages": []}, 400, "messages"),
    "an image": ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "content.0.type"),
    "unknown": ({"chat_template": "{{ 1 }}"}, 400, "chat_template"),
    "template options": ({"chat_template_kwargs": {"chat_template": "x"}}, 400, "chat_template"),
    "n": ({"n": 2}, 400, "n: "),
    "temperature": ({"temperature": -1}, 400, "temperature"),
    "too long": ({"messages": [{"role": "user", "content": "a " * 9000}]}, 400, "context holds 8192"),
    "far too long": ({"messages": [{"role": "user", "content": "a " * 10**6}]}, 400, "characters"),
    "answer too long": ({"max_tokens": 9000}, 400, "context holds 8192"),
    "bias": ({"logit_bias": {"999999": 1}}, 400, "logit_bias"),
    "tools": ({"tools": TOOLS}, 400, "takes no tools"),
    "tool choice": ({"tool_choice": "required"}, 400, "not in tools"),
    "tools and a form": ({"tools": TOOLS, "response_format": {"type": "json_object"}}, 400, "no room for a call"),
    "deep arguments": (
        {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "[" * 5000}}]}]},
        400,
        "not JSON",
    ),
    "thinking": ({"reasoning_effort": "high"}, 400, "no switch"),
    "schema": ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/x"}}}}, 400, "schema"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_request_is_told_its_cause(trained, case):
    body, status, cause = REFUSED[case]
    response = post(trained[0], body).getresponse()
    assert response.status == status and cause in json.load(response)["error"]["message"]


def test_web_pages_and_unknown_routes_are_refused(trained):
    requests = {415: {"Content-Type": "text/plain"}, 403: {"Host": "rebound.example"}, 404: {"path": "/v1/load"}}
    for status, options in requests.items():
        response = post(trained[0], {}, **options).getresponse()
        assert response.status == status and json.load(response)["error"]["message"]


# On a tiny hybrid model in float32, where stock is the reference


def test_batched_requests_get_what_each_gets_alone(checkpoint, tiny, gate):
    client, worker = tiny
    prompts = [tokens(n, seed=n).tolist() for n in (30, 3, 17, 9, 22)]
    extras = [
        {"temperature": 0.9, "seed": 5, "top_p": 0.9},
        {},
        {"logprobs": 2},
        {"frequency_penalty": 2},
        {"max_tokens": 4},
    ]
    calls = [partial(complete, client, prompt, **extra) for prompt, extra in zip(prompts, extras)]
    sizes, generate = [], worker._generate
    worker._generate = lambda jobs: sizes.append(len(jobs)) or generate(jobs)
    with ThreadPoolExecutor(5) as pool:
        futures = [pool.submit(calls[0])]
        wait_until(lambda: gate.jobs)
        futures += map(pool.submit, calls[1:])
        wait_until(lambda: len(worker.waiting) == 4)
        gate.set()
        together = [future.result().choices[0] for future in futures]
    assert sizes[:2] == [1, 5] and [choice.text for choice in together] == [call().choices[0].text for call in calls]
    peer, answers = stock(checkpoint(HYBRID)), {tuple(job.prompt): job.answer for job in gate.jobs}
    torch.manual_seed(5)
    sample = greedy(
        peer, torch.tensor(prompts[:1]), 30, do_sample=True, temperature=0.9, top_p=0.9, top_k=0, eos_token_id=2
    )
    assert answers[tuple(prompts[0])] == sample[0, 30:].tolist()
    out = greedy(peer, torch.tensor(prompts[2:3]), 30, output_logits=True, return_dict_in_generate=True)
    wanted = torch.cat(out.logits).log_softmax(-1).amax(-1)
    torch.testing.assert_close(torch.tensor(together[2].logprobs.token_logprobs), wanted, atol=2e-4, rtol=0)


def test_a_prefix_is_reused_as_far_as_the_sliding_layers_allow_and_within_its_budget(checkpoint, tiny, gate):
    (client, worker), peer, start = tiny, stock(checkpoint(HYBRID)), tokens(60).tolist()
    gate.set()

    def cached(prompt):
        usage = complete(client, prompt, max_tokens=3).usage
        assert gate.jobs[-1].answer == greedy(peer, torch.tensor([prompt]), 3)[0, -3:].tolist()
        wait_until(lambda: not worker.running)
        return usage.prompt_tokens_details.cached_tokens

    assert [cached(prompt) for prompt in (start, [*start, 7, 8], start[:20], [*start[:20], 9])] == [0, 60, 0, 20]
    worker.prefixes.budget = 100_000
    for seed in range(1, 5):
        cached(tokens(20, seed=seed).tolist())
    assert 0 < sum(prefix.nbytes for prefix in worker.prefixes.kept) <= 100_000 and cached(start) == 0


def test_a_row_that_ends_early_keeps_its_window_for_the_next_turn(tiny, gate):
    (client, worker), prompts = tiny, [tokens(30, seed=seed).tolist() for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        for prompt, count in zip(prompts, (80, 80, 3)):
            pool.submit(complete, client, prompt, max_tokens=count)
        wait_until(lambda: len(worker.waiting) + len(worker.running) == 3)
        gate.set()
    wait_until(lambda: not worker.running)
    (short,) = (job for job in gate.jobs if job.prompt == prompts[2])
    assert complete(client, [*short.text, 9], max_tokens=1).usage.prompt_tokens_details.cached_tokens >= 32


def test_a_long_prompt_is_read_in_slices_which_a_hang_up_ends_and_others_reuse(checkpoint, tiny):
    (client, worker), prompt, slices = tiny, tokens(100).tolist(), []
    worker.slice, read = 20, worker._read_slice

    def read_and_wait(job):
        read(job)
        slices.append(job)
        wait_until(lambda: len(slices) != 2 or job.is_done)

    worker._read_slice = read_and_wait
    abandoned = post(client, json.dumps({"model": NAME, "prompt": prompt}).encode(), "/v1/completions")
    wait_until(lambda: len(slices) == 2)
    abandoned.close()
    wait_until(lambda: not worker.running)
    assert len(slices) == 2
    other = prompt[:50] + tokens(45, seed=1).tolist()
    assert complete(client, other).usage.prompt_tokens_details.cached_tokens == 40
    assert slices[-1].answer == greedy(stock(checkpoint(HYBRID)), torch.tensor([other]), 30)[0, -30:].tolist()


def test_a_batch_that_outgrows_its_memory_takes_turns(tiny, gate, monkeypatch):
    (client, worker), prompts = tiny, [tokens(9, seed=seed).tolist() for seed in range(3)]
    monkeypatch.setattr(worker_module, "USUAL_ANSWER", 2)
    worker.most_slots = 45
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(complete, client, prompt) for prompt in prompts]
        wait_until(lambda: len(worker.waiting) + len(worker.running) == 3)
        gate.set()
        together = [future.result().choices[0].text for future in futures]
    assert together == [complete(client, prompt).choices[0].text for prompt in prompts]


def dictate(monkeypatch, worker, text):
    ids = [*worker.tokenizer.encode(text), 2]
    monkeypatch.setattr(Choosing, "needs_only_processors", False)
    monkeypatch.setattr(Choosing, "choose", lambda self, logits, prompt, answer, _: (ids[len(answer)], None))


def test_calls_come_only_as_far_as_they_are_allowed(tiny, monkeypatch):
    dictate(monkeypatch, tiny[1], text := f"<tool_call>{CALL}</tool_call>\n" * 2 + "So.")
    once = chat(tiny[0], tools=TOOLS, parallel_tool_calls=False, max_tokens=400).choices[0].message
    assert (len(once.tool_calls), once.content) == (1, None)
    for options in ({}, {"tools": TOOLS, "tool_choice": "none"}):
        never = chat(tiny[0], max_tokens=400, **options).choices[0]
        assert (never.message.tool_calls, never.message.content, never.finish_reason) == (None, text, "stop")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("script", ["exaone thinks", "exaone calls", "malformed call 0"])
def test_reasoning_and_calls_reach_the_client_apart(tiny, monkeypatch, script, stream):
    (client, worker), (_, thinking, text, _, *wanted) = tiny, SCRIPTS[script]
    dictate(monkeypatch, worker, text)
    options = {"tools": TOOLS, "reasoning_effort": "high" if thinking else "none", "max_tokens": 400}
    answer = chat(client, stream=stream, **options)
    messages = [chunk.choices[0].delta for chunk in answer] if stream else [answer.choices[0].message]
    texts = ["".join(getattr(m, name, None) or "" for m in messages) for name in ("reasoning_content", "content")]
    calls = [call.function for message in messages for call in message.tool_calls or ()]
    assert [*texts, [{"name": f.name, "arguments": json.loads(f.arguments)} for f in calls]] == wanted
    if calls and not stream:
        result = {"role": "tool", "tool_call_id": messages[0].tool_calls[0].id, "content": "맑음"}
        assert chat(client, [*FRANCE, messages[0], result], **options).usage.prompt_tokens_details.cached_tokens == 0


def test_the_manuals_tool_call_runs_from_start_to_end(tiny, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "serving.md").read_text(encoding="utf-8")
    dictate(monkeypatch, tiny[1], f"<tool_call>{CALL}</tool_call>")
    exec(manual.split("```python")[1].split("```")[0].replace("8000", str(tiny[0].base_url.port)), example := {})
    assert json.loads(example["messages"][-1]["content"])["city"] == json.loads(CALL)["arguments"]["city"]


def test_a_keyword_that_cannot_be_enforced_is_refused_unless_the_schema_is_lenient(trained):
    def answer(**extra):
        schema = {"type": "array", "items": {"const": 1}, "minItems": 1, "maxItems": 1, "uniqueItems": True}
        form = {"type": "json_schema", "json_schema": {"name": "one", "schema": schema | extra}}
        return json.loads(chat(trained[0], response_format=form).choices[0].message.content)

    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        answer()
    assert answer(**{"x-guidance": {"lenient": True}}) == [1]


def test_a_schema_binds_only_after_the_reasoning(tiny, monkeypatch):
    (client, worker), choose = tiny, Choosing.choose
    thought = worker.tokenizer.encode("Hm</think>")

    def thinking_first(self, logits, prompt, answer, is_reasoning):
        if len(answer) < len(thought):
            logits = logits.index_fill(0, torch.tensor(thought[len(answer)]), 99).index_fill(0, torch.tensor(2), 999)
        return choose(self, logits, prompt, answer, is_reasoning)

    monkeypatch.setattr(Choosing, "choose", thinking_first)
    form = {"type": "json_schema", "json_schema": {"name": "one", "schema": {"const": [1]}}}
    message = chat(client, response_format=form, reasoning_effort="low").choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm", "[1]")


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_and_a_client_that_hangs_up_disturb_nobody(tiny, gate, monkeypatch, stream):
    client, worker = tiny
    monkeypatch.setattr(worker_module, "MOST_WAITING", 1)
    abandoned = post(client, {"stream": stream, "max_tokens": 5000, "temperature": 0})
    wait_until(lambda: gate.jobs)
    with ThreadPoolExecutor(1) as pool:
        patient = pool.submit(complete, client, [5, 6, 7])
        wait_until(lambda: worker.waiting)
        with pytest.raises(openai.RateLimitError, match="waiting already"):
            complete(client, [8])
        abandoned.close()
        wait_until(lambda: gate.jobs[0].is_done)
        gate.set()
        assert patient.result().choices[0].text == complete(client, [5, 6, 7]).choices[0].text
    assert len(gate.jobs[0].answer) == 1


def test_a_failure_of_the_model_is_a_500_for_its_request_only(tiny):
    client, worker = tiny
    with worker.model.model.norm.register_forward_hook(lambda *_: 1 / 0), pytest.raises(openai.InternalServerError):
        complete(client, [5])
    assert complete(client, [5]).usage.completion_tokens == 30


def test_the_api_key(checkpoint, capsys):
    with serving(ours(checkpoint(ERNIE)), make_tokenizer(), api_key="secret") as (client, _):
        assert client.models.list().data
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="guess").models.list()
    assert "API key is empty" in refusal(capsys, "serve", checkpoint(ERNIE), "--api-key", "")
    assert "no tokenizer" in refusal(capsys, "serve", checkpoint(ERNIE))
