"""Does the installed torch suit this machine, and do its companions suit it?"""

from __future__ import annotations

from gpuready.base.commands import short_path
from gpuready.catalog.cards import oldest_driver
from gpuready.checks.framework import CPU_RUN, check
from gpuready.facts.commands import Commands
from gpuready.facts.kernels import Kernels
from gpuready.findings import Finding, failed, not_applicable, passed, skipped, warned
from gpuready.machine.architectures import listed
from gpuready.machine.companions import COMPANIONS, numpy_is_too_new, unsuitable_companions
from gpuready.machine.driver import Driver
from gpuready.machine.environment import Environment
from gpuready.machine.gpu import Gpu, dotted
from gpuready.machine.torch_build import TorchBuild
from gpuready.plan.hardware import Hardware


@check("torch.installed", title="torch is installed")
def installed(environment: Environment, gpus: tuple[Gpu, ...], commands: Commands) -> Finding:
    interpreter, repair = environment.interpreter, commands.ours("fix-torch")
    if interpreter.half_changed:
        return failed("torch.damaged", "a change to this environment was interrupted", repair)
    if environment.torch:
        return passed(f"torch {environment.torch}")
    if interpreter.torch or "torch" in environment.packages:
        return failed("torch.damaged", "torch is installed, but its files are missing", repair)
    python = short_path(interpreter.executable)
    fix = repair if gpus else commands.project.command("setup", "--python", python)
    return failed("torch.missing", f"{python} has no torch", fix)


@check(
    "torch.build",
    title="torch's CUDA version suits the driver",
    needs=["gpu.visible"],
)
def build(torch: TorchBuild, driver: Driver, hardware: Hardware, commands: Commands) -> Finding:
    repair = commands.ours("fix-torch")
    if torch.cuda is None:
        kind = f"is built for {torch.vendor}" if torch.vendor else "is a CPU-only build"
        detail = f"torch {torch} {kind}; the {hardware.gpus[0].name} needs a CUDA build"
        return failed("torch.cpu-build", detail, repair)
    if driver.cuda_version is None:
        return skipped("the driver does not say which CUDA it runs")
    name = f"driver {driver.version}" if driver.version else "the driver"
    if torch.suits_driver(driver.cuda_version):
        return passed(f"built for CUDA {dotted(torch.cuda)}, which {name} runs")
    oldest = oldest_driver(torch.cuda[0])
    needs = f", which needs driver {oldest} or later" if oldest else ""
    detail = (
        f"torch {torch} is built for CUDA {dotted(torch.cuda)}{needs};"
        f" {name} runs up to CUDA {driver.cuda_version[0]}"
    )
    return failed("torch.driver-too-old", detail, repair)


@check("torch.arch", title="torch has code for this GPU", needs=["torch.build"])
def arch(
    torch: TorchBuild, driver: Driver, hardware: Hardware, kernels: Kernels, commands: Commands
) -> Finding:
    repair = commands.ours("fix-torch")
    gpus = {gpu.capability: gpu for gpu in reversed(hardware.gpus) if gpu.capability}
    lacking = {wanted: gpu for wanted, gpu in gpus.items() if not torch.has_binary_for(wanted)}
    if not lacking:
        return passed(f"has code for capability {', '.join(map(dotted, sorted(gpus)))}")
    wanted = min(lacking, key=torch.has_ptx_for)
    if torch.architectures and not torch.has_ptx_for(wanted):
        detail = (
            f"torch {torch} has code for capability {listed(torch.architectures)};"
            f" {lacking[wanted].label} needs {dotted(wanted)}"
        )
        return failed("torch.arch", detail, repair)
    if kernels.ran:
        return passed(f"kernels ran on capability {dotted(wanted)}")
    if not torch.architectures:
        return skipped("the compiled architectures cannot be read from this build's files")
    detail = f"torch {torch} has only PTX for {lacking[wanted].label}, capability {dotted(wanted)}"
    if (torch.cuda or ()) > (driver.cuda_version or ()):
        detail += f", and a CUDA {driver.cuda.version} driver cannot compile newer PTX"
        return failed("torch.arch", detail, repair)
    return warned("torch.arch", f"{detail}: the first start is slow", commands.ours("gpu-check"))


@check(
    "torch.companions",
    title="torchvision, xformers and the like suit this torch",
    after=["torch.libraries"],
)
def companions(torch: TorchBuild, environment: Environment, commands: Commands) -> Finding:
    packages, repair = environment.packages, commands.ours("fix-torch")
    if problems := unsuitable_companions(packages, torch):
        return failed("torch.companion", "; ".join(problems.values()), repair)
    if numpy_is_too_new(packages, torch.version):
        detail = f"torch {torch} needs NumPy below 2, and {packages['numpy']} is installed"
        return failed("torch.numpy", detail, repair)
    present = [str(packages[name]) for name in (*COMPANIONS, "numpy") if name in packages]
    return passed(", ".join(present) or "none is installed")


@check("torch.nccl", title="torch's NCCL has no known fault on these GPUs", needs=["torch.arch"])
def nccl(on_gpu: bool, hardware: Hardware, environment: Environment, commands: Commands) -> Finding:
    if not on_gpu:
        return CPU_RUN
    affected = [gpu for gpu in hardware.gpus if gpu.capability == (12, 0)]
    package = environment.packages.get("nvidia-nccl-cu12")
    if not affected or hardware.world_size < 2 or package is None:
        return not_applicable("only several RTX 50 or RTX PRO cards are at risk")
    if str(package.version) == "2.26.2":  # pytorch/pytorch#152780
        detail = f"NCCL 2.26.2 is known to crash on several of the {affected[0].name}"
        return warned("torch.nccl", detail, commands.ours("fix-torch", "--torch", ">=2.8"))
    return passed(f"NCCL {package.version}")
