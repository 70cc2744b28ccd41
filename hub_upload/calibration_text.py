"""The text on which rounding is calibrated: the model's own, or the user's."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from .companions import decoded

ROWS, NEW_TOKENS = 64, 112
# Of a user's file, at most so many pieces of this length count.
PIECES, PIECE_TOKENS = 32, 512
# The model writes the user's turn too. These first words steer it to each language that it knows.
OPENERS = (
    "", "What", "Write", "Explain", "I", "Solve", "Here is", "Create a function",
    "다음", "어떻게", "저는", "한국", "请", "如何", "我", "为什么", "Por qué",
)  # fmt: skip
Text = list[Tensor]  # the token ids of each document


class Progress(tqdm):
    """A streamer."""

    def put(self, tokens: Tensor) -> None:
        self.update(tokens.ndim == 1)  # the prompt comes first

    end = tqdm.close


def own_text(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> Text:
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        starts = _starts(tokenizer) if tokenizer else []
        starts = starts or list(torch.randint(model.config.vocab_size, (ROWS, 1)))
        rows = [starts[row % len(starts)] for row in range(ROWS)]
        prompts = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        count = min(NEW_TOKENS, model.config.max_position_embeddings - prompts.shape[1])
        model.generation_config = type(model.generation_config)(do_sample=True, top_k=100)
        text = model.generate(
            prompts.clamp(min=0),
            attention_mask=prompts >= 0,
            max_new_tokens=count,
            streamer=Progress(total=count, desc="Writing calibration text", unit="step"),
        )
    return [ids[prompts.shape[1] - len(start) :] for ids, start in zip(text, rows)]


def _starts(tokenizer: PreTrainedTokenizerBase) -> list[Tensor]:
    def encoded(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False)

    before = tokenizer.bos_token or ""
    if tokenizer.chat_template:
        turn = tokenizer.apply_chat_template([{"role": "user", "content": "\0"}], tokenize=False)
        before = turn.partition("\0")[0]
    # A tokenizer that needs several tokens for a character was not made for that language.
    known = [opener for opener in OPENERS if len(encoded(opener)) <= len(opener)]
    return [torch.tensor(ids) for opener in known if (ids := encoded(before + opener))]


def text_of_file(path: str | Path, tokenizer: PreTrainedTokenizerBase, context: int) -> Text:
    """Pieces from all over the file."""
    text = decoded(Path(path).read_bytes(), str(path)).replace("\r\n", "\n")
    step, length = max(len(text) // PIECES, 4 * PIECE_TOKENS), min(PIECE_TOKENS, context)
    parts = [
        text[start : start + min(step, 16 * PIECE_TOKENS)] for start in range(0, len(text), step)
    ]
    pieces = [
        torch.tensor(tokenizer.encode(part)[:length]) for part in parts[:PIECES] if part.strip()
    ]
    if (count := sum(map(len, pieces))) < length:
        raise ValueError(f"{path} has {count} tokens, and calibration needs {length} or more")
    return pieces
