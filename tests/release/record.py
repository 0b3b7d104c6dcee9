"""RELEASE_PYTHON record.py CHECKOUT TORCH_PYTHON: have a release write the files kept here."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import archives
import pytest

CHECKOUT, TORCH = map(Path, sys.argv[1:])
sys.path.insert(0, str(CHECKOUT / "tests"))

from standins import project as small  # noqa: E402
from standins import wheels  # noqa: E402
from standins.index import Index  # noqa: E402
from standins.machine import Machine, compile_driver  # noqa: E402

TRAINING = {
    "learning_rate": 0.01, "per_device_train_batch_size": 2, "save_steps": 2, "logging_steps": 1,
    "warmup_steps": 1,
}  # fmt: skip
KILLED_AT = """
import os, sys
from gpuready import cli
from gpuready.repair.transaction import Transaction
enter = Transaction._enter
def enter_and_die(self, phase):
    enter(self, phase)
    if phase.value == sys.argv[1]:
        os.kill(os.getpid(), 9)
Transaction._enter = enter_and_die
cli.main(sys.argv[1:])
"""
KEPT_STATE = (".gpuready/baseline/", ".gpuready/regression/history.jsonl")


def run(*arguments):
    command = [sys.executable, "-m", "gpuready", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    print(done.returncode, *arguments, file=sys.stderr)
    return done.returncode, json.loads(done.stdout)


def succeed(*arguments):
    code, answer = run(*arguments, "--json")
    assert code == 0, answer
    return answer


def without_paths(files, placeholders):
    for text, placeholder in placeholders.items():
        old, new = str(text).encode(), placeholder.encode()
        files = {name: content.replace(old, new) for name, content in files.items()}
    return files


def record_project(root):
    small.WIDTH = small.HIDDEN = 32
    project = small.Project(root)
    project.share_key_heads()
    os.chdir(root)
    project.train.unlink()
    project.eval.unlink()
    small.write_lines(root / "raw.jsonl", (small.chat(n, category="words") for n in range(20)))
    project.set(
        data={"dataset_path": "data/train.jsonl", "eval_path": "data/eval.jsonl"},
        lora={"r": 2, "target_modules": ["q_proj", "v_proj"]},
        training=TRAINING,
        corpus={"min_curated": 10, "categories": ["words"]},
    )
    project.set(data={"sources": ["raw.jsonl"]})
    succeed("prepare")
    succeed("train", "--device", "cpu", "--max-steps", 6, "--python", TORCH)
    succeed("export", "--adapter", "outputs/run/adapter", "--python", TORCH)
    succeed("regress", "--save-baseline", "--python", TORCH)
    engine, model = succeed("build")["path"], "outputs/run/export/model-q8_0.gguf"
    command = [engine, "generate", "--model", model, "--tokens", "4"]
    log = subprocess.run(command, input=b"1 2 3", capture_output=True, check=True).stdout
    (root / "engine.log").write_bytes(log)
    files = {
        name: content
        for name, content in archives.files_in(root).items()
        if name.startswith(KEPT_STATE) or not name.startswith(".gpuready")
    }
    placeholders = {root: "/PROJECT", archives.this_machine(): "MACHINE"}
    archives.write_archive("project", without_paths(files, placeholders))


def record_examples(scratch):
    """The two recipes that `init` writes, and the one for a real GPU."""
    files = {"large.yaml": (CHECKOUT / "training/recipes/qwen2.5-coder-7b.yaml").read_bytes()}
    for name, flags in {"example": [], "own": ["--data", "pyproject.toml"]}.items():
        os.chdir(folder := archives.unpack({"pyproject.toml": b""}, scratch / name))
        succeed("init", *flags)
        files[f"{name}.yaml"] = (folder / "training/config.yaml").read_bytes()
    archives.write_archive("recipes", files)


def record_repairs(scratch, patch):
    index, files = Index(), {}
    torch, *nvidia = wheels.torch_wheels("2.5.1+cu121")
    index.publish(torch, at="whl/cu121")
    index.publish(*nvidia, wheels.wheel("setuptools", "80.0"))
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        patch.delenv(name)
    patch.setenv("PIP_CONFIG_FILE", os.devnull)
    patch.setenv("PIP_INDEX_URL", f"{index.url}/default")
    patch.setenv("GPUREADY_TORCH_INDEX", f"{index.url}/whl")
    for state, killed_at in {"finished": "never", "interrupted": "installing"}.items():
        made = wheels.Environment(scratch / state)
        made.install(*wheels.torch_wheels("2.14.1+cu130", wheels.TURING_TO_BLACKWELL, plain=True))
        files |= {f"before/{name}": data for name, data in archives.files_in(made.site).items()}
        flags = ["fix-torch", "--yes", "--python", made.python]
        subprocess.run([sys.executable, "-c", KILLED_AT, killed_at, *flags], capture_output=True)
        after = without_paths(archives.files_in(made.site), {made.folder: "/ENVIRONMENT"})
        files |= {f"{state}/{name}": content for name, content in after.items()}
    archives.write_archive("repairs", without_paths(files, {index.url: "http://INDEX"}))


def record_report(scratch):
    """Of a project with a fault in its data, so that a finding has a code, a fix and a place."""
    standin = wheels.Environment(scratch / "standin")
    standin.install(*wheels.torch_wheels("2.5.1+cu121"), *wheels.stack_wheels())
    os.chdir(root := archives.unpack(archives.read_archive("project"), scratch / "reported"))
    with (root / "data/train.jsonl").open("a", encoding="utf-8") as rows:
        rows.write("{\n")
    _, report = run("preflight", "--quick", "--device", "cpu", "--python", standin.python, "--json")
    report["python"]["others"] = []
    text = json.dumps(report).replace(str(standin.folder), "/ENVIRONMENT")
    text = text.replace(f"{Path(sys.executable).parent}/", "")
    (archives.HERE / "report.json").write_text(text + "\n", encoding="utf-8")


def main():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        scratch = Path(folder)
        machine = Machine(scratch / "machine", compile_driver(scratch), patch)
        with pytest.MonkeyPatch.context() as inner:
            os.chdir(scratch)
            record_repairs(scratch, inner)
        machine.no_gpu()
        record_examples(scratch)
        record_project(scratch / "project")
        record_report(scratch)


if __name__ == "__main__":
    main()
