from pathlib import Path

import msgspec
import pytest

from gpuready.base.suggestions import closest
from gpuready.project import Project
from gpuready.recipe.load import load
from gpuready.recipe.schema import Recipe, Training
from gpuready.recipe.wording import section_of

REPOSITORY = Path(__file__).parents[2]
BASE = "model:\n  base_model: a/b\n"


@pytest.fixture
def read(tmp_path):
    def run(text, encoding="utf-8"):
        (tmp_path / "r.yaml").write_bytes(text.encode(encoding))
        return load(tmp_path / "r.yaml")

    return run


@pytest.mark.parametrize(
    ("text", "code", "line", "words"),
    [
        ("training:\n  learning_rat: 0.1", "config.unknown-key", 4, "did you mean learning_rate?"),
        ("trainning:\n  seed: 1", "config.unknown-key", 3, "did you mean training?"),
        ("lora:\n  learning_rate: 0.1", "config.unknown-key", 4, "move it under training"),
        ("lora:\n  r: 8\n  r: 16", "config.duplicate-key", 5, "line 4"),
        ("model:\n  base_model: c/d", "config.duplicate-key", 3, "line 1"),
        ("lora:\n  r: 0", "config.bad-value", 4, "whole number, at least 1"),
        ("lora:\n  r: 1.5", "config.bad-value", 4, "whole number"),
        ("lora:\n  r: true", "config.bad-value", 4, "whole number"),
        ("lora:\n  r:", "config.bad-value", 4, "is empty"),
        ("lora:\n  target_modules: []", "config.bad-value", 4, "list of text"),
        ("lora: 8", "config.bad-value", 3, "key: value"),
        ("training:\n  learning_rate: 2e4", "config.bad-value", 4, "below 1"),
        ("training:\n  weight_decay: .inf", "config.bad-value", 4, "number"),
        ("training:\n  weight_decay: inf", "config.bad-value", 4, "number"),
        ("training:\n  optim: adamw_8bits", "config.bad-value", 4, "did you mean adamw_8bit?"),
        ("training:\n  bf16: true\n  fp16: true", "config.bad-value", 5, "both"),
        ("safety:\n  guard: guard.py\n  probes: p", "config.bad-value", 4, "module:function"),
        ("preflight:\n  ignore: [data.duplicate]", "config.bad-value", 4, "data.duplicates"),
        ("env:\n  python: !!python/object/apply:os.getcwd []", "config.bad-value", 4, "tag"),
        ("data:\n  sources: &a [*a]", "config.bad-value", 4, "alias"),
        ("version: 2", "config.bad-value", 3, "1"),
        ("lora:\n\tr: 8", "config.syntax", 4, "indent with spaces"),
        ("lora:\n  r:\xa08\n  alpha: 8", "config.syntax", 4, "no-break space"),
        ("lora:\n\xa0\xa0r: 8", "config.syntax", 4, "no-break space"),
        ("```\n", "config.syntax", 3, "code fence"),
        ("lora:\n  target_modules: [a, b\n  r: 8\n", "config.syntax", 4, "brackets"),
        ("a: " + "[" * 900, "config.syntax", 3, "deep"),
        ("lora:\n  <<: [{r: 0}, {alpha: 8}]", "config.bad-value", 4, "at least 1"),
        ("lora: &a\n  <<: {<<: *a}", "config.syntax", 4, "includes itself"),
        ("lora:\n  r: " + "9" * 5000, "config.bad-value", 4, "too large"),
        (f"lora:\n  r: '{'9' * 30}'", "config.bad-value", 4, "whole number"),
        ("training:\n  eval_delay: 5", "config.unknown-key", 4, "of transformers that a recipe"),
        ("lora:\n  lora_alpha: 5", "config.unknown-key", 4, "use lora.alpha"),
        ("training:\n  test_steps: 5", "config.unknown-key", 4, "use one of"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_one_mistake_gives_one_finding(read, text, code, line, words):
    loaded = read(BASE + text)
    (problem,) = loaded.problems
    assert (loaded.recipe, problem.code, problem.where[0].line) == (None, code, line)
    assert words in f"{problem.detail} {problem.fix}"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("learningrate", "learning_rate"), ("Warmup-Steps", "warmup_steps"), ("sede", "seed"),
     ("save_step", "save_steps"), ("lr_scheduler", "lr_scheduler_type"), ("eval_delay", None),
     ("steps", None), ("per_device_eval_batch_size", None), ("tf32", None)],
)  # fmt: skip
def test_only_a_likely_typo_gets_a_suggestion(typed, meant):
    assert closest(typed, Training.__struct_fields__) == meant


def test_all_mistakes_are_reported_at_once_in_order(read):
    text = "lora:\n  rank: 8\n  dropout: 2\ntraining:\n  bf16: yes\n  fp16: on\n"
    assert [problem.where[0].line for problem in read(text).problems] == [None, 2, 3, 6]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_as_people_write_them(read, encoding):
    text = (
        "training:\n  learning_rate: 2e-4\n  seed: 010\n  output_dir:"
        " 2024-01-05\n  save_steps: '50'\n"
    )
    recipe = read(
        f"{BASE}{text}data:\n  sources: café\nlora:\ncorpus:\n".replace("\n", "\r\n"), encoding
    ).recipe
    training = recipe.training
    assert (training.learning_rate, training.seed, training.output_dir, training.save_steps) == (
        2e-4,
        10,
        "2024-01-05",
        50,
    )
    assert (recipe.data.sources, recipe.lora.r, recipe.corpus) == (("café",), 16, None)


def test_another_encoding_is_named(read):
    (problem,) = read(f"{BASE}# café\n", "cp1252").problems
    assert (problem.where[0].line, "0xe9 is not UTF-8" in problem.detail) == (3, True)


def test_paths_are_from_the_projects_root_wherever_we_stand(small_project, monkeypatch):
    monkeypatch.chdir(small_project.model)
    assert Project.find().resolve("train.jsonl") == small_project.train
    monkeypatch.chdir("/")
    assert Project.find(small_project.recipe).root == small_project.root


@pytest.mark.parametrize(
    "path", sorted(REPOSITORY.glob("training/**/*.yaml")), ids=lambda path: path.name
)
def test_our_own_recipes_are_valid(path):
    assert load(path).problems == ()


def test_every_key_is_documented():
    page = (REPOSITORY / "docs/recipe.md").read_text()
    sections = [section_of(field.type) for field in msgspec.structs.fields(Recipe)]
    assert [
        key for s in filter(None, sections) for key in s.__struct_fields__ if f"`{key}`" not in page
    ] == []


def test_a_config_that_is_all_no_break_spaces_is_told_so(read):
    assert "no-break space" in read("a:\xa01\nb:\xa02").problems[0].detail


def test_a_no_break_space_in_a_text_is_not_blamed_for_another_error(read):
    text = f"{BASE}note: |\n  said:\xa0this\n  and\n  more\nlora:\n\tr: 8\n"
    assert "tab" in read(text).problems[0].detail
