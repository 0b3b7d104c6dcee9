"""`evaluate`: is the tuned model better than its base, on rows that it has not trained on?"""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpuready.base.commands import short_path
from gpuready.base.console import plural, say
from gpuready.base.errors import UserError
from gpuready.base.files import atomic_write, discard_report, fingerprint
from gpuready.base.relay import Relay
from gpuready.checks.preflight import MACHINE_FAMILIES, run_preflight
from gpuready.data.guard import Case, GuardFailed, disagreements, read_examples
from gpuready.data.outputs import Outputs
from gpuready.data.scan import SourceScan
from gpuready.facts import Facts
from gpuready.model.errors import ModelError
from gpuready.model.tokenizer import Tokenizer
from gpuready.plan.checkpoints import OURS
from gpuready.plan.edits import cause_of
from gpuready.plan.folder import RunFolder
from gpuready.plan.jobs import model_job
from gpuready.project import Project
from gpuready.report import evaluation_page
from gpuready.report.evaluation import TITLES, Attempt, Compared, Evaluation, Measure
from gpuready.training import evaluate_scores as scores
from gpuready.training.adapter import Adapter
from gpuready.training.evaluate_held_out import GIVE_ROWS, as_eval_rows, observe_held_out
from gpuready.training.evaluate_rows import EvalRow, NoEvalRows, choose_rows
from gpuready.training.prompt_format import PromptFormat
from gpuready.training.train import with_settings
from gpuready.training.tuned import Tuned, open_tuned
from gpuready.training.which_adapter import choose_adapter
from gpuready.workers import client
from gpuready.workers.messages.evaluate import EVALUATE, Evaluated, EvaluateRequest
from gpuready.workers.token_store import TokenWriter

DEFAULT_ROWS = 200
_FEWEST_NEW_TOKENS, _MOST_NEW_TOKENS = 64, 512
_LENGTH_WITHOUT_CONFIG = 2048
_NOT_COMPARED = "these rows were not compared with the training set."


@dataclass(frozen=True)
class Limits:
    rows: int = DEFAULT_ROWS
    new_tokens: int | None = None  # None leaves it to the references' lengths


@dataclass(frozen=True)
class _Rows:
    facts: Facts  # of the run whose precision and quantization are used
    trained: Tuned
    tokenizer: Tokenizer
    rows: list[EvalRow]
    source: Path
    available: int
    notes: list[str]
    cases: dict[int | None, Case] = field(default_factory=dict)  # by line


def evaluate(
    facts: Facts,
    limits: Limits,
    folder: Path | None = None,
    page: Path | None = None,
    *,
    model: str | None = None,
    chat_template: str | None = None,
    data: Path | None = None,
) -> Evaluation:
    project = facts.project
    if not (data or project.has_run):
        fix = f"name the config that trained it with --config, or {GIVE_ROWS}"
        raise UserError("there is no recipe here, so the held-out rows are unknown", fix)
    if project.words and (data or not folder):
        needed = "--data takes the place of the command" if data else "a command needs --adapter"
        raise UserError(needed, "give --adapter, and either --data or the command")
    adapter = Adapter.checked(choose_adapter(facts, folder) or Path())
    if adapter.config.get("num_virtual_tokens"):
        raise UserError("this adapter is a trained prompt, and changes no layer", "name a LoRA")
    python = str(facts.interpreter.executable) if project.other_config else facts.options.python

    def as_tuned(template: str | None = chat_template) -> Tuned:
        return open_tuned(
            project, adapter.folder, model=model, chat_template=template, python=python
        )

    if project.loaded:
        page = page or RunFolder(facts.plan.output_dir.value).evaluation
        given = with_settings(project, {"data.eval_path": str(data)}) if data else None
        chosen = _of_recipe(Facts(given, facts.options) if given else facts, as_tuned(), limits)
    elif data:
        chosen = _of_file(facts, as_tuned(), data, limits)
    else:
        try:
            trained = as_tuned()
        except UserError:  # the rows come in the trainer's own format, so we need not know it
            trained = as_tuned(chat_template or "base")
        chosen = _of_trainer(facts, trained, limits)
    is_checkpoint = adapter.folder.name.startswith("checkpoint-")
    page = (
        page
        or (adapter.folder.parent if is_checkpoint else adapter.folder) / OURS / "evaluation.html"
    )
    facts, trained, tokenizer, notes = chosen.facts, chosen.trained, chosen.tokenizer, chosen.notes
    new_tokens, rows = _limit_answers(trained, chosen.rows, limits.new_tokens)
    if len(rows) < chosen.available:
        notes.append(
            f"this is a random {len(rows):,} of {chosen.available:,} rows; --rows takes more."
        )
    notes += _about_answers(rows, new_tokens)
    discard_report(page)
    page.parent.mkdir(parents=True, exist_ok=True)

    results = _run_models(facts, adapter, trained, tokenizer, rows, new_tokens)
    base, tuned = (list(_attempts(tokenizer, rows, result)) for result in results)
    expectations = [chosen.cases.get(row.line) for row in rows]
    notes += _ask_guard(facts, expectations, base, tuned)
    compared = [
        _compared(tokenizer, *parts) for parts in zip(rows, expectations, base, tuned, strict=True)
    ]
    counts = [row.trained_tokens for row in rows]
    loss = scores.compare_losses(results[0]["losses"], results[1]["losses"], counts)
    result = Evaluation(
        model=trained.base.name,
        adapter=adapter.folder,
        data=chosen.source,
        device=facts.options.device,
        time=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        available=chosen.available,
        max_new_tokens=new_tokens if any(row.prompt for row in rows) else None,
        measures=[loss, *_rates(compared)],
        rows=sorted(compared, key=_badness, reverse=True),
        notes=notes,
        page=page,
    )
    atomic_write(page, evaluation_page.render(result))
    return result


