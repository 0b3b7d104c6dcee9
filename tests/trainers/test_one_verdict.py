"""One fault gets one verdict, whichever trainer it is written for."""

import ast
import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from gpuready import checks
from gpuready.model.weights import read_weights
from gpuready.trainers import TRAINERS
from standins.project import CHATML, chat, turns, write_lines
from standins.trainers import ABSENT, CHATS, TrainerProject

# Each trainer's keys for one setting. The recipe's are in sections.
KEYS = {
    "model": ("model.base_model", "base_model", "model_name_or_path", "model_name_or_path"),
    "length": ("model.max_seq_length", "sequence_len", "cutoff_len", "max_length"),
    "targets": ("lora.target_modules", "lora_target_modules", "lora_target", "lora_target_modules"),
    "saved": (
        "lora.modules_to_save", "lora_modules_to_save", "additional_target", "lora_modules_to_save",
    ),
}  # fmt: skip
EVALUATING = {
    "axolotl": {"test_datasets": [{"path": "eval.jsonl", "type": "chat_template"}]},
    "llamafactory": {"eval_dataset": "held", "template": ABSENT},
    "trl": {"datasets": ABSENT, "dataset_name": "data", "eval_strategy": "epoch"},
}


class Run:
    """The small project, with the same model, rows and eval set for any trainer."""

    def __init__(self, trainer, project, gpuready, python):
        self.trainer, self.project, self._gpuready, self._python = (
            trainer,
            project,
            gpuready,
            python,
        )
        self.file, self.config = project.recipe, None
        if trainer != "gpuready":
            self.config = TrainerProject(project, gpuready, python, trainer, EVALUATING[trainer])
            self.file = self.config.path
            info = {"chats": CHATS, "held": CHATS | {"file_name": "eval.jsonl"}}
            (project.root / "dataset_info.json").write_text(json.dumps(info))
        if trainer == "trl":
            (project.root / "data").mkdir()
            project.train = project.train.rename(project.root / "data/train.jsonl")
            project.eval = project.eval.rename(project.root / "data/test.jsonl")

    def set(self, **settings):
        for name, value in settings.items():
            key = KEYS[name][list(TRAINERS).index(self.trainer)]
            if self.config:
                self.config.set(**{key: value})
            else:
                section, _, key = key.partition(".")
                self.project.set(**{section: {key: value}})

    def preflight(self):
        flags = ("--config", self.file, "--python", self._python, "--only", "config,model,data")
        return self._gpuready("preflight", "--json", "--quick", "--device", "cpu", *flags)


def put(line, row, run):
    run.project.put(line, row)


def every_row(make, run):
    write_lines(run.project.train, ({"messages": make(n)} for n in range(40)))


def leak(rows, run):
    write_lines(run.project.eval, [*map(chat, range(rows)), *map(chat, range(100 + rows, 108))])


def template(source, run):
    run.project.edit("tokenizer_config.json", chat_template=source)


def untrained_end_token(run):
    path = run.project.model / "model.safetensors"
    tensor = read_weights([path]).tensors["model.embed_tokens.weight"]
    rows = np.memmap(path, "<f4", "r+", tensor.start, tensor.shape)
    rows[2] = 0
    rows.flush()


def model(run, **changes):
    run.project.edit("config.json", **changes)


FAULTS = {
    "none": (lambda run: None, {}),
    "no data file": (lambda run: run.project.train.unlink(), {"data.missing": "fail"}),
    "no rows": (lambda run: run.project.train.write_text(""), {"data.missing": "fail"}),
    "a broken line": (partial(put, 7, '{"messages": [}'), {"data.syntax": "fail"}),
    "another encoding": (
        lambda run: run.project.train.write_bytes(run.project.train.read_bytes() + b'"\xe9"'),
        {"data.syntax": "fail"},
    ),
    "messages as a number": (partial(put, 7, {"messages": 4}), {"data.bad-field": "fail"}),
    "one long prompt": (partial(put, 7, turns("oak " * 200, "elm")), {"data.truncated": "warn"}),
    "a fifth of the answers long": (
        partial(every_row, lambda n: turns(f"{n}", "elm " * (200 if n < 8 else 2))),
        {"data.truncated": "warn"},
    ),
    "every answer long": (
        partial(every_row, lambda n: turns(f"{n}", "elm " * 200)),
        {"data.truncated": "fail"},
    ),
    "a repeated row": (partial(put, 7, chat(1)), {"data.duplicates": "warn"}),
    "one eval row trained": (partial(leak, 1), {"data.leakage": "warn"}),
    "most eval rows trained": (partial(leak, 7), {"data.leakage": "fail"}),
    "an eval prompt trained": (
        partial(put, 7, turns(chat(100)["messages"][0]["content"].upper(), "other")),
        {"data.leakage": "warn"},
    ),
    "a special token typed": (
        partial(put, 7, turns("oak", "<|im_start|>elm")),
        {"data.special-token": "warn"},
    ),
    "a template with no end token": (
        partial(template, CHATML.replace("<|im_end|>", "").replace("<|im_start|>", "#")),
        {"data.no-eos": "fail"},
    ),
    "an untrained end token": (untrained_end_token, {"data.no-eos": "fail"}),
    "no model": (lambda run: run.set(model="./absent"), {"model.unavailable": "fail"}),
    "too few layers": (partial(model, num_hidden_layers=3), {"model.damaged": "fail"}),
    "another vocabulary": (partial(model, vocab_size=300), {"model.vocab-mismatch": "fail"}),
    "past a fixed context": (lambda run: run.set(length=600), {"model.context-exceeded": "fail"}),
    "past a rotary context": (
        lambda run: (model(run, rope_theta=1e4), run.set(length=600)),
        {"model.context-exceeded": "warn"},
    ),
    "a misspelt target": (
        lambda run: run.set(targets=["q_proj", "v_porj"]),
        {"model.unknown-target": "fail"},
    ),
    "another model's target": (
        lambda run: run.set(targets=["q_proj", "query_key_value"]),
        {"model.unknown-target": "warn"},
    ),
    "a real target that is like another": (
        lambda run: run.set(targets=["q_proj", "gate_up_proj", "out_proj"]),
        {"model.unknown-target": "warn"},
    ),
    "a misspelt module to save": (
        lambda run: run.set(saved=["lm_haed"]),
        {"model.unknown-target": "fail"},
    ),
}


