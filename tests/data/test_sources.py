"""Folders, links and Hub datasets as sources, `init --data`, and the files that `prepare` owns."""

import json
import shutil
import signal
import subprocess
import sys

import pytest
import yaml

from gpuready.project import Project
from gpuready.workflow.chain import Chain
from standins.project import chat, read_lines, turns, write_lines

KILLED = """
import os, pathlib, signal, sys
from gpuready.cli import main
replace, left = pathlib.Path.replace, [int(sys.argv[1])]
def dying(self, target):
    if not left[0]:
        os.kill(os.getpid(), signal.SIGKILL)
    left[0] -= 1
    return replace(self, target)
pathlib.Path.replace = dying
main(["gpuready", *sys.argv[2:]])
"""


def test_a_folder_follows_links_once_and_names_what_it_skips(gpuready, tmp_path):
    write_lines(tmp_path / "raw/a.jsonl", [chat(1)])
    write_lines(tmp_path / "elsewhere/b.jsonl", [chat(2)])
    for name in ("book.xlsx", "README.md", "photo.png"):
        (tmp_path / "raw" / name).write_text("PK")
    links = {"more": "../elsewhere", "loop": ".", "gone.jsonl": "nowhere", "self.csv": "self.csv"}
    for name, target in links.items():
        (tmp_path / "raw" / name).symlink_to(target)
    result = gpuready("prepare", "--json", "--source", "raw").json
    skipped = [
        f"raw/{name}" for name in ("README.md", "book.xlsx", "gone.jsonl", "photo.png", "self.csv")
    ]
    assert (result["read"], result["skipped_files"]) == (2, skipped)
    assert "Skipped raw/book.xlsx: a workbook" in gpuready("prepare", "--source", "raw").out
    assert (
        "gone.jsonl is a link to nothing" in gpuready("prepare", "--source", "raw/gone.jsonl").err
    )
    both = gpuready("prepare", "--json", "--source", "raw", "--source", "raw/*.md").json
    assert (both["read"], both["skipped_files"]) == (3, skipped[1:])


@pytest.mark.parametrize("name", ["rejected.jsonl", "origins.jsonl"])
@pytest.mark.parametrize("rows", [[chat(1)], ["{broken"]])
def test_a_users_file_with_the_name_of_a_report_is_kept(gpuready, tmp_path, name, rows):
    write_lines(tmp_path / "a.jsonl", rows)
    write_lines(tmp_path / "out" / name, [chat(2)])
    assert "someone else" in gpuready("prepare", "--source", "a.jsonl", "--out", "out").err
    assert read_lines(tmp_path / "out" / name) == [chat(2)]


def test_the_report_of_a_failed_run_is_no_source_for_the_next(gpuready, tmp_path):
    for rows, code in ((["{broken"], 1), ([chat(1)], 0)):
        write_lines(tmp_path / "raw/a.jsonl", rows)
        assert gpuready("prepare", "--source", "raw", "--out", "raw").code == code


@pytest.mark.parametrize(("renamed", "first"), [(0, True), (4, True), (1, False), (2, False)])
def test_a_killed_prepare_leaves_nothing_in_the_way(gpuready, tmp_path, renamed, first):
    command = ["prepare", "--source", "raw", "--out", "raw/out"]
    write_lines(tmp_path / "raw/out/.train.jsonl.mine.partial", ["mine"])
    if not first:
        write_lines(tmp_path / "raw/a.jsonl", map(chat, range(5)))
        gpuready(*command)
    write_lines(tmp_path / "raw/a.jsonl", map(chat, range(10, 20)))
    killed = subprocess.run([sys.executable, "-c", KILLED, str(renamed), *command], cwd=tmp_path)
    assert killed.returncode == -signal.SIGKILL
    assert gpuready(*command, "--json").json["read"] == 10
    assert [path.name for path in (tmp_path / "raw/out").glob(".*")] == [
        ".train.jsonl.mine.partial"
    ]


