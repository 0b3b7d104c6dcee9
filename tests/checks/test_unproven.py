"""READY means that the data, the memory and the rehearsal were judged."""

import pytest

import gpuready as api
from gpuready.base.process import Finished
from gpuready.checks import memory, proof, rehearsal
from gpuready.checks.config_checks import CONFIG_CHECKS
from gpuready.checks.verdict import _MUST_BE_JUDGED
from gpuready.findings import passed
from gpuready.machine.proofs import Proofs
from gpuready.workers.client import Reply
from standins.trainers import TrainerProject
from standins.wheels import stack_wheels, torch_wheels

UNREADABLE = {"datasets": [{"path": "train.jsonl", "type": "my_module.load"}]}


@pytest.fixture
def python(environment, monkeypatch):
    """Its stand-in torch launches nothing, so the checks that would are taken as passed."""
    environment.install(*torch_wheels("2.5.1+cu121"), *stack_wheels())
    for item in (proof.imports, proof.kernel, proof.stack_works):
        monkeypatch.setitem(vars(item), "judge", lambda *_: passed("stood in for"))
    return environment.python


@pytest.fixture
def crashing_trace(monkeypatch):
    crash = Reply("memory", [], Finished(-11, "", ""))
    monkeypatch.setattr(Proofs, "call", lambda *_, **__: crash)


def test_the_checks_that_must_be_judged_exist():
    assert set(_MUST_BE_JUDGED) <= {item.id for item in CONFIG_CHECKS}
    assert {memory.fits.id, rehearsal.runs.id} <= set(_MUST_BE_JUDGED)


@pytest.mark.usefixtures("small_project", "crashing_trace")
def test_a_trace_that_crashes_is_unproven(gpuready, python):
    flags = ("--for-gpu", "RTX 4090", "--python", python, "--only", "run.memory")
    result = gpuready("preflight", "--json", *flags)
    assert (result.code, result.json["verdict"]) == (3, "unproven")
    assert "the memory could not be judged" in result.json["summary"]
    assert "a step cannot be traced" in result.json["summary"]
    assert "UNPROVEN" in gpuready("preflight", *flags).out


@pytest.mark.usefixtures("crashing_trace")
def test_the_api_does_not_go_on_when_it_is_unproven(small_project, python):
    report = api.preflight(for_gpu="RTX 4090", python=python, only="run.memory")
    assert not report.ready
    with pytest.raises(SystemExit, match="3"):
        report.exit_unless_ready()


def test_a_trainer_that_is_not_here_leaves_the_rehearsal_unproven(gpuready, small_project, python):
    run = TrainerProject(small_project, gpuready, python, "axolotl", {})
    result = run.preflight("run.rehearsal", "--for-gpu", "H100", quick=False)
    assert result.code == 3
    assert "setup --config run.yaml" in result.json["next"]


def test_a_key_that_an_absent_trainer_may_reject_is_never_ready(gpuready, small_project, python):
    run = TrainerProject(small_project, gpuready, python, "llamafactory", {"lora_rnak": 8})
    result = run.preflight("config,run.rehearsal", "--for-gpu", "H100", quick=False)
    assert (result.code, result.raised) == (3, {"config.unknown-key": "warn"})


def test_data_that_we_cannot_read_is_unproven(gpuready, small_project, python):
    result = TrainerProject(small_project, gpuready, python, "axolotl", UNREADABLE).preflight(
        "data"
    )
    assert result.code == 3
    assert "my_module.load" in result.json["summary"]
    assert result.json["next"].endswith("axolotl train run.yaml")


def test_a_failure_comes_before_what_is_unproven(gpuready, small_project, python):
    changes = UNREADABLE | {"lora_target_modules": ["v_porj"]}
    run = TrainerProject(small_project, gpuready, python, "axolotl", changes)
    assert run.preflight("model,data").json["verdict"] == "blocked"


def test_a_warning_that_hides_the_data_is_unproven(gpuready, small_project, environment):
    changes = {"datasets": [{"path": "train.jsonl", "type": "chat_templat"}]}
    run = TrainerProject(small_project, gpuready, environment.python, "axolotl", changes)
    result = run.preflight("config.data,model,data")
    assert (result.code, result.raised) == (3, {"config.bad-value": "warn"})


def test_what_the_user_leaves_out_is_not_unproven(gpuready, small_project, environment):
    environment.install(*torch_wheels("2.5.1+cu121"), *stack_wheels())
    python = environment.python
    run = TrainerProject(small_project, gpuready, python, "axolotl", UNREADABLE)
    assert run.preflight("config,model.files").code == 0
    quick = ("preflight", "--quick", "--for-gpu", "H100", "--python", python)
    assert gpuready(*quick).code == 0
    small_project.put(7, '{"messages": [}')
    assert gpuready(*quick, "--ignore", "data.syntax").code == 0
    small_project.set(model={"base_model": "owner/not-cached"})
    assert gpuready(*quick, "--ignore", "data.syntax").code == 0


@pytest.mark.usefixtures("small_project")
def test_train_says_so_and_goes_on(gpuready, python, monkeypatch):
    def start(run, **_):
        raise api.UserError("the trainer was started")

    monkeypatch.setitem(vars(rehearsal.runs), "judge", lambda *_: api.skipped("no small copy runs"))
    monkeypatch.setitem(vars(memory.fits), "judge", lambda *_: passed("it fits"))
    monkeypatch.setattr("gpuready.training.train.train", start)
    result = gpuready("train", "--device", "cpu", "--python", python)
    assert "unproven: nothing failed, but the rehearsal could not be judged" in result.err
    assert "the trainer was started" in result.err
