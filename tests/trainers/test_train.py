"""`train` for another trainer's config, with a stand-in for its program and its preflight."""

import json
import os
import shutil
import signal
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest

from gpuready.checks import preflight
from gpuready.diagnosis import supervisor
from gpuready.facts import Facts, Options
from gpuready.plan.checkpoints import checkpoints_in, newest_whole
from gpuready.project import Project
from gpuready.training.which_adapter import choose_adapter
from standins import trainer_loop


@pytest.fixture
def train(config, gpuready, environment, machine, monkeypatch):
    machine.no_gpu()
    monkeypatch.setattr(supervisor, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr("gpuready.diagnosis.report._machine_now", lambda *_: [])
    real, only = preflight.run_preflight, {"quick": True, "only": ("run.resume",)}
    monkeypatch.setattr(
        preflight, "run_preflight", lambda f: real(Facts(f.project, replace(f.options, **only)))
    )
    trainer_loop.write(Path.cwd())

    def run(*flags, steps=6, trainer="axolotl", **changes):
        config(trainer, **{"max_steps": steps} | changes)
        for name in ("axolotl", "trl"):
            program = environment.python.with_name(name)
            line = f'exec "{sys.executable}" train.py --steps {steps} --every 4 "$@"'
            program.write_text(f"#!/bin/sh\nenv > variables\n{line}\n")
            program.chmod(0o755)
        given = ("--config", "run.yaml", "--python", environment.python, "--device", "cpu")
        return gpuready("train", "--json", *given, *flags)

    return run


def last_start():
    return json.loads(Path("starts").read_text().splitlines()[-1])[4:]


def test_the_trainers_telemetry_is_off_unless_the_user_turns_it_on(train, monkeypatch):
    monkeypatch.delenv("DO_NOT_TRACK")
    train()
    assert "DO_NOT_TRACK=1" in Path("variables").read_text().split()
    monkeypatch.setenv("DO_NOT_TRACK", "0")
    train()
    assert "DO_NOT_TRACK=0" in Path("variables").read_text().split()


def test_it_starts_resumes_past_a_torn_checkpoint_and_then_has_nothing_to_do(train):
    assert train("--resume").code == 0
    assert last_start() == ["train", "run.yaml"]
    Path("out/checkpoint-6/scheduler.pt").unlink()
    assert train("--resume").code == 0
    assert last_start() == ["train", "run.yaml", "--resume-from-checkpoint=out/checkpoint-4"]
    Path("starts").unlink()
    again = train("--resume")
    assert (again.code, again.json["finished"], Path("starts").exists()) == (0, True, False)


def test_sigterm_saves_first_and_names_the_command(train):
    def preempt():
        while not Path("out/checkpoint-4").exists():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=preempt, daemon=True).start()
    result = train("--retries", "1", steps=10**6, trainer="trl")
    assert (result.code, result.json["cause"]) == (143, "run.interrupted")
    assert " train --resume --device cpu --retries 1 --python " in result.json["next"]
    logged = Path("out/_gpuready/train.log").read_text().count("'loss'")
    assert newest_whole(Path("out"))[1].global_step == logged


def test_a_new_run_keeps_the_earlier_ones_checkpoints_apart(train):
    train(steps=9)
    assert train(steps=2).code == 0
    assert checkpoints_in(Path("out")) == [Path("out/checkpoint-2")]
    assert len(checkpoints_in(Path("out/_gpuready/previous-1"))) == 3


@pytest.mark.parametrize("flags", [(), ("--resume",)])
def test_a_run_from_the_first_step_keeps_the_earlier_ones_adapter(train, flags):
    Path("out").mkdir()
    Path("out/adapter_model.safetensors").write_text("paid for")
    assert train(*flags, steps=2).code == 0
    assert Path("out/_gpuready/previous-1/adapter_model.safetensors").read_text() == "paid for"


