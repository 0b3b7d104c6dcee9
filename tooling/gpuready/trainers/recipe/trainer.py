"""gpuready's own trainer. With no config, it is the one that a machine is checked for."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from gpuready.base import system
from gpuready.base.commands import short_path
from gpuready.base.console import plural
from gpuready.base.errors import UserError
from gpuready.findings import Finding, Place, failed, passed
from gpuready.machine import stack
from gpuready.trainers.trainer import NAME_ANOTHER, Reading, Trainer

if TYPE_CHECKING:
    from gpuready.base.process import Command
    from gpuready.data.rows.rules import RowRules
    from gpuready.machine.packages import Packages
    from gpuready.model.files import ModelFiles
    from gpuready.model.tokenizer import Tokenizer
    from gpuready.observe.run import Program
    from gpuready.plan.hardware import Hardware
    from gpuready.plan.run_plan import RunPlan

_SIDE_FILES = {
    "distributed_type": "an accelerate config",
    "zero_optimization": "a DeepSpeed config",
    "train_micro_batch_size_per_gpu": "a DeepSpeed config",
    "gpu_count": "a cloud config",
    "architectures": "a model's config",
}


class Recipe(Trainer):
    name = title = "gpuready"
    imports, joins_nodes = stack.STACK, True

    def read(self, offered: Hardware) -> Reading:
        path = self.project.recipe_path
        assert path
        if (loaded := self.project.loaded) is None:
            return Reading(problems=[self._unclaimed(Place.of(path))])
        if loaded.problems:
            return Reading(problems=loaded.problems)
        from gpuready.trainers.recipe.plan import read

        plan = read(self.project, offered, self.model_config)
        return Reading(plan, summary=f"{short_path(path)} is valid")

    def _unclaimed(self, file: Place) -> Finding:
        assert self.project.other_config
        values = self.project.other_config.value
        detail = f"{file} is not the training config of a trainer that we know"
        fix = f"{NAME_ANOTHER}, or its trainer with --trainer"
        if kind := next((kind for key, kind in _SIDE_FILES.items() if key in values), None):
            detail, fix = f"{file} is {kind}, which describes no run by itself", NAME_ANOTHER
        return failed("config.not-training", detail, fix, [file])

    def judge_keys(self) -> Iterable[Finding]:
        """A recipe with an unknown key cannot be read at all."""
        assert self.project.loaded
        return [
            passed(f"{plural(sum('.' in k for k in self.project.loaded.lines), 'key')} of a recipe")
        ]

    @cached_property
    def model(self) -> ModelFiles:
        from gpuready.model.files import open_model

        name = self.project.require_recipe().model.base_model
        return open_model(
            self.project, name, offline=self.offline, needs_weights=self.needs_weights
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        from gpuready.model.tokenizer import Tokenizer

        return Tokenizer.of_recipe(self.project, self.model.folder)

    @cached_property
    def rows(self) -> RowRules:
        from gpuready.trainers.recipe.rows import RecipeRows

        return RecipeRows(self.project)

    def model_faults(self, plan: RunPlan) -> Iterator[Finding]:
        from gpuready.model.consistency import is_bnb_4bit

        model, bits = self.model, plan.quantization.bits
        if (quantized := model.config.get("quantization_config")) and not is_bnb_4bit(model.config):
            method = quantized.get("quant_method", "bitsandbytes")
            yield failed(
                "model.unavailable",
                f"the weights are already quantized ({method}), which gpuready cannot train",
                f"name the original model, and set {bits.key} to true",
                plan.base_model.where,
            )
        elif quantized and not bits.value:
            detail = f"{model.name} is saved in 4 bits, so it can be trained only with QLoRA"
            fix = f"set {bits.key} to true, or name the model that it was made from"
            yield failed("model.unavailable", detail, fix, bits.where)

    def paths(self) -> tuple[list[Path], list[Path]]:
        recipe = self.project.require_recipe()
        files = (recipe.model.chat_template, recipe.data.dataset_path, recipe.data.eval_path)
        return [self.project.resolve(file) for file in files if file], []

    def judge_output(self, plan: RunPlan) -> Finding:
        from gpuready.plan.folder import RunFolder

        setting = plan.output_dir
        if system.is_windows():
            card = self.project.command("preflight", "--for-gpu", "RTX 4090")
            return failed("host.system", f"train needs Linux: {system.way_to_linux()}", card)
        try:
            RunFolder(setting.value).require_ours()
        except UserError as error:
            return failed("config.bad-value", error.message, error.fix, setting.where)
        return passed(f"results go to {short_path(setting.value)}")

    def missing(self, packages: Packages) -> list[str]:
        return stack.missing(packages)

    def resume_flags(self, plan: RunPlan) -> tuple[str, ...]:
        from gpuready.plan.folder import RunFolder
        from gpuready.trainers.recipe.identity import changes, hash_data, identity_of

        folder = RunFolder(plan.output_dir.value)
        if not folder.unfinished_step():
            return ()
        identity = identity_of(self, plan, hash_data(self.project))
        return () if changes(folder.read("run"), identity) else ("--resume",)

    def resume_command(self, plan: RunPlan) -> Command:
        return self.project.command("train", "--resume")

    def rehearsal(self, plan: RunPlan, python: Path) -> Program:
        from gpuready.observe.run import OUTPUTS, Program
        from gpuready.trainers.recipe.job import training_job
        from gpuready.workers import client
        from gpuready.workers.messages.training import RUN, RunRequest

        request: RunRequest = {
            "job": training_job(self, plan),
            "output": f"{OUTPUTS}/run",
            "max_steps": plan.schedule.max_steps.value,
            "resume_step": 0,
            "adapter_files": {},
        }
        command = [str(python), str(client.LAUNCH), RUN.module]
        # FSDP would gather its weights from the other ranks, which are not there.
        is_sharded = plan.sharding is not None
        stdin = json.dumps(request)
        return Program(
            command, stdin, result="adapter", has_one_rank=is_sharded, gets_pythonpath=False
        )


TRAINER = Recipe
