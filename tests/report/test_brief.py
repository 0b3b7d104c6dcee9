"""The preflight's short screen."""

import re
from dataclasses import replace

import pytest

from gpuready.base.process import Command
from gpuready.findings import Place, Report, failed, not_applicable, passed, skipped, warned
from gpuready.findings import skipped_for as because_of
from gpuready.report import brief


def screen(*findings):
    checks = tuple(replace(finding, id=name) for name, finding in findings)
    return brief.render(Report("preflight", "ready", 0, "so.", checks))


def statuses(text):
    return dict(re.findall(r"^(\w+) +(\w+) ", text, re.MULTILINE))


@pytest.mark.parametrize("flags", [("--device", "cpu"), ("--for-gpu", "2x H100", "--price", "5")])
def test_a_passing_preflight_fits_one_screen(gpuready, small_project, warm_workers, flags):
    command = ("preflight", "--python", warm_workers, *flags)
    short, whole = gpuready(*command), gpuready(*command, "--json").json
    *lines, last = short.out.splitlines()
    assert (short.code, len(lines) < 24, max(map(len, lines)) <= 80) == (0, True, True)
    assert (lines[0].startswith("Plan: "), last.startswith("Next: ")) == (True, True)
    assert {"torch", "model", "data", "memory", "time"} <= statuses(short.out).keys()
    assert "gpu" not in statuses(short.out)  # though kernels ran, on the CPU
    for form in ("--verbose", "--markdown"):
        text = gpuready(*command, form).out
        assert [check["id"] for check in whole["checks"] if check["id"] not in text] == []
        assert "Tokens a row" in text


def test_a_family_passes_only_if_nothing_in_it_was_skipped():
    text = screen(
        ("a.one", passed("fine")), ("a.two", not_applicable("no need")),
        ("b.one", passed("fine")), ("b.two", skipped("no time")),
        ("c.one", skipped("no time")),
        ("d.one", passed("fine")), ("d.two", skipped("no quota", "ask for it")),
        ("e.one", not_applicable("no need")),
    )  # fmt: skip
    assert statuses(text) == {"a": "pass", "b": "partial", "c": "skip", "d": "skip"}
    assert "fix: ask for it" in text


def test_a_card_is_named_alone_to_leave_room_for_what_was_not_checked(
    gpuready, machine, environment
):
    out = gpuready("preflight", "--quick", "--python", environment.python).out
    assert "gpu     partial  1 x Stand-in; 1 not checked\n" in out


def test_problems_are_whole_and_like_ones_share_their_code_and_remedy():
    long = "word " * 60 + "end"
    text = screen(
        ("a.one", passed("fine")),
        *(("a.two", warned("a.odd", f"key{n}", "remove it", [Place("f", n)])) for n in (1, 2, 3)),
        ("b.one", failed("b.bad", long, Command("echo " + "x" * 90))),
        ("c.one", because_of("b.bad")),
        ("d.one", because_of("b.bad")),
    )
    assert statuses(text) == {"a": "warn", "b": "FAIL"}
    assert (text.count("a.odd"), text.count("remove it"), text.count("at f:")) == (1, 1, 3)
    assert f"{long} fix: echo \\ {'x' * 90}" in " ".join(text.split())
    assert "2 checks skipped because of b.bad" in text


def test_an_ignored_failure_is_not_shown_as_a_pass():
    ignored = replace(failed("a.bad", "broken", None), ignored=True)
    assert statuses(screen(("a.one", passed("fine")), ("a.two", ignored))) == {"a": "ignored"}


def test_the_lengths_are_drawn_when_rows_are_cut(gpuready, small_project):
    command = ("preflight", "--device", "cpu", "--only", "data")
    assert "Tokens a row" not in gpuready(*command).out
    assert "Tokens a row" in gpuready(*command, "--set", "model.max_seq_length=16").out


def test_a_printed_command_leaves_out_a_python_that_is_chosen_anyway(
    gpuready, small_project, environment
):
    command = ("preflight", "--only", "python", "--json", "--python", environment.python)
    assert "--python" in gpuready(*command).json["next"]
    small_project.set(env={"python": str(environment.python)})
    assert "--python" not in gpuready(*command).json["next"]
