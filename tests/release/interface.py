"""What a program can see of gpuready, described in the same way for the release and for today."""

import dataclasses
import importlib
import inspect
import io
import os
import platform
import tarfile
from pathlib import Path

HERE = Path(__file__).parent
MODULES = ("gpuready", "gpuready.telemetry")
FUNCTIONS = ("gpuready.tasks.collection", "gpuready.sessions.register")

# Each runs with --json in the stored project, on a machine with no GPU. STANDIN is an interpreter
# with stand-ins for torch and the training stack, and TORCH one with the real things.
COMMANDS = {
    "init": "init",
    "setup": "setup --device cpu --python STANDIN",
    "all": "all --device cpu --python STANDIN --config training/broken.yaml",
    "prepare": "prepare",
    "prepare-again": "prepare --force",
    "inspect": "inspect --row 2",
    "threshold": "threshold",
    "preflight": "preflight --quick --device cpu --python STANDIN",
    "preflight-no-gpu": "preflight --quick --python STANDIN",
    "preflight-bad-recipe": "preflight --quick --only config --config training/mistyped.yaml",
    "gpu-check": "gpu-check --python STANDIN",
    "explain": "explain torch.arch",
    "error": "explain no.such-code",
    "fix-torch-no-gpu": "fix-torch --dry-run --python STANDIN",
    "fix-torch": "fix-torch --dry-run --python STANDIN --for-gpu H100 --for-driver 550",
    "export": "export --out elsewhere",
    "telemetry": "telemetry engine.log",
}
SLOW_COMMANDS = {
    "preflight-whole": "preflight --device cpu --python TORCH",
    "gpu-check-cpu": "gpu-check --device cpu --python TORCH",
    "export-adapter": "export --adapter outputs/run/adapter --out merged --python TORCH",
    "build": "build",
    "generate": "generate --model outputs/run/export/model-q8_0.gguf --prompt oak --tokens 4",
    "bench": "bench --model outputs/run/export/model-q8_0.gguf",
    "regress-cuda": "regress --backend cuda",
}


def arguments(command, **interpreters):
    return [str(interpreters.get(word, word)) for word in command.split()] + ["--json"]


def fields(value, path=""):
    """Each field of a JSON value with its type, as in `checks[].where[].line: number`."""
    if isinstance(value, dict):
        inner = (fields(item, f"{path}.{key}".lstrip(".")) for key, item in value.items())
        return {path}.union(*inner) - {""}
    if isinstance(value, list):
        return {path}.union(*(fields(item, f"{path}[]") for item in value))
    kind = {str: "text", bool: "boolean", int: "number", float: "number"}.get(type(value))
    return {path, f"{path}: {kind}"} if kind else {path}


def describe_answer(exit_code, answer):
    return {
        "exit_code": exit_code,
        "values": {key: answer[key] for key in ("verdict", "cause", "action") if key in answer},
        "checks": sorted({check["id"] for check in answer.get("checks", ())}),
        "fields": sorted(fields(answer)),
    }


def describe_flags():
    """Each flag's type is that of the value that the task is given."""
    tasks = resolve("gpuready.tasks.collection")()
    return {
        name: {
            argument.name: "positional"
            if argument.positional
            else type(argument.kind("1")).__name__
            for argument in tasks[name].get_arguments()
        }
        for name in tasks.task_names
    }


def resolve(name):
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(module), attribute)


def exported_names():
    modules = map(importlib.import_module, MODULES)
    return [*(f"{m.__name__}.{name}" for m in modules for name in m.__all__), *FUNCTIONS]


def describe_name(name):
    value = resolve(name)
    if name == "gpuready.Facts":  # only some of its attributes are public
        return {}
    if not callable(value):
        return {"type": type(value).__name__}
    members = set(vars(value)).union(*map(vars, value.__bases__)) if inspect.isclass(value) else ()
    if dataclasses.is_dataclass(value):
        members |= {field.name for field in dataclasses.fields(value)}
    return {
        "parameters": [
            [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
            for p in inspect.signature(value).parameters.values()
        ],
        "members": sorted(member for member in members if not member.startswith("_")),
    }


def this_machine():
    """As the history names it."""
    lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {os.cpu_count()} cores"


def read_archive(name):
    with tarfile.open(HERE / f"{name}.tar.xz") as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def write_archive(name, files):
    with tarfile.open(HERE / f"{name}.tar.xz", "w:xz") as archive:
        for path, content in sorted(files.items()):
            member = tarfile.TarInfo(path)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def unpack(files, folder):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.replace(b"/PROJECT", os.fsencode(folder)))
        if content.startswith(b"\x7fELF"):
            path.chmod(0o755)
    return folder


def files_in(folder):
    paths = (p for p in folder.rglob("*") if p.is_file() and "__pycache__" not in p.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
