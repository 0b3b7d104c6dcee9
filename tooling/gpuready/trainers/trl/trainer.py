"""TRL: its keys, what it refuses, its command and its rehearsal."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from typing import Any, cast

from gpuready.findings import Finding
from gpuready.plan.hardware import Hardware
from gpuready.plan.precision import loaded_dtype
from gpuready.plan.run_plan import Method, RunPlan, Sharding
from gpuready.trainers import arguments, side_files
from gpuready.trainers.config_file import Count
from gpuready.trainers.config_trainer import ConfigTrainer
from gpuready.trainers.generation import group_faults
from gpuready.trainers.schema import Key, Keys, keys_of, listed_classes
from gpuready.trainers.source import Source
from gpuready.trainers.trainer import Launch
from gpuready.trainers.trl import plan as planning
from gpuready.trainers.trl.rows import TrlRows

_COMMANDS = ("sft", "dpo", "kto", "grpo", "reward")
_LAUNCHER = "launcher"
# The accelerate configs that come with TRL, by library and stage. Each starts 8 processes.
_BUILT_IN = {
    "zero1": ("deepspeed", 1), "zero2": ("deepspeed", 2), "zero3": ("deepspeed", 3),
    "fsdp1": ("fsdp", 3), "fsdp2": ("fsdp", 3), "multi_gpu": None, "single_gpu": None,
}  # fmt: skip


class Trl(ConfigTrainer):
    name = package = program = "trl"
    title = TrlRows.title
    signs = ("model_name_or_path", "dataset_name", "per_device_train_batch_size")
    template_keys = ("chat_template_path",)
    row_rules = TrlRows

    @property
    def method(self) -> Method:
        return cast(Method, self.project.named_method or planning.guess_method(self.file))

    @property
    def guesses_method(self) -> bool:
        return self.project.named_method is None

    def remedy_for_key(self, key: str) -> str:
        parts = (
            part for part in _COMMANDS if part != self.method and key in self.known.parts[part]
        )
        if self.guesses_method and (method := next(parts, None)):
            return f"remove it, or if this run is {method}, pass --method {method}"
        return "remove it, or if your own script reads it, pass --ignore config.unknown-key"

    def launcher(self, offered: Hardware) -> side_files.Launcher:
        """`trl` hands the keys that it does not know to its launcher."""
        file = self.file
        named = file.get(file.first("accelerate_config", "config_file"), str, "")
        if not named.value:
            launcher = side_files.default_launcher(file, offered)
        elif file.resolve(named.value).is_file():
            launcher = side_files.read_launcher(file, file.resolve(named.value))
        elif named.value in _BUILT_IN:
            library, stage = _BUILT_IN[named.value] or (None, 0)
            sharding = library and Sharding(library=named.to(cast(Any, library)), stage=stage)
            processes = named.to(1 if named.value == "single_gpu" else 8)
            launcher = side_files.Launcher(processes, sharding=sharding or None)
        else:
            detail = f"{named.key} is {named.value}, which is no file and none of TRL's own"
            fix = f"correct the path, or use one of: {', '.join(_BUILT_IN)}"
            file.side_problems[named.key] = file.fault(named.key, detail, fix)
            launcher = side_files.NO_LAUNCHER
        count = file.get(file.first("num_processes", "nproc_per_node"), Count, None)
        return launcher._replace(processes=count) if count.value else launcher

    def plan(self, hardware: Hardware, launcher: side_files.Launcher) -> RunPlan:
        script = self.source and self.source.file(f"trl/scripts/{self.method}.py")
        resumes = not script or b"resume_from_checkpoint" in script.read_bytes()
        return planning.read(self.file, hardware, launcher, self.method, self._fuses_loss, resumes)

    @property
    def _fuses_loss(self) -> bool:
        if self.source is None:
            return True
        trainer = self.source.file(f"trl/trainer/{self.method}_trainer.py")
        return trainer is not None and b"add_fused_lm_head(" in trainer.read_bytes()

    def faults(self, plan: RunPlan) -> Iterator[Finding]:
        file = self.file
        if file["load_in_4bit"] and file["load_in_8bit"]:
            detail = "load_in_4bit and load_in_8bit are both true"
            yield file.fault("load_in_8bit", detail, "keep one of them")
        if (bits := plan.quantization.bits).value and not plan.lora:
            detail = "quantized weights cannot be trained, and there is no adapter"
            yield file.fault(bits.key, detail, "set use_peft: true")
        if plan.precision.value == "float16" and arguments.trains_loaded_weights(plan):
            key, is_auto = file.first("dtype", "torch_dtype"), plan.weights_dtype == "auto"
            dtype = loaded_dtype(plan, self.model_config() if is_auto else {})
            yield from arguments.scaler_fault(plan, dtype, f"set {key}: float32", file.place(key))
        if plan.method == "reward" and plan.lora and file["lora_task_type"] != "SEQ_CLS":
            detail = (
                "a reward model's adapter needs lora_task_type SEQ_CLS, to train its score head"
            )
            yield file.fault("lora_task_type", detail, "set lora_task_type: SEQ_CLS")
        if plan.method == "grpo":
            known = plan.hardware.world_size if plan.gpus and plan.hardware.is_counted else None
            yield from group_faults(file, plan, "", known or (None if plan.gpus else 1))
        yield from arguments.faults(file, plan)

    @property
    def parts(self) -> list[str]:
        return [self.method, _LAUNCHER]

    @classmethod
    def all_parts(cls, source: Source) -> list[str]:
        return [*_COMMANDS, _LAUNCHER]

    @classmethod
    def read_keys(cls, source: Source, part: str) -> Keys:
        if part == _LAUNCHER:
            flags = (
                *_flags(source, "accelerate.commands.launch"),
                *_flags(source, "torch.distributed.run"),
            )
            return {name: Key(["any"]) for name in sorted({*flags, "env", "accelerate_config"})}
        script = f"trl.scripts.{part}"
        keys = keys_of(source, script, listed_classes(source, script, "dataclass_types"))
        return arguments.close_choices(keys) if "learning_rate" in keys else {}

    def launch(self, config: str, hardware: Hardware) -> Launch | None:
        if self.method not in _COMMANDS:
            return None
        return Launch(["trl", self.method, "--config", config])

    def arguments(self, config: str, flags: Mapping[str, Any]) -> list[str] | None:
        """What `trl` has accelerate start."""
        if self.method not in _COMMANDS:
            return None
        given = (f"--{key}={value}" for key, value in flags.items())
        return ["-m", f"trl.scripts.{self.method}", "--config", config, *given]


def _flags(source: Source, module: str) -> Iterator[str]:
    for node in ast.walk(source.tree(module)):
        match node:
            case ast.Call(func=ast.Attribute(attr="add_argument"), args=names):
                texts = (name.value for name in names if isinstance(name, ast.Constant))
                flags = (str(text) for text in texts if str(text).startswith("--"))
                yield from (flag[2:].replace("-", "_") for flag in flags)


TRAINER = Trl
