"""Does another trainer's own command take two steps, on a small copy of the model?"""

from __future__ import annotations

import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from gpuready.base.commands import short_path
from gpuready.base.console import say
from gpuready.base.files import atomic_write, hash_file
from gpuready.base.process import Finished
from gpuready.checks.cache import proof_file
from gpuready.checks.framework import check
from gpuready.checks.rehearsal import circumstances, worker_failure
from gpuready.checks.trainer_config import trainer_of
from gpuready.facts import WORKER_TIMEOUT, Facts
from gpuready.findings import Finding, failed, passed, skipped
from gpuready.workers import client
from gpuready.workers.messages.training import SMALL_COPY, CopyRequest

if TYPE_CHECKING:
    from gpuready.trainers.trainer import Launch
    from gpuready.trainers.trial import Trial

# Its logits have the real vocabulary, so rows are kept to this many tokens.
_LONGEST_ROW = {"cpu": 512, "cuda": 4096}
_SEQUENCES = 8
_TIMEOUT = 2 * WORKER_TIMEOUT


@check(
    "run.rehearsal",
    title="The trainer's own command trains a small copy of the model",
    needs=["stack.works", "model.files"],
    after=[
        "config.keys",
        "config.options",
        "config.gpu",
        "stack.model",
        "model.precision",
        "model.targets",
        "model.settings",
        "data.files",
        "data.rows",
        "data.template",
        "data.length",
        "data.tokens",
    ],
)
def runs(facts: Facts) -> Finding:
    from gpuready.trainers import trial as trials

    trainer, plan = trainer_of(facts), facts.plan
    if facts.installed_trainer is None:
        return skipped(f"{trainer.title} is not installed here")
    if plan.method in ("grpo", "other"):
        return skipped("methods that generate, and those we do not know, are not rehearsed")
    if (launch := trainer.trial_launch(trials.CONFIG)) is None:
        return skipped(f"{trainer.title} has no command for this run that we can rehearse")
    with tempfile.TemporaryDirectory(prefix="gpuready-") as scratch:
        folder, longest = Path(scratch), _LONGEST_ROW[plan.hardware.local_device]
        (sample := folder / "sample").mkdir()
        if (data := facts.rows.write_sample(sample, _SEQUENCES, longest=longest)) is None:
            return skipped("no row could be read to rehearse on")
        trial = trials.make_trial(trainer, plan, data, folder)
        trials.copy_companions(facts.model.folder, folder / trials.MODEL)
        if trainer.tokenizer_name:
            trials.copy_companions(facts.tokenizer.folder, folder / trials.MODEL)
        files = [hash_file(file) for file in sorted(folder.rglob("*")) if file.is_file()]
        settings = repr(trial.values).replace(scratch, "")
        model = [facts.model.config, facts.model.weights.shapes]
        proof = proof_file(facts, settings, files, model, circumstances(plan.hardware))
        # An edit to a trainer's checkout or to the user's own plugin changes no version.
        is_fixed = not facts.installed_trainer.is_editable and not trainer.file["plugins"]
        if is_fixed and proof.exists():
            return passed(proof.read_text(encoding="utf-8"))
        say(f"Rehearsing with {trainer.title} on a small copy of the model...")
        finding = _rehearse(facts, launch, trial, folder)
    if finding.status == "pass":
        atomic_write(proof, finding.detail)
    return finding


def _rehearse(facts: Facts, launch: Launch, trial: Trial, folder: Path) -> Finding:
    from gpuready.plan.jobs import model_job
    from gpuready.plan.precision import loaded_dtype
    from gpuready.trainers import trial as trials

    plan, model, title = facts.plan, facts.model, trainer_of(facts).title
    as_saved = loaded_dtype(replace(plan, weights_dtype="auto", sharding=None), model.config)
    request: CopyRequest = {
        "model": model_job(plan, model, "cpu"),
        "shapes": {} if "quantization_config" in model.config else model.weights.shapes,
        "dtype": as_saved if plan.hardware.local_device == "cuda" else "float32",
        "folder": str(folder / trials.MODEL),
    }
    python = facts.interpreter
    copy = client.call(
        python.executable, SMALL_COPY, request, timeout=WORKER_TIMEOUT, env=client.WITHOUT_GPU
    )
    if copy.error and copy.error["code"]:
        return worker_failure(facts, copy)
    if copy.problem or not (layers := copy.result()["layers"]):
        return skipped(f"no small copy of the model runs: {copy.problem or 'each one failed'}")
    done = trials.run_trial(launch, trial, plan, python, folder, _TIMEOUT)
    if done.timed_out:
        return skipped(f"{title} did not take two steps in {_TIMEOUT // 60} minutes")
    if not done.ok:
        return _failure(facts, done)
    if not (losses := trials.read_losses(folder)):
        detail = f"{title} ended without taking a step: {done.tail()}"
        return failed("run.rehearsal-failed", detail, _see_log(facts, done))
    if not all(math.isfinite(loss) for loss in losses) or not any(losses):
        detail = f"in {title}, a small copy's first losses are {', '.join(map(str, losses))}"
        return failed("run.rehearsal-failed", detail, _see_log(facts, done))
    without = f", without {', '.join(trial.left_out)}" if trial.left_out else ""
    device = plan.hardware.local_device
    return passed(f"{title} trains and saves a {layers}-layer copy on {device}{without}")


def _failure(facts: Facts, done: Finished) -> Finding:
    from gpuready.findings.logs import cause_in
    from gpuready.findings.signatures import UNKNOWN

    title, log = trainer_of(facts).title, _see_log(facts, done)
    if (cause := cause_in(done.stdout + done.stderr)) is None:
        return failed("run.rehearsal-failed", f"{title} {done.ending}: {done.tail():.300}", log)
    detail, fix = f"{title} stops: {cause.root.text:.300}", cause.fix(facts.plan.keys)
    if cause.code == "model.unavailable":  # it wanted more than the model and the data
        return skipped(f"a rehearsal is offline, and {detail}", log)
    code = "run.rehearsal-failed" if cause.code == UNKNOWN else cause.code
    return failed(code, detail, f"{fix}; {log}" if fix else log)


def _see_log(facts: Facts, done: Finished) -> str:
    log = facts.project.state() / "rehearsal.log"
    atomic_write(log, done.stdout + done.stderr)
    return f"see its whole output in {short_path(log)}"
