"""`all`: every step in turn, stopping at the first that fails."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from gpuready.base.commands import short_path
from gpuready.base.console import say, wrap
from gpuready.base.errors import EXIT_BLOCKED, EXIT_INTERRUPTED, EXIT_OK
from gpuready.base.files import locked
from gpuready.base.system import outlive_terminal
from gpuready.checks.preflight import first_fault, run_preflight
from gpuready.data.manifest import Flags, Settings, input_files, read_manifest
from gpuready.data.outputs import Outputs
from gpuready.data.prepare import prepare
from gpuready.diagnosis.supervisor import Policy
from gpuready.engine.build import build
from gpuready.engine.models import default_quant
from gpuready.facts import Facts, Options
from gpuready.findings import Report
from gpuready.machine.target import choose_target, read_setup_record
from gpuready.model.hub import Unreachable
from gpuready.project import Project
from gpuready.repair.setup import set_up
from gpuready.report.output import exit_code_of, show_report
from gpuready.report.terminal import table
from gpuready.trainers import recognise
from gpuready.training.evaluate import Limits, evaluate
from gpuready.training.evaluate_rows import NoEvalRows
from gpuready.training.export import export
from gpuready.training.train import train
from gpuready.training.tuned import open_tuned
from gpuready.training.which_adapter import choose_adapter
from gpuready.workflow import run_nox
from gpuready.workflow.start import has_finished, judged_run, require_startable, start_watched

_DETAIL_WIDTH = 38


class Outcome(NamedTuple):
    status: str  # passed, unchanged, skipped, unproven, failed, interrupted or "not run"
    detail: str = ""
    exit_code: int = EXIT_OK


@dataclass(frozen=True)
class Step:
    name: str
    outcome: Outcome
    seconds: float


@dataclass(frozen=True)
class Summary:
    steps: list[Step]
    device: str
    next_command: str | None

    @property
    def exit_code(self) -> int:
        return max(step.outcome.exit_code for step in self.steps)

    def describe(self) -> str:
        rows = [
            [
                step.name,
                step.outcome.status,
                f"{step.seconds:.1f} s",
                "\n".join(wrap(step.outcome.detail, _DETAIL_WIDTH)),
            ]
            for step in self.steps
        ]
        ending = f"\n\nNext: {self.next_command}" if self.next_command else ""
        return "\n" + table(rows, ["step", "result", "time", "detail"]) + ending

    def to_json(self) -> dict[str, Any]:
        steps = [
            {"name": s.name, **s.outcome._asdict(), "seconds": round(s.seconds, 2)}
            for s in self.steps
        ]
        return {"exit_code": self.exit_code, "device": self.device, "steps": steps}


@dataclass
class Chain:
    project: Project
    device: str
    python: str | None
    force: bool
    train: bool
    verbose: bool = False

    def __post_init__(self) -> None:
        project = self.project
        self.trainer = recognise(project)
        if not self.trainer.program:
            project.require_recipe()
        record = read_setup_record(project, self.trainer.program)
        # Every step gets this one interpreter, once `setup` has settled it.
        self.python = self.python or (record["python"] if record.get("adopted") else None)
        self.facts: Facts  # from the preflight
        self.report: Report
        self.tuned: Path | None = None
        self.next_command: str | None = None

    def run(self) -> Summary:
        actions: dict[str, Callable[[], Outcome]] = {
            "setup": self._setup,
            **({} if self.trainer.program else {"prepare": self._prepare}),
            "preflight": self._preflight,
            **({"train": self._train, "export": self._export} if self.train else {}),
            "build": self._build,
            "cpu_regression": lambda: self._regress("cpu"),
            "cuda_regression": lambda: self._regress("cuda"),
            **({"evaluate": self._evaluate} if self.train else {}),
        }
        if self.train:
            outlive_terminal()
        steps: list[Step] = []
        for number, (name, action) in enumerate(actions.items(), 1):
            if any(step.outcome.exit_code for step in steps):
                steps.append(Step(name, Outcome("not run"), 0))
                continue
            say(f"\n[{number}/{len(actions)}] {name}")
            start = time.monotonic()
            steps.append(Step(name, _attempt(action), time.monotonic() - start))
        stopped = next((step.name for step in steps if step.outcome.exit_code), "preflight")
        return Summary(steps, self.device, self.next_command if stopped == "preflight" else None)

    def _setup(self) -> Outcome:
        python = self.python or self._python_with_trainer()
        result = set_up(self.project, device=self.device, python=python, force=self.force)
        self.device = result.device
        # Named only if it would not be chosen anyway, which keeps the remedies short.
        chosen = choose_target(self.project, program=self.trainer.program).python == result.python
        self.python = None if chosen else str(result.python)
        say(result.describe())
        return Outcome(
            "passed" if result.changed else "unchanged", f"torch {result.torch}, on {self.device}"
        )

    def _python_with_trainer(self) -> str | None:
        """An environment of the user's that has it is adopted, in place of making another."""
        facts = Facts(self.project, Options(device="cpu", quick=True))
        if not facts.trainer.source:
            return None
        is_ours = facts.interpreter.prefix.is_relative_to(self.project.root / ".nox")
        return None if is_ours else str(facts.interpreter.executable)

    def _prepare(self) -> Outcome:
        data = self.project.require_recipe().data
        # An earlier `prepare --source` or `--include-synthetic` still stands.
        manifest = read_manifest(outputs := Outputs.of(self.project, data))
        flags = manifest.flags if manifest else Flags()
        if not (flags.sources or data.sources):
            say("The recipe has no data.sources, so its files are used as they are.")
            return Outcome("skipped", "the recipe has no data.sources")
        settings = Settings.of(data, flags)
        same = manifest if manifest and manifest.settings == settings else None
        if same and same.inputs and not input_files(settings.patterns, self.project.root, outputs):
            say("The sources are not on this machine, so the prepared files are used as they are.")
            return Outcome("skipped", "the sources are not on this machine")
        try:
            result = prepare(self.project, flags, again=self.force)
        except Unreachable:
            if not same:
                raise
            say("The Hub cannot be reached, so the prepared files are used as they are.")
            return Outcome("skipped", "the Hub cannot be reached")
        say(result.describe())
        detail = f"{result.counts.train:,} train and {result.counts.eval:,} eval rows"
        return Outcome("unchanged" if result.unchanged else "passed", detail)

    def _preflight(self) -> Outcome:
        self.facts = Facts(self.project, Options(python=self.python, device=self.device))
        if self.train and self.trainer.program:
            resume = not self.force and bool(self.facts.trainer.resume_command(self.facts.plan))
            self.facts = Facts(self.project, replace(self.facts.options, resume=resume))
            require_startable(self.facts)
        self.report = report = run_preflight(self.facts)
        if has_finished(self.facts, report):
            return Outcome("skipped", "that run has already finished")
        show_report(report, verbose=self.verbose)
        self.next_command = report.next_command
        if report.stops_run:
            return Outcome("failed", report.cause or report.verdict, report.exit_code)
        if report.exit_code:
            return Outcome(report.verdict, report.summary)
        return Outcome("passed", f"ready on {self.device}")

    def _train(self) -> Outcome:
        if self.trainer.program:
            if has_finished(self.facts, self.report):
                return Outcome("unchanged", "that run has already finished")
            code = start_watched(self.facts, self.report, Policy())
            return Outcome("failed" if code else "passed", f"with {self.trainer.title}", code)
        run = judged_run(self.facts, self.report.checks)
        earlier = run.folder.read("run")
        # A trial cut short by --max-steps is not the run that the recipe asks for.
        same_run = not run.changed_since(earlier) and (
            earlier["max_steps"] == run.plan.schedule.max_steps.value
        )
        result = train(run, resume=same_run and not self.force)
        say(result.describe())
        self.next_command = result.next_command
        status = "interrupted" if result.exit_code else "passed"
        return Outcome(status, result.describe().partition("\n")[0], result.exit_code)

    def _export(self) -> Outcome:
        plan, python = self.facts.plan, str(self.facts.interpreter.executable)
        if plan.adapter == "full":
            tuned = open_tuned(self.project, None, model=str(plan.output_dir.value))
        else:
            tuned = open_tuned(self.project, choose_adapter(self.facts, None), python=python)
        quant = default_quant(self.project)
        result = export(self.project, tuned, quant=quant, out=None, python=python)
        say(result.describe())
        self.tuned, self.next_command = result.folder, result.next_command(self.project)
        return Outcome("passed", short_path(result.gguf or result.folder))

    def _evaluate(self) -> Outcome:
        if self.facts.plan.adapter == "full":
            return Outcome("skipped", "it takes an adapter, and this run trains every weight")
        if self.facts.plan.sharding:
            return Outcome("skipped", "it needs one GPU that holds the model, which was sharded")
        try:
            result = evaluate(self.facts, Limits())
        except NoEvalRows as error:
            say(f"Nothing to evaluate: {error.message}.")
            return Outcome("skipped", error.message)
        say(result.describe())
        if result.verdict == "worse":
            return Outcome("failed", result.summary, EXIT_BLOCKED)
        return Outcome("unproven" if result.verdict == "mixed" else "passed", result.summary)

    def _build(self) -> Outcome:
        built = build(self.project, force=self.force)
        say(built.describe())
        return Outcome("passed" if built.rebuilt else "unchanged", "the CPU engine")

    def _regress(self, backend: str) -> Outcome:
        if backend == "cuda" and self.device == "cpu" and self._has_gpu():
            return Outcome("skipped", "the device is cpu")
        arguments = ["--config", str(self.project.recipe_path), *self.project.override_flags]
        arguments += ["--python", self.python] if self.python else []
        arguments += ["--model", str(self.tuned)] if self.tuned else []
        file, session = run_nox.report_file(self.project, backend), f"{backend}_regression"
        # Two chains would read each other's report, and spoil each other's timings.
        with locked(self.project.state("locks") / "regression", "its regression"):
            file.unlink(missing_ok=True)
            done = run_nox.run_session(session, self.project.root / ".nox", arguments)
            if not file.exists():
                return Outcome("failed", f"nox {done.ending}", EXIT_BLOCKED)
            report = json.loads(file.read_bytes())
        return Outcome(report["verdict"], report["summary"], report["exit_code"])

    def _has_gpu(self) -> bool:
        return first_fault(Facts(self.project, Options(quick=True, only=("gpu.present",)))) is None


def _attempt(action: Callable[[], Outcome]) -> Outcome:
    outcomes: list[Outcome] = []
    code = exit_code_of(lambda: outcomes.append(action()))
    if code == EXIT_INTERRUPTED:
        return Outcome("interrupted", "", code)
    return Outcome("failed", "see the error above", code) if code else outcomes[0]
