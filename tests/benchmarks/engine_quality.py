"""KL divergence from the f16 model, for our engine and llama.cpp on the same files and text.

llama-perplexity saves its f16 log-probabilities and scores itself against them. We score ours
against that same file, at the same positions and with its formula.
"""

import re
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from engine_files import SMOL, our_engine, parser, quantized_by_llama, run
from tabulate import tabulate

from gpuready.engine.models import open_source
from gpuready.project import Project
from gpuready.regression.compare import log_softmax

CONTEXT, CHUNKS = 512, 8
SCORED = slice(CONTEXT // 2, CONTEXT - 1)
SMALLEST_LOG_PROBABILITY = -16


def read_base(path):
    """Each chunk's ids, with log-probabilities stored as a scale, an offset and 16-bit steps."""
    context, vocab, chunks = np.fromfile(path, "<i4", 3, offset=8).tolist()
    ids = np.fromfile(path, "<i4", context * chunks, offset=20).reshape(chunks, context)
    row = np.dtype([("scale", "<f4"), ("offset", "<f4"), ("steps", "<u2", vocab + vocab % 2)])
    rows = np.memmap(path, row, "r", 20 + ids.nbytes).reshape(chunks, -1)
    for tokens, saved in zip(ids, rows, strict=True):
        steps = saved["steps"][:, :vocab]
        yield tokens.tolist(), saved["scale"][:, None] * steps + saved["offset"][:, None]


def our_kl(engine, file, base):
    means = []
    for ids, log_p in read_base(base):
        logits = engine.run("teacher", file, ids, logits=True).checked().logits[SCORED]
        terms = np.exp(log_p) * (log_p - log_softmax(logits.astype(np.float64)))
        means.append(np.where(log_p > SMALLEST_LOG_PROBABILITY, terms, 0).sum(axis=1).mean())
    return np.mean(means)


def main():
    options = parser(__doc__).parse_args()
    engine, rows = our_engine(), []
    with tempfile.TemporaryDirectory() as scratch:
        text, base = Path(scratch, "text"), Path(scratch, "base")
        text.write_text(" ".join(" ".join(topics.values()).split())[:50_000])
        perplexity = [options.llama_bin / "llama-perplexity", "-f", text, "-c", CONTEXT]
        perplexity += ["--chunks", CHUNKS, "-t", options.threads, "--kl-divergence-base", base]
        run(*perplexity, "-m", open_source(Project.find(), SMOL).gguf("f16"))
        for quant in ("Q8_0", "Q4_0", "Q4_K_M"):
            file = quantized_by_llama(options.llama_bin, SMOL, quant)
            finished = run(*perplexity, "-m", file, "--kl-divergence")
            theirs = float(re.search(r"Mean +KLD: +(\S+)", finished.stdout + finished.stderr)[1])
            ours = our_kl(engine, file, base)
            rows.append([quant, f"{ours:.5f}", f"{theirs:.5f}", f"{ours / theirs:.3f}"])
    headers = ["SmolLM2-135M-Instruct", "Our KL", "llama.cpp's KL", "Ratio"]
    print(tabulate(rows, headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
