"""Where a project's files are."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from gpuready.base import system
from gpuready.base.commands import FLAGS_OF, command, short_path
from gpuready.base.errors import UserError
from gpuready.base.files import fingerprint, nearest_existing
from gpuready.base.process import Command, quote
from gpuready.base.suggestions import suggest

if TYPE_CHECKING:
    from gpuready.recipe.document import Document
    from gpuready.recipe.load import Loaded
    from gpuready.recipe.schema import Recipe

DEFAULT_RECIPE = Path("training/config.yaml")
USUAL_NAMES = ("config.yaml", "config.yml")
STATE_FOLDER = ".gpuready"
_ROOT_MARKERS = ("tasks.py", "pyproject.toml", ".git")
_METHODS = ("sft", "dpo", "kto", "orpo", "grpo", "reward")
_TAKE_A_COMMAND = ("preflight", "inspect", "watch", "train", "evaluate", "setup")


@dataclass(frozen=True)
class Project:
    root: Path
    recipe_path: Path | None = None  # ours, or another trainer's config
    named_trainer: str | None = None  # by --trainer
    named_method: str | None = None  # by --method
    overrides: tuple[str, ...] = ()  # by --set, each as key=value
    state_in: Path | None = None  # in place of its own state folder
    words: tuple[str, ...] = ()  # of the user's own command, which stands in place of a config

    @classmethod
    def find(
        cls,
        config: str | Path | None = None,
        trainer: str | None = None,
        method: str | None = None,
        overrides: Sequence[str] | None = None,
    ) -> Project:
        """The project of the recipe named, or of the working folder, which may have no recipe."""
        if method is not None and method not in _METHODS:
            raise UserError(f"--method cannot be {method!r:.80}", suggest(method, _METHODS))
        project = cls(*_locate(config), trainer, method, tuple(overrides or ()))
        if overrides and not any(project._config):  # reading it also refuses a malformed --set
            raise UserError(
                "--set changes a recipe, and there is none here", "name one with --config"
            )
        return project

    def running(self, words: Sequence[str]) -> Project:
        """For the words after `--`. One that only starts a trainer's config is that config."""
        match words:
            case ["axolotl" | "llamafactory-cli" as program, "train", config] if os.path.isfile(
                config
            ):
                return Project.find(config, program.removesuffix("-cli"), None, self.overrides)
            case ["trl", method, "--config", config] if method in _METHODS and os.path.isfile(
                config
            ):
                return Project.find(config, "trl", method, self.overrides)
        if self.overrides or self.named_trainer or self.named_method:
            flags = "--set, --trainer and --method are for a config"
            raise UserError(f"{flags}, and not for a command", "change the command itself")
        if all(re.match(r"\w+=", word) for word in words):
            raise UserError(
                "the command after -- has no program", "add one, such as python train.py"
            )
        return Project(_root_above(Path.cwd()), words=tuple(words))

    @property
    def has_run(self) -> bool:
        return bool(self.recipe_path or self.words)

    @cached_property
    def _config(self) -> tuple[Loaded | None, Document | None]:
        if self.recipe_path is None:
            return None, None
        from gpuready.recipe.load import Loaded, load

        found = load(self.recipe_path, self.named_trainer, self.overrides)
        return (found, None) if isinstance(found, Loaded) else (None, found)

    @property
    def loaded(self) -> Loaded | None:
        """The recipe with all that is wrong with it, or None if the project has none."""
        return self._config[0]

    @property
    def other_config(self) -> Document | None:
        """The values of a config that is not a recipe."""
        return self._config[1]

    @property
    def recipe(self) -> Recipe | None:
        """The recipe if there is one. Raises if it has errors."""
        return self.loaded.valid() if self.loaded else None

    def require_recipe(self) -> Recipe:
        if self.recipe_path and self.other_config:
            raise UserError(
                f"{short_path(self.recipe_path)} is not a recipe of gpuready's own, which this"
                " command needs",
                f"check it with `{self.command('preflight')}`, or run `{command('init')}`",
            )
        if (recipe := self.recipe) is None:
            fix = f"go to your project, name its recipe with --config, or run `{command('init')}`"
            if here := next((name for name in USUAL_NAMES if Path(name).is_file()), None):
                fix = f"to use the file that is here, add {quote(['--config', here])}"
            raise UserError(f"there is no {DEFAULT_RECIPE} in {self.root}", fix)
        return recipe

    def resolve(self, path: str | Path) -> Path:
        """A path as written in the config. Other trainers start theirs at the working folder."""
        return (Path.cwd() if self.other_config or self.words else self.root) / Path(
            path
        ).expanduser()

    @property
    def import_path(self) -> list[Path]:
        """Where a module that the recipe names is looked for."""
        return [self.recipe_path.parent, self.root] if self.recipe_path else [self.root]

    @property
    def state_folder(self) -> Path:
        """For what can be made again, such as builds and caches. It may not exist yet."""
        own = self.state_in or self.root / STATE_FOLDER
        if os.access(nearest_existing(own), os.W_OK):
            return own
        return system.cache_folder() / fingerprint(self.root)

    def state(self, *parts: str) -> Path:
        """A folder within `state_folder`, made if need be. Git ignores it."""
        top = self.state_folder
        top.joinpath(*parts).mkdir(parents=True, exist_ok=True)
        if not (top / ".gitignore").exists():
            (top / ".gitignore").write_text("*\n", encoding="utf-8")
        return top.joinpath(*parts)

    @property
    def override_flags(self) -> tuple[str, ...]:
        return tuple(word for override in self.overrides for word in ("--set", override))

    def command(self, task: str, *arguments: str, elsewhere: bool = False) -> Command:
        """One of our commands, with the flags that make it read the same config."""
        return command(*self.arguments(task, *arguments), elsewhere=elsewhere)

    def arguments(self, task: str, *arguments: str) -> tuple[str, ...]:
        takes = FLAGS_OF.get(task, set())
        for flag, value in (("trainer", self.named_trainer), ("method", self.named_method)):
            arguments += (f"--{flag}", value) if value and flag in takes else ()
        arguments += self.override_flags if "set" in takes else ()
        if self.recipe_path and self.recipe_path != _locate(None)[1]:
            arguments += ("--config", short_path(self.recipe_path))
        arguments += ("--", *self.words) if self.words and task in _TAKE_A_COMMAND else ()
        return (task, *arguments)


def _locate(config: str | Path | None) -> tuple[Path, Path | None]:
    """The project's root and its config."""
    if config is None:
        here = Path.cwd()
        for folder in (here, _root_above(here)):
            if (folder / DEFAULT_RECIPE).is_file():
                return _root_above(folder), folder / DEFAULT_RECIPE
        return _root_above(here), None
    path = Path(config).expanduser().absolute()
    if not path.is_file():
        raise UserError(f"there is no recipe at {config}", "correct the path after --config")
    return _root_above(path.parent), path


def _root_above(folder: Path) -> Path:
    for candidate in (folder, *folder.parents):
        if any((candidate / marker).exists() for marker in _ROOT_MARKERS):
            return candidate
    return folder
