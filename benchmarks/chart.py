"""Draws the README's chart from the results of cpu.py."""

import json
from pathlib import Path

import matplotlib.pyplot as plt

HERE = Path(__file__).parent
COLOURS = {"stock": "#b0b7bf", "llama.cpp": "#6b7f99", "ours": "#d1495b"}
PANELS = {"decode": "Decode, batch 1", "prefill 256": "Prefill of 256 tokens"}

results = json.loads((HERE / "results" / "cpu.json").read_bytes())
shapes = [case.removesuffix(": decode") for case in results if case.endswith(": decode")]
figure, axes = plt.subplots(1, 2, figsize=(9, 3.1), sharey=True, layout="constrained")
for axis, (case, title) in zip(axes, PANELS.items()):
    for place, (name, colour) in enumerate(COLOURS.items()):
        speeds = [results[f"{shape}: {case}"][name] for shape in shapes]
        bars = axis.barh(
            [row + 0.27 * (place - 1) for row in range(len(shapes))], speeds, 0.25, color=colour, label=name
        )
        axis.bar_label(bars, fmt="%.1f" if case == "decode" else "%.0f", padding=2, fontsize=8)
    axis.set_title(f"{title}, tokens a second", fontsize=10)
    axis.margins(x=0.1)
    axis.spines[["top", "right"]].set_visible(False)
axes[0].set_yticks(range(len(shapes)), shapes)
axes[0].invert_yaxis()
axes[0].legend(frameon=False, loc="center right")
figure.supxlabel(f"bfloat16, random weights; {results['hardware']}", fontsize=8)
figure.savefig(HERE.parent / "docs" / "cpu.png", dpi=130)
