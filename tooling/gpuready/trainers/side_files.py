"""DeepSpeed, FSDP and accelerate settings, which all three trainers take alike."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from gpuready.base import textfile
from gpuready.base.commands import short_path
from gpuready.findings import Finding, Place, failed
from gpuready.plan.hardware import Hardware
from gpuready.plan.run_plan import Remedy, RunPlan, Setting, Sharding
from gpuready.recipe import document
from gpuready.trainers.config_file import ConfigFile, Count

# By name in FSDP1, by number in old accelerate files, and as FSDP2's reshard_after_forward.
_FSDP_STAGES = {"shard_grad_op": 2, "2": 2, "false": 2, "no_shard": 0, "3": 0}
_DEFAULT_BUCKET = 500_000_000
_GATHERS = (
    "stage3_gather_16bit_weights_on_model_save", "gather_16bit_weights_on_model_save",
    "stage3_gather_fp16_weights_on_model_save",
)  # fmt: skip


def read_mapping(file: ConfigFile, key: str) -> dict[str, Any]:
    """A key that holds a mapping, or the path of one in JSON. Empty, and noted, if unreadable."""
    value = file[key]
    if not isinstance(value, str) or not value:
        return value if isinstance(value, dict) else {}
    try:
        is_inline = value.startswith("{")
        text = value if is_inline else textfile.read_text(file.resolve(value), only_utf8=True)
        content = json.loads(text)
    except textfile.NotText as error:
        detail, fix = error.message, error.remedy
    except OSError:
        detail = f"{key} names {value}, and there is no such file in {Path.cwd()}"
        fix = "correct the path, or work from the folder where it starts"
    except (ValueError, RecursionError) as error:
        detail, fix = f"{value:.80} is not valid JSON: {error}", "correct it there"
    else:
        if isinstance(content, dict):
            return content
        detail, fix = f"{value:.80} holds no JSON object", "name a config"
    file.side_problems[key] = file.fault(key, detail, fix)
    return {}


def _at(values: Any, *path: str) -> Any:
    for part in path:
        values = values.get(part) if isinstance(values, dict) else None
    return values


def _is_offloaded(device: object) -> bool:
    return device in ("cpu", "nvme")


def deepspeed(file: ConfigFile, key: str) -> Sharding | None:
    if not file[key]:
        return None
    zero = read_mapping(file, key).get("zero_optimization")
    stage = _at(zero, "stage")
    bucket = _at(zero, "reduce_bucket_size") or _DEFAULT_BUCKET
    bucket = int(bucket) if isinstance(bucket, float) and math.isfinite(bucket) else bucket
    gathers = stage != 3 or any(_at(zero, name) is True for name in _GATHERS)  # "auto" is false
    gather = f'set "{_GATHERS[0]}": true in the DeepSpeed config\'s zero_optimization'
    return Sharding(
        library=file.setting(key, "deepspeed"),
        stage=stage if stage in (1, 2, 3) else 0,
        offloads_optimizer=_is_offloaded(_at(zero, "offload_optimizer", "device")),
        offloads_weights=stage == 3 and _is_offloaded(_at(zero, "offload_param", "device")),
        bucket=bucket if type(bucket) is int else None,
        saves_parts=None if gathers else Remedy(gather, file.place(key)),
    )


def launched_deepspeed(
    file: ConfigFile, section: str, named: Setting[None], gather: Remedy
) -> Sharding:
    """From accelerate's options, which are in that section."""
    stage = file.get(f"{section}.zero_stage", int, 2).value
    gathers = stage < 3 or file.flag(f"{section}.zero3_save_16bit_model").value
    return deepspeed(file, f"{section}.deepspeed_config_file") or Sharding(
        library=named.to("deepspeed"),
        stage=stage,
        bucket=_DEFAULT_BUCKET,
        saves_parts=None if gathers else gather,
        offloads_optimizer=_is_offloaded(file[f"{section}.offload_optimizer_device"]),
        offloads_weights=_is_offloaded(file[f"{section}.offload_param_device"]),
    )


def deepspeed_faults(file: ConfigFile, key: str, plan: RunPlan) -> Iterator[Finding]:
    """transformers fills in each "auto", and refuses a value that differs from its own."""
    config, batch, steps = (
        read_mapping(file, key),
        plan.batch_size,
        plan.gradient_accumulation_steps,
    )
    wanted: dict[str, object] = {
        "train_micro_batch_size_per_gpu": batch.value,
        "gradient_accumulation_steps": steps.value,
        "gradient_clipping": file.get("max_grad_norm", float, 1.0).value,
        "optimizer.params.lr": plan.learning_rate.value,
    }
    if plan.gpus:
        wanted["train_batch_size"] = batch.value * steps.value * plan.hardware.world_size
    if plan.gpus or not plan.precision.is_default:
        wanted["bf16.enabled"] = plan.precision.value == "bfloat16"
        wanted["fp16.enabled"] = plan.precision.value == "float16"
    for name, ours in wanted.items():
        if (theirs := _at(config, *name.split("."))) not in (None, "auto", ours):
            detail = (
                f"DeepSpeed's {name} is {json.dumps(theirs)}, and the run's is {json.dumps(ours)}"
            )
            yield file.fault(key, detail, f'set {name} to "auto" in the DeepSpeed config')


