"""The facts of a machine, of the interpreter that will train, and of the run."""

from __future__ import annotations

import copy
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from gpuready.base.commands import short_path
from gpuready.base.errors import UserError
from gpuready.base.process import quote
from gpuready.facts.commands import Commands
from gpuready.facts.kernels import Kernels
from gpuready.facts.options import Options
from gpuready.machine.driver import Driver, read_driver
from gpuready.machine.gpu import Gpu
from gpuready.machine.host import Host, read_host
from gpuready.machine.interpreter import Interpreter
from gpuready.machine.proofs import Proofs
from gpuready.machine.target import Target, choose_target
from gpuready.plan.hardware import Hardware
from gpuready.plan.run_plan import RunPlan, Setting
from gpuready.project import Project
from gpuready.trainers import offered_config, open_trainer
from gpuready.trainers.trainer import Reading, Trainer

# The rest is imported on first use, which is after the driver has been asked.
if TYPE_CHECKING:
    from gpuready.catalog.prices import Prices
    from gpuready.data.scan import DataScan
    from gpuready.facts.rehearsal import Rehearsal
    from gpuready.machine.environment import Environment
    from gpuready.machine.torch_build import TorchBuild
    from gpuready.model.files import ModelFiles
    from gpuready.model.tokenizer import Tokenizer
    from gpuready.observe.observation import Observation
    from gpuready.plan.sizing import Sizing
    from gpuready.recipe.schema import Recipe
    from gpuready.workers.messages.observer import Training


class Facts:
    def __init__(self, project: Project, options: Options, driver: Driver | None = None):
        """`driver` describes a machine to judge in place of this one."""
        self._given_driver = driver
        self._asked: Future[Driver] | None = None
        self.project = project
        self.options = options
        self.on_gpu = options.device == "cuda"
        self._training = 0  # which of the rehearsal's is judged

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
        """Every GPU that CUDA offers. The run may use fewer."""
        return self.driver.visible if self.on_gpu else ()

    @property
    def _offered(self) -> Hardware:
        card, cluster = self.options.for_gpu, self.options.cluster
        if card:
            count = cluster.processes if cluster else self.options.gpu_count
            return Hardware((card,) * (count or 1), None, cluster, is_counted=bool(count))
        return Hardware(self.gpus, self.driver if self.on_gpu else None, cluster)

    @property
    def hardware(self) -> Hardware:
        """What is judged: the plan's devices, or without a plan all that there are."""
        plan = None if self.options.every_gpu else self.reading.plan
        return plan.hardware if plan else self._offered

    # The target interpreter

    @cached_property
    def target_or_error(self) -> Target | UserError:
        try:
            return choose_target(
                self.project,
                self.options.python or self._python_of_command(),
                prefer_own=self.options.prefer_own_python,
                program=self.trainer.program,
            )
        except UserError as error:
            return error

    def _python_of_command(self) -> str | None:
        first = Path(next(iter(self.project.words), ""))
        return str(first) if first.name.startswith("python") and first.parent.name else None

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
        assert self.environment.torch is not None, "torch.installed comes first"
        return self.environment.torch

    def _environment_if_any(self) -> Environment | None:
        return self.environment if isinstance(self.target_or_error, Target) else None

    @cached_property
    def kernels(self) -> Kernels:
        return Kernels(self.proofs, self.options, self.hardware.variables)

    @cached_property
    def proofs(self) -> Proofs:
        return Proofs(self.project, self.environment)

    @cached_property
    def commands(self) -> Commands:
        return Commands(
            self.project, self.options, self.trainer, self._python_flag, lambda: self.environment
        )

    def _python_flag(self) -> tuple[str, ...]:
        named = self.options.python or self.options.prefer_own_python
        if named and isinstance(target := self.target_or_error, Target) and not target.is_default:
            return ("--python", short_path(target.python))
        return ()

    # The run

    @cached_property
    def trainer(self) -> Trainer:
        offline = self.options.quick
        trainer = open_trainer(self.project, offline=offline, environment=self._environment_if_any)
        trainer.needs_weights = self.options.for_gpu is None
        return trainer

    @cached_property
    def reading(self) -> Reading:
        if not self.project.has_run:
            return Reading()
        reading = self.trainer.read(self._offered)
        if (plan := reading.plan) and (steps := self.options.max_steps):
            limit = Setting(steps, "--max-steps", is_default=False)
            plan = replace(plan, schedule=replace(plan.schedule, max_steps=limit))
        if plan and self.options.resume:
            plan = plan.resumed()
        return reading._replace(plan=plan)

    @property
    def plan(self) -> RunPlan:
        """The run as its config describes it, whichever trainer that is for."""
        if offered := offered_config(self.project):
            fix = f"to use the file that is here, add {quote(['--config', offered])}"
            raise UserError("no config is named, and there is no recipe here", fix)
        if self.reading.plan is None and not (self.project.other_config or self.project.words):
            self.project.require_recipe()  # which says all that is wrong with it
        return self.reading.require_plan()

    @property
    def recipe(self) -> Recipe:
        return self.project.require_recipe()

    @property
    def model(self) -> ModelFiles:
        return self.trainer.model

    @property
    def tokenizer(self) -> Tokenizer:
        return self.trainer.tokenizer

    @property
    def data(self) -> DataScan:
        return self.trainer.scan(self.plan)

    @cached_property
    def prices(self) -> Prices:
        """They are fetched only if --prices asks. Otherwise they are any that `fit` has cached."""
        from gpuready.catalog.prices import read_prices

        source = self.options.prices
        return read_prices(source, may_fetch=bool(source) and not self.options.quick)

    @cached_property
    def sizing(self) -> Sizing:
        from gpuready.plan.sizing import Sizing

        return Sizing(lambda: self.proofs, lambda: self.model)

    @cached_property
    def rehearsal(self) -> Rehearsal:
        from gpuready.facts.rehearsal import Rehearsal

        return Rehearsal(self.trainer, self.reading.plan, self.hardware, self.proofs)

    @property
    def observation(self) -> Observation:
        assert self.rehearsal.observation, "run.rehearsal comes first"
        return self.rehearsal.observation

    @property
    def training(self) -> Training:
        return self.observation.trainings[self._training]

    def of_training(self, number: int) -> Facts:
        """For a command of the user's own, whose plan is that of this training."""
        view = copy.copy(self)
        for name in ("reading", "commands", "sizing"):
            vars(view).pop(name, None)
        view._training = number
        view.trainer = self.trainer.observed(self.observation, view.training)
        return view
