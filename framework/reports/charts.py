"""Line and scatter charts, as coordinates for the page's SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 380, 230, 56, 16, 10, 38
_MOST_IN_A_LINE = 300
Point = tuple[float, float]


class Series(NamedTuple):
    name: str
    points: Sequence[Point]
    colour: int = 0


class Tick(NamedTuple):
    place: float
    text: str


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    series: list[Series]  # In pixels.
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    has_lines: bool
    has_diagonal: bool


def line_chart(title: str, series: Sequence[Series]) -> Chart | None:
    return _chart(title, "update", [own._replace(points=_thinned(_finite(own.points))) for own in series], True, False)


def scatter_chart(title: str, x_label: str, series: Sequence[Series], diagonal: bool = False) -> Chart | None:
    return _chart(title, x_label, [own._replace(points=_finite(own.points)) for own in series], False, diagonal)


def _chart(title: str, x_label: str, series: list[Series], has_lines: bool, has_diagonal: bool) -> Chart | None:
    if not (series := [own for own in series if own.points]):
        return None
    xs, ys = (list(values) for values in zip(*(point for own in series for point in own.points), strict=True))
    if has_diagonal:
        xs = ys = xs + ys
    x = _Axis(xs, LEFT, WIDTH - RIGHT, may_be_log=not (has_lines or has_diagonal))
    y = _Axis(ys, HEIGHT - BOTTOM, TOP, may_be_log=not has_diagonal and not title.startswith("lr"))
    placed = [own._replace(points=[(x.place(a), y.place(b)) for a, b in own.points]) for own in series]
    return Chart(title, x_label, placed, x.ticks(), y.ticks(), has_lines, has_diagonal)


class _Axis:
    """Logarithmic where the values span more than a factor of thirty."""

    def __init__(self, values: Sequence[float], start: float, end: float, may_be_log: bool) -> None:
        self._is_log = may_be_log and min(values) > 0 and max(values) > 30 * min(values)
        self._is_whole = all(isinstance(value, int) for value in values)
        low, high = self._scaled(min(values)), self._scaled(max(values))
        margin = 0.04 * (high - low if high - low > 1e-9 * abs(high) else abs(high) or 1)
        self._low, self._high, self._start, self._end = low - margin, high + margin, start, end

    def place(self, value: float) -> float:
        share = (self._scaled(value) - self._low) / (self._high - self._low)
        return round(self._start + share * (self._end - self._start), 1)

    def ticks(self) -> list[Tick]:
        rough = (self._high - self._low) / 5
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        step = max(1, round(step)) if self._is_log or self._is_whole else step
        marks = [n * step for n in range(math.ceil(self._low / step), math.floor(self._high / step) + 1)]
        return [Tick(self.place(value), f"{value:.6g}") for value in (10.0**n if self._is_log else n for n in marks)]

    def _scaled(self, value: float) -> float:
        return math.log10(value) if self._is_log else value


def _finite(points: Sequence[Point]) -> list[Point]:
    return [point for point in points if all(isinstance(value, int | float) and abs(value) < 1e300 for value in point)]


def _thinned(points: list[Point]) -> list[Point]:
    """Each stretch keeps its lowest and its highest point, so that no spike is lost."""
    if len(points) <= _MOST_IN_A_LINE:
        return points
    size = math.ceil(2 * len(points) / _MOST_IN_A_LINE)
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    kept = {choose(own, key=lambda point: point[1]) for own in stretches for choose in (min, max)}
    return sorted({points[0], points[-1], *kept})