def _of_recipe(facts: Facts, trained: Tuned, limits: Limits) -> _Rows:
    facts, notes = _as_trained(facts, trained)
    assert trained.adapter
    notes += _about_quantization(facts, trained.adapter)
    scan, rows = _read_rows(facts, limits.rows)
    notes += _about_rows(facts, scan)
    path = Outputs.of(facts.project, facts.recipe.data).eval
    cases = {case.place.line: case for case in read_examples(path)} if facts.recipe.safety else {}
    return _Rows(facts, trained, facts.tokenizer, rows, path, _available(facts, scan), notes, cases)


def _of_file(facts: Facts, trained: Tuned, data: Path, limits: Limits) -> _Rows:
    """Through a recipe that has the adapter's base, and these rows as its only data."""
    project, plan = facts.project, facts.reading.plan
    length = (plan and plan.max_seq_length.value) or _LENGTH_WITHOUT_CONFIG
    trained.base.download()
    recipe = {
        "model": {"base_model": str(trained.base.folder), "max_seq_length": length},
        "quantization": {"load_in_4bit": bool(plan and plan.adapter == "qlora")},
        "data": {
            "dataset_path": str(project.state("recipes") / "none.jsonl"),
            "eval_path": str(data),
        },
    }
    file = project.state("recipes") / f"{fingerprint(recipe)}.yaml"
    atomic_write(file, json.dumps(recipe))
    options = replace(facts.options, python=str(facts.interpreter.executable))
    found = _of_recipe(Facts(Project(project.root, file), options), trained, limits)
    notes = [note for note in found.notes if note.startswith("left out")]
    return replace(found, notes=[*notes, _NOT_COMPARED])


def _of_trainer(facts: Facts, trained: Tuned, limits: Limits) -> _Rows:
    facts, held = observe_held_out(facts, limits.rows)
    form, added = trained.form, [token.content for token in trained.form.tokens]
    tokenizer = Tokenizer(trained.base.folder, None, form.eos_token, added)
    if not (rows := as_eval_rows(held, tokenizer, form)):
        raise NoEvalRows("no eval row of this run has a trained token", GIVE_ROWS)
    notes = [f"these are {facts.trainer.title}'s own eval examples, numbered in its order."]
    if held["leaked"] is None:
        notes.append(_NOT_COMPARED)
    elif held["leaked"]:
        notes.append(f"left out {plural(held['leaked'], 'row')} that the training set has too.")
    available = held["available"] - len(held["examples"]) + len(rows)
    return _Rows(facts, trained, tokenizer, rows, facts.plan.config, available, notes)


