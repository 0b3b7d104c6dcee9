"""The loss curve, as an SVG file."""

from __future__ import annotations

from collections.abc import Sequence

Point = Sequence[float]  # step, loss

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 640, 360, 56, 24, 36, 44
_TICKS = 4
_TRAIN, _EVAL = "#1f6fb2", "#c2571a"


def loss_plot(train: Sequence[Point], evaluation: Sequence[Point]) -> str:
    last = max((step for step, _ in (*train, *evaluation)), default=1) or 1
    highest = 1.05 * max((loss for _, loss in (*train, *evaluation)), default=1) or 1

    def x(step: float) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - _RIGHT) * step / last, 1)

    def y(loss: float) -> float:
        return round(_HEIGHT - _BOTTOM - (_HEIGHT - _TOP - _BOTTOM) * loss / highest, 1)

    shapes = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for tick in range(_TICKS + 1):
        loss, step = highest * tick / _TICKS, round(last * tick / _TICKS)
        shapes += [
            f'<path d="M{x(0)} {y(loss)}H{x(last)}" stroke="#ddd"/>',
            f'<text x="{_LEFT - 8}" y="{y(loss) + 4}" text-anchor="end">{loss:.2f}</text>',
            f'<text x="{x(step)}" y="{y(0) + 18}" text-anchor="middle">{step}</text>',
        ]
    line = " ".join(f"{x(step)},{y(loss)}" for step, loss in train)
    shapes += [
        f'<polyline points="{line}" fill="none" stroke="{_TRAIN}" stroke-width="2"/>',
        *(
            f'<circle cx="{x(step)}" cy="{y(loss)}" r="5" fill="{_EVAL}"/>'
            for step, loss in evaluation
        ),
        f'<text x="{x(last / 2)}" y="{_HEIGHT - 8}" text-anchor="middle">step</text>',
        f'<text x="{_LEFT}" y="20" fill="{_TRAIN}">training loss</text>',
        f'<text x="{_LEFT + 110}" y="20" fill="{_EVAL}">eval loss, before and after</text>',
    ]
    frame = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *shapes, "</svg>\n"])
