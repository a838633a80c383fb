"""A text with marked spans, cut into the pieces that the terminal and the report show."""

from itertools import pairwise
from typing import NamedTuple

from framework.contracts import MarkedText
from framework.utils.console import printable

_AROUND = 150  # Characters that stay on each side of a span, where a long stretch without any is left out.
_GAP = " … "


class Piece(NamedTuple):
    text: str
    inside: list[str]  # The labels of the spans that cover it, the outermost first.
    opens: int  # How many of those spans begin with it.
    closes: list[str]  # The labels of those that end with it, the innermost first.


def pieces_of(marked: MarkedText, most: int) -> list[Piece]:
    """Cut the text wherever a span begins or ends, so that spans may overlap. Stop after about `most` characters."""
    spans = sorted((own for own in marked.spans if own[0] < own[1]), key=lambda own: (own[0], -own[1]))
    edges = sorted({0, len(marked.text), *(edge for own in spans for edge in own[:2])})
    pieces, size = list[Piece](), 0
    for start, end in pairwise(edges):
        inside = [own for own in spans if own[0] <= start < own[1]]
        if size > most and not any(own[0] < start for own in inside):
            return [*pieces, Piece(_GAP, [], 0, [])]
        text = marked.text[start:end]
        if len(text) > 3 * _AROUND and len(marked.text) > most:
            text = text[:_AROUND] + _GAP + text[-_AROUND:]
        closes = [str(label) for _, last, label in reversed(inside) if last == end]
        pieces.append(Piece(text, [str(own[2]) for own in inside], sum(own[0] == start for own in inside), closes))
        size += len(text)
    return pieces


def as_line(marked: MarkedText, most: int = 1000) -> str:
    """Write each span as in `[Paris | location]`, and spell out what a terminal would obey."""
    line = "".join(
        "[" * piece.opens + piece.text + "".join(f" | {label}]" if label else "]" for label in piece.closes)
        for piece in pieces_of(marked, most)
    )
    return printable(line).replace("\n", "\\n")
