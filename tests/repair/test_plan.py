"""The plan, as a pure function."""

import itertools
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from gpuready.base.errors import UserError
from gpuready.catalog.cards import CARDS, imagine_driver
from gpuready.checks import torch as torch_checks
from gpuready.facts import Options
from gpuready.findings import failed
from gpuready.machine.torch_build import TorchBuild
from gpuready.plan.hardware import Hardware
from gpuready.repair.choice import Machine
from gpuready.repair.plan import Installed, Preferences, make_plan

A100 = Machine(python=(3, 11), capabilities=((8, 0),), driver_cuda=(12, 7))
WRONG = failed("torch.driver-too-old", "too old", None)


def having(torch="2.14.1+cu130", **versions):
    versions = {name.replace("_", "-"): Version(number) for name, number in versions.items()}
    return Installed(TorchBuild(Version(torch)), {"torch": Version(torch), **versions})


def plan(fault=WRONG, installed=None, preferences=None, **machine):
    return make_plan(
        fault, replace(A100, **machine), installed or having(), preferences or Preferences()
    )


@pytest.mark.parametrize(
    ("machine", "build", "why"),
    [
        ({}, "2.5.1+cu121", None),
        ({"capabilities": ((6, 1), (8, 9)), "driver_cuda": (13, 0)}, "2.5.1+cu121", None),
        ({"capabilities": ((12, 0),), "driver_cuda": (12, 8)}, "2.8.0+cu128", "not 12.0"),
        (
            {"arch": "aarch64", "capabilities": ((12, 1),), "driver_cuda": (13, 0)},
            "2.9.1+cu130",
            "aarch64",
        ),
        ({"capabilities": ((7, 0), (12, 0)), "driver_cuda": (12, 8)}, "2.8.0+cu128", "not 12.0"),
        ({"driver_cuda": (11, 4)}, "2.5.1+cu118", "runs up to 11"),
        ({"python": (3, 13)}, "2.6.0+cu124", "not 3.13"),
        ({"python": (3, 14)}, "2.9.1+cu126", "not 3.14"),
        ({"arch": "aarch64", "capabilities": ((9, 0),)}, "2.5.1+cu124", "aarch64"),
        ({"capabilities": ()}, "2.13.0+cpu", None),
        ({"capabilities": (), "glibc": (2, 17)}, "2.6.0+cpu", "glibc 2.28"),
    ],
)
def test_the_known_good_build_or_the_nearest_with_the_reason(machine, build, why):
    made = plan(installed=Installed() if machine.get("capabilities") == () else None, **machine)
    assert (made.action, str(made.build)) == ("reinstall", build)
    assert (why in made.notes[0]) if why else not any("cannot" in note for note in made.notes)


@pytest.mark.parametrize(
    ("preferences", "build"),
    [
        (Preferences(keep_version=True), "2.14.1+cu126"),
        (Preferences(torch="2.7.1"), "2.7.1+cu126"),
        (Preferences(torch="torch==2.7.0+cu118"), "2.7.0+cu118"),
        (Preferences(torch="2.8"), "2.8.0+cu126"),
        (Preferences(torch=">=2.6"), "2.6.0+cu124"),
        (Preferences(torch="9.0.0"), "9.0.0"),
        (Preferences(known_good=Version("2.8.0+cu128")), "2.8.0+cu128"),
        (Preferences(torch="2.14.1+cu130"), None),
        (Preferences(torch="9.0.0+cu150"), None),
        (Preferences(torch="2.13.0+cpu"), None),
        (Preferences(torch="2.7.1+cu121"), None),
    ],
)
def test_wishes_are_obeyed_unless_they_cannot_run(preferences, build):
    made = plan(preferences=preferences)
    assert (made.action, made.build and str(made.build)) == (
        "reinstall" if build else "cannot",
        build,
    )


def test_a_named_variant_gets_no_substitute():
    assert plan(preferences=Preferences(torch="2.5.1+cu121")).substitutes == ()
    with pytest.raises(UserError, match="--torch"):
        plan(preferences=Preferences(torch="newest"))


def test_a_working_torch_is_left_alone_unless_another_is_asked_for():
    working = having("2.8.0+cu128")
    assert (
        plan(None, working).action
        == plan(None, working, Preferences(torch=">=2.6")).action
        == "none"
    )
    assert plan(None, working, Preferences(torch="2.5.1")).install == ["torch==2.5.1+cu121"]


@pytest.mark.parametrize("code", ["driver.fabric", "gpu.hidden", "torch.shadowed"])
def test_what_no_wheel_can_mend_keeps_its_own_remedy(code):
    made = plan(failed(code, "broken", "the real remedy"))
    assert (made.action, made.fix, made.install) == ("cannot", "the real remedy", [])


def test_nothing_runs_on_this_driver():
    assert "upgrade the host's NVIDIA driver" in plan(driver_cuda=(10, 2)).fix


def test_everything_that_must_move_with_torch_does():
    installed = replace(
        having(
            torchvision="0.29.1",
            torchaudio="2.11.0",
            transformers="5.27.1",
            peft="0.22.0",
            vllm="1",
        ),
        spare={"nvidia-cublas": 13, "nvidia-nccl-cu12": 12},
        demands_on_torch={"vllm": Requirement("torch==9.0")},
    )
    made = plan(installed=installed)
    assert made.install == [
        "torch==2.5.1+cu121", "torchvision==0.20.1", "torchaudio==2.5.1", "transformers==5.18.0",
        "peft==0.22.0", "setuptools",
    ]  # fmt: skip
    assert made.remove == ("nvidia-cublas",)
    assert all(word in " ".join(made.costs) for word in ("pickled", "vllm"))
    assert "--keep-version would install 2.14.1+cu126" in plan().notes[0]
    assert "peft==0.21.3" in plan(installed=installed, python=(3, 10)).install


