"""The cost of the first call, with and without cached kernels, and peak memory, as remote code on a CPU."""

import os
import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM

from common import CPU, SHAPES, Results, checkpoint, parser
from exaone_ernie.bench import random_prompt
from exaone_ernie.hub_upload.build import build
from exaone_ernie.measure import in_new_process, peak_memory, seconds, time_generate


def first_call(repo: Path, is_ours: bool) -> dict[str, float]:
    model = AutoModelForCausalLM.from_pretrained(repo, trust_remote_code=is_ours)
    first, second = (seconds(lambda: time_generate(model, random_prompt(model, 1, 16), 3)) for _ in range(2))
    time_generate(model, random_prompt(model, 1, 256), 32)
    return {"extra seconds": first - second, "peak MB": peak_memory(CPU) / 1e6}


def main() -> None:
    arguments = parser(__doc__, "start_up").parse_args()
    results = Results(arguments.out)
    for title, shape in SHAPES.items():
        with tempfile.TemporaryDirectory(dir=arguments.work) as temporary:
            os.environ["HF_MODULES_CACHE"] = str(Path(temporary, "modules"))  # where the kernels are cached
            repo = build(checkpoint(arguments.work, *shape), Path(temporary, "repo"))
            for case in ("cold", "cached", "stock"):
                results.add(f"{title}: {case}", in_new_process(first_call, repo, case != "stock"))


if __name__ == "__main__":
    main()
