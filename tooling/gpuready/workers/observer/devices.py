"""One process on this device stands for the run's many, and does without what only they can do."""

from __future__ import annotations

import importlib.util
import itertools
from typing import Any

from gpuready.workers.observer import script
from gpuready.workers.observer.record import do_without, settings, world_size, wrap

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


_PRECISIONS = ("bf16", "fp16")
_TRACKERS = "transformers.integrations.integration_utils"


def patch_arguments(module: Any) -> None:
    @wrap(module.TrainingArguments, "__post_init__")
    def _(check: Any, arguments: Any) -> None:
        script.mark("arguments")
        off = _ALWAYS_OFF | (_OFF_ON_A_CPU if settings["stands_in"] else {})
        given = {name: vars(arguments).get(name) for name in (*off, "optim", "report_to")}
        # TRL makes its own arguments of those that it is given, and so of ours.
        if not vars(arguments).get("use_cpu") or "optim" not in script.values:
            script.values.update(given)
        if given.get("bf16") and given.get("fp16"):
            check(arguments)  # which refuses that
        for name in (name for name in off if given[name]):
            do_without(name)
            setattr(arguments, name, off[name])
        if settings["stands_in"]:
            arguments.use_cpu = True
            _replace_optimizer(arguments)
        check(arguments)
        # A name that is no tracker's stays, for the trainer to refuse.
        known = ("all", *importlib.import_module(_TRACKERS).INTEGRATION_TO_CALLBACK)
        arguments.report_to = [name for name in arguments.report_to or () if name not in known]
        if settings["card"]:  # a script may choose its weights' type by them
            vars(arguments).update({name: given[name] for name in _PRECISIONS})


def turn_off_half_precision(arguments: Any) -> None:
    if settings["card"] and arguments is not None:
        script.values.update({name: getattr(arguments, name) for name in _PRECISIONS})
        vars(arguments).update(dict.fromkeys(_PRECISIONS, False))


def patch_accelerator(module: Any) -> None:
    @wrap(module.Accelerator, "__init__")
    def _(start: Any, accelerator: Any, *args: Any, **kwargs: Any) -> None:
        if script.is_users(script.caller()):
            script.mark("arguments")
            if (precision := kwargs.get("mixed_precision")) in _PRECISIONS:
                script.values |= {precision: True, "has_scaler": precision == "fp16"}
            for name in ("deepspeed_plugin", "fsdp_plugin"):
                if kwargs.pop(name, None) and world_size() > 1:
                    script.values["unmodelled"] = [*script.values.get("unmodelled", []), name]
                    do_without(name)
            kwargs.pop("log_with", None)
            if settings["stands_in"]:
                kwargs |= {"mixed_precision": "no", "cpu": True}
        start(accelerator, *args, **kwargs)


def unpack_once(module: Any) -> None:
    """bitsandbytes' CPU kernels are slow, and some repack a layer so that it cannot train."""
    if not settings["stands_in"]:
        return

    @wrap(module.Linear4bit, "forward")
    def _(forward: Any, layer: Any, x: Any) -> Any:
        from bitsandbytes.functional import dequantize_4bit

        if (state := getattr(layer.weight, "quant_state", None)) is None:
            return forward(layer, x)
        if "unpacked" not in vars(state):
            state.unpacked = dequantize_4bit(layer.weight.data, state)
        bias = None if layer.bias is None else layer.bias.to(x.dtype)
        return module.torch.nn.functional.linear(x, state.unpacked.to(x.dtype), bias)


def widen(model: Any) -> None:
    """Most CPUs are very slow in half precision."""
    tensors = itertools.chain(model.parameters(), model.buffers()) if settings["stands_in"] else ()
    for tensor in tensors:
        if tensor.is_floating_point() and not hasattr(tensor, "quant_state"):
            tensor.data = tensor.data.float()


def _replace_optimizer(arguments: Any) -> None:
    """If its package is only on the GPU machine."""
    name = str(getattr(arguments.optim, "value", arguments.optim))
    if "bit" in name and "torch" not in name and not importlib.util.find_spec("bitsandbytes"):
        do_without(name)
        arguments.optim = "adamw_torch"


def fake_other_ranks(distributed: Any) -> None:
    """torch's `fake` backend answers every collective at once, so this is rank 0 of them all.

    Even for a lone rank, NCCL would connect to a port of its own, which the sandbox refuses.
    """
    if not distributed.is_available():
        return

    @wrap(distributed, "init_process_group")
    def _(start: Any, *args: Any, **kwargs: Any) -> None:
        from torch.serialization import register_package
        from torch.testing._internal.distributed.fake_pg import FakeStore

        if settings["stands_in"]:  # each rank loads its checkpoint to its own device, here cpu:0
            register_package(0, lambda _: None, lambda data, at: data if at == "cpu:0" else None)
        start("fake", store=FakeStore(), rank=0, world_size=world_size())

    @wrap(distributed, "reduce_scatter_tensor")
    def _(reduce: Any, output: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
        """FSDP's gradients come through here, and torch 2.8's `fake` leaves them unwritten."""
        if output.numel() == input.numel():
            output.copy_(input.view_as(output))
        return reduce(output, input, *args, **kwargs)


def keep_gradients(module: Any) -> None:
    """DDP still finds unused and twice-used weights, but cannot sum over the fake ranks."""

    @wrap(module.DistributedDataParallel, "__init__")
    def _(wrap_model: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

        if settings["stands_in"]:
            args = args[:1]
            kwargs = {k: v for k, v in kwargs.items() if k not in ("device_ids", "output_device")}
        wrap_model(model, *args, **kwargs)
        if world_size() > 1:
            model.register_comm_hook(None, noop_hook)
