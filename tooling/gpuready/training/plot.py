"""The loss curve, as an SVG file."""

from __future__ import annotations

from collections.abc import Sequence

from gpuready.report.chart import Point, Series, line_chart

Losses = Sequence[Sequence[float]]  # pairs of step and loss


def loss_plot(train: Losses, evaluation: Losses) -> str:
    def points(losses: Losses) -> list[Point]:
        return [Point(step, loss, f"step {step}: {loss:.3f}") for step, loss in losses]

    series = [
        Series("training loss", points(train)),
        Series("eval loss, before and after", points(evaluation), joined=False),
    ]
    return line_chart("Loss", series, x_label="step")
