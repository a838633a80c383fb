"""How much of a held-out text also stands in the training text, wherever its documents begin and end."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

PASSAGE = 64  # Tokens. A power of two, and more than two texts have in common by chance.
_TRIED, _BLOCK = 2000, 2**20
_BASE = 0x9E3779B97F4A7C15
_FEW = 500  # A text with fewer distinct passages, most of them twice or more, repeats by nature.


class Overlap(NamedTuple):
    share: float
    example: int  # The first token of a passage that is in both.


def repeated_passages(held_out: NDArray[np.int32], trained: NDArray[np.int32]) -> Overlap:
    """Measure the overlap on up to 2,000 passages that are spread evenly over `held_out`."""
    opening = _hashes(held_out[:_BLOCK])
    if not len(opening) or len(np.unique(opening)) < min(_FEW, len(opening) / 2):
        return Overlap(0.0, 0)
    starts = np.unique(np.linspace(0, len(held_out) - PASSAGE, _TRIED).astype(np.int64))
    tried = _hashes(held_out[(starts[:, None] + np.arange(PASSAGE)).ravel()])[::PASSAGE]
    # A table of the hashes' highest bits rules out nearly all of the training text at one look each.
    is_possible, found = np.zeros(2**20, bool), np.zeros(len(tried), bool)
    is_possible[tried >> np.uint64(44)] = True
    for start in range(0, len(trained), _BLOCK):
        hashes = _hashes(trained[start : start + _BLOCK + PASSAGE - 1])
        found |= np.isin(tried, hashes[is_possible[hashes >> np.uint64(44)]])
    return Overlap(float(found.mean()), int(starts[found.argmax()]))


def _hashes(tokens: NDArray[np.int32]) -> NDArray[np.uint64]:
    """Hash the passage that starts at each token. Each round joins two neighbouring stretches into one."""
    hashes, width = tokens.astype(np.uint64), 1
    while width < PASSAGE:
        hashes = (hashes[:-width] * np.uint64(pow(_BASE, width, 2**64)) + hashes[width:]) * np.uint64(_BASE)
        hashes ^= hashes >> np.uint64(29)
        width *= 2
    return hashes
