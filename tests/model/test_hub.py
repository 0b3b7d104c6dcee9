"""Models from the Hub, against a loopback server and the real cache."""

import errno
import json
import os
import subprocess
import sys

import pytest

from gpuready.model.errors import Unavailable
from gpuready.model.files import open_model
from gpuready.model.hub import list_dataset
from gpuready.project import Project

FINE_GRAINED = (
    "Please enable access to public gated repositories in your fine-grained token settings to view"
    " this repository."
)


@pytest.fixture
def check(gpuready, small_project, hub):
    hub.add_model("a/b", small_project.model)

    def run(name, *flags):
        small_project.set(model={"base_model": name})
        return gpuready("preflight", "--json", "--only", "model.files", *flags).check("model.files")

    return run


@pytest.mark.parametrize(
    ("name", "refusal", "words"),
    [
        ("a/b", (401, "GatedRepo"), "accept its licence"),
        ("a/b", (403, "", FINE_GRAINED), "give the token read access"),
        ("a/b", (401, "", "Invalid credentials in Authorization header"), "HF_TOKEN"),
        ("a/c", (404, "RepoNotFound"), "correct the name"),
        ("a/c", (403,), "HF_ENDPOINT"),
        ("a/c", (429,), "wait a few minutes"),
    ],
)
def test_each_refusal_has_its_own_remedy(check, hub, name, refusal, words):
    hub.refuse(name, *refusal)
    finding = check(name)
    assert finding["code"] == "model.unavailable"
    assert words in finding["fix"]
    assert "network" not in finding["fix"]


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "no space left"),
        (OSError(errno.EDQUOT, "Disk quota exceeded"), "quota exceeded"),
        (RuntimeError(f"CAS service error : IO Error: (os error {errno.ENOSPC})"), "no space left"),
    ],
)
def test_a_full_disk_is_not_blamed_on_the_network(check, monkeypatch, error, words):
    def fail(*_, **__):
        raise error

    model = open_model(Project.find(), "a/b")
    monkeypatch.setattr("huggingface_hub.file_download.http_get", fail)
    with pytest.raises(Unavailable, match=words) as caught:
        model.download()
    assert "HF_HOME" in caught.value.fix


def test_an_adapter_on_the_hub_names_its_base(check, hub):
    hub.add_model("a/lora", {"adapter_config.json": '{"base_model_name_or_path": "a/b"}'})
    assert "an adapter for a/b" in check("a/lora")["detail"]


def test_a_cached_model_needs_no_request_and_follows_the_cache(check, hub, small_project):
    from huggingface_hub import snapshot_download

    first = open_model(Project.find(), "a/b").commit
    hub.requests.clear()
    assert check("a/b", "--quick")["status"] == "pass"
    assert hub.requests == []
    small_project.edit("config.json", use_cache=False)
    second = hub.add_model("a/b", small_project.model)
    snapshot_download("a/b", endpoint=hub.url)
    assert first != second == open_model(Project.find(), "a/b", offline=True).commit


def test_a_revision_is_fetched_and_cached_apart(check, hub, small_project):
    small_project.edit("config.json", use_cache=False)
    commit, project = hub.add_model("a/b", small_project.model, revision="v2"), Project.find()
    assert open_model(project, "a/b", revision="v2").commit == commit
    assert open_model(project, "a/b").commit != commit
    assert open_model(project, "a/b", revision="v2", offline=True).commit == commit
    with pytest.raises(Unavailable, match="no revision v3"):
        open_model(project, "a/b", revision="v3")


def test_a_real_model_is_judged_without_its_weights_and_then_offline(small_project):
    small_project.set(model={"base_model": "HuggingFaceTB/SmolLM2-135M-Instruct"})
    command = [sys.executable, "-m", "gpuready", "preflight", "--json", "--only", "model"]
    for flags, variables in (((), {}), (["--quick"], {"HF_HUB_OFFLINE": "1"})):
        env = {**os.environ, "HF_HOME": str(small_project.root / "hub"), **variables}
        done = subprocess.run([*command, *flags], env=env, capture_output=True, text=True)
        checks = json.loads(done.stdout)["checks"]
        assert {check["status"] for check in checks} == {"pass"}
        assert "135M parameters, 257 MiB to download" in checks[0]["detail"]
    assert not list((small_project.root / "hub").rglob("*.safetensors"))


def test_a_huge_dataset_is_listed_from_its_tree(hub, monkeypatch):
    monkeypatch.setattr("gpuready.model.hub._MOST_SIBLINGS", 2)
    commit = hub.add_dataset("a/rows", {"one.jsonl": "{}", "more/two.jsonl": "{}\n"})
    assert list_dataset("a/rows", None) == (commit, {"one.jsonl": 2, "more/two.jsonl": 3})
    assert any("/tree/" in path for _, path in hub.requests)
