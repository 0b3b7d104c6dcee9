"""A key from another trainer, or an old one, is told this trainer's name for it."""

import pytest

from gpuready.recipe.load import _ALL_KEYS
from gpuready.recipe.synonyms import _GROUPS
from gpuready.trainers.schema import every_known_key
from standins.trainers import ABSENT
from standins.wheels import stack_wheels, torch_wheels


@pytest.mark.parametrize(
    ("trainer", "key", "fix"),
    [
        ("axolotl", "use_lora", "write adapter: lora instead"),
        ("llamafactory", "use_lora", "write finetuning_type: lora instead"),
        ("trl", "use_lora", "write use_peft: true instead"),
        ("axolotl", "push_to_hub", "write hub_model_id: OWNER/NAME instead"),
        ("axolotl", "push_to_hb", "write hub_model_id: OWNER/NAME instead"),
        ("axolotl", "num_train_epochs", "rename it to num_epochs"),
        ("axolotl", "max_seq_length", "rename it to sequence_len"),
        ("axolotl", "use_rslora", "rename it to peft_use_rslora"),
        ("llamafactory", "lora_r", "rename it to lora_rank"),
        ("llamafactory", "load_in_4bit", "write quantization_bit: 4 instead"),
        ("llamafactory", "val_set_size", "rename it to val_size"),
        ("llamafactory", "dpo_beta", "rename it to pref_beta"),
        ("llamafactory", "evals_per_epoch", "remove it"),
        ("trl", "cutoff_len", "rename it to max_length"),
        ("trl", "micro_batch_size", "rename it to per_device_train_batch_size"),
        ("trl", "learning_rat", "did you mean learning_rate?"),
    ],
)
def test_the_remedy_for_a_key(config, trainer, key, fix):
    finding = config(trainer, **{key: 1}).preflight().check("config.unknown-key")
    assert finding["fix"] == fix


@pytest.mark.parametrize(
    ("section", "key", "ours"),
    [("model", "cutoff_len", "model.max_seq_length"), ("lora", "lora_rank", "lora.r")],
)
def test_a_recipe_is_told_our_name(gpuready, small_project, section, key, ours):
    small_project.set(**{section: {key: 8}})
    result = gpuready("preflight", "--json", "--device", "cpu", "--only", "config")
    assert result.check("config.unknown-key")["fix"] == f"use {ours} instead"


def test_every_group_of_synonyms_leads_to_a_real_key():
    real = {*every_known_key(), *_ALL_KEYS, "split"}
    names = [[name.partition(":")[0] for name in group] for group in _GROUPS]
    assert [group for group in names if not real.intersection(group)] == []
    assert [name for group in names for name in group if "." in name and name not in real] == []


def test_an_old_quantization_method_is_said_to_train_unquantized(config):
    run = config("llamafactory", quantization_method="bitsandbytes")
    assert run.preflight().raised == {}
    run.set(quantization_bit=4)
    finding = run.preflight().check("config.bad-value")
    assert "trains unquantized" in finding["detail"]
    run.apply(finding["fix"])
    assert run.preflight().raised == {}


@pytest.mark.parametrize("key", ["context_parallel_size", "sequence_parallel_degree"])
def test_an_old_key_needs_what_its_new_name_needs(config, environment, key):
    environment.install(*torch_wheels("2.5.1+cu121"), *stack_wheels())
    result = config("axolotl", **{key: 4}).preflight("stack.installed", "--for-gpu", "4x H100")
    assert "ring-flash-attn" in result.check("stack.installed")["detail"]


def test_a_file_that_trains_nothing_is_the_only_fault(config, environment):
    environment.install(*torch_wheels("2.5.1+cu121"))
    run = config("llamafactory", do_train=ABSENT)
    assert run.preflight("").raised == {"config.not-training": "fail"}
    assert run.preflight("config", "--set", "do_train=true").raised == {}


@pytest.mark.parametrize("trainer", ["axolotl", "llamafactory", "trl"])
def test_a_config_that_the_trainer_cannot_decode(config, trainer):
    run = config(trainer)
    text = run.path.read_text()
    run.path.write_text(text, encoding="utf-16")
    assert "UTF-16" in run.preflight().check("config.syntax")["detail"]
    run.path.write_text(text, encoding="utf-8-sig")
    assert run.preflight().raised == {}


@pytest.mark.parametrize(("encoding", "cause"), [("utf-16", "UTF-16"), ("utf-8-sig", "BOM")])
def test_a_side_file_that_the_trainer_cannot_decode(config, encoding, cause):
    run = config("trl", deepspeed="zero.json")
    (run.root / "zero.json").write_text("{}", encoding=encoding)
    assert cause in run.preflight().check("config.bad-value")["detail"]


@pytest.mark.parametrize("content", ["", "{}", "learning_rate: 0.001", "model: {a: 1}"])
def test_the_trainer_that_is_named_is_obeyed(config, content):
    run = config("trl")
    run.path.write_text(content)
    flags = ("--trainer", "trl", "--set", "model_name_or_path=model", "--set", "dataset_name=.")
    assert run.preflight("config", *flags).json["plan"]["trainer"] == "trl"


@pytest.mark.parametrize("content", ["", "- a list"])
def test_a_named_trainers_file_with_no_keys(config, content):
    run = config("trl")
    run.path.write_text(content)
    assert "has no keys" in run.preflight("config", "--trainer", "trl").json["summary"]
