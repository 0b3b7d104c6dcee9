"""Output in the formats of the other engines, with figures made up for these tests."""

import json

BANNER = """\
== GLM C engine (glm_moe_dsa), cache=4 experts/layer | experts@4-bit dense@4-bit | idot: avx2 ==
loaded in 0.12s | resident dense: 3.50 MB | layers=6 experts=16 | MTP absent (draft=0)
"""


def profile(disk="0.090s service / 0.010s wait", other="-0.001"):
    return (
        f"PROFILE: expert-disk {disk} | expert-matmul 0.030s | attention 0.050s"
        f" (including kvb 0.004s) | lm_head 0.011s | other {other}s\n"
    )


REPLAY = (
    BANNER + "REPLAY decode: 40 tokens in 0.100s | 400.00 tok/s | expert hit 75.0%\n" + profile()
)
PROF = (
    "ATTENTION: projection/RoPE 0.030s | score-softmax-value 0.015s | output projection 0.005s\n"
    "[PROF] decode forwards: 40 | latency p50 2.1 ms | p90 3.0 ms | p99 7.5 ms | max 9.9 ms"
    " | 1.00 tok/forward\n"
    "[PROF] expert I/O: 0.250 GB fetched (6.2 MB/token, 2.50 GB/s over the run) | hit 75.0%"
    " (20 pin + 100 lru / 40 load) | 4.0 loads/token | 0.1s read service / 0.0s felt wait\n"
    "[PROF] time shares: expert-I/O 12% | expert-matmul 30% | attention 48% | lm_head 11%"
    " | other -1%\n"
    "[PROF] verdict: balanced — no phase dominates.\n"
)
PROF_STDERR = (
    "[PROF] machine: Some CPU | 12 cores (8 omp threads) | RAM 64.0 GB total | backend CPU\n"
    "[PROF] config: CTX=4096 | DRAFT=0\n"
)
PROMPT = (
    BANNER
    + "HiPROFILO PREFILL (0.50s):\n"
    + profile(disk="0.410s")
    + "some \ufffd text\n---\n"
    + "prefill 10 tokens in 0.50s | decode 3 tokens in 0.10s (30.00 tok/s)"
    + " | expert hit rate 90.0%\n"
    + "experts loaded/token: 2.5 (per-layer 1.25 across 2)\n"
    + profile()
)
PROMPT_STDERR = "[TOKENS] 3 generated: 5 60 700\n"
CUDA_STDERR = (
    "[CUDA] device 0: Made-up GPU, 24.0 GB VRAM, sm_89\n"
    "[CUDA] resident set: 30 tensors, 0.50 GB VRAM\n"
)
CUDA_TIER = "CUDA expert tier: 9 resident experts (0.75 GB) | 64 calls served from VRAM\n"


def teacher(wrong, total=10):
    stdout = f"PREFILL (teacher-forcing) C vs oracle: {total - len(wrong)}/{total} positions"
    stderr = "".join(
        f"[ORACLE] mismatch pos={at} expected=1 got={got}\n" for at, got in wrong.items()
    )
    return f"{BANNER}{stdout} | 100.0 pos/s\n{profile()}", stderr


def selftest(tokens="3 4 5", hits=90):
    return (
        f"{BANNER}\nReference (oracle): 3 4 5 \nGLM C engine      : {tokens} \n"
        "Matching tokens: 3/3\nN-gram speculation (DRAFT=0): 1.00 tokens/forward\n"
        f"Expert cache hit rate: {hits}.0% (0 pin + {hits} lru / {100 - hits} miss) | RSS: 0.10 GB"
        f" | 30.0 tok/s\n{profile()}"
    )


_TEST = {"build_commit": "abc", "backends": "CPU", "gpu_info": "", "n_threads": 4}
LLAMA_BENCH = json.dumps(
    [
        {**_TEST, "n_prompt": 100, "n_gen": 0, "samples_ns": [200_000_000, 250_000_000]},
        {**_TEST, "n_prompt": 0, "n_gen": 50, "samples_ns": [1_000_000_000, 500_000_000]},
    ],
    indent=1,
)
LLAMA_LOG = """\
0.00.100.000 I main: llama threadpool init, n_threads = 4
0.02.000.001 I common_perf_print:        load time =     250.00 ms
0.02.000.002 I common_perf_print: prompt eval time =      40.00 ms /     8 tokens (5 ms a token)
0.02.000.003 I common_perf_print:        eval time =    1500.00 ms /    60 runs   (25 ms a token)
"""
