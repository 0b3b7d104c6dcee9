"""Granite with all, half and a quarter of its experts cached: tokens, memory and speed."""

import numpy as np
from engine_files import GRANITE, our_engine
from tabulate import tabulate

from gpuready.base.console import size
from gpuready.engine.generate import encode_prompt
from gpuready.engine.models import open_source
from gpuready.project import Project


def main():
    engine, source = our_engine(), open_source(Project.find(), GRANITE)
    ids = encode_prompt(source.tokenizer, "Explain how a lighthouse works.", raw=False)
    rows, resident = [], None
    for slots in (source.experts, source.experts // 2, source.experts // 4):
        options = {"expert_slots": slots, "tokens": 64, "threads": 2}
        result = engine.run("generate", source.gguf("q4_0"), ids, options, logits=True).checked()
        resident, stage = resident or result, result.run.decodes[0]
        same = result.run.tokens == resident.run.tokens
        rows.append(
            [
                f"{slots} of {source.experts}",
                "yes" if same and np.array_equal(result.logits, resident.logits) else "NO",
                size(result.run.peak_memory_bytes),
                f"{stage.hit_rate:.0%}",
                f"{stage.expert_bytes_read / stage.tokens / 1e6:.0f}",
                f"{stage.tok_s:.0f}",
            ]
        )
    headers = ["Experts cached", "Same tokens and logits", "Peak memory", "Hits", "MB read a token"]
    print(tabulate(rows, [*headers, "Decode tok/s"], "github"))


if __name__ == "__main__":
    main()
