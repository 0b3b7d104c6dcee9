"""The one table of other programs' error messages, and what each of them means."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

# How a remedy names a setting when there is no plan to give the user's own key.
_SETTINGS = {
    "lora_dropout": "the LoRA dropout",
    "lora_targets": "the LoRA targets",
    "trust_remote_code": "trust_remote_code",
}


class Signature(NamedTuple):
    code: str
    pattern: str
    remedy: str | None = None  # None where it depends on more than the message

    def fix(self, keys: Mapping[str, str] | None = None) -> str | None:
        """`keys` is a plan's."""
        return self.remedy and self.remedy.format_map({**_SETTINGS, **(keys or {})})


# The first that matches wins.
SIGNATURES = (
    Signature("torch.arch", r"no kernel image|unsupported toolchain"),
    Signature(
        "torch.driver-too-old", r"driver on your system is too old|driver version is insufficient"
    ),
    Signature("torch.cpu-build", r"not compiled with CUDA"),
    Signature(
        "run.out-of-memory", r"out of memory|cudaErrorMemoryAllocation|can't allocate memory"
    ),
    Signature(
        "gpu.busy", r"busy or unavailable", "stop what `nvidia-smi` shows to be using the GPU"
    ),
    Signature(
        "gpu.unhealthy",
        r"ECC error",
        "reboot the host; if that does not clear it, ask for another machine",
    ),
    Signature("host.disk", r"No space left|Disk quota exceeded", "free some space on that disk"),
    Signature(
        "run.rehearsal-failed",
        r"ParamWrapper does not work with lora_dropout",
        "adapters on experts cannot have dropout: set {lora_dropout} to 0, or name only the"
        " attention layers in {lora_targets}",
    ),
    Signature(
        "run.rehearsal-failed",
        r"trust_remote_code|contains custom code",
        "read the model's own code, and then set {trust_remote_code} to true",
    ),
    Signature(
        "run.rehearsal-failed",
        r"does not recognize this architecture",
        "name another model, or upgrade transformers",
    ),
    Signature(
        "model.unknown-target",
        r"Target module .{0,200}(is not supported|$)",
        "name only linear or embedding layers in {lora_targets}",
    ),
)


def recognise(text: str) -> Signature | None:
    return next((entry for entry in SIGNATURES if re.search(entry.pattern, text)), None)
