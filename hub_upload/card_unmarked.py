"""Recognises the generated paragraphs of version 0.1's cards, which list no fingerprints."""

# ruff: noqa: E501
import re

# A name in capitals between angle brackets stands for what varied.
SLOTS = {
    "FAMILY": r"(EXAONE 4\.0|ERNIE 4\.5( MoE)?)",
    "BASES": r"( It comes from( \[\S+\]\(\S+\)[.,])+)?",
    "SOURCE": r"( The source's own card is kept in \[SOURCE_CARD\.md\]\(SOURCE_CARD\.md\)\.)?",
    "TOKENIZER": r"( The tokenizer's code \([^()]+\) is the source's, unchanged\.)?",
    "GIVEN": r"(The source gives its licence as .+?\. )?",
    "TERMS": r"( The terms are in \[\S+\]\(\S+\)\.)?",
    "SIZES": r"( \| (Layers|Hidden size|Attention|Context|Vocabulary|Sliding window|Experts|Quantisation"
    r"|Stored parameters) \| [^|]+ \|)+",
    "FIGURES": r"( \| (prefill|decode)( \| [^|]+){6} \|)+",
    "WORD": r"\S+",
    "NAME": r"[^.]+",
    "OUTCOME": r"(held|was broken)",
    "REPO": r'"\S+"( # the folder that holds this card, or its id on the Hub)?',
    "IMPORT": r"AutoModel\w*(, AutoTokenizer)?",
    "TOKENS": r"( tokenizer = AutoTokenizer\.from_pretrained\(repo, trust_remote_code=True\))?",
    "PROMPT": r'( messages = \[\{"role": "user", "content": "Why is the sky blue\?"\}\] inputs = \S+ \S+ \S+'
    r'| inputs = tokenizer\("The sky is blue because", \S+ \S+)?',
    "RUN": r"( print\(model\S+| output = model\.generate\S+ max_new_tokens=128\) print\S+ \S+ :\], \S+)?",
}
PARAGRAPHS = (
    *(f"## {title}" for title in ("Usage", "Architecture", "The code", "Verification", "Licence")),
    "An <FAMILY> model that carries its own code for transformers.<BASES><SOURCE>",
    '```sh pip install "torch>=2.11" "transformers>=5.17" accelerate ```',
    "```python from transformers import <IMPORT> repo = <REPO> model = <WORD>.from_pretrained(repo, "
    'trust_remote_code=True, device_map="auto")<TOKENS><PROMPT><RUN> ```',
    "`trust_remote_code=True` runs the Python files of this repo. Read them, and pass the commit that "
    "you read as `revision=`. Without the flag, transformers reads the same weights with its built-in "
    "classes.<TOKENIZER>",
    "| | | |---|---|<SIZES>",
    "It computes the same model as transformers' built-in classes, with fused kernels and a KV cache "
    "that is not copied at every token. It checks the checkpoint against the config before loading. "
    "Where no kernel applies it runs on plain torch, and `model.last_backend` says what ran.",
    "| Device | Optional package | What it adds | |---|---|---| | CPU | `numba` | fused kernels | "
    "| NVIDIA GPU, Ampere or newer | `triton` (comes with CUDA builds of torch on Linux) | fused kernels | "
    "| NVIDIA GPU, Ampere or newer | `flash-attn` | its FlashAttention in place of the one inside PyTorch |",
    "The project's own tests have not run the CUDA path on a GPU.",
    "`exaone-ernie verify` measured these weights in <WORD> on <NAME> (exaone-ernie <WORD>, transformers "
    "<WORD>). The reference is the built-in classes in float32. **The promise of exactness <OUTCOME>.** "
    "[verification.json](verification.json) has the hashes of the weight files.",
    "| Phase | Model | Backend | RMS logit error | Largest | KL | Same token | |---|---|---|---|---|---|---|<FIGURES>",
    "The weights are under the EXAONE AI Model License. It allows research and education, and no "
    "commercial use. A copy of the licence must travel with the weights, and the name of a modified "
    'model must begin with "EXAONE". This is a summary: the [licence](<WORD>) decides.',
    "<GIVEN>Baidu released ERNIE 4.5 under Apache-2.0, which allows commercial use, changes and "
    "redistribution as long as the licence and notices stay and changes are marked.<TERMS>",
    "The model's code is from exaone-ernie, under Apache-2.0.",
)
PATTERNS = [
    re.sub("<([A-Z]+)>", lambda slot: SLOTS[slot[1]], re.escape(text)) for text in PARAGRAPHS
]


def is_generated(paragraph: str, header: str) -> bool:
    text = " ".join(paragraph.split())
    if text.startswith("# "):
        name = re.escape(text.removeprefix("# ").replace("\\", ""))
        return bool(re.search(f"^model_name: '?{name}'?$", header, re.MULTILINE))
    return any(re.fullmatch(pattern, text) for pattern in PATTERNS)
