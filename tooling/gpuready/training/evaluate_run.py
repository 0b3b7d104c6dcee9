"""Running the base model and the tuned one on the eval rows."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path

from gpuready.base.commands import short_path
from gpuready.base.console import plural, say
from gpuready.base.errors import UserError
from gpuready.base.relay import Relay
from gpuready.checks.preflight import MACHINE_FAMILIES, run_preflight
from gpuready.facts import Facts
from gpuready.plan.edits import cause_of
from gpuready.plan.jobs import model_job
from gpuready.training.adapter import Adapter
from gpuready.training.evaluate_rows import EvalSet
from gpuready.workers import client
from gpuready.workers.messages.evaluate import EVALUATE, Evaluated, EvaluateRequest
from gpuready.workers.token_store import TokenWriter


def run_models(chosen: EvalSet, adapter: Adapter, new_tokens: int) -> list[Evaluated]:
    """The base's results, and then the tuned model's."""
    facts, trained, rows = chosen.facts, chosen.trained, chosen.rows
    hardware, python = facts.plan.hardware, facts.interpreter.executable
    model = trained.base if facts.trainer.program else facts.model
    model.download()
    say(
        f"Evaluating {short_path(adapter.folder)} on {plural(len(rows), 'row')},"
        f" on {hardware.local_device}. Loading {model.name}..."
    )
    job = model_job(facts.plan, model, hardware.local_device)
    if facts.trainer.program:  # whose kernels may come from the Hub, or from patches of its own
        job["attention"] = "eager" if job["attention"] == "eager" else None
        hardware = hardware.first(1)
    log_file = facts.project.state("logs") / "evaluate.log"
    with tempfile.TemporaryDirectory(prefix="gpuready-") as store:
        with TokenWriter(Path(store)) as writer:
            for row in rows:
                writer.add(row.ids, row.trained)
        request: EvaluateRequest = {
            "model": job,
            "adapter": str(adapter.folder),
            "token_ids": trained.token_ids,
            "tokens": store,
            "prompts": [row.prompt for row in rows if row.prompt],
            "max_new_tokens": new_tokens,
            "stop_ids": sorted(chosen.tokenizer.stop_ids),
        }
        with Relay(log_file, "evaluate", short_path(adapter.folder)) as log:
            reply = client.call_ranks(
                [python], EVALUATE, request, env=hardware.variables, relay=log
            )
    if signal := reply.finished.forwarded:
        raise UserError("the evaluation was stopped", exit_code=128 + signal)
    if reply.problem:
        raise _failure(facts, reply, log_file)
    return reply.answers


def _failure(facts: Facts, reply: client.Reply[Evaluated], log: Path) -> UserError:
    """The machine is checked only now, so that a doubt about it stops no evaluation."""
    problem = f"the evaluation failed: {reply.problem:.400}"
    if not (reply.error and reply.error["code"]):
        options = replace(facts.options, quick=True, only=(*MACHINE_FAMILIES, "stack"))
        report = run_preflight(Facts(facts.project, options))
        if fault := next((f for f in report.checks if f.code and f.code == report.cause), None):
            cause = f"{problem}\nThe likely cause: {fault.detail}"
            return UserError(cause, fault.fix, report.exit_code, code=fault.code)
    code, fix, _ = cause_of(reply.problem or "", reply.error, facts.plan)
    if code == "run.out-of-memory":  # training's remedies are about its batches
        fix = f"set {facts.plan.edits.four_bit}, lower --tokens, or use more memory"
    return UserError(problem, fix or f"see {short_path(log)}", code=code)