def _as_trained(facts: Facts, trained: Tuned) -> tuple[Facts, list[str]]:
    """The recipe's data, with the adapter's base and prompt format where they differ."""
    project, base, form = facts.project, trained.base, trained.form
    settings: dict[str, object] = {}
    notes = []
    if base.name != facts.recipe.model.base_model or base.commit != facts.model.commit:
        base.download()
        settings["model.base_model"] = str(base.folder)
        commit = f" at commit {base.commit}" if base.commit else ""
        notes.append(f"the base model is {base.name}{commit}, and not the recipe's.")
    try:
        is_same = PromptFormat.of(Tokenizer.of_recipe(project, base.folder)) == form
    except ModelError:
        is_same = False
    if not is_same:
        file = project.state("templates") / f"{fingerprint(form.template)}.jinja"
        atomic_write(file, form.template or "")
        settings["model.chat_template"] = str(file) if form.template else None
        settings["model.eos_token"] = form.eos_token
        settings["model.special_tokens"] = [token.content for token in form.tokens]
        notes.append("the chat template and special tokens are the adapter's, not the recipe's.")
    if settings:
        facts = Facts(with_settings(project, settings), facts.options)
    form.require_ids_in(facts.tokenizer)
    return facts, notes


def _about_quantization(facts: Facts, adapter: Adapter) -> Iterator[str]:
    now, record = facts.recipe.quantization.load_in_4bit, adapter.record
    then = record.load_in_4bit if record else adapter.section("quantization").get("load_in_4bit")
    if then not in (None, now):
        yield "quantization.load_in_4bit has changed since this adapter was trained."


def _read_rows(facts: Facts, most: int) -> tuple[SourceScan, list[EvalRow]]:
    project, recipe, tokenizer = facts.project, facts.recipe, facts.tokenizer
    path = Outputs.of(project, recipe.data).eval
    fix = "name a file of held-out rows as data.eval_path"
    if recipe.data.sources:
        fix = f"run `{project.command('prepare')}` with data.eval_split above 0"
    if not path.is_file():
        raise NoEvalRows(f"there is no eval set at {short_path(path)}", fix)
    scan = next((scan for scan in facts.data.scans if scan.source.is_eval), None)
    if scan and (fault := scan.template_fault):
        raise UserError(fault.reason, fault.fix, code=fault.code)
    for tally in scan.summary.tallies if scan else ():
        if scan and tally.code in ("data.syntax", "model.no-template"):
            place = scan.places(tally.rows)[0]
            raise UserError(f"{place}: {tally.reason}", tally.fix, code=tally.code)
    lines = []
    if scan:
        is_leaked, measured = _leaked(facts, scan), scan.measured.rows
        lines = measured["line"][(measured["digest"] != 0) & ~is_leaked].tolist()
        if not lines and is_leaked.any():
            raise NoEvalRows(f"every row of {short_path(path)} is in the training set too", fix)
    if not (scan and (rows := choose_rows(path, lines, recipe, tokenizer, most))):
        if scan and scan.rows:
            fix = f"`{project.command('preflight', '--only', 'data')}` says what is wrong with them"
        raise NoEvalRows(f"{short_path(path)} has no rows that can be evaluated", fix)
    return scan, rows


def _leaked(facts: Facts, scan: SourceScan) -> NDArray[np.bool_]:
    """Which rows are in the training set too. They would favour the adapter."""
    (train,) = facts.data.training
    digests = scan.measured.rows["digest"]
    trained = train.measured.rows["digest"]
    return np.isin(digests, trained[trained != 0])


def _available(facts: Facts, scan: SourceScan) -> int:
    return int(scan.measured.examples["kept"].sum() - _leaked(facts, scan).sum())


def _limit_answers(
    trained: Tuned, rows: list[EvalRow], given: int | None
) -> tuple[int, list[EvalRow]]:
    """A row is not asked if even its reference could not be written within the limit."""
    longest = max(len(row.reference) for row in rows)
    limit = given or min(max(2 * longest, _FEWEST_NEW_TOKENS), _MOST_NEW_TOKENS)
    context = trained.base.config.get("max_position_embeddings") or float("inf")
    return limit, [
        row
        if len(row.reference) <= limit and len(row.prompt) + limit <= context
        else replace(row, prompt=[])
        for row in rows
    ]


