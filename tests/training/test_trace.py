"""The memory trace counts the model that training builds, whichever options change it."""

import json

import pytest

from gpuready.catalog.cards import find_card
from gpuready.facts import Facts, Options
from gpuready.plan.jobs import traced_step
from gpuready.project import Project
from standins.project import VOCABULARY

TEXT = {
    "vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 2, "eos_token_id": 2, "bos_token_id": 0,
}  # fmt: skip
TIED = TEXT | {"model_type": "qwen2", "tie_word_embeddings": True}  # it has biases too
UNTIED = TIED | {"tie_word_embeddings": False}
EXPERTS = TEXT | {"model_type": "mixtral", "num_local_experts": 4}
NEW = {"model": {"special_tokens": [f"<{n}>" for n in range(100)]}}  # past the embedding's size
WHOLE = {"lora": {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}}
CASES = {
    "new tokens": (TIED, NEW),
    "whole modules": (UNTIED, WHOLE),
    "head": (UNTIED, {"lora": {"target_modules": ["q_proj", "lm_head"]}}),
    "gpt2": (TEXT | {"model_type": "gpt2"}, {}),
}
MORE = {
    "new tokens, untied": (UNTIED, NEW),
    "spare tokens": (TIED, {"model": {"special_tokens": ["<plan>"]}}),
    "new tokens, whole": (TIED, NEW | WHOLE),
    "new tokens, whole, untied": (UNTIED, NEW | WHOLE),
    "whole modules, tied": (TIED, WHOLE),
    "head, tied": (TIED, {"lora": {"target_modules": ["q_proj", "lm_head"]}}),
    "embedding": (TIED, {"lora": {"target_modules": ["all-linear", "embed_tokens"]}}),
    "all biases": (TIED, {"lora": {"bias": "all"}}),
    "some biases": (TIED, {"lora": {"bias": "lora_only"}}),
    "experts": (EXPERTS, {"lora": {"dropout": 0}}),
    "experts, new tokens": (EXPERTS, NEW | {"lora": {"dropout": 0}}),
    "sharded": (TIED, {"training": {"sharding": "fsdp"}}),
}
COMPARE = """
import json, sys, torch, transformers
from gpuready.workers.training import adapter, model as models, patches
from gpuready.workers.tracing.trace import trace
step, settings = json.load(sys.stdin)
job = step["model"] | {"device": "cpu"}
config = transformers.AutoConfig.for_model(**settings)
transformers.AutoModelForCausalLM.from_config(config).save_pretrained(job["folder"])
if job["quantization"] and job["quantization"]["bits"] == 8:  # only other trainers load so
    in_8_bits = transformers.BitsAndBytesConfig(load_in_8bit=True)
    transformers.BitsAndBytesConfig = lambda **_: in_8_bits
real = adapter.add_adapter(models.load_model(job), job)
patches.keep_adapter_in_float32(real)
def size(trained):
    tensors = (*real.parameters(), *real.buffers())
    return sum(t.nbytes for t in tensors if t.requires_grad == trained)
print(json.dumps([trace(step)["model"], size(False), size(True)]))
"""


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        pytest.param(name, bits, marks=() if name in CASES and bits == 4 else pytest.mark.slow)
        for name in CASES | MORE
        for bits in (4, 8, 16)
    ],
)
def test_the_traced_weights_are_the_real_ones(small_project, warm_server, name, bits):
    config, changes = (CASES | MORE)[name]
    small_project.set(quantization={"load_in_4bit": bits < 16}, **changes)
    facts = Facts(Project.find(), Options(device="cpu", for_gpu=find_card("A100")))
    step = traced_step(facts.plan, facts.trainer.model, 32)
    if bits == 8:
        step["model"]["quantization"]["bits"] = 8
    parts, frozen, trained = json.loads(warm_server.run(COMPARE, stdin=json.dumps([step, config])))
    assert frozen <= parts["frozen"] <= 1.02 * frozen  # the trace also counts 4-bit scales
    assert parts["trained"] == trained


DEEP = TEXT | {"num_hidden_layers": 12, "intermediate_size": 512, "head_dim": 32}
LLAMA = DEEP | {"model_type": "llama"}
# The model, and what differs from LoRA on every layer with checkpointing.
SHORTCUTS = {
    "lora": (LLAMA, {}),
    "no checkpointing": (LLAMA, {"gradient_checkpointing": False}),
    "full, in float32": (LLAMA, {"lora": None, "weights": "float32"}),
    "the last layers": (
        LLAMA,
        {"lora": None, "gradient_checkpointing": False, "trained_names": ["*.[7-9].*", "*.1?.*"]},
    ),
    "two kinds of attention": (DEEP | {"model_type": "gemma3_text", "sliding_window": 16}, {}),
    "dense, then experts": (
        DEEP | {"model_type": "qwen3_moe", "num_experts": 8, "mlp_only_layers": [0, 1, 2, 3]},
        {"lora": None, "gradient_checkpointing": False, "weights": "float32"},
    ),
    "gpt2": (DEEP | {"model_type": "gpt2"}, {"gradient_checkpointing": False}),
}
BOTH_WAYS = """
import json, sys
from gpuready.workers.tracing.trace import trace
step = json.load(sys.stdin)
print(json.dumps([trace(step | {"every_layer": whole}) for whole in (False, True)]))
"""


@pytest.mark.parametrize("name", SHORTCUTS)
def test_a_few_layers_stand_for_all(small_project, warm_server, name):
    config, changes = SHORTCUTS[name]
    (small_project.model / "config.json").write_text(json.dumps(config))
    small_project.set(lora={"target_modules": "all-linear"})
    facts = Facts(Project.find(), Options(device="cpu", for_gpu=find_card("A100")))
    step = traced_step(facts.plan, facts.trainer.model, 64) | {"is_lean": False}
    for key, value in changes.items():
        (step if key in step else step["model"])[key] = value
    few, whole = json.loads(warm_server.run(BOTH_WAYS, stdin=json.dumps(step)))

    def peak(moments, rows):
        each = (
            m["fixed"] + m["gradients"] + rows * (m["activations"] + m["logits"]) for m in moments
        )
        return max(each)

    assert few["model"] == whole["model"]
    for rows in (1, 32):
        assert peak(few["training"], rows) == pytest.approx(peak(whole["training"], rows), rel=0.02)
        assert 1 <= peak(few["inference"], rows) / peak(whole["inference"], rows) < 1.15
