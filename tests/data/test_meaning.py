"""Whatever changes a row's meaning is honoured by `prepare` and the checks, or the user is told."""

import json

import numpy as np
import pytest

from gpuready.base.files import hash_file
from gpuready.facts import Facts, Options
from gpuready.model.weights import read_weights
from gpuready.plan.folder import RunFolder
from gpuready.project import Project
from gpuready.workers.token_store import TokenReader
from standins.project import CHATML, WIDTH, WORDS, chat, read_lines, turns, write_lines

PAIR = {"prompt": "a", "completion": "b"}
CALL = {"type": "function", "function": {"name": "rain", "arguments": {"in": "Oslo"}}}
ANSWER = {"role": "assistant", "content": "b"}
WITH_CALLS = CHATML.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_calls }}")


@pytest.fixture
def prepare(gpuready, tmp_path):
    def run(rows, *flags):
        write_lines(tmp_path / "a.jsonl", rows)
        result = gpuready(
            "prepare", "--json", "--source", tmp_path / "a.jsonl", "--out", "o", *flags
        )
        return result.json, None if result.code else read_lines(tmp_path / "o/train.jsonl")

    return run


@pytest.fixture
def preflight(gpuready, small_project):
    return lambda: gpuready(
        "preflight", "--quick", "--json", "--device", "cpu", "--only", "model,data"
    )


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        (
            {"prompt": turns("a", "wrong", "c"), "completion": "b"},
            [*turns("a"), ANSWER | {"content": "wrong", "weight": 0}, *turns("c", "b")],
        ),
        ({"prompt": "a", "completion": [ANSWER]}, turns("a", "b")),
        (
            {"messages": [*turns("a"), ANSWER | {"thinking": "why", "loss": True}]},
            [*turns("a"), ANSWER | {"reasoning_content": "why", "loss": True}],
        ),
        (
            {
                "messages": turns(
                    [{"type": "text", "value": "a"}],
                    [{"type": "reasoning", "text": "why"}, {"type": "output_text", "text": "b"}],
                )
            },
            [*turns("a"), ANSWER | {"reasoning_content": "why"}],
        ),
        (
            {
                "messages": [
                    *turns("a", "Looking."),
                    *[{"role": "tool_call", "content": json.dumps(CALL["function"])}] * 2,
                    {"role": "tool_response", "content": {"rain": False}},
                    ANSWER,
                ]
            },
            [
                *turns("a"),
                {"role": "assistant", "content": "Looking.", "tool_calls": [CALL, CALL]},
                {"role": "tool", "content": '{"rain": false}'},
                ANSWER,
            ],
        ),
        (
            {"messages": [*turns("a"), {"role": "tool", "content": "found"}, ANSWER]},
            [*turns("a"), {"role": "tool", "content": "found"}, ANSWER],
        ),
        (PAIR | {"label": True, "images": [], "rejected": False, "text": "c"}, turns("a", "b")),
    ],
)
def test_each_shape_keeps_its_meaning(prepare, record, messages):
    assert prepare([record])[1] == [{"messages": messages}]


@pytest.mark.parametrize(
    ("record", "what", "remedy"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "preference pair", "DPO"),
        ({"messages": turns("a", "b"), "rejected_response": "c"}, "preference pair", "DPO"),
        (PAIR | {"label": False}, "labelled as a bad one", "KTO"),
        ({"messages": turns("a", "b"), "kto_tag": "false"}, "labelled as a bad one", "KTO"),
        ({"messages": turns("<image>a", "b"), "images": ["a.jpg"]}, "needs its image", "TRL"),
        (PAIR | {"audio": {"path": "a.wav"}}, "needs its audio", "TRL"),
        ({"messages": turns([{"type": "image_url"}], "b")}, "needs its image", "TRL"),
        ({"messages": [turns("a")[0] | {"images": ["a"]}, ANSWER]}, "needs its image", "TRL"),
        ({"text": "a", "summary": "b"}, "no known layout", "text=NAME"),
        (turns("a")[0], "one message", "on one line"),
        ({"messages": [*turns("a"), ANSWER | {"weight": -1}]}, "the weight -1", "correct"),
    ],
)
def test_other_kinds_of_data_are_refused_by_name(prepare, record, what, remedy):
    refusal, _ = prepare([record])
    assert what in refusal["error"]
    assert remedy in refusal["fix"]


@pytest.mark.parametrize(
    "record",
    [
        {"question": "a", "chosen": "b", "rejected": "c"},
        {"prompt": "a", "chosen": turns("a", "b"), "rejected": turns("a", "c")},
        {"prompt": turns("a"), "chosen": [ANSWER], "rejected": turns("", "c")[1:]},
        {"conversations": turns("a"), "chosen": ANSWER, "rejected": turns("", "c")[1]},
    ],
)
def test_the_columns_offered_for_preference_pairs_train_the_chosen(prepare, record):
    columns = prepare([record])[0]["fix"].split()[-1]
    assert prepare([record], "--columns", columns)[1] == [{"messages": turns("a", "b")}]


