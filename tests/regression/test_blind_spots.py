"""Do the sessions reach every line that computes, and notice a wrong line anywhere?"""

import json
import os
import random
import shutil
from collections import Counter
from fnmatch import fnmatch
from functools import partial

import msgspec
import pytest

from gpuready.base import process
from gpuready.engine.bench import random_ids
from gpuready.engine.build import (
    KERNEL_CHECK,
    PROGRAM,
    CompileError,
    build,
    build_folder,
    source_folder,
)
from gpuready.engine.models import open_tiny
from gpuready.engine.runner import Engine, EngineFailed
from gpuready.machine.interpreter import read_interpreter
from gpuready.regression import checks, cuda
from gpuready.regression.fixtures import open_fixture
from gpuready.regression.native import Native
from gpuready.regression.suite import SUITE
from gpuready.telemetry.thresholds import Thresholds
from regression.mutants import FILES, SOURCES, mutants

pytestmark = pytest.mark.slow

SAMPLE = int(os.environ.get("GPUREADY_MUTANTS", "60"))
SEED = int(os.environ.get("GPUREADY_MUTANT_SEED", "0"))
# Cheapest first. Those that judge by the clock are left out, as a busy machine could trip them.
CHECKS = (
    checks.telemetry, checks.cache, checks.oracle, checks.determinism, checks.sampler,
    checks.interface,
)  # fmt: skip
TIMEOUT, CPU_SECONDS = 30, 4  # a sound run takes under a second
CHEAP = "-O1 -Wno-unused -Wno-unused-parameter -Wno-empty-body"


def matching(*patterns):
    return {name for name in FILES if any(fnmatch(name, pattern) for pattern in patterns)}


COMPUTING = matching(
    "forward.c", "mixture.c", "rope.c", "routing.h", "panels.c", "cpu/attention.c",
    "cpu/multiply.c", "cpu/routing.c", "cpu/*_generic.h", "cuda/*.cuh",
)  # fmt: skip
# What is not for a device alone, but can act differently on one.
SHARED = matching("backend.*", "experts.*", "for*", "mixture.*", "model.*", "routing.h", "tele*")


@pytest.fixture
def first_failure(project, warm_workers, monkeypatch):
    """The code of a session's first check that fails, if one does."""
    monkeypatch.setattr(cuda, "TIMEOUT", TIMEOUT)
    interpreter, tiny = read_interpreter(warm_workers), open_fixture(project, "tiny")

    def findings(backend, sources):
        if backend == "emulated":
            yield cuda.emulated.judge(cuda.CudaFacts(project, Thresholds(), sources=sources))
            return
        engine = Engine(build(project, sources=sources).path, timeout=TIMEOUT)
        adapter = Native(engine, tiny, Thresholds(), interpreter)
        yield from (check.judge(adapter) for check in CHECKS)

    def run(backend, sources=None):
        return next(
            (f.code or f.status for f in findings(backend, sources) if f.status != "pass"), None
        )

    return run


@pytest.mark.skipif(not shutil.which("gcov"), reason="gcov is not installed")
def test_the_sessions_reach_every_line(project, first_failure, monkeypatch):
    for name in ("CFLAGS", "CXXFLAGS", "LDFLAGS"):
        # Atomic counters are slow, and only a count of zero matters here.
        monkeypatch.setenv(name, "--coverage -fprofile-update=single -O1 -w")
    out = build(project).path.parents[1]
    for earlier in out.rglob("*.gcda"):
        earlier.unlink()
    assert (first_failure("cpu"), first_failure("emulated")) == (None, None)
    reached = Counter()
    for data in out.rglob("*.gcda"):
        report = process.run(
            ["gcov", "--json-format", "--stdout", data], cwd=out.parent / "sources"
        )
        for file in json.loads(report.stdout)["files"]:
            name = os.path.relpath(file["file"], "src")
            for line in file["lines"] if name in COMPUTING else ():
                reached[name, line["line_number"]] += abs(line["count"])
    assert {name for name, _ in reached} == COMPUTING
    missed = [
        f"{name}:{number} {text.strip()}"
        for (name, number), count in reached.items()
        if not count
        and "__builtin_unreachable"
        not in (text := (SOURCES / name).read_text().split("\n")[number - 1])
    ]
    print(f"{len(reached) - len(missed)} of {len(reached)} lines are reached")
    assert missed == []


