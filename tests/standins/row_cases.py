"""Small datasets for each trainer, clean or with one fault, and what the preflight must say.

A case with `rehearsal` has a fault that the scan of the files cannot know. The slow tests give the
same projects to the real trainers. The rows are model-written.
"""

# ruff: noqa: E501

import json
from dataclasses import dataclass, field

import tokenizers

from standins.project import CHATML, SPECIAL, chat, turns, write_lines
from standins.trainers import ABSENT, CHATS, TAGS

WARN, FAIL = "warn", "fail"
LONG = "oak elm fir " * 60
MARKED = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}\n{% endfor %}"
)
NO_END = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
STRICT = (
    "{% if messages[0].role != 'user' %}{{ raise_exception('begin with the user') }}{% endif %}"
)


@dataclass
class Case:
    rows: list
    raised: dict = field(default_factory=dict)  # by the scan: the status of each code
    settings: dict = field(default_factory=dict)
    line: int | None = None  # of the data, that the finding must name
    stops: bool = False  # the real trainer raises
    entry: dict = field(default_factory=lambda: CHATS)
    files: dict = field(default_factory=dict)
    tokenizer: dict = field(default_factory=dict)
    adds_bos: bool = False
    method: str = "sft"
    installed: dict | None = None  # what is raised beside the real trainer, if that differs
    rehearsal: dict | None = None  # what only observing the real trainer can find

    def write(self, run):
        run.set(**self.settings)
        write_lines(run.root / "train.jsonl", self.rows)
        for name, rows in self.files.items():
            write_lines(run.root / name, rows)
        (run.root / "dataset_info.json").write_text(json.dumps({"chats": self.entry}, indent=1))
        (run.root / "method").write_text(self.method)
        run.project.edit("tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
        run.project.edit("tokenizer_config.json", **self.tokenizer)
        if self.adds_bos:
            path = str(run.project.model / "tokenizer.json")
            backend = tokenizers.Tokenizer.from_file(path)
            backend.post_processor = tokenizers.processors.TemplateProcessing(
                single=f"{SPECIAL[0]} $A", special_tokens=[(SPECIAL[0], 0)]
            )
            backend.save(path)


def texts(number):
    asked, answer = (turn["content"] for turn in chat(number)["messages"])
    return asked, answer + " é🙂" * (number % 5 == 0)


def many(make, count=24):
    return [make(*texts(number)) for number in range(count)]


def put(rows, line, row):
    return [*rows[: line - 1], {"messages": row} if isinstance(row, list) else row, *rows[line:]]


def said(role, content):
    return {"role": role, "content": content}


def shared(*roles_and_texts):
    return [{"from": role, "value": text} for role, text in roles_and_texts]


CHAT = many(lambda a, b: {"messages": turns(a, b, *("Again", a) * (len(a) % 2))})
LONG_PROMPT, LONG_ANSWER = turns(LONG, "red"), turns("red", LONG)
WITH_LONG = put(put(CHAT, 7, LONG_PROMPT), 9, LONG_ANSWER)
LONG_HISTORY = put(CHAT, 7, turns("a", LONG[:300], LONG[:200], "b", "c", "d"))
WITH_SYSTEM = put(CHAT, 3, [said("system", "Be brief"), *turns("red", "green")])
SHAREGPT = many(lambda a, b: {"conversations": shared(("human", a), ("gpt", b))})
ALPACA = many(lambda a, b: {"instruction": a, "input": "oak" * (len(a) % 2), "output": b})
QUESTIONS = many(lambda a, b: {"question": a, "answer": b})
TEXT = many(lambda a, b: {"text": f"{a} {b}"})
LONG_TEXT = put(put(TEXT, 7, {"text": LONG * 2}), 8, {"text": ""})
COMPLETIONS = many(lambda a, b: {"prompt": a, "completion": f" {b}"})
PAIRS = many(lambda a, b: {"prompt": a, "chosen": f" {b}", "rejected": " north"})
LONG_PAIRS = put(put(PAIRS, 7, PAIRS[0] | {"prompt": LONG}), 9, PAIRS[0] | {"rejected": LONG})
CHAT_PAIRS = many(lambda a, b: {"chosen": turns(a, b), "rejected": turns(a, "north")})
LABELLED = [row | {"label": n % 2 == 0} for n, row in enumerate(COMPLETIONS)]
TOKENIZED = [
    {"input_ids": [5, 6, 7 + n], "attention_mask": [1, 1, 1], "labels": [-100, 6, 7 + n]}
    for n in range(8)
]
CUT, BAD, ORDER = "data.truncated", "data.bad-field", "data.role-order"
SETTING, NO_TEMPLATE, SYNTAX = "config.bad-value", "model.no-template", "data.syntax"


def typed(kind, *, top=None, **keys):
    return {"datasets": [{"path": "train.jsonl", "type": kind, **keys}], **(top or {})}


def rl(method, kind, **top):
    return typed(kind, top={"rl": method, "remove_unused_columns": False, **top})


FROM_VALUE = {
    "field_messages": "conversations",
    "message_property_mappings": {"role": "from", "content": "value"},
}
ROOMY = {"sequence_len": 300}
PACKED = {"sample_packing": True, "attn_implementation": "sdpa"}
STREAM = {
    "datasets": ABSENT,
    "pretraining_dataset": [{"path": "json", "data_files": "train.jsonl"}],
    "max_steps": 2,
}
# fmt: off
AXOLOTL = {
    "chat": Case(WITH_SYSTEM),
    "long rows": Case(WITH_LONG, {CUT: WARN}, line=7),
    "long rows, split": Case(WITH_LONG, {CUT: WARN}, {"val_set_size": 0.2, "seed": 3}),
    "long rows, cut": Case(WITH_LONG, {CUT: WARN}, {"excess_length_strategy": "truncate"}),
    "long rows, cut and packed": Case(WITH_LONG, {CUT: WARN}, {"excess_length_strategy": "truncate", **PACKED}),
    "long rows, refused": Case(WITH_LONG, {CUT: FAIL}, {"excess_length_strategy": "raise"}, stops=True),
    "most rows long": Case(CHAT, {CUT: FAIL}, {"sequence_len": 29}),
    "on inputs": Case(CHAT, {}, {"train_on_inputs": True}),
    "last end token": Case(CHAT, {}, typed("chat_template", train_on_eos="last")),
    "every end token": Case(CHAT, {}, typed("chat_template", train_on_eos="all")),
    "flagged turns": Case(put(CHAT, 2, [said("user", "a") | {"w": True}, said("assistant", "b")]), {}, typed("chat_template", message_field_training="w")),
    "turns in any order": Case(put(CHAT, 2, [said("user", "a"), *turns("b", "c", "d")])),
    "tool calls": Case(put(CHAT, 2, [said("user", "a"), {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": "{}"}}]}, said("tool", "1"), said("assistant", "b")])),
    "no answer": Case(put(CHAT, 5, turns("a")), {ORDER: WARN}, line=5),
    "no answer, packed": Case(put(CHAT, 5, turns("a")), {ORDER: WARN}, PACKED),
    "sharegpt": Case(SHAREGPT, {}, typed("chat_template", **FROM_VALUE)),
    "sharegpt, no column": Case(SHAREGPT, {BAD: FAIL}, stops=True),
    "sharegpt, no mapping": Case(SHAREGPT, {BAD: FAIL}, typed("chat_template", field_messages="conversations"), stops=True),
    "sharegpt type": Case(SHAREGPT, {SETTING: WARN}, typed("sharegpt"), stops=True, installed={SETTING: FAIL}),
    "misspelt type": Case(CHAT, {SETTING: WARN}, typed("chat_templat"), stops=True, installed={SETTING: FAIL}),
    "unknown roles": Case(many(lambda a, b: {"messages": [said("user", a), said("bot", b)]}), {ORDER: FAIL}),
    "named template": Case(CHAT, {}, {"chat_template": "chatml"}, tokenizer={"chat_template": None}),
    "template file": Case(CHAT, {}, {"chat_template_jinja": "t.jinja"}, files={"t.jinja": ["{{ bos_token }}" + CHATML]}),
    "no template": Case(CHAT, {NO_TEMPLATE: FAIL}, tokenizer={"chat_template": None}, stops=True),
    "template refuses": Case(WITH_SYSTEM, {"data.template-error": FAIL}, line=3, tokenizer={"chat_template": STRICT + CHATML}, stops=True),
    "no end token": Case(CHAT, {"data.no-eos": FAIL}, tokenizer={"chat_template": NO_END}),
    "other end token": Case(CHAT, {}, tokenizer={"eos_token": SPECIAL[0]}, rehearsal={"data.no-eos": WARN}),
    "eot_tokens": Case(CHAT, {}, {"eot_tokens": [SPECIAL[2]]}, tokenizer={"eos_token": SPECIAL[0]}),
    "added tokens": Case(put(CHAT, 2, turns("a", "<new> b")), {}, {"tokens": ["<new>"], "lora_modules_to_save": ["embed_tokens", "lm_head"]}),
    "broken line": Case(put(CHAT, 4, '{"messages": ['), {SYNTAX: FAIL}, line=4, stops=True),
    "new column in a later file": Case(CHAT, {BAD: FAIL}, typed("chat_template", path=".", ds_type="json", data_files=["train.jsonl", "b.jsonl"]), files={"b.jsonl": [chat(50, id=1)]}, stops=True),
    "mixed types in another column": Case([row | {"id": n or "a"} for n, row in enumerate(CHAT)]),
    "repeats": Case(put(CHAT, 6, CHAT[0]), {"data.duplicates": WARN}, line=6),
    "repeats removed": Case(put(CHAT, 6, CHAT[0]), {}, {"dataset_exact_deduplication": True}),
    "leak": Case(CHAT, {"data.leakage": WARN}, {"test_datasets": [{"path": "e.jsonl", "type": "chat_template"}]}, line=2, files={"e.jsonl": [chat(50), CHAT[3], chat(51)]}),
    "small packed eval": Case(CHAT, {}, {"val_set_size": 2, "seed": 1, **PACKED}, rehearsal={SETTING: WARN}),
    "small packed eval, no step": Case(CHAT, {}, {"val_set_size": 2, "seed": 1, "num_epochs": 0.5, **PACKED}, stops=True, rehearsal={SETTING: FAIL}),
    "alpaca": Case(put(ALPACA, 7, {"instruction": LONG * 2, "output": "a"}), {CUT: WARN}, typed("alpaca", top=ROOMY), line=7, adds_bos=True),
    "alpaca:phi": Case(ALPACA, {}, typed("alpaca:phi", top=ROOMY)),
    "alpaca, no column": Case(QUESTIONS, {BAD: FAIL}, typed("alpaca"), stops=True),
    "alpaca, a number": Case(put(ALPACA, 3, {"instruction": "a", "output": 4}), {BAD: FAIL}, typed("alpaca", top=ROOMY), line=3, stops=True),
    "own format": Case(QUESTIONS, {}, typed({"field_instruction": "question", "field_output": "answer", "system_prompt": "Hi ", "no_input_format": "Q: {instruction} A: "})),
    "own format, no answer": Case(QUESTIONS, {BAD: FAIL}, typed({"field_instruction": "question"})),
    "completion": Case(LONG_TEXT, {}, typed("completion", top={"val_set_size": 3, "seed": 1}), adds_bos=True),
    "csv": Case([], {}, typed("completion", path="t.csv", field="body"), files={"t.csv": ["id,body", "1,red oak", '2,"elm, fir"']}),
    "tsv": Case([], {SYNTAX: FAIL}, typed("completion", path="t.tsv"), files={"t.tsv": ["id\ttext", "1\tred"]}, stops=True),
    "segments": Case(many(lambda a, b: {"segments": [{"label": False, "text": a}, {"label": True, "text": b}]}), {}, typed("input_output")),
    "tokenized": Case(TOKENIZED, {}, typed(None)),
    "pretraining": Case(put(TEXT, 7, {"text": LONG * 2}), {CUT: WARN}, STREAM, adds_bos=True),
    "pretraining, packed": Case(TEXT, {}, STREAM | PACKED, adds_bos=True),
    "dpo": Case(many(lambda a, b: {"messages": turns(a), "chosen": said("assistant", b), "rejected": said("assistant", LONG if "3" in a else "a")}), {CUT: WARN}, rl("dpo", "chat_template.default"), line=4),
    "dpo, prompt in chosen": Case(CHAT_PAIRS, {}, rl("dpo", "chat_template.argilla_chat", val_set_size=0.1, seed=1)),
    "dpo, no prompt": Case(CHAT_PAIRS, {BAD: FAIL}, rl("dpo", "chat_template.default"), stops=True),
    "dpo, mapping discarded": Case(many(lambda a, b: {"conversations": shared(("user", a)), "chosen": b, "rejected": "a"}), {}, typed("chat_template.default", top={"rl": "dpo"}, **FROM_VALUE), stops=True, rehearsal={BAD: FAIL}),
    "dpo, tags": Case(LONG_PAIRS, {CUT: WARN}, rl("dpo", "chatml.prompt_pairs")),
    "dpo, cut": Case(LONG_PAIRS, {CUT: WARN}, rl("dpo", None, excess_length_strategy="truncate")),
    "dpo, own format": Case(PAIRS, {}, rl("dpo", {"field_prompt": "prompt", "prompt_format": "Q: {prompt}"})),
    "orpo": Case(CHAT_PAIRS, {}, rl("orpo", "chat_template.argilla")),
    "kto": Case(LABELLED, {}, rl("kto", "chatml.ultra")),
    "reward": Case([r | {"system": "", "input": r["prompt"]} for r in LONG_PAIRS], {CUT: WARN}, typed("bradley_terry.chat_template", top={"reward_model": True})),
}

WITH_SYSTEM_TAG = CHATS | {"tags": TAGS | {"system_tag": "system"}}
PLAIN = {"file_name": "train.jsonl"}
RANKED = PLAIN | {"ranking": True, "columns": {"prompt": "prompt", "chosen": "chosen", "rejected": "rejected"}}
RAW = PLAIN | {"columns": {"prompt": "text"}}
THOUGHTS = put(CHAT, 2, turns("a", "<think>\nb\n</think>\n\nc", "d", "<think>\ne\n</think>\n\nf"))
LLAMAFACTORY = {
    "chat": Case(WITH_SYSTEM, entry=WITH_SYSTEM_TAG),
    "no system tag": Case(WITH_SYSTEM, {BAD: WARN}, line=3),
    "long rows": Case(WITH_LONG, {CUT: WARN}, line=7),
    "every prompt long": Case(many(lambda a, b: {"messages": turns(a + LONG, b)}), {CUT: WARN}, {"template": ABSENT}),
    "a template that it does not apply": Case(CHAT, {}, {"template": ABSENT}, tokenizer={"chat_template": "{{ raise_exception('long') if messages | length > 2 else '' }}" + CHATML}),
    "long history": Case(LONG_HISTORY, {CUT: WARN}),
    "history masked": Case(LONG_HISTORY, {CUT: WARN}, {"mask_history": True}),
    "on prompt": Case(CHAT, {}, {"train_on_prompt": True, "default_system": "Be brief"}),
    "packed": Case(WITH_LONG, {CUT: WARN}, {"packing": True}),
    "out of turn, split": Case(put(CHAT, 5, [said("user", "a"), *turns("b", "c")]), {ORDER: WARN}, {"val_size": 0.2, "max_samples": 20}, line=5),
    "ends with the user": Case(put(CHAT, 5, turns("a", "b", "c")), {ORDER: WARN}, line=5),
    "a number": Case(put(CHAT, 5, turns("a", 4)), {BAD: FAIL}, line=5, stops=True),
    "mixed types in another column": Case([row | {"id": n or "a"} for n, row in enumerate(CHAT)], {}, stops=True, rehearsal={BAD: FAIL}),
    "sharegpt": Case(SHAREGPT, entry=PLAIN | {"formatting": "sharegpt"}),
    "no tags": Case(CHAT, {BAD: FAIL}, entry=PLAIN | {"formatting": "sharegpt", "columns": CHATS["columns"]}, stops=True),
    "wrong tags": Case(CHAT, {BAD: FAIL}, entry=CHATS | {"tags": TAGS | {"user_tag": "human"}}, stops=True),
    "no formatting": Case(CHAT, {BAD: FAIL}, entry=PLAIN, stops=True),
    "alpaca": Case(put(ALPACA, 1, {"instruction": "a", "output": "b"}), entry=PLAIN),
    "alpaca, no input": Case(many(lambda a, b: {"instruction": a, "output": b}), {BAD: FAIL}, entry=PLAIN, stops=True),
    "alpaca, no response": Case(QUESTIONS, {BAD: FAIL}, entry=PLAIN | {"columns": {"prompt": "question"}}, stops=True),
    "alpaca, null": Case(put(ALPACA, 4, {"instruction": "a"}), {BAD: WARN}, entry=PLAIN, line=4),
    "history": Case([r | {"h": [["a", "b"]]} for r in QUESTIONS], entry=PLAIN | {"columns": {"prompt": "question", "response": "answer", "history": "h"}}),
    "no such entry": Case(CHAT, {"data.missing": FAIL}, {"dataset": "train.jsonl"}, stops=True),
    "no such folder": Case(CHAT, {"data.missing": FAIL}, {"dataset_dir": ABSENT}, stops=True),
    "no such file": Case(CHAT, {"data.missing": FAIL}, entry=CHATS | {"file_name": "b.jsonl"}, stops=True),
    "no such template": Case(CHAT, {SETTING: WARN}, {"template": "qwen2"}, stops=True, installed={SETTING: FAIL}),
    "no eval data": Case(CHAT, {SETTING: FAIL}, {"eval_strategy": "epoch"}, stops=True),
    "the tokenizer's template": Case(WITH_SYSTEM, {}, {"template": ABSENT}, entry=WITH_SYSTEM_TAG, tokenizer={"chat_template": "{% if messages[0].role != 'system' %}<|im_start|>system\nHello<|im_end|>\n{% endif %}" + CHATML}),
    "empty template": Case(CHAT, {}, {"template": ABSENT}, tokenizer={"chat_template": None}, rehearsal={"data.no-eos": FAIL}),
    "default template": Case(CHAT, {}, {"template": "default"}),
    "system in the user's turn": Case(WITH_SYSTEM, {}, {"template": "llama2"}, entry=WITH_SYSTEM_TAG),
    "one end token": Case(LONG_HISTORY, {CUT: WARN}, {"template": "solar"}),
    "thoughts": Case(THOUGHTS, {}, {"template": "qwen3"}),
    "no thoughts": Case(THOUGHTS, {}, {"template": "qwen3", "enable_thinking": False}),
    "last thought": Case(THOUGHTS, {}, {"template": "qwen3", "mask_history": True}),
    "another model's template": Case(CHAT, {}, {"template": "gemma", "cutoff_len": 300}, rehearsal={"model.vocab-mismatch": WARN}),
    "a multimodal template": Case(CHAT, {}, {"template": "gemma3", "cutoff_len": 300}, stops=True, rehearsal={SETTING: FAIL}),
    "a template's token is missing": Case(CHAT, {}, {"template": "yuan"}, stops=True, rehearsal={"model.vocab-mismatch": FAIL}),
    "dpo": Case(LONG_PAIRS, {CUT: WARN}, {"stage": "dpo"}, entry=RANKED),
    "dpo, messages": Case(many(lambda a, b: {"messages": turns(a), "c": said("assistant", b), "r": said("assistant", "a")}), {}, {"stage": "dpo", "template": "qwen3"}, entry=CHATS | {"ranking": True, "columns": {"messages": "messages", "chosen": "c", "rejected": "r"}}),
    "dpo, not ranked": Case(CHAT, {SETTING: FAIL}, {"stage": "dpo"}, stops=True),
    "sft, ranked": Case(PAIRS, {SETTING: FAIL}, entry=RANKED, stops=True),
    "kto": Case(LABELLED, {}, {"stage": "kto"}, entry=PLAIN | {"columns": {"prompt": "prompt", "response": "completion", "kto_tag": "label"}}),
    "pretraining": Case(LONG_TEXT, {}, {"stage": "pt", "preprocessing_batch_size": 10}, entry=RAW),
    "pretraining, not packed": Case(LONG_TEXT, {CUT: WARN}, {"stage": "pt", "packing": False}, entry=RAW),
    "pretraining, too little": Case(TEXT[:2], {}, {"stage": "pt"}, entry=RAW, stops=True, rehearsal={"data.missing": FAIL}),
}

ONLY = {"assistant_only_loss": True}
FILE = {"path": "json", "data_files": "train.jsonl"}
FOLDER = {"datasets": ABSENT, "dataset_name": "set", "eval_strategy": "epoch"}
CSV = {"datasets": [{"path": "csv", "data_files": "t.csv"}]}
TABLE = ["prompt,completion", "a,one", "b,two"]
ULTRACHAT = [row | {"prompt": "a"} for row in CHAT]
TRL = {
    "chat": Case(put(WITH_SYSTEM, 5, [said("assistant", "a"), *turns("b", "c", "d")])),
    "long rows": Case(WITH_LONG, {CUT: WARN}, line=7),
    "no limit": Case(WITH_LONG, {}, {"max_length": None}),
    "answers only": Case(WITH_LONG, {CUT: WARN}, ONLY, tokenizer={"chat_template": MARKED}),
    "answers only, end kept": Case(WITH_LONG, {CUT: WARN}, ONLY | {"truncation_mode": "keep_end"}, tokenizer={"chat_template": MARKED}),
    "answers only, no marks": Case(CHAT, {}, ONLY, stops=True, rehearsal={NO_TEMPLATE: FAIL}),
    "answers only, no answer": Case(put(CHAT, 5, turns("a")), {ORDER: FAIL}, ONLY | {"chat_template_path": "t.jinja"}, files={"t.jinja": [MARKED]}, line=5, stops=True),
    "answers only, text": Case(TEXT, {BAD: FAIL}, ONLY, stops=True),
    "no template": Case(CHAT, {NO_TEMPLATE: FAIL}, tokenizer={"chat_template": None}, stops=True),
    "no end token": Case(CHAT, {"data.no-eos": FAIL}, tokenizer={"chat_template": NO_END}),
    "unknown eos_token": Case(CHAT, {SETTING: FAIL}, {"eos_token": "<end>"}, stops=True),
    "typed token": Case(put(CHAT, 5, turns("a", "b" + SPECIAL[0])), {"data.special-token": WARN}, line=5),
    "sharegpt": Case(SHAREGPT, {BAD: WARN}),
    "sharegpt, left out": Case(SHAREGPT, {BAD: WARN}, tokenizer={"chat_template": CHATML.replace("in messages", "in messages if m.role != 'gpt'")}, rehearsal={BAD: FAIL}),
    "a prompt beside messages": Case(ULTRACHAT, {BAD: FAIL}, stops=True),
    "columns chosen": Case(ULTRACHAT, {}, {"datasets": [FILE | {"columns": ["messages"]}]}),
    "text": Case(LONG_TEXT, {CUT: WARN}, adds_bos=True, tokenizer={"chat_template": None}),
    "text, bos twice": Case(put(TEXT, 2, {"text": SPECIAL[0] + "a"}), {"data.double-bos": WARN}, adds_bos=True, line=2),
    "text, no column": Case(ALPACA, {BAD: FAIL}, stops=True),
    "text, null": Case(put(TEXT, 3, {"text": None}), {BAD: FAIL}, line=3, stops=True),
    "an empty file": Case([], {"data.missing": FAIL}, stops=True),
    "no line is JSON": Case(["a", "b"], {SYNTAX: FAIL}, stops=True),
    "csv": Case([], {}, CSV, files={"t.csv": ["prompt,completion", "a,1", "b,two"]}),
    "csv, a column of numbers": Case([], {}, CSV, files={"t.csv": ["prompt,completion", "a,1", "b,2"]}, stops=True, rehearsal={BAD: FAIL}),
    "csv, a word for null": Case([], {}, CSV, files={"t.csv": ["prompt,completion", "a,one", "b,N/A"]}, stops=True, rehearsal={BAD: FAIL}),
    "csv, with tabs": Case([], {BAD: FAIL}, {"datasets": [{"path": "csv", "data_files": "t.tsv"}]}, files={"t.tsv": ["id\ttext", "1\tred"]}, stops=True),
    "csv, a quoted title": Case([], {}, CSV, files={"t.csv": [*TABLE, '"Dune" is by whom?,Herbert']}),
    "csv, a line of spaces": Case([], {}, CSV, files={"t.csv": [*TABLE, "  "]}),
    "csv, numbered as R does": Case([], {}, CSV, files={"t.csv": [TABLE[0], "1,a,one", "2,b,two"]}),
    "csv, every row ends in a comma": Case([], {SYNTAX: FAIL}, CSV, files={"t.csv": [TABLE[0] + ",topic", "a,one,x,", "b,two,y,"]}),
    "csv, one row ends in a comma": Case([], {SYNTAX: FAIL}, CSV, files={"t.csv": [*TABLE, "c,three,"]}, stops=True),
    "csv, a quote left open": Case([], {SYNTAX: FAIL}, CSV, files={"t.csv": [*TABLE, '"c,three', "d,four"]}, stops=True),
    "two rows on a line": Case(put(TEXT, 3, '{"text": "a"}{"text": "b"}')),
    "a row on two lines": Case(put(TEXT, 9, '{"text":\n"a"}')),
    "a comma before the bracket": Case(["[", '{"text": "a"},', "]"], {SYNTAX: FAIL}, line=3, stops=True),
    "two arrays": Case(["[", '{"text": "a"}', "]"] * 2, {SYNTAX: FAIL}, line=4, stops=True),
    "a byte-order mark within": Case(put(TEXT, 3, '\ufeff{"text": "a"}'), {SYNTAX: FAIL}, line=3, stops=True),
    "dates": Case([{"prompt": "When?", "completion": "2024-01-01"}], stops=True, rehearsal={BAD: FAIL}),
    "packed": Case(LONG_TEXT, {CUT: WARN}, {"packing": True}),
    "packed, split": Case(LONG_TEXT, {}, {"packing": True, "packing_strategy": "bfd_split"}),
    "packed, wrapped": Case(LONG_TEXT, {}, {"packing": True, "packing_strategy": "wrapped"}),
    "completions": Case(put(COMPLETIONS, 7, {"prompt": LONG, "completion": "a"}), {CUT: WARN}, adds_bos=True),
    "completions, chat": Case(many(lambda a, b: {"prompt": turns(a), "completion": [said("assistant", b)]})),
    "completions, all trained": Case(COMPLETIONS, {}, {"completion_only_loss": False}),
    "tokenized": Case(TOKENIZED),
    "fractions": Case(put(TEXT, 20, {"text": None}), {BAD: WARN}, {"datasets": [FILE | {"fraction": 2}, FILE | {"data_files": "b.jsonl", "fraction": 1}]}, files={"b.jsonl": TEXT[:5]}),
    "a slice": Case(WITH_LONG, {}, {"datasets": [FILE | {"split": "train[:25%]"}]}),
    "a folder": Case([], {}, FOLDER, files={"set/train.jsonl": CHAT[:20], "set/test.jsonl": CHAT[20:]}),
    "a folder, no test split": Case([], {"data.missing": FAIL}, FOLDER, files={"set/train.jsonl": CHAT}, stops=True),
    "a file as the name": Case(CHAT, {"data.missing": FAIL}, {"datasets": ABSENT, "dataset_name": "train.jsonl"}, stops=True),
    "no eval data": Case(CHAT, {SETTING: FAIL}, {"eval_strategy": "epoch"}, stops=True),
    "dpo": Case(LONG_PAIRS, {CUT: WARN}, method="dpo", adds_bos=True),
    "dpo, prompt in chosen": Case(CHAT_PAIRS, method="dpo"),
    "dpo, prompt in the text": Case(many(lambda a, b: {"chosen": f"{a} {b}", "rejected": f"{a} tin"}), method="dpo"),
    "dpo, text and messages": Case([r | {"prompt": "a"} for r in CHAT_PAIRS], {}, method="dpo", stops=True, rehearsal={BAD: FAIL}),
    "dpo, no pairs": Case(CHAT, {BAD: FAIL}, method="dpo", stops=True),
    "kto": Case(put(LABELLED, 7, LABELLED[0] | {"prompt": LONG}), {CUT: WARN}, method="kto"),
    "grpo": Case(many(lambda a, b: {"prompt": turns(a + LONG), "answer": b}), settings={"max_length": ABSENT}, method="grpo"),
    "reward": Case(LONG_PAIRS, {CUT: WARN}, {"use_peft": False}, method="reward"),
}
# fmt: on
CASES = {"axolotl": AXOLOTL, "llamafactory": LLAMAFACTORY, "trl": TRL}
