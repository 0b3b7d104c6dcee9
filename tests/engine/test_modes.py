import json
from collections import Counter

import numpy as np
import pytest

from engine.support import logits_of, rewrite
from gpuready.base import process
from gpuready.engine.bench import random_ids
from gpuready.engine.convert import convert
from gpuready.engine.tiny import DENSE, ROUTED, write_tiny

IDS = random_ids(270, ROUTED["vocab_size"])


def generate(engine, model, ids=IDS[:5], **options):
    return engine.run("generate", model, ids, {"stop": -1, **options}).checked().run


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Large enough that even one token's work is shared between threads."""
    folder = tmp_path_factory.mktemp("wide")
    write_tiny(folder, ROUTED | {"hidden_size": 512, "intermediate_size": 160})
    convert(folder, folder / "model.gguf", "q4_0")
    return folder / "model.gguf"


def test_threads_and_batching_never_change_a_bit(cpu, wide):
    for kernels in cpu.kernel_sets():
        expected = logits_of(cpu, "teacher", wide, IDS, threads=1, kernels=kernels)
        for mode, threads in [("teacher", 2), ("teacher", 7), ("replay", 1), ("replay", 3)]:
            found = logits_of(cpu, mode, wide, IDS, threads=threads, kernels=kernels)
            assert np.array_equal(found, expected), (kernels, mode, threads)


@pytest.mark.parametrize("every", [7, 300])
def test_teacher_forcing_can_keep_every_nth_position(cpu, tiny, every):
    whole, some = (logits_of(cpu, "teacher", tiny.gguf("f32"), IDS, every=n) for n in (1, every))
    assert np.array_equal(some, whole[::-every][::-1])


def test_a_repeat_forgets_the_one_before(cpu, tiny):
    found = logits_of(cpu, "replay", tiny.gguf("q8_0"), IDS[:40], prompt_length=9, repeat=2)
    assert len(found) == 2 * 32
    assert np.array_equal(found[:32], found[32:])


def test_greedy_takes_the_top_token_of_teacher_forcing(cpu, tiny):
    tokens = generate(cpu, tiny.gguf("f32"), IDS, tokens=20).tokens
    logits = logits_of(cpu, "teacher", tiny.gguf("f32"), [*IDS, *tokens])
    assert list(tokens) == logits.argmax(axis=1)[len(IDS) - 1 : -1].tolist()


def test_generation_ends_at_a_stop_token_a_limit_or_the_context(cpu, tiny):
    model = tiny.gguf("f32")
    free = generate(cpu, model, tokens=9)
    assert (len(free.tokens), free.stop_reason) == (9, "length")
    stopped = generate(cpu, model, stop=[260, free.tokens[4]])
    assert stopped.tokens == free.tokens[: free.tokens.index(free.tokens[4]) + 1]
    assert stopped.stop_reason == "stop"
    full = generate(cpu, model, (IDS * 2)[:510], tokens=99)
    assert (len(full.tokens), full.stop_reason) == (3, "context")


def test_the_files_own_end_token_stops_it_by_default(cpu, tiny):
    run = generate(cpu, tiny.gguf("f32"), [1], stop=None, temperature=50, tokens=500, seed=3)
    assert run.stop_reason == "stop"
    assert run.tokens.index(ROUTED["eos_token_id"]) == len(run.tokens) - 1


@pytest.fixture(scope="module")
def loaded_die(tmp_path_factory):
    """A model whose next token is 1, 2, 3 or 4 with odds of 8:4:2:1, whatever came before."""
    folder = tmp_path_factory.mktemp("die")
    convert(write_tiny(folder, DENSE | {"max_position_embeddings": 4096}), folder / "a.gguf", "f32")
    dim, vocab = DENSE["hidden_size"], DENSE["vocab_size"]
    head = np.full((vocab, dim), -50 / dim, np.float32)
    head[1:5] = np.log([[8], [4], [2], [1]]) / dim
    tensors = {
        "token_embd.weight": np.full((vocab, dim), 1e6, np.float32),
        "output_norm.weight": np.ones(dim, np.float32),
        "output.weight": head,
    }
    return rewrite(folder / "a.gguf", folder / "die.gguf", tensors=tensors)


@pytest.mark.parametrize(
    ("temperature", "top_p", "odds"),
    [(1, 1, [8, 4, 2, 1]), (0.5, 1, [64, 16, 4, 1]), (1, 0.75, [8, 4]), (1, 0.1, [1]), (0, 1, [1])],
)
def test_sampling_follows_the_distribution(cpu, loaded_die, temperature, top_p, odds):
    draws = 3000
    counts = Counter(
        generate(cpu, loaded_die, tokens=draws, temperature=temperature, top_p=top_p).tokens
    )
    assert sorted(counts) == list(range(1, len(odds) + 1))
    for token, weight in enumerate(odds, 1):
        assert counts[token] / draws == pytest.approx(weight / sum(odds), abs=0.03)


def test_the_seed_decides_the_sample(cpu, loaded_die):
    first, again, other = (
        generate(cpu, loaded_die, temperature=1, seed=s).tokens for s in (1, 1, 2)
    )
    assert first == again != other


def test_telemetry_is_complete(cpu, tiny):
    run = generate(cpu, tiny.gguf("q8_0"), tokens=30, expert_slots=3, threads=2)
    assert not run.problems
    assert (run.backend, run.kernels, run.threads) == ("cpu", cpu.kernel_sets()[0], 2)
    assert (run.device, run.resident_tensors) == (None, None)
    assert 1 << 20 < run.peak_memory_bytes < 32 << 20  # its own, not that of the parent process
    (prefill,), (decode,) = run.prefills, run.decodes
    assert (prefill.tokens, decode.tokens) == (5, 29)
    assert decode.tok_s == pytest.approx(29 / decode.seconds)
    assert len(decode.profile) == 6
    assert min(decode.profile.values()) > 0
    assert sum(decode.profile.values()) <= decode.seconds
    latencies = [decode.latency_ms[name] for name in ("p50", "p90", "p99", "max")]
    assert latencies == sorted(latencies)


def test_the_emulated_build_says_that_it_is(emulated, tiny):
    run = generate(emulated, tiny.gguf("q8_0"), tokens=2)
    assert run.backend == run.kernels == "emulated"
    assert "emulated" in run.device
    assert (run.resident_tensors, run.resident_bytes) == (run.dense_tensors, run.dense_bytes)
    assert run.decodes[0].launches > 0


def test_version_lists_the_back_ends_compiled_in(cpu, emulated):
    versions = [json.loads(process.run([e.path, "--version"]).stdout) for e in (cpu, emulated)]
    assert [version["backends"] for version in versions] == [["cpu"], ["cpu", "emulated"]]


def test_an_absent_back_end_exits_2_and_computes_nothing(cpu, emulated, tiny):
    for engine in (cpu, emulated):
        command = [engine.path, "teacher", "--model", tiny.gguf("f32"), "--backend", "cuda"]
        finished = process.run(command, stdin="1 2")
        assert (finished.returncode, finished.stdout) == (2, "")
        assert "has no cuda back end" in finished.stderr
