"""The geometry of a plot by training step. The page draws it as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

_LEFT, _RIGHT_MARGIN, _TOP, _BOTTOM_MARGIN = 52, 14, 10, 24
_MOST_POINTS = 400

Point = tuple[float, float]


@dataclass(frozen=True)
class Chart:
    lines: dict[str, list[Point]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    steps_per_point: int
    size: tuple[int, int]
    frame: tuple[int, int, int]
    """Left, right and bottom."""


def column(rows: Sequence[Mapping[str, Any]], key: str) -> list[Point]:
    """The steps at which `key` was measured, with its values."""
    measured = ((row["step"], row.get(key)) for row in rows)
    return [(step, value) for step, value in measured if value is not None and math.isfinite(value)]


def chart(series: Mapping[str, list[Point]], width: int = 920, height: int = 260) -> Chart | None:
    """None if there is nothing to draw. A long series is averaged down to a few hundred points."""
    strides = {name: math.ceil(len(each) / _MOST_POINTS) for name, each in series.items() if each}
    if not strides:
        return None
    lines = {name: _averaged(series[name], stride) for name, stride in strides.items()}
    steps, values = zip(*(point for line in lines.values() for point in line), strict=True)
    last_step, y_ticks = max(1, *steps), _ticks(max(values) or 1, height // 40)
    right, bottom = width - _RIGHT_MARGIN, height - _BOTTOM_MARGIN

    def x(step: float) -> float:
        return round(_LEFT + (right - _LEFT) * step / last_step, 1)

    def y(value: float) -> float:
        return round(bottom - (bottom - _TOP) * value / y_ticks[-1], 1)

    x_ticks = [t for t in _ticks(last_step, width // 80) if t <= last_step and t == int(t)]
    return Chart(
        {name: [(x(step), y(value)) for step, value in line] for name, line in lines.items()},
        [(x(tick), _label(tick)) for tick in x_ticks],
        [(y(tick), _label(tick)) for tick in y_ticks],
        max(strides.values()),
        (width, height),
        (_LEFT, right, bottom),
    )


def _averaged(points: list[Point], stride: int) -> list[Point]:
    spans = (points[start : start + stride] for start in range(0, len(points), stride))
    return [(span[-1][0], fmean(value for _, value in span)) for span in spans]


def _ticks(highest: float, gaps: int) -> list[float]:
    """Round values from zero to `highest` or just past it."""
    power = 10 ** math.floor(math.log10(highest / gaps))
    gap = next(f * power for f in (1, 2, 2.5, 5, 10, 20) if f * power * gaps >= highest)
    return [index * gap for index in range(math.ceil(round(highest / gap, 9)) + 1)]


def _label(tick: float) -> str:
    if 0 < tick < 0.01:
        digits, _, exponent = f"{tick:.2e}".partition("e")
        return f"{float(digits):g}e{int(exponent)}"
    for size, letter in ((1e6, "M"), (1e3, "k")):
        if tick >= size:
            return f"{tick / size:g}{letter}"
    return f"{tick:g}"
