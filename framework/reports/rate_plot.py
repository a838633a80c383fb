"""The picture of a range test."""

from pathlib import Path

from matplotlib.figure import Figure

from framework.utils.files import replacing


def draw_range_test(
    path: Path, key: str, rates: list[float], losses: list[float], curve: list[float], chosen: float | None
) -> None:
    """`curve` is the smoothed `losses`, and `chosen` is the suggested rate."""
    figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.semilogx(rates, losses, color="lightgrey", label="each update")
    axes.semilogx(rates, curve, label="smoothed")
    if chosen:
        axes.axvline(chosen, color="green", linestyle="--", label=f"suggestion: {chosen:g}")
    # A loss that has diverged would squeeze the rest of the curve into a line.
    low, high = min(losses), max(losses[: curve.index(min(curve)) + 1] + losses[:3])
    if high > low:
        axes.set_ylim(low - 0.05 * (high - low), high + 0.3 * (high - low))
    axes.set(xlabel=key, ylabel="training loss")
    axes.grid(alpha=0.3)
    axes.legend()
    with replacing(path) as partial:
        figure.savefig(partial, format=path.suffix[1:])
