"""What the two models answered, compared row by row and as measures."""

from __future__ import annotations

from collections.abc import Iterator

from gpuready.data.guard import Case, GuardFailed, disagreements
from gpuready.facts import Facts
from gpuready.model.tokenizer import Tokenizer
from gpuready.report.evaluation import TITLES, Attempt, Compared, Measure
from gpuready.training import evaluate_scores as scores
from gpuready.training.evaluate_rows import EvalRow, EvalSet
from gpuready.workers.messages.evaluate import Evaluated


def compare(
    chosen: EvalSet, results: list[Evaluated]
) -> tuple[list[Compared], list[Measure], list[str]]:
    """The rows with the worst first, the measures, and any notes."""
    tokenizer, rows = chosen.tokenizer, chosen.rows
    base, tuned = (list(_attempts(tokenizer, rows, result)) for result in results)
    cases = [chosen.cases.get(row.line) for row in rows]
    notes = _ask_guard(chosen.facts, cases, base, tuned)
    compared = [_compared(tokenizer, *row) for row in zip(rows, cases, base, tuned, strict=True)]
    counts = [row.trained_tokens for row in rows]
    loss = scores.compare_losses(results[0]["losses"], results[1]["losses"], counts)
    return sorted(compared, key=_badness, reverse=True), [loss, *_rates(compared)], notes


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
