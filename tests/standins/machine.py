"""A machine with whatever GPUs and driver a test asks for."""

import os
import subprocess
from pathlib import Path

from gpuready.machine.host import Host

HANG, CRASH, ABSENT = -1, -2, None


def compile_driver(folder):
    library = folder / "driver.so"
    source = Path(__file__).with_name("driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    return library


class Machine:
    def __init__(self, folder, library, monkeypatch):
        self.folder, self._library, self._monkeypatch = folder, library, monkeypatch
        folder.mkdir()
        for variable in ("CUDA_VISIBLE_DEVICES", "LD_PRELOAD", "VIRTUAL_ENV", "CONDA_PREFIX"):
            monkeypatch.delenv(variable, raising=False)
        monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))
        monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
        self.smi("exit 12")
        self.host()
        self.gpus()

    def gpus(self, *gpus, driver="550.54.14", cuda="12.4", nvml=0, libcuda=0):
        """Each GPU is a dict of STANDIN settings; `nvml` and `libcuda` are error codes."""
        major, minor = map(int, cuda.split("."))
        gpus = gpus or [{}]
        settings = {"COUNT": len(gpus), "DRIVER": driver, "CUDA": major * 1000 + minor * 10}
        settings |= {"NVML_ERROR": nvml, "CUDA_ERROR": libcuda}
        for index, gpu in enumerate(gpus):
            settings |= {
                f"{k.upper()}_{index}": v for k, v in ({"sm": 80, "mib": 40960} | gpu).items()
            }
        for name, value in settings.items():
            self._monkeypatch.setenv(f"STANDIN_{name}", str(value))
        for name, code in (("libnvidia-ml.so.1", nvml), ("libcuda.so.1", libcuda)):
            (self.folder / name).unlink(missing_ok=True)
            # An empty file fails to load, and still hides a real driver.
            (self.folder / name).write_bytes(b"" if code is ABSENT else self._library.read_bytes())

    def no_gpu(self):
        self.gpus(nvml=ABSENT, libcuda=ABSENT)

    def host(self, **facts):
        host = Host(**{"memory": 64 << 30, "shared_memory": 8 << 30, **facts})
        self._monkeypatch.setattr("gpuready.facts.facts.read_host", lambda: host)

    def smi(self, script):
        (self.folder / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (self.folder / "nvidia-smi").chmod(0o755)
