"""axolotl's dataset types that use no chat template."""

from __future__ import annotations

import ast
from typing import Any, NamedTuple

from gpuready.data.record import Row
from gpuready.data.rows import fields
from gpuready.data.rows.faults import QUIETLY_DROPPED, Effect, Fault
from gpuready.data.rows.format import CONTEXT, CUT, TRAINED, Content, Encoding, Example, Tokens
from gpuready.trainers.axolotl.rows_base import AxolotlFormat, Entry

_MOST_PIECES = 64  # that a `completion` row is split into; the rest is lost
_MOST_OVERLAP = 256  # between the pieces of a packed pretraining row


class Layout(NamedTuple):
    system: str
    with_input: str
    without_input: str


ALPACA_STYLES = {
    "instruct": Layout(
        "{system}\n\n",
        "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
        "### Instruction:\n{instruction}\n\n### Response:\n",
    ),
    "chat": Layout(
        "SYSTEM: {system}\n",
        "USER: {instruction}\n{input}\nASSISTANT:",
        "USER: {instruction}\nASSISTANT:",
    ),
    "chatml": Layout(
        "<|im_start|>system\n{system}<|im_end|>\n",
        "<|im_start|>user\n{instruction}\n{input}<|im_end|>\n<|im_start|>assistant\n",
        "<|im_start|>user\n{instruction}<|im_end|>\n<|im_start|>assistant\n",
    ),
    "phi": Layout(
        "<|system|>\n{system}<|end|>\n",
        "<|user|>\n{instruction}<|end|>{input}<|assistant|>",
        "<|user|>\n{instruction}<|end|>\n<|assistant|>\n",
    ),
}
# Of about the length of the Alpaca preamble, which is read from axolotl where that is installed.
_STAND_INS = {
    "system_prompt": (
        "Here the trainer puts its own two sentences about the task and its input, which take"
        " about as many tokens as this one does in their place."
    ),
    "system_no_input_prompt": (
        "Here the trainer puts its own two sentences about the task, of about this many tokens."
    ),
}


class Instruction(AxolotlFormat):
    """A prompt and an answer, which are tokenized apart."""

    def prompt(self, layout: Layout, system: Any, instruction: Any, given: Any) -> str:
        turn = layout.with_input if given else layout.without_input
        inputs = {"input": given} if given else {}
        try:
            start = layout.system.format(system=system) if system else ""
            return start + turn.format(instruction=instruction, **inputs)
        except (LookupError, ValueError, AttributeError) as error:
            setting = self.entry.get("type", Any, None)
            reason = f"a format in {setting.key} cannot be filled in: {error}"
            fix = "use only {instruction} and, in `format`, {input}; double any other brace"
            raise Fault("config.bad-value", reason, fix, setting.where) from None

    def tokens(self, prompt: str, answer: str) -> Encoding:
        tokenizer = self.tokenizer
        asked, answered = yield [prompt, answer]
        first = tokenizer.with_special_tokens(asked.ids) if prompt else []
        second = tokenizer.ended(tokenizer.with_special_tokens(answered.ids)) if answer else []
        second = second[1:] if second[:1] == [tokenizer.bos_id] else second
        tokens = Tokens().add(first, TRAINED if self.on_inputs else CONTEXT).add(second, TRAINED)
        empty = [] if tokens.trained else [self.untrained("the answer is empty", "fill it in")]
        return self.fit(tokens, *empty)


class Alpaca(Instruction):
    def __init__(self, entry: Entry, style: str):
        super().__init__(entry)
        self._layout = ALPACA_STYLES[style]

    def load_template(self) -> None:
        installed = self.entry.installed
        prompter = installed and installed.find_class("axolotl.prompters", "AlpacaPrompter")
        found = {
            ast.unparse(node.targets[0]): node.value.value
            for node in (prompter.node.body if prompter else ())
            if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
        }
        self._preambles = {name: found.get(name, text) for name, text in _STAND_INS.items()}
        if not _STAND_INS.keys() <= found.keys():
            self.approximate = (
                "axolotl's Alpaca preamble is not installed here, so another stands in"
            )

    def read(self, row: Row) -> Content:
        otherwise = f"name them in {self.entry.key}.type: {{field_instruction: A, field_output: B}}"
        if {"messages", "conversations"} & row.keys():
            otherwise = f"set {self.entry.key}.type to chat_template"
        instruction, output = (fields.column(row, n, otherwise) for n in ("instruction", "output"))
        return Content(
            [instruction, row.get("input") or ""], fields.as_text(output or "", "output")
        )

    def encode(self, content: Content) -> Encoding:
        instruction, given = content.prompt
        preamble = self._preambles["system_prompt" if given else "system_no_input_prompt"]
        return self.tokens(self.prompt(self._layout, preamble, instruction, given), content.answer)


