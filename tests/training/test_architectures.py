"""A false alarm on a sound model would stop its run, so many architectures are rehearsed."""

import json

import pytest

from standins.project import VOCABULARY

pytestmark = pytest.mark.slow

SMALL = {
    "vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 6,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512,
    "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 2,
}  # fmt: skip
VISION = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 7, "image_size": 32}
ARCHITECTURES = {
    "falcon": SMALL,
    "gemma2": SMALL | {"head_dim": 32},
    "gemma3": {"text_config": SMALL, "vision_config": VISION, "mm_tokens_per_image": 4},
    "gpt2": SMALL,
    "gpt_neox": SMALL,
    "granitemoe": SMALL,
    "lfm2": SMALL | {"full_attn_idxs": [2, 4]},
    "mixtral": SMALL,
    "phi3": SMALL,
    "qwen3_moe": SMALL | {"num_experts": 8, "moe_intermediate_size": 64},
}
SAVE = """
import json, sys, transformers
config = transformers.AutoConfig.for_model(sys.argv[1], **json.loads(sys.argv[2]))
transformers.AutoModelForCausalLM.from_config(config).save_pretrained(sys.argv[3])
"""


@pytest.fixture
def become(tuning, warm_server):
    return lambda name: warm_server.run(SAVE, name, json.dumps(ARCHITECTURES[name]), tuning.model)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_it_is_ready_and_then_trains(tuning, become, name):
    become(name)
    tuning.set(lora={"dropout": 0})
    summary = tuning.run("train", "--max-steps", "4", proofs=True)
    assert (summary["finished"], summary["steps"]) == (True, 4)


def test_dropout_on_experts_gets_its_remedy(tuning, become):
    become("mixtral")
    report = tuning.run("preflight", "--only", "run.rehearsal", code=1, proofs=True)
    assert "set lora.dropout to 0" in report["checks"][-1]["fix"]
