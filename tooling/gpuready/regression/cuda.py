"""The checks of the CUDA back end. Those that need no GPU run everywhere."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from gpuready.base.commands import short_path
from gpuready.base.console import size
from gpuready.base.errors import EXIT_GPU, UserError
from gpuready.checks import gpu
from gpuready.checks.framework import run_checks
from gpuready.engine.build import Build, CompileError, MissingTool, build, capabilities
from gpuready.engine.models import TINY
from gpuready.engine.runner import DeviceFull, Engine, EngineFailed, Result
from gpuready.engine.toolkit import NoToolkit, choose_toolkit
from gpuready.facts import Facts, Options
from gpuready.findings import Finding, failed, passed, skipped
from gpuready.machine.driver import Driver
from gpuready.machine.gpu import dotted
from gpuready.project import Project
from gpuready.regression import baseline, checks, interface, native
from gpuready.regression.adapter import TIMEOUT
from gpuready.regression.checks import difference, engine_check, first_fault, regressed
from gpuready.regression.compare import Comparison, compare
from gpuready.regression.fixtures import CannotJudge, Fixture, open_fixture, open_suite
from gpuready.regression.native import decode_again, teacher_force, wrong_operations
from gpuready.telemetry.thresholds import Thresholds

_DECODED = range(250, 282)  # from one of attention's chunks into the next, if there are that many
_USE_A_GPU = "run this on a machine with an NVIDIA GPU"


@dataclass
class CudaFacts:
    project: Project
    thresholds: Thresholds
    model: str | None = None
    require_gpu: bool = False
    sources: Path | None = None
    kept: baseline.Baseline | None = None
    # Tests set this to "emulated", to reach the checks of a device on a machine that has none.
    device_backend: str = "cuda"
    comparisons: dict[str, list[Comparison]] = field(default_factory=dict)  # by model, once made

    @cached_property
    def _machine(self) -> Facts:
        return Facts(self.project, Options())

    @property
    def driver(self) -> Driver:
        return self._machine.driver

    @cached_property
    def no_gpu(self) -> str | None:
        """Why there is none. A GPU with a broken driver is there, and must fail."""
        finding = gpu.present.run(self._machine)
        assert isinstance(finding, Finding)
        return finding.detail if finding.status == "fail" else None

    def build(self, backend: str) -> Build:
        return build(self.project, backend, sources=self.sources, driver=self.driver)

    @cached_property
    def device_build(self) -> Build:
        return self.build(self.device_backend)

    @property
    def device(self) -> Engine:
        return Engine(self.device_build.path, self.device_backend, TIMEOUT)

    @cached_property
    def tiny(self) -> Fixture:
        return open_fixture(self.project, TINY)

    @cached_property
    def suite(self) -> list[Fixture]:
        return open_suite(self.project)

    @cached_property
    def probe(self) -> Result:
        return self.device.run("replay", self.tiny.model, self.tiny.ids, {"prompt_length": 16})

    def missing(self, tool: UserError | None = None) -> Finding:
        """For an absent tool or GPU: a skip, unless there is a GPU that ought to be tested."""
        detail = ", and ".join(filter(None, (tool.message if tool else None, self.no_gpu)))
        if self.no_gpu and self.require_gpu:
            return failed("cuda.no-gpu", detail, _USE_A_GPU)
        fix = tool.fix if tool else _USE_A_GPU
        return skipped(detail, fix) if self.no_gpu else failed("cuda.no-toolkit", detail, fix)


@engine_check("cuda.toolkit", "An nvcc suits this driver and GPU")
def toolkit(facts: CudaFacts) -> Finding:
    driver = facts.driver.cuda_version
    try:
        found = choose_toolkit(facts.project, driver, capabilities(facts.driver))
    except NoToolkit as error:
        return facts.missing(error)
    suits = f", which suits this GPU and its CUDA {dotted(driver)} driver" if driver else ""
    return passed(f"{short_path(found.nvcc)} is CUDA {dotted(found.version)}{suits}")


@engine_check("cuda.compile", "The CUDA back end compiles and links", needs=["cuda.toolkit"])
def compiles(facts: CudaFacts) -> Finding:
    try:
        targets = facts.device_build.architectures
    except MissingTool as error:
        return facts.missing(error)
    except CompileError as error:
        return failed("cuda.compile-failed", error.message, error.fix)
    return passed(f"compiles and links for {', '.join(f'sm_{target}' for target in targets)}")


@engine_check("cuda.emulated", "The CUDA kernels agree with the CPU's on the emulator")
def emulated(facts: CudaFacts) -> Finding:
    try:
        built = facts.build("emulated")
    except MissingTool as error:
        return facts.missing(error)
    except CompileError as error:
        return failed("cuda.compile-failed", error.message, error.fix)
    finding = _judge_backend(facts, built, [facts.tiny, *facts.suite])
    return replace(finding, detail=f"emulated on the CPU: {finding.detail}")


@engine_check("cuda.init", "The engine starts on the GPU", needs=["cuda.compile"])
def init(facts: CudaFacts) -> Finding:
    finished, run = facts.probe.finished, facts.probe.run
    if finished.returncode == EXIT_GPU and facts.no_gpu:
        return facts.missing()
    if finished.returncode == EXIT_GPU and not run.device:  # with one, it started and then crashed
        detail = EngineFailed.of(finished).message
        return failed("cuda.init-failed", detail, facts.project.command("preflight"))
    facts.probe.checked()
    return _fallback(facts.probe, facts.device_backend) or passed(f"{run.device} is in use")


def _fallback(result: Result, backend: str) -> Finding | None:
    if result.run.backend == backend and result.run.device:
        return None
    detail = f"asked for {backend}, the engine ran on {result.run.backend} and exited 0"
    return regressed("cuda.silent-fallback", detail)


@engine_check("cuda.resident", "The dense weights are in the GPU's memory", needs=["cuda.init"])
def resident(facts: CudaFacts) -> Finding:
    return _judge_residency(facts.probe)


def _judge_residency(result: Result) -> Finding:
    run = result.run
    held, launches = run.resident_tensors or 0, (run.stage and run.stage.launches) or 0
    detail = (
        f"{held} of {run.dense_tensors} dense tensors ({size(run.resident_bytes or 0)}) are in"
        f" device memory, and {launches:,} kernels were launched"
    )
    if held and launches and (held, run.resident_bytes) == (run.dense_tensors, run.dense_bytes):
        return passed(detail)
    return regressed("cuda.not-resident", detail)


@engine_check(
    "cuda.agreement",
    "The GPU's logits agree with the CPU's",
    needs=["cuda.resident"],
    after=["cuda.emulated"],
)
def agreement(facts: CudaFacts) -> Finding:
    work = [facts.tiny, *facts.suite]
    if not facts.model:
        return _judge_backend(facts, facts.device_build, work)
    try:
        fixture = open_fixture(facts.project, facts.model, oracle=False)
        return _judge_backend(facts, facts.device_build, [*work, fixture])
    except CannotJudge as reason:
        left_out = str(reason)
    except DeviceFull:
        left_out = f"{facts.model} does not fit in the GPU's free memory"
    finding = _judge_backend(facts, facts.device_build, work)
    return finding if finding.blocks() else skipped(f"the tiny model agrees, but {left_out}")


@engine_check(
    "engine.baseline",
    "The build is no slower than the baseline",
    needs=["cuda.resident"],
    after=["cuda.agreement"],
)
def speed(facts: CudaFacts) -> Finding:
    assert facts.kept is not None
    return baseline.judge(facts.device, facts.kept, facts.tiny)


def _judge_backend(facts: CudaFacts, built: Build, work: Sequence[Fixture]) -> Finding:
    """Each operation alone, then whole models against the CPU's directly, then the rest."""
    device, cpu = (Engine(built.path, backend, TIMEOUT) for backend in (built.backend, "cpu"))
    if wrong := wrong_operations(device):
        return regressed("cuda.wrong-kernel", wrong)
    comparisons: list[Comparison] = []
    facts.comparisons.clear()
    for fixture in work:
        kept = facts.comparisons.setdefault(TINY if fixture.is_tiny else fixture.name, [])
        for quant in fixture.quants:
            ours = teacher_force(device, fixture, quant)
            if (fault := _fallback(ours, built.backend) or _judge_residency(ours)).blocks():
                return fault
            made = list(_against_cpu(facts, device, cpu, fixture, quant, ours))
            kept += made
            comparisons += made
            if disagreement := first_fault(made):
                return regressed("cuda.disagrees", disagreement)
            count = len(fixture.ids)
            span = _DECODED if count >= _DECODED.stop else range(max(count - 8, 1), count)
            repeat = decode_again(device, fixture, quant, ours, span)
            if differs := difference(repeat.first, repeat.second):
                detail = f"{repeat.label} of {fixture.name}: {differs}"
                return regressed("engine.nondeterministic", detail)
    for finding in _judge_the_rest(facts, device, cpu):
        if finding.blocks():
            return finding
    least = min(comparisons, key=lambda comparison: comparison.agreement)
    worst = max(comparisons, key=lambda comparison: comparison.squared_error)
    return passed(
        "each kernel is right alone; against the CPU at worst,"
        f" {worst.describe()}, and {least.describe_agreement()}"
    )


