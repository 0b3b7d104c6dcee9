"""What to change in an environment: a pure function of it, the machine and the table of builds."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Literal

from packaging.requirements import Requirement
from packaging.version import Version

from gpuready.catalog import builds as catalog
from gpuready.catalog.builds import Build
from gpuready.findings import Finding
from gpuready.machine.companions import COMPANIONS
from gpuready.machine.gpu import dotted
from gpuready.machine.packages import satisfies
from gpuready.machine.stack import STACK
from gpuready.machine.torch_build import TorchBuild
from gpuready.repair.choice import Machine, matching, obstacle, rank, why_not

WRONG_BUILD = ("torch.missing", "torch.cpu-build", "torch.driver-too-old", "torch.arch")
WRONG_PARTS = ("torch.companion", "torch.numpy", "torch.damaged", "torch.mixed-cuda")
# From this transformers on, its Trainer loads a checkpoint only with this torch or later.
_STRICT_TRANSFORMERS, _RESUMING_TORCH = Version("4.52"), Version("2.6")


@dataclass(frozen=True)
class Installed:
    """What the plan needs to know of the environment."""

    torch: TorchBuild | None = None
    versions: dict[str, Version] = field(default_factory=dict)
    demands_on_torch: dict[str, Requirement] = field(default_factory=dict)
    unsuitable: tuple[str, ...] = ()  # companions that do not suit the installed torch
    damaged: tuple[str, ...] = ()  # packages whose files are missing or overwritten
    lacking: tuple[str, ...] = ()  # torch's requirements that are not met
    # NVIDIA's wheels that nothing but torch could need, with their major CUDA version.
    spare: dict[str, int] = field(default_factory=dict)
    intruders: tuple[str, ...] = ()  # those of them that have overwritten torch's
    trainer: str | None = None  # another than ours, whose stack must stay as it is
    trainer_needs: dict[str, Requirement] = field(default_factory=dict)
    resumer: str | None = None  # a trainer whose runs resume through transformers' Trainer
    is_coming: bool = False  # `trainer` is not there yet, and is described as `setup` will find it


@dataclass(frozen=True)
class Preferences:
    known_good: Version = field(default_factory=lambda: Version("2.5.1+cu121"))
    torch: str | None = None
    keep_version: bool = False
    whole_stack: bool = False  # install the training stack, not only move what is there
    extras: tuple[str, ...] = ()  # the trainer, and what the run's settings need
    pins: dict[str, str] = field(default_factory=dict)  # as another machine had them
    adopted: bool = False  # the user's own environment, whose packages do not move to the pins
    flash_attn: bool = False


@dataclass(frozen=True)
class Plan:
    action: Literal["none", "reinstall", "cannot"]
    reason: str
    fix: str | None = None
    build: Build | None = None  # the torch that the environment will have
    fetch_torch: bool = False
    substitutes: tuple[Build, ...] = ()  # for when `build` is nowhere to be had
    companions: dict[str, str] = field(default_factory=dict)  # from where torch comes from
    requirements: tuple[str, ...] = ()
    refresh: tuple[str, ...] = ()  # reinstalled at the same version
    remove: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    costs: tuple[str, ...] = ()

    @property
    def install(self) -> list[str]:
        torch = [f"torch=={self.build}"] if self.fetch_torch else []
        companions = [f"{name}=={version}" for name, version in self.companions.items()]
        return [*torch, *companions, *self.requirements, *self.refresh]


_INTEL_MAC = Plan(
    "cannot",
    "torch's wheels for Intel Macs end at 2.2, which is too old for the training stack",
    "use an arm64 Python if the Mac has Apple silicon; otherwise do without torch, with"
    " `preflight --only config,data`",
)


def beyond_wheels(fault: Finding) -> Plan:
    return Plan("cannot", f"no torch wheel can fix this: {fault.detail}", fault.fix)


def make_plan(
    fault: Finding | None, machine: Machine, installed: Installed, preferences: Preferences
) -> Plan:
    """`fault` is the preflight's root cause, if it found one."""
    if fault and fault.code not in WRONG_BUILD + WRONG_PARTS:
        return beyond_wheels(fault)
    torch = installed.torch
    keep = torch is not None and (fault is None or fault.code in WRONG_PARTS)
    asked = preferences.torch
    if keep and not asked and (refusal := refused_torch(installed)):
        return _replace(refusal, machine, installed, preferences)
    if torch and keep and (not asked or _is_asked_for(torch, asked, machine)):
        build = machine.find(torch.version) or Build(torch)
        if fault is None:
            return Plan("none", f"torch {torch} suits this machine", build=build)
        return _mend(fault, build, installed)
    reason = fault.detail if fault else f"--torch asks for {asked}, and {torch} is installed"
    return _replace(reason, machine, installed, preferences)


