"""A base model that bitsandbytes has already saved in 4 bits."""

import json
import math
import shutil

import pytest

from gpuready.model.weights import read_weights

QUANTIZE = """
import sys, torch, transformers
settings = transformers.BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16,
    bnb_4bit_use_double_quant=True, llm_int8_skip_modules=["lm_head", *sys.argv[3:]],
)
transformers.AutoModelForCausalLM.from_pretrained(
    sys.argv[1], quantization_config=settings, device_map={"": "cpu"}
).save_pretrained(sys.argv[2])
"""


@pytest.fixture
def quantize(small_project, warm_server):
    def run(*kept):
        folder = shutil.copytree(small_project.model, small_project.root / "packed")
        warm_server.run(QUANTIZE, small_project.model, folder, *kept)
        small_project.set(model={"base_model": "packed"}, quantization={"load_in_4bit": True})
        return folder

    return run


def test_it_needs_qlora_and_other_kinds_are_refused(gpuready, small_project):
    def fix(qlora, **saved):
        small_project.edit(
            "config.json", quantization_config={"quant_method": "bitsandbytes"} | saved
        )
        small_project.set(quantization={"load_in_4bit": qlora})
        flags = ["--quick", "--device", "cpu", "--only", "config,model", "--json"]
        return next(
            filter(None, (c["fix"] for c in gpuready("preflight", *flags).json["checks"])), None
        )

    assert fix(False, load_in_4bit=True).startswith("set quantization.load_in_4bit to true")
    assert fix(True, load_in_4bit=True) is None
    assert "name the original model" in fix(True, load_in_8bit=True)


@pytest.mark.slow
def test_it_is_judged_and_trained_as_its_original_would_be(
    gpuready, small_project, quantize, warm_workers
):
    def judged():
        report = gpuready("preflight", "--for-gpu", "T4", *flags)
        assert report.code == 0, report.out
        return report.check("model.targets")["detail"], report.check("run.memory")["detail"]

    def trained(output):
        small_project.set(training={"output_dir": output})
        result = gpuready("train", "--max-steps", 2, "--device", "cpu", *flags)
        assert result.code == 0, result.out
        return result.json["eval_loss_after"]

    flags = ["--python", warm_workers, "--json"]
    small_project.set(quantization={"load_in_4bit": True})
    verdict, loss = judged(), trained("first")
    folder = quantize()
    packed, whole = (read_weights([f / "model.safetensors"]) for f in (folder, small_project.model))
    assert (packed.parameters, len(packed.packed)) == (whole.parameters, 14)
    assert judged() == verdict
    assert trained("second") == pytest.approx(loss, rel=1e-4)
    export = ["export", "--adapter", "second/adapter", *flags]
    assert "--model" in gpuready(*export).json["fix"]
    assert gpuready(*export, "--model", "model").code == 0
    config = json.loads((small_project.root / "second/export/config.json").read_bytes())
    assert "quantization_config" not in config


@pytest.mark.slow
def test_layers_kept_whole_are_counted_in_16_bits(gpuready, quantize, warm_workers):
    def weights():
        report = gpuready("preflight", "--for-gpu", "T4", "--python", warm_workers, "--json")
        assert (report.code, report.check("run.memory")["status"]) == (0, "pass"), report.out
        return report.json["memory"]["weights"]

    folder = quantize("down_proj")
    shapes, mixed = read_weights([folder / "model.safetensors"]).shapes, weights()
    shutil.rmtree(folder)
    quantize()
    kept = sum(math.prod(shape) for name, shape in shapes.items() if "down_proj" in name)
    assert mixed - weights() == pytest.approx(1.5 * kept, rel=0.05)
