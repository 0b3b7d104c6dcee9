"""Driving colibri, or our engine in its place, by colibri's environment variables."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import msgspec

from gpuready.base import process
from gpuready.base.errors import UserError
from gpuready.engine.build import PROGRAM
from gpuready.engine.models import find_gguf, find_tokenizer
from gpuready.engine.runner import Engine, Option, Result
from gpuready.project import Project
from gpuready.telemetry.interface import Fields, parse_run

DEFAULT_REFERENCE = "ref_glm.json"


class _Unstated(int):
    """A default, told apart from the same number that a caller gives."""


_DEFAULT_CAP = _Unstated(4)


class _Reference(msgspec.Struct):
    prompt_ids: list[int]
    full_ids: list[int]
    tf_pred: list[int] = []


def run_engine(
    overlay: Mapping[str, str],
    *,
    engine: process.Argument,
    snap: process.Argument,
    cap: int = _DEFAULT_CAP,
    ebits: int = 4,
    dbits: int = 4,
    timeout: float = 600,
) -> tuple[Fields, process.Finished]:
    """Returns what `parse_run` finds, with `returncode`, and the finished process."""
    added: Fields = {}
    if Path(engine).name.startswith(PROGRAM):
        variables = {**os.environ, **overlay}
        ours = Engine(Path(engine), timeout=timeout)
        if variables.get("COLI_CUDA") == "1":
            ours = replace(ours, backend="emulated" if "emulated" in ours.backends() else "cuda")
        # As colibri does, go beyond the default as far as memory allows.
        raised = isinstance(cap, _Unstated) and variables.get("CAP_RAISE") != "0"
        result, added = _run_ours(
            ours, variables, os.fspath(snap), None if raised else cap, ebits, dbits
        )
        finished = result.finished
    else:
        command = [engine, *map(str, (cap, ebits, dbits))]
        finished = process.run(command, env={**overlay, "SNAP": os.fspath(snap)}, timeout=timeout)
    fields = parse_run(finished.stdout, finished.stderr) | added
    fields["parsed"] |= added.keys()
    return fields | {"returncode": finished.returncode}, finished


def _quant(bits: int) -> str:
    return "q4_0" if bits <= 4 else "q8_0" if bits <= 8 else "f32"


def _run_ours(
    engine: Engine, variables: Mapping[str, str], snap: str, cap: int | None, ebits: int, dbits: int
) -> tuple[Result, Fields]:
    project = Project.find()
    name = os.path.abspath(snap) if os.path.exists(snap) else snap
    model = find_gguf(project, name, _quant(dbits), _quant(ebits))
    options: dict[str, Option] = {"expert_slots": cap, "device": variables.get("COLI_GPU")}
    if "PROMPT" in variables:
        ids = find_tokenizer(project, name).encode(variables["PROMPT"], add_special_tokens=True)
        for flag, variable in {"tokens": "NGEN", "temperature": "TEMP", "seed": "SEED"}.items():
            options[flag] = variables.get(variable)
        return engine.run("generate", model, ids, options), {}

    reference = _read_reference(Path(variables.get("REF", DEFAULT_REFERENCE)))
    prompt, full = reference.prompt_ids, reference.full_ids
    if "REPLAY" in variables:
        # Each token of the continuation costs one step, so the first step is the prompt's last.
        options["prompt_length"] = len(prompt) - 1
        return engine.run("replay", model, full[:-1], options), {}
    if "TF" not in variables:
        options |= {"tokens": len(full) - len(prompt), "stop": -1}
        return engine.run("generate", model, prompt, options), {}

    result = engine.run("teacher", model, full, options, logits=True)
    if result.logits is None:
        return result, {}
    pairs = list(zip(result.logits.argmax(axis=1).tolist(), reference.tf_pred, strict=False))
    wrong = {position: got for position, (got, expected) in enumerate(pairs) if got != expected}
    return result, {"tf_match": (len(pairs) - len(wrong), len(full)), "tf_mismatches": wrong}


def _read_reference(path: Path) -> _Reference:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Reference)
    except (OSError, ValueError) as error:
        raise UserError(
            f"cannot read the reference {path}: {error}",
            "set REF to a JSON file with prompt_ids, full_ids and tf_pred",
        ) from error
