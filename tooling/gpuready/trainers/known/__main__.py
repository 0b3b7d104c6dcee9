"""`python -m gpuready.trainers.known TRAINER PYTHON` records an installed trainer's keys."""

from __future__ import annotations

import sys
from pathlib import Path

import msgspec

from gpuready.machine.environment import Environment
from gpuready.machine.interpreter import read_interpreter
from gpuready.trainers import trainer_class
from gpuready.trainers.config_trainer import ConfigTrainer
from gpuready.trainers.source import Source


def describe(trainer: str, python: str) -> str:
    """JSON with a key on each line, so that a new release's diff can be read."""
    environment = Environment(read_interpreter(python))
    source, reader = Source(environment, environment.packages[trainer]), trainer_class(trainer)
    assert issubclass(reader, ConfigTrainer)
    parts = []
    for part in reader.all_parts(source):
        keys = sorted(reader.read_keys(source, part).items())
        lines = (f'"{name}":{msgspec.json.encode(key).decode()}' for name, key in keys)
        parts.append(f'"{part}":{{\n' + ",\n".join(lines) + "}")
    return f'{{"version":"{source.version}","parts":{{\n' + ",\n".join(parts) + "}}\n"


if __name__ == "__main__":
    name, interpreter = sys.argv[1:]
    Path(__file__).with_name(f"{name}.json").write_text(describe(name, interpreter), "utf-8")
