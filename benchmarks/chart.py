"""Draws the README's chart from the results of drafts.py."""

import json
from pathlib import Path

import matplotlib.pyplot as plt

HERE = Path(__file__).parent
COLOURS = {"llama.cpp": "#b0b7bf", "llama.cpp, n-grams": "#6b7f99", "ours, no drafts": "#eba5ae", "ours": "#d1495b"}
CASES = {"greedy": "Greedy", "sampled": "Temperature 0.7", "greedy, copying": "Copying the prompt"}

results = json.loads((HERE / "results" / "drafts.json").read_bytes())
figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
for axis, size in zip(axes, ("360M", "1.7B")):
    for place, (name, colour) in enumerate(COLOURS.items()):
        speeds = [results[f"{size}: {case}"][name] for case in CASES]
        heights = [row + 0.21 * (place - 1.5) for row in range(len(CASES))]
        axis.bar_label(axis.barh(heights, speeds, 0.2, color=colour, label=name), fmt="%.1f", padding=2, fontsize=8)
    axis.set_title(f"{size}: decode, tokens a second", fontsize=10)
    axis.margins(x=0.1)
    axis.spines[["top", "right"]].set_visible(False)
axes[0].set_yticks(range(len(CASES)), CASES.values())
axes[0].invert_yaxis()
axes[0].legend(frameon=False, loc="upper right", fontsize=9)
figure.supxlabel(f"SmolLM2's weights as ERNIE 4.5, in bfloat16; {results['hardware']}", fontsize=8)
figure.savefig(HERE.parent / "docs" / "cpu.png", dpi=130)