def other_work(project, folder, backend):
    """What the sessions never do: wider models, other lengths, formats, caches and damage."""
    wider = {"hidden_size": 256, "intermediate_size": 288, "vocab_size": 70}
    for index, (name, (config, _, packing)) in enumerate(SUITE.items()):
        heads = {key: 3 * config[key] for key in ("num_attention_heads", "num_key_value_heads")}
        source = open_tiny(project, f"wide {name}", config | wider | heads, packing)
        model = source.gguf(("q4_0", "f16", "q8_0", "f32", "bf16")[index % 5])
        count = 140 + 11 * index if backend == "cpu" or index == 2 else 12 + 2 * index
        options = {"prompt_length": count - 3, "expert_slots": (3, None)[index % 2], "threads": 4}
        yield "replay", model, random_ids(count, 70), options
    yield "teacher", model, random_ids(20, 70), {"every": 3}
    if backend != "cpu":
        return
    for seed, (temperature, top_p) in enumerate([(0, 1), (0.9, 1), (1.2, 0.7), (3, 0.97)]):
        options = {"temperature": temperature, "top_p": top_p, "seed": seed, "tokens": 90}
        yield "generate", model, [3, 4], options | {"stop": [None, [5, 69]][seed % 2]}
    for options in ({"threads": 0}, {"kernels": "mmx"}, {"repeat": 1.5}, {"backend": "tpu"}):
        yield "replay", model, [1], options
    whole, generator = (
        open_tiny(project, "tiny llama", SUITE["llama"].config).gguf("f32"),
        random.Random(0),
    )
    for case in range(30):
        content = bytearray(whole.read_bytes())
        content[generator.randrange(2000)] ^= 1 << generator.randrange(8)
        (file := folder / f"{case}.gguf").write_bytes(content)
        yield "teacher", file, [1, 2], {}


def outputs(engine, work):
    """All that each run says and writes, but for what is measured."""
    measured = {"load_seconds", "peak_memory_bytes", "seconds", "tok_s", "profile", "latency_ms"}
    by_chance = {"launches", "synchronizations"}

    def exact(value):
        if isinstance(value, dict):
            # Streamed experts are launched in the groups in which they happen to arrive.
            varying = measured | (by_chance if value.get("expert_misses") else set())
            return {key: exact(item) for key, item in value.items() if key not in varying}
        return [exact(item) for item in value] if isinstance(value, tuple) else value

    for mode, model, ids, options in work:
        many = mode == "replay" and engine.backend == "cpu"
        for kernels in engine.kernel_sets() if many else [None]:
            result = engine.run(mode, model, ids, {"kernels": kernels} | options, logits=True)
            logits = result.logits is not None and result.logits.tobytes()
            said = exact(msgspec.to_builtins(result.run)), result.finished.stderr
            yield result.finished.returncode, said, logits


@pytest.fixture
def bounded(monkeypatch):
    """A mutant that loops, or writes or allocates without end, is stopped early."""
    run = process.run
    limits = f'ulimit -c 0 -t {CPU_SECONDS} -f 200000 -d 2000000; exec "$@"'

    def limited(command, **options):
        is_ours = os.path.basename(command[0]) in (PROGRAM, KERNEL_CHECK)
        return run(["bash", "-c", limits, "-", *command] if is_ours else command, **options)

    monkeypatch.setattr(process, "run", limited)


@pytest.mark.usefixtures("bounded")
def test_the_sessions_catch_95_percent_of_the_mutants_that_change_any_output(
    project, first_failure, tmp_path, monkeypatch, request
):
    """A mutant that the sessions pass counts as missed if it changes one bit of other work."""
    for name in ("CFLAGS", "CXXFLAGS"):
        monkeypatch.setenv(name, CHEAP)
    copy = shutil.copytree(source_folder(), tmp_path / "engine")
    request.addfinalizer(partial(shutil.rmtree, build_folder(project, copy)))
    work = {name: list(other_work(project, tmp_path, name)) for name in ("cpu", "emulated")}

    def engine(backend):
        return Engine(build(project, backend, sources=copy).path, backend, TIMEOUT)

    def changes_output(backend):
        pairs = zip(outputs(engine(backend), work[backend]), sound[backend], strict=False)
        try:
            return any(found != expected for found, expected in pairs)
        except EngineFailed:
            return True

    def outcome(file):
        backend = "emulated" if file.startswith("cuda/") else "cpu"
        try:
            program = engine(backend).path.read_bytes()
        except CompileError:
            return "not compiled", ""
        unchanged = program == programs[backend]
        if not unchanged and (code := first_failure(backend, copy)):
            return "caught", code
        changed = not unchanged and changes_output(backend)
        # The emulator's session is the slowest, so it is spared what changes nothing there.
        if file in SHARED and changes_output("emulated"):
            code = first_failure("emulated", copy)
            return ("caught", code) if code else ("missed", "")
        return ("missed" if changed else "changed no output"), ""

    assert [first_failure(backend, copy) for backend in work] == [None, None]
    programs = {backend: engine(backend).path.read_bytes() for backend in work}
    sound = {backend: list(outputs(engine(backend), work[backend])) for backend in work}
    assert not any(map(changes_output, work))
    every, tally = list(mutants()), Counter()
    # In the order of their files, each mutant recompiles only what that one file is part of.
    for mutant in sorted(random.Random(SEED).sample(every, SAMPLE)):
        (copy / "src" / mutant.file).write_text(mutant.source())
        start = sum(os.times()[:4])
        verdict, code = outcome(mutant.file)
        tally[verdict] += 1
        print(f"{sum(os.times()[:4]) - start:4.1f} s", verdict, code, mutant, flush=True)
        shutil.copy(SOURCES / mutant.file, copy / "src" / mutant.file)
    print(f"{SAMPLE} of {len(every)} mutants: {dict(tally)}")
    assert tally["caught"] >= max(0.95 * (tally["caught"] + tally["missed"]), SAMPLE / 3)
