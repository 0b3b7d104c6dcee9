"""Another trainer's rows, as the scan judges them without running that trainer."""

import json

import pytest

from gpuready.data.rows import reader
from standins.project import CHATML, turns, write_lines
from standins.row_cases import CASES, CHAT, LONG, TEXT, put, typed
from standins.trainers import ABSENT, CHATS
from standins.wheels import wheel

EVERY_CASE = [(trainer, name) for trainer, cases in CASES.items() for name in cases]
DATA = "config.data,model.template,data"


@pytest.mark.parametrize(("trainer", "name"), EVERY_CASE)
def test_each_fault_is_found_and_nothing_else(config, trainer, name):
    case, run = CASES[trainer][name], config(trainer)
    case.write(run)
    result = run.preflight(DATA, *["--method", case.method] * (trainer == "trl"))
    assert result.raised == case.raised, result.json["summary"]
    if case.line:
        places = result.check(*case.raised)["where"]
        assert case.line in [place["line"] for place in places if ".jsonl" in place["file"]]


def written(config, trainer, name):
    CASES[trainer][name].write(run := config(trainer))
    return run


def install(environment, name, version, files):
    """Only its source is read, so a few files are enough."""
    environment.install(wheel(name, version, files))


def test_dropped_rows_are_counted_and_the_length_offered_keeps_them(config):
    run = written(config, "axolotl", "long rows")
    result = run.preflight(DATA)
    finding = result.check("data.truncated")
    assert (
        "2 of 24 rows cannot fit in sequence_len 128: axolotl silently drops 2" in finding["detail"]
    )
    assert (result.json["data"]["rows"], result.json["data"]["dropped"]) == (22, 2)
    run.set(sequence_len=int(finding["fix"].split()[3]))
    assert run.preflight(DATA).raised == {}


@pytest.mark.parametrize("trainer", CASES)
def test_counts_are_approximate_and_labels_are_left_to_the_rehearsal(config, trainer):
    result = config(trainer).preflight(DATA, quick=False)
    assert not result.json["data"]["exact"]
    assert "approximate" in result.check("data.length")["detail"]
    assert "the rehearsal judges" in result.check("data.tokens")["detail"]
    assert result.json["verdict"] == "ready"


@pytest.mark.parametrize(("answer", "status"), [("elm " * 30, "warn"), (LONG, "fail")])
def test_a_stand_in_fails_only_rows_that_are_far_too_long(config, answer, status):
    run = config("axolotl", chat_template="llama3", sequence_len=20)
    write_lines(run.project.train, ({"messages": turns(f"{n}", answer)} for n in range(8)))
    assert run.preflight(DATA).raised == {"data.truncated": status}


@pytest.mark.parametrize(("size", "held"), [(0.25, 6), (5, 5)])
def test_rows_are_held_out_by_share_or_number(config, size, held):
    run = written(config, "axolotl", "chat")
    run.set(val_set_size=size)
    totals = run.preflight(DATA).json["data"]
    assert (totals["rows"], totals["eval_rows"]) == (24 - held, held)


@pytest.mark.parametrize(
    ("trainer", "changes", "warns"),
    [
        ("axolotl", {"val_set_size": 0.25}, True),
        ("axolotl", {"val_set_size": 0.25, "seed": 0}, False),
        ("axolotl", {"val_set_size": 0.25, "shuffle_merged_datasets": False}, False),
        ("axolotl", {}, False),
        ("llamafactory", {"val_size": 0.25}, False),
        ("trl", {"test_split_size": 0.25, "seed": 1}, True),
    ],
)
def test_a_split_that_evaluate_could_not_repeat_is_named(config, trainer, changes, warns):
    raised = config(trainer, **changes).preflight("config.data").raised
    assert raised == ({"data.unseeded-split": "warn"} if warns else {})


def test_packed_sequences_are_nearly_full(config):
    totals = written(config, "trl", "packed, split").preflight(DATA).json["data"]
    assert 0 <= totals["sequences"] - totals["tokens"] / 128 < 2


def test_no_steps_are_counted_from_rows_that_the_trainer_resamples(config):
    result = config("axolotl", **typed("chat_template", shards=4)).preflight(DATA)
    assert "datasets[0].shards" in result.check("data.split")["detail"]
    assert result.json["plan"]["steps"] is None
    assert result.json["verdict"] == "ready"


