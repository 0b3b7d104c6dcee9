"""One process on this device stands for the run's many, and does without what only they can do."""

from __future__ import annotations

from typing import Any

from gpuready.workers.observer.record import do_without, settings, wrap

# Each argument with the value that turns it off.
_ALWAYS_OFF = {
    "deepspeed": None, "fsdp": None, "fsdp_config": None, "parallelism_config": None,
    "use_vllm": False, "precompute_ref_log_probs": False, "torch_compile": False,
    "torch_compile_backend": None, "torch_compile_mode": None,
}  # fmt: skip
_OFF_ON_A_CPU = {
    "bf16": False, "fp16": False, "tf32": None, "bf16_full_eval": False, "fp16_full_eval": False,
    "use_liger_kernel": False, "activation_offloading": False, "ddp_backend": None,
}  # fmt: skip


def patch_arguments(module: Any) -> None:
    @wrap(module.TrainingArguments, "__post_init__")
    def _(check: Any, arguments: Any) -> None:
        off = _ALWAYS_OFF | (_OFF_ON_A_CPU if settings["stands_in"] else {})
        for name in (name for name in off if vars(arguments).get(name)):
            do_without(name)
            setattr(arguments, name, off[name])
        if settings["stands_in"]:
            arguments.use_cpu = True
            _replace_optimizer(arguments)
        arguments.report_to = "none"
        check(arguments)


def _replace_optimizer(arguments: Any) -> None:
    """If its package is only on the GPU machine."""
    import importlib.util

    name = str(getattr(arguments.optim, "value", arguments.optim))
    if "bit" in name and "torch" not in name and not importlib.util.find_spec("bitsandbytes"):
        do_without(name)
        arguments.optim = "adamw_torch"


def fake_other_ranks(distributed: Any) -> None:
    """torch's `fake` backend answers every collective at once, so this is rank 0 of them all."""
    if settings["world_size"] == 1 or not distributed.is_available():
        return

    @wrap(distributed, "init_process_group")
    def _(start: Any, *_: Any, **__: Any) -> None:
        from torch.serialization import register_package
        from torch.testing._internal.distributed.fake_pg import FakeStore

        if settings["stands_in"]:  # each rank loads its checkpoint to its own device, here cpu:0
            register_package(0, lambda _: None, lambda data, at: data if at == "cpu:0" else None)
        start("fake", store=FakeStore(), rank=0, world_size=settings["world_size"])


def keep_gradients(module: Any) -> None:
    """DDP still finds unused and twice-used weights, but cannot sum over the fake ranks."""
    if settings["world_size"] == 1:
        return

    @wrap(module.DistributedDataParallel, "__init__")
    def _(wrap_model: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

        wrap_model(model, *args, **kwargs)
        model.register_comm_hook(None, noop_hook)
