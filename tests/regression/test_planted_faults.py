"""Each fault is planted in a copy of the source, and must be caught by its own check."""

import shutil
from typing import NamedTuple

import pytest

from engine.support import needs_nvcc
from gpuready.base.files import locked
from gpuready.engine.build import build, build_folder, source_folder
from gpuready.engine.runner import Engine
from gpuready.regression import baseline
from gpuready.regression.checks import CHECKS
from gpuready.regression.cuda import CudaFacts
from gpuready.regression.fixtures import open_fixture
from gpuready.regression.native import Native
from gpuready.regression.session import regress
from gpuready.telemetry.thresholds import Thresholds


class Fault(NamedTuple):
    file: str
    sound: str
    faulty: str
    check: str
    code: str


ORACLE = ("engine.oracle", "engine.wrong-logits")
SAMPLING = ("engine.sampling", "engine.wrong-sample")
LRU = ("engine.cache", "engine.cache-not-lru")
INTERFACE = ("engine.interface", "engine.wrong-behaviour")
REPEAT = ("engine.determinism", "engine.nondeterministic")
KERNEL = ("cuda.emulated", "cuda.wrong-kernel")
CPU_FAULTS = {
    "a quantization scale 3% off": Fault(
        "cpu/kernels_generic.h", "largest / 127;", "largest / 123;", *ORACLE
    ),
    "a wrong offset in Q6_K": Fault(
        "cpu/kernels_generic.h", "Q6_K: return 32;", "Q6_K: return 31;", *ORACLE
    ),
    "a fault in the portable kernels alone": Fault(
        "cpu/kernels_portable.c", "(x[1] + x[3])", "(x[1] + x[1])", *ORACLE
    ),
    "a RoPE angle 1% off": Fault(
        "rope.c", "position * frequency;", "position * frequency * 1.01f;", *ORACLE
    ),
    "a NaN at one position": Fault(
        "rope.c", "= sinf(angle)", "= (position == 70 ? NAN : sinf(angle))", *ORACLE
    ),
    "RoPE wrong from position 256": Fault(
        "rope.c", "(float)position * frequency", "(float)(position % 256) * frequency", *ORACLE
    ),
    "the key norm with the query's weights": Fault(
        "forward.c", "layers[layer].k_norm", "layers[layer].q_norm", *ORACLE
    ),
    "a dropped attention bias": Fault("forward.c", "layer->k_bias", "NULL", *ORACLE),
    "a window one position too long": Fault(
        "cpu/attention.c", "end - shape->window,", "end - 1 - shape->window,", *ORACLE
    ),
    "a fault in the decode alone": Fault(
        "cpu/attention.c", "if (!job->appended) append", "if (!a->count) append", *ORACLE
    ),
    "no logits": Fault("logits_file.c", "file->rows += count;", "", *ORACLE),
    "a stale expert after eviction": Fault(
        "experts.c",
        "read_expert(cache, layer, expert);",
        "if (cache->clock < 40) read_expert(cache, layer, expert);",
        "engine.cache",
        "engine.cache-changes-output",
    ),
    "a cache that never hits": Fault(
        "experts.c",
        "slots[i].expert == expert",
        "slots[i].expert == expert - 99",
        "engine.cache",
        "engine.cache-ineffective",
    ),
    "a double-counted timer": Fault(
        "cpu/backend.c",
        "    cpu->charged_until = now;",
        "    if (activity != TIME_HEAD) cpu->charged_until = now;",
        "engine.profile",
        "engine.bad-profile",
    ),
    "unseeded sampling": Fault(
        "main.c",
        "options->seed}",
        "(uint64_t)(seconds_now() * 1e9)}",
        "engine.determinism",
        "engine.nondeterministic",
    ),
    "a wait on a resident model": Fault(
        "experts.c",
        "cache->released = cache->handed_out;",
        "cache->released = cache->handed_out;\n"
        "for (double end = seconds_now() + 2e-4; seconds_now() < end;) {}",
        "engine.disk-wait",
        "engine.disk-bound",
    ),
    "telemetry without its end": Fault(
        "telemetry.c", 'begin("end");', 'begin("over");', "engine.telemetry", "engine.garbled"
    ),
    "a crash": Fault(
        "main.c",
        "    report_end(reason);",
        "if (reason) abort();",
        "engine.telemetry",
        "engine.crashed",
    ),
}
# These leave the oracle's logits right. Each is tried on its own check alone, which is far quicker.
HOST_FAULTS = {
    "a sampler that multiplies by the temperature": Fault(
        "sampler.c", "/ sampler->temperature", "* sampler->temperature", *SAMPLING
    ),
    "a temperature 10% off": Fault(
        "sampler.c", "/ sampler->temperature", "/ sampler->temperature / 1.1", *SAMPLING
    ),
    "top-p ignored": Fault("sampler.c", "sampler->top_p < 1", "sampler->top_p < 0", *SAMPLING),
    "a nucleus without its last token": Fault(
        "sampler.c",
        "&& kept < top_p * total",
        "&& (!*count || kept + candidates[*count].weight < top_p * total)",
        *SAMPLING,
    ),
    "a nucleus that is not normalised": Fault(
        "sampler.c", "return kept;", "return total;", *SAMPLING
    ),
    "the last token never drawn": Fault(
        "sampler.c", "count = vocab;", "count = vocab - 1;", *SAMPLING
    ),
    "greedy blind to negative logits": Fault("sampler.c", "top = -INFINITY", "top = 0", *SAMPLING),
    "weights that overflow": Fault("sampler.c", "(logits[id] - top) /", "logits[id] /", *SAMPLING),
    "each random number used twice": Fault(
        "sampler.c",
        "double left = random_unit(&sampler->state) * total;",
        "static double unit; static int calls;\n"
        "double left = (unit = calls++ % 2 ? unit : random_unit(&sampler->state)) * total;",
        *SAMPLING,
    ),
    "a cache that evicts its newest entry": Fault(
        "experts.c",
        "slots[i].last_use < oldest->last_use",
        "oldest->last_use && (!slots[i].last_use || slots[i].last_use > oldest->last_use)",
        *LRU,
    ),
    "a cache that never evicts from its last slot": Fault(
        "experts.c",
        "i = 1; i < cache->slots_per_layer;",
        "i = 1; i < cache->slots_per_layer - 1;",
        *LRU,
    ),
    "a third of the bytes counted": Fault(
        "experts.c", "counts->bytes_read +=", "if (!part) counts->bytes_read +=", *LRU
    ),
    "counts that carry into the next stage": Fault(
        "mixture.c", "    m->counts = (ExpertCounts){0};\n", "", *LRU
    ),
    "a drawn token that is not fed back": Fault(
        "main.c", "decode(run, id, position);", "decode(run, id / 2, position);", *REPEAT
    ),
    "only the first stop token heeded": Fault("main.c", "stops[i]", "stops[0]", *INTERFACE),
    "the end token heeded beside --stop": Fault(
        "main.c", "!options->stop_count && ", "", *INTERFACE
    ),
    "the end token not read": Fault("config.c", '"eos_token_id"', '"bos_token_id"', *INTERFACE),
    "a seed of 32 bits": Fault("options.c", "seed = (uint64_t)", "seed = (uint32_t)", *INTERFACE),
    "a budget in MiB": Fault("main.c", "expert_mb * 1000000", "expert_mb << 20", *INTERFACE),
    "--every from the first id": Fault("main.c", "(count - 1 - position) % every", "0", *INTERFACE),
    "a speed overstated": Fault(
        "telemetry.c", "stage->tokens / MAX", "(stage->tokens + 1) / MAX", *INTERFACE
    ),
    "latencies in seconds": Fault("telemetry.c", "[rank - 1] * 1e3", "[rank - 1]", *INTERFACE),
    "the head's time charged elsewhere": Fault("forward.c", "TIME_HEAD", "TIME_OTHER", *INTERFACE),
    "a file's alignment ignored": Fault(
        "gguf.c", "stated ? (uint64_t)stated->number : 32", "32", *INTERFACE
    ),
    "a wrong default for RoPE's base": Fault(
        "config.c", 'base", 10000', 'base", 100000', *INTERFACE
    ),
    "an unknown setting ignored": Fault("config.c", "if (!v->used &&", "if (!v &&", *INTERFACE),
    "logits that overwrite any file": Fault(
        "logits_file.c", "return !length ||", "return length ||", *INTERFACE
    ),
    "RoPE wrong from position 4096": Fault(
        "rope.c", "(float)position * frequency", "(float)(position % 4096) * frequency", *INTERFACE
    ),
}
NAMED = ("a sampler that multiplies by the temperature", "a cache that evicts its newest entry")
CPU_FAULTS |= {name: HOST_FAULTS.pop(name) for name in NAMED}
FALLBACK = ("return cuda_open(device);", "return cpu_open(kernels, threads);")
CUDA_FAULTS = {
    "no __syncthreads before a sum": Fault(
        "cuda/device.cuh", "__syncthreads(); /* every warp", "/* every warp", *KERNEL
    ),
    "no __syncthreads after loading the query": Fault(
        "cuda/attention.cuh", "__syncthreads(); /* the queries", "/* the queries", *KERNEL
    ),
    "a silent CPU fallback": Fault("backend.c", *FALLBACK, "cuda.emulated", "cuda.silent-fallback"),
    "a CPU that calls itself the device": Fault(
        "backend.c",
        FALLBACK[0],
        '{ Backend *b = cpu_open(kernels, threads); b->name = name; strcpy(b->device, "GPU");'
        " return b; }",
        "cuda.emulated",
        "cuda.not-resident",
    ),
    "a source that does not compile": Fault(
        "backend.c", FALLBACK[0], "return cuda_open();", "cuda.emulated", "cuda.compile-failed"
    ),
    "a device that only whole models show to be wrong": Fault(
        "forward.c",
        "head.scale = config->logit_scale;",
        "head.scale = *s->backend->device ? 1 : config->logit_scale;",
        "cuda.emulated",
        "cuda.disagrees",
    ),
    "scratch memory that is too small": Fault(
        "cuda/backend.cu",
        "reserve(backend, scratch.bytes)",
        "reserve(backend, scratch.bytes - 16)",
        "cuda.emulated",
        "engine.crashed",
    ),
}
CUDA_FAULTS |= {name: CPU_FAULTS[name]._replace(check="cuda.emulated") for name in NAMED}


