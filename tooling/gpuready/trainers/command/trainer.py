"""A script, a launcher, a trainer's flags, a shell script or a notebook."""

from __future__ import annotations

import ast
import copy
import re
import shutil
import sys
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from gpuready.base.commands import short_path
from gpuready.base.errors import UserError
from gpuready.base.process import Command
from gpuready.data.rows.rules import RowRules
from gpuready.findings import Finding, Place, failed
from gpuready.machine.packages import Packages
from gpuready.model.files import ModelFiles, open_model
from gpuready.model.tokenizer import Tokenizer
from gpuready.observe.command import runnable, scripts_in
from gpuready.observe.notebook import read_cells
from gpuready.observe.observation import Observation
from gpuready.plan.hardware import Hardware
from gpuready.plan.run_plan import Need, Setting
from gpuready.trainers.command import plan as planning
from gpuready.trainers.command.settings import Observed, place_of
from gpuready.trainers.trainer import Launch, Reading, Trainer
from gpuready.workers.messages.observer import PROGRAMS, Training

# As our remedies write a setting for a YAML file.
_ASSIGNMENT = re.compile(r"(?<!\w)(set|and) (-*\w+): ([^\s,;]+)")
_PACKAGES = {
    "sklearn": "scikit-learn", "yaml": "pyyaml", "PIL": "pillow", "dotenv": "python-dotenv",
    "cv2": "opencv-python", "bs4": "beautifulsoup4",
}  # fmt: skip
_OF_NOTEBOOKS = ("google", "kaggle_secrets", "IPython", "gpuready")


def package_of(module: str) -> str:
    return _PACKAGES.get(module, module.replace("_", "-").lower())


class NoFiles(RowRules):
    """Its data is whatever its own code makes, so only the real batches are judged."""

    title = "the command"

    def fingerprint(self) -> None:
        return None


