"""Downloading and unpacking all that a plan needs, before the environment is touched."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gpuready.base import system
from gpuready.base.console import plural, say, size
from gpuready.base.errors import UserError
from gpuready.catalog.builds import Build
from gpuready.facts import Facts
from gpuready.machine.environment import Environment
from gpuready.machine.packages import Package, Packages
from gpuready.machine.stack import CORE
from gpuready.machine.torch_build import read_torch_build
from gpuready.repair import flash_attn
from gpuready.repair.choice import gpu_obstacle, rank
from gpuready.repair.pip import Pip, PipFailed, by_name
from gpuready.repair.plan import Plan, Preferences, accepted, with_build
from gpuready.repair.sources import INDEX_VARIABLE, Offer, Sources, index_for
from gpuready.repair.survey import spare_libraries, survey_environment, survey_machine
from gpuready.repair.uv import Uv

_MOST_REJECTED_DOWNLOADS = 2
_ROOM_FOR_BYTECODE = 1.1
_FIND_A_MIRROR = f"check the network, or set {INDEX_VARIABLE} to a mirror of PyTorch's wheel index"
_LONG_PATHS = (
    r"reg add HKLM\SYSTEM\CurrentControlSet\Control\FileSystem"
    " /v LongPathsEnabled /t REG_DWORD /d 1 /f"
)


@dataclass(frozen=True)
class Staged:
    plan: Plan  # as carried out, which for a substitute is not as proposed
    root: Path  # stands for the top of the file system
    incoming: tuple[Package, ...]
    replaced: tuple[Package, ...]
    removed: tuple[Package, ...]
    installer: str


class Stager:
    def __init__(self, facts: Facts, work: Path, preferences: Preferences):
        self._environment, self._commands = facts.environment, facts.commands
        self._machine, self._installed = survey_machine(facts), survey_environment(facts)
        self._preferences = preferences
        self._interpreter = interpreter = facts.interpreter
        self._pip = Pip(interpreter, work)
        self._uv = Uv.find(interpreter)
        self._sources = Sources(self._pip, self._machine)
        self._root = work / "staged"
        self._site = self._root.joinpath(*interpreter.install_site.parts[1:])

    def stage(self, plan: Plan) -> Staged:
        index = None
        if plan.fetch_torch:
            plan, wheel, index = self._stage_torch(plan)
            anchor = str(wheel)
        else:
            anchor = f"torch=={self._environment.packages['torch'].version}"
        companions = self._fetch_companions(plan, plan.companions)
        say("Resolving dependencies...")
        companions += self._fetch_flash_attn(plan) if self._preferences.flash_attn else []
        wanted = [anchor, *map(str, companions), *plan.requirements]
        rest, index = self._resolve_near_pins(wanted, index)
        # A resolver would take any variant of a companion that another package brings.
        assert plan.build is not None
        lines = {line.partition("=")[0]: line for line in rest}
        brought = [name for name in lines if plan.build.companions.get(name)]
        companions += self._fetch_companions(plan, brought)
        rest = [line for name, line in lines.items() if name not in brought]
        if self._uv and rest:
            say(f"Downloading and unpacking {plural(len(rest), 'package')}, with uv...")
            if self._uv.download_and_unpack(rest, index, self._root):
                rest = self._for_older_pythons()
            else:
                self._uv = None
        self._unpack(companions + self._download(rest, index))
        # pip calls a package satisfied by its metadata, whatever has become of its files.
        damaged = {d.package for d in self._after().damage if d.package.site != self._site}
        exact = [f"{p.name}==={p.version}" for p in damaged if p.name != "torch"]
        self._unpack(self._download(exact, index))
        return self._result(plan)

    def _for_older_pythons(self) -> list[str]:
        """Of several indexes uv takes the first, even if a later one has this Python's wheel."""
        own = "Tag: py{}{}-".format(*self._interpreter.version)
        return [
            f"{package.name}==={package.version}"
            for package in Packages([self._site], self._interpreter.markers).values()
            if re.search(r"Tag: py3\d", tags := (package.metadata / "WHEEL").read_text("utf-8"))
            if own not in tags
        ]

    def _fetch_flash_attn(self, plan: Plan) -> list[Path]:
        torch = self._site / "torch" if plan.fetch_torch else self._interpreter.torch
        if torch and (url := flash_attn.wheel_url(self._interpreter, torch)):
            say(f"Looking for {url}...")
            with contextlib.suppress(PipFailed):  # `setup` then names the way to do without it
                return list(map(flash_attn.named_as_inside, self._pip.fetch([url])))
        return []

    def _resolve_near_pins(
        self, wanted: list[str], index: str | None
    ) -> tuple[list[str], str | None]:
        """Another system or torch may rule some pins out. Those of the stack are the last to go."""
        there = self._environment.packages if self._preferences.adopted else ()
        pins = {n: v for n, v in self._preferences.pins.items() if n not in ("torch", *there)}
        file = self._pip.work / "pins.txt"
        for names in filter(None, (pins.keys(), pins.keys() & CORE)):
            file.write_text("".join(f"{name}=={pins[name]}\n" for name in names), "utf-8")
            with contextlib.suppress(PipFailed):
                return self._resolve(["--constraint", file.as_uri(), *wanted], index)
        return self._resolve(wanted, index)

    def _resolve(self, wanted: list[str], index: str | None) -> tuple[list[str], str | None]:
        """Within pip's constraints if possible. NGC images pin their own torch with those."""
        for also in dict.fromkeys((None, index)):
            if self._uv and (rest := self._uv.resolve(wanted, also)) is not None:
                return rest, also
        for constrained in (True, False):
            for also in dict.fromkeys((None, index)):
                try:
                    rest = self._pip.resolve(wanted, also, constrained=constrained)
                except PipFailed as error:
                    failure = error
                    continue
                if not constrained:
                    say(
                        "pip's constraints (PIP_CONSTRAINT or pip.conf) rule out these versions, so"
                        " they are not applied. Unset them, or a later `pip install` may undo this."
                    )
                return rest, also
        raise failure

    def _stage_torch(self, plan: Plan) -> tuple[Plan, Path, str | None]:
        assert plan.build is not None
        rejected: list[str] = []
        for build, offer in self._torch_offers(plan):
            if build is not plan.build:
                say(self._announce(plan, build))
            say(
                f"Downloading torch {build} from {'PyTorch' if offer.index else 'pip'}'s sources..."
            )
            if (wheel := self._try(offer)) is None:
                continue
            self._unpack([wheel])
            torch = read_torch_build(self._site / "torch")
            obstacle = gpu_obstacle(torch, self._machine) if torch else "it holds no version file"
            if torch and not obstacle:
                real = replace(self._machine.find(torch.version) or build, torch=torch)
                if build is plan.build and torch.version == build.torch.version:
                    return replace(plan, build=real), wheel, offer.index
                actual = with_build(plan, real, self._machine, self._installed, self._preferences)
                return replace(actual, notes=(self._announce(plan, real),)), wheel, offer.index
            rejected.append(f"{wheel.name} cannot run here: {obstacle}")
            say(rejected[-1])
            shutil.rmtree(self._root)
            wheel.unlink()
            if len(rejected) == _MOST_REJECTED_DOWNLOADS:
                break
        problem = f"{self._shortage(plan)}, and no other build could stand in"
        fix = _FIND_A_MIRROR if rejected else self._way_to(plan.companions, plan.build)
        raise UserError("; ".join([problem, *rejected, "nothing was changed"]), fix)

    def _torch_offers(self, plan: Plan) -> Iterator[tuple[Build, Offer]]:
        """Only of builds whose companions can be had too, which the listings tell in advance."""
        assert plan.build is not None
        for build in (plan.build, *plan.substitutes):
            use_index = build is plan.build
            offers = self._sources.offers("torch", str(build.version), build, use_index=use_index)
            for offer in offers:
                if not self._sources.lacking(build, plan.companions):
                    yield build, offer

    def _shortage(self, plan: Plan, companions: Iterable[str] = ()) -> str:
        assert plan.build is not None
        lacking = " or ".join(self._sources.lacking(plan.build, companions or plan.companions))
        wanted = f"{lacking} for torch" if lacking else "torch"
        index = "is unreachable or has none" if index_for(plan.build) else "is turned off"
        return f"pip's sources have no {wanted} {plan.build}, PyTorch's index {index}"

    def _announce(self, plan: Plan, substitute: Build) -> str:
        text = f"{self._shortage(plan)}, so {substitute} stands in."
        if substitute.torch.cuda and not self._machine.capabilities:
            text += " It runs on a CPU too, but brings gigabytes of CUDA libraries."
        return text

    def _try(self, offer: Offer) -> Path | None:
        """Only PyTorch's index may fail quietly: a hiccup elsewhere must not change the version."""
        try:
            return self._pip.fetch([offer.requirement], offer.index)[0]
        except PipFailed as error:
            if offer.index is None:
                raise
            say(error.message)
            return None

    def _fetch_companions(self, plan: Plan, names: Collection[str]) -> list[Path]:
        assert plan.build is not None
        wheels = []
        for name in names:
            version = str(plan.build.companions[name])
            say(f"Downloading {name} {version}...")
            offers = self._sources.offers(name, version, plan.build)
            if (wheel := next(filter(None, map(self._try, offers)), None)) is None:
                problem = f"{self._shortage(plan, names)}, so nothing was changed"
                raise UserError(problem, self._way_to(names, plan.build))
            wheels.append(wheel)
        return wheels

    def _way_to(self, companions: Collection[str], build: Build) -> str:
        """Another torch that can be had with these companions, if there is one."""
        ranked = rank(self._machine.builds, self._machine, build.torch.version)
        for other in accepted(ranked, self._installed):
            if (
                other.torch.version != build.torch.version
                and all(map(other.companions.get, companions))
                and any(self._sources.offers("torch", str(other.version), other, use_index=False))
                and not self._sources.lacking(other, companions)
            ):
                change = self._commands.ours("fix-torch", "--torch", str(other))
                return f"run `{change}` first; or {_FIND_A_MIRROR}"
        return _FIND_A_MIRROR

    def _download(self, requirements: Sequence[str], also: str | None) -> list[Path]:
        if requirements:
            say(f"Downloading {plural(len(requirements), 'package')}...")
        extra = ["--extra-index-url", also] if also and requirements else []
        return self._pip.fetch([*requirements, *extra])

    def _unpack(self, wheels: Sequence[Path]) -> None:
        if not wheels:
            return
        entries = [entry for wheel in wheels for entry in _entries(wheel)]
        self._require_short_paths(entries)
        needed = _ROOM_FOR_BYTECODE * sum(entry.file_size for entry in entries)
        free = shutil.disk_usage(self._pip.work).free
        if needed > free:
            raise UserError(
                f"unpacking needs {size(needed)}, and the disk of {self._interpreter.install_site}"
                f" has {size(free)} free; nothing was changed",
                "free some space (`pip cache purge` may help), then try again",
            )
        say(f"Unpacking {plural(len(wheels), 'wheel')} ({size(needed)})...")
        if self._uv and self._uv.unpack(by_name(wheels), self._root):
            return
        user = self._interpreter.install_site != self._interpreter.site
        self._pip.unpack(wheels, self._root, user=user)

    def _require_short_paths(self, entries: Sequence[zipfile.ZipInfo]) -> None:
        longest = len(str(self._site)) + 1 + max((len(e.filename) for e in entries), default=0)
        if (limit := system.longest_path()) and longest > limit:
            raise UserError(
                f"unpacking makes a path of {longest} characters, and Windows allows {limit};"
                " nothing was changed",
                f"as administrator, run `{_LONG_PATHS}`, then try again in a new terminal",
            )

    def _after(self) -> Environment:
        """The environment as it will be, but for what is removed."""
        return Environment(replace(self._interpreter, path=(self._site, *self._interpreter.path)))

    def _result(self, plan: Plan) -> Staged:
        before = self._environment.packages
        incoming = Packages([self._site], self._interpreter.markers)
        leaving = {*plan.remove, *(spare_libraries(self._environment) if plan.fetch_torch else ())}
        leaving -= {*self._after().torch_needs, *incoming}
        # A package in another folder, such as a base interpreter's, is shadowed and left alone.
        site = os.path.realpath(self._interpreter.install_site)
        ours = {n: p for n, p in before.items() if os.path.realpath(p.site) == site}
        return Staged(
            plan,
            self._root,
            tuple(incoming.values()),
            replaced=tuple(ours[name] for name in incoming if name in ours),
            removed=tuple(ours[name] for name in sorted(leaving) if name in ours),
            installer="uv" if self._uv else "pip",
        )


def _entries(wheel: Path) -> list[zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(wheel) as archive:
            return archive.infolist()
    except zipfile.BadZipFile as error:
        fix = "run `pip cache purge`, then try again"
        raise UserError(f"{wheel.name} is corrupt; nothing was changed", fix) from error