# One fault for each way of catching them runs by default.
BY_DEFAULT = {
    "a dropped attention bias",
    "a stale expert after eviction",
    "a crash",
    "a silent CPU fallback",
    "a device that only whole models show to be wrong",
    "no __syncthreads before a sum",
    "only the first stop token heeded",
    *NAMED,
}


def cases(faults, quick=BY_DEFAULT):
    """In the order of their files, so that putting a file back seldom costs a compilation."""
    names = sorted(faults, key=lambda name: faults[name].file.replace("cuda/", "~"))
    return [pytest.param(n, marks=() if n in quick else pytest.mark.slow) for n in names]


@pytest.fixture(scope="module")
def copy(project, cpu, emulated, tmp_path_factory):
    """It starts with the sound build's objects, so only what a fault touches is compiled."""
    copy = tmp_path_factory.mktemp("planted")
    sound, faulty = (build_folder(project, sources) for sources in (source_folder(), copy))
    with locked(sound / "lock", "copying the build"):
        shutil.copytree(sound, faulty, dirs_exist_ok=True)
    yield copy
    shutil.rmtree(faulty)


@pytest.fixture
def plant(copy):
    def apply(file, sound, faulty):
        shutil.copytree(source_folder(), copy, dirs_exist_ok=True)
        code = (copy / "src" / file).read_text()
        assert code.count(sound) == 1
        (copy / "src" / file).write_text(code.replace(sound, faulty))
        return copy

    return apply


