from html.parser import HTMLParser

from gpuready.engine.record import Run, Stage
from gpuready.findings import Finding, Report
from gpuready.project import Project
from gpuready.regression import history
from gpuready.report import html

HOSTILE = '"></svg></style><script>alert(1)</script><img src=x>{{ 7 * 7 }}'


def run_at(tok_s, **fields):
    return Run(engine="gpuready", decodes=(Stage(tokens=1, seconds=1, tok_s=tok_s),), **fields)


def test_history_is_appended_to_and_kept_apart_by_model_and_machine(tmp_path):
    project = Project(tmp_path)
    history.record(project, "a", "f32", run_at(1))
    history.record(project, "a", "q4_0", run_at(2))
    history.record(project, "b", "f32", run_at(2))
    history.record(project, "a", "f32", run_at(3, device="some GPU"))
    file = project.state("regression") / "history.jsonl"
    before = file.read_text() + '{"schema":2,"new":true}\n{"schema":1,"ti'
    file.write_text(before)
    history.record(project, "a", "f32", run_at(4))
    entries = history.record(project, "a", "f32", run_at(5))
    assert [entry.decode_tok_s for entry in entries] == [1, 4, 5]
    assert all(entry.commit and entry.machine for entry in entries)
    assert file.read_text().startswith(before)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_text_stays_text_and_the_page_fetches_nothing():
    model = {
        "name": HOSTILE,
        "decode": {"profile": {HOSTILE: 1.0, "other": -0.1}},
        "errors": [
            {"label": HOSTILE, "kl": 0, "excused": 0, "kl_limit": 1, "kl_by_position": [0, 0]}
        ],
        "history": [{"time": HOSTILE, "commit": HOSTILE, "machine": HOSTILE, "decode_tok_s": 0}],
    }
    finding = Finding(id="engine.oracle", status="fail", detail=HOSTILE + "\x1b\ud800", fix=HOSTILE)
    report = Report(
        "t", "failed", 1, HOSTILE, (finding,), notes=(HOSTILE,), extra={"models": [model]}
    )
    page = Page(html.render(report).encode().decode())
    assert "svg" in page.tags
    assert not page.tags & {"script", "img", "link"}
    assert not page.attributes & {"src", "href"}
    assert page.text.count(HOSTILE) == 12