def test_raising_the_limit_keeps_only_the_answers_labelled_good(prepare):
    rows = [PAIR | {"label": True}, PAIR | {"completion": "wrong", "label": False}]
    assert "--max-rejected" in prepare(rows)[0]["fix"]
    assert prepare(rows, "--max-rejected", "0.5")[1] == [{"messages": turns("a", "b")}]


def test_ignored_fields_are_named_every_time(prepare, gpuready, tmp_path):
    messages = [*turns("a"), ANSWER | {"score": 1}]
    metadata = {"category": "c", "url": "u"}
    rows = [{"messages": messages, "id": 1, "context": "c", "none": None, "metadata": metadata}]
    expected = ["context", "id", "messages.score", "metadata.url"]
    assert [prepare(rows)[0]["ignored_fields"] for _ in range(2)] == [expected] * 2
    shown = gpuready("prepare", "--source", tmp_path / "a.jsonl", "--out", "o").out
    assert f"Ignored fields: {', '.join(expected)}" in shown


def test_a_column_of_reasoning_can_be_mapped(prepare):
    (row,) = prepare([PAIR | {"cot": "why"}], "--columns", "reasoning=cot")[1]
    assert row["messages"][-1] == ANSWER | {"reasoning_content": "why"}


def test_rows_that_the_first_release_misread_are_not_trained(
    small_project, gpuready, preflight, monkeypatch
):
    rows = [{"prompt": turns("a", "wrong", "c"), "completion": [ANSWER]}]
    write_lines(small_project.root / "raw.jsonl", [*rows, *map(chat, range(20))])
    files = {"dataset_path": "o/train.jsonl", "eval_path": "o/eval.jsonl"}
    small_project.set(data={"sources": ["raw.jsonl"], **files})
    gpuready("prepare")
    train, path = small_project.root / "o/train.jsonl", small_project.root / "o/manifest.json"
    right, manifest = read_lines(train), json.loads(path.read_bytes())
    del manifest["ignored_fields"], manifest["datasets"]
    path.write_text(json.dumps(manifest))
    assert gpuready("prepare", "--json").json["unchanged"]
    assert preflight().check("data.fresh")["status"] == "pass"

    write_lines(train, old := [*right, {"messages": turns("a", "wrong", "c", "b")}])
    manifest["outputs"]["train"] = hash_file(train)
    path.write_text(json.dumps(manifest))
    with monkeypatch.context() as patch:  # a run that began on them can still be finished
        patch.setattr(RunFolder, "unfinished_step", lambda _: 3)
        assert preflight().check("data.fresh")["status"] == "warn"
        assert gpuready("prepare", "--json").json["outdated"]
        assert read_lines(train) == old
    assert preflight().check("data.fresh")["status"] == "fail"
    gpuready("prepare")
    assert read_lines(train) == right
    assert preflight().check("data.fresh")["status"] == "pass"


@pytest.mark.parametrize(
    ("row", "raised"),
    [
        (chat(1, chosen="a", rejected="b"), {"data.bad-field": "fail"}),
        (chat(99, label=False), {"data.bad-field": "fail"}),
        (chat(99, images=["a.jpg"]), {"data.bad-field": "fail"}),
        ([*turns("a"), ANSWER | {"thinking": "why"}], {"data.template-error": "fail"}),
        (
            [*turns("a"), ANSWER | {"thinking": "why"}, *turns("c", "d")],
            {"data.reasoning-dropped": "warn"},
        ),
        ([*turns("a"), ANSWER | {"tool_calls": [CALL]}], {"data.undefined-tool": "warn"}),
        ([*turns("a"), ANSWER | {"weight": 0.5}], {"data.weight": "warn"}),
        ([*turns("a"), ANSWER | {"loss": False}], {"data.weight": "warn"}),
        ([turns("a")[0] | {"train": True}, ANSWER], {"data.weight": "warn"}),
        ([turns("a")[0] | {"weight": 0}, ANSWER | {"weight": 1}], {}),
    ],
)
def test_the_preflight_judges_rows_that_were_not_prepared(preflight, small_project, row, raised):
    small_project.edit("tokenizer_config.json", chat_template=WITH_CALLS)
    small_project.set(model={"max_seq_length": 512})
    small_project.put(17, row)
    result = preflight()
    assert result.raised == raised
    assert all(result.check(code)["where"][0]["line"] == 17 for code in raised)


def test_a_runaway_template_is_tried_on_one_row_only(preflight, small_project, monkeypatch):
    from gpuready.model.sandbox import Sandbox

    runs, run = [], Sandbox.run
    monkeypatch.setattr(Sandbox, "run", lambda *arguments: runs.append(1) or run(*arguments))
    small_project.edit("tokenizer_config.json", chat_template="{{ 'a' * 10 ** 10 }}")
    assert "which is the limit" in preflight().check("data.template-error")["detail"]
    assert len(runs) == 2  # the train file and the eval file


