import pytest

from gpuready.recipe.library_keys import FEATURES
from gpuready.recipe.load import load
from gpuready.trainers.schema import known_schema


def problem_of(tmp_path, text):
    (tmp_path / "r.yaml").write_text(f"model:\n  base_model: a/b\n{text}")
    (problem,) = load(tmp_path / "r.yaml").problems
    return problem


@pytest.mark.parametrize(
    ("text", "feature", "setting"),
    [
        ("dpo:\n  beta: 0.1", "DPO", "TRL (`trl dpo`)"),
        ("training:\n  dpo_beta: 0.1", "DPO", "axolotl (rl: dpo)"),
        ("training:\n  method: DPO", "DPO", "LLaMA-Factory (stage: dpo)"),
        ("rl: grpo", "GRPO", "axolotl (rl: grpo)"),
        ("training:\n  deepspeed: zero3.json", "DeepSpeed", "axolotl (deepspeed: FILE)"),
        ("training:\n  finetuning_type: full", "full fine-tuning", "use_peft: false"),
        ("data:\n  sample_packing: true", "packing", "TRL (packing: true)"),
        ("lora:\n  use_dora: true", "DoRA", "peft_use_dora"),
        ("training:\n  optim: galore_adamw", "GaLore", "use_galore"),
    ],
)
def test_what_we_do_not_do_names_a_trainer_that_does(tmp_path, text, feature, setting):
    problem = problem_of(tmp_path, text)
    assert (f"without {feature}" in problem.detail, setting in problem.fix) == (True, True)


@pytest.mark.parametrize("key", ["adam_beta1", "dataloader_prefetch_factor", "bf16_full_eval"])
def test_a_part_of_a_word_asks_for_nothing(tmp_path, key):
    assert "train with" not in problem_of(tmp_path, f"training:\n  {key}: 1").fix


def test_those_trainers_have_the_settings_that_we_name():
    for trainer, line in (item for feature in FEATURES for item in feature.settings.items()):
        parts = known_schema(trainer).parts
        if line.startswith("`trl "):
            assert line.strip("`").split()[1] in parts
        else:
            assert any(line.partition(":")[0] in keys for keys in parts.values()), (trainer, line)
