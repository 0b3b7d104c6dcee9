"""Settings that the trainers share, and the packages and GPUs that they need."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from gpuready.machine.gpu import Pair
from gpuready.plan.run_plan import Need, RunPlan, Setting

if TYPE_CHECKING:
    from gpuready.trainers.config_file import ConfigFile

_AMPERE, _HOPPER = (8, 0), (9, 0)
# transformers fetches a kernel from the Hub through `kernels` when the package is missing.
_ATTENTION: dict[str, tuple[str, tuple[str, ...], Pair | None]] = {
    "flash_attention_2": ("flash attention 2", ("flash-attn", "kernels"), _AMPERE),
    "flash_attention_3": ("flash attention 3", ("kernels", "flash-attn-3"), _HOPPER),
    "xformers": ("xformers attention", ("xformers",), None),
    "sage": ("SageAttention", ("sageattention",), _AMPERE),
    "fp8": ("fp8 attention", ("torchao",), _HOPPER),
}
# By how the optimizer's name begins.
_OPTIMIZERS = {
    "adamw_torch_4bit": "torchao", "adamw_torch_8bit": "torchao", "ao_": "torchao",
    "galore": "galore-torch", "q_galore": "q-galore-torch", "apollo": "apollo-torch",
    "lomo": "lomo-optim", "adalomo": "lomo-optim", "schedule_free": "schedulefree",
    "grokadamw": "grokadamw", "optimi_": "torch-optimi", "stable_adamw": "torch-optimi",
    "came_": "came-pytorch",
}  # fmt: skip
_TRACKERS = {
    "wandb": ("wandb",), "tensorboard": ("tensorboard", "tensorboardx"), "trackio": ("trackio",),
    "mlflow": ("mlflow", "mlflow-skinny"), "swanlab": ("swanlab",), "comet_ml": ("comet-ml",),
    "clearml": ("clearml",), "dvclive": ("dvclive",),
}  # fmt: skip


def shared_needs(file: ConfigFile, plan: RunPlan) -> Iterator[Need]:
    optimizer = plan.optimizer
    for start, package in _OPTIMIZERS.items():
        if optimizer.value.startswith(start):
            way_out = f"set {optimizer.key}: adamw_torch"
            yield Need(
                setting=optimizer, name=optimizer.value, way_out=way_out, packages=(package,)
            )
    if plan.sharding and (library := plan.sharding.library).value == "deepspeed":
        way_out = f"do without {library.key}"
        yield Need(setting=library, name="DeepSpeed", way_out=way_out, packages=("deepspeed",))
    for key, capability in (("tf32", _AMPERE), ("fp8", (8, 9))):
        if file[key] is True:
            way_out = f"set {key}: false"
            yield Need(setting=file.flag(key), name=key, way_out=way_out, capability=capability)


def attention_needs(attention: Setting[str | None], sdpa: str) -> Iterator[Need]:
    kind = attention.value or ""
    known = _ATTENTION.get(kind)
    if "/" in kind:
        least = _HOPPER if "vllm-flash-attn3" in kind else _AMPERE if "flash" in kind else None
        known = f"the kernel {kind}", ("kernels",), least
    if known:
        name, packages, capability = known
        yield Need(
            setting=attention,
            name=name,
            way_out=f"set {sdpa}",
            packages=packages,
            capability=capability,
        )


def switch_needs(file: ConfigFile, packages: Mapping[str, str]) -> Iterator[Need]:
    """For keys that each turn on one package."""
    for key, package in packages.items():
        if file.values.get(key):  # what it needs is not all that it does, so it stays unread
            setting = Setting(True, key, file.place(key), is_default=False)
            yield Need(setting=setting, name=key, way_out=f"remove {key}", packages=(package,))


def tracker_needs(file: ConfigFile) -> Iterator[Need]:
    named = file["report_to"]
    for tracker in named if isinstance(named, list) else [named]:
        yield from tracker_need(file.setting("report_to", str(tracker)))


def tracker_need(tracker: Setting[str]) -> Iterator[Need]:
    if packages := _TRACKERS.get(tracker.value):
        way_out = f"set {tracker.key}: none"
        yield Need(
            setting=tracker,
            name=f"logging to {tracker.value}",
            way_out=way_out,
            packages=packages,
            logs_in=tracker.value == "wandb",
        )
