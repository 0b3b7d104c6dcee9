"""`setup`, and the choice of the target interpreter."""

import pytest
from packaging.version import Version

from gpuready.base import process
from gpuready.catalog.builds import tested_stack as stack_for
from gpuready.machine.interpreter import read_interpreter
from gpuready.machine.target import choose_target
from gpuready.project import Project
from gpuready.repair.pip import Pip, PipFailed
from standins.wheels import Environment, stack_wheels, torch_wheels, wheel

UNCHANGED = {"changed": False, "installer": None, "seconds": 0}


@pytest.fixture
def setup(gpuready, machine, index, warm_pip):
    for torch in ("2.5.1", "2.13.0"):
        index.publish(
            *stack_wheels(**stack_for(Version(torch), (3, 11))),
            wheel("setuptools", "80.0"),
        )
    return lambda *flags: gpuready("setup", "--json", *flags)


def test_each_variant_is_installed_once(setup, machine, index, tmp_path):
    label = "2.5.1+cu121"
    index.publish(*torch_wheels(label), *torch_wheels("2.13.0+cpu"))
    on_gpu = setup().json
    assert (on_gpu["torch"], on_gpu["python"]) == (
        label,
        str(tmp_path / f".nox/{label[6:]}/train/bin/python"),
    )
    machine.no_gpu()
    on_cpu = setup()
    assert (on_cpu.json["torch"], "No GPU" in on_cpu.err) == ("2.13.0+cpu", True)
    index.requests.clear()
    machine.gpus()
    assert (setup().json, index.requests) == (on_gpu | UNCHANGED, [])
    assert str(choose_target(Project(tmp_path)).python) == on_gpu["python"]


def test_an_adopted_trainer_keeps_its_versions(setup, index, environment):
    index.publish(
        *torch_wheels("2.11.0+cu126"), *torch_wheels("2.5.1+cu121"), wheel("trl", "1.9.0")
    )
    stack = [item for item in stack_wheels(transformers="5.16.1") if item.name != "trl"]
    trainer = wheel("axolotl", "0.19.0", requires=["torch>=2.11", "trl==1.9.0"])
    environment.install(*stack, trainer, wheel("setuptools", "80.0"))
    assert setup("--python", environment.python).json["torch"] == "2.11.0+cu126"
    assert {"transformers-5.16.1", "trl-1.9.0"} <= environment.packages()


def test_a_cpu_machine_takes_any_cpu_build_before_a_cuda_one(setup, index):
    index.publish(*torch_wheels("2.13.0+cu130", plain=True), *torch_wheels("2.9.1+cpu"))
    assert setup("--device", "cpu").json["torch"] == "2.9.1+cpu"
    assert not any("nvidia" in path for path in index.requests)


def test_a_broken_gpu_is_not_taken_for_none(setup, machine):
    machine.gpus(libcuda=802)
    assert (setup().code, "Fabric Manager" in setup().err) == (2, True)


def test_adopting_adds_only_what_is_missing(setup, environment):
    environment.install(*torch_wheels("2.6.0+cu124"), *stack_wheels(transformers="4.57.6")[:-1])
    before = environment.packages()
    assert setup("--python", environment.python).json["torch"] == "2.6.0+cu124"
    assert environment.packages() == before | {"datasets-5.2.0"}


def test_adopting_a_wrong_torch_points_to_the_repair(setup, environment):
    environment.install(*torch_wheels("2.14.1+cu130"))
    result = setup("--python", environment.python)
    assert (result.code, "fix-torch" in result.json["fix"]) == (2, True)


def test_the_order_in_which_interpreters_are_chosen(small_project, tmp_path, monkeypatch):
    named, recipe, active, on_path = (
        Environment(tmp_path / n).install(*torch_wheels("2.13.0+cpu")) for n in "abcd"
    )
    monkeypatch.setenv("PATH", str(on_path.python.parent))
    monkeypatch.delenv("CONDA_PREFIX", raising=False)
    monkeypatch.setenv("VIRTUAL_ENV", str(Environment(tmp_path / "without torch").folder))
    assert choose_target(Project.find()).reason == "python3 on PATH"
    monkeypatch.setenv("VIRTUAL_ENV", str(active.folder))
    target = choose_target(Project.find())
    assert (target.python, target.others) == (active.python, (f"{on_path.python}3",))
    small_project.set(env={"python": str(recipe.folder)})
    assert choose_target(Project.find()).python == recipe.python
    assert choose_target(Project.find(), str(named.python)).python == named.python


def test_an_images_own_constraints_do_not_rule_out_the_plan(setup, index, tmp_path, monkeypatch):
    (tmp_path / "constraint.txt").write_text("torch==2.7.0a0+nv25.3\ntransformers==4.0\n")
    monkeypatch.setenv("PIP_CONSTRAINT", str(tmp_path / "constraint.txt"))
    index.publish(*torch_wheels("2.13.0+cpu"))
    result = setup("--device", "cpu")
    assert (result.json["torch"], "PIP_CONSTRAINT" in result.err) == ("2.13.0+cpu", True)


@pytest.mark.parametrize("linked", [False, True])
def test_a_folder_that_setup_did_not_make_is_not_cleared(setup, tmp_path, linked):
    folder = tmp_path / ".nox/cpu/train"
    own = Environment(tmp_path / "own").folder if linked else folder
    folder.parent.mkdir(parents=True)
    folder.symlink_to(own) if linked else folder.mkdir()
    (own / "notes.txt").write_text("mine")
    assert "is not cleared" in setup("--device", "cpu", "--force").json["error"]
    assert (own / "notes.txt").read_text() == "mine"


def test_a_full_quota_is_not_blamed_on_the_network(environment, tmp_path, monkeypatch):
    said = "ERROR: Could not install packages due to an OSError: [Errno 122] Disk quota exceeded"
    pip = Pip(read_interpreter(environment.python), tmp_path)
    monkeypatch.setattr(process, "run", lambda *_, **__: process.Finished(1, "", said))
    with pytest.raises(PipFailed) as failure:
        pip.fetch(["torch"])
    assert failure.value.fix.startswith("free space or quota")
