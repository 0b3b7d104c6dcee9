"""A regression's report as one page, with no scripts and nothing to fetch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jinja2

from gpuready.base.console import printable
from gpuready.findings import Report

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 430, 10, 150  # the plot's edges within its picture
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
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(20em, 1fr)); gap: 0 2em }
.bar { display: flex; height: 1.6em } .bar span { display: block }
.key span { white-space: nowrap; margin-right: 1em; display: inline-block; font-size: .9em }
.key i { display: inline-block; width: .8em; height: .8em; margin-right: .3em }
svg text { font-size: 11px; fill: var(--quiet) } svg line { stroke: var(--rule) }
{% for colour in ["#4477aa", "#ee6677", "#228833", "#ccbb44", "#66ccee", "#aa3377"] %}
.c{{ loop.index0 }} { background: {{ colour }}; stroke: {{ colour }}; fill: {{ colour }} }
{% endfor %}
</style>
{% macro draw(plot) %}
<section>
<h3>{{ plot.title }}</h3>
<svg viewBox="0 0 440 172" role="img" aria-label="{{ plot.title }}">
{% for label, y in plot.ticks %}
<line x1="{{ left }}" x2="{{ right }}" y1="{{ y }}" y2="{{ y }}"/>
<text x="{{ left - 6 }}" y="{{ y + 4 }}" text-anchor="end">{{ label }}</text>
{% endfor %}
<text x="{{ left }}" y="168">{{ plot.first }}</text>
<text x="{{ right }}" y="168" text-anchor="end">{{ plot.last }}</text>
{% for series in plot.series %}
<g class="c{{ loop.index0 % 6 }}">
<polyline style="fill: none"
 points="{% for x, y, _ in series.points %}{{ x }},{{ y }} {% endfor %}"/>
{% for x, y, tip in series.points %}
<circle cx="{{ x }}" cy="{{ y }}" r="1.5"><title>{{ tip }}</title></circle>
{% endfor %}
</g>
{% endfor %}
</svg>
<p class="key">
{% for series in plot.series %}<span><i class="c{{ loop.index0 % 6 }}"></i>{{ series.name }}</span>
{% endfor %}
</p>
</section>
{% endmacro %}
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
<div class="plots">{% for plot in model.plots %}{{ draw(plot) }}{% endfor %}</div>
{% endfor %}
</html>
"""


def render(report: Report) -> str:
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
    return printable(page.render(report=report, models=models, left=_LEFT, right=_RIGHT))


def _shares(decode: dict[str, Any] | None) -> list[tuple[str, float]]:
    seconds = {name: max(time, 0) for name, time in (decode or {}).get("profile", {}).items()}
    total = sum(seconds.values())
    return [(name.replace("_", " "), round(s / total, 4)) for name, s in seconds.items() if total]


def _x(index: int, count: int) -> float:
    return round(_LEFT + (_RIGHT - _LEFT) * (index / (count - 1) if count > 1 else 0.5), 1)


def _y(value: float, low: float, high: float) -> float:
    return round(_BOTTOM - (_BOTTOM - _TOP) * (value - low) / (high - low), 1)


def _errors(errors: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    """On a log scale. Of the runs whose labels begin alike, only the worst is drawn."""
    worst: dict[str, dict[str, Any]] = {}
    for error in errors:
        family = error["label"].split()[0]
        if error["kl_by_position"] and error["kl"] >= worst.get(family, error)["kl"]:
            worst[family] = error
    if not worst:
        return None
    logs = {
        name: [math.log10(max(kl, _SMALLEST_KL)) for kl in error["kl_by_position"]]
        for name, error in worst.items()
    }
    low, high = (
        math.floor(min(map(min, logs.values()))),
        math.floor(max(map(max, logs.values()))) + 1,
    )
    series = [
        {
            "name": "{label}: mean {kl:.0e}, limit {kl_limit:.0e}".format(**error)
            + (f", without the worst {error['excused']:.0%}" if error["excused"] else ""),
            "points": [
                (_x(i, len(logs[name])), _y(log, low, high), f"position {i}: {10**log:.1e}")
                for i, log in enumerate(logs[name])
            ],
        }
        for name, error in worst.items()
    ]
    powers = range(low, high + 1, (high - low) // 6 + 1)
    return {
        "title": "KL divergence by position",
        "ticks": [(f"1e{power}", _y(power, low, high)) for power in powers],
        "first": "position 0",
        "last": max(map(len, logs.values())) - 1,
        "series": series,
    }


def _speeds(history: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    if not history:
        return None
    top = 1.15 * max(entry["decode_tok_s"] for entry in history) or 1
    step = float(f"{top / 4:.0e}")
    points = [
        (
            _x(i, len(history)),
            _y(entry["decode_tok_s"], 0, top),
            "{time}, {commit}: {decode_tok_s:,.0f} tok/s".format(**entry),
        )
        for i, entry in enumerate(history)
    ]
    return {
        "title": "Decode speed by run, in tokens a second",
        "ticks": [(f"{i * step:,g}", _y(i * step, 0, top)) for i in range(int(top / step) + 1)],
        "first": history[0]["commit"],
        "last": history[-1]["commit"],
        "series": [{"name": history[-1]["machine"], "points": points}],
    }
