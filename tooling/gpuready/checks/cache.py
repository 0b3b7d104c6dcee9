"""Answers of slow workers, kept until anything that they depend on changes."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path

from gpuready import workers
from gpuready.base.files import atomic_write, fingerprint, hash_file
from gpuready.base.process import Finished
from gpuready.base.version import __version__
from gpuready.facts import WORKER_TIMEOUT, Facts
from gpuready.workers import client
from gpuready.workers.protocol import Answer, Request, Worker


def _software(facts: Facts) -> list[object]:
    """All the code that a worker's answer depends on. Reinstalling a package changes its date."""
    packages = [
        (str(p), p.metadata.stat().st_mtime_ns) for p in facts.environment.packages.values()
    ]
    ours = [hash_file(file) for file in sorted(Path(workers.__file__).parent.rglob("*.py"))]
    return [__version__, facts.interpreter.executable, packages, ours]


def proof_file(facts: Facts, *depends_on: object) -> Path:
    """Where a result is kept while those things, and all the software, stay as they are."""
    return facts.project.state("proofs") / fingerprint(_software(facts), *depends_on)


def call_cached(
    facts: Facts,
    worker: Worker[Request, Answer],
    request: Request,
    *,
    depends_on: object,
    env: client.Variables,
    announce: Callable[[], None],
) -> client.Reply[Answer]:
    """Call a worker in the target interpreter. Only success is kept."""
    file = proof_file(facts, worker.module, request, depends_on)
    if file.exists():
        return client.Reply(worker.module, json.loads(file.read_bytes()), Finished(0, "", ""))
    announce()
    python = facts.interpreter.executable
    reply = client.call(python, worker, request, timeout=WORKER_TIMEOUT, env=env)
    if not reply.problem:
        atomic_write(file, json.dumps(reply.answers))
    return reply