def test_an_older_stack_that_accepts_the_new_torch_stays():
    assert plan(installed=having(transformers="4.57.6", setuptools="80")).install == [
        "torch==2.5.1+cu121"
    ]


def test_only_the_part_at_fault_is_mended():
    companion = failed("torch.companion", "", None)
    vision = replace(having("2.4.1+cu121", torchvision="0.21.0"), unsuitable=("torchvision",))
    assert plan(companion, vision).install == ["torchvision==0.19.1"]
    audio = plan(
        companion, replace(having("2.14.1+cu132", torchaudio="2.11.0"), unsuitable=("torchaudio",))
    )
    assert (audio.install, audio.remove) == ([], ("torchaudio",))
    assert plan(failed("torch.numpy", "", None), having("2.2.2+cu121", numpy="2.1")).install == [
        "numpy<2"
    ]


def beside(trainer=None, needs=(), **demands):
    """Each keyword is an installed package, with the torch that it asks for."""
    installed = having(transformers="5.27.1", **dict.fromkeys(demands, "1.0"))
    return replace(
        installed,
        demands_on_torch={name: Requirement(f"torch{spec}") for name, spec in demands.items()},
        trainer=trainer,
        trainer_needs={name: Requirement(name) for name in needs},
    )


@pytest.mark.parametrize(
    ("installed", "build", "note", "moves_stack"),
    [
        (beside("axolotl", axolotl=">=2.11,<=2.13"), "2.11.0+cu126", "axolotl 1.0 needs", False),
        (beside("llamafactory", llamafactory=">=2.4"), "2.5.1+cu121", None, False),
        (beside("trl", trl=">=2.6"), "2.6.0+cu124", "trl 1.0 needs torch>=2.6", False),
        (beside(trl=">=2.6"), "2.5.1+cu121", None, True),
        (beside(vllm="==2.9.0"), "2.9.0+cu126", "vllm 1.0 needs", True),
        (beside("axolotl", axolotl=">=2.11", vllm="==9.0"), "2.11.0+cu126", "axolotl", False),
    ],
)
def test_the_build_is_one_that_installed_packages_accept(installed, build, note, moves_stack):
    made = plan(installed=installed)
    assert str(made.build) == build
    assert any("in place of" in line and note in line for line in made.notes) == bool(note)
    assert any(line.startswith("transformers") for line in made.requirements) == moves_stack
    forbidden = installed.demands_on_torch.get(installed.trainer)
    assert not forbidden or all(b.version in forbidden.specifier for b in made.substitutes)


@pytest.mark.parametrize(
    ("transformers", "options", "build"),
    [
        ("5.6.0", {}, "2.6.0+cu124"),
        ("5.6.0", {"driver_cuda": (11, 8)}, "2.6.0+cu118"),
        ("4.51.3", {}, "2.5.1+cu121"),
        ("5.6.0", {"preferences": Preferences(torch="2.5.1")}, "2.5.1+cu121"),
    ],
)
def test_another_trainer_can_still_resume(transformers, options, build):
    installed = replace(having(transformers=transformers), resumer="llamafactory")
    assert str(plan(installed=installed, **options).build) == build


def test_a_trainer_is_broken_only_when_asked():
    installed = beside("axolotl", axolotl=">=2.11")
    refused = plan(installed=installed, driver_cuda=(11, 8))
    assert (refused.action, "--torch 2.5.1+cu118" in refused.fix) == ("cannot", True)
    asked = plan(installed=installed, preferences=Preferences(torch="2.5.1"), driver_cuda=(11, 8))
    assert any("axolotl 1.0 needs torch>=2.11, and may break" in cost for cost in asked.costs)


def test_no_plan_names_a_build_that_the_preflight_would_reject():
    chance, planned = random.Random(4), 0
    drivers = ["418", "470", "520", "525", "550", "570", "580", "610"]
    preferences = [
        Preferences(),
        Preferences(keep_version=True),
        Preferences(torch=">=2.7"),
        Preferences(torch="2.4.1"),
    ]
    for card, version, minor in itertools.product(CARDS[::2], drivers, range(10, 16)):
        gpus = (card, chance.choice(CARDS)) if chance.random() < 0.3 else (card,)
        driver = imagine_driver(gpus, version)
        machine = Machine(
            python=(3, minor),
            arch=chance.choice(["x86_64", "x86_64", "aarch64"]),
            capabilities=tuple(gpu.capability for gpu in gpus),
            driver_cuda=driver.cuda_version,
        )
        made = make_plan(WRONG, machine, having(), chance.choice(preferences))
        for build in (made.build, *made.substitutes) if made.action == "reinstall" else ():
            facts = SimpleNamespace(
                on_gpu=True,
                torch=build.torch,
                driver=driver,
                hardware=Hardware(gpus),
                options=Options(),
                commands=SimpleNamespace(ours=str),
                kernels=SimpleNamespace(ran=False),
            )
            verdicts = [
                check.run(facts).status for check in (torch_checks.build, torch_checks.arch)
            ]
            assert verdicts == ["pass", "pass"], (build, machine)
            assert build.pythons[0] <= machine.python <= build.pythons[1]
        planned += made.action == "reinstall"
    assert planned > 300
