"""Do the sessions reach every line of the forward pass and kernels, and notice a wrong one?"""

import json
import os
import random
import shutil
from collections import Counter

import pytest

from gpuready.base import process
from gpuready.engine.bench import random_ids
from gpuready.engine.build import CompileError, build, source_folder
from gpuready.engine.models import open_tiny
from gpuready.engine.runner import Engine
from gpuready.project import Project
from gpuready.regression import cuda, session
from gpuready.regression.suite import SUITE
from gpuready.telemetry.thresholds import Thresholds
from regression.mutants import DEVICE, HOST, SOURCES, mutants

pytestmark = pytest.mark.slow

SAMPLE = int(os.environ.get("GPUREADY_MUTANTS", "60"))
SEED = int(os.environ.get("GPUREADY_MUTANT_SEED", "0"))
BY_THE_CLOCK = ("engine.too-slow", "engine.disk-bound", "engine.bad-profile")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """With builds of its own: one that was kept would hold the counts of an earlier run."""
    return Project(tmp_path_factory.mktemp("blind spots"))


def cpu_session(project, python, sources=None):
    report = session.regress(project, backend="cpu", python=python, sources=sources)
    return [f for f in report.checks if f.blocks() and f.code not in BY_THE_CLOCK]


def cuda_session(project, sources=None):
    finding = cuda.emulated.judge(cuda.CudaFacts(project, Thresholds(), sources=sources))
    return [finding] if finding.status != "pass" else []


@pytest.mark.skipif(not shutil.which("gcov"), reason="gcov is not installed")
def test_the_sessions_reach_every_line(project, warm_workers, monkeypatch):
    for name in ("CFLAGS", "CXXFLAGS", "LDFLAGS"):
        monkeypatch.setenv(name, "--coverage -O1 -w")
    assert cpu_session(project, warm_workers) + cuda_session(project) == []
    out = build(project).path.parents[1]
    reached = Counter()
    for data in out.rglob("*.gcda"):
        report = process.run(
            ["gcov", "--json-format", "--stdout", data], cwd=out.parent / "sources"
        )
        for file in json.loads(report.stdout)["files"]:
            name = os.path.relpath(file["file"], "src")
            for line in file["lines"] if name in (*HOST, *DEVICE) else ():
                reached[name, line["line_number"]] += line["count"]
    assert {name for name, _ in reached} == {*HOST, *DEVICE}
    missed = [
        f"{name}:{number} {text.strip()}"
        for (name, number), count in reached.items()
        if not count
        and "__builtin_unreachable"
        not in (text := (SOURCES / name).read_text().split("\n")[number - 1])
    ]
    print(f"{len(reached) - len(missed)} of {len(reached)} lines are reached")
    assert missed == []


def other_outputs(project, path, backend):
    """From work that the sessions never do: wider models, other lengths, formats and caches."""
    engine, outputs = Engine(path, backend, timeout=120), []
    wider = {"hidden_size": 256, "intermediate_size": 288, "vocab_size": 70}
    for index, (name, (config, _, packing)) in enumerate(SUITE.items()):
        heads = {key: 3 * config[key] for key in ("num_attention_heads", "num_key_value_heads")}
        model = open_tiny(project, f"wide {name}", config | wider | heads, packing)
        quant = ("q4_0", "f16", "q8_0", "f32", "bf16")[index % 5]
        ids = random_ids(140 + 11 * index, 70)
        options = {"prompt_length": len(ids) - 9, "expert_slots": (3, None)[index % 2]}
        for kernels in engine.kernel_sets() if backend == "cpu" else [None]:
            options["kernels"] = kernels
            result = engine.run("replay", model.gguf(quant), ids, options, logits=True)
            hits = [stage.expert_hits for stage in result.run.prefills + result.run.decodes]
            logits = result.logits is not None and result.logits.tobytes()
            outputs.append((result.finished.returncode, hits, logits))
    return outputs


def test_the_sessions_catch_95_percent_of_the_mutants_that_change_any_output(
    project, warm_workers, tmp_path, monkeypatch
):
    """A mutant that a session passes counts as missed if it changes one bit of other work."""
    for name in ("CFLAGS", "CXXFLAGS"):
        monkeypatch.setenv(name, "-O1 -Wno-unused -Wno-unused-parameter -Wno-empty-body")
    for module in (session, cuda):
        monkeypatch.setattr(module, "TIMEOUT", 30)  # a sound run takes a second or two
    copy = shutil.copytree(source_folder(), tmp_path / "engine")
    assert cpu_session(project, warm_workers, copy) + cuda_session(project, copy) == []

    def outputs(backend):
        return other_outputs(project, build(project, backend, sources=copy).path, backend)

    def outcome(mutant):
        backend = "emulated" if mutant.file in DEVICE else "cpu"
        try:
            build(project, backend, sources=copy)
        except CompileError:
            return "invalid"
        if backend == "cpu" and cpu_session(project, warm_workers, copy):
            return "caught"
        shared = not mutant.file.startswith("cpu/")
        if shared and cuda_session(project, copy):
            return "caught"
        backends = {backend, "emulated"} if shared else {backend}
        return "equivalent" if all(outputs(name) == sound[name] for name in backends) else "missed"

    sound = {backend: outputs(backend) for backend in ("cpu", "emulated")}
    every, tally = list(mutants()), Counter()
    # In the order of their files, each mutant recompiles only what that one file is part of.
    for mutant in sorted(random.Random(SEED).sample(every, SAMPLE)):
        (copy / "src" / mutant.file).write_text(mutant.source())
        tally[verdict := outcome(mutant)] += 1
        print(verdict, mutant, flush=True)
        shutil.copy(SOURCES / mutant.file, copy / "src" / mutant.file)
    print(f"{SAMPLE} of {len(every)} mutants: {dict(tally)}")
    assert tally["caught"] >= max(0.95 * (tally["caught"] + tally["missed"]), SAMPLE / 2)
