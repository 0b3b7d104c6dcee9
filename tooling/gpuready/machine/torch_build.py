"""A build of torch, judged from its files without importing it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from gpuready.machine.architectures import Architecture, read_architectures
from gpuready.machine.gpu import Pair, pair
from gpuready.machine.packages import parse_version


@dataclass(frozen=True)
class TorchBuild:
    version: Version  # with its label, as in 2.5.1+cu121
    cuda: Pair | None = None
    architectures: tuple[Architecture, ...] = ()  # empty if unknown
    vendor: str | None = None  # "ROCm" or "XPU"

    def __str__(self) -> str:
        return str(self.version)

    def suits_driver(self, driver_cuda: Pair) -> bool:
        """Within a major version, any driver runs any CUDA."""
        return self.cuda is not None and self.cuda[0] <= driver_cuda[0]

    def has_binary_for(self, gpu: Pair) -> bool:
        return any(target.runs_on(gpu) and not target.ptx for target in self.architectures)

    def has_ptx_for(self, gpu: Pair) -> bool:
        return any(target.runs_on(gpu) and target.ptx for target in self.architectures)

    def runs_on(self, gpus: Sequence[Pair], driver_cuda: Pair) -> bool:
        """True only with binary code for each GPU. PTX may work, but is nothing to plan on."""
        return self.suits_driver(driver_cuda) and all(map(self.has_binary_for, gpus))


def read_constants(version_file: Path) -> dict[str, str]:
    """The text and number assignments of a generated `version.py`."""
    try:
        text = version_file.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return {}
    return dict(re.findall(r"""^(\w+)(?::[^=\n]+)? *= *['"]?(\d[^'"\s]*)""", text, re.MULTILINE))


def label_cuda(version: Version) -> Pair | None:
    """12.1 for a version labelled `+cu121`."""
    match = re.match(r"cu(\d+)(\d)\b", version.local or "")
    return (int(match[1]), int(match[2])) if match else None


def read_torch_build(folder: Path) -> TorchBuild | None:
    """None if the package's own version file is missing or unreadable."""
    constants = read_constants(folder / "version.py")
    if "__version__" not in constants:
        return None
    cuda = pair(constants["cuda"]) if "cuda" in constants else None
    return TorchBuild(
        parse_version(constants["__version__"]),
        cuda,
        read_architectures(folder / "lib/libtorch_cuda.so") if cuda else (),
        "ROCm" if "hip" in constants else "XPU" if "xpu" in constants else None,
    )
