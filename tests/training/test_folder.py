"""A run deletes and moves only what it wrote, and says what to do when it fails."""

import json

import pytest

from gpuready.catalog.cards import find_card
from gpuready.facts import Facts, Options
from gpuready.plan.edits import cause_of
from gpuready.plan.folder import RunFolder
from gpuready.project import Project
from gpuready.trainers.recipe.identity import hash_data, identity_of
from gpuready.workers.checkpoints import checkpoint_path, find_checkpoints, rotate

FILES = ("adapter_config.json", "adapter_model.safetensors", "state.json", "state.safetensors")


def checkpoint(folder, step):
    folder.mkdir(parents=True)
    for name in FILES:
        (folder / name).touch()
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    return folder


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_rotation_spares_the_users_copies(tmp_path):
    for step in range(1, 6):
        checkpoint(tmp_path / f"checkpoint-{step}", step)
    copies = {"checkpoint-1-best", "checkpoint-best", "checkpoint-01", "checkpoint-999"}
    for name in copies:
        checkpoint(tmp_path / name, 1)
    (tmp_path / "checkpoint-2/notes.txt").touch()
    (tmp_path / "checkpoint-3/gpuready.json").touch()
    rotate(tmp_path, 2)
    assert names(tmp_path) == {"checkpoint-2", "checkpoint-4", "checkpoint-5", *copies}


def test_a_checkpoint_whose_name_is_taken_gets_another(tmp_path):
    (tmp_path / "checkpoint-4").mkdir()
    ours = checkpoint(checkpoint_path(tmp_path, 4), 4)
    assert (find_checkpoints(tmp_path), names(tmp_path / "checkpoint-4")) == ({4: ours}, set())


def test_a_new_run_sets_aside_only_the_earlier_runs_files(tmp_path):
    checkpoint(tmp_path / "checkpoint-3", 3)
    checkpoint(tmp_path / "checkpoint-best", 3)
    assert names(RunFolder(tmp_path).set_aside(keep_checkpoints=False)) == {"checkpoint-3"}


def test_an_evaluation_is_set_aside_with_the_adapter_that_it_judged(tmp_path):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "evaluation.html").touch()
    aside = RunFolder(tmp_path).set_aside(keep_checkpoints=False)
    assert names(aside) == {"adapter", "evaluation.html"}


def test_the_record_the_log_and_the_export_go_with_their_run(tmp_path):
    checkpoint(tmp_path / "checkpoint-3", 3)
    RunFolder(tmp_path).write("run", {"identity": {}})
    (tmp_path / "export").mkdir()
    (tmp_path / "export/export.json").touch()
    (tmp_path / "train.log").write_text("mine")
    RunFolder(tmp_path).log("0").write_text("gpuready train on a machine")
    aside = RunFolder(tmp_path).set_aside(keep_checkpoints=False)
    assert names(aside) == {"checkpoint-3", "run.json", "export", "gpuready-train.log"}
    assert RunFolder(aside).unfinished_step() == 3
    assert RunFolder(tmp_path).unfinished_step() is None
    assert RunFolder(tmp_path).set_aside(keep_checkpoints=False) is None  # as a second node would


def test_the_printed_command_resumes_a_run_that_can_be_resumed(small_project):
    def start():
        facts = Facts(Project.find(), Options(device="cpu"))
        return facts, facts.commands.start(facts.plan)

    facts, command = start()
    assert "--resume" not in command
    folder = RunFolder(facts.plan.output_dir.value)
    checkpoint(folder.path / "checkpoint-3", 3)
    folder.write(
        "run", {"identity": identity_of(facts.trainer, facts.plan, hash_data(facts.project))}
    )
    assert "train --resume" in start()[1]
    small_project.set(training={"learning_rate": 0.5})
    assert "--resume" not in start()[1]


def test_a_resume_that_is_blocked_is_repeated_as_one(gpuready, small_project, torch_python):
    small_project.set(lora={"target_modules": ["v_porj"]})
    flags = ("--max-steps", 9, "--json", "--device", "cpu", "--python", torch_python)
    result = gpuready("train", "--resume", *flags)
    assert "--resume" in result.json["next"]


@pytest.mark.parametrize("name", ["summary.json", "loss.svg", "run.json", "adapter"])
def test_a_file_of_the_users_in_the_runs_way_fails_the_preflight(gpuready, small_project, name):
    small_project.set(training={"output_dir": "out"})
    (small_project.root / "out").mkdir()
    (small_project.root / "out" / name).write_text("{}")
    result = gpuready("preflight", "--device", "cpu", "--only", "host.output", "--json")
    assert (result.code, name in result.check("host.output")["detail"]) == (1, True)


@pytest.mark.parametrize(
    ("code", "card", "training", "offered", "withheld"),
    [
        ("run.diverged", "T4", {}, "training.fp16: false", "bf16: true"),
        ("run.diverged", "A100", {"fp16": True}, "training.bf16: true", "float32"),
        ("run.diverged", "A100", {}, "training.learning_rate", "bf16"),
        ("run.out-of-memory", "T4", {"per_device_train_batch_size": 1}, "4bit", "batch_size"),
        ("config.no-gradients", "T4", {}, "lora.target_modules", "--resume"),
    ],
)
def test_a_remedy_changes_something(small_project, code, card, training, offered, withheld):
    small_project.set(training=training, quantization={"load_in_4bit": False})
    plan = Facts(Project.find(), Options(device="cpu", for_gpu=find_card(card))).plan
    fix = cause_of("", {"code": code, "fix": None}, plan).fix
    assert (offered in fix, withheld in fix) == (True, False)
