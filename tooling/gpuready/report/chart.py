"""Line charts as SVG, which stand alone as a file or inside a page."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

# Told apart by people with any common colour blindness, on light and dark pages.
COLOURS = ("#4477aa", "#ee6677", "#228833", "#ccbb44", "#66ccee", "#aa3377")

_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM, _LINE = 480, 56, 464, 28, 208, 16
_MOST_DOTS = 100  # in a series; more would hide its line
_MOST_TICKS = 6


class Point(NamedTuple):
    x: float
    y: float
    tip: str = ""  # shown under the pointer


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Point]
    joined: bool = True


class _Axis(NamedTuple):
    ticks: list[tuple[str, float]]
    place: Callable[[float], float]  # from a value to its pixel


def line_chart(
    title: str,
    series: Sequence[Series],
    *,
    x_label: str,
    x_ends: tuple[str, str] | None = None,
    log_floor: float | None = None,
) -> str:
    """Both axes start at 0, unless `log_floor` gives the least value of a logarithmic y axis.
    `x_ends` replaces the numbers under the x axis. Points that are not finite are left out."""
    drawn = [[point for point in line.points if math.isfinite(point.y)] for line in series]
    xs = [point.x for points in drawn for point in points]
    ys = [point.y for points in drawn for point in points]
    x_axis = _linear(max(xs, default=0), _LEFT, _RIGHT, least_step=1)
    y_axis = _logarithmic(ys, log_floor) if log_floor else _linear(1.05 * max(ys, default=0))

    shapes = [_text(0, 14, title, 'font-size="13" font-weight="bold"')]
    for label, y in y_axis.ticks:
        shapes.append(f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="#888" opacity=".3"/>')
        shapes.append(_text(_LEFT - 6, y + 4, label, 'text-anchor="end"'))
    below = _BOTTOM + _LINE
    if x_ends:
        shapes.append(_text(_LEFT, below, x_ends[0]))
        shapes.append(_text(_RIGHT, below, x_ends[1], 'text-anchor="end"'))
    else:
        shapes += [_text(x, below, label, 'text-anchor="middle"') for label, x in x_axis.ticks]
    shapes.append(_text((_LEFT + _RIGHT) / 2, below + _LINE, x_label, 'text-anchor="middle"'))
    for index, (line, points) in enumerate(zip(series, drawn, strict=True)):
        colour, y = COLOURS[index % len(COLOURS)], below + (index + 2) * _LINE
        placed = [Point(x_axis.place(p.x), y_axis.place(p.y), p.tip) for p in points]
        shapes += _marks(placed, colour, line.joined)
        shapes.append(f'<rect x="0" y="{y - 9}" width="10" height="10" fill="{colour}"/>')
        shapes.append(_text(16, y, line.name))
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" role="img" font-family="sans-serif" font-size="11"'
        f' fill="#777" viewBox="0 0 {_WIDTH} {below + (len(series) + 2) * _LINE}"'
        f' aria-label="{escape(title)}">\n' + "\n".join(shapes) + "\n</svg>\n"
    )


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(text)}</text>'


def _marks(points: Sequence[Point], colour: str, joined: bool) -> Iterator[str]:
    if joined:
        line = " ".join(f"{x},{y}" for x, y, _ in points)
        yield f'<polyline points="{line}" fill="none" stroke="{colour}"/>'
    if not joined or len(points) <= _MOST_DOTS:
        for x, y, tip in points:
            dot = f'cx="{x}" cy="{y}" r="{1.5 if joined else 4}" fill="{colour}"'
            yield f"<circle {dot}><title>{escape(tip)}</title></circle>"


def _linear(top: float, start: int = _BOTTOM, end: int = _TOP, least_step: float = 0) -> _Axis:
    top = top if top > 0 else 1
    power = 10.0 ** math.floor(math.log10(top / _MOST_TICKS))
    step = max(next(power * n for n in (1, 2, 5, 10) if top / power / n <= _MOST_TICKS), least_step)

    def place(value: float) -> float:
        return round(start + (end - start) * value / top, 1)

    values = (i * step for i in range(int(top / step) + 1))
    return _Axis([(f"{value:,g}", place(value)) for value in values], place)


def _logarithmic(values: Sequence[float], floor: float) -> _Axis:
    logs = [math.floor(math.log10(max(value, floor))) for value in values or [floor]]
    low, high = min(logs), max(logs) + 1

    def place(value: float) -> float:
        share = (math.log10(max(value, floor)) - low) / (high - low)
        return round(_BOTTOM + (_TOP - _BOTTOM) * share, 1)

    powers = range(low, high + 1, (high - low) // _MOST_TICKS + 1)
    return _Axis([(f"1e{power}", place(10.0**power)) for power in powers], place)
