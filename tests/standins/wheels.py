"""Small wheels laid out as torch's and NVIDIA's are, with real shared libraries in them."""

import functools
import io
import struct
import subprocess
import tempfile
import venv
import zipfile
from pathlib import Path
from typing import NamedTuple

from gpuready.repair.choice import Machine

MAXWELL_TO_HOPPER = "50 60 70 75 80 86 90"
TURING_TO_BLACKWELL = "75 80 86 90 100 120"
STACK = {"transformers": "5.18.0", "trl": "1.16.0", "peft": "0.22.0", "bitsandbytes": "0.50.2",
         "accelerate": "1.15.0", "datasets": "5.2.0"}  # fmt: skip

# Answers anything with itself, which passes for a result that is finite and exactly right.
ANYTHING = """
import os
class _Anything:
    def __getattr__(self, name): return self
    def __call__(self, *args, **kwargs): return self
    __getitem__ = __matmul__ = __sub__ = __truediv__ = __call__
    def __float__(self): return 0.0
anything = _Anything()
def __getattr__(name):
    if name.startswith("__") and name != "__version__": raise AttributeError(name)
    return anything
"""
_TORCH = """
import ctypes
from torch.version import __version__
ctypes.CDLL(os.path.join(os.path.dirname(__file__), "lib/libtorch.so"))
class device:
    def __init__(self, kind, index=None): self.type, self.index = kind, index
    def __str__(self): return self.type if self.index is None else f"{self.type}:{self.index}"
class cuda:
    def device_count(): return int(os.environ["STANDIN_COUNT"])
    def init():
        if os.environ.get("STANDIN_KERNEL") == "crash": os.abort()
        if error := os.environ.get("STANDIN_KERNEL"): raise RuntimeError(error)
"""


class Wheel(NamedTuple):
    name: str
    version: str
    content: bytes
    python: str = "py3"

    @property
    def filename(self):
        return f"{self.name.replace('-', '_')}-{self.version}-{self.python}-none-any.whl"