class UserFormat(Instruction):
    """A `type` that is a map of fields and formats."""

    def __init__(self, entry: Entry):
        super().__init__(entry)
        self._names = {
            name: entry.name(f"type.field_{name}", name)
            for name in ("system", "instruction", "input", "output")
        }
        self._system = entry.name("type.system_prompt", "").value
        self._layout = Layout(
            entry.name("type.system_format", "{system}").value,
            entry.name("type.format", "{instruction} {input} ").value,
            entry.name("type.no_input_format", "{instruction} ").value,
        )

    def read(self, row: Row) -> Content:
        names = self._names
        instruction, answer = (
            fields.column(row, names["instruction"]),
            row.get(names["output"].value),
        )
        if not self.on_inputs and names["output"].value not in row:
            try:
                fields.column(row, names["output"])
            except Fault as fault:
                fault.effect = Effect.SPOILS  # axolotl takes it as empty
                raise
        system = row.get(names["system"].value, self._system)
        prompt = self.prompt(self._layout, system, instruction, row.get(names["input"].value))
        return Content(prompt, fields.as_text(answer or "", names["output"].value))

    def encode(self, content: Content) -> Encoding:
        return self.tokens(content.prompt, content.answer)


class Completion(AxolotlFormat):
    """Plain text, in pieces of the sequence length."""

    def read(self, row: Row) -> Content:
        name = self.entry.name("field", "text")
        return Content(None, fields.as_text(fields.column(row, name) or "", name.value))

    def encode(self, content: Content) -> Encoding:
        tokenizer, most = self.tokenizer, self.limit * _MOST_PIECES
        (encoded,) = yield [content.answer]
        if not encoded.ids:
            return [Example([], [QUIETLY_DROPPED])]
        ids = tokenizer.with_special_tokens(encoded.ids)
        ids = tokenizer.ended(ids) if len(ids) < most else ids
        starts = range(0, min(len(ids), most), self.limit)
        pieces = [e for n in starts for e in self.fit(Tokens.of((), ids[n : n + self.limit]))]
        if len(ids) > most:
            pieces[-1].too_long(Effect.CUTS).sequences[0].add(ids[most:], CUT)
        return pieces


class Pretraining(AxolotlFormat):
    """`pretraining_dataset`: cut to one sequence, or when packed in pieces that overlap."""

    def read(self, row: Row) -> Content:
        name = self.entry.name("text_column", "text")
        return Content(None, fields.as_text(fields.column(row, name), name.value))

    def encode(self, content: Content) -> Encoding:
        tokenizer, file = self.tokenizer, self.entry.file
        ((ids, _),) = yield [content.answer]
        end = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
        added = len(tokenizer.with_special_tokens([]))
        if file.flag("sample_packing").value:
            size, overlap = (
                max(self.limit - 1 - added, 1),
                min(_MOST_OVERLAP, (self.limit - 1) // 2),
            )
            starts = range(0, max(len(ids) - overlap, 1), max(size - overlap, 1))
            if len(starts) > 1:
                self.approximate = (
                    "how much of a long row is kept depends on the tokenizers release"
                )
            pieces = (tokenizer.with_special_tokens(ids[n : n + size]) + end for n in starts)
            return [example for piece in pieces for example in self.fit(Tokens.of((), piece))]
        room = max(self.limit - 2 - added, 0)
        tokens = (
            Tokens.of((), tokenizer.opening).add(ids, TRAINED, room).add(tokenizer.closing, TRAINED)
        )
        if file.flag("pretraining_sample_concatenation").value:
            tokens.add(end, TRAINED)
        example = Example([tokens], [] if tokens.ids else [QUIETLY_DROPPED])
        return [example.too_long(Effect.CUTS) if len(ids) > room else example]


class Segments(AxolotlFormat):
    """`input_output`: pieces of text, each with its own label."""

    def read(self, row: Row) -> Content:
        segments = fields.as_messages(fields.column(row, "segments"), "segments")
        texts = [fields.as_text(fields.part(one, "text"), "a segment's text") for one in segments]
        return Content(None, texts, [bool(fields.part(one, "label")) for one in segments])

    def encode(self, content: Content) -> Encoding:
        tokens, encoded = Tokens(), (yield content.answer)
        for (ids, _), label in zip(encoded, content.extra, strict=True):
            tokens.add(ids, TRAINED if label or self.on_inputs else CONTEXT)
        none = [] if tokens.trained else [self.untrained("no segment's label is true", "set one")]
        return self.fit(tokens, *none)


class Tokenized(AxolotlFormat):
    def read(self, row: Row) -> Content:
        ids, labels = (fields.as_token_ids(row[name], name) for name in ("input_ids", "labels"))
        return Content(None, ids, labels)

    def encode(self, content: Content) -> Encoding:
        yield []
        tokens = Tokens.labelled(content.answer, content.extra)
        none = [] if tokens.trained else [self.untrained("every label is -100", "correct them")]
        return self.fit(tokens, *none)
