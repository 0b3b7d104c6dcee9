import re
import shlex
import subprocess
import sys

import pytest
from invoke.parser.parser import Parser

from gpuready.tasks import collection, words
from gpuready.tasks import help as help_pages

COMMANDS = collection().task_names


def test_the_overview_starts_with_the_three_that_matter_and_has_every_command(gpuready):
    text = gpuready("--help").out
    listed = re.findall(r"^  ([\w-]+) +\S.*\n +\$ gpuready \1 ", text, re.MULTILINE)
    assert (listed[:3], sorted(listed)) == (["preflight", "fix-torch", "regress"], sorted(COMMANDS))
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_says_what_it_takes_and_every_example_parses(gpuready, monkeypatch, name):
    page = gpuready(name, "--help").out
    assert max(map(len, page.splitlines())) <= 80
    for flag in collection()[name].get_arguments():
        assert bool(help_pages.value_of(name, flag)) == flag.takes_value, flag
    for example in help_pages.examples(name):
        assert example in page
        monkeypatch.setattr(words, "command_line", shlex.split(example))
        (parsed,) = Parser(collection().to_contexts()).parse_argv(shlex.split(example)[1:])
        assert parsed.name == name


def test_invokes_own_help_has_the_types_and_examples_too(gpuready):
    gpuready("init")
    command = [sys.executable, "-m", "invoke", "--help", "train"]
    page = subprocess.run(command, capture_output=True, text=True).stdout
    assert ("STRING" in page, "N: Stop after" in page, "train --resume" in page) == (
        False,
        True,
        True,
    )


@pytest.mark.parametrize(
    ("name", "text", "is_offered"),
    [
        ("config.yaml", "model: {base_model: a/b}", True),
        ("my run.yml", "base_model: a/b", True),
        ("compose.yml", "services: {}", False),
        ("broken.yml", "a: [", False),
    ],
)
def test_a_config_in_the_folder_is_offered_and_not_used(gpuready, tmp_path, name, text, is_offered):
    (tmp_path / name).write_text(text)
    flag = f"--config {shlex.quote(name)}"
    report = gpuready("preflight", "--only", "host", "--device", "cpu", "--json").json
    assert (report["plan"], flag in report["next"]) == (None, is_offered)
    assert (flag in gpuready("inspect").err) == is_offered


@pytest.mark.parametrize(
    "name",
    sorted(
        {*COMMANDS} - {"watch", "diagnose", "preflight", "inspect", "setup", "train", "evaluate"}
    ),
)
def test_words_after_two_dashes_are_refused_where_they_have_no_use(gpuready, tmp_path, name):
    result = gpuready(
        name,
        *(["torch"] if name in ("explain", "telemetry", "fit") else []),
        "--json",
        "--",
        "a",
        "b c",
    )
    assert result.json["error"] == f"{name} does not take words after --: a 'b c'"
    assert list(tmp_path.iterdir()) == []


def test_they_are_refused_without_a_command_too(gpuready):
    assert gpuready("--", "python", "train.py").code == 1


def test_under_invoke_they_are_refused_unless_a_task_of_ones_own_may_use_them(gpuready, tmp_path):
    (tmp_path / "tasks.py").write_text(
        "from invoke import task\nfrom gpuready.tasks import collection\n"
        "@task\ndef mine(c): collection()['explain'](c, code='torch')\nns = collection(globals())"
    )

    def invoke(*words):
        command = [sys.executable, "-m", "invoke", *words, "--", "python", "train.py"]
        return subprocess.run(command, capture_output=True, text=True)

    assert "does not take words after --" in invoke("explain", "torch").stderr
    assert "there is no train.py" in invoke("preflight", "--quick", "--device", "cpu").stdout
    assert invoke("explain", "torch", "mine").returncode == 0
