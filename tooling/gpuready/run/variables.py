"""The environment variables that a training process needs on this machine."""

from __future__ import annotations

import os
import re

from gpuready.machine.driver import Driver

# Older drivers claim peer-to-peer on the RTX 40 series, which has none, and NCCL then hangs.
_FIRST_DRIVER_TO_DENY_P2P = (550, 40, 7)
_WITHOUT_P2P = ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE")


def training_variables(driver: Driver | None, *, torchrun: bool) -> dict[str, str]:
    """`driver` is None for a run on the CPU."""
    variables = {}
    if driver and _claims_p2p_wrongly(driver):
        variables = {name: os.environ.get(name, "1") for name in _WITHOUT_P2P}
    if not torchrun:  # transformers would split each batch over every GPU that it can see
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
        variables["CUDA_VISIBLE_DEVICES"] = visible.split(",")[0]
    return variables


def _claims_p2p_wrongly(driver: Driver) -> bool:
    """Hidden GPUs count too: accelerate sees them, and refuses to start even on one."""
    gpus = driver.nvml.gpus
    version = tuple(map(int, re.findall(r"\d+", driver.version or "")))
    return (
        len(gpus) > 1
        and any("RTX 40" in gpu.name for gpu in gpus)
        and version < _FIRST_DRIVER_TO_DENY_P2P
    )
