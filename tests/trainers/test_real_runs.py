"""`train`, a pre-emption, a budget, `evaluate` and `export`, with the real trainers."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from gpuready.model.weights import read_weights
from gpuready.plan.checkpoints import newest_whole
from standins import scripts
from standins.trainers import CHATS

pytestmark = pytest.mark.slow

STEPS = 300
WITH_EVAL_ROWS = {
    "axolotl": {"val_set_size": 0.25, "eval_steps": 1000, "bf16": False, "fp16": False, "seed": 1},
    "llamafactory": {"val_size": 0.25, "overwrite_output_dir": True, "output_dir": "out put"},
    "trl": {
        "dataset_name": "chats",
        "datasets": None,
        "eval_strategy": "steps",
        "eval_steps": 1000,
    },
}


@pytest.fixture(params=WITH_EVAL_ROWS)
def run(request, config, trainer_python):
    trainer = request.param
    project = config(trainer, max_steps=STEPS, save_steps=100, learning_rate=1e-3, logging_steps=5)
    project.set(**WITH_EVAL_ROWS[trainer])
    project.settings = {key: value for key, value in project.settings.items() if value is not None}
    project.set()
    Path("chats").mkdir()
    Path("chats/train.jsonl").write_bytes(Path(CHATS["file_name"]).read_bytes())
    Path("chats/test.jsonl").write_bytes(Path("eval.jsonl").read_bytes())
    project.out = Path(project.settings["output_dir"])
    project.flags = ["--config", "run.yaml", "--python", str(trainer_python(trainer))]
    return project


def weights(folder):
    file = folder / "adapter_model.safetensors"
    start = min(tensor.start for tensor in read_weights([file]).tensors.values())
    return np.frombuffer(file.read_bytes()[start:], np.float32)


def typed(command):
    words = shlex.split(command)
    return words[words.index("train") :]


def test_a_preempted_run_ends_as_an_unbroken_one(run, gpuready):
    written, log = run.path.read_bytes(), run.out / "_gpuready/train.log"
    command = [sys.executable, "-m", "gpuready", "train", *run.flags, "--device", "cpu", "--json"]
    first = subprocess.Popen(command, stdout=subprocess.PIPE)
    while not (log.exists() and b"'loss'" in log.read_bytes()):
        assert first.poll() is None
        time.sleep(0.05)
    first.send_signal(signal.SIGTERM)
    stopped = json.loads(first.communicate()[0])
    assert (first.returncode, stopped["cause"]) == (143, "run.interrupted")
    step = newest_whole(run.out)[1].global_step
    assert 0 < step < STEPS
    assert step % 100, "it saved when it was asked to"
    assert gpuready("diagnose", log, "--json").json["next"] == stopped["next"]

    resumed = gpuready(*typed(stopped["next"]))
    assert resumed.code == 0, resumed.err
    assert f"checkpoint-{step}" in resumed.err
    assert newest_whole(run.out)[1].global_step == STEPS
    assert run.path.read_bytes() == written
    assert "already finished" in gpuready(*typed(stopped["next"])).out

    judged = gpuready("evaluate", *run.flags, "--device", "cpu", "--tokens", "16", "--json")
    assert judged.code == 0, judged.err
    assert judged.json["tuned"]["loss"] < judged.json["base"]["loss"]
    assert all(row["tuned"]["answer"] is not None for row in judged.json["rows"])
    exported = gpuready("export", *run.flags, "--json")
    assert exported.code == 0, exported.err
    record = json.loads(Path(exported.json["folder"], "export.json").read_text())
    assert os.path.samefile(judged.json["adapter"], run.out)
    assert run.out.name in record["adapter"]

    broken = weights(run.out)
    assert gpuready(*command[3:]).code == 0
    assert newest_whole(run.out)[1].global_step == STEPS
    if "base_model" not in run.settings:  # no two of axolotl's runs agree, even with a seed
        assert np.abs(weights(run.out) - broken).max() < 1e-5


def test_a_budget_ends_a_run_with_a_checkpoint_that_resumes(run, gpuready):
    run.set(max_steps=10**6, save_steps=10**5, eval_steps=10**5)
    flags = [*run.flags, "--device", "cpu", "--json"]
    gpuready("preflight", *flags)  # so that the budget is spent on training
    began = time.monotonic()
    result = gpuready("train", *flags, "--max-cost", "0.05", "--price", "2")
    assert time.monotonic() - began < 100
    assert (result.code, result.json["cause"]) == (1, "run.over-budget"), result.err
    step = newest_whole(run.out)[1].global_step
    resumed = gpuready("train", *flags, "--resume", "--max-steps", step + 3)
    assert (resumed.code, newest_whole(run.out)[1].global_step) == (0, step + 3), resumed.err


@pytest.fixture
def script(small_project, gpuready, torch_python):
    def project(split):
        lora = "import peft; model = peft.get_peft_model(model, peft.LoraConfig(r=4))"
        trainer = scripts.TRAINER.replace("data,", 'parts["train"], eval_dataset=parts["test"],')
        flag = """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--resume_from_checkpoint")
        trainer.train(resume_from_checkpoint=parser.parse_args().resume_from_checkpoint)
        """
        parts = f"parts = data.train_test_split({split})"
        made = scripts.ScriptProject(small_project, gpuready, torch_python)
        return made.write(scripts.LOAD, lora, scripts.DATA, parts, trainer, flag, scripts.SAVE)

    return project


def test_a_script_is_trained_resumed_and_evaluated(script, gpuready):
    project, cpu = script("10, seed=1"), ("--device", "cpu")
    assert project.run("train", *cpu).code == 0
    last = newest_whole(Path("out"))[0]
    (last / "optimizer.pt").unlink()
    resumed = project.run("train", *cpu, "--resume")
    assert (resumed.code, "Resuming from out/checkpoint-200" in resumed.err) == (0, True)
    assert newest_whole(Path("out"))[0] == last
    judged = project.run("evaluate", *cpu, "--adapter", "tuned")
    assert judged.json["available"] == 10
    assert "no seed" in script("10").run("evaluate", *cpu, "--adapter", "tuned").json["error"]
    Path("training/config.yaml").unlink()
    given = ("--adapter", "out", "--data", "eval.jsonl", "--chat-template", "base", "--tokens", 4)
    assert gpuready("evaluate", *given, "--python", project.python, *cpu, "--json").json["rows"]


def test_two_ranks_save_the_same_step(script, gpuready, monkeypatch):
    project = script("10, seed=1")
    text = (
        Path("train.py")
        .read_text()
        .replace(
            "num_train_epochs=30, save_steps=40", "max_steps=10**6, save_steps=10**5, use_cpu=True"
        )
    )
    Path("train.py").write_text(text)
    monkeypatch.setattr(
        "gpuready.diagnosis.budget.Pacer.seconds_until_due",
        lambda _, state, __: 0 if state and state.step > 3 else 1,
    )
    launcher = (project.python, "-m", "torch.distributed.run", "--nproc-per-node", "2")
    result = gpuready("watch", "--json", "--max-hours", "0.1", "--", *launcher, "train.py")
    assert result.json["summary"].endswith("after it had saved a checkpoint."), result.err
    assert len(list(newest_whole(Path("out"))[0].glob("rng_state_*.pth"))) == 2


def test_our_own_trainer_keeps_to_a_budget(small_project, gpuready, torch_python, monkeypatch):
    monkeypatch.setattr(
        "gpuready.diagnosis.budget.Pacer.seconds_until_due",
        lambda self, *_: 0 if self.step_seconds else 1,
    )
    flags = ("--python", torch_python, "--device", "cpu", "--json", "--max-steps", 10**6)
    result = gpuready("train", *flags, "--max-hours", "0.1")
    assert (result.code, result.json["cause"]) == (1, "run.over-budget"), result.err
    assert " train --resume --device cpu --max-steps 1000000 " in result.json["next"]
    assert list(small_project.root.rglob("checkpoint-*"))
