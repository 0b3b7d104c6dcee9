"""Every architecture and format against transformers, on the CPU and the emulated CUDA source."""

import gguf
import numpy as np
import pytest

from engine.support import logits_of, rewrite, squared_error
from gpuready.engine.bench import random_ids
from gpuready.engine.convert import convert
from gpuready.engine.tiny import DENSE, ROUTED, write_tiny
from gpuready.workers import client
from gpuready.workers.messages.reference import REFERENCE

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CONFIGS = {
    "llama": DENSE,
    "llama-with-biases": DENSE | {"attention_bias": True, "tie_word_embeddings": True},
    "llama3": DENSE | {"rope_scaling": LLAMA3_ROPE},
    "llama-of-odd-sizes": DENSE | {"hidden_size": 72, "intermediate_size": 50, "head_dim": 10},
    "mistral": DENSE | {"model_type": "mistral", "sliding_window": 9, "head_dim": 48},
    "qwen2": DENSE | {"model_type": "qwen2", "num_key_value_heads": 1},
    "qwen3": DENSE | {"model_type": "qwen3", "head_dim": 64, "tie_word_embeddings": True},
    "granitemoe": ROUTED,
}
IDS = random_ids(300, DENSE["vocab_size"])  # more than one batch
SHORT = 24  # as many as the emulator is given
ROUNDED = [("llama", q) for q in ("f16", "bf16", "q8_0", "q4_0")] + [("llama-of-odd-sizes", "q4_0")]


@pytest.fixture(scope="module")
def cases(tmp_path_factory, torch_python):
    """(name, quant) -> (GGUF file, PyTorch's logits)"""
    root = tmp_path_factory.mktemp("architectures")
    folders = {name: write_tiny(root / name, config) for name, config in CONFIGS.items()}
    wanted = [(name, "f32") for name in CONFIGS] + ROUNDED
    jobs = [
        {"folder": folders[name], "quant": quant, "ids": IDS, "out": root / f"{name}-{quant}.npy"}
        for name, quant in wanted
    ]
    client.call(torch_python, REFERENCE, jobs, timeout=600).result()
    made = {}
    for case, job in zip(wanted, jobs, strict=True):
        convert(job["folder"], file := job["out"].with_suffix(".gguf"), job["quant"])
        made[case] = file, np.load(job["out"])
    return made


@pytest.mark.parametrize("name", CONFIGS)
def test_f32_matches_transformers_with_every_kernel_set(cpu, cases, name):
    model, expected = cases[name, "f32"]
    for kernels in cpu.kernel_sets():
        assert (
            squared_error(logits_of(cpu, "teacher", model, IDS, kernels=kernels), expected) < 1e-9
        )


@pytest.mark.parametrize("name", CONFIGS)
def test_f32_matches_transformers_on_the_emulated_gpu(emulated, cases, name):
    model, expected = cases[name, "f32"]
    found = logits_of(emulated, "replay", model, IDS[:SHORT], prompt_length=SHORT - 4)
    assert squared_error(found, expected[SHORT - 5 : SHORT]) < 1e-9


@pytest.mark.parametrize(("name", "quant"), ROUNDED)
def test_rounded_weights_match_transformers_with_the_same_rounding(
    cpu, emulated, cases, name, quant
):
    model, expected = cases[name, quant]
    limit = 1e-3 if quant.startswith("q") else 1e-9
    assert squared_error(logits_of(cpu, "teacher", model, IDS), expected) < limit
    found = logits_of(emulated, "teacher", model, IDS[:SHORT])
    assert squared_error(found, expected[:SHORT]) < limit


def test_the_settings_under_test_really_change_the_logits(cases):
    assert squared_error(cases["llama3", "f32"][1], cases["llama", "f32"][1]) > 1e-3
    assert squared_error(cases["llama", "q4_0"][1], cases["llama", "f32"][1]) > 1e-2


def test_q6_k_means_what_the_gguf_library_says(cpu, emulated, tmp_path):
    config = DENSE | {"hidden_size": 256, "num_hidden_layers": 1, "tie_word_embeddings": True}
    convert(write_tiny(tmp_path, config), base := tmp_path / "base.gguf", "f32")
    blocks = np.random.default_rng(0).integers(0, 256, (config["vocab_size"], 210), np.uint8)
    blocks[:, -2:] = np.array([1e-4], np.float16).view(np.uint8)
    kind = gguf.GGMLQuantizationType.Q6_K
    packed = rewrite(base, tmp_path / "q6.gguf", tensors={"token_embd.weight": (blocks, kind)})
    floats = {"token_embd.weight": gguf.dequantize(blocks, kind)}
    expected = logits_of(
        cpu, "teacher", rewrite(base, tmp_path / "f.gguf", tensors=floats), IDS[:8]
    )
    for engine in (cpu, emulated):
        assert squared_error(logits_of(engine, "teacher", packed, IDS[:8]), expected) < 1e-4
