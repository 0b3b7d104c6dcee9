"""LLaMA-Factory: its keys, its command and its rehearsal."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

from gpuready.findings import Finding
from gpuready.plan.hardware import Hardware
from gpuready.plan.run_plan import Method, RunPlan
from gpuready.trainers import arguments, side_files
from gpuready.trainers.llamafactory import plan as planning
from gpuready.trainers.llamafactory import rules
from gpuready.trainers.llamafactory.rows import FactoryRows
from gpuready.trainers.schema import Keys, keys_of, listed_classes
from gpuready.trainers.source import Source
from gpuready.trainers.trainer import Launch, Trainer

if TYPE_CHECKING:
    from gpuready.model.files import ModelFiles
    from gpuready.model.tokenizer import Tokenizer

_PARSER, _V1_PARSER = "llamafactory.hparams.parser", "llamafactory.v1.config.arg_parser"
_V1_CLASSES = ("ModelArguments", "DataArguments", "TrainingArguments", "SampleArguments")
_V1_COMMANDS = {"dpo": "dpo", "reward": "rm"}
_NOT_IN_A_TRIAL = (
    "cache_dir", "hf_hub_token", "tokenized_path", "use_swanlab", "early_stopping_steps",
    "predict_with_generate", "preprocessing_num_workers", "enable_torch_profiler", "export_dir",
)  # fmt: skip


class LlamaFactory(Trainer):
    name = "llamafactory"
    row_rules = FactoryRows
    rejects_repeated_keys = True
    several_processes = (*arguments.SEVERAL_PROCESSES, "ray_num_workers", "use_hyper_parallel")
    real_weights = (
        "adapter_name_or_path", "ref_model", "ref_model_adapters", "use_llama_pro", "use_kt",
        "freeze_trainable_layers", "use_unsloth",
    )  # fmt: skip
    path_keys = ("new_special_tokens_config",)
    only_on_gpu = (
        "enable_liger_kernel", "use_unsloth_gc", "pure_bf16", "fp8", "use_v1_kernels",
        "torch_compile", "fp8_enable_fsdp_float8_all_gather",
    )  # fmt: skip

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
            return cast(Method, self.named_method or "sft")
        return planning.method(self.file)

    def read(self, hardware: Hardware, launcher: side_files.Launcher) -> RunPlan:
        return (planning.read_v1 if self.is_v1 else planning.read)(self.file, hardware, self.method)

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

    def model_faults(
        self, plan: RunPlan, model: ModelFiles, tokenizer: Tokenizer
    ) -> Iterator[Finding]:
        return rules.quantized_model_faults(self.file, plan, model.config)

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

    def trial_launch(self, config: str) -> Launch | None:
        return None if self.is_v1 else Launch(["-m", "llamafactory.cli", "train", config])

    def trial_changes(self, plan: RunPlan, on_gpu: bool) -> dict[str, Any]:
        changes = arguments.trial_changes(plan, on_gpu) | dict.fromkeys(_NOT_IN_A_TRIAL)
        return changes if on_gpu else changes | {"flash_attn": None}


TRAINER = LlamaFactory
