"""A recipe's prepared files, as the examples that our trainer reads."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path

from gpuready.base.commands import short_path
from gpuready.base.errors import UserError
from gpuready.base.files import hash_file
from gpuready.data import conversation, origins
from gpuready.data.conversation import function_name, is_document, weight_of
from gpuready.data.encode import EncodedRow, Encoder, windows
from gpuready.data.guess import begin_with_documents
from gpuready.data.outputs import Outputs
from gpuready.data.readers import read_records
from gpuready.data.record import BadFile, BadRow, Row
from gpuready.data.rows.faults import Effect, Fault
from gpuready.data.rows.format import CUT, Content, Example, Format, Tokens, to_json
from gpuready.data.rows.rules import RowRules
from gpuready.data.rows.sources import DataSource, RawRow, Reader
from gpuready.findings import Place
from gpuready.model.template import reasoning_of
from gpuready.model.tokenizer import Tokenizer
from gpuready.plan.run_plan import Setting
from gpuready.project import Project

_FIXES = {
    "data.syntax": "correct those lines",
    "data.bad-field": "correct those rows, or convert the file by giving it to prepare as --source",
    "data.role-order": "alternate user and assistant, and end with the assistant",
    "data.template-error": "correct those rows, or use a model or a model.chat_template that"
    " supports them",
    "data.reasoning-dropped": "the model is used that way too; to train it, add a row that ends"
    " with that message",
    "data.undefined-tool": "give those rows the `tools` that the model will be shown when it is"
    " used",
    "data.weight": "flag only answers, each as 0 or 1, and leave one in each row to be trained",
}


def _remark(code: str, reason: str, effect: Effect = Effect.NONE) -> Fault:
    return Fault(code, reason, _FIXES[code], effect=effect)


def _refusal(error: BadRow) -> Fault:
    return Fault(error.code, error.reason, error.fix or _FIXES[error.code])


class RecipeRows(RowRules):
    title, stores_tokens = "gpuready", True

    def __init__(self, project: Project):
        super().__init__()
        self._project, self._recipe = project, project.require_recipe()
        data = self._recipe.data
        outputs = Outputs.of(project, data)
        self._add("dataset_path", outputs.train)
        # `prepare` leaves the eval file empty when it is told to hold no rows out.
        is_wanted = data.eval_path and (data.eval_split or not outputs.eval.is_file())
        if is_wanted or _has_rows(outputs.eval):
            self._add("eval_path", outputs.eval)

    def _add(self, key: str, path: Path) -> None:
        assert self._project.loaded
        where = tuple(self._project.loaded.place(f"data.{key}"))
        name = Setting(short_path(path), f"data.{key}", where)
        source = DataSource(
            name=name,
            open=partial(PreparedFile, self._project, name, path),
            choose_format=partial(RecipeFormat, self._project),
            is_eval=key == "eval_path",
        )
        self.sources.append(source)

    def fingerprint(self) -> object:
        return self._recipe.training.train_on_completions_only

    def ways_to_stop(self, token: str, tokenizer: Tokenizer) -> list[str]:
        ways = [f"add {token} to model.special_tokens, which trains its rows"]
        if (own := tokenizer.own_eos_token) and own != token:
            ways.insert(0, f"set model.eos_token to {own} with model.chat_template chatml")
        return ways


def _has_rows(path: Path) -> bool:
    with contextlib.suppress(BadFile):
        return path.is_file() and any(True for _ in read_records(path))
    return True


class PreparedFile(Reader):
    def __init__(self, project: Project, name: Setting[str], path: Path):
        self._project, self.name, self.path = project, name, path
        if not path.is_file():
            fix: str = project.command("prepare")
            if not project.require_recipe().data.sources:
                fix = f"correct {name.key}, or run `{fix} --source FILE`"
            raise Fault("data.missing", f"there is no file {name.value}", fix, name.where)

    def rows(self) -> Iterator[RawRow]:
        name = self.path.name
        try:
            for line, value, error in read_records(self.path):
                fault = _remark("data.syntax", error, Effect.STOPS) if error else None
                yield RawRow(name, line, value, len(to_json(value)), fault)
        except BadFile as error:
            fault = Fault("data.syntax", error.reason, str(error.fix))
            yield RawRow(name, error.line or 1, {}, fault=fault)

    @cached_property
    def _sha256(self) -> str:
        return hash_file(self.path)

    def fingerprint(self) -> object:
        return self._sha256

    def places(self, rows: Sequence[tuple[str, int]]) -> list[Place]:
        return origins.places(self._project, self.path, self._sha256, [line for _, line in rows])


class RecipeFormat(Format):
    """Conversations and documents, which one file may mix."""

    def __init__(self, project: Project, first: Row | None):
        self._project, self._recipe, self._first = project, project.require_recipe(), first
        self._answers_only = self._recipe.training.train_on_completions_only

    def load_template(self) -> str | None:
        model = self.tokenizer.model
        self._encoder = Encoder(model, completions_only=self._answers_only)
        own = {*model.trained_ids} - model.stop_ids
        self.typed_on_purpose = [model.decode([number]) for number in own]
        if model.template_problem and not self._recipe.model.chat_template and self._is_text():
            return None
        self.template = model.template
        named = self._recipe.model.chat_template
        return f"the chat template {named}" if named else "the tokenizer's chat template"

    def _is_text(self) -> bool:
        if isinstance(self._first, dict):
            return is_document(self._first)
        try:
            return begin_with_documents(self._project, self._recipe.data)
        except (UserError, OSError):
            return False

    def read(self, row: Row) -> Content:
        try:
            conversation.validate(row)
        except BadRow as error:
            raise _refusal(error) from None
        return Content(None if is_document(row) else row["messages"][:-1], row)

    def digests(self, content: Content) -> tuple[int, int]:
        """As `prepare` has them, when it removes repeats and makes the split."""
        return conversation.row_digest(content.answer), conversation.prompt_digest(content.answer)

    def typed_text(self, content: Content) -> str:
        messages = content.answer.get("messages") or ()
        texts = [message.get("content") or "" for message in messages]
        return "\n".join(texts + [reasoning_of(m) or "" for m in messages if len(m) > 2])

    def remarks(self, content: Content) -> Iterator[Fault]:
        messages: list[Row] = content.answer.get("messages") or []
        if all(len(message) <= 2 for message in messages):
            return
        calls = [call for message in messages for call in message.get("tool_calls") or ()]
        if calls and not content.answer.get("tools"):
            # Some datasets describe their tools in the system prompt.
            system = messages[0]["content"] if messages[0]["role"] == "system" else ""
            if (name := function_name(calls[0]) or "") not in system:
                yield _remark(
                    "data.undefined-tool", f"{name:.60} is called, and no tool is defined"
                )
        answers = [weight_of(m) for m in messages if m["role"] == "assistant"]
        others = [weight_of(m) for m in messages if m["role"] != "assistant"]
        if self._answers_only and all(weight == 0 for weight in answers):
            yield _remark("data.weight", "no answer is trained", Effect.DROPS)
        elif partial := [weight for weight in answers if weight not in (None, 0, 1)]:
            yield _remark("data.weight", f"an answer's weight of {partial[0]:g} counts as 1")
        elif self._answers_only and any(others):
            yield _remark("data.weight", "a turn that is no answer asks to be trained, and is not")

    def encode_batch(self, contents: Sequence[Content]) -> list[list[Example]]:
        problem = self.tokenizer.model.template_problem
        rows = [content.answer for content in contents if not (problem and content.prompt)]
        encoded, results = iter(self._encoder.encode(rows)), []
        for content in contents:
            if problem and content.prompt:
                results.append(
                    [Example([], [Fault(problem.code, problem.message, str(problem.fix))])]
                )
            elif isinstance(row := next(encoded), BadRow):
                results.append([Example([], [_refusal(row)])])
            else:
                results.append([self._chat(row)] if content.prompt else self._document(row))
        return results

    def _document(self, row: EncodedRow) -> list[Example]:
        faults = (
            [] if row.stops else [self._no_end("the tokenizer has no token to end a document with")]
        )
        parts = windows(row.ids, self.limit, self.tokenizer.model.opening_ids)
        return [Example([Tokens(ids, row.trained[: len(ids)])], faults[:]) for ids in parts]

    def _chat(self, row: EncodedRow) -> Example:
        example = Example([tokens := Tokens(row.ids, row.trained)])
        if not row.stops:
            example.faults.append(self._no_end("the answer does not end in a stop token"))
        if row.dropped:
            reason = f"the chat template leaves out the reasoning of message {row.dropped}"
            example.faults.append(_remark("data.reasoning-dropped", reason))
        if len(row.ids) > self.limit and tokens.trained:
            tokens.mark(slice(self.limit, None), CUT)
            example.too_long(Effect.CUTS if tokens.trained else Effect.DROPS)
        return example

    def _no_end(self, reason: str) -> Fault:
        model = self.tokenizer.model
        stops = " or ".join(model.decode([number]) for number in sorted(model.stop_ids))
        fix = (
            f"use a chat template that ends each answer with {stops or 'an eos_token'}, or set"
            " model.eos_token to the token that this one ends them with"
        )
        return Fault("data.no-eos", reason, fix, effect=Effect.SPOILS)
