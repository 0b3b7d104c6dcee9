"""Datasets by name, from a loopback Hub and from folders."""

import itertools
import json
import subprocess

import pytest

from gpuready.data.datasets import BadSelection, OverLimit, Unsupported, open_dataset
from gpuready.model import hub as client
from gpuready.project import Project
from standins.project import write_lines

CARD = """---
configs:
- config_name: en
  default: true
  data_files:
  - {split: train, path: "en/a-*"}
  - {split: held_out, path: [en/b.jsonl]}
- config_name: "no"
  data_dir: nb
---
# A card
"""


def rows(first, last):
    return [{"n": n} for n in range(first, last)]


SHARDED = {
    "data/train-00000-of-00002.jsonl": rows(0, 10),
    "data/train-00001-of-00002.jsonl": rows(10, 25),
    "data/test_sft-00000-of-00001.jsonl": rows(100, 103),
    "stray.jsonl": rows(900, 901),
}
WITH_CARD = {
    "README.md": CARD,
    "en/a-1.jsonl": rows(0, 2),
    "en/b.jsonl": rows(2, 3),
    "nb/train.jsonl": rows(3, 5),
    "nb/dev.jsonl": rows(5, 6),
}
BY_NAME = {"my_train.jsonl": rows(0, 2), "val.jsonl": rows(2, 3), "contest.jsonl": rows(3, 4)}
BY_FOLDER = {"train/test.jsonl": rows(0, 1), "eval/a.jsonl": rows(1, 2)}
UNSPLIT = {
    "a.jsonl": rows(0, 1),
    "b/c.jsonl": rows(1, 2),
    "x.csv": "n\n7\n",
    ".d.jsonl": rows(8, 9),
}
SELECTIONS = [
    (SHARDED, {}, range(25)),
    (SHARDED, {"split": "train[:10%]"}, range(2)),
    (SHARDED, {"split": "train[30%:-30%]"}, range(8, 17)),
    (SHARDED, {"split": "train[8:12]+test_sft[-1:]"}, [8, 9, 10, 11, 102]),
    (SHARDED, {"data_files": "stray.*"}, [900]),
    (SHARDED, {"data_files": {"x": ["**/test*"]}, "split": "x[1:]"}, [101, 102]),
    (WITH_CARD, {}, [0, 1]),
    (WITH_CARD, {"config": "en", "split": "held_out"}, [2]),
    (WITH_CARD, {"config": "no", "split": "validation"}, [5]),
    (BY_NAME, {}, [0, 1]),
    (BY_NAME, {"split": "all"}, [0, 1, 2]),
    (BY_FOLDER, {"split": "test"}, [1]),
    (UNSPLIT, {}, [0, 1]),
    (UNSPLIT, {"data_dir": "b"}, [1]),
]
ORACLE = """
import datasets, json, sys
for folder, options in json.load(sys.stdin):
    loaded = datasets.load_dataset(folder, cache_dir=folder + "-cache", **options)
    print(json.dumps(list(loaded["n"])))
"""


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def numbers(dataset):
    return [record.value["n"] for _, record in dataset.records()]


def write_folder(folder, files):
    for name, content in files.items():
        write_lines(folder / name, content if isinstance(content, list) else [content])
    return folder


@pytest.mark.parametrize(("files", "options", "expected"), SELECTIONS)
def test_the_hub_and_a_folder_give_the_rows_asked_for(project, hub, files, options, expected):
    commit = hub.add_dataset("a/b", files)
    remote = open_dataset(project, "a/b", **options)
    local = open_dataset(project, write_folder(project.root / "b", files), **options)
    assert numbers(remote) == numbers(local) == list(expected)
    assert (remote.commit, local.commit) == (commit, None)


@pytest.mark.slow
def test_datasets_itself_gives_those_rows(tmp_path, torch_python, hub):
    cases = [
        (
            str(write_folder(tmp_path / f"case{number}", files)),
            {"split": "train"} | {key.replace("config", "name"): v for key, v in options.items()},
        )
        for number, (files, options, _) in enumerate(SELECTIONS)
    ]
    done = subprocess.run(
        [torch_python, "-c", ORACLE], input=json.dumps(cases), capture_output=True, text=True
    )
    expected = [list(case[2]) for case in SELECTIONS]
    assert list(map(json.loads, done.stdout.splitlines())) == expected, done.stderr


