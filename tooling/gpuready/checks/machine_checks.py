"""The checks that need no config, in the order that their causes are fixed."""

from __future__ import annotations

from gpuready.checks import (
    bitsandbytes,
    config,
    driver,
    gpu,
    health,
    host,
    libraries,
    proof,
    python,
    stack,
    torch,
    triton,
    variables,
)
from gpuready.checks.framework import Check
from gpuready.facts import Facts

MACHINE_CHECKS: tuple[Check[Facts], ...] = (
    python.version,
    config.valid,  # what it asks for decides which GPUs and packages are judged
    gpu.present,
    driver.status,
    gpu.visible,
    health.health,
    gpu.free,
    torch.installed,
    variables.allocator_settings,
    torch.build,
    torch.arch,
    libraries.files,
    libraries.libraries,
    torch.companions,
    torch.nccl,
    proof.imports,
    proof.kernel,
    stack.installed,
    stack.versions,
    bitsandbytes.binary,
    triton.compiler,
    proof.stack_works,
    host.shared_memory,
)
