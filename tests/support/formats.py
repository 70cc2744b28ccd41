"""Small chat templates in the three families' formats, and answers written in each."""

EXAONE_CHAT = (
    "{% if tools %}[|system|]\n{{ tools | tojson }}[|endofturn|]\n{% endif %}"
    "{% for m in messages %}[|{{ m.role }}|]\n{{ m.content }}"
    "{% for call in m.tool_calls or () %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "[|endofturn|]\n{% endfor %}"
    "{% if add_generation_prompt %}{{ '[|assistant|]\n<think>\n' }}"
    "{% if not enable_thinking %}{{ '\n</think>\n\n' }}{% endif %}{% endif %}"
)
THINKING_CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ '<response>\n' + m.content + '\n</response>\n' if m.role == 'assistant' else m.content }}<|im_end|>\n\n"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n' }}{% endif %}"
)
ERNIE_CHAT = (
    "<|begin_of_sentence|>{% for m in messages %}"
    "{{ 'User: ' + m.content + '\n' if m.role == 'user' else 'Assistant: ' + m.content + '<|end_of_sentence|>' }}"
    "{% endfor %}{% if add_generation_prompt %}Assistant: {% endif %}"
)
CALL = '{"name": "weather", "arguments": {"city": "서울 \\"}", "days": [1, -2.5e3, null, {}]}}'
CALLED = {"name": "weather", "arguments": {"city": '서울 "}', "days": [1, -2500.0, None, {}]}}
BROKEN = ['{"name": "weather", "arguments": {"city": }}', '{"name": 3, "arguments": {}}', "weather(서울)"]
BROKEN += ['{"name": "weather", "arguments": "{}"}']

# The chat template, whether it thinks, the model's text and its end mark; then the reasoning, content and calls.
SCRIPTS = {
    "exaone": (
        EXAONE_CHAT,
        False,
        "하늘은 파랗다. <think> is a tag.",
        "[|endofturn|]",
        "",
        "하늘은 파랗다. <think> is a tag.",
        [],
    ),
    "exaone thinks": (
        EXAONE_CHAT,
        True,
        "음.\n\n그래.\n</think>\n\n네 🌏",
        "[|endofturn|]",
        "음.\n\n그래.",
        "네 🌏",
        [],
    ),
    "exaone is cut off": (EXAONE_CHAT, True, "a < b", "", "a < b", "", []),
    "exaone calls": (
        EXAONE_CHAT,
        True,
        f"Hm.\n</think>\n\nOne moment.\n<tool_call>{CALL}</tool_call>\n<tool_call>{CALL}</tool_call>",
        "[|endofturn|]",
        "Hm.",
        "One moment.",
        [CALLED, CALLED],
    ),
    "ernie": (ERNIE_CHAT, False, "天空是蓝色的。\n<think>", "</s>", "", "天空是蓝色的。\n<think>", []),
    "ernie thinks": (
        THINKING_CHAT,
        True,
        "嗯。\n</think>\n<response>\n用 </response> 结束。\n</response>\n",
        "<|im_end|>",
        "嗯。",
        "用 </response> 结束。",
        [],
    ),
    "ernie calls": (
        THINKING_CHAT,
        True,
        f"嗯。\n</think>\n\n<tool_call>\n{CALL}\n</tool_call>\n",
        "<|im_end|>",
        "嗯。",
        "",
        [CALLED],
    ),
    "exaone in a batch": (EXAONE_CHAT, False, "[PAD] 네", "[|endofturn|][PAD][PAD]", "", "[PAD] 네", []),
    "ernie in a batch": (THINKING_CHAT, True, "嗯", "<|im_end|></s><unk><unk>", "嗯", "", []),
    "text around a call": (
        EXAONE_CHAT,
        False,
        f"So\n<tool_call>{CALL}</tool_call>\nThen",
        "",
        "",
        "So\nThen",
        [CALLED],
    ),
    "ernie writes HTML": (ERNIE_CHAT, False, "<s>old</s> new", "</s>", "", "<s>old</s> new", []),
    "ernie calls, then answers": (
        THINKING_CHAT,
        True,
        f"嗯\n</think>\n<tool_call>{CALL}</tool_call>\n<response>\n<s>a</s> b\n</response>\n",
        "</s>",
        "嗯",
        "<s>a</s> b",
        [CALLED],
    ),
    "an unfinished call": (EXAONE_CHAT, False, f"<tool_call>{CALL[:30]}", "", "", f"<tool_call>{CALL[:30]}", []),
    **{
        f"malformed call {i}": (EXAONE_CHAT, False, text, "", "", text, [])
        for i, text in enumerate(f"So <tool_call>{call}</tool_call>." for call in BROKEN)
    },
}
