"""The slow checks, which run things in the target interpreter. They wait for the quick ones."""

from __future__ import annotations

from gpuready.checks.framework import check
from gpuready.checks.variables import blame_variables
from gpuready.facts.commands import Commands, lacking_from_python
from gpuready.facts.kernels import Kernels
from gpuready.facts.options import Options
from gpuready.findings import Finding, failed, left_out, passed
from gpuready.machine.proofs import Proofs, circumstances
from gpuready.plan.hardware import Hardware
from gpuready.trainers.trainer import Reading, Trainer
from gpuready.workers.messages.proofs import NF4_STAGE, STACK_TRIAL, StackRequest

QUICK = left_out("--quick imports no torch")
# The module of each package that a run may need, and that only works beside a GPU.
_GPU_MODULES = {
    "flash-attn": "flash_attn", "liger-kernel": "liger_kernel", "xformers": "xformers.ops",
    "torchao": "torchao",
}  # fmt: skip


@check(
    "torch.import",
    title="torch imports",
    needs=["torch.installed"],
    after=["gpu.health", "gpu.free", "torch.variables", "torch.companions"],
    slow=True,
)
def imports(kernels: Kernels, options: Options, commands: Commands) -> Finding:
    if options.quick:
        return QUICK
    launch = kernels.launch
    if not launch.answers:
        fix = lacking_from_python(launch.error) or commands.ours("fix-torch")
        detail = f"`import torch` fails: {launch.problem}"
        return blame_variables(kernels) or failed("torch.damaged", detail, fix)
    return passed(f"torch {launch.answers[0]['version']} imports")


@check("gpu.kernel", title="Kernels launch and give the right results", needs=["torch.import"])
def kernel(kernels: Kernels, hardware: Hardware, commands: Commands) -> Finding:
    launch, expected = kernels.launch, len(hardware.gpus) if hardware.driver else 1
    if launch.problem:
        return blame_variables(kernels) or kernel_failure(
            commands, f"on {launch.stage}: {launch.problem}"
        )
    devices = launch.result()["devices"]
    if len(devices) < expected:
        detail = f"torch sees {len(devices)} of the {expected} GPUs that the driver offers"
        return kernel_failure(commands, detail)
    return passed(f"kernels give the right results on {', '.join(devices)}")


def kernel_failure(commands: Commands, detail: str, otherwise: str | None = None) -> Finding:
    from gpuready.findings.signatures import recognise

    signature = recognise(detail)
    code = signature.code if signature else "gpu.kernel-failed"
    if signature and code.startswith("torch."):
        return failed(code, detail, signature.fix() or commands.ours("fix-torch"))
    if code in ("gpu.busy", "run.out-of-memory"):  # these kernels need almost no memory
        return failed("gpu.busy", detail, "stop what `nvidia-smi` shows to be using the GPU")
    fix = otherwise or commands.ours("gpu-check", "--device", commands.options.device)
    return failed(code if code.startswith("gpu.") else "gpu.kernel-failed", detail, fix)


@check(
    "stack.works",
    title="The training stack imports and runs a step",
    needs=["stack.versions", "gpu.kernel"],
    after=["stack.bitsandbytes", "stack.compiler"],
)
def stack_works(
    reading: Reading,
    trainer: Trainer,
    proofs: Proofs,
    hardware: Hardware,
    commands: Commands,
) -> Finding:
    plan, packages = reading.plan, proofs.environment.packages
    wanted = [n for need in plan.needs for n in need.packages if n in packages] if plan else []
    modules = [name for name in trainer.imports if name in packages]
    modules += [_GPU_MODULES[name] for name in wanted if name in _GPU_MODULES and hardware.driver]
    nf4 = "bitsandbytes" in packages and (plan is None or plan.needs_bitsandbytes)
    request: StackRequest = {"packages": modules, "device": hardware.local_device, "nf4": nf4}
    reply = proofs.call(
        STACK_TRIAL,
        request,
        depends_on=circumstances(hardware.driver, hardware.gpus),
        env=hardware.variables,
    )
    if not reply.problem:
        return passed(
            "the stack imports, and runs a LoRA step" + (" and an NF4 layer" if nf4 else "")
        )
    detail = f"{reply.stage} fails: {reply.problem}"
    in_bitsandbytes = reply.error and "bitsandbytes" in reply.error["modules"]
    if (reply.stage == NF4_STAGE or in_bitsandbytes) and not lacking_from_python(reply.error):
        return failed("stack.bitsandbytes", detail, commands.reinstall_bitsandbytes())
    return failed("stack.incompatible", detail, commands.import_error_fix(reply.error, wanted))
