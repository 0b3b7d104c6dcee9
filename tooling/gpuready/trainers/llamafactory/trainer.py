"""LLaMA-Factory: its keys, its command and its rehearsal."""

from __future__ import annotations

import ast
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from gpuready.findings import Finding
from gpuready.plan.hardware import Hardware
from gpuready.plan.run_plan import Method, RunPlan
from gpuready.trainers import arguments, side_files
from gpuready.trainers.config_trainer import ConfigTrainer
from gpuready.trainers.keys import Misfit
from gpuready.trainers.llamafactory import plan as planning
from gpuready.trainers.llamafactory import rules
from gpuready.trainers.llamafactory.rows import INFO, FactoryRows
from gpuready.trainers.schema import Keys, keys_of, listed_classes
from gpuready.trainers.source import Source
from gpuready.trainers.trainer import NAME_ANOTHER, Launch

_PARSER, _V1_PARSER = "llamafactory.hparams.parser", "llamafactory.v1.config.arg_parser"
_V1_CLASSES = ("ModelArguments", "DataArguments", "TrainingArguments", "SampleArguments")
_V1_COMMANDS = {"dpo": "dpo", "reward": "rm"}
# They need the real weights, other processes or a tracker.
_NOT_REHEARSED = (
    "adapter_name_or_path", "ref_model_adapters", "early_stopping_steps", "use_kt", "use_unsloth",
    "use_hyper_parallel", "use_swanlab",
)  # fmt: skip
_ONLY_ON_GPU = (
    "enable_liger_kernel", "use_unsloth_gc", "pure_bf16", "fp8", "use_v1_kernels",
    "fp8_enable_fsdp_float8_all_gather",
)  # fmt: skip
_SCHEDULE = {"learning_rate", "num_train_epochs", "max_steps", "per_device_train_batch_size"}


