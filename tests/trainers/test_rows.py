"""Another trainer's rows, judged by its rules, where that trainer is not installed."""

import json

import pytest

from gpuready.data.rows import reader
from gpuready.trainers.sample import write_sample
from gpuready.trainers.trl import rows_template
from standins.project import CHATML, read_lines, turns, write_lines
from standins.row_cases import CASES, CHAT, LONG, MARKED, ONLY, TEXT, Case, put, rows_of, typed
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


@pytest.mark.parametrize(
    ("trainer", "name"),
    [("axolotl", "other end token"), ("axolotl", "small packed eval, no step")],
)
def test_a_remedy_works_when_followed(config, trainer, name):
    run = written(config, trainer, name)
    run.apply(run.preflight(DATA).check(*CASES[trainer][name].raised)["fix"])
    assert run.preflight(DATA).raised == {}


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


FACTORY_SOURCE = """
register_template(name="short", format_user=StringFormatter(slots=["Q {{content}}", {"eos_token"}]))
register_template(name="coded", format_user=a_formatter())
"""


def test_llamafactorys_templates_are_read_from_its_source(config, environment):
    run = config("llamafactory", template="short")
    assert not run.preflight(DATA).json["data"]["exact"]
    install(environment, "llamafactory", "0.9.5", {"llamafactory/data/template.py": FACTORY_SOURCE})
    assert run.preflight(DATA).json["data"]["exact"]
    assert inspected(run, 1).json["parts"][0]["text"].startswith("Q Reverse 0")
    run.set(template="coded")
    result = run.preflight(DATA)
    assert "approximate" in result.check("data.length")["detail"]
    assert result.check("data.tokens")["status"] == "skip"
    run.set(template="chatml")
    assert run.preflight(DATA).raised == {"config.bad-value": "fail"}


TRL_SOURCE = {
    "trl/trainer/sft_trainer.py": "get_training_chat_template(tokenizer)",
    "trl/chat_templates/a.jinja": CHATML + "\n",
    "trl/chat_template_utils.py": f"""
a = (FOLDER / "a.jinja").read_text()
a_training = {MARKED!r}
def get_training_chat_template(tokenizer):
    if tokenizer.chat_template == a:
        return a_training
""",
}


def test_trl_has_marked_forms_of_templates_that_it_knows(config, environment, monkeypatch):
    monkeypatch.setattr(rows_template, "REPLACED", [rows_template.digest(CHATML)])
    run = config("trl", **ONLY)
    guessed = run.preflight(DATA)
    install(environment, "trl", "1.20.0", TRL_SOURCE)
    exact = run.preflight(DATA)
    assert guessed.raised == exact.raised == {}
    assert guessed.json["data"]["exact"] < exact.json["data"]["exact"]
    assert 0 < exact.json["data"]["trained_tokens"] == guessed.json["data"]["trained_tokens"]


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
    assert dropped["notes"] == ["axolotl drops this row: it is longer than sequence_len 128."]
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


def sample_of(run, folder, sequences, longest):
    data = rows_of(run)
    return write_sample(data, data.rules, folder, sequences, longest)


def test_a_sample_has_the_longest_kept_row_and_no_dropped_one(config, tmp_path):
    longest = {"messages": turns("elm " * 90, "red")}
    Case(put(put(CHAT, 2, turns(LONG, "red")), 20, longest), settings={"val_set_size": 2}).write(
        run := config("axolotl")
    )
    overrides = sample_of(run, tmp_path / "sample", 4, longest=512)
    (entry,) = overrides["datasets"]
    rows = read_lines(tmp_path / entry["path"])
    assert (len(rows), rows[0], overrides["val_set_size"]) == (4, longest, 0)
    assert all(row in CHAT for row in rows[1:])


def test_a_sample_lowers_the_length_limit(config, tmp_path):
    run = written(config, "trl", "no limit")
    overrides = sample_of(run, tmp_path, 30, longest=100)
    rows = read_lines(tmp_path / overrides["datasets"][0]["data_files"])
    assert (overrides["max_length"], len(rows)) == (100, 30)
    assert all(row in CHAT for row in rows)


def test_a_sample_is_written_for_a_type_that_we_do_not_know(config, tmp_path):
    overrides = sample_of(config("axolotl", **typed("my_module.load")), tmp_path, 3, 512)
    assert overrides["datasets"][0]["type"] == "my_module.load"
    assert len(read_lines(tmp_path / overrides["datasets"][0]["path"])) == 3
