"""Seeded random recipes and models: the preflight and the real run must agree."""

import json
import random
from collections import Counter
from typing import get_args

import pytest

from gpuready.base.errors import UserError
from gpuready.checks.preflight import run_preflight
from gpuready.facts import Facts, Options
from gpuready.project import Project
from gpuready.recipe.schema import Optimizer, Scheduler
from gpuready.training.train import train
from gpuready.workflow.start import judged_run
from standins.project import VOCABULARY, chat, write_lines

pytestmark = pytest.mark.slow

CASES = 72
TEXT = {
    "vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16,
    "max_position_embeddings": 512, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 2,
}  # fmt: skip
VISION = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SHARED_KEYS = {
    "num_kv_shared_layers": 2, "global_head_dim": 32, "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": VOCABULARY,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}  # fmt: skip
FAMILIES = {
    **dict.fromkeys(("llama", "qwen3", "gemma2", "gemma3_text", "phi3", "glm4", "granite"), TEXT),
    "gpt2": TEXT,
    "gpt_neox": TEXT,
    "mixtral": TEXT | {"num_local_experts": 4},
    "qwen3_moe": TEXT | EXPERTS,
    "gemma4_text": TEXT | SHARED_KEYS,
    "gemma3": {"text_config": TEXT, "vision_config": VISION | {"image_size": 32},
               "mm_tokens_per_image": 4},
    "mistral3": {"text_config": TEXT, "vision_config": VISION | {"head_dim": 16}},
}  # fmt: skip
TARGETS = (
    *["all-linear"] * 4, ["q_proj", "v_proj"], ["all-linear", "embed_tokens"], ["o_proj"],
    ["lm_head"], ["embed_tokens"], ["gate_proj", "down_proj"], ["k_proj"], ["mlp"], "q_proj",
    r".*\.3\.self_attn\.k_proj", r".*\.(q|v)_proj", r"model\.layers\.[23]\..*_proj",
    r".*vision.*q_proj",
)  # fmt: skip
SAVE = """
import json, sys, torch, transformers as T
for name, settings in json.load(sys.stdin).items():
    torch.manual_seed(0)
    auto = T.AutoModelForImageTextToText if "text_config" in settings else T.AutoModelForCausalLM
    config = T.AutoConfig.for_model(name, **settings)
    auto.from_config(config).save_pretrained(f"{sys.argv[1]}/{name}")
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory, warm_server):
    folder = tmp_path_factory.mktemp("models")
    warm_server.run(SAVE, folder, stdin=json.dumps(FAMILIES))
    return folder


def vary(project, models, chance):
    pick = chance.choice
    for file in (models / (family := pick(list(FAMILIES)))).iterdir():
        (project.model / file.name).write_bytes(file.read_bytes())
    if chance.random() < 0.15:
        project.edit("config.json", **pick([{"hidden_act": "none"}, {"intermediate_size": 64}]))
    write_lines(project.train, map(chat, range(pick([1, 3, 12]))))
    project.set(
        model={"attn_implementation": pick([None, "eager", "sdpa"])},
        quantization={
            "load_in_4bit": pick([True, False]),
            "bnb_4bit_quant_type": pick(["nf4", "fp4"]),
        },
        lora={
            "r": pick([1, 4, 64]),
            "dropout": pick([0, 0, 0.1]),
            "bias": pick(["none", "all", "lora_only"]),
            "target_modules": pick(TARGETS),
        },
        training={
            "optim": pick(get_args(Optimizer)),
            "lr_scheduler_type": pick(get_args(Scheduler)),
            "per_device_train_batch_size": pick([1, 3]),
            "gradient_accumulation_steps": pick([1, 2]),
            "gradient_checkpointing": pick([True, False]),
            "warmup_ratio": pick([0, 0.1, 0.9]),
            "max_grad_norm": pick([0, 1]),
            "train_on_completions_only": pick([True, False]),
        },
    )
    return family


def test_ready_means_that_it_trains_and_a_failed_rehearsal_that_it_does_not(
    tmp_path, models, warm_workers, tuning_at
):
    outcomes, wrong = [], []
    for seed in range(CASES):
        project = tuning_at(tmp_path / str(seed), warm_workers)
        family = vary(project, models, random.Random(seed))
        options = Options(python=str(warm_workers), device="cpu", max_steps=2)
        report = run_preflight(facts := Facts(Project.find(project.recipe), options))
        try:
            error = None if train(judged_run(facts)).summary["steps"] == 2 else "too few steps"
        except UserError as failure:
            error = failure.message
        blocked = {f.id: f.detail for f in report.checks if f.blocks() and f.family == "run"}
        outcomes.append("blocked in the run" if blocked else report.cause or "ready")
        if (report.verdict == "ready" and error) or (blocked and not error):
            wrong.append((seed, family, project.settings, blocked, error))
    print(Counter(outcomes))
    assert wrong == []
    assert (outcomes.count("ready") >= 30, outcomes.count("blocked in the run") >= 5) == (
        True,
        True,
    )
