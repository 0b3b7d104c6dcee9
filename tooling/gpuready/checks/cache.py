"""Answers of slow workers, kept until anything that they depend on changes."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path

from gpuready import workers
from gpuready.base.files import atomic_write, fingerprint, hash_file
from gpuready.base.version import __version__
from gpuready.checks.facts import Facts
from gpuready.workers import client
from gpuready.workers.protocol import Message


def _software(facts: Facts) -> list[object]:
    """All the code that a worker's answer depends on. Reinstalling a package changes its date."""
    packages = [
        (str(p), p.metadata.stat().st_mtime_ns) for p in facts.environment.packages.values()
    ]
    ours = [hash_file(file) for file in sorted(Path(workers.__file__).parent.rglob("*.py"))]
    return [__version__, facts.interpreter.executable, packages, ours]


def remembered(
    facts: Facts, key: object, ask: Callable[[], client.Reply]
) -> tuple[list[Message], str | None]:
    """A worker's messages and its failure. Only success is remembered."""
    file = facts.project.state("proofs") / fingerprint(_software(facts), key)
    if file.exists():
        return json.loads(file.read_text()), None
    reply = ask()
    problem = (reply.messages or [{}])[-1].get("error") or (
        reply.failure and f"Python {reply.failure}"
    )
    if not problem:
        atomic_write(file, json.dumps(reply.messages))
    return reply.messages, problem
