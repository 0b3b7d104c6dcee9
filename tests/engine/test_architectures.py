"""Every family and format against transformers, on the CPU and the emulated CUDA source."""

import json

import gguf
import numpy as np
import pytest

from engine.support import logits_of, squared_error
from gpuready.base.errors import UserError
from gpuready.engine.checkpoint import read_checkpoint, write_checkpoint
from gpuready.engine.convert import convert
from gpuready.engine.families import FAMILIES
from gpuready.engine.models import find_tokenizer
from gpuready.engine.runner import EngineFailed
from gpuready.engine.tiny import write_tiny
from gpuready.machine.interpreter import read_interpreter
from gpuready.regression.fixtures import open_fixture, open_suite
from gpuready.regression.references import references
from gpuready.regression.suite import SUITE

SHORT = 40  # as many as the emulator is given; the regressions give it all


@pytest.fixture(scope="module")
def suite(project):
    return dict(zip(SUITE, open_suite(project), strict=True))


@pytest.fixture(scope="module")
def expected(project, suite, torch_python, warm_server):
    fixtures = [open_fixture(project, "tiny"), *suite.values()]  # as the CPU session asks for them
    with pytest.MonkeyPatch.context() as patch:
        warm_server.serve(patch)
        _, *logits = references(fixtures, read_interpreter(torch_python))
    return dict(zip(SUITE, logits, strict=True))


def test_the_suite_has_every_family_and_every_tensor_type(project, suite):
    assert {model.config["model_type"] for model in SUITE.values()} == set(FAMILIES)
    files = [fixture.file(quant) for fixture in suite.values() for quant in fixture.quants]
    types = {tensor.tensor_type.name for file in files for tensor in gguf.GGUFReader(file).tensors}
    assert types == {"F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K"}


@pytest.mark.parametrize("name", FAMILIES)
def test_f32_matches_transformers(cpu, emulated, suite, expected, name):
    model, ids, wanted = suite[name].file("f32"), suite[name].ids, expected[name]["f32"]
    assert squared_error(logits_of(cpu, "teacher", model, ids), wanted) < 1e-10
    found = logits_of(emulated, "replay", model, ids[:SHORT], prompt_length=SHORT - 4)
    assert squared_error(found, wanted[SHORT - 5 : SHORT]) < 1e-10


def test_k_quants_mean_what_the_gguf_library_says(cpu, emulated, suite, expected):
    model, ids = suite["k-quants"].model, suite["k-quants"].ids[:SHORT]
    for engine in (cpu, emulated):
        found = logits_of(engine, "teacher", model, ids)
        assert squared_error(found, expected["k-quants"]["f32"][:SHORT]) < 5e-4


def test_rounding_really_changes_the_references(expected):
    assert squared_error(expected["glm_moe_dsa"]["q4_0"], expected["glm_moe_dsa"]["f32"]) > 1e-2


@pytest.mark.parametrize(
    ("name", "setting"),
    [("glm_moe_dsa", "index_topk"), ("phi3", "original_max_position_embeddings")],
)
def test_a_context_that_the_engine_would_get_wrong_is_refused_by_name(cpu, suite, name, setting):
    model = suite[name].model
    assert suite[name].source.architecture.context == 600
    with pytest.raises(EngineFailed, match=f"{setting} of 600"):
        cpu.run("teacher", model, [1] * 601).checked()
    run = cpu.run("generate", model, [1] * 598, {"stop": -1}).checked().run
    assert (len(run.tokens), run.stop_reason) == (3, "context")


def test_a_folder_with_no_tokenizer_converts_for_ids(project, suite):
    assert not (suite["qwen3"].source.files.folder / "tokenizer.json").exists()
    with pytest.raises(UserError, match="takes only token ids"):
        find_tokenizer(project, str(suite["qwen3"].model))


def converted(folder, config, tensors=None):
    write_tiny(folder, SUITE[config["model_type"]].config)
    (folder / "config.json").write_text(json.dumps(config))
    if tensors:
        stored = {name: tensor.load().copy() for name, tensor in read_checkpoint(folder).items()}
        write_checkpoint(folder / "model.safetensors", tensors(stored))
    convert(folder, folder / "m.gguf", "f32")
    return folder / "m.gguf"


def test_gemmas_config_means_the_same_as_transformers_5_writes_it(suite, tmp_path):
    older = ("rope_theta", "rope_scaling", "rope_local_base_freq", "sliding_window_pattern")
    config = {k: v for k, v in SUITE["gemma3_text"].config.items() if k not in older}
    config["layer_types"] = ["sliding_attention", "full_attention", "sliding_attention"]
    config["rope_parameters"] = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    }
    assert converted(tmp_path, config).read_bytes() == suite["gemma3_text"].model.read_bytes()


def test_fused_experts_and_a_layer_for_further_tokens_change_nothing(cpu, suite, tmp_path):
    def as_held_in_memory(tensors):
        def stacked(part):
            names = (f"model.layers.1.mlp.experts.{i}.{part}_proj.weight" for i in range(8))
            return np.stack([tensors.pop(name) for name in names])

        both = np.concatenate([stacked("gate"), stacked("up")], axis=1)
        tensors["model.layers.1.mlp.experts.down_proj"] = stacked("down")
        tensors["model.layers.2.eh_proj.weight"] = both[0]
        return tensors | {"model.layers.1.mlp.experts.gate_up_proj": both}

    config = SUITE["glm_moe_dsa"].config | {"num_nextn_predict_layers": 1}
    models = converted(tmp_path, config, as_held_in_memory), suite["glm_moe_dsa"].model
    assert np.array_equal(*(logits_of(cpu, "teacher", model, [1, 2, 3]) for model in models))


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("smollm3", {"no_rope_layers": [1, 0, 0, 1]}, "no_rope_layers"),
        ("phi3", {"partial_rotary_factor": 0.5}, "4 numbers in long_factor"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"kv_lora_rank": 1024}, "kv_lora_rank = 1024"),
        ("deepseek_v3", {"v_head_dim": 16}, "kv_b_proj.weight has the shape"),
        ("qwen3_moe", {"num_experts": 6}, "says 6 experts"),
    ],
)
def test_what_a_family_cannot_do_is_refused_by_name(tmp_path, name, change, words):
    with pytest.raises(UserError, match=words):
        converted(tmp_path, SUITE[name].config | change)
