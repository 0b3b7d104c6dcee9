"""Keys, values and combinations that a trainer refuses."""

import json

import pytest

from standins.trainers import ABSENT
from standins.wheels import wheel

OLD_TRL = {
    "trl/__init__.py": "if TYPE_CHECKING:\n    from .config import SFTConfig",
    "trl/config.py": (
        "from transformers import Base\n"
        "class SFTConfig(Base):\n    max_seq_length: int = 1\n    model_name_or_path: str\n"
        "    datasets: list\n    use_peft: bool\n    lora_target_modules: list\n    bf16: bool\n"
    ),
    "trl/scripts/sft.py": (
        "raise SystemExit('never imported')\n"
        "def make_parser():\n    from trl import SFTConfig\n    dataclass_types = (SFTConfig,)"
    ),
    "transformers/__init__.py": (
        "class Kind(Enum):\n    A = 'linear'\n"
        "class Base:\n    learning_rate: float\n    output_dir: str\n"
        "    per_device_train_batch_size: int\n    lr_scheduler_type: Kind | str"
    ),
}


@pytest.mark.parametrize(
    ("trainer", "key", "value", "code", "remedy"),
    [
        ("axolotl", "lora_droput", 0.1, "config.unknown-key", "did you mean lora_dropout?"),
        ("axolotl", "liger_rope", True, "config.unknown-key", "add the liger plugin"),
        ("axolotl", "optimizer", "adamw_8bits", "config.bad-value", "adamw_8bit?"),
        ("axolotl", "save_strategy", False, "config.bad-value", "in quotes"),
        ("axolotl", "lora_target_linear", ["a"], "config.bad-value", "true or false"),
        ("llamafactory", "evaluation_strategy", "no", "config.unknown-key", "to eval_strategy"),
        ("llamafactory", "flash_attn", "fa", "config.bad-value", "fa2"),
        ("trl", "torch_dtype", "bfloat16", "config.unknown-key", "rename it to dtype"),
        ("trl", "save_strategy", False, "config.bad-value", '"no" in quotes'),
        ("trl", "dataset_mixture", "a", "config.unknown-key", "--ignore config.unknown-key"),
    ],
)
def test_without_the_trainer_the_newest_release_warns(config, trainer, key, value, code, remedy):
    project = config(trainer, **{key: value})
    result = project.preflight("config.keys")
    finding = result.check(code)
    assert (result.code, result.raised, remedy in finding["fix"]) == (0, {code: "warn"}, True)
    assert finding["where"][0]["line"] == project.line_of(key)


def test_a_key_within_a_dataset(config):
    project = config("axolotl", datasets=[{"path": "train.jsonl", "field_mesages": "a"}])
    finding = project.preflight("config.keys").check("config.unknown-key")
    assert (finding["where"][0]["line"], finding["fix"]) == (4, "did you mean field_messages?")


def test_an_empty_key_loses_nothing_and_an_unknown_plugin_may_have_any(config):
    assert config("axolotl", wandb_thing=None).preflight("config.keys").raised == {}
    result = config("axolotl", plugins=["mine.Plugin"], my_rate=1).preflight("config.keys")
    assert (result.raised, result.check("config.keys")["status"]) == ({}, "skip")


def test_the_installed_release_decides_and_fails(config, environment):
    environment.install(wheel("trl", "0.15.0", OLD_TRL))
    project = config("trl", lr_scheduler_type="cosine")
    result = project.preflight("config.keys")
    assert result.raised == {"config.unknown-key": "fail", "config.bad-value": "fail"}
    assert result.check("config.unknown-key")["fix"] == "rename it to max_seq_length"
    project.set(max_length=ABSENT, max_seq_length=128, lr_scheduler_type="linear")
    assert project.preflight("config.keys").raised == {}