def refused_torch(installed: Installed) -> str | None:
    """Why the config's trainer could not be installed beside this torch."""
    name, torch = installed.trainer, installed.torch
    why = name and torch and installed.is_coming and _rejections(Build(torch), installed).get(name)
    return f"{why}, and {torch} is installed" if why else None


def _is_asked_for(torch: TorchBuild, spec: str, machine: Machine) -> bool:
    return any(
        build.torch.version in (torch.version, Version(torch.version.public))
        for build in matching(spec, machine)
    )


def _mend(fault: Finding, build: Build, installed: Installed) -> Plan:
    plan = _with_companions(Plan("reinstall", fault.detail, build=build), installed.unsuitable)
    damaged = installed.damaged
    if fault.code == "torch.damaged" and not damaged and not installed.lacking:
        damaged = ("torch",)  # it does not import, and its files do not show why
    lacking = [line for line in installed.lacking if Requirement(line).name not in damaged]
    return replace(
        plan,
        fetch_torch="torch" in damaged,
        requirements=(*plan.requirements, *lacking, *_numpy(build, installed)),
        refresh=tuple(f"{name}=={installed.versions[name]}" for name in damaged if name != "torch"),
        remove=(*plan.remove, *installed.intruders),
    )


def _wanted(machine: Machine, installed: Installed, preferences: Preferences) -> Version:
    if pinned := preferences.pins.get("torch"):
        same_release = [build for build in machine.builds if build.version == Version(pinned)]
        variant = preferences.known_good.local if machine.capabilities else "cpu"
        if ranked := rank(same_release, machine, Version(f"{pinned}+{variant or 'cpu'}")):
            return ranked[0].torch.version
    if machine.capabilities:
        return preferences.known_good
    # A repair for the CPU must not take CUDA from an environment that has other uses.
    current = None if preferences.whole_stack else installed.versions.get("torch")
    same = (b for b in machine.builds if current in (b.torch.version, b.plain and b.version))
    return next((b.torch.version for b in same), catalog.default_cpu_build(machine.system))


def _replace(reason: str, machine: Machine, installed: Installed, preferences: Preferences) -> Plan:
    near = _wanted(machine, installed, preferences)
    if preferences.whole_stack and (machine.system, machine.arch) == ("Darwin", "x86_64"):
        return _INTEL_MAC
    current = installed.versions.get("torch")
    same_version = matching(current.base_version, machine) if current else []
    if preferences.torch:
        asked, candidates = f"--torch {preferences.torch}", matching(preferences.torch, machine)
    elif preferences.keep_version and current:
        asked, candidates = f"torch {current.base_version}", same_version
    else:
        unlisted = [] if why_not(near, machine) or machine.find(near) else [Build.unlisted(near)]
        asked, candidates = "torch", [*unlisted, *machine.builds]
    ranked = rank(candidates, machine, near)
    if not ranked:
        return _nothing_runs(asked, candidates, machine, near)
    notes, first = [], ranked[0]
    if not preferences.torch and not (ranked := accepted(ranked, installed)):
        return _trainer_forbids(first, installed)
    if asked == "torch" and (why := why_not(near, machine)):
        notes.append(f"{near} cannot run here: {why}. The nearest build that can is {first}.")
    if ranked[0] != first:
        reasons = ", and ".join(_objections(first, installed).values())
        notes.append(f"{reasons}, so {ranked[0]} is chosen in place of {first}.")
    if not preferences.torch and (able := _able_to_resume(ranked, installed)):
        if able[0] != ranked[0]:
            notes.append(
                f"{installed.resumer} cannot resume a run below torch {_RESUMING_TORCH}, so"
                f" {able[0]} is chosen in place of {ranked[0]}."
            )
        ranked = able
    keepable = [
        build
        for build in rank(same_version, machine, near)
        if build.torch.architectures and not _objections(build, installed)
    ]
    if asked == "torch" and keepable and keepable[0].version != ranked[0].version:
        notes.append(f"--keep-version would install {keepable[0]} instead.")
    plan = Plan("reinstall", reason, substitutes=tuple(ranked[1:]), notes=tuple(notes))
    return with_build(plan, ranked[0], machine, installed, preferences)


