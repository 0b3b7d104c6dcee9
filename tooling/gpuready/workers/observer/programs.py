"""Programs that would change this machine, or that it lacks: `python -m <this> NAME WORD...`."""

from __future__ import annotations

import argparse
import os
import re
import shutil
import sys
from collections.abc import Sequence

from gpuready.workers.observer import launchers
from gpuready.workers.observer.card import visible_cards
from gpuready.workers.observer.record import do_without, finish, note, settings

_CHANGES = {"install", "uninstall"}


def stand_in_for_pip() -> None:
    """For `python -m pip` and pip's full path, which no folder on PATH can hide."""
    words = sys.orig_argv
    is_pip = any(re.fullmatch(r"pip[\d.]*(exe)?", os.path.basename(word)) for word in words[1:3])
    if is_pip and _CHANGES & set(words):
        _install(words)
        finish()


def _install(words: Sequence[str]) -> None:
    if "install" in words:
        note(installs=words[words.index("install") + 1 :])
    do_without("installing packages")


def _deepspeed(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="deepspeed")
    for flag in ("include", "exclude", "hostfile", "master_port", "master_addr", "launcher"):
        parser.add_argument(f"--{flag}")
    parser.add_argument("--num_gpus", "--num_accelerators", type=int)
    parser.add_argument("--num_nodes", type=int, default=1)
    parser.add_argument("--module", action="store_true")
    parser.add_argument("--no_python", action="store_true")
    parser.add_argument("--no_local_rank", action="store_true", dest="use_env")
    parser.add_argument("training_script")
    parser.add_argument("training_script_args", nargs=argparse.REMAINDER)
    told = parser.parse_known_args(words)[0]
    included = told.include and len(told.include.partition(":")[2].split(","))
    launchers.start(told, included or told.num_gpus or visible_cards() or 1, told.num_nodes)


def _nvidia_smi(words: Sequence[str]) -> None:
    card = settings["card"]
    assert card, "only then is it stood in for"
    mebibytes, unit = card["memory"] >> 20, "" if "nounits" in "".join(words) else " MiB"
    known = {"name": card["name"], "compute_cap": "{}.{}".format(*card["capability"])}
    known |= dict.fromkeys(("memory.total", "memory.free"), f"{mebibytes}{unit}")
    asked = next((word.partition("=")[2] for word in words if word.startswith("--query-gpu")), "")
    if asked and "noheader" not in "".join(words):
        print(asked)
    for index in range(card["count"]):
        fields = ((known | {"index": str(index)}).get(name, "0") for name in asked.split(","))
        print(", ".join(fields) if asked else f"GPU {index}: {card['name']}")


def main(name: str, *words: str) -> None:
    if name == "deepspeed":
        _deepspeed(words)
    elif name == "nvidia-smi":
        _nvidia_smi(words)
    elif name in ("sudo", "srun") or (name in ("uv", "conda", "mamba") and words[:1] == ("run",)):
        rest = words[name not in ("sudo", "srun") :]
        start = next(n for n, word in enumerate(rest) if word.endswith(".py") or shutil.which(word))
        command = [*[sys.executable] * rest[start].endswith(".py"), *rest[start:]]
        os.execvp(command[0], command)
    elif name.startswith(("pip", "uv")):
        _install(words)
    else:
        do_without(name)


if __name__ == "__main__":
    main(*sys.argv[1:])
