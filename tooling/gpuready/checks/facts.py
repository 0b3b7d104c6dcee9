"""All that the preflight's checks may ask, each fact gathered once and only on demand."""

from __future__ import annotations

import sys
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from gpuready.base.commands import short_path
from gpuready.base.errors import UserError
from gpuready.base.process import Command
from gpuready.findings import Place
from gpuready.machine.driver import Driver, read_driver
from gpuready.machine.gpu import Gpu
from gpuready.machine.host import Host, read_host
from gpuready.machine.interpreter import Interpreter
from gpuready.machine.target import Target, choose_target
from gpuready.project import Project
from gpuready.workers import client
from gpuready.workers.protocol import Message

if TYPE_CHECKING:
    from gpuready.data.scan import Scans
    from gpuready.machine.environment import Environment
    from gpuready.machine.torch_build import TorchBuild
    from gpuready.model.files import ModelFiles
    from gpuready.model.tokenizer import Tokenizer
    from gpuready.recipe.schema import Recipe
    from gpuready.run.cluster import Cluster

# A first import of torch from a cold network disk can take minutes.
WORKER_TIMEOUT = 300


@dataclass(frozen=True, kw_only=True)
class Options:
    python: str | None = None
    device: str = "cuda"
    quick: bool = False
    only: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    strict: bool = False
    prefer_own_python: bool = False
    for_gpu: Gpu | None = None  # judge the recipe for this card, and the rest on this CPU
    cluster: Cluster | None = None


class Facts:
    def __init__(self, project: Project, options: Options, driver: Driver | None = None):
        """`driver` describes a machine to judge in place of this one."""
        self._given_driver = driver
        self._asked: Future[Driver] | None = None
        self.project = project
        self.options = options
        self.on_gpu = options.device == "cuda"
        self.extra: dict[str, object] = {}  # figures that checks add to the report's JSON

    # The machine

    @cached_property
    def host(self) -> Host:
        return Host() if self._given_driver else read_host()

    @cached_property
    def driver(self) -> Driver:
        return self._given_driver or (self._asked.result() if self._asked else read_driver())

    def start_asking(self) -> None:
        """Let the driver wake its GPUs while we do other things."""
        if self.on_gpu and not self.options.only:  # a part may not need the driver
            pool = ThreadPoolExecutor(1)
            self._asked = pool.submit(read_driver)
            pool.shutdown(wait=False)

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        """The GPUs that the run would use."""
        return self.driver.visible if self.on_gpu else ()

    @property
    def planned_gpus(self) -> tuple[Gpu, ...]:
        """Those that the recipe is judged for, which may not be here."""
        return (self.options.for_gpu,) if self.options.for_gpu else self.gpus

    # The target interpreter

    @cached_property
    def target_or_error(self) -> Target | UserError:
        try:
            options = self.options
            return choose_target(self.project, options.python, prefer_own=options.prefer_own_python)
        except UserError as error:
            return error

    @property
    def target_if_chosen(self) -> Target | None:
        """Choosing is work, so a run that did not need a target has none to name."""
        target = vars(self).get("target_or_error")
        return target if isinstance(target, Target) else None

    @property
    def interpreter(self) -> Interpreter:
        if isinstance(self.target_or_error, UserError):
            raise self.target_or_error
        return self.target_or_error.interpreter

    @property
    def any_python(self) -> Path:
        """For a user's own code: the target if there is one, since that has their packages."""
        target = self.target_or_error
        return target.python if isinstance(target, Target) else Path(sys.executable)

    @cached_property
    def environment(self) -> Environment:
        from gpuready.machine.environment import Environment

        return Environment(self.interpreter)

    @property
    def torch(self) -> TorchBuild:
        assert self.environment.torch is not None, "the check must need torch.installed"
        return self.environment.torch

    @cached_property
    def launch(self) -> client.Reply:
        """torch imported, and kernels launched on each device."""
        request = {"device": self.options.device}
        return client.call(
            self.interpreter.executable, "launch_kernels", request, timeout=WORKER_TIMEOUT
        )

    @property
    def kernels_ran(self) -> bool:
        """For settling a doubt that the files leave. Never true under `--quick`."""
        if self.options.quick or self.launch.failure:
            return False
        return not any(message.get("error") for message in self.launch.messages)

    # The recipe

    @property
    def recipe_if_any(self) -> Recipe | None:
        """None when there is no recipe, or none that is valid."""
        return self.project.loaded.recipe if self.project.loaded else None

    @property
    def recipe(self) -> Recipe:
        return self.project.require_recipe()

    def recipe_place(self, key: str) -> list[Place]:
        return self.project.loaded.place(key) if self.project.loaded else []

    @cached_property
    def model(self) -> ModelFiles:
        from gpuready.model.files import open_model

        return open_model(self.project, self.recipe.model.base_model, offline=self.options.quick)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        from gpuready.model.tokenizer import Tokenizer

        template = self.recipe.model.chat_template
        return Tokenizer(self.model.folder, self.project.resolve(template) if template else None)

    @cached_property
    def scans(self) -> Scans:
        from gpuready.data.scan import scan_recipe

        return scan_recipe(self.project, self.usable_tokenizer)

    @property
    def usable_tokenizer(self) -> Tokenizer | None:
        """The rows can be checked in part even when the model cannot be had."""
        try:
            return self.tokenizer if self.tokenizer.fingerprint else None
        except UserError:
            return None

    def training_job(self) -> Message:
        from gpuready.run.request import training_job

        return training_job(self.recipe, self.model, self.gpus, self.tokenizer, self.scans)

    def training_variables(self, *, torchrun: bool) -> dict[str, str]:
        from gpuready.run.variables import training_variables

        return training_variables(self.driver if self.on_gpu else None, torchrun=torchrun)

    # Remedies

    def command(self, task: str, *arguments: str) -> Command:
        """One of our commands, aimed at the same interpreter as this run."""
        if self.options.python or self.options.prefer_own_python:
            target = self.target_or_error
            if isinstance(target, Target):
                arguments += ("--python", short_path(target.python))
        return self.project.command(task, *arguments)