def _objections(build: Build, installed: Installed) -> dict[str, str]:
    """Why this build would break each package that a plan does not move along with torch."""
    moves = COMPANIONS if installed.trainer else (*COMPANIONS, *STACK)
    found = _rejections(build, installed, moves)
    lost = [name for name in installed.trainer_needs if build.companions.get(name, "") is None]
    if installed.trainer and lost:
        found.setdefault(installed.trainer, f"{installed.trainer} needs {lost[0]}")
    return found


def accepted(ranked: list[Build], installed: Installed) -> list[Build]:
    """Those that every package accepts, or failing that, those that the trainer's stack does."""
    essential = {installed.trainer, *STACK}
    return [build for build in ranked if not _objections(build, installed)] or [
        build for build in ranked if not essential & _objections(build, installed).keys()
    ]


def _able_to_resume(ranked: list[Build], installed: Installed) -> list[Build]:
    is_strict = installed.versions.get("transformers", _STRICT_TRANSFORMERS) >= _STRICT_TRANSFORMERS
    if not (installed.resumer and is_strict):
        return ranked
    return [build for build in ranked if build.version >= _RESUMING_TORCH]


def _trainer_forbids(nearest: Build, installed: Installed) -> Plan:
    reasons = ", and ".join(_objections(nearest, installed).values())
    fix = (
        f"use a machine with a newer driver or GPU; or pass --torch {nearest}, and then install a"
        f" release of {installed.trainer} that takes it"
    )
    return Plan("cannot", f"{reasons}, and no such build can run here", fix)


def _nothing_runs(asked: str, candidates: list[Build], machine: Machine, near: Version) -> Plan:
    nearest = min(
        candidates,
        key=lambda b: (b.torch.cuda is None, abs(b.version.minor - near.minor), b.torch.cuda),
        default=None,
    )
    why = f"; as for {nearest}, {obstacle(nearest, machine)}" if nearest else ""
    if others := rank(machine.builds, machine, near):
        fix = f"leave that flag out, and {others[0]} will be installed"
    elif rank(machine.builds, replace(machine, python=(3, 12)), near):
        fix = f"use Python 3.12 rather than {dotted(machine.python)}"
    elif rank(machine.builds, replace(machine, driver_cuda=(99, 0)), near):
        fix = "upgrade the host's NVIDIA driver, or ask for another machine"
    else:
        fix = "name a newer release with --torch, or use another machine"
    return Plan("cannot", f"no known build of {asked} can run here{why}", fix)


def with_build(
    plan: Plan, build: Build, machine: Machine, installed: Installed, preferences: Preferences
) -> Plan:
    """The plan with all that must move if torch becomes this build."""
    bare = Plan("reinstall", plan.reason, None, build, True, plan.substitutes, notes=plan.notes)
    present = [name for name in COMPANIONS if name in installed.versions and name != "triton"]
    plan = _with_companions(bare, (*present, *_lacking_companions(installed, preferences)))
    stack = _stack(build, machine, installed, preferences)
    cuda = build.torch.cuda[0] if build.torch.cuda else None
    # Those of the same major version are sorted out once the wheel says what it needs.
    stale = [name for name, major in installed.spare.items() if major != cuda]
    moved = {*present, *(Requirement(line).name for line in stack)}
    return replace(
        plan,
        requirements=(*plan.requirements, *_numpy(build, installed), *stack, *preferences.extras),
        remove=(*plan.remove, *sorted(stale)),
        costs=(*plan.costs, *_costs(build, installed, moved)),
    )


