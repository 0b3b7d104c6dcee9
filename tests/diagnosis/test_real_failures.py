"""Failures made with the real libraries on a CPU, and diagnosed from what they print."""

import json
import os
import socket
import subprocess

import pytest

from standins.project import Project

# Each script gets a fork of one process, since importing the libraries is most of the time.
RUN_EACH = """
import json, os, sys, datasets, peft, torch, transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
def model():
    return AutoModelForCausalLM.from_pretrained("model")
def train(model, last=9, labelled=True, **options):
    ids = [3, 4, 5, last]
    rows = [{"input_ids": ids, "labels": ids if labelled else [-100] * 4}] * 8
    arguments = TrainingArguments("out", max_steps=6, logging_steps=1, report_to=[], **options)
    Trainer(model, arguments, train_dataset=rows).train()
model()
for name, script in json.load(sys.stdin).items():
    if not os.fork():
        log = os.open(f"{name}.log", os.O_WRONLY | os.O_CREAT)
        os.dup2(log, 1), os.dup2(log, 2)
        try:
            exec(script)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        sys.stdout.flush()
        os._exit(0)
    os.wait()
"""
FAILURES = {
    "healthy": (None, "train(model())"),
    "bug": ("run.unknown", "m = model(); train(m); m.config.to_dict()['nothing']"),
    "port": (
        "run.port-in-use",
        "import socket; held = socket.create_server(('127.0.0.1', 0))\n"
        "torch.distributed.TCPStore('127.0.0.1', held.getsockname()[1], 1, True)",
    ),
    "disk": (
        "host.disk",
        "m = model(); train(m); os.symlink('/dev/full', 'a.pt')\n"
        "torch.save(m.state_dict(), 'a.pt')",
    ),
    "weights": (
        "model.damaged",
        "import shutil; shutil.copytree('model', 'cut')\n"
        "os.truncate('cut/model.safetensors', 9999); AutoModelForCausalLM.from_pretrained('cut')",
    ),
    "checkpoint": (
        "model.damaged",
        "torch.save(torch.ones(999), 'b.pt'); os.truncate('b.pt', 999); torch.load('b.pt')",
    ),
    "token": ("model.vocab-mismatch", "train(model(), last=999)"),
    "argument": ("stack.renamed-argument", "train(model(), evaluation_strategy='no')"),
    "nan": ("run.diverged", "train(model(), learning_rate=1e30)"),
    "masked": ("data.truncated", "train(model(), labelled=False)"),
    "frozen": ("config.no-gradients", "train(model().requires_grad_(False))"),
    "target": (
        "model.unknown-target",
        "peft.get_peft_model(model(), peft.LoraConfig(target_modules=['query']))",
    ),
    "template": (
        "model.no-template",
        "t = AutoTokenizer.from_pretrained('model'); t.chat_template = None\n"
        "t.apply_chat_template([{'role': 'user', 'content': 'a'}])",
    ),
    "newer": (
        "model.too-new",
        "os.mkdir('new'); open('new/config.json', 'w').write('{\"model_type\": \"llama99\"}')\n"
        "AutoModelForCausalLM.from_pretrained('new')",
    ),
    "json": (
        "data.syntax",
        "open('bad.jsonl', 'w').write('{\"a\": 1}\\n{\"a\": \\n{\"a\": 3}\\n')\n"
        "datasets.load_dataset('json', data_files='bad.jsonl', cache_dir='cache')",
    ),
    "ram": ("host.ram", "torch.empty(2**60, dtype=torch.uint8)"),
}
KILLED_RANK = """
import os, signal, torch, torch.distributed as distributed
distributed.init_process_group("gloo")
for step in range(9):
    if (distributed.get_rank(), step) == (1, 3):
        os.kill(os.getpid(), signal.SIGKILL)
    distributed.all_reduce(torch.ones(1))
    print(f"step {step} loss {2 - step / 10}", flush=True)
"""
OFFLINE = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture(scope="module")
def logs(tmp_path_factory, torch_python):
    root = Project(tmp_path_factory.mktemp("failures") / "project").root
    scripts = json.dumps({name: script for name, (_, script) in FAILURES.items()})
    command, env = [torch_python, "-c", RUN_EACH], os.environ | OFFLINE
    subprocess.run(command, input=scripts, text=True, cwd=root, env=env, check=True, timeout=600)
    return root


@pytest.mark.parametrize("name", FAILURES)
def test_a_real_failure_gets_its_cause(gpuready, logs, name):
    log = logs / f"{name}.log"
    assert gpuready("diagnose", log, "--json").json["cause"] == FAILURES[name][0], log.read_text()


def test_a_rank_that_is_killed_under_torchrun(gpuready, tmp_path, torch_python):
    (tmp_path / "train.py").write_text(KILLED_RANK)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    with (tmp_path / "run.log").open("wb") as log:
        command = [torch_python, "-m", "torch.distributed.run", *flags, "train.py"]
        subprocess.run(command, stdout=log, stderr=log, env=os.environ | OFFLINE, timeout=300)
    report = gpuready("diagnose", "run.log", "--json").json
    assert (report["cause"], report["evidence"]["rank"]) == ("host.ram", 1)
