"""New special tokens, from the recipe to the export."""

import json

import numpy as np
import pytest

from gpuready.model.tokenizer import Tokenizer
from gpuready.model.weights import read_weights
from standins.project import VOCABULARY, turns, write_lines

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
UNTIE = """
import sys
from safetensors.numpy import load_file, save_file
tensors = load_file(sys.argv[1])
save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] / 2}, sys.argv[1])
"""
ENCODE = """
import sys, transformers
print(transformers.AutoTokenizer.from_pretrained(sys.argv[1])("a<plan></plan>")["input_ids"][-2:])
"""


@pytest.fixture
def project(small_project):
    """Its tokenizer is smaller than its embedding, so there are spare rows to use up first."""
    spare = VOCABULARY - Tokenizer(small_project.model).largest_id - 1
    tokens = [*(f"<spare{n}>" for n in range(spare - 1)), "<plan>", "</plan>"]
    small_project.set(model={"special_tokens": tokens}, training={"learning_rate": 0.01})
    rows = [{"messages": turns(f"Go {n}", "<plan>north</plan> red")} for n in range(20)]
    write_lines(small_project.train, rows[:16])
    write_lines(small_project.eval, rows[16:])
    return small_project


def matrices(folder):
    file = folder / "model.safetensors"
    tensors = read_weights([file]).tensors
    found = {name: tensors[name] for name in (EMBEDDING, HEAD) if name in tensors}
    return {name: np.memmap(file, "<f4", "r", t.start, t.shape) for name, t in found.items()}


@pytest.mark.parametrize(
    ("lora", "raised"),
    [
        ({}, {}),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, {}),
        ({"modules_to_save": ["lm_head"]}, {"config.bad-value": "fail"}),
        ({"target_modules": ["q_proj", "embed_tokens"]}, {"config.bad-value": "fail"}),
    ],
)
def test_the_checks_take_them_for_tokens_of_the_model(gpuready, project, lora, raised):
    project.set(lora=lora)
    result = gpuready("preflight", "--quick", "--device", "cpu", "--only", "model,data", "--json")
    assert result.raised == raised
    assert f"grows from {VOCABULARY} rows" in result.check("model.tokenizer")["detail"]
    assert {VOCABULARY - 1, VOCABULARY} <= {*gpuready("inspect", "--json").json["labels"]}


@pytest.mark.parametrize(
    "kind", ["tied", *(pytest.param(k, marks=pytest.mark.slow) for k in ("untied", "whole"))]
)
def test_their_rows_are_trained_and_exported(gpuready, project, warm_workers, warm_server, kind):
    project.set(quantization={"load_in_4bit": True})
    if kind == "untied":
        warm_server.run(UNTIE, project.model / "model.safetensors")
        project.edit("config.json", tie_word_embeddings=False)
        project.set(model={"chat_template": "chatml", "eos_token": "<spare0>"})
    elif kind == "whole":
        project.set(lora={"modules_to_save": ["embed_tokens", "lm_head"]})
    flags = ["--python", warm_workers, "--json"]
    for command in (
        ["train", "--max-steps", 2, "--device", "cpu"],
        *[["evaluate", "--device", "cpu"]] * (kind == "untied"),
        ["export", "--adapter", "outputs/run/adapter"],
    ):
        result = gpuready(*command, *flags)
        assert result.code == 0, result.out
    assert result.json["gguf"]
    folder = project.root / "outputs/run/export"
    before, after = matrices(project.model), matrices(folder)
    assert len(after) == (1 if kind == "tied" else 2)
    assert json.loads((folder / "config.json").read_bytes())["vocab_size"] == VOCABULARY + 1
    for name, rows in after.items():
        old = before.get(name, before[EMBEDDING])
        start = np.vstack([old[-1], old.mean(0)])  # the spare row, and the new one
        assert (np.abs(rows[VOCABULARY - 1 :] - start).max(axis=1) > 1e-3).all()
        assert np.array_equal(rows[:256], old[:256]) == (kind != "whole")
    assert Tokenizer(folder).encode("<plan></plan>") == [VOCABULARY - 1, VOCABULARY]
    if kind == "untied":
        shown = warm_server.run(ENCODE, folder)
        assert json.loads(shown) == [VOCABULARY - 1, VOCABULARY]


def test_the_memory_trace_follows_on_a_gpu(gpuready, project, warm_workers):
    project.set(quantization={"load_in_4bit": True})
    flags = ["--for-gpu", "T4", "--only", "run.memory", "--python", warm_workers, "--json"]
    assert gpuready("preflight", *flags).check("run.memory")["status"] == "pass"


def test_an_export_of_the_base_has_none_of_them(gpuready, project):
    project.set(model={"chat_template": "chatml", "eos_token": "<plan>"})
    assert gpuready("export", "--out", "base").code == 0
    assert Tokenizer(project.root / "base").backend.token_to_id("<plan>") is None