class OwnCommand(Trainer):
    name = "command"
    imports = ("transformers",)
    has_tested_versions = False
    _seen: tuple[Observation, Training] | None = None

    @cached_property
    def title(self) -> str:  # type: ignore[override]
        scripts = scripts_in(self.project.words)
        return scripts[0].name if scripts else Path(self.project.words[0]).name

    @cached_property
    def program(self) -> str:  # type: ignore[override]
        words = (word for word in runnable(self.project.words) if word != "env" and "=" not in word)
        return "python" if (first := next(words)).endswith((".ipynb", "sh")) else first

    def observed(self, seen: Observation, training: Training) -> OwnCommand:
        view = copy.copy(self)
        view._seen = seen, training
        return view

    @cached_property
    def _file(self) -> Observed:
        assert self._seen
        return Observed(self._seen[1])

    def read(self, offered: Hardware) -> Reading:
        if self._seen is None:
            problems, summary = list(self._problems()), f"{self.title} is to be run"
            return Reading(problems=problems, summary=summary, awaits_rehearsal=True)
        (seen, training), file = self._seen, self._file
        plan = planning.read(file, training, offered)
        pushes = [Setting[object](True, send) for send in seen.sends if send.startswith("push")]
        plan = replace(
            plan,
            title=self.title,
            needs=tuple(map(self._with_login, (*plan.needs, *self._imported(seen, offered)))),
            # On this machine, the rehearsal has needed the token itself.
            pushes=tuple(pushes) if offered.is_elsewhere else (),
        )
        return Reading(plan, conflicts=list(planning.faults(file, plan)))

    def _with_login(self, need: Need) -> Need:
        """wandb needs this machine's login, unless the command's own code sees to that."""
        if need.packages != ("wandb",) or not self._seen:
            return need
        files = {*scripts_in(self.project.words), *map(Path, self._seen[0].record["unreached"])}
        code = b" ".join(file.read_bytes() for file in files if file.is_file())
        is_used = need.logs_in or b"wandb.init" in code
        has_own = re.search(rb"wandb.login|WANDB_(API|MODE|DISABLED)|offline|disabled", code)
        return replace(need, logs_in=is_used and not has_own)

    def _problems(self) -> Iterator[Finding]:
        """What shows without running it."""
        if not (scripts := scripts_in(self.project.words)):
            environment = self.environment()
            beside = environment.interpreter.executable.parent if environment else None
            if not (
                self.program in PROGRAMS
                or shutil.which(self.program)
                or shutil.which(self.program, path=beside)
            ):
                fix = "install it, or name the Python that has it with --python"
                yield failed("stack.missing", f"there is no program {self.program:.80}", fix)
            return
        if not (script := scripts[0]).is_file():
            fix = "correct the path, or work from the folder where it starts"
            yield failed("run.file-missing", f"there is no {script} in {Path.cwd()}", fix)
            return
        try:
            codes: dict[str, str | bytes] = {short_path(script): script.read_bytes()}
            if script.suffix != ".py":
                codes = dict(read_cells(script)) if script.suffix == ".ipynb" else {}
        except UserError as error:
            yield failed("config.syntax", error.message, error.fix, [Place.of(script)])
            return
        environment = self.environment()
        # Our Python may be too old for its syntax, and the rehearsal then judges it.
        if environment and environment.interpreter.version[:2] <= sys.version_info[:2]:
            yield from filter(None, map(_syntax_error, codes.items()))

    def _imported(self, seen: Observation, offered: Hardware) -> Iterator[Need]:
        """What it imports, and what its training shows it to use."""
        environment, values = self.environment(), self._file.values
        used = {
            "transformers": True,
            "peft": values["peft_type"],
            "trl": "dataset_num_proc" in values,
        }
        lines = {name: None for name in used if used[name]} | seen.record["imports"]
        for module, line in lines.items():
            package, is_absent = package_of(module), module in seen.record["substituted"]
            is_here = environment is not None and package in environment.packages
            installs_it = not offered.is_elsewhere and package in " ".join(seen.record["installs"])
            if module not in _OF_NOTEBOOKS and (is_absent or is_here) and not installs_it:
                yield Need(
                    setting=Setting(module, "import", (place_of(line),) if line else ()),
                    name=f"import {module}",
                    way_out="remove that import",
                    packages=(package,),
                )

    def judge_keys(self) -> Iterable[Finding]:
        return ()

    @cached_property
    def model(self) -> ModelFiles:
        if not (name := self._file["model"]):
            raise UserError("the model is made from a config, and not loaded", None)
        folder = self._file.resolve(name)
        name = str(folder) if folder.is_dir() and self._file.path != Path.cwd() else name
        return open_model(
            self.project,
            name,
            offline=self.offline,
            revision=self._file["revision"],
            needs_weights=self.needs_weights,
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.model.folder)

    @cached_property
    def rows(self) -> RowRules:
        return NoFiles()

    def paths(self) -> tuple[list[Path], list[Path]]:
        return scripts_in(self.project.words)[:1], []

    def missing(self, packages: Packages) -> list[str]:
        return [name for name in self.imports if name not in packages]

    def launch(self, config: str, hardware: Hardware) -> Launch:
        words = runnable(self.project.words)
        return Launch(["jupyter", "execute", *words] if self.title.endswith(".ipynb") else words)

    def setting_for(self, role: Literal["template", "new tokens"]) -> Setting[object] | None:
        if role == "new tokens" and self._seen and "add_tokens" in self._file.lines:
            return self._file.setting("add_tokens", None)
        return None

    def places_of(self, text: str) -> dict[str, tuple[Place, ...]]:
        words = dict.fromkeys(re.findall(r"\w+_\w+", text))
        flags = {word.partition("=")[0].replace("-", "_"): word for word in self.project.words}
        found = {w: (Place(flags[f"__{w}"].partition("=")[0]),) for w in words if f"__{w}" in flags}
        lines = self._file.lines if self._seen else {}
        return found | {word: (place_of(lines[word]),) for word in words if word in lines}

    def reword(self, fix: str) -> str:
        def assign(found: re.Match[str]) -> str:
            key, value = self._file.spelt(found[2].lstrip("-")), found[3]
            if key.startswith("--"):
                return f"{found[1]} {key} {value}"
            is_bare = value in ("true", "false") or re.fullmatch(r"[\d.e-]+", value)
            return f"{found[1]} {key}={value.capitalize() if is_bare else repr(value)}"

        return _ASSIGNMENT.sub(assign, fix) if self._seen and not isinstance(fix, Command) else fix


def _syntax_error(named: tuple[str, str | bytes]) -> Finding | None:
    name, code = named
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(code)
    except (SyntaxError, ValueError) as error:
        place = Place(name, getattr(error, "lineno", None))
        detail = f"{name} is not valid Python: {getattr(error, 'msg', error)}"
        return failed("run.script-error", detail, f"correct {place}", [place])
    return None


TRAINER = OwnCommand
