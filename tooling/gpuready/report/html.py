"""A regression's report as one page, with no scripts and nothing to fetch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jinja2

from gpuready.base.console import printable
from gpuready.base.redaction import redact_all
from gpuready.findings import Report
from gpuready.report.chart import COLOURS, Point, Series, line_chart

_SMALLEST_KL = 1e-14

_PAGE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{{ report.title }}: {{ report.verdict }}</title>
<style>
:root { color-scheme: light dark; --rule: #8884; --quiet: #777 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 60em; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em } h2 { font-size: 1.2em; margin-top: 2em } h3 { font-size: 1em }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .3em .8em .3em 0 }
tr { border-bottom: 1px solid var(--rule) }
td { white-space: nowrap } td.text { white-space: pre-wrap; overflow-wrap: anywhere }
.pass, .passed { color: #1a8a3c } .warn, .skipped { color: #b27300 } .skip { color: var(--quiet) }
.fail, .failed, .error { color: #d3302f; font-weight: bold }
.note { color: var(--quiet); font-size: .9em; margin: .2em 0 }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(20em, 1fr)); gap: 2em }
.bar { display: flex; height: 1.6em } .bar span { display: block }
.key span { white-space: nowrap; margin-right: 1em; display: inline-block; font-size: .9em }
.key i { display: inline-block; width: .8em; height: .8em; margin-right: .3em }
{% for colour in colours %}
.c{{ loop.index0 }} { background: {{ colour }} }
{% endfor %}
</style>
<h1>{{ report.title }}: <span class="{{ report.verdict }}">{{ report.verdict }}</span></h1>
<p>{{ report.summary }}</p>
{% for note in report.notes %}<p class="note">{{ note }}</p>
{% endfor %}
<table>
<tr><th>Check<th>Status<th>Detail
{% for finding in report.checks %}
<tr><td>{{ finding.id }}<td class="{{ finding.status }}">{{ finding.status }}
<td class="text">{% if finding.code %}[{{ finding.code }}] {% endif %}{{ finding.detail }}
{%- if finding.fix %}<br>fix: <code>{{ finding.fix }}</code>{% endif %}</td>
{% endfor %}
</table>
{% for model in models %}
<h2>{{ model.name }}</h2>
{% if model.shares %}
<h3>Where the decode's time goes</h3>
<div class="bar">
{% for _, share in model.shares %}
<span class="c{{ loop.index0 % 6 }}" style="flex: {{ share }}"></span>
{% endfor %}
</div>
<p class="key">
{% for name, share in model.shares %}
<span><i class="c{{ loop.index0 % 6 }}"></i>{{ name }} {{ "%.1f" % (100 * share) }}%</span>
{% endfor %}
</p>
{% endif %}
<div class="plots">{% for plot in model.plots %}{{ plot | safe }}{% endfor %}</div>
{% endfor %}
</html>
"""


def render(report: Report) -> str:
    report = redact_all(report)
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    models = [
        {
            "name": model["name"],
            "shares": _shares(model["decode"]),
            "plots": [p for p in (_errors(model["errors"]), _speeds(model["history"])) if p],
        }
        for model in report.extra.get("models", ())
    ]
    page = environment.from_string(_PAGE)
    return printable(page.render(report=report, models=models, colours=COLOURS))


def _shares(decode: dict[str, Any] | None) -> list[tuple[str, float]]:
    seconds = {name: max(time, 0) for name, time in (decode or {}).get("profile", {}).items()}
    total = sum(seconds.values())
    return [(name.replace("_", " "), round(s / total, 4)) for name, s in seconds.items() if total]


def _errors(errors: Sequence[dict[str, Any]]) -> str | None:
    """Of the runs whose labels begin alike, only the worst is drawn."""
    worst: dict[str, dict[str, Any]] = {}
    for error in errors:
        family = error["label"].split()[0]
        if error["kl_by_position"] and error["kl"] >= worst.get(family, error)["kl"]:
            worst[family] = error
    series = [
        Series(
            "{label}: mean {kl:.0e}, limit {kl_limit:.0e}".format(**error)
            + (f", without the worst {error['excused']:.0%}" if error["excused"] else ""),
            [
                Point(i, kl, f"position {i}: {kl:.1e}")
                for i, kl in enumerate(error["kl_by_position"])
            ],
        )
        for error in worst.values()
    ]
    title = "KL divergence by position"
    return line_chart(title, series, x_label="position", log_floor=_SMALLEST_KL) if series else None


def _speeds(history: Sequence[dict[str, Any]]) -> str | None:
    if not history:
        return None
    points = [
        Point(i, run["decode_tok_s"], "{time}, {commit}: {decode_tok_s:,.0f} tok/s".format(**run))
        for i, run in enumerate(history)
    ]
    return line_chart(
        "Decode speed by run, in tokens a second",
        [Series(history[-1]["machine"], points)],
        x_label="commit",
        x_ends=(history[0]["commit"], history[-1]["commit"]),
    )