def test_a_wrong_column_names_the_key_and_its_line(config):
    run = config("axolotl", **typed("chat_template", field_messages="mesages"))
    finding = run.preflight(DATA).check("data.bad-field")
    assert finding["fix"] == "set datasets[0].field_messages to messages"
    assert finding["where"][0] == {"file": "run.yaml", "line": run.line_of("field_messages")}


def test_a_template_name_is_judged_with_the_config_alone(config):
    run = config("llamafactory", template="qwen2")
    finding = run.preflight("config").check("config.data")
    assert (finding["status"], finding["where"][0]["line"]) == ("warn", run.line_of("template"))


@pytest.mark.parametrize(
    ("trainer", "changes", "key"),
    [
        ("axolotl", typed("my_module.load"), "datasets[0].type"),
        ("axolotl", typed("chat_template", path="s3://bucket/a.jsonl"), "datasets[0].path"),
        ("axolotl", {"skip_prepare_dataset": True}, "skip_prepare_dataset"),
        ("llamafactory", {"dataset_dir": "REMOTE:team/data"}, "dataset_dir"),
        ("llamafactory", {"dataset": "pictures"}, "pictures.columns.images"),
        ("trl", {"datasets": ABSENT, "dataset_mixture": {"datasets": []}}, "dataset_mixture"),
    ],
)
def test_what_we_cannot_judge_is_skipped_by_name(config, trainer, changes, key):
    run = config(trainer, **changes)
    pictures = CHATS | {"columns": {"messages": "messages", "images": "images"}}
    (run.root / "dataset_info.json").write_text(json.dumps({"pictures": pictures}))
    result = run.preflight(DATA)
    assert result.raised == {}
    for name in ("data.rows", "data.length", "data.tokens", "data.duplicates"):
        assert result.check(name)["status"] == "skip"
        assert key in result.check(name)["detail"]


def test_one_unchecked_dataset_hides_no_fault_of_another(config):
    run = written(config, "axolotl", "long rows")
    run.set(datasets=[{"path": "s3://b/a.json", "type": "alpaca"}, *run.settings["datasets"]])
    result = run.preflight(DATA)
    assert result.raised == {"data.truncated": "warn"}
    assert not result.json["data"]["complete"]


def test_rows_are_checked_without_the_model(config):
    run = written(config, "axolotl", "sharegpt, no column")
    run.set(base_model="team/uncached")
    assert run.preflight(DATA).raised == {"data.bad-field": "fail"}


def test_pairs_are_no_fault_while_the_method_is_a_guess(config):
    result = written(config, "trl", "dpo").preflight(DATA)
    assert result.raised == {}
    assert "--method dpo" in result.check("data.rows")["fix"]


def test_utf16_is_refused_as_the_trainers_refuse_it(config):
    run = config("trl")
    run.project.train.write_text(run.project.train.read_text(), encoding="utf-16")
    assert run.preflight(DATA).raised == {"data.syntax": "fail"}


HUB = {
    "axolotl": typed("chat_template", path="team/chats"),
    "llamafactory": {"dataset": "remote"},
    "trl": {"datasets": ABSENT, "dataset_name": "team/chats"},
}


@pytest.mark.parametrize("trainer", HUB)
def test_rows_on_the_hub(config, hub, trainer):
    run = config(trainer, **HUB[trainer])
    entry = {key: value for key, value in CHATS.items() if key != "file_name"}
    entries = {"remote": entry | {"hf_hub_url": "team/chats"}}
    (run.root / "dataset_info.json").write_text(json.dumps(entries))
    assert run.preflight(DATA).check("data.files")["status"] == "skip"
    assert hub.requests == []
    assert run.preflight(DATA, quick=False).raised == {"data.missing": "fail"}
    hub.add_dataset("team/chats", {"train.jsonl": put(CHAT, 7, turns(LONG, "red"))})
    where = run.preflight(DATA, quick=False).check("data.truncated")["where"]
    assert where == [{"file": "hf://datasets/team/chats/train.jsonl", "line": 7}]