class TestHub:
    @pytest.fixture(autouse=True)
    def commit(self, hub, small_project):
        small_project.settings.pop("data")
        small_project.set()
        rows = [chat(n) for n in range(20)]
        rows[3] = {"messages": turns("a", "b<|im_end|>")}
        return hub.add_dataset("team/chats", {"train.jsonl": rows, "test.jsonl": [chat(50)]})

    def test_the_commit_is_recorded_and_findings_name_the_hubs_file(
        self, gpuready, small_project, hub, commit
    ):
        small_project.set(data={"sources": [source := "team/chats split=train[:50%]+test"]})
        result = gpuready("prepare", "--json").json
        manifest = json.loads((small_project.root / "data/processed/manifest.json").read_bytes())
        assert (result["read"], manifest["datasets"]) == (11, {source: commit})
        hub.requests.clear()
        report = gpuready("preflight", "--quick", "--json", "--device", "cpu", "--only", "data")
        assert (commit[:8] in report.check("data.fresh")["detail"], hub.requests) == (True, [])
        origin = {"file": "hf://datasets/team/chats/train.jsonl", "line": 4}
        assert origin in report.check("data.special-token")["where"]

    def test_a_new_commit_is_read_unless_the_revision_is_pinned(self, gpuready, hub, commit):
        def read(source):
            result = gpuready("prepare", "--json", "--source", source).json
            return result["read"], result["unchanged"]

        assert [read("team/chats"), read("team/chats")] == [(20, False), (20, True)]
        hub.add_dataset("team/chats", {"train.jsonl": [chat(1)]})
        assert read("team/chats") == (1, False)
        assert read(f"hf://datasets/team/chats revision={commit}") == (20, False)

    @pytest.mark.parametrize(
        ("source", "words"),
        [
            ("team/chat", "neither a path here nor a dataset"),
            ("team/chats splitt=test", "did you mean split?"),
            ("team/chats split=dev", "use one of: train, test"),
        ],
    )
    def test_a_mistake_is_named(self, gpuready, source, words):
        assert words in gpuready("prepare", "--source", source).err

    @pytest.mark.parametrize("source", ["training/chats", "raw/chats.jsonl", "raw/*", "chats"])
    def test_a_mistyped_path_is_not_sent_to_the_hub(self, gpuready, hub, source):
        assert "no data file matches" in gpuready("prepare", "--source", source).err
        assert hub.requests == []

    def test_all_uses_prepared_files_where_the_hub_cannot_be_reached(
        self, gpuready, small_project, hub
    ):
        small_project.set(data={"sources": ["team/chats"]})
        gpuready("prepare")
        shutil.rmtree(small_project.root / ".gpuready")
        hub.close()
        assert "cannot fetch team/chats" in gpuready("prepare").err
        chain = Chain(Project.find(), device="cpu", python=None, force=False, train=False)
        assert chain._prepare().status == "skipped"

    def test_init_takes_a_dataset(self, gpuready, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        assert (
            gpuready("init", "--json", "--data", "team/chats split=train[:5]").json["notes"] == []
        )
        assert gpuready("prepare", "--json").json["read"] == 5


def test_a_local_dataset_folder_takes_a_split(gpuready, tmp_path):
    write_lines(tmp_path / "my set/train.jsonl", map(chat, range(6)))
    write_lines(tmp_path / "my set/test.jsonl", [chat(9)])
    assert gpuready("prepare", "--json", "--source", "my set split=train[2:]").json["read"] == 4


@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        ("a.csv", "prompt,completion\na,b\n", None),
        ("a.csv", "id;mr;ref\n1;a;b\n", {"prompt": "mr", "completion": "ref"}),
        (
            "a.csv",
            "Bot Reply,topic,User Query\nb,c,a\n",
            {"prompt": "user_query", "completion": "bot_reply"},
        ),
        ("a.jsonl", json.dumps({"n": 1, "dialog": turns("a", "b")}), {"messages": "dialog"}),
        ("a.jsonl", '{"url": "u", "body": "a"}', {"text": "body"}),
    ],
)
def test_init_writes_the_columns_that_the_data_needs(gpuready, tmp_path, name, text, columns):
    (tmp_path / name).write_text(text)
    assert ("data.columns takes" in gpuready("init", "--data", name).out) == bool(columns)
    recipe = yaml.safe_load((tmp_path / "training/config.yaml").read_bytes())
    assert recipe["data"].get("columns") == columns
    assert gpuready("prepare").code == 0
    (row,) = read_lines(tmp_path / "data/processed/train.jsonl")
    assert row in ({"messages": turns("a", "b")}, {"text": "a"})


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"x,y,z\n1,2,3\n", "set data.columns"),
        (b"prompt,completion\ncaf\xe9,b\n", "as UTF-8"),
        (b"prompt,chosen,rejected\na,b,c\n", "DPO"),
    ],
)
def test_init_says_what_the_data_still_needs(gpuready, tmp_path, content, words):
    (tmp_path / "a.csv").write_bytes(content)
    assert words in gpuready("init", "--data", "a.csv").out
