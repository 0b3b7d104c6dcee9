"""`setup` and `fix-torch` for another trainer's config."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpuready.catalog.builds import trainer_release
from gpuready.machine.target import choose_target
from gpuready.plan.run_plan import Need
from gpuready.project import Project
from gpuready.repair.pins import read_pins
from gpuready.trainers.schema import known_schema
from standins.trainers import SETTINGS
from standins.wheels import companion, stack_wheels, torch_wheels, wheel

AXOLOTL = wheel(
    "axolotl",
    "0.19.0",
    {"axolotl/__init__.py": "", "axolotl/train.py": "import einops"},
    ["torch>=2.11.0,<=2.13.0", "einops"],
)
PYTHON = "cp{}{}".format(*sys.version_info)


@pytest.fixture
def setup(gpuready, machine, index):
    index.publish(AXOLOTL, wheel("einops", "0.8"), *torch_wheels("2.11.0+cu126"))

    def run(*flags, trainer="axolotl", task="setup", **changes):
        Path("run.yaml").write_text(json.dumps(SETTINGS[trainer] | changes))
        return gpuready(task, "--json", "--config", "run.yaml", *flags)

    return run


def installed(result):
    site = next(Path(result.json["python"]).parents[1].glob("lib/python*/site-packages"))
    return {path.stem for path in site.glob("*.dist-info")}


@pytest.mark.parametrize("trainer", ["axolotl", "llamafactory"])
def test_the_release_that_is_installed_is_the_one_whose_keys_we_know(trainer):
    assert trainer_release(trainer).version == known_schema(trainer).version


@pytest.mark.slow
def test_the_rented_machine_gets_the_versions_of_the_laptop(setup, index, tmp_path, monkeypatch):
    index.publish(*torch_wheels("2.13.0+cpu"), wheel("wandb", "0.20"))
    laptop = setup("--device", "cpu", wandb_project="p")
    assert laptop.json["trainer"] == "axolotl 0.19.0"
    pins = {"axolotl": "0.19.0", "einops": "0.8", "torch": "2.13.0", "wandb": "0.20"}
    assert read_pins(Path("run.pins.txt")) == pins
    index.publish(*torch_wheels("2.13.0+cu126"), wheel("einops", "0.9"), wheel("wandb", "0.21"))
    rented = setup(wandb_project="p")
    assert {"torch-2.13.0+cu126", "einops-0.8", "wandb-0.20"} <= installed(rented)
    assert (rented.json["notes"], read_pins(Path("run.pins.txt"))) == ([], pins)
    index.requests.clear()
    assert (setup(wandb_project="p").json["changed"], index.requests) == (False, [])
    monkeypatch.setenv("VIRTUAL_ENV", str(Path(laptop.json["python"]).parents[1]))
    assert str(choose_target(Project(tmp_path), program="axolotl").python) == rented.json["python"]


def test_adopting_is_one_transaction_that_can_be_undone(setup, warm_pip, environment):
    before = environment.install(*torch_wheels("2.11.0+cu126")).snapshot()
    Path("run.pins.txt").write_text("einops==0.1\n")
    result = setup("--python", environment.python)
    assert "axolotl-0.19.0" in environment.packages()
    assert result.json["notes"] == ["unlike run.pins.txt, this has einops 0.8 for 0.1"]
    assert setup("--python", environment.python, "--undo").code == 0
    assert environment.snapshot() == before


def test_a_trainer_that_does_not_import_is_taken_out(setup, warm_pip, index, environment):
    index.publish(wheel("einops", "0.9", {"einops.py": "raise OSError('no libfoo')"}))
    before = environment.install(*torch_wheels("2.11.0+cu126")).snapshot()
    assert "no libfoo" in setup("--python", environment.python).json["error"]
    assert environment.snapshot() == before
    assert not Path("run.pins.txt").exists()


def test_fix_torch_suits_a_trainer_that_is_not_installed_yet(setup, environment):
    environment.install(*torch_wheels("2.6.0+cu124"))
    assert "fix-torch" in setup("--python", environment.python).json["fix"]
    plan = setup("--python", environment.python, "--dry-run", task="fix-torch").json
    assert (plan["action"], plan["torch"]) == ("reinstall", "2.11.0+cu126")
    assert plan["reason"].startswith("axolotl 0.19.0 needs torch")


def test_llamafactorys_companions_are_of_torchs_variant(setup, warm_pip, index, environment):
    names = {"torchvision": "0.21.0", "torchaudio": "2.6.0"}
    files = {"llamafactory/train/tuner.py": ""}
    index.publish(wheel("llamafactory", "0.9.5", files, list(names)), wheel("torchvision", "0.29"))
    companions = (companion(name, f"{version}+cu124") for name, version in names.items())
    index.publish(*torch_wheels("2.6.0+cu124"), *companions, at="whl/cu124")
    index.publish(*torch_wheels("2.6.0+cu124")[1:])
    result = setup("--python", environment.python, trainer="llamafactory")
    assert {"torchvision-0.21.0+cu124", "torchaudio-2.6.0+cu124"} <= installed(result)


@pytest.fixture
def mirror(index, warm_pip, monkeypatch):
    """pip's default index and a CPU torch beside it, with no way to PyTorch's own index."""
    monkeypatch.setenv("GPUREADY_TORCH_INDEX", "none")
    names = {"torchvision": "0.28.0", "torchaudio": "2.11.0"}
    index.publish(
        *torch_wheels("2.13.0+cpu"),
        *torch_wheels("2.13.0+cu130", plain=True),
        *(companion(name, f"{version}+cu130", plain=True) for name, version in names.items()),
        wheel("llamafactory", "0.9.5", {"llamafactory/train/tuner.py": ""}, list(names)),
    )
    return {"torch-2.13.0", *map("-".join, names.items())}


def follow(gpuready, fix):
    words = shlex.split(fix.split("`")[1])
    return gpuready(*words[words.index("fix-torch") :], "--yes")


def test_torch_is_chosen_for_the_companions_that_can_be_had(setup, mirror, environment):
    result = setup("--python", environment.python, "--device", "cpu", trainer="llamafactory")
    assert mirror <= installed(result)
    assert "no torchvision or torchaudio for torch 2.13.0+cpu" in result.err
    assert "Downloading torch 2.13.0+cpu" not in result.err


@pytest.mark.parametrize("trainer", ["llamafactory", "axolotl"])
def test_the_remedy_for_a_torch_without_companions_works(
    setup, gpuready, mirror, index, environment, trainer
):
    """LLaMA-Factory asks for them itself, and this axolotl only through another package."""
    index.publish(wheel("einops", "0.9", requires=["torchvision", "torchaudio"]))
    before = environment.install(*torch_wheels("2.13.0+cpu")).snapshot()
    flags = ("--python", environment.python, "--device", "cpu")
    refused = setup(*flags, trainer=trainer)
    assert ("Installing" in refused.err, environment.snapshot()) == (False, before)
    assert follow(gpuready, refused.json["fix"]).code == 0
    assert mirror <= installed(setup(*flags, trainer=trainer))


def test_the_remedy_for_a_companion_that_cannot_be_mended_works(gpuready, mirror, environment):
    environment.install(*torch_wheels("2.13.0+cpu"), companion("torchvision", "0.28.0+cu130"))
    flags = ("--python", environment.python, "--device", "cpu", "--json")
    assert follow(gpuready, gpuready("fix-torch", *flags, "--yes").json["fix"]).code == 0
    assert gpuready("fix-torch", *flags).json["action"] == "none"


def test_with_no_companions_at_all_no_torch_is_downloaded(setup, warm_pip, index, environment):
    result = setup("--python", environment.python, trainer="llamafactory")
    assert "no torchvision or torchaudio" in result.json["error"]
    assert "GPUREADY_TORCH_INDEX" in result.json["fix"]
    assert not any(path.endswith(".whl") for path in index.requests)


def test_a_rolled_back_setup_does_not_ask_for_a_repair(setup, mirror, index, environment):
    index.publish(companion("torchvision", "0.28.0+cu126", plain=True))
    result = setup("--python", environment.python, "--device", "cpu", trainer="llamafactory")
    assert "taken out" in result.json["error"]
    assert "fix-torch" not in result.json["fix"]


@pytest.mark.parametrize("is_built", [True, False])
def test_flash_attn_is_never_compiled(setup, warm_pip, index, environment, is_built):
    label = f"2.8.3+cu12torch2.11cxx11abiFALSE-{PYTHON}-{PYTHON}-linux_{os.uname().machine}"
    if is_built:
        index.releases[f"flash_attn-{label}.whl"] = wheel("flash-attn", "2.8.3").content
    environment.install(*torch_wheels("2.11.0+cu126"))
    result = setup("--python", environment.python, flash_attention=True)
    assert ("flash_attn-2.8.3" in installed(result)) == is_built
    assert any("sdp" in note for note in result.json["notes"]) != is_built
    assert not any("/default/flash" in path for path in index.requests)


@pytest.mark.parametrize("is_broken", [True, False])
def test_uv_is_used_where_it_works(setup, warm_pip, environment, tmp_path, monkeypatch, is_broken):
    if is_broken:
        (tmp_path / "uv").symlink_to(shutil.which("false"))
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    elif not shutil.which("uv"):
        pytest.skip("there is no uv")
    before = environment.snapshot()
    result = setup("--python", environment.python)
    assert result.json["installer"] == ("pip" if is_broken else "uv")
    assert {"axolotl-0.19.0", "torch-2.11.0+cu126"} <= installed(result)
    assert str(environment.python) in (environment.folder / "bin/torchrun").read_text()
    setup("--python", environment.python, "--undo")
    assert environment.snapshot() == before


def test_a_script_gets_the_stack_and_what_its_rehearsal_lacked(
    setup, gpuready, warm_pip, index, environment, monkeypatch
):
    environment.install(*torch_wheels("2.11.0+cu126"), *stack_wheels())
    index.publish(wheel("wandb", "0.20"))
    need = Need(setting=None, name="import wandb", way_out="", packages=("wandb",))
    view = SimpleNamespace(plan=SimpleNamespace(needs=[need]))
    monkeypatch.setattr("gpuready.repair.setup.run_preflight", lambda _: SimpleNamespace(checks=()))
    monkeypatch.setattr("gpuready.repair.setup.trainings", lambda *_: [view])
    Path("train.py").write_text("import wandb")
    result = gpuready("setup", "--python", environment.python, "--", "python", "train.py")
    assert "wandb-0.20" in environment.packages(), result.err
    assert read_pins(Path("train.pins.txt"))["wandb"] == "0.20"


@pytest.mark.skipif(not shutil.which("uv"), reason="there is no uv")
def test_uv_leaves_no_wheel_of_an_older_python(setup, index, environment, monkeypatch):
    """As multiprocess has them, whose wheel for 3.10 imports on 3.11 and then crashes."""
    index.publish(wheel("einops", "0.9", {"einops.py": "1 / 0"}, python="py39"), at="first")
    index.publish(wheel("einops", "0.9", {"einops.py": ""}, python=PYTHON.replace("cp", "py")))
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"{index.url}/first")
    environment.install(*torch_wheels("2.11.0+cu126"))
    assert setup("--python", environment.python).json["installer"] == "uv"
    assert (environment.site / "einops.py").read_text() == ""