def failures(report):
    assert (report.verdict, report.exit_code) == ("failed", 1)
    return [(finding.id, finding.code) for finding in report.checks if finding.blocks()]


@pytest.mark.parametrize("name", cases(CPU_FAULTS))
def test_cpu_faults(project, warm_workers, plant, name):
    fault = CPU_FAULTS[name]
    report = regress(project, backend="cpu", python=warm_workers, sources=plant(*fault[:3]))
    assert failures(report) == [(fault.check, fault.code)]


@pytest.mark.parametrize("name", cases(HOST_FAULTS))
def test_host_faults(project, plant, monkeypatch, name):
    fault = HOST_FAULTS[name]
    monkeypatch.setattr(Native, "_suite", [])
    engine = Engine(build(project, sources=plant(*fault[:3])).path, timeout=120)
    adapter = Native(engine, open_fixture(project, "tiny"), Thresholds(), None)
    check = next(check for check in CHECKS if check.id == fault.check)
    assert check.judge(adapter).code == fault.code


@pytest.fixture
def kept(project):
    baseline.save(project, Engine(build(project).path))
    yield
    shutil.rmtree(project.state("baseline"))


@pytest.mark.usefixtures("kept")
def test_more_misses_than_the_baselines_fail(project, plant):
    worse = build(project, sources=plant(*CPU_FAULTS["a cache that never hits"][:3]))
    old, tiny = baseline.find(project, "cpu", None), open_fixture(project, "tiny")
    assert baseline.judge(Engine(worse.path), old, tiny).code == "engine.more-work"


@pytest.mark.usefixtures("kept")
def test_a_faulty_build_is_not_saved_as_the_baseline(project, warm_workers, plant):
    sources = plant(*CPU_FAULTS["a RoPE angle 1% off"][:3])
    regress(project, backend="cpu", python=warm_workers, sources=sources, save_baseline=True)
    assert baseline.find(project, "cpu", None).path.read_bytes() == build(project).path.read_bytes()


@needs_nvcc
@pytest.mark.slow
def test_a_silent_fallback_in_the_real_cuda_build(project, plant):
    report = regress(project, backend="cuda", sources=plant("backend.c", *FALLBACK))
    assert ("cuda.init", "cuda.silent-fallback") in failures(report)


@pytest.mark.parametrize("name", cases(CUDA_FAULTS, BY_DEFAULT - {*NAMED}))
def test_cuda_faults_need_neither_a_gpu_nor_nvcc(project, plant, monkeypatch, name):
    fault = CUDA_FAULTS[name]
    monkeypatch.setenv("CUDACXX", "absent")
    monkeypatch.setattr(CudaFacts, "suite", [])  # the tiny model alone shows each of these
    report = regress(project, backend="cuda", sources=plant(*fault[:3]))
    assert (fault.check, fault.code) in failures(report)
