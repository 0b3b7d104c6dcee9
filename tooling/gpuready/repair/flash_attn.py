"""flash-attn's own prebuilt wheel for one torch. From pip's sources it compiles for an hour."""

from __future__ import annotations

import os
import urllib.parse
import zipfile
from pathlib import Path

from gpuready.catalog.builds import flash_attn_version
from gpuready.machine.interpreter import Interpreter
from gpuready.machine.torch_build import read_torch_build

NAME = "flash-attn"
VARIABLE = "GPUREADY_FLASH_ATTN_WHEELS"
_RELEASES = "https://github.com/Dao-AILab/flash-attention/releases/download"
# A function of every torch, as it is named when std::string has the C++11 ABI.
_WITH_NEW_ABI = b"torchCheckFailEPKcS2_jRKNSt7__cxx11"


def wheel_url(python: Interpreter, torch: Path) -> str | None:
    """As its setup.py names it. Whether that was built is known only by asking for it."""
    build, library = read_torch_build(torch), torch / "lib/libc10.so"
    base, version = os.environ.get(VARIABLE) or _RELEASES, flash_attn_version()
    if not (build and build.cuda) or python.system != "Linux" or base.lower() == "none":
        return None
    abi = library.is_file() and _WITH_NEW_ABI in library.read_bytes()
    series, tag = f"{build.version.major}.{build.version.minor}", "cp{}{}".format(*python.version)
    label = f"cu{build.cuda[0]}torch{series}cxx11abi{str(abi).upper()}"
    file = f"flash_attn-{version}+{label}-{tag}-{tag}-linux_{python.arch}.whl"
    return f"{base.rstrip('/')}/v{version}/{urllib.parse.quote(file)}"


def named_as_inside(wheel: Path) -> Path:
    """Its metadata lacks the label in its name, and pip would then not find it by its version."""
    with zipfile.ZipFile(wheel) as archive:
        record = next(name for name in archive.namelist() if name.endswith(".dist-info/RECORD"))
    tags = wheel.name.split("-", 2)[2]
    return wheel.rename(wheel.with_name(f"{record.partition('.dist-info')[0]}-{tags}"))
