"""Our engine against llama-bench, in turns on the same files, and against memory bandwidth.

The share of bandwidth is the weights that a token reads, times tokens a second, over the best that
a plain read loop reached in the same round.
"""

import statistics

from engine_files import GRANITE, RANDOM_3B, SMOL, our_engine, parser, quantized_by_llama, run
from tabulate import tabulate

from gpuready.engine.bench import DECODE_TOKENS, PREFILL_TOKENS, bench
from gpuready.telemetry import llamacpp

CASES = [(name, quant) for name in (RANDOM_3B, SMOL) for quant in ("Q8_0", "Q4_0", "Q4_K_M")]
CASES += [(GRANITE, "Q4_0"), (GRANITE, "Q4_K_M")]


def bytes_per_token(ours):
    """All the models tie the embeddings to the head, so a token reads every dense weight."""
    stage = ours.decodes[0]
    expert = ours.expert_cache_bytes / (ours.expert_slots * ours.layers) if ours.experts else 0
    return ours.dense_bytes + expert * stage.expert_hits / stage.tokens


def one_round(options, engine, file, bandwidth, theirs_first):
    def ours():
        flags = {"threads": options.threads, "kernels": options.kernels}
        return bench(engine, file, flags, options.repeat)

    def theirs():
        flags = ["-p", PREFILL_TOKENS, "-n", DECODE_TOKENS, "-t", options.threads]
        flags += ["-r", options.repeat]
        program = options.llama_bin / "llama-bench"
        return llamacpp.parse(run(program, "-m", file, *flags, "-o", "json").stdout)

    order = -1 if theirs_first else 1
    mine, other = [side() for side in (ours, theirs)[::order]][::order]
    figures = {}
    for name in ("prefills", "decodes"):
        a, b = (statistics.median(s.tok_s for s in getattr(r, name)) for r in (mine, other))
        figures |= {name: a, f"their {name}": b, f"{name} ratio": a / b}
    figures["limit"] = float(run(bandwidth, options.threads).stdout)
    figures["share"] = figures["decodes"] * bytes_per_token(mine) / 1e9 / figures["limit"]
    return figures


def summary(rounds):
    def median(key):
        return statistics.median(figures[key] for figures in rounds)

    def ratio(name):
        values = [figures[f"{name} ratio"] for figures in rounds]
        return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"

    cells = []
    for name in ("prefills", "decodes"):
        cells += [f"{median(name):,.0f} / {median(f'their {name}'):,.0f}", ratio(name)]
    return [*cells, f"{median('share'):.0%} of {median('limit'):.0f} GB/s"]


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--rounds", type=int, default=5)
    arguments.add_argument("--kernels", help="hold ours to avx2 or portable")
    arguments.add_argument("--repeat", type=int, default=3, help="timings in each round")
    arguments.add_argument("--only", default="", help="part of a case's name, as in '3B Q4_0'")
    options = arguments.parse_args()
    engine = our_engine()
    run("make", "-s", "BUILD=../out", "bandwidth", cwd=engine.path.parents[2] / "sources")
    bandwidth = engine.path.with_name("bandwidth")
    cases = {f"{name.split('/')[1]} {quant}": (name, quant) for name, quant in CASES}
    rows = []
    for label in (label for label in cases if options.only in label):
        file = quantized_by_llama(options.llama_bin, *cases[label])
        rounds = [one_round(options, engine, file, bandwidth, i % 2) for i in range(options.rounds)]
        rows.append([label, *summary(rounds)])
    headers = ["Model", "Prefill tok/s, ours / llama.cpp", "Ratio"]
    headers += ["Decode tok/s, ours / llama.cpp", "Ratio", "Decode's share of bandwidth"]
    print(tabulate(rows, headers, "github"))


if __name__ == "__main__":
    main()
