"""Why a rehearsal stopped, and what to do about it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from gpuready.base.commands import short_path
from gpuready.base.files import atomic_write
from gpuready.base.process import Command
from gpuready.checks.excuses import REMOVED, excuse_for
from gpuready.checks.observed import beyond_embedding
from gpuready.checks.pins import Pins
from gpuready.facts.commands import Commands
from gpuready.facts.rehearsal import Rehearsal
from gpuready.findings import Finding, Place, failed, skipped
from gpuready.findings.signatures import recognise
from gpuready.observe.observation import Observation
from gpuready.plan.edits import cause_of
from gpuready.plan.run_plan import RunPlan
from gpuready.trainers.command.settings import place_of
from gpuready.trainers.command.trainer import package_of
from gpuready.trainers.trainer import Trainer
from gpuready.workers.messages.observer import Failure

_BEFORE_TRAINING = ("starting", "loading the model")
_AFTER_TRAINING = "the code after training"
# No repair of torch or the driver helps a run that was asked to use the CPU.
_CUDA_IS_ABSENT = ("torch.cpu-build", "driver.not-loaded", "driver.container", "gpu.hidden")


@dataclass(frozen=True)
class Stop:
    seen: Observation
    rehearsal: Rehearsal
    commands: Commands

    def findings(self) -> Iterator[Finding]:
        """None if it ran to its end, and caught no error that matters."""
        seen, log = self.seen, self._log
        caught = [f for f in seen.record["swallowed"] if not f["message"].startswith("SystemExit")]
        if seen.is_complete:
            log.unlink(missing_ok=True)
            yield from self._caught_late(caught)
            return
        atomic_write(log, seen.output)
        failure = seen.record.get("failure")
        if (
            caught
            and not failure
            and not seen.last_line
            and not caught[-1]["error"]["missing_module"]
        ):
            failure = caught[-1]
        yield (
            self._judged(failure, is_caught="failure" not in seen.record)
            if failure
            else self._silent()
        )

    @cached_property
    def _log(self) -> Path:
        return self._trainer.project.state() / "rehearsal.log"

    @cached_property
    def _trainer(self) -> Trainer:
        trainer, trainings = self.rehearsal.trainer, self.seen.trainings
        return trainer.observed(self.seen, trainings[-1]) if trainings else trainer

    @cached_property
    def _plan(self) -> RunPlan | None:
        has_batches = self.seen.trainings and "batches" in self.seen.trainings[-1]
        if self.rehearsal.plan or not has_batches:
            return self.rehearsal.plan
        return self._trainer.read(self.rehearsal.hardware).plan

    @cached_property
    def _pins(self) -> Pins:
        return Pins.of(self.seen, self.rehearsal.proofs.environment.packages)

    def _when(self, stage: str) -> str:
        training = self.seen.trainings[-1] if self.seen.trainings else {}
        if stage in _BEFORE_TRAINING:
            return "before it trains"
        if stage == _AFTER_TRAINING:
            return f"after all {training.get('steps', 0):,} steps"
        if "step" not in training or "steps" not in training:
            return f"at {stage}"
        if "trainer" not in training["values"]:
            return f"after {training['step']:,} steps"  # of its own loop
        return f"at {stage} (step {training['step']:,} of {training['steps']:,})"

    def _caught_late(self, caught: list[Failure]) -> Iterator[Finding]:
        for failure in caught:
            if failure["stage"] not in _BEFORE_TRAINING and not self.excuse(failure):
                finding = self._judged(failure, is_caught=True, has_log=False)
                is_lost = self.seen.trainings[-1]["saved"].keys() & {"is_absent", "is_unsaved"}
                matters = is_lost or re.search("save|push|upload|merge", failure["source"])
                # It may try again another way.
                is_last = failure is caught[-1] and failure["stage"] == _AFTER_TRAINING
                yield finding if matters and is_last else replace(finding, status="warn")

    def _silent(self) -> Finding:
        """It ended with no exception, or we ended it."""
        seen, title, see_log = (
            self.seen,
            self._trainer.title,
            f"see its whole output in {short_path(self._log)}",
        )
        exits = [
            f["line"]
            for f in seen.record["swallowed"][-1:]
            if f["message"].startswith("SystemExit")
        ]
        line = next(filter(None, (seen.last_line, *exits)), None)
        where = (place_of(line),) if line else ()
        at = f"at {where[0]}" if where else self._when(seen.record["stage"])
        if not seen.ending:
            how = (
                "without its training's end"
                if seen.trainings
                else "and trained no model of transformers'"
            )
            return replace(skipped(f"{title} ended {at}, {how}", see_log), where=where)
        last_words = seen.output.strip().rpartition("\n")[2]
        # Without an exception, only a refusal of its arguments is surely the run's own.
        if ": error: " in last_words and not seen.trainings:
            known, named = (
                recognise(last_words),
                self._trainer.places_of(last_words.replace("-", "_")),
            )
            return failed(
                known.code if known else "run.rehearsal-failed",
                f"{title} refuses its arguments: {last_words.partition(': error: ')[2]:.300}",
                (known and known.fix()) or see_log,
                [place for places in named.values() for place in places],
            )
        said = "" if seen.last_line else f": {last_words:.300}"
        return replace(skipped(f"{title} {seen.ending} {at}{said}", see_log), where=where)

    def _judged(self, failure: Failure, *, is_caught: bool, has_log: bool = True) -> Finding:
        said, trainer = " ".join(failure["message"].split()), self._trainer
        see_log = f"see its whole output in {short_path(self._log)}" if has_log else None
        own = (place_of(failure["line"]),) if failure["line"] else ()
        when = self._when(failure["stage"])
        read = [training for training in self.seen.trainings if "batches" in training]
        if read and (beyond := beyond_embedding(read[-1])):
            return beyond
        if excuse := self.excuse(failure):
            past = own[0] if own else f"{failure['place']}, {when}"
            reason = f"could not rehearse past {past}, for {excuse}: {said:.200}"
            return replace(skipped(reason, self._to_settle(failure, excuse) or see_log), where=own)
        code, fix, where = cause_of(failure["traceback"] or said, failure["error"], self._plan)
        if failure["error"]["code"]:
            return failed(code or "run.rehearsal-failed", failure["error"]["text"], fix, where)
        named = trainer.places_of(said)
        if code in _CUDA_IS_ABSENT and not self.rehearsal.hardware.gpus:
            code, fix = "config.needs-gpu", self._without_gpu(failure)
        elif code and code.startswith("torch."):
            fix = self.commands.ours("fix-torch")
        elif code == "stack.incompatible" and trainer.has_tested_versions:
            fix = self.commands.install_tested_set()
        elif own and (module := failure["error"]["missing_module"]) and "." not in module:
            fix = self.commands.install(package_of(module))
        elif fix is None and named:
            fix = f"correct {' or '.join(named)}, as that message says"
        does = f"catches an error {when}, and goes on" if is_caught else f"stops {when}"
        detail = f"{trainer.title} {does}: {said:.400}"
        if REMOVED.search(said) and self._pins.differences:
            detail += f". {self._pins.caveat}"
            install = self.commands.install(*self._pins.wanted)
            fix = f"{fix or 'correct that line'}; or run `{install}`"
        if not isinstance(fix, Command):
            fix = trainer.reword("; ".join(filter(None, (fix, None if own and fix else see_log))))
        places = [place for found in named.values() for place in found]
        if own:  # a traceback shows train(), and a named setting is the cause
            where, places = tuple(places), [*_keyword_places(failure, said), *own]
        fallback = "run.script-error" if own else "run.rehearsal-failed"
        return failed(code or fallback, detail, fix, dict.fromkeys([*where, *places]))

    def _without_gpu(self, failure: Failure) -> str:
        plain = self._plan and self._plan.edits.plain_kernels
        if plain and f"{self._trainer.package}/kernels/" in failure["traceback"]:
            edit = f"set {plain}"
        elif failure["line"]:
            edit = "use CUDA only if torch.cuda.is_available()"
        else:
            edit = "turn off the setting that needs a GPU"
        return f"{edit}; or, for a run on a GPU, use --for-gpu CARD in place of --device cpu"

    def excuse(self, failure: Failure) -> str | None:
        stands_in = self.rehearsal.hardware.is_elsewhere
        return excuse_for(failure, self.seen, self._pins, stands_in=stands_in)

    def _to_settle(self, failure: Failure, excuse: str) -> str | None:
        if REMOVED.search(failure["message"]) and self._pins.differences:
            return self.commands.install(*self._pins.wanted)
        if module := failure["error"]["missing_module"]:
            return self.commands.install(package_of(module.partition(".")[0]))
        if "GPU machine" in excuse:
            there = self._trainer.project.command("preflight", elsewhere=True)
            return f"{'provide it here, or ' * ('may have' in excuse)}on that machine run `{there}`"
        return None


def _keyword_places(failure: Failure, said: str) -> list[Place]:
    """A call of many lines fails at its first, and the refused keyword may be on another."""
    file = failure["line"][0] if failure["line"] else ""
    refused = (word for word in failure["keywords"] if f"argument '{word}'" in said)
    return [place_of((file, failure["keywords"][word])) for word in refused]
