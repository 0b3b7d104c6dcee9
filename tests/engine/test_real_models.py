from dataclasses import replace

import pytest

from engine.support import json_of, logits_of, squared_error
from gpuready.engine.models import open_source
from gpuready.machine.interpreter import read_interpreter
from gpuready.regression.fixtures import Fixture
from gpuready.regression.references import references
from gpuready.workers import client
from gpuready.workers.messages.reference import REFERENCE

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def test_32_greedy_tokens_equal_those_of_transformers(project, command, warm_workers):
    flags = ["--model", SMOL, "--quant", "f32", "--tokens", "32", "--raw"]
    ours = json_of(command, "generate", *flags, "--prompt", "The capital of France is")
    job = {
        "folder": open_source(project, SMOL).files.folder,
        "ids": ours["prompt_ids"],
        "greedy": 32,
    }
    theirs = client.call(warm_workers, REFERENCE, [job], timeout=600).result()
    assert ours["text"].startswith(" Paris")
    assert ours["ids"] == theirs[: len(ours["ids"])]
    assert len(ours["ids"]) == 32 or ours["stop"] == "stop"


@pytest.mark.parametrize("name", [SMOL, GRANITE])
def test_logits_match_transformers(project, cpu, warm_workers, name):
    fixture = Fixture(open_source(project, name), ("bf16",))  # which is how both are published
    expected = references([fixture], read_interpreter(warm_workers))[0]["bf16"]
    assert squared_error(logits_of(cpu, "teacher", fixture.model, fixture.ids), expected) < 1e-6


def test_granite_runs_with_a_quarter_of_its_experts(project, cpu):
    source = open_source(project, GRANITE)
    ids = source.tokenizer.encode("A lighthouse is")
    full, quarter = (
        cpu.run("generate", source.gguf("q4_0"), ids, {"expert_slots": slots}).checked().run
        for slots in (32, 8)
    )
    assert quarter.tokens == full.tokens
    assert quarter.peak_memory_bytes < full.peak_memory_bytes / 2


@pytest.mark.parametrize("name", [SMOL, GRANITE])
def test_the_emulated_gpu_agrees_with_the_cpu(project, cpu, emulated, name):
    source = open_source(project, name)
    ids = source.tokenizer.encode("The capital of France")
    engines = replace(emulated, timeout=1800), cpu
    found, expected = (logits_of(engine, "teacher", source.gguf("q4_0"), ids) for engine in engines)
    assert squared_error(found, expected) < 1e-2
    assert found[-1].argmax() == expected[-1].argmax()
