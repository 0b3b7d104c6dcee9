"""`evaluate`: is the tuned model better than its base, on rows that it has not trained on?"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path

from gpuready.base.console import plural
from gpuready.base.errors import UserError
from gpuready.base.files import atomic_write, discard_report
from gpuready.facts import Facts
from gpuready.plan.checkpoints import OURS
from gpuready.plan.folder import RunFolder
from gpuready.report import evaluation_page
from gpuready.report.evaluation import Evaluation
from gpuready.training import evaluate_scores as scores
from gpuready.training.adapter import Adapter
from gpuready.training.evaluate_compare import compare
from gpuready.training.evaluate_held_out import GIVE_ROWS, of_trainer
from gpuready.training.evaluate_rows import EvalRow, of_file, of_recipe
from gpuready.training.evaluate_run import run_models
from gpuready.training.train import with_settings
from gpuready.training.tuned import Tuned, open_tuned
from gpuready.training.which_adapter import choose_adapter

DEFAULT_ROWS = 200
_FEWEST_NEW_TOKENS, _MOST_NEW_TOKENS = 64, 512


@dataclass(frozen=True)
class Limits:
    rows: int = DEFAULT_ROWS
    new_tokens: int | None = None  # None leaves it to the references' lengths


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

    tuned = partial(open_tuned, project, adapter.folder, model=model, python=python)
    try:
        trained = tuned(chat_template=chat_template)
    except UserError:
        if project.loaded or data:
            raise
        trained = tuned(chat_template=chat_template or "base")  # its trainer formats the rows
    if project.loaded:
        page = page or RunFolder(facts.plan.output_dir.value).evaluation
        if data:
            facts = Facts(with_settings(project, {"data.eval_path": str(data)}), facts.options)
        chosen = of_recipe(facts, trained, limits.rows)
    elif data:
        chosen = of_file(facts, trained, data, limits.rows)
    else:
        chosen = of_trainer(facts, trained, limits.rows)
    run = adapter.folder.parent if adapter.folder.name.startswith("checkpoint-") else adapter.folder
    page = page or run / OURS / "evaluation.html"
    new_tokens, rows = _limit_answers(trained, chosen.rows, limits.new_tokens)
    chosen = replace(chosen, rows=rows)
    discard_report(page)
    page.parent.mkdir(parents=True, exist_ok=True)
    compared, measures, of_guard = compare(chosen, run_models(chosen, adapter, new_tokens))
    result = Evaluation(
        model=trained.base.name,
        adapter=adapter.folder,
        data=chosen.source,
        device=facts.options.device,
        time=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        available=chosen.available,
        max_new_tokens=new_tokens if any(row.prompt for row in rows) else None,
        measures=measures,
        rows=compared,
        notes=[*chosen.notes, *_notes(rows, chosen.available, new_tokens), *of_guard],
        page=page,
    )
    atomic_write(page, evaluation_page.render(result))
    return result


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


def _notes(rows: list[EvalRow], available: int, new_tokens: int) -> Iterator[str]:
    if len(rows) < available:
        yield f"this is a random {len(rows):,} of {available:,} rows; --rows takes more."
    if unasked := sum(bool(row.messages) and not row.prompt for row in rows):
        yield (
            f"only the loss is known for {plural(unasked, 'chat')}, whose last answer is not"
            f" trained, is longer than --tokens {new_tokens}, or comes too late for the context."
        )
    if len(rows) < scores.FEWEST_ROWS:
        yield f"fewer than {scores.FEWEST_ROWS} rows cannot show a difference."
