"""All that the preflight's checks may ask, each fact gathered once and only on demand."""

from __future__ import annotations

import sys
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from gpuready.base.errors import UserError
from gpuready.findings import Place
from gpuready.machine.driver import Driver, read_driver
from gpuready.machine.gpu import Gpu
from gpuready.machine.host import Host, read_host
from gpuready.machine.interpreter import Interpreter
from gpuready.machine.target import Target, choose_target
from gpuready.plan.cluster import Cluster
from gpuready.plan.hardware import Hardware
from gpuready.plan.inputs import Inputs
from gpuready.project import Project
from gpuready.workers import client
from gpuready.workers.messages.proofs import KERNELS, KernelRequest, Launched

# The rest is imported on first use, which is after the driver has been asked.
if TYPE_CHECKING:
    from gpuready.data.rows.scan import RowScan
    from gpuready.data.scan import Scans
    from gpuready.machine.environment import Environment
    from gpuready.machine.torch_build import TorchBuild
    from gpuready.model.files import ModelFiles
    from gpuready.model.tokenizer import Tokenizer
    from gpuready.plan.run_plan import RunPlan
    from gpuready.recipe.schema import Recipe
    from gpuready.trainers.source import Source
    from gpuready.trainers.trainer import Trainer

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
    gpu_count: int | None = None  # of that card, if a number was given
    cluster: Cluster | None = None
    max_steps: int | None = None
    price: float | None = None  # dollars an hour, for all that the run uses
    estimates_time: bool = True
    every_gpu: bool = False  # judge them all, and not only those that the run will use


class Facts:
    def __init__(self, project: Project, options: Options, driver: Driver | None = None):
        """`driver` describes a machine to judge in place of this one."""
        self._given_driver = driver
        self._asked: Future[Driver] | None = None
        self.project = project
        self.options = options
        self.on_gpu = options.device == "cuda"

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
        plan = None if self.options.every_gpu else self.plan_if_any
        return plan.hardware if plan else self._offered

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
    def launch(self) -> client.Reply[Launched]:
        """torch imported, and kernels launched on each device."""
        request: KernelRequest = {"device": self.options.device}
        return client.call(
            self.interpreter.executable,
            KERNELS,
            request,
            timeout=WORKER_TIMEOUT,
            env=self.hardware.variables,
        )

    @property
    def kernels_ran(self) -> bool:
        """For settling a doubt that the files leave. Never true under `--quick`."""
        return not self.options.quick and not self.launch.problem

    # The run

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
    def installed_trainer(self) -> Source | None:
        """The source of the other trainer that the config is for."""
        config = self.project.other_config
        if config is None or not isinstance(self.target_or_error, Target):
            return None
        from gpuready.trainers.source import Source

        package = self.environment.packages.get(config.trainer)
        return Source(self.environment, package) if package else None

    @cached_property
    def trainer(self) -> Trainer | None:
        """None for our own."""
        from gpuready.trainers import open_trainer

        return open_trainer(self.project, self.installed_trainer)

    @cached_property
    def inputs(self) -> Inputs:
        return Inputs(self.project, offline=self.options.quick, trainer=self.trainer)

    @cached_property
    def plan(self) -> RunPlan:
        if self.trainer:
            return self.trainer.plan(self._offered)
        from gpuready.trainers import native

        return native.read(self.project, self._offered, self.inputs, self.options.max_steps)

    def do_without_checkpointing(self) -> None:
        """The one choice in a plan that waits for a measurement."""
        self.plan = self.plan.without_checkpointing()

    @property
    def plan_if_any(self) -> RunPlan | None:
        return self.plan if self.recipe_if_any or self.trainer else None

    @property
    def model(self) -> ModelFiles:
        return self.inputs.model

    @property
    def tokenizer(self) -> Tokenizer:
        return self.inputs.tokenizer

    @property
    def scans(self) -> Scans:
        return self.inputs.scans

    @cached_property
    def rows(self) -> RowScan:
        """Another trainer's data, as that trainer prepares it."""
        from gpuready.data.rows.scan import RowScan

        assert self.trainer is not None, "our own recipe's data is in `scans`"
        rules, offline = self.trainer.rows, self.options.quick
        return RowScan(self.project, rules, self.plan, lambda: self.tokenizer, offline=offline)
