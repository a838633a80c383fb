"""Line and scatter charts for the report's pages, drawn by matplotlib."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from framework.utils.figures import new_figure

COLOURS = ("#2f7ed8", "#e07b00", "#1a9e6c", "#d6456b", "#8e63ce", "#1aa3b8", "#a6761d", "#8b949e")
_GREY = "#7d8590"  # It can be read on a light page and on a dark one.
Point = tuple[float, float]


class Series(NamedTuple):
    name: str
    points: Sequence[Point]
    colour: int = 0


@dataclass(frozen=True)
class Chart:
    """The page shows the title, the label and the legend as HTML, so the image holds no text of a user's."""

    title: str
    x_label: str
    series: list[Series]
    has_lines: bool
    has_diagonal: bool

    def data_url(self) -> str:
        """Draw the chart as an SVG image that can stand inside the page."""
        with new_figure(400, 220) as figure:
            axes = figure.add_axes((0.16, 0.1, 0.8, 0.87), frameon=False)
            for own in reversed(self.series):
                marker = "" if self.has_lines and len(own.points) > 12 else "o"
                alpha = 0.45 if not self.has_lines and len(own.points) > 200 else 1
                style = marker + "-" if self.has_lines else marker
                axes.plot(*zip(*own.points, strict=True), style, color=COLOURS[own.colour], alpha=alpha, ms=3.5, mew=0)
            self._arrange(axes)
            figure.savefig(file := io.BytesIO(), format="svg", transparent=True, metadata={"Date": None})
        return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()

    def _arrange(self, axes: Any) -> None:
        xs, ys = zip(*(point for own in self.series for point in own.points), strict=True)
        if self.has_diagonal:
            ends = min(xs + ys), max(xs + ys)
            axes.plot(ends, ends, "--", color=_GREY, linewidth=1)
        else:
            axes.set_xscale("log" if _is_wide(xs) and not self.has_lines else "linear")
            axes.set_yscale("log" if _is_wide(ys) and not self.title.startswith("lr") else "linear")
        for axis, values in ((axes.xaxis, xs), (axes.yaxis, ys)):
            axis.set_major_formatter("{x:,.7g}")
            if axis.get_scale() == "linear":
                is_whole = all(isinstance(value, int) for value in values)
                axis.get_major_locator().set_params(nbins=5, integer=is_whole, min_n_ticks=1)
        axes.minorticks_off()
        axes.tick_params(colors=_GREY, length=0)
        axes.grid(color=_GREY, alpha=0.3)


def line_chart(title: str, series: Sequence[Series]) -> Chart | None:
    """Return None if there is nothing to draw."""
    return Chart(title, "update", drawn, True, False) if (drawn := _finite(series)) else None


def scatter_chart(title: str, x_label: str, series: Sequence[Series], diagonal: bool = False) -> Chart | None:
    """Return None if there is nothing to draw."""
    return Chart(title, x_label, drawn, False, diagonal) if (drawn := _finite(series)) else None


def _is_wide(values: Sequence[float]) -> bool:
    return min(values) > 0 and max(values) > 30 * min(values)


def _finite(series: Sequence[Series]) -> list[Series]:
    def is_finite(point: Point) -> bool:
        return all(isinstance(value, int | float) and abs(value) < 1e200 for value in point)

    return [own._replace(points=points) for own in series if (points := list(filter(is_finite, own.points)))]