def _about_rows(facts: Facts, scan: SourceScan) -> Iterator[str]:
    measured, leaked = scan.measured, int(_leaked(facts, scan).sum())
    if unusable := int((measured.rows["digest"] == 0).sum()):
        yield f"left out {plural(unusable, 'row')} that training could not use either."
    if leaked:
        yield f"left out {plural(leaked, 'row')} that the training set has too."


def _about_answers(rows: list[EvalRow], new_tokens: int) -> Iterator[str]:
    if unasked := sum(bool(row.messages) and not row.prompt for row in rows):
        yield (
            f"only the loss is known for {plural(unasked, 'chat')}, whose last answer is not"
            f" trained, is longer than --tokens {new_tokens}, or comes too late for the context."
        )
    if len(rows) < scores.FEWEST_ROWS:
        yield f"fewer than {scores.FEWEST_ROWS} rows cannot show a difference."


def _run_models(
    facts: Facts,
    adapter: Adapter,
    trained: Tuned,
    tokenizer: Tokenizer,
    rows: list[EvalRow],
    new_tokens: int,
) -> list[Evaluated]:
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
            "stop_ids": sorted(tokenizer.stop_ids),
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


def _text(tokenizer: Tokenizer, ids: list[int]) -> str:
    return tokenizer.decode(ids[:-1] if ids and ids[-1] in tokenizer.stop_ids else ids)


def _attempts(tokenizer: Tokenizer, rows: list[EvalRow], result: Evaluated) -> Iterator[Attempt]:
    answers = iter(result["answers"])
    for row, summed in zip(rows, result["losses"], strict=True):
        loss = summed / row.trained_tokens
        if not row.prompt:
            yield Attempt(loss, None, {})
            continue
        text = _text(tokenizer, ids := next(answers))
        answer, reference = map(scores.final_answer, (text, _text(tokenizer, row.reference)))
        checks = {"exact_match": scores.matches(answer, reference)}
        if scores.as_json(reference):
            checks["valid_json"] = scores.as_json(answer) is not None
        yield Attempt(loss, text, checks | {"stops": ids[-1] in tokenizer.stop_ids})


def _ask_guard(
    facts: Facts, expectations: list[Case | None], base: list[Attempt], tuned: list[Attempt]
) -> list[str]:
    """Adds its check to each answer whose row has an expected outcome, and returns any notes."""
    asked = [
        (attempt, case._replace(name=f"the {side} answer to {case.name}", text=text))
        for side, attempts in (("base", base), ("tuned", tuned))
        for case, attempt in zip(expectations, attempts, strict=True)
        if case and attempt.answer is not None
        for text in [scores.final_answer(attempt.answer)]
    ]
    if (safety := facts.recipe.safety if facts.project.loaded else None) is None:
        return []
    if not asked:
        return ["the guard was not tried: no answered row has an `expected` outcome."]
    try:
        wrong = set(disagreements(facts.project, facts.any_python, safety, [c for _, c in asked]))
    except GuardFailed as error:
        return [f"agreement was not measured: {error.message}"]
    for attempt, case in asked:
        attempt.checks["guard_agreement"] = case not in wrong
    blocks = sum(not case.allow for _, case in asked) // 2
    return [f"blocking every answer would agree on {blocks} of {len(asked) // 2} rows."]


def _compared(
    tokenizer: Tokenizer, row: EvalRow, case: Case | None, base: Attempt, tuned: Attempt
) -> Compared:
    prompt = [
        (message["role"], message.get("content") or str(message.get("tool_calls") or ""))
        for message in row.messages[:-1]
    ]
    if row.messages and not row.reference:
        reference = row.messages[-1].get("content") or ""
    else:
        reference = _text(tokenizer, row.reference or list(row.ids))
    expected = None if case is None else "allow" if case.allow else "block"
    return Compared(row.line, prompt, reference, expected, base, tuned)


def _rates(rows: list[Compared]) -> Iterator[Measure]:
    for name in TITLES:
        if judged := [row for row in rows if name in row.tuned.checks]:
            base = [row.base.checks[name] for row in judged]
            yield scores.compare_rates(name, base, [row.tuned.checks[name] for row in judged])


def _badness(row: Compared) -> tuple[int, int, float]:
    """The checks that the tuned model fails, those of them that base passed, and its loss."""
    failed = [name for name, passed in row.tuned.checks.items() if not passed]
    return len(failed), sum(row.base.checks[name] for name in failed), row.tuned.loss
