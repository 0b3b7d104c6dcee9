import sys
from itertools import dropwhile

import numpy as np
import pytest

from engine.support import logits_of, rewrite
from gpuready.base import process
from gpuready.engine.bench import random_ids
from gpuready.engine.convert import convert
from gpuready.engine.runner import EngineFailed
from gpuready.engine.tiny import ROUTED, write_tiny

IDS = random_ids(60, ROUTED["vocab_size"])
EXPERTS, USED, LAYERS = 8, 2, 2


@pytest.mark.parametrize("quant", ["f32", "q4_0"])
def test_no_size_of_cache_changes_a_bit(cpu, tiny, quant):
    expected = logits_of(cpu, "replay", tiny.gguf(quant), IDS, prompt_length=20)
    for slots in range(1, EXPERTS):
        found = logits_of(
            cpu, "replay", tiny.gguf(quant), IDS, prompt_length=20, expert_slots=slots
        )
        assert np.array_equal(found, expected), slots


def test_nor_does_it_on_the_emulated_gpu(emulated, tiny):
    full, small = (
        logits_of(emulated, "replay", tiny.gguf("q4_0"), IDS[:12], prompt_length=8, expert_slots=n)
        for n in (EXPERTS, 1)
    )
    assert np.array_equal(full, small)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """51 MB of experts, in matrices that are just too large for two to share a page of a GPU."""
    folder = tmp_path_factory.mktemp("wide")
    write_tiny(folder, ROUTED | {"intermediate_size": 2080, "max_position_embeddings": 1 << 16})
    convert(folder, folder / "m.gguf", "f32")
    return folder / "m.gguf"


@pytest.mark.parametrize(("tokens", "slots"), [(1, 4), (14_000, 1)])
def test_the_default_cache_fits_in_what_the_gpu_has_left(
    cpu, emulated, wide, monkeypatch, tokens, slots
):
    monkeypatch.setenv("GPUREADY_EMULATED_MB", "40")
    first = cpu.run("generate", wide, [5], {"tokens": 1}).run.tokens
    run = emulated.run("generate", wide, [5], {"tokens": tokens, "stop": first}).checked().run
    assert (run.tokens, run.expert_slots) == (first, slots)


def test_a_gpu_that_is_too_small_says_what_to_shrink(emulated, wide, monkeypatch):
    monkeypatch.setenv("GPUREADY_EMULATED_MB", "40")
    with pytest.raises(EngineFailed, match=r"cannot reserve 51\.1 MB") as caught:
        emulated.run("teacher", wide, [5], {"expert_slots": EXPERTS}).checked()
    assert (caught.value.exit_code, "--expert-mb" in caught.value.fix) == (2, True)


def test_the_counts_add_up_and_fall_as_the_cache_grows(cpu, tiny):
    expert_bytes = 3 * ROUTED["hidden_size"] * ROUTED["intermediate_size"] * 4
    misses = []
    for slots in (1, 2, 4, 6, EXPERTS):
        stage = cpu.run("replay", tiny.gguf("f32"), IDS, {"expert_slots": slots}).run.decodes[0]
        assert stage.expert_hits + stage.expert_misses == len(IDS) * USED * LAYERS
        assert stage.expert_bytes_read == stage.expert_misses * expert_bytes
        misses.append(stage.expert_misses)
    assert misses == sorted(set(misses), reverse=True)
    assert misses[-1] == 0


def test_the_least_recently_used_expert_is_evicted(cpu, tiny, tmp_path):
    """Here token i goes to expert i alone, so the ids are the cache's trace."""
    dim = ROUTED["hidden_size"]
    tensors = {"token_embd.weight": np.eye(ROUTED["vocab_size"], dim, dtype=np.float32) * 1e6}
    for layer in range(LAYERS):
        tensors[f"blk.{layer}.ffn_gate_inp.weight"] = np.eye(EXPERTS, dim, dtype=np.float32)
    settings = {"expert_used_count": 1}
    model = rewrite(tiny.gguf("f32"), tmp_path / "m.gguf", settings=settings, tensors=tensors)
    trace, held, misses = random_ids(200, EXPERTS), [], 0
    for expert in trace:
        misses += expert not in held
        held = [*(other for other in held if other != expert), expert][-3:]
    stage = cpu.run("replay", model, trace, {"expert_slots": 3}).checked().run.decodes[0]
    assert stage.expert_misses == LAYERS * misses


SPY = r"""
#define _GNU_SOURCE
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>
int posix_fadvise64(int file, long offset, long bytes, int advice) {
    return fprintf(stderr, "hint %ld %ld\n", offset, bytes) < 0;
}
ssize_t pread64(int file, void *out, size_t bytes, long offset) {
    fprintf(stderr, "read %ld %zu\n", offset, bytes);
    return syscall(SYS_pread64, file, out, bytes, offset);
}
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it preloads a library")
def test_what_is_counted_is_what_is_read_ahead_and_then_read(cpu, tiny, tmp_path, monkeypatch):
    spy, model = tmp_path / "spy.so", tiny.gguf("q8_0")
    assert process.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", spy], stdin=SPY).ok
    monkeypatch.setenv("LD_PRELOAD", str(spy))
    result = cpu.run("replay", model, IDS, {"expert_slots": 3}).checked()
    calls = [line.split() for line in result.finished.stderr.splitlines()]
    decoding = list(dropwhile(lambda call: call[0] == "read", calls))
    hints, reads = ([c[1:] for c in decoding if c[0] == kind] for kind in ("hint", "read"))
    assert hints == reads
    assert sum(int(size) for _, size in reads) == result.run.decodes[0].expert_bytes_read > 0


def test_a_budget_bounds_the_memory(cpu, tmp_path):
    config = ROUTED | {"num_local_experts": 32, "intermediate_size": 512}  # 50 MB of experts
    convert(write_tiny(tmp_path, config), model := tmp_path / "m.gguf", "f32")
    full, small = (cpu.run("replay", model, IDS, {"expert_mb": mb}).run for mb in (None, 13))
    assert (full.expert_slots, small.expert_slots) == (32, 8)
    assert small.expert_cache_bytes <= 13e6
    assert full.peak_memory_bytes - small.peak_memory_bytes > 30e6
    refused = cpu.run("replay", model, IDS, {"expert_mb": 1}).finished
    assert refused.returncode == 1
    assert "one expert for each layer takes 2 MB" in refused.stderr
