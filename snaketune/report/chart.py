"""The loss curve's geometry. The page draws it as SVG."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Any

WIDTH, HEIGHT = 720, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 705, 12, 225
_MOST_POINTS = 400

_Point = tuple[float, float]


@dataclass(frozen=True)
class Chart:
    training: list[_Point]
    validation: list[_Point]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    steps_per_point: int
    size: tuple[int, int] = (WIDTH, HEIGHT)
    frame: tuple[int, int, int] = (_LEFT, _RIGHT, _BOTTOM)


def loss_chart(rows: list[dict[str, Any]]) -> Chart | None:
    training, validation = (
        [(row["step"], row[key]) for row in rows if math.isfinite(row.get(key, math.nan))]
        for key in ("loss", "validation_loss")
    )
    if not training:
        return None
    stride = math.ceil(len(training) / _MOST_POINTS)
    spans = (training[start : start + stride] for start in range(0, len(training), stride))
    training = [(span[-1][0], fmean(loss for _, loss in span)) for span in spans]
    last_step = max(1, *(step for step, _ in training + validation))
    y_ticks = _ticks(max(loss for _, loss in training + validation) or 1)

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / last_step, 1)

    def y(loss: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * loss / y_ticks[-1], 1)

    steps = [int(tick) for tick in _ticks(last_step) if tick <= last_step and tick == int(tick)]
    return Chart(
        [(x(step), y(loss)) for step, loss in training],
        [(x(step), y(loss)) for step, loss in validation],
        [(x(step), f"{step:,}") for step in steps],
        [(y(tick), f"{tick:g}") for tick in y_ticks],
        stride,
    )


def _ticks(highest: float) -> list[float]:
    """Round values from zero to `highest` or just past it."""
    power = 10 ** math.floor(math.log10(highest / 6))
    gap = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= highest / 6)
    return [index * gap for index in range(math.ceil(highest / gap) + 1)]