def test_a_checkout_is_read_too(config, environment, tmp_path):
    for name, text in OLD_TRL.items():
        (file := tmp_path / "a checkout/src" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    origin = {"url": (tmp_path / "a checkout").as_uri(), "dir_info": {"editable": True}}
    environment.install(
        wheel("trl", "0.15.0", {"trl-0.15.0.dist-info/direct_url.json": json.dumps(origin)})
    )
    assert config("trl").preflight("config.keys").raised == {"config.unknown-key": "fail"}


@pytest.mark.parametrize(
    ("trainer", "changes", "said"),
    [
        ("axolotl", {"adapter": "qlora"}, "needs 4-bit"),
        ("axolotl", {"adapter": "QLoRA"}, "no adapter 'QLoRA'"),
        ("axolotl", {"lora_target_modules": None}, "no layer is named"),
        ("axolotl", {"adapter": None, "load_in_8bit": True}, "needs adapter"),
        ("axolotl", {"learning_rate": ABSENT}, "learning_rate is missing"),
        ("axolotl", {"warmup_steps": 1, "warmup_ratio": 0.1}, "cannot both"),
        ("axolotl", {"fsdp_version": 2, "fsdp_config": {"offload_params": False},
                     "optimizer": "adamw_8bit"}, "FSDP2"),
        ("axolotl", {"deepspeed": "gone.json"}, "no such file"),
        ("axolotl", {"deepspeed": {"gradient_accumulation_steps": 4}}, "is 4, and the run's is 1"),
        ("axolotl", {"rl": "grpo", "trl": {"num_generations": 3}}, "3 does not divide"),
        ("llamafactory", {"finetuning_type": "full", "quantization_bit": 4}, "cannot be trained"),
        ("llamafactory", {"use_galore": True}, "does not work with finetuning_type: lora"),
        ("llamafactory", {"deepspeed": {"zero_optimization": {"stage": 2}}}, "needs torchrun"),
        ("llamafactory", {"run_name": "${stage}"}, "does not expand"),
        ("trl", {"use_peft": False, "load_in_4bit": True}, "no adapter"),
        ("trl", {"num_generations": 4}, "has 2 completions"),
        ("trl", {"load_best_model_at_end": True}, "one strategy"),
        ("trl", {"accelerate_config": "zero9"}, "none of TRL's own"),
    ],
)  # fmt: skip
def test_settings_that_clash(config, trainer, changes, said):
    project = config(trainer, **changes)
    finding = project.preflight("config.options").check("config.bad-value")
    assert (finding["status"], said in finding["detail"]) == ("fail", True)
    if finding["fix"].startswith("set ") and ": " in finding["fix"]:
        project.apply(finding["fix"])
        assert project.preflight("config.options").raised == {}


def test_a_plugin_may_bring_an_adapter_of_its_own(config):
    project = config("axolotl", adapter="mora", plugins=["team.MoraPlugin"])
    assert project.preflight("config.options").raised == {}


def test_llamafactory_will_not_overwrite_a_result(config):
    project = config("llamafactory")
    (project.root / "out").mkdir()
    (project.root / "out/adapter_model.safetensors").touch()
    assert project.preflight("host.output").raised == {"config.bad-value": "fail"}
    (project.root / "out/checkpoint-5").mkdir()
    assert "will resume" in project.preflight("host.output").check("config.bad-value")["detail"]


@pytest.mark.parametrize(
    ("trainer", "changes"),
    [
        ("axolotl", {"bf16": True}), ("axolotl", {"bf16": False, "flash_attention": True}),
        ("axolotl", {"bf16": False, "tf32": True}), ("llamafactory", {"pure_bf16": True}),
        ("llamafactory", {"flash_attn": "fa2"}), ("trl", {"bf16": ABSENT}),
    ],
)  # fmt: skip
def test_what_a_t4_lacks_and_its_remedy(config, trainer, changes):
    project = config(trainer, **changes)
    project.apply(
        project.preflight("config", "--for-gpu", "T4").check("config.unsupported-on-gpu")["fix"]
    )
    assert project.preflight("config", "--for-gpu", "T4").raised == {}


@pytest.mark.parametrize(
    ("changes", "raised"),
    [
        ({"lora_target_modules": ["q_proj", "v_porj"]}, {"model.unknown-target": "fail"}),
        ({"lora_target_modules": ["c_attn"]}, {"model.unknown-target": "fail"}),
        ({"lora_target_modules": ["q_proj", "c_attn"]}, {"model.unknown-target": "warn"}),
        ({"lora_target_modules": ["c_attn"], "lora_target_linear": True}, {}),
        ({"tokens": ["<new>"]}, {"model.vocab-mismatch": "fail"}),
        ({"tokens": ["<new>"], "lora_modules_to_save": ["embed_tokens", "lm_head"]}, {}),
        ({"special_tokens": {"eos_token": "<|stop|>"}}, {"model.vocab-mismatch": "fail"}),
        ({"special_tokens": {"eos_token": "<|endoftext|>", "pad_token": "<|fill|>"}}, {}),
    ],
)
def test_axolotl_and_the_model(config, changes, raised):
    assert config("axolotl", **changes).preflight("model").raised == raised


def test_a_quantized_model_trains_under_lora_but_not_zero3(config, small_project, monkeypatch):
    monkeypatch.setenv("FORCE_TORCHRUN", "1")
    small_project.edit("config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    project = config("llamafactory")
    assert project.preflight("model").raised == {}
    project.set(deepspeed={"zero_optimization": {"stage": 3}})
    assert "cannot be sharded" in project.preflight("model").check("model.settings")["detail"]
