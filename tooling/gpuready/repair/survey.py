"""From the preflight's facts to the plan's inputs."""

from __future__ import annotations

import re
from dataclasses import replace

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from gpuready.catalog.builds import trainer_release
from gpuready.facts import Facts
from gpuready.machine.companions import unsuitable_companions
from gpuready.machine.environment import Environment
from gpuready.machine.packages import is_nvidia_library
from gpuready.machine.stack import demand_on_torch
from gpuready.repair.choice import Machine
from gpuready.repair.plan import Installed

# What torch releases have pulled in. Tools that a user installs on purpose, like nvcc, are not.
_TORCH_RUNTIME = re.compile(
    r"nvidia-(cublas|cuda-cupti|cuda-nvrtc|cuda-runtime|cudnn|cufft|cufile|curand|cusolver"
    r"|cusparse|cusparselt|nccl|nvjitlink|nvshmem|nvtx)(-cu\d+)?"
)
_FIRST_CUDA_WITHOUT_SUFFIX = 13


def survey_machine(facts: Facts) -> Machine:
    interpreter = facts.interpreter
    return Machine(
        python=(interpreter.version[0], interpreter.version[1]),
        system=interpreter.system,
        arch=interpreter.arch,
        glibc=interpreter.glibc,
        capabilities=tuple(sorted({gpu.capability for gpu in facts.gpus if gpu.capability})),
        driver_cuda=(facts.on_gpu and facts.driver.cuda_version) or (0, 0),
    )


def survey_environment(facts: Facts) -> Installed:
    environment = facts.environment
    packages, torch = environment.packages, environment.torch
    # trl is part of our own stack too, so it counts as the user's trainer only by their config.
    trainers = filter(None, (facts.trainer.package, "axolotl", "llamafactory"))
    trainer = next((name for name in trainers if name in packages), None)
    bare_trl = "trl" if "trl" in packages and not facts.project.recipe_path else None
    script = facts.trainer.title if facts.project.words else None
    spare = spare_libraries(environment)
    overwriters = {
        damage.overwritten_by.name for damage in environment.damage if damage.overwritten_by
    }
    unsuitable = tuple(unsuitable_companions(packages, torch)) if torch else ()
    wrong_triton = [d for d in packages.requirements("torch") if d.name in unsuitable]
    unmet = [demand for demand, _ in environment.unmet] + wrong_triton
    installed = Installed(
        torch=torch,
        versions={name: package.version for name, package in packages.items()},
        demands_on_torch={n: demand for n in packages if (demand := demand_on_torch(packages, n))},
        unsuitable=unsuitable,
        damaged=tuple(dict.fromkeys(damage.package.name for damage in environment.damage)),
        lacking=(*(f"{d.name}{d.specifier}" for d in unmet), *environment.absent_imports),
        spare=spare,
        intruders=tuple(sorted(overwriters & spare.keys())),
        trainer=trainer,
        trainer_needs={d.name: d for d in packages.requirements(trainer)} if trainer else {},
        resumer=trainer or facts.trainer.package or script or bare_trl,
    )
    return expecting(facts.trainer.package, installed)


def expecting(trainer: str | None, installed: Installed) -> Installed:
    """As if the config's trainer were there already, so that torch is chosen to suit it."""
    if not trainer or trainer in installed.versions or not (release := trainer_release(trainer)):
        return installed
    needs = {demand.name: demand for demand in map(Requirement, release.needs)}
    return replace(
        installed,
        versions=installed.versions | {trainer: Version(release.version)},
        demands_on_torch=installed.demands_on_torch | {trainer: needs["torch"]},
        trainer=trainer,
        trainer_needs=needs,
        resumer=trainer,
        is_coming=True,
    )


def spare_libraries(environment: Environment) -> dict[str, int]:
    """NVIDIA's wheels that no package but torch mentions, with their major CUDA version."""
    packages = environment.packages
    spare = {
        name
        for name in packages
        if _TORCH_RUNTIME.fullmatch(name)
        or (is_nvidia_library(name) and name in environment.torch_needs)
    }
    # Even under an extra: nothing records which were installed, and JAX gets its CUDA that way.
    pending = [name for name in packages if name not in spare and name != "torch"]
    while pending:
        declared = packages[pending.pop()].declared
        needed = spare & {canonicalize_name(re.split(r"[^\w.-]", line)[0]) for line in declared}
        spare -= needed
        pending += needed
    return {name: _cuda_major(environment, name) for name in spare}


def _cuda_major(environment: Environment, name: str) -> int:
    if suffix := re.search(r"-cu(\d+)$", name):
        return int(suffix[1])
    torch = environment.torch
    own = torch.cuda[0] if torch and torch.cuda and name in environment.torch_needs else None
    return own or _FIRST_CUDA_WITHOUT_SUFFIX
