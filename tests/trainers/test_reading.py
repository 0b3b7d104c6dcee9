"""Recognising a config, and reading it with its trainer's defaults."""

import json

import pytest

from gpuready.facts import Facts, Options
from gpuready.project import Project
from standins.trainers import ABSENT, SETTINGS
from standins.wheels import torch_wheels, wheel

ZERO3 = {"zero_optimization": {"stage": 3}, "gradient_accumulation_steps": "auto"}


@pytest.mark.parametrize("trainer", SETTINGS)
def test_a_sound_config_raises_nothing(config, trainer):
    result = config(trainer).preflight("config,model,data")
    assert (result.code, result.raised, result.json["plan"]["trainer"]) == (0, {}, trainer)


@pytest.mark.parametrize(
    ("trainer", "changes", "read"),
    [
        (
            "axolotl",
            {"sequence_len": ABSENT, "adapter": None},
            {"max_seq_length": 512, "adapter": "full"},
        ),
        ("axolotl", {"batch_size": 8}, {"batch_size": 2, "gradient_accumulation_steps": 1}),
        ("axolotl", {"adapter": "qlora", "load_in_4bit": True}, {"adapter": "qlora"}),
        ("axolotl", {"load_in_8bit": True, "rl": "ipo"}, {"adapter": "lora", "method": "dpo"}),
        ("axolotl", {"reward_model": True, "max_steps": 7}, {"method": "reward", "steps": 7}),
        ("axolotl", {"loss_watchdog_patience": 3}, {"unchecked_keys": ["loss_watchdog_patience"]}),
        (
            "llamafactory",
            {"per_device_train_batch_size": ABSENT},
            {"batch_size": 8, "adapter": "lora"},
        ),
        ("llamafactory", {"stage": "dpo", "pref_loss": "orpo"}, {"method": "orpo"}),
        (
            "llamafactory",
            {"stage": "pt", "finetuning_type": "freeze"},
            {"method": "pretrain", "adapter": "other"},
        ),
        (
            "trl",
            {"max_length": None, "use_peft": ABSENT},
            {"max_seq_length": None, "adapter": "full"},
        ),
        (
            "trl",
            {"max_length": ABSENT, "bf16": ABSENT},
            {"max_seq_length": 1024, "precision": "bfloat16"},
        ),
        ("trl", {"max_length": ABSENT, "max_seq_length": 64}, {"max_seq_length": 64}),
        ("trl", {"beta": 0.1}, {"method": "dpo"}),
        ("trl", {"beta": 0.1, "num_generations": 2}, {"method": "grpo"}),
    ],
)
def test_the_plan(config, trainer, changes, read):
    plan = config(trainer, **changes).preflight().json["plan"]
    assert {key: plan[key] for key in read} == read


def test_the_flags_override_the_guess_and_stay_in_the_next_command(config):
    result = config("trl", beta=0.1).preflight("config", "--method", "kto", "--trainer", "trl")
    assert result.json["plan"]["method"] == "kto"
    assert "--trainer trl --method kto" in result.json["next"]


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("train.py", "import torch", "preflight -- python train.py"),
        ("a.yaml", "model_name_or_path: m\ntemplate: qwen", "inference"),
        ("a.yaml", "model_name_or_path: m\ntemplate: qwen\nexport_dir: x", "export"),
        ("a.yaml", "model_name_or_path: m\nstage: sft\ndataset: d", "do_train: true"),
        ("a.yaml", "distributed_type: FSDP", "accelerate"),
        ("a.json", json.dumps(ZERO3), "DeepSpeed"),
        ("a.yaml", "services: {web: 1}", "--trainer"),
    ],
)
def test_another_kind_of_file_gets_one_failure(gpuready, tmp_path, name, text, said):
    (tmp_path / name).write_text(text)
    result = gpuready(
        "preflight", "--json", "--device", "cpu", "--only", "config,data", "--config", name
    )
    finding = result.check("config.not-training")
    assert (result.raised, said in finding["detail"] + finding["fix"]) == (
        {"config.not-training": "fail"},
        True,
    )


@pytest.mark.parametrize(
    ("trainer", "key", "value"),
    [
        ("axolotl", "sequence_len", "long"),
        ("llamafactory", "lora_rank", 0),
        ("trl", "use_peft", [1]),
    ],
)
def test_a_value_of_the_wrong_kind_names_its_line(config, trainer, key, value):
    project = config(trainer, **{key: value})
    finding = project.preflight().check("config.bad-value")
    assert (finding["status"], finding["where"][0]["line"]) == ("fail", project.line_of(key))


@pytest.mark.parametrize(("trainer", "status"), [("axolotl", "warn"), ("llamafactory", "fail")])
def test_a_repeated_key(config, trainer, status):
    project = config(trainer)
    project.path.write_text(project.path.read_text() + "output_dir: other\n")
    assert project.preflight().raised == {"config.duplicate-key": status}


def test_paths_start_at_the_working_folder(config, gpuready):
    project = config("axolotl")
    (project.root / "configs/.git").mkdir(parents=True)
    project.path.rename(project.root / "configs/run.yaml")
    flags = ("--quick", "--device", "cpu", "--only", "model", "--config", "configs/run.yaml")
    assert gpuready("preflight", "--json", *flags).check("model.files")["status"] == "pass"


class TestGpus:
    def test_every_gpu_is_used_unless_the_launcher_says_otherwise(self, config, machine):
        machine.gpus({}, {}, {})
        project = config("trl")
        assert project.preflight(device="cuda").json["plan"]["gpus"] == 3
        (project.root / "two.yaml").write_text("distributed_type: MULTI_GPU\nnum_processes: 2")
        project.set(accelerate_config="two.yaml")
        assert project.preflight(device="cuda").json["plan"]["gpus"] == 2

    def test_more_processes_than_gpus(self, config, machine):
        machine.gpus({}, {})
        project = config("trl", accelerate_config="zero2")
        project.apply(project.preflight(device="cuda").check("config.bad-value")["fix"])
        assert project.preflight(device="cuda").raised == {}

    @pytest.mark.parametrize(("cards", "count"), [("H100", 8), ("8xH100", 8), ("H100 x 16", 8)])
    def test_cards_elsewhere(self, config, cards, count):
        result = config("trl", accelerate_config="zero3").preflight("config", "--for-gpu", cards)
        assert (result.raised, result.json["plan"]["gpus"]) == ({}, count)


@pytest.mark.parametrize(
    ("trainer", "changes", "command"),
    [
        ("axolotl", {}, "axolotl train run.yaml"),
        ("llamafactory", {}, "llamafactory-cli train run.yaml"),
        (
            "llamafactory",
            {"deepspeed": {"a": 1}},
            "FORCE_TORCHRUN=1 llamafactory-cli train run.yaml",
        ),
        ("trl", {"beta": 1}, "trl dpo --config run.yaml"),
    ],
)
def test_the_trainers_own_command(config, machine, trainer, changes, command):
    config(trainer, **changes)
    facts = Facts(Project.find("run.yaml"), Options())
    assert facts.commands.start(facts.plan) == command


def test_the_command_finds_a_trainer_that_is_not_on_the_path(config, machine, environment):
    environment.install(*torch_wheels("2.5.1+cu121"), wheel("axolotl", "0.19.0"))
    (environment.folder / "bin/axolotl").touch()
    config("axolotl")
    facts = Facts(Project.find("run.yaml"), Options(python=str(environment.python)))
    fix = facts.commands.start(facts.plan)
    assert fix == f"PATH='{environment.folder}/bin':\"$PATH\" axolotl train run.yaml"
