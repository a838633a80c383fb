"""Figures of matplotlib that need no display, and that neither read nor change a user's own plotting settings."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DPI = 100
_SETTINGS = {
    "text.parse_math": False,
    "font.size": 8,
    "path.simplify_threshold": 0.5,  # This is in pixels. A long curve keeps its spikes, and its file stays small.
    "svg.hashsalt": "lockstep",  # The same data then gives the same file.
}


@contextmanager
def new_figure(width: int, height: int) -> Iterator["Figure"]:
    """Give an empty figure of that many pixels. Draw and save it inside the block, where `$` is an ordinary letter."""
    import matplotlib.style  # It takes half a second, which only those who draw should pay.
    from matplotlib.figure import Figure

    with matplotlib.style.context(["default", _SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield Figure((width / _DPI, height / _DPI), _DPI)