class LlamaFactory(ConfigTrainer):
    name = package = "llamafactory"
    title, program = FactoryRows.title, "llamafactory-cli"
    signs = ("stage", "finetuning_type", "template", "cutoff_len", "peft_config", "train_dataset")
    template_keys = ("template",)
    token_keys = ("add_tokens", "add_special_tokens", "resize_vocab")
    cache_keys = ("tokenized_path",)
    row_rules = FactoryRows
    rejects_repeated_keys = True

    @property
    def drops_unknown_keys(self) -> bool:  # type: ignore[override]
        return rules.is_enabled("ALLOW_EXTRA_KEYS" if self.is_v1 else "ALLOW_EXTRA_ARGS")

    @property
    def model_key(self) -> str:  # type: ignore[override]
        return "model" if self.is_v1 else "model_name_or_path"

    @property
    def is_v1(self) -> bool:
        return planning.is_v1(self.file)

    @property
    def method(self) -> Method:
        if self.is_v1:  # its command says
            return cast(Method, self.project.named_method or "sft")
        return planning.method(self.file)

    def plan(self, hardware: Hardware, launcher: side_files.Launcher) -> RunPlan:
        if self.is_v1:
            return planning.read_v1(self.file, hardware, self.method)
        has_flash_attn = bool(self.source and "flash-attn" in self.source.environment.packages)
        return planning.read(self.file, hardware, self.method, self.model_config, has_flash_attn)

    def not_training(self) -> tuple[str, str] | None:
        values = self.file.values
        adapter = values.get("peft_config")
        if values.get("train_dataset"):
            return None
        if values.get("do_train"):
            if values.get("tokenized_path") and not _SCHEDULE & values.keys():
                what = "only tokenizes data: it has tokenized_path, and no training settings"
                return what, NAME_ANOTHER
            return None
        if "export_dir" in values or (isinstance(adapter, dict) and "export_dir" in adapter):
            use = "export"
        elif values.get("do_predict") or (values.get("do_eval") and "dataset" not in values):
            use = "evaluation"
        elif "dataset" in values:
            return "trains nothing without do_train", "set do_train: true"
        else:
            use = "inference"
        return f"is for LLaMA-Factory's {use}, and trains nothing", NAME_ANOTHER

    def faults(self, plan: RunPlan) -> Iterator[Finding]:
        if self.file.path.suffix not in (".yaml", ".yml", ".json"):
            detail = "LLaMA-Factory knows a config by the ending of its name"
            yield self.file.fault(self.model_key, detail, "rename it to end in .yaml")
        for key, value in self.file.values.items():
            if isinstance(value, str) and "${" in value:
                detail = f"{key} holds {value!r:.60}, and LLaMA-Factory does not expand ${{...}}"
                yield self.file.fault(key, detail, "write the value out")
        if not self.is_v1:
            yield from rules.faults(self.file, plan)

    def newer_faults(self, plan: RunPlan) -> Iterator[Finding]:
        if self.file.path.suffix == ".json" and not self.is_v1:
            detail = "its parser crashes on a config in JSON"
            yield self.file.fault(self.model_key, detail, "rename it to end in .yaml")

    def effect_of_value(self, misfit: Misfit) -> tuple[str, str | None] | None:
        if misfit.key != "quantization_method":
            return super().effect_of_value(misfit)
        if not self.file["quantization_bit"]:
            return None
        effect = f"has no quantization_method {misfit.value!r:.60}, and silently trains unquantized"
        return (
            effect,
            "set quantization_method: bnb" if misfit.value == "bitsandbytes" else misfit.fix,
        )

    def model_faults(self, plan: RunPlan) -> Iterator[Finding]:
        return rules.quantized_model_faults(self.file, plan, self.model.config)

    def paths(self) -> tuple[list[Path], list[Path]]:
        reads, writes = super().paths()
        return [*reads, Path(str(self.file.values.get("dataset_dir") or "data"), INFO)], writes

    def judge_output(self, plan: RunPlan) -> Finding | None:
        return None if self.is_v1 else rules.judge_output(self.file, plan)

    def enforced_versions(self) -> list[str]:
        if self.source is None or rules.is_enabled("DISABLE_VERSION_CHECK"):
            return []
        functions = self.source.tree("llamafactory.extras.misc").body
        return [
            call.args[0].value
            for node in functions
            if isinstance(node, ast.FunctionDef) and node.name == "check_dependencies"
            for line in node.body
            if isinstance(line, ast.Expr) and isinstance(call := line.value, ast.Call)
            if isinstance(call.args[0], ast.Constant) and isinstance(call.args[0].value, str)
        ]

    @property
    def parts(self) -> list[str]:
        return ["v1" if self.is_v1 else "train"]

    @classmethod
    def all_parts(cls, source: Source) -> list[str]:
        return ["train", "v1"]

    @classmethod
    def read_keys(cls, source: Source, part: str) -> Keys:
        if part == "v1":
            return keys_of(source, _V1_PARSER, _V1_CLASSES)
        keys = keys_of(source, _PARSER, listed_classes(source, _PARSER, "_TRAIN_ARGS"))
        return arguments.close_choices(keys) if "learning_rate" in keys else {}

    def launch(self, config: str, hardware: Hardware) -> Launch:
        if self.is_v1:
            command = _V1_COMMANDS.get(self.method, "sft")
            return Launch(["llamafactory-cli", command, config], {"USE_V1": "1"})
        alone = self.file["deepspeed"] and len(hardware.gpus) == 1
        return Launch(
            ["llamafactory-cli", "train", config], {"FORCE_TORCHRUN": "1"} if alone else {}
        )

    def arguments(self, config: str, flags: Mapping[str, Any]) -> list[str] | None:
        given = (f"{key}={json.dumps(value)}" for key, value in flags.items())
        return None if self.is_v1 else ["-m", "llamafactory.cli", "train", config, *given]

    def turned_off(self, plan: RunPlan) -> dict[str, Any]:
        off = dict.fromkeys(_NOT_REHEARSED)
        if plan.hardware.is_elsewhere:
            off |= dict.fromkeys(_ONLY_ON_GPU)
            if not (self.source and "bitsandbytes" in self.source.environment.packages):
                off["quantization_bit"] = None
        return off

    def redirected(self, plan: RunPlan) -> dict[str, Any]:
        """It reads a tokenized_path that is there, and writes one that is not."""
        tokenized = self.file.values.get("tokenized_path")
        is_new = tokenized and not self.file.resolve(str(tokenized)).exists()
        caches = {"cache_dir": None} | ({"tokenized_path": None} if is_new else {})
        return super().redirected(plan) | caches


TRAINER = LlamaFactory
