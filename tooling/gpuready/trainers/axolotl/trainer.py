"""axolotl: its keys, its command and its rehearsal."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from typing import Any

from gpuready.findings import Finding
from gpuready.observe.run import OUTPUTS
from gpuready.plan.hardware import Hardware
from gpuready.plan.run_plan import Method, RunPlan
from gpuready.trainers import side_files
from gpuready.trainers.axolotl import plan as planning
from gpuready.trainers.axolotl import rules
from gpuready.trainers.axolotl.rows import AxolotlRows
from gpuready.trainers.config_trainer import ConfigTrainer
from gpuready.trainers.schema import Key, Keys, keys_of, members
from gpuready.trainers.source import Source
from gpuready.trainers.trainer import Launch

_CORE = "config"
_SCHEMAS = ("axolotl.utils.schemas.config", "axolotl.utils.config.models.input.v0_4_1")
_OWN_SCHEDULERS = ["one_cycle", "rex", "log_sweep"]
_TRACKERS = (
    "wandb_", "mlflow_", "hf_mlflow_", "comet_", "trackio_", "swanlab_", "otel_", "lm_eval_",
    "use_wandb", "use_mlflow", "use_comet", "use_trackio", "use_swanlab", "use_otel",
)  # fmt: skip
_SEVERAL_PROCESSES = (
    "deepspeed", "deepcompile", "fsdp", "fsdp_config", "fsdp_version", "dp_shard_size",
    "dp_replicate_size", "context_parallel_size", "sequence_parallel_degree", "use_ray", "ddp",
    "tensor_parallel_size", "expert_parallel_size", "fp32_norms",
    "fp8_enable_fsdp_float8_all_gather",
)  # fmt: skip
_REAL_WEIGHTS = (
    "lora_model_dir", "gptq", "model_quantization_config", "model_quantization_config_kwargs",
    "use_kernels", "loss_watchdog_threshold", "early_stopping_patience", "do_bench_eval",
)  # fmt: skip
_ONLY_ON_GPU = (
    "tf32", "fp8", "fp8_config", "bfloat16", "float16", "torch_compile", "sdpa_varlen",
    "torch_compile_options", "activation_offloading", "layer_offloading", "batch_flattening",
    "flash_attn_cross_entropy", "flash_attn_fuse_mlp", "fused_attn_kernel", "tiled_mlp",
    "gemma4_hybrid_attn_impl", "quantize_moe_experts", "experts_implementation", "qat",
    "plugins",
)  # fmt: skip


class Axolotl(ConfigTrainer):
    name = title = package = program = "axolotl"
    signs = ("base_model", "sequence_len")
    template_keys = ("chat_template", "chat_template_jinja", "datasets")
    token_keys = ("tokens", "special_tokens")
    cache_keys = ("dataset_prepared_path",)
    row_rules = AxolotlRows
    drops_unknown_keys = checks_types = True
    model_key = "base_model"
    revision_keys = ("revision_of_model", "model_revision")

    @property
    def method(self) -> Method:
        return planning.method(self.file)

    @property
    def tokenizer_name(self) -> str | None:
        return self.file.get("tokenizer_config", str, None).value

    def launcher(self, offered: Hardware) -> side_files.Launcher:
        return side_files.default_launcher(self.file, offered)

    def plan(self, hardware: Hardware, launcher: side_files.Launcher) -> RunPlan:
        is_known = not self.source or str(self.source.version) == self.known.version
        return planning.read(self.file, hardware, launcher, is_known)

    def faults(self, plan: RunPlan) -> Iterator[Finding]:
        return rules.faults(self.file, plan)

    def newer_faults(self, plan: RunPlan) -> Iterator[Finding]:
        return rules.newer_faults(self.file, plan)

    def model_faults(self, plan: RunPlan) -> Iterator[Finding]:
        model_type = str(self.model.config.get("model_type"))
        return rules.token_faults(self.file, plan, model_type, self.tokenizer)

    def remedy_for_key(self, key: str) -> str:
        plugins = (part for part, keys in self.known.parts.items() if part != _CORE and key in keys)
        plugin = next(plugins, None)
        return f"add the {plugin} plugin to plugins, or remove it" if plugin else "remove it"

    @property
    def parts(self) -> list[str]:
        return [_CORE, *planning.plugins(self.file)]

    @classmethod
    def all_parts(cls, source: Source) -> list[str]:
        folder = source.file("axolotl/integrations")
        plugins = (
            sorted(path.parent.name for path in folder.glob("*/__init__.py")) if folder else []
        )
        return [_CORE, *plugins]

    @classmethod
    def read_keys(cls, source: Source, part: str) -> Keys:
        if part != _CORE:
            return _plugin_keys(source, part)
        schemas = (keys_of(source, module, ["AxolotlInputConfig"]) for module in _SCHEMAS)
        keys = next(filter(None, schemas), {})
        # These are any text to axolotl, which hands them to transformers.
        optimizers = members(source, "transformers.training_args", "OptimizerNames")
        schedulers = members(source, "transformers.trainer_utils", "SchedulerType")
        if keys and optimizers and schedulers:
            keys["optimizer"] = Key(choices=sorted({*keys["optimizer"].choices, *optimizers}))
            keys["lr_scheduler"] = Key(choices=schedulers + _OWN_SCHEDULERS)
        return keys

    def launch(self, config: str, hardware: Hardware) -> Launch:
        return Launch(["axolotl", "train", config])

    def arguments(self, config: str, flags: Mapping[str, Any]) -> list[str]:
        """What `axolotl train` has accelerate start."""
        return ["-m", "axolotl.cli.train", config, *(f"--{k}={v!r}" for k, v in flags.items())]

    def turned_off(self, plan: RunPlan) -> dict[str, Any]:
        trackers = (key for key in self.file.values if key.startswith(_TRACKERS))
        off: dict[str, Any] = dict.fromkeys((*_SEVERAL_PROCESSES, *_REAL_WEIGHTS, *trackers))
        if plan.hardware.is_elsewhere:
            off |= dict.fromkeys((*_ONLY_ON_GPU, *planning.ATTENTION_FLAGS))
            off |= dict.fromkeys(("bf16", "fp16", *planning.LORA_KERNELS), False)
            if plan.attention.value not in (None, "eager"):
                off["attn_implementation"] = "sdpa"
        elif (plugins := planning.plugins(self.file)).keys() & {"swanlab", "lm_eval"}:
            off["plugins"] = [
                s.value for n, s in plugins.items() if n not in ("swanlab", "lm_eval")
            ]
        return off

    def redirected(self, plan: RunPlan) -> dict[str, Any]:
        return super().redirected(plan) | {"dataset_prepared_path": f"{OUTPUTS}/prepared"}


def _plugin_keys(source: Source, plugin: str) -> Keys:
    """A plugin's `get_input_args` returns the dotted name of its arguments' class."""
    for file in ("", ".plugin", ".plugins"):
        for node in ast.walk(source.tree(f"axolotl.integrations.{plugin}{file}")):
            match node:
                case ast.FunctionDef(
                    name="get_input_args", body=[*_, ast.Return(ast.Constant(str(dotted)))]
                ):
                    module, _, name = dotted.rpartition(".")
                    return keys_of(source, module, [name])
    return {}


TRAINER = Axolotl