def test_only_the_files_that_are_reached_are_downloaded(project, hub):
    hub.add_dataset("a/b", SHARDED)
    dataset = open_dataset(project, "a/b", split="train[:3]")
    before = dataset.bytes_to_download
    ((path, record),) = itertools.islice(dataset.records(), 2, None)
    assert (dataset.label(path), record.line) == (f"hf://datasets/a/b/{dataset.files[0]}", 3)
    assert [path.name for path in hub.cache.rglob("*.jsonl")] == ["train-00000-of-00002.jsonl"]
    assert dataset.bytes_to_download == before - path.stat().st_size > 0


def test_a_revision_is_a_branch_or_a_commit(project, hub):
    first = hub.add_dataset("a/b", {"a.jsonl": rows(0, 1)})
    hub.add_dataset("a/b", {"a.jsonl": rows(1, 2)})
    hub.add_dataset("a/b", {"a.jsonl": rows(2, 3)}, revision="refs/pr/1")
    found = [numbers(open_dataset(project, "a/b", revision=r)) for r in (first, None, "refs/pr/1")]
    assert found == [[0], [1], [2]]
    with pytest.raises(client.Missing, match="no revision v9"):
        open_dataset(project, "a/b", revision="v9")


def test_gated_missing_and_offline_are_told_apart(project, hub, monkeypatch):
    hub.add_dataset("a/b", SHARDED)
    hub.refuse("a/b", 401, "GatedRepo")
    with pytest.raises(client.Gated, match=r"accept its licence at .*/datasets/a/b"):
        open_dataset(project, "a/b").download()
    with pytest.raises(client.Missing, match="nor a dataset on the Hub"):
        open_dataset(project, "a/c")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(client.Unreachable, match="set to be offline"):
        open_dataset(project, "a/c")


def test_what_was_fetched_opens_offline_and_part_of_a_split_does_not(project, hub):
    hub.add_dataset("a/b", SHARDED)
    with pytest.raises(client.NotFetched):
        open_dataset(project, "a/b", offline=True)
    assert hub.requests == []
    numbers(open_dataset(project, "a/b", split="train[:3]"))
    hub.close()
    assert numbers(open_dataset(project, "a/b", split="train[:3]")) == [0, 1, 2]
    with pytest.raises(client.NotFetched):
        numbers(open_dataset(project, "a/b", offline=True))


@pytest.mark.parametrize(
    ("files", "options", "key", "words"),
    [
        (WITH_CARD, {"config": "de"}, "config", "use one of: en, no"),
        (WITH_CARD | {"README.md": CARD.replace("true", "false")}, {}, "config", "several configs"),
        (SHARDED, {"split": "test"}, "split", "did you mean test_sft"),
        (SHARDED, {"split": "train[10]"}, "split", "does not name a split"),
        (SHARDED, {"data_files": "*.csv"}, "data_files", "no file of a/b matches"),
    ],
)
def test_a_wrong_selection_says_what_there_is(project, hub, files, options, key, words):
    hub.add_dataset("a/b", files)
    with pytest.raises(BadSelection, match=words) as caught:
        open_dataset(project, "a/b", **options)
    assert caught.value.key == key


@pytest.mark.parametrize(
    ("files", "words"),
    [({"b.py": "print()", "a.jsonl": rows(0, 1)}, "script"), ({"a.zip": b"PK"}, "has no Parquet")],
)
def test_scripts_and_archives_are_never_fetched(project, hub, files, words):
    hub.add_dataset("a/b", files)
    with pytest.raises(Unsupported, match=words):
        open_dataset(project, "a/b")
    assert not any("/resolve/" in path for _, path in hub.requests)


def test_a_file_past_the_download_limit_is_not_fetched(hub, tmp_path):
    hub.add_dataset("team/big", SHARDED)
    dataset = open_dataset(Project(tmp_path), "team/big", download_limit=150)
    records = dataset.records()
    assert len(list(itertools.islice(records, 10))) == 10
    with pytest.raises(OverLimit):
        next(records)
    assert not [path for _, path in hub.requests if path.endswith("00001-of-00002.jsonl")]
