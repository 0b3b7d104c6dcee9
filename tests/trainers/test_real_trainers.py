"""The real axolotl, LLaMA-Factory and TRL."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from gpuready.trainers import known
from gpuready.trainers.known.__main__ import describe
from standins.trainers import SETTINGS

pytestmark = pytest.mark.slow

# Everything that would leave the machine or the temporary folder, if the run itself were started.
OUTGOING = {
    "axolotl": {
        "hub_model_id": "me/tuned", "wandb_project": "p", "dataset_prepared_path": "prepared",
        "push_dataset_to_hub": "me/data", "hf_use_auth_token": True, "val_set_size": 0.2,
        "flash_attention": True, "evals_per_epoch": 1, "saves_per_epoch": 1, "seed": 1,
    },
    "llamafactory": {
        "push_to_hub": True, "hub_model_id": "me/tuned", "report_to": "none", "cache_dir": "cache",
        "tokenized_path": "tokens", "learning_rate": 1e-4, "bf16": True, "val_size": 0.2,
    },
    "trl": {
        "push_to_hub": True, "hub_model_id": "me/tuned", "hub_strategy": "every_save", "bf16": True,
        "env": {"HF_HUB_OFFLINE": "0"}, "accelerate_config": "multi_gpu",
    },
}  # fmt: skip
PAIRS = {
    "axolotl": {
        "rl": "dpo",
        "datasets": [{"path": "pairs.jsonl", "type": "chat_template.default"}],
    },
    "llamafactory": {"stage": "dpo", "dataset": "pairs"},
    "trl": {"beta": 0.1, "datasets": [{"path": "json", "data_files": "pairs.jsonl"}]},
}


@pytest.fixture
def real(config, trainer_python):
    def project(trainer, **changes):
        made = config(trainer, **changes)
        made.python = trainer_python(trainer)
        return made

    return project


def rehearsal(project, *flags):
    result = project.preflight("run.rehearsal", *flags, quick=False)
    return result.check("run.rehearsal") if not result.code else result.check(result.json["cause"])


def files(*folders):
    return {
        path for folder in folders for path in folder.rglob("*") if ".gpuready" not in path.parts
    }


def test_the_remedy_for_axolotls_gpu_kernels_works_on_a_cpu(real):
    project = real("axolotl", lora_target_linear=True, bf16=False, fp16=False)
    finding = rehearsal(project)
    assert finding["code"] == "config.needs-gpu"
    project.set(**dict.fromkeys(re.findall(r"(\w+): false", finding["fix"]), False))
    assert rehearsal(project)["status"] == "pass"


@pytest.mark.parametrize("trainer", SETTINGS)
def test_it_rehearses_and_nothing_leaves_its_folder(real, hub, tmp_path, monkeypatch, trainer):
    project = real(trainer, **OUTGOING[trainer])
    (home := tmp_path / "home").mkdir()
    for name in ("DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "WANDB_MODE"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"HOME": home, "HF_TOKEN": "hf_x", "WANDB_BASE_URL": hub.url}.items():
        monkeypatch.setenv(name, str(value))
    watched = (project.root, home, Path(os.environ["HF_HOME"]))
    before = files(*watched)
    finding = rehearsal(project, "--for-gpu", "A100")
    assert (finding["status"], "and ends" in finding["detail"]) == ("pass", True), finding
    sent = [path for method, path in hub.requests if method not in ("GET", "HEAD")]
    assert [path for path in sent if "/paths-info/" not in path] == []  # which only reads
    assert files(*watched) - before == set()


def test_the_hub_would_have_seen_the_run_itself(real, hub):
    project = real("trl", push_to_hub=True, hub_model_id="me/tuned", max_steps=1)
    command = [project.python, "-m", "trl.scripts.sft", "--config", "run.yaml"]
    subprocess.run(command, env=os.environ | {"HF_TOKEN": "hf_x"}, capture_output=True)
    assert ("POST", "/api/repos/create") in hub.requests


@pytest.mark.parametrize("trainer", SETTINGS)
def test_it_rehearses_dpo(real, trainer):
    project = real(trainer, **PAIRS[trainer])
    project.write_pairs()
    finding = rehearsal(project)
    assert finding["status"] == "pass", finding


@pytest.mark.parametrize(
    ("trainer", "changes", "said"),
    [
        (
            "axolotl",
            {"lr_scheduler": "linear", "lr_scheduler_kwargs": {"cycles": 1}, "optim_args": "a"},
            "unpack",
        ),
        ("llamafactory", {"lr_scheduler_type": "cosine_with_min_lr"}, "min_lr"),
        ("trl", {"lr_scheduler_type": "cosine_with_min_lr"}, "min_lr"),
    ],
)
def test_the_rehearsal_finds_what_no_rule_knows(real, trainer, changes, said):
    finding = rehearsal(real(trainer, **changes))
    assert (finding["id"], finding["status"]) == ("run.rehearsal", "fail")
    assert said in finding["detail"]


@pytest.mark.parametrize(
    ("trainer", "key", "status"),
    [
        ("axolotl", "relora_steps", "warn"),
        ("llamafactory", "evaluation_strategy", "fail"),
        ("trl", "torch_dtype", "fail"),
    ],
)
def test_a_stale_key_is_caught(real, trainer, key, status):
    finding = real(trainer, **{key: "auto"}).preflight("config.keys").check("config.unknown-key")
    assert (finding["status"], finding["fix"].startswith("rename it")) == (status, True)


@pytest.mark.parametrize("trainer", SETTINGS)
def test_the_recorded_keys_are_those_of_the_source(trainer_python, trainer):
    recorded = json.loads(Path(known.__file__).with_name(f"{trainer}.json").read_text())
    found = json.loads(describe(trainer, str(trainer_python(trainer))))
    assert found == recorded