@pytest.mark.parametrize(("split", "fetched"), [("train", 1), ("train[:50%]", 0)])
def test_a_large_corpus_is_read_in_part_and_never_passes(config, hub, monkeypatch, split, fetched):
    monkeypatch.setattr(reader, "MOST_DOWNLOAD", 2000)
    shards = {f"data/train-0000{n}-of-00002.jsonl": TEXT for n in range(2)}
    hub.add_dataset("team/web", shards)
    run = config("axolotl", **typed("completion", path="team/web", split=split))
    result = run.preflight(DATA, quick=False)
    assert result.check("data.rows")["status"] == "skip"
    assert "would download more than" in result.check("data.rows")["detail"]
    assert len({path for _, path in hub.requests if path.endswith(".jsonl")}) == fetched


def test_faults_before_the_limit_on_rows_are_reported(config, monkeypatch):
    monkeypatch.setattr(reader, "MOST_ROWS", 8)
    result = written(config, "trl", "long rows").preflight(DATA)
    assert [place["line"] for place in result.check("data.truncated")["where"]] == [7]
    assert "only its first 8 rows" in result.check("data.rows")["detail"]


def test_llamafactorys_template_names_are_the_installed_ones(config, environment):
    source = {"llamafactory/data/template.py": 'register_template(name="short")'}
    install(environment, "llamafactory", "0.9.5", source)
    assert config("llamafactory", template="short").preflight(DATA).raised == {}
    assert config("llamafactory").preflight(DATA).raised == {"config.bad-value": "fail"}


def test_axolotls_named_template_is_used_once_it_is_installed(config, environment):
    run = config("axolotl", chat_template="chatml")
    assert run.preflight(DATA).check("data.template")["left_out"]
    files = {"axolotl/utils/chat_templates/templates/chatml.jinja": "Own " + CHATML}
    install(environment, "axolotl", "0.19.0", files)
    assert run.preflight(DATA).check("data.template")["status"] == "pass"
    assert inspected(run, 1).json["parts"][0]["text"].startswith("Own ")


def inspected(run, row, *flags):
    arguments = ("--config", run.path.name, "--python", run.python, "--row", row, "--json")
    return run._gpuready("inspect", *arguments, *flags)


def test_inspect_marks_what_is_trained_and_says_what_is_dropped(config):
    run = written(config, "axolotl", "long rows")
    shown = inspected(run, 2).json
    answers = [turn["content"] for turn in CHAT[1]["messages"][1::2]]
    trained = [part["text"] for part in shown["parts"] if part["kind"] == "trained"]
    assert trained == [f"{answer}<|im_end|>" for answer in answers]
    dropped = inspected(run, 7).json
    assert (dropped["dropped"], dropped["input_ids"]) == (True, [])
    assert dropped["notes"][0] == "axolotl drops this row: it is longer than sequence_len 128."
    assert inspected(run, 99).code == inspected(run, 1, "--eval").code != 0


@pytest.mark.parametrize(("indent", "where"), [(None, "a.json:3"), (2, "a.json:8")])
def test_inspect_finds_the_third_row_of_a_json_array(config, indent, where):
    run = config("axolotl", datasets=[{"path": "a.json", "type": "completion"}])
    rows = [{"text": word} for word in ("oak", "elm", "fir", "wren")]
    (run.root / "a.json").write_text(json.dumps(rows, indent=indent))
    shown = inspected(run, 3).json
    assert (shown["where"], shown["parts"][0]["text"]) == (where, "fir<|im_end|>")


def test_inspect_shows_both_sides_of_a_pair(config):
    shown = inspected(written(config, "trl", "dpo"), 9, "--method", "dpo").json
    chosen, rejected = shown["each"]
    assert (chosen["where"], chosen["cut"]) == ("train.jsonl:9, chosen", 0)
    assert len(rejected["input_ids"]) == 128 < rejected["cut"] + 128


def test_inspect_takes_a_row_from_the_file_named(config):
    run = config("axolotl", datasets=[{"path": f"{n}.jsonl", "type": "completion"} for n in "ab"])
    for name in "ab":
        write_lines(run.root / f"{name}.jsonl", [{"text": f"oak {name}"}])
    assert inspected(run, 1, "--file", "b.jsonl").json["parts"][0]["text"] == "oak b<|im_end|>"
