"""RELEASE_PYTHON record.py CHECKOUT TORCH_PYTHON: have a release write the files kept here."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import interface
import pytest

CHECKOUT, TORCH = map(Path, sys.argv[1:])
sys.path.insert(0, str(CHECKOUT / "tests"))

from gpuready.codes import CODES  # noqa: E402

from repair.test_fix_torch import KILLED_AT  # noqa: E402
from standins import project as small  # noqa: E402
from standins import wheels  # noqa: E402
from standins.index import Index  # noqa: E402
from standins.machine import Machine, compile_driver  # noqa: E402

TRAINING = {
    "learning_rate": 0.01, "per_device_train_batch_size": 2, "save_steps": 2, "logging_steps": 1,
    "warmup_steps": 1,
}  # fmt: skip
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


def record_project(root, answers):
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
    small.write_lines(root / "training/mistyped.yaml", ["model: {base_model: model, r: 1}"])
    broken = {"model": {"base_model": "model"}, "data": {"sources": ["absent.jsonl"]}}
    small.write_lines(root / "training/broken.yaml", [broken])
    succeed("prepare")
    trained = succeed("train", "--device", "cpu", "--max-steps", 6, "--python", TORCH)
    answers["train"] = interface.describe_answer(0, trained)
    succeed("export", "--adapter", "outputs/run/adapter", "--python", TORCH)
    succeed("regress", "--save-baseline", "--python", TORCH)
    engine, model = succeed("build")["path"], "outputs/run/export/model-q8_0.gguf"
    command = [engine, "generate", "--model", model, "--tokens", "4"]
    log = subprocess.run(command, input=b"1 2 3", capture_output=True, check=True).stdout
    (root / "engine.log").write_bytes(log)
    files = {
        name: content
        for name, content in interface.files_in(root).items()
        if name.startswith(KEPT_STATE) or not name.startswith(".gpuready")
    }
    answers["regress"] = interface.describe_answer(0, succeed("regress", "--python", TORCH))
    placeholders = {root: "/PROJECT", interface.this_machine(): "MACHINE"}
    interface.write_archive("project", without_paths(files, placeholders))


def record_examples(scratch):
    """The two recipes that `init` writes, and the one for a real GPU."""
    files = {"large.yaml": (CHECKOUT / "training/recipes/qwen2.5-coder-7b.yaml").read_bytes()}
    for name, flags in {"example": [], "own": ["--data", "pyproject.toml"]}.items():
        os.chdir(folder := interface.unpack({"pyproject.toml": b""}, scratch / name))
        succeed("init", *flags)
        files[f"{name}.yaml"] = (folder / "training/config.yaml").read_bytes()
    interface.write_archive("recipes", files)


def record_repairs(scratch, patch, answers):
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
        files |= {f"before/{name}": data for name, data in interface.files_in(made.site).items()}
        flags = ["fix-torch", "--yes", "--python", made.python]
        subprocess.run([sys.executable, "-c", KILLED_AT, killed_at, *flags], capture_output=True)
        after = without_paths(interface.files_in(made.site), {made.folder: "/ENVIRONMENT"})
        files |= {f"{state}/{name}": content for name, content in after.items()}
    undone = succeed("fix-torch", "--undo", "--python", scratch / "finished/bin/python")
    answers["undo"] = interface.describe_answer(0, undone)
    interface.write_archive("repairs", without_paths(files, {index.url: "http://INDEX"}))


def record_answers(scratch, answers):
    standin = wheels.Environment(scratch / "standin")
    standin.install(*wheels.torch_wheels("2.5.1+cu121"), *wheels.stack_wheels())
    shared = interface.unpack(interface.read_archive("project"), scratch / "slow")
    for name, command in (interface.COMMANDS | interface.SLOW_COMMANDS).items():
        fresh = interface.unpack(interface.read_archive("project"), scratch / f"for-{name}")
        os.chdir(shared if name in interface.SLOW_COMMANDS else fresh)
        code, answer = run(*interface.arguments(command, STANDIN=standin.python, TORCH=TORCH))
        answers[name] = interface.describe_answer(code, answer)
        if name == "generate":
            answers[name]["values"] = {key: answer[key] for key in ("prompt_ids", "ids")}


def main():
    answers = {}
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        scratch = Path(folder)
        machine = Machine(scratch / "machine", compile_driver(scratch), patch)
        with pytest.MonkeyPatch.context() as inner:
            os.chdir(scratch)
            record_repairs(scratch, inner, answers)
        machine.no_gpu()
        record_examples(scratch)
        record_project(scratch / "project", answers)
        record_answers(scratch, answers)
    log = interface.read_archive("project")["engine.log"].decode()
    parsed = interface.resolve("gpuready.telemetry.parse_run")(log)
    described = {
        "flags": interface.describe_flags(),
        "codes": sorted(CODES),
        "names": {name: interface.describe_name(name) for name in interface.exported_names()},
        "parse_run": parsed | {"parsed": sorted(parsed["parsed"])},
        "answers": answers,
    }
    text = json.dumps(described, indent=1) + "\n"
    (interface.HERE / "interface.json").write_text(text, encoding="utf-8")


main()