def _judge_the_rest(facts: CudaFacts, device: Engine, cpu: Engine) -> Iterator[Finding]:
    """The sampler and the flags are host code, so the same program's CPU back end tries most."""
    yield checks.judge_cache(native.cache_runs(device, facts.tiny, facts.suite))
    samples = native.samples(device, facts.tiny)
    repeat = native.force_again(device, facts.tiny, samples[1].result)
    if differs := difference(repeat.first, repeat.second):
        yield regressed("engine.nondeterministic", f"{repeat.label}: {differs}")
    yield checks.judge_samples(samples)
    yield checks.judge_samples(native.samples(cpu, facts.tiny))
    for engine in (device, cpu):
        yield checks.judge_interface(interface.claims(engine))


def _against_cpu(
    facts: CudaFacts, device: Engine, cpu: Engine, fixture: Fixture, quant: str, ours: Result
) -> Iterator[Comparison]:
    limits = replace(fixture.limits(quant), agreement=facts.thresholds.min_cpu_cuda_agreement)
    label = f"{fixture.label(quant)} {device.backend} on {fixture.name}"
    yield compare(label, ours.logits, np.asarray(teacher_force(cpu, fixture, quant).logits), limits)
    if fixture.eval_rows:
        found, expected = fixture.eval_logits(device), fixture.eval_logits(cpu)
        yield compare(f"{label}'s eval rows", found, expected, limits)


def run(facts: CudaFacts) -> list[Finding]:
    always = [toolkit, compiles, emulated, init, resident, agreement]
    return run_checks(always + ([speed] if facts.kept else []), facts)