def fsdp_options(values: Any) -> dict[str, Any]:
    pairs = values.items() if isinstance(values, dict) else ()
    return {name.removeprefix("fsdp_"): value for name, value in pairs}


def fsdp(setting: Setting[object], options: Mapping[str, Any], words: Any = ()) -> Sharding:
    """`words` is the older `fsdp:` key, such as "full_shard offload"."""
    words = words.split() if isinstance(words, str) else words if isinstance(words, list) else []
    strategies = (*words, options.get("sharding_strategy"), options.get("reshard_after_forward"))
    offloads = bool(
        options.get("offload_params") or options.get("cpu_offload") or "offload" in words
    )
    return Sharding(
        library=setting.to("fsdp"),
        stage=min(_FSDP_STAGES.get(str(name).lower(), 3) for name in strategies),
        offloads_optimizer=offloads,
        offloads_weights=offloads,
        is_flat=str(options.get("version")) != "2",
        loads_whole=str(options.get("cpu_ram_efficient_loading")).lower() != "true",
    )


def with_state_dict(
    sharding: Sharding, file: ConfigFile, kind: object, prefix: str = ""
) -> Sharding:
    """For FSDP, whose state dict is whole or in parts."""
    key = f"{prefix}state_dict_type"
    key = next((k for k in (key, f"fsdp_{key}") if file[f"fsdp_config.{k}"]), key)
    remedy = Remedy(f"set {key}: FULL_STATE_DICT in fsdp_config", file.place(f"fsdp_config.{key}"))
    return replace(sharding, saves_parts=remedy if kind == "SHARDED_STATE_DICT" else None)


class Launcher(NamedTuple):
    """What an accelerate config says."""

    processes: Setting[int | None]  # on all nodes
    nodes: int = 1
    sharding: Sharding | None = None
    checkpoints_activations: bool = False

    def use(self, offered: Hardware) -> Hardware:
        """Without a number, a process starts on every GPU."""
        if offered.cluster:
            return offered.first(offered.cluster.processes)
        if self.processes.value and offered.gpus:
            return offered.spread(max(self.processes.value // self.nodes, 1), self.nodes)
        return offered

    def faults(self, hardware: Hardware) -> Iterator[Finding]:
        asked, present = hardware.processes, len(hardware.gpus)
        if self.processes.value and 0 < present < asked:
            key = self.processes.key
            detail = f"{key} starts {asked} processes on a machine with GPUs for {present}"
            fix = f"set num_processes: {present * self.nodes}"
            yield failed("config.bad-value", detail, fix, self.processes.where)


NO_LAUNCHER = Launcher(Setting(None, "num_processes"))


def hub_home() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    return Path(os.environ.get("HF_HOME", cache)).expanduser()


def default_launcher(file: ConfigFile, offered: Hardware) -> Launcher:
    """The one that `accelerate config` saved. It is this machine's, and no other's."""
    path = hub_home() / "accelerate/default_config.yaml"
    return read_launcher(file, path) if offered.driver and path.is_file() else NO_LAUNCHER


def read_launcher(file: ConfigFile, path: Path) -> Launcher:
    """Its problems are noted with those of `file`."""
    try:
        content = document.read(path, only_utf8=True)
        if not isinstance(content.value, dict):
            raise document.Unreadable("it has no `key: value` lines", "name an accelerate config")
    except document.Unreadable as error:
        where = [Place.of(path, error.line)]
        file.side_problems[str(path)] = failed("config.syntax", error.detail, error.fix, where)
        return NO_LAUNCHER
    side = ConfigFile(path, content)
    kind, options = side["distributed_type"], fsdp_options(side["fsdp_config"])
    named = Setting(None, short_path(path), side.place("distributed_type"), is_default=False)
    sharding = None
    if kind == "FSDP":
        by_default = {"cpu_ram_efficient_loading": True}
        usual = "SHARDED_STATE_DICT" if str(options.get("version")) == "2" else None
        state_dict = options.get("state_dict_type", usual)
        sharding = with_state_dict(fsdp(named, by_default | options), side, state_dict, "fsdp_")
    elif kind == "DEEPSPEED":
        place = side.place("deepspeed_config.zero3_save_16bit_model")
        gather = Remedy("set zero3_save_16bit_model: true in deepspeed_config", place)
        sharding = launched_deepspeed(side, "deepspeed_config", named, gather)
    processes = side.get("num_processes", Count, None)
    launcher = Launcher(
        processes if kind not in ("NO", False) else processes.to(1),
        side.get("num_machines", Count, 1).value,
        sharding,
        kind == "FSDP" and bool(options.get("activation_checkpointing")),
    )
    file.side_problems |= {
        f"{path}: {key}": problem for key, problem in (side.problems | side.side_problems).items()
    }
    return launcher