@pytest.mark.parametrize("base", ["model", "./out"])
def test_a_new_run_keeps_a_fully_tuned_model_and_may_begin_from_it(train, base):
    shutil.copytree("model", "out")
    earlier = {file.name: file.read_bytes() for file in Path("out").iterdir()}
    assert train(steps=2, adapter=None, base_model=base).code == 0
    assert {f.name: f.read_bytes() for f in Path("out/_gpuready/previous-1").iterdir()} == earlier
    assert Path("out/model.safetensors").exists() == (base == "./out")


def test_checkpoints_that_are_all_damaged_are_not_trained_over(train):
    train()
    for checkpoint in checkpoints_in(Path("out")):
        (checkpoint / "scheduler.pt").unlink()
    assert train("--resume").json["cause"] == "run.cannot-resume"
    assert len(checkpoints_in(Path("out"))) == 2


def test_set_reaches_the_trainer_and_not_the_users_file(train):
    assert train("--set", "lora_r=32", "--max-steps", "3").code == 0
    given = Path(last_start()[1]).read_text()
    assert "lora_r: 32" in given
    assert "max_steps: 3" in given
    assert "lora_r: 4" in Path("run.yaml").read_text()


def test_what_cannot_resume_says_so(train, gpuready):
    refused = train("--resume", trainer="llamafactory", stage="rm", finetuning_type="full")
    assert refused.json["code"] == "run.cannot-resume"
    Path("plain.py").write_text("trainer.train()")
    script = gpuready("train", "--resume", "--json", "--", "python", "plain.py")
    assert "--resume_from_checkpoint flag" in script.json["fix"]


def test_diagnose_names_the_command_for_any_trainer(config, gpuready):
    config("llamafactory")
    Path("job.log").write_text("{'loss': 1.2}\n{'loss': 1.1}\nJOB 7 CANCELLED DUE TO PREEMPTION\n")
    result = gpuready("diagnose", "job.log", "--config", "run.yaml", "--json")
    assert result.json["next"].endswith(" train --resume --config run.yaml")


def test_the_adapter_is_the_runs_result_or_else_its_newest_checkpoint(train):
    train()
    facts, out = Facts(Project.find("run.yaml"), Options(device="cpu")), Path("out").absolute()
    assert choose_adapter(facts, None) == choose_adapter(facts, "out") == out / "checkpoint-6"
    (out / "adapter_model.bin").touch()
    assert choose_adapter(facts, None) == out
    os.utime(out / "adapter_model.bin", (0, 0))  # of an earlier run, since this one is unfinished
    (out / "checkpoint-6/scheduler.pt").unlink()
    assert choose_adapter(facts, None) == out / "checkpoint-4"


@pytest.mark.parametrize(
    ("changes", "status", "said"),
    [
        ({"save_strategy": "no"}, "warn", "saves no checkpoint"),
        ({"save_only_model": True}, "warn", "save_only_model"),
        ({"save_steps": 20}, "pass", "up to 20 steps"),
    ],
)
def test_the_preflight_says_what_a_preemption_would_lose(config, changes, status, said):
    project = config("trl", max_steps=100, **changes)
    finding = project.preflight("run.checkpoints").check("run.checkpoints")
    assert (finding["status"], said in finding["detail"]) == (status, True)
    if status == "warn":
        project.apply(finding["fix"])
        assert not project.preflight("run.checkpoints").raised


def test_hours_between_checkpoints_are_warned_of(config):
    from gpuready.checks.saving import checkpoints
    from gpuready.findings import passed

    config("trl", max_steps=1000)
    facts = Facts(Project.find("run.yaml"), Options(device="cpu"))
    estimate = replace(passed(""), figures={"estimate": {"seconds": 4 * 3600}})
    finding = checkpoints.run(facts, [estimate])
    assert finding.detail.endswith("500 steps, about 2.0 h")
    assert finding.fix == "set save_steps: 62"


@pytest.mark.parametrize("trainer", ["axolotl", "llamafactory", "trl"])
def test_the_plan_lists_what_the_run_reads_and_writes(config, trainer):
    plan = config(trainer).preflight("data").json["plan"]
    own = ["dataset_info.json"] * (trainer == "llamafactory")
    assert (plan["reads"], plan["writes"]) == ([*own, "model", "run.yaml", "train.jsonl"], ["out"])
