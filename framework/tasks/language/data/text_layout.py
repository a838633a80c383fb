"""Which tokens of a training text are held out.

Neighbouring windows have much in common, so a held-out split is one stretch at the end of the text. Before the cut,
the documents are put in the order of their hashes, and each counts once. So neither sorting a table nor a copy of a
document brings a trained passage into a held-out split.
"""

import hashlib
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import IO

import numpy as np
from numpy.typing import NDArray

Spans = dict[str, tuple[int, int]]  # Split -> its first token, and the one after its last.


def spans_of(total: int, fractions: Mapping[str, float]) -> Spans:
    spans, left = {}, 1.0
    for name, fraction in reversed(list(fractions.items())):
        spans[name] = int(total * (left - fraction)), int(total * left)
        left -= fraction
    return spans | {"train": (0, int(total * left))}


def write_by_content(
    file: IO[bytes], tokens: NDArray[np.int32], ends: Sequence[int], stop_ids: list[int], fractions: Mapping[str, float]
) -> Spans:
    """`tokens` has the documents with nothing between them, and `ends` says where each one ends.

    The further copies of what is trained on come first in the file, so that they keep their weight.
    """
    bounds, mark = np.array([0, *ends]), np.array(stop_ids, "<i4").tobytes()
    hashes = b"".join(hashlib.blake2b(tokens[a:b].data, digest_size=8).digest() for a, b in pairwise(bounds))
    _, firsts, counts = np.unique(np.frombuffer(hashes, ">u8"), return_index=True, return_counts=True)
    sizes = np.diff(bounds)[firsts] + len(stop_ids)
    starts = np.cumsum(sizes) - sizes
    spans = spans_of(int(sizes.sum()) - len(stop_ids), fractions)
    repeated, written = np.flatnonzero(starts < spans["train"][1]), 1
    while len(repeated := repeated[counts[repeated] > written]):  # In rounds, which keeps a document's copies apart.
        for n in repeated:
            document = tokens[bounds[firsts[n]] : bounds[firsts[n] + 1]]
            file.writelines([document[: spans["train"][1] - starts[n]].data, mark])
        written += 1
    shift = file.tell() // 4
    for place, number in enumerate(firsts):
        file.writelines([mark if place else b"", tokens[bounds[number] : bounds[number + 1]].data])
    return {name: (0 if name == "train" else start + shift, end + shift) for name, (start, end) in spans.items()}