def with_additions(
    plan: Plan, wanted: list[str], installed: Installed, preferences: Preferences
) -> Plan:
    """For an environment that keeps its torch."""
    lacking = _with_companions(plan, _lacking_companions(installed, preferences))
    return replace(
        plan,
        action="reinstall",
        companions=plan.companions | lacking.companions,
        requirements=(*plan.requirements, *wanted, *preferences.extras),
    )


def _lacking_companions(installed: Installed, preferences: Preferences) -> tuple[str, ...]:
    """From pip's sources they would be of another variant than torch."""
    names = ("torchvision", "torchaudio") if preferences.whole_stack else ()
    return tuple(n for n in names if n in installed.trainer_needs and n not in installed.versions)


def _with_companions(plan: Plan, names: tuple[str, ...]) -> Plan:
    assert plan.build is not None
    known = plan.build.companions
    ended = [name for name in names if name in known and known[name] is None]
    # Its last release names no torch, so for an unlisted one pip could not choose.
    ended += [name for name in names if name == "torchaudio" and name not in known]
    return replace(
        plan,
        companions={name: version for name in names if (version := known.get(name))},
        requirements=tuple(n for n in names if n not in (*known, *ended, "triton")),
        remove=tuple(ended),
        costs=tuple(
            f"{name} is removed: it has no build for torch {plan.build}." for name in ended
        ),
    )


def _numpy(build: Build, installed: Installed) -> tuple[str, ...]:
    too_new = installed.versions.get("numpy", Version("0")).major >= 2
    return ("numpy<2",) if build.version.release < (2, 3) and too_new else ()


def _stack(
    build: Build, machine: Machine, installed: Installed, preferences: Preferences
) -> tuple[str, ...]:
    """An older stack that accepts this torch is the user's choice, and stays."""
    pins = catalog.tested_stack(build.version, machine.python)
    if installed.is_coming:
        return ()  # it brings its own
    pins = pins and {name: preferences.pins.get(name, pin) for name, pin in pins.items()}
    if installed.trainer:
        wanted = STACK if preferences.whole_stack else ()
        return tuple(as_trainer_asks(n, installed) for n in wanted if n not in installed.versions)
    present = [name for name in STACK if name in installed.versions]
    if pins is None or not (present or preferences.whole_stack):
        return ()
    rejecting = _rejections(build, installed)
    at_risk = any(installed.versions[n] > Version(pins[n]) or n in rejecting for n in present)
    names = STACK if preferences.whole_stack else present if at_risk else ()
    # The triton of torch 2.5 imports setuptools without asking for it.
    setuptools = () if "setuptools" in installed.versions else ("setuptools",)
    return (*(f"{name}=={pins[name]}" for name in names), *setuptools)


def as_trainer_asks(name: str, installed: Installed) -> str:
    demand = installed.trainer_needs.get(name)
    return name + (str(demand.specifier) if demand else "")


def _rejections(build: Build, installed: Installed, but: Container[str] = ()) -> dict[str, str]:
    return {
        name: f"{name} {installed.versions[name]} needs torch{demand.specifier}"
        for name, demand in installed.demands_on_torch.items()
        if name not in but and not satisfies(build.version, demand)
    }


def _costs(build: Build, installed: Installed, moved: set[str]) -> list[str]:
    costs = []
    if build.version < _RESUMING_TORCH:
        costs.append(
            "Below torch 2.6, transformers refuses pickled (.bin) weights and its own Trainer"
            " checkpoints. safetensors files are not affected."
        )
    rejections = _rejections(build, installed, moved).values()
    return costs + [f"{why}, and may break." for why in rejections]
