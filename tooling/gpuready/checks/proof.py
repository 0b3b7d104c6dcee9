"""The slow checks, which run things in the target interpreter. They wait for the quick ones."""

from __future__ import annotations

from gpuready.checks.facts import WORKER_TIMEOUT, Facts
from gpuready.checks.framework import check
from gpuready.checks.stack import install_tested_set, needs_bitsandbytes, reinstall_bitsandbytes
from gpuready.findings import Finding, failed, passed, skipped
from gpuready.machine.stack import STACK
from gpuready.workers import client

QUICK = skipped("--quick runs nothing in the target interpreter")

# What torch says, and the cause that it shows. Anything else is `gpu.kernel-failed`.
_CAUSES = {
    "no kernel image": "torch.arch",
    "unsupported toolchain": "torch.arch",
    "is too old": "torch.driver-too-old",
    "driver version is insufficient": "torch.driver-too-old",
    "not compiled with CUDA": "torch.cpu-build",
    "out of memory": "gpu.busy",
    "busy or unavailable": "gpu.busy",
    "ECC error": "gpu.unhealthy",
}


@check(
    "torch.import",
    needs=["torch.installed"],
    after=["gpu.health", "gpu.free", "torch.companions"],
)
def imports(facts: Facts) -> Finding:
    if facts.options.quick:
        return QUICK
    first = (facts.launch.messages or [{"error": f"Python {facts.launch.failure}"}])[0]
    if "error" in first:
        detail = f"`import torch` fails: {first['error']}"
        return failed("torch.damaged", detail, facts.command("fix-torch"))
    return passed(f"torch {first['version']} imports")


@check("gpu.kernel", needs=["torch.import"])
def kernel(facts: Facts) -> Finding:
    launches = facts.launch.messages[1:]
    for launch in launches:
        if "error" in launch:
            return kernel_failure(facts, f"on {launch['device']}: {launch['error']}")
    if facts.launch.failure:
        return kernel_failure(facts, f"the process that launched kernels {facts.launch.failure}")
    if len(launches) < max(len(facts.gpus), 1):
        detail = f"torch sees {len(launches)} of the {len(facts.gpus)} GPUs that the driver offers"
        return kernel_failure(facts, detail)
    return passed(f"kernels give the right results on {', '.join(m['device'] for m in launches)}")


def kernel_failure(facts: Facts, detail: str, otherwise: str | None = None) -> Finding:
    code = next((code for text, code in _CAUSES.items() if text in detail), "gpu.kernel-failed")
    if code.startswith("torch."):
        return failed(code, detail, facts.command("fix-torch"))
    if code == "gpu.busy":
        return failed(code, detail, "stop what `nvidia-smi` shows to be using the GPU")
    return failed(
        code, detail, otherwise or facts.command("gpu-check", "--device", facts.options.device)
    )


@check("stack.works", needs=["stack.versions", "gpu.kernel"], after=["stack.bitsandbytes"])
def stack_works(facts: Facts) -> Finding:
    nf4 = needs_bitsandbytes(facts)
    request = {"packages": STACK, "device": facts.options.device, "nf4": nf4}
    reply = client.call(facts.interpreter.executable, "try_stack", request, timeout=WORKER_TIMEOUT)
    last = (reply.messages or [{"step": "starting"}])[-1]
    if problem := last.get("error") or (reply.failure and f"Python {reply.failure}"):
        detail = f"{last['step']} fails: {problem}"
        if "bitsandbytes" in last["step"]:
            return failed("stack.bitsandbytes", detail, reinstall_bitsandbytes(facts))
        return failed("stack.incompatible", detail, install_tested_set(facts))
    return passed("the stack imports, and runs a LoRA step" + (" and an NF4 layer" if nf4 else ""))
