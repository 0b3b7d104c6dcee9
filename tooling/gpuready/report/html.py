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


def render(report: Report) -> str:
    report = redact_all(report)
    models = [
        {
            "name": model["name"],
            "shares": _shares(model["decode"]),
            "plots": [p for p in (_errors(model["errors"]), _speeds(model["history"])) if p],
        }
        for model in report.extra.get("models", ())
    ]
    return page("regression", report=report, models=models, colours=COLOURS)


def page(name: str, **values: object) -> str:
    """One of the templates in `pages/`, filled in."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gpuready.report", "pages"),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return printable(environment.get_template(f"{name}.html").render(values))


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
