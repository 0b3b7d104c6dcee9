import subprocess
from dataclasses import replace
from xml.etree import ElementTree

from gpuready.base.process import quote
from gpuready.findings import Place, Report, failed, passed, skipped, warned
from gpuready.report import junit, markdown, terminal

HOSTILE = "<b>|`x`</b> & \x1b[31m\x00"
COMMAND = quote(["echo", "a b", *(f"word-{n}" for n in range(20))])
FINDINGS = {
    "a.fine": passed("fine " * 40),
    "a.odd": warned("a.odd", HOSTILE, COMMAND),
    "b.bad": failed("b.bad", "x" * 200, "mend it", [Place("f.jsonl", n) for n in range(9)]),
    "b.later": skipped("follows from b.bad"),
    "c.later": skipped("follows from b.bad"),
}
REPORT = Report(
    "preflight", "blocked", 1, "it is bad", tuple(replace(f, id=i) for i, f in FINDINGS.items())
)


def test_the_table_fits_80_columns_and_text_cannot_steer_the_terminal():
    text = terminal.render(REPORT)
    assert max(map(len, text.splitlines())) <= 80
    assert "\x1b" not in text
    assert "(also c.later)" in text
    assert "\x1b[31mFAIL" in terminal.render(REPORT, colour=True)


def test_a_wrapped_command_still_works_when_pasted():
    pasted = terminal.render(REPORT).split("fix: ")[1].split("\nb.bad")[0]
    assert "\n" in pasted
    run = [
        subprocess.run(["sh", "-c", text], capture_output=True).stdout for text in (pasted, COMMAND)
    ]
    assert run[0] == run[1] != b""


def test_junit_keeps_skips_and_failures_apart():
    suite = ElementTree.fromstring(junit.render(REPORT))[0]
    assert [case[0].tag for case in suite] == [
        "system-out",
        "system-out",
        "failure",
        "skipped",
        "skipped",
    ]
    assert (suite.get("failures"), suite.get("skipped")) == ("1", "2")
    assert "<b>|`x`</b> &" in suite[1][0].text


def test_markdown_keeps_text_as_text():
    assert r"\<b\>\|\`x\`\</b\> \&" in markdown.render(REPORT)


def test_markdown_leaves_credentials_out():
    text = "https://ci:p@SECRET@example.com/s?sig=SECRET Bearer SECRET123"
    report = replace(REPORT, summary=text, notes=(text,), checks=(failed("a.b", text, text),))
    assert "SECRET" not in markdown.render(report)


def test_the_command_line_writes_each_format(gpuready, small_project):
    result = gpuready(
        "preflight", "--device", "cpu", "--only", "data", "--markdown", "--junit", "out/j.xml"
    )
    assert "| data.rows | pass |" in result.out
    assert ElementTree.parse("out/j.xml").getroot()[0].get("failures") == "0"
    table = gpuready("preflight", "--device", "cpu", "--only", "data", "--verbose").out
    assert "Tokens a row: median" in table
    assert "\x1b" not in table
