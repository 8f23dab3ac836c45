"""Lays out line charts. The report's template draws them as SVG, so their text stays text at any size."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

WIDTH, HEIGHT = 400, 230
LEFT, RIGHT, TOP, BOTTOM = 54, 384, 10, 196
_MOST_POINTS, _MOST_DOTS = 400, 40
Points = Sequence[tuple[float, float]]


@dataclasses.dataclass(frozen=True)
class Series:
    """`colour` is an index into the page's palette. `style` is solid, dashed or dotted (with a dot a point)."""

    name: str
    points: Points
    colour: int = 0
    style: str = "solid"


@dataclasses.dataclass(frozen=True)
class Chart:
    """The points of `series` and the ticks' positions are in the picture's own units."""

    title: str
    series: Sequence[Series]
    x_ticks: Sequence[tuple[float, str]]
    y_ticks: Sequence[tuple[float, str]]
    across: str = "step"


def _thinned(points: Points) -> Points:
    finite = [point for point in points if math.isfinite(point[1])]
    if len(finite) <= _MOST_POINTS:
        return finite
    return [tuple(part.mean(0)) for part in np.array_split(np.array(finite), _MOST_POINTS)]


def ticks(low: float, high: float, least_step: float = 0.0) -> list[float]:
    """Round values that cover the range."""
    span = max(high - low, abs(high) * 1e-3) or 1.0
    unit = 10.0 ** math.floor(math.log10(span / 5))
    step = max(next(unit * factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= 5), least_step)
    first = math.floor(low / step + 1e-9)
    return [index * step for index in range(first, max(math.ceil(high / step - 1e-9), first + 1) + 1)]


def number(value: float) -> str:
    for size, letter in ((1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.4g}{letter}"
    return f"{value:.4g}"


def percent(value: float) -> str:
    return f"{value * 100:.4g}%"


def line_chart(
    title: str, series: Sequence[Series], label: Callable[[float], str] = number, by_share: str = ""
) -> Chart | None:
    """It is drawn by step, unless `by_share` names a share."""
    shown = [dataclasses.replace(one, points=points) for one in series if (points := _thinned(one.points))]
    if not shown:
        return None
    xs, ys = zip(*(point for one in shown for point in one.points), strict=True)
    low, high = min(ys), max(ys)
    across = ticks(0, max(xs), 0 if by_share else 1)
    up = ticks(low if high > low else min(low, 0), high)

    def x_at(value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * value / max(max(xs), 1e-9), 1)

    def y_at(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - up[0]) / (up[-1] - up[0]), 1)

    def placed(one: Series) -> Series:
        style = "dotted" if len(one.points) == 1 else one.style
        style = "solid" if style == "dotted" and len(one.points) > _MOST_DOTS else style
        return Series(one.name, [(x_at(x), y_at(y)) for x, y in one.points], one.colour, style)

    x_ticks = [
        (x_at(value), (percent if by_share else number)(value)) for value in across if value <= max(xs) * (1 + 1e-9)
    ]
    return Chart(
        title, list(map(placed, shown)), x_ticks, [(y_at(value), label(value)) for value in up], by_share or "step"
    )