class TestPlainText:
    LONG = " ".join(WORDS * 40)

    @pytest.fixture(autouse=True)
    def base_model(self, small_project):
        small_project.edit("tokenizer_config.json", chat_template=None)
        small_project.settings.pop("data")
        small_project.set(data={"sources": ["texts"], "eval_split": 0})
        (small_project.root / "texts").mkdir()
        (small_project.root / "texts/a.md").write_text(self.LONG)
        (small_project.root / "texts/b.txt").write_text("Text, the title\n\nred, text, blue\n")

    @pytest.mark.parametrize("with_bos", [True, False])
    def test_every_token_of_a_long_document_is_trained_once(
        self, gpuready, preflight, small_project, with_bos
    ):
        small_project.edit("tokenizer_config.json", add_bos_token=with_bos)
        assert gpuready("prepare", "--json").json["train"] == 2
        result = preflight()
        assert (result.code, result.raised) == (0, {})
        assert " sequences" in result.check("data.length")["detail"]
        facts = Facts(Project.find(), Options(device="cpu"))
        stored = TokenReader(facts.data.scans[0].folder)
        *parts, _ = (stored[n] for n in range(len(stored)))
        expected = [0] * with_bos + facts.tokenizer.encode(f"{self.LONG}<|im_end|>")
        assert [token for part in parts for token in part["labels"][1:]] == expected[1:]
        assert max(len(part["labels"]) for part in parts) == 128
        assert {part["input_ids"][0] == 0 for part in parts} == {with_bos}
        shown = gpuready("inspect", "--json").json
        assert (shown["input_ids"], shown["sequences"]) == (parts[0]["input_ids"], len(parts))
        assert [part["labels"] for part in shown["each"]] == [part["labels"] for part in parts]

    def test_before_prepare_no_template_is_asked_for(self, preflight):
        assert preflight().raised == {"data.missing": "fail"}

    def test_one_chat_among_documents_needs_a_template(self, gpuready, preflight, small_project):
        write_lines(small_project.root / "chats.jsonl", [chat(1)])
        small_project.set(data={"sources": ["texts", "chats.jsonl"]})
        gpuready("prepare")
        assert preflight().raised == {"model.no-template": "fail"}
        small_project.set(model={"chat_template": "chatml"})
        assert preflight().raised == {}

    def test_a_book_is_read_whole_in_parts(self, gpuready, small_project):
        book = "".join(f"Paragraph {n}.\nIt goes on.\n\n" for n in range(20_000))
        (small_project.root / "book.txt").write_text(book)
        gpuready("prepare", "--source", "book.txt")
        parts = [
            row["text"] for row in read_lines(small_project.root / "data/processed/train.jsonl")
        ]
        assert ("".join(parts), len(parts) > 3) == (book, True)
        assert all(part.startswith("Paragraph") for part in parts)

    @pytest.mark.slow
    def test_it_trains(self, gpuready, torch_python):
        gpuready("prepare")
        flags = ["--device", "cpu", "--python", torch_python, "--json"]
        assert gpuready("train", "--max-steps", 2, *flags).json["steps"] == 2


class TestUntrainedEndToken:
    @pytest.fixture(params=["zero", "like its neighbour", "the mean"], autouse=True)
    def base_model(self, request, small_project):
        small_project.edit("tokenizer_config.json", chat_template=None, eos_token="<|endoftext|>")
        small_project.edit("config.json", eos_token_id=0)
        small_project.set(model={"chat_template": "chatml"})
        path = small_project.model / "model.safetensors"
        tensor = read_weights([path]).tensors["model.embed_tokens.weight"]
        rows = np.memmap(path, "<f4", "r+", tensor.start, tensor.shape)
        rows += np.linspace(0, 1, WIDTH)  # trained rows have a direction in common
        rows[2] = {"zero": 0, "like its neighbour": rows[1] * 1.001, "the mean": rows.mean(0)}[
            request.param
        ]
        rows.flush()

    @pytest.mark.parametrize(
        ("words", "remedy"),
        [
            ("model.eos_token to <|endoftext|>", {"model": {"eos_token": "<|endoftext|>"}}),
            ("lm_head to lora.modules_to_save", {"lora": {"modules_to_save": ["lm_head"]}}),
            ("to model.special_tokens", {"model": {"special_tokens": ["<|im_end|>"]}}),
            ("add lm_head", {"lora": {"target_modules": ["q_proj", "lm_head"]}}),
        ],
    )
    def test_it_fails_and_each_remedy_works(self, preflight, small_project, words, remedy):
        assert words in preflight().check("data.no-eos")["fix"]
        small_project.set(**remedy)
        assert preflight().raised == {}

    def test_only_rows_are_fetched_from_the_hub(self, gpuready, preflight, small_project, hub):
        hub.add_model("a/base", small_project.model)
        small_project.set(model={"base_model": "a/base"})
        result = gpuready("preflight", "--json", "--device", "cpu", "--only", "data")
        assert result.raised == {"data.no-eos": "fail"}
        assert not list(hub.cache.rglob("*.safetensors"))
        assert preflight().check("data.tokens")["status"] == "skip"
