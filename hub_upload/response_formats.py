"""A `response_template` for each chat format, with which transformers parses its answers."""

from ..configuration.configuration_common import Json

# Only well-formed JSON opens a tool call, so that a malformed one comes back as text.
SPACE = r"[ \t\r\n]*+"
STRING = r'"(?:(?!</tool_call>)[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+"'
NUMBER = r"-?(?:0|[1-9][0-9]{0,99})(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
ITEM = f"{SPACE}(?&value){SPACE}"
MEMBER = f"{SPACE}{STRING}{SPACE}:{ITEM}"
VALUE = (
    rf"(?P<value>{STRING}|{NUMBER}|true|false|null"
    rf"|\[(?:{ITEM}(?:,{ITEM})*+|{SPACE})\]|\{{(?:{MEMBER}(?:,{MEMBER})*+|{SPACE})\}})"
)
NAME = f'{SPACE}"name"{SPACE}:{SPACE}{STRING}{SPACE}'
ARGUMENTS = rf'{SPACE}"arguments"{SPACE}:{SPACE}(?=\{{){ITEM}'
CALL = rf"{SPACE}\{{(?:{NAME},{ARGUMENTS}|{ARGUMENTS},{NAME})\}}{SPACE}"

TOOL_CALLS: Json = {
    "open_pattern": rf"\s*<tool_call>(?={CALL}</tool_call>)(?(DEFINE){VALUE})",
    "close_pattern": r"</tool_call>(?:\s*\Z)?",
    "content": "json",
    "repeats": True,
    "transform": {"type": "function", "function": "{content}"},
}


def _ending(marks: str) -> str:
    """Only padding may follow: in the middle of an answer, `</s>` closes an HTML element."""
    return rf"(?:{marks})(?:{marks}|\[PAD\]|<unk>|<pad>|\s)*+\Z"


EXAONE_END = _ending(r"\[\|endofturn\|\]")
ERNIE_END = _ending(r"<\|im_end\|>|<\|end_of_sentence\|>|</s>")


def _reasoning(end: str) -> Json:
    return {"open_pattern": r"\A\s*<think>\s*", "close_pattern": rf"\s*(?:</think>\s*|{end})"}


def _template(start: str, marks: str, **fields: Json) -> Json:
    """`marks` matches what is no part of the content."""
    content = {
        "close_pattern": marks,
        "content_args": {"strip": False},
        "repeats": True,
        "join": "",
    }
    return {
        "defaults": {"role": "assistant", "content": ""},
        "start_anchor": start,
        "fields": {**fields, "content": content},
    }


# By the marks that a chat template of that format contains.
FORMATS: dict[tuple[str, ...], Json] = {
    ("[|assistant|]", "[|endofturn|]", "<think>"): _template(
        "[|assistant|]\n",
        rf"\s*{EXAONE_END}",
        reasoning_content=_reasoning(EXAONE_END),
        tool_calls=TOOL_CALLS,
    ),
    ("<|im_start|>", "<think>", "<response>"): _template(
        "<|im_start|>assistant\n",
        r"(?<=</think>\s*|</tool_call>)\s*<response>\n?"
        rf"|\s*</response>\s*(?=<tool_call>|{ERNIE_END}|\Z)|\s*{ERNIE_END}",
        reasoning_content=_reasoning(ERNIE_END),
        tool_calls=TOOL_CALLS,
    ),
    ("User: ", "Assistant: ", "<|end_of_sentence|>"): _template("Assistant: ", ERNIE_END),
}


def response_template(chat_template: object) -> Json | None:
    """None for a format that we do not know."""
    if not isinstance(chat_template, str):
        return None
    found = (
        template for marks, template in FORMATS.items() if all(m in chat_template for m in marks)
    )
    return next(found, None)
