"""`--help`: the commands by when they are needed, each with examples, and what flags take."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Sequence

from invoke.collection import Collection
from invoke.parser.argument import Argument

from gpuready.base.commands import program_name
from gpuready.base.console import WIDTH

# The first example of each command is shown in the overview.
GROUPS: dict[str, dict[str, tuple[str, ...]]] = {
    "The three that matter": {
        "preflight": (
            '--for-gpu "RTX 4090" -- python train.py',
            '--config qlora.yml --for-gpu "RTX 4090"',
            '--for-gpu "4x H100" --price 10',
            "--quick --only gpu,driver,torch",
        ),
        "fix-torch": ("--dry-run", "--yes", "--undo"),
        "regress": ("--backend cuda", "--model outputs/run/export --save-baseline"),
    },
    "Before you rent": {
        "fit": ("Qwen/Qwen3-8B", "Qwen/Qwen3-8B --method qlora --length 4096 --data chats.jsonl"),
        "init": ("--model Qwen/Qwen3-8B --data chats.jsonl",),
        "setup": ("--config qlora.yml", "--device cpu", "--python /opt/venv"),
        "prepare": ("--source chats.jsonl", "--columns prompt=question,completion=answer"),
        "inspect": ("--row 3", "--config qlora.yml --row 3", "-- python train.py"),
        "threshold": ("--json",),
    },
    "On the machine": {
        "gpu-check": ("--seconds 300", "--markdown"),
        "train": (
            "--resume --config qlora.yml",
            "--max-cost 20 --price 1.5",
            "--max-steps 20",
            "--retries 2 -- python train.py",
            "--nproc-per-node 4 --set training.sharding=fsdp",
        ),
        "watch": ("--stall-minutes 20 -- axolotl train qlora.yml",),
        "all": ("--train", "--config qlora.yml"),
    },
    "When something goes wrong": {
        "diagnose": ("train.log", "logs/ --config qlora.yml"),
        "explain": ("torch.arch", '"Xid 79"'),
    },
    "After training": {
        "evaluate": ("--rows 50", "--config qlora.yml", "--adapter out --data held-out.jsonl"),
        "export": ("--adapter outputs/run/adapter --quant q4_0",),
        "generate": ('--adapter outputs/run/adapter --prompt "Hello"',),
    },
    "Working on the engine, or on gpuready": {
        "build": ("--backend cuda",),
        "bench": ("--quant q4_0 --threads 4",),
        "telemetry": ("engine.log",),
        "hardware": ("--only gpu-check,lora",),
    },
}
_EXAMPLES = {name: examples for group in GROUPS.values() for name, examples in group.items()}
# By the flag's name, or as command.flag where one command differs.
_VALUES = {
    "FILE": "config junit html log telemetry.file evaluate.data",
    "DIR": "out adapter",
    "PATH": "python engine export.out",
    "N": "row rows tokens threads seed seconds max-steps expert-mb nproc-per-node nnodes node-rank"
    " length batch retries",
    "NUMBER": "temperature top-p max-rejected stall-minutes max-hours",
    "SECONDS": "join-timeout",
    "DOLLARS": "price max-cost",
    "FILE|URL": "prices",
    "NAME": "trainer method file rdzv-id",
    "NAME,...": "only",
    "NAME|FILE": "chat-template",
    "CODE": "code",
    "CODE,...": "ignore",
    "SM,...": "arch",
    "KEY=VALUE": "set",
    "PART=FIELD,...": "columns",
    "MODEL": "model",
    "SOURCE": "source data",
    "CARD": "for-gpu",
    "VERSION": "torch for-driver",
    "REVISION": "against",
    "TEXT": "prompt system",
    "TYPE": "quant dtype",
    "COMMAND": "on-exit",
    "HOST": "master-addr",
    "PORT": "master-port",
    "HOST:PORT": "rdzv-endpoint",
    "lora|qlora|full": "fit.method",
    "cuda|cpu": "device",
    "auto|cuda|cpu": "all.device setup.device evaluate.device",
    "cpu|cuda|emulated": "backend",
    "cpu|cuda": "regress.backend",
    "kernel|static": "verify",
    "static|c10d": "rdzv-backend",
    "avx512|avx2|portable": "kernels",
}
_VALUE_OF = {flag: value for value, flags in _VALUES.items() for flag in flags.split()}
_FLAG_COLUMN = 27


def examples(command: str) -> list[str]:
    return [f"{program_name()} {command} {words}" for words in _EXAMPLES.get(command, ())]


def value_of(command: str, flag: Argument) -> str:
    """What stands for the flag's value; empty for a switch."""
    name = _spelt(flag)
    return _VALUE_OF.get(f"{command}.{name}") or _VALUE_OF.get(name, "") if flag.takes_value else ""


def overview(tasks: Collection) -> str:
    lines = ["Usage: gpuready COMMAND [--flags]"]
    for heading, commands in GROUPS.items():
        lines += ["", f"{heading}:"]
        for name in commands:
            summary = (tasks[name].__doc__ or "").partition("\n")[0]
            lines += [f"  {name:<11}{summary}", f"  {'':<11}$ {examples(name)[0]}"]
    lines += ["", "`gpuready COMMAND --help` gives a command's flags. There are also --version and"]
    return "\n".join([*lines, "--print-completion-script bash|zsh|fish."])


def page(command: str, operands: Sequence[str], about: str, flags: Sequence[Argument]) -> str:
    lines = [f"Usage: {program_name()} {command} {' '.join(operands)}", "", inspect.cleandoc(about)]
    lines += ["", "Flags:"]
    for flag in flags:
        value = value_of(command, flag)
        name, text = f"  --{_spelt(flag)} {value}".rstrip(), flag.help or ""
        margin = " " * _FLAG_COLUMN
        below = textwrap.wrap(
            text.removeprefix(f"{value}: "),
            WIDTH,
            initial_indent=margin,
            subsequent_indent=margin,
            break_on_hyphens=False,
        )
        fits = len(name) + 2 <= _FLAG_COLUMN
        lines += [name + below[0][len(name) :], *below[1:]] if fits else [name, *below]
    return "\n".join(lines)


def _spelt(flag: Argument) -> str:
    return flag.names[0].replace("_", "-")
