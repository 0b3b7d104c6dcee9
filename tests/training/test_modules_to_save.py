"""Modules that are trained whole, beside the adapter."""

import json

import pytest

from gpuready.model.weights import read_weights


@pytest.mark.parametrize(
    ("names", "in_4_bits", "code", "fix"),
    [
        (["embed_tokens", "lm_head", "model.norm", "input_layernorm"], True, None, None),
        (["layers.1.mlp"], False, None, None),
        (["lm_haed"], False, "model.unknown-target", "did you mean lm_head?"),
        (["mlp"], True, "config.bad-value", "quantization.load_in_4bit"),
    ],
)
def test_each_name_must_be_a_module_that_can_be_trained(
    gpuready, small_project, names, in_4_bits, code, fix
):
    small_project.set(lora={"modules_to_save": names}, quantization={"load_in_4bit": in_4_bits})
    flags = ["--quick", "--device", "cpu", "--only", "model.targets", "--json"]
    finding = gpuready("preflight", *flags).check("model.targets")
    assert finding["code"] == code
    assert fix in finding["fix"] if fix else finding["status"] == "pass"


def test_they_are_trained_and_exported(gpuready, small_project, warm_workers):
    def tensors(folder):
        content = (file := folder / "model.safetensors").read_bytes()
        return {name: content[t.start : t.end] for name, t in read_weights([file]).tensors.items()}

    small_project.set(
        lora={"modules_to_save": ["embed_tokens", "lm_head", "norm"]},
        quantization={"load_in_4bit": True},
        training={"learning_rate": 0.01},
    )
    flags = ["--python", warm_workers, "--json"]
    trained = gpuready("train", "--max-steps", 2, "--device", "cpu", *flags)
    assert trained.code == 0, trained.out
    exported = gpuready("export", "--adapter", "outputs/run/adapter", *flags)
    assert exported.code == 0, exported.out
    folder = small_project.root / "outputs/run/export"
    before, after = tensors(small_project.model), tensors(folder)
    embedding, norm = "model.embed_tokens.weight", "model.norm.weight"
    assert len({before[embedding], after[embedding], after["lm_head.weight"]}) == 3
    assert before[norm] != after[norm]
    assert json.loads((folder / "config.json").read_bytes())["tie_word_embeddings"] is False
    assert exported.json["gguf"]