def wheel(name, version, files=None, requires=(), python="py3"):
    stem = name.replace("-", "_")
    info = f"{stem}-{version}.dist-info"
    files = {f"{stem}/__init__.py": ANYTHING} if files is None else dict(files)
    lines = [
        "Metadata-Version: 2.1",
        f"Name: {name}",
        f"Version: {version}",
        "Provides-Extra: torch",
    ]
    files[f"{info}/METADATA"] = "\n".join([*lines, *(f"Requires-Dist: {r}" for r in requires), ""])
    files[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {python}-none-any\n"
    if name == "torch":
        files[f"{info}/entry_points.txt"] = "[console_scripts]\ntorchrun = torch:main\n"
    files[f"{info}/RECORD"] = "".join(f"{path},,{len(data)}\n" for path, data in files.items())
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, data in files.items():
            archive.writestr(path, data)
    return Wheel(name, version, buffer.getvalue(), python)


def fat_binary(targets):
    """One container. `targets` is like "80 90a 120ptx"."""
    entries = b"".join(
        struct.pack("<HHIQ12xI8xQ16x", 1 if "ptx" in t else 2, 0x101, 64, 8, int(t.rstrip("aptx")),
                    0x100000 * t.endswith("a")) + b"\1" * 8
        for t in targets.split()
    )  # fmt: skip
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries


@functools.cache
def library(soname, source="", needs=(), search=None, kernels=b""):
    """`needs` holds (name, bytes) pairs; `search` is ("rpath" or "runpath", folders)."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in needs:
            Path(folder, name).write_bytes(content)
        if kernels:
            data = ",".join(map(str, kernels))
            source += (
                f'\n__attribute__((section(".nv_fatbin"))) const unsigned char k[] = {{{data}}};'
            )
        tags = {"rpath": "--disable-new-dtags", "runpath": "--enable-new-dtags"}
        options = [f"-Wl,{tags[search[0]]},-rpath,{search[1]}"] if search else []
        command = [
            "cc",
            "-shared",
            "-fPIC",
            "-xc",
            "-",
            "-xnone",
            f"-Wl,-soname,{soname},--no-as-needed",
        ]
        command += [*(name for name, _ in needs), *options, "-o", "out"]
        subprocess.run(
            command, input=source, text=True, cwd=folder, check=True, capture_output=True
        )
        return Path(folder, "out").read_bytes()


def nvidia_wheels(major):
    """As with the real ones, NCCL's path is the same for every CUDA, and cuSPARSE finds nvJitLink
    by a RUNPATH, which LD_LIBRARY_PATH outranks."""
    link = library("libnvJitLink.so.12", "void jit_link(void) {}")
    sparse = library(
        "libcusparse.so.12", "void jit_link(void); void sparse(void) { jit_link(); }",
        (("libnvJitLink.so.12", link),), ("runpath", "$ORIGIN"),
    )  # fmt: skip
    nccl = library("libnccl.so.2", f"char pad[{major * 999}] = {{1}}; void nccl{major}(void) {{}}")
    folder = f"nvidia/cu{major}/lib"
    return [
        wheel(f"nvidia-cusparse-cu{major}", f"{major}.1", {f"{folder}/libcusparse.so.12": sparse}),
        wheel(f"nvidia-nvjitlink-cu{major}", f"{major}.1", {f"{folder}/libnvJitLink.so.12": link}),
        wheel(f"nvidia-nccl-cu{major}", f"2.{major}", {"nvidia/nccl/lib/libnccl.so.2": nccl}),
    ]


def _file(source, name):
    archive = zipfile.ZipFile(io.BytesIO(source.content))
    return name, archive.read(next(path for path in archive.namelist() if path.endswith(name)))


def torch_wheels(build, targets=MAXWELL_TO_HOPPER, *, plain=False, extra="", requires=(), hip=None):
    """torch and the NVIDIA wheels that it needs. A `plain` one has no label in its metadata."""
    number, _, label = build.partition("+")
    cuda = f"{label[2:-1]}.{label[-1]}" if label.startswith("cu") else None
    nvidia = nvidia_wheels(int(label[2:-1])) if cuda else []
    files = {
        "torch/__init__.py": ANYTHING + _TORCH + extra,
        "torch/nn.py": ANYTHING,
        "torch/version.py": f"__version__ = {build!r}\ncuda: str = {cuda!r}\nhip = {hip!r}\n",
        "torch/lib/libtorch.so": library("libtorch.so"),
    }
    if cuda:
        major = label[2:-1]
        files["torch/lib/libtorch_cuda.so"] = kernels = library(
            "libtorch_cuda.so",
            f"void sparse(void), nccl{major}(void); void use(void) {{ sparse(); nccl{major}(); }}",
            (_file(nvidia[0], "libcusparse.so.12"), _file(nvidia[2], "libnccl.so.2")),
            ("rpath", f"$ORIGIN/../../nvidia/cu{major}/lib:$ORIGIN/../../nvidia/nccl/lib"),
            fat_binary(targets) * 9 + fat_binary("89") if targets else b"",
        )
        needs = (("libtorch_cuda.so", kernels),)
        files["torch/lib/libtorch.so"] = library("libtorch.so", "", needs, ("rpath", "$ORIGIN"))
    pins = [f"{item.name}=={item.version}" for item in nvidia]
    return [wheel("torch", number if plain else build, files, [*pins, *requires]), *nvidia]


def companion(name, build, requires=(), *, plain=False):
    files = {f"{name}/__init__.py": "", f"{name}/version.py": f"__version__ = {build!r}\n"}
    return wheel(name, build.partition("+")[0] if plain else build, files, requires)


def bitsandbytes(version="0.50.2", binaries=("121", "124"), targets="60 70 75 80 90"):
    binary = library("libbitsandbytes.so", kernels=fat_binary(targets))
    files = {f"bitsandbytes/libbitsandbytes_cuda{name}.so": binary for name in binaries}
    return wheel("bitsandbytes", version, {"bitsandbytes/__init__.py": ANYTHING, **files})


def stack_wheels(**versions):
    pins = STACK | versions
    floor = "2.6" if pins["transformers"] >= "5.20" else "2.5"
    return [
        wheel(
            "transformers", pins.pop("transformers"), requires=[f'torch>={floor}; extra == "torch"']
        ),
        bitsandbytes(pins.pop("bitsandbytes")),
        *(wheel(name, version) for name, version in pins.items()),
    ]


def on_python_3_11(**machine):
    """These wheels run on any Python, so plans need not depend on the one that runs the tests."""
    return Machine(**machine | {"python": (3, 11)})


class Environment:
    """A virtualenv with no pip, as uv makes them."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder, self.python = folder, folder / "bin/python"
        self.site = next(folder.glob("lib/python*/site-packages"))

    def install(self, *wheels):
        for item in wheels:
            zipfile.ZipFile(io.BytesIO(item.content)).extractall(self.site)
        return self

    def packages(self):
        return {path.stem for path in self.site.glob("*.dist-info")}

    def snapshot(self):
        """Every file and folder that matters, with its content."""
        ignored = {"__pycache__", ".gpuready-repair", ".lock"}  # the last is uv's
        paths = (
            p for p in self.folder.rglob("*") if not ignored & {*p.parts} and not p.is_symlink()
        )
        return {str(p.relative_to(self.folder)): p.is_file() and p.read_bytes() for p in paths}
