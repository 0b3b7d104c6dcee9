"""The slow checks, which run things in the target interpreter. They wait for the quick ones."""

from __future__ import annotations

from gpuready.checks.commands import (
    command_for,
    lacking_from_python,
    mend_import,
    reinstall_bitsandbytes,
)
from gpuready.checks.framework import check
from gpuready.checks.stack import needs_bitsandbytes
from gpuready.checks.variables import blame_variables
from gpuready.facts import WORKER_TIMEOUT, Facts
from gpuready.findings import Finding, failed, passed, skipped
from gpuready.machine.stack import STACK
from gpuready.workers import client
from gpuready.workers.messages.proofs import NF4_STAGE, STACK_TRIAL, StackRequest

QUICK = skipped("--quick imports no torch")


@check(
    "torch.import",
    title="torch imports",
    needs=["torch.installed"],
    after=["gpu.health", "gpu.free", "torch.variables", "torch.companions"],
)
def imports(facts: Facts) -> Finding:
    if facts.options.quick:
        return QUICK
    launch = facts.launch
    if not launch.answers:
        fix = lacking_from_python(launch.error) or command_for(facts, "fix-torch")
        detail = f"`import torch` fails: {launch.problem}"
        return blame_variables(facts) or failed("torch.damaged", detail, fix)
    return passed(f"torch {launch.answers[0]['version']} imports")


@check("gpu.kernel", title="Kernels launch and give the right results", needs=["torch.import"])
def kernel(facts: Facts) -> Finding:
    launch, expected = facts.launch, len(facts.hardware.gpus) if facts.on_gpu else 1
    if launch.problem:
        return blame_variables(facts) or kernel_failure(
            facts, f"on {launch.stage}: {launch.problem}"
        )
    devices = launch.result()["devices"]
    if len(devices) < expected:
        detail = f"torch sees {len(devices)} of the {expected} GPUs that the driver offers"
        return kernel_failure(facts, detail)
    return passed(f"kernels give the right results on {', '.join(devices)}")


def kernel_failure(facts: Facts, detail: str, otherwise: str | None = None) -> Finding:
    from gpuready.findings.signatures import recognise

    signature = recognise(detail)
    code = signature.code if signature else "gpu.kernel-failed"
    if signature and code.startswith("torch."):
        return failed(code, detail, signature.fix() or command_for(facts, "fix-torch"))
    if code in ("gpu.busy", "run.out-of-memory"):  # these kernels need almost no memory
        return failed("gpu.busy", detail, "stop what `nvidia-smi` shows to be using the GPU")
    fix = otherwise or command_for(facts, "gpu-check", "--device", facts.options.device)
    return failed(code if code.startswith("gpu.") else "gpu.kernel-failed", detail, fix)


@check(
    "stack.works",
    title="The training stack imports and runs a step",
    needs=["stack.versions", "gpu.kernel"],
    after=["stack.bitsandbytes", "stack.compiler"],
)
def stack_works(facts: Facts) -> Finding:
    return try_stack(facts, [*STACK], needs_bitsandbytes(facts))


def try_stack(facts: Facts, modules: list[str], nf4: bool) -> Finding:
    request: StackRequest = {"packages": modules, "device": facts.options.device, "nf4": nf4}
    reply = client.call(
        facts.interpreter.executable,
        STACK_TRIAL,
        request,
        timeout=WORKER_TIMEOUT,
        env=facts.hardware.variables,
    )
    if not reply.problem:
        return passed(
            "the stack imports, and runs a LoRA step" + (" and an NF4 layer" if nf4 else "")
        )
    detail = f"{reply.stage} fails: {reply.problem}"
    in_bitsandbytes = reply.error and "bitsandbytes" in reply.error["modules"]
    if (reply.stage == NF4_STAGE or in_bitsandbytes) and not lacking_from_python(reply.error):
        return failed("stack.bitsandbytes", detail, reinstall_bitsandbytes(facts))
    return failed("stack.incompatible", detail, mend_import(facts, reply.error))