@pytest.fixture(params=TRAINERS)
def run(request, small_project, gpuready, environment):
    return Run(request.param, small_project, gpuready, environment.python)


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_has_one_code_and_severity(run, fault):
    plant, expected = FAULTS[fault]
    plant(run)
    result = run.preflight()
    assert result.raised == expected
    assert result.json["verdict"] == ("blocked" if "fail" in expected.values() else "ready")


def test_no_check_asks_which_trainer_it_has():
    """It asks for the fact that it depends on: of the plan, of the rehearsal or of the trainer."""
    folder = Path(checks.__file__).parent
    identities = ("trainer.name", "trainer.program", "plan.trainer", "project.other_config")
    names = {*TRAINERS, "command"} - {"gpuready", "trl"}  # these are packages too

    def asks(node):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "type"):
            return ast.unparse(node.args[0]).endswith("trainer") and node.args[1:]
        if isinstance(node, ast.Attribute):
            return ast.unparse(node).endswith(identities)
        return isinstance(node, ast.Constant) and node.value in names

    assert [
        f"{file.name}:{node.lineno}"
        for file in (*folder.glob("*.py"), folder.parent / "facts/inspection.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if asks(node)
    ] == []


@pytest.mark.parametrize(
    ("trainer", "changes"),
    [
        ("axolotl", {"adapter": ABSENT}),
        ("axolotl", {"lora_modules_to_save": ["lm_head"]}),
        ("trl", {"use_peft": False, "dtype": "float16"}),
        ("trl", {"use_peft": False, "dtype": "auto"}),
        ("trl", {"lora_modules_to_save": ["lm_head"], "dtype": "bfloat16"}),
    ],
)
@pytest.mark.parametrize("card", ["T4", "A100"])
def test_fp16_cannot_train_half_precision_weights(config, trainer, changes, card):
    project = config(trainer, bf16=False, fp16=True, **changes)
    project.project.edit("config.json", dtype="bfloat16")
    result = project.preflight("config", "--for-gpu", card)
    assert result.raised == {"config.mixed-dtypes": "fail"}
    project.apply(result.check("config.mixed-dtypes")["fix"])
    assert project.preflight("config", "--for-gpu", card).raised == {}


@pytest.mark.parametrize(
    ("trainer", "changes"),
    [
        ("axolotl", {}),
        ("llamafactory", {"finetuning_type": "full"}),  # which it casts to float32
        ("trl", {"dtype": "float16"}),
        ("trl", {"use_peft": False}),
    ],
)
def test_fp16_can_train_float32_weights(config, trainer, changes):
    project = config(trainer, bf16=False, fp16=True, **changes)
    assert project.preflight("config", "--for-gpu", "T4").raised == {}


def test_only_a_model_that_generates_needs_an_output_layer(config):
    project = config("trl")
    project.project.edit("config.json", tie_word_embeddings=False)
    assert project.preflight("model.files").raised == {"model.damaged": "fail"}
    assert project.preflight("model.files", "--method", "reward").raised == {}


def test_the_remedy_for_an_untrained_end_token_works(run):
    untrained_end_token(run)
    key = KEYS["saved"][list(TRAINERS).index(run.trainer)]
    assert f"add lm_head to {key}" in run.preflight().check("data.no-eos")["fix"]
    run.set(saved=["lm_head"])
    assert run.preflight().raised == {}


def test_a_second_scan_is_not_made_until_the_data_changes(run, monkeypatch):
    first = run.preflight().json["data"]
    with monkeypatch.context() as patch:
        patch.setattr("gpuready.data.scan.measure", None)
        assert run.preflight().json["data"] == first
    put(7, turns("oak", "elm"), run)
    assert run.preflight().json["data"]["tokens"] < first["tokens"]
    run.set(length=20)
    assert "data.truncated" in run.preflight().raised


def test_long_rows_are_tokenized_a_few_at_a_time(run, monkeypatch):
    from gpuready.data.word_cache import CachingEncoder

    sizes, encode = [], CachingEncoder.encode

    def measured(self, texts, spans):
        sizes.append(sum(map(len, texts)))
        return encode(self, texts, spans)

    monkeypatch.setattr(CachingEncoder, "encode", measured)
    monkeypatch.setattr("gpuready.data.rows.judge._BATCH_BYTES", 20_000)
    every_row(lambda n: turns(f"{n}", "elm " * 2000), run)
    run.preflight()
    assert 20_000 < max(sizes) < 30_000
