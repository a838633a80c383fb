"""The spans of a text, as spaCy, Prodigy, doccano, Label Studio and Hugging Face's datasets write them."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from framework.data.formats.cells import as_label, as_list

Entity = dict[str, Any]  # Its `start`, `end` and `label`.

_KEYS = {
    "start": ("start", "start_offset", "start_char", "begin"),
    "end": ("end", "end_offset", "end_char"),
    "label": ("label", "labels", "type", "entity", "entity_group", "tag"),
}
_FORM = '[0, 5, "PER"] or {"start": 0, "end": 5, "label": "PER"}'


def entities_of(cell: Any, text: str) -> list[Entity]:
    """Raise ValueError for spans that cannot be used. White space at a span's ends is left out."""
    spans = list(map(_span, _listed(cell)))
    # JavaScript, and so an annotation tool, counts an emoji as two. That shows if the spans quote their text.
    if any(quoted not in (None, text[start:end]) for start, end, _, quoted in spans):
        wide = text.encode("utf-16-le")

        def place(offset: int) -> int:
            return len(wide[: 2 * offset].decode("utf-16-le", "ignore"))

        moved = [(place(start), place(end), label, quoted) for start, end, label, quoted in spans]
        spans = moved if all(quoted in (None, text[start:end]) for start, end, _, quoted in moved) else spans
    for start, end, _, quoted in spans:
        if not 0 <= start < end <= len(text):
            raise ValueError(f"its span from {start} to {end} is no part of its text of {len(text):,} characters")
        # Label Studio quotes a line break as \n.
        if quoted is not None and quoted.strip() not in (own := text[start:end].strip(), own.replace("\n", "\\n")):
            raise ValueError(f"its span from {start} to {end} is {text[start:end]!r:.60}, and not {quoted!r:.60}")
    return checked({(start, end, label) for start, end, label, _ in spans}, text)


def checked(spans: Any, text: str) -> list[Entity]:
    """Return the entities of (start, end, label) in the order of the text."""
    found = set()
    for start, end, label in spans:
        if not (own := text[start:end].strip()):
            raise ValueError(f"its {label} at character {start} holds only white space")
        start = text.index(own, start)
        found.add((start, start + len(own), label))
    for pair in pairwise(ordered := sorted(found)):
        if pair[1][0] < pair[0][1]:
            both = (f"{text[start:end]!r:.60} ({start} to {end}, {label})" for start, end, label in pair)
            raise ValueError(f"its spans {' and '.join(both)} overlap, and a token has one tag")
    return [{"start": start, "end": end, "label": label} for start, end, label in ordered]


def _listed(cell: Any) -> list[Any]:
    if isinstance(cell, str):
        cell = as_list(cell) if cell.strip() else []
        if cell is None:
            raise ValueError(f"its entities must be a list of spans, such as {_FORM}")
    if isinstance(cell, Mapping) and all(isinstance(own, list) for own in cell.values()):
        if cell.keys() & _KEYS["start"]:  # A list for each key.
            return [dict(zip(cell, values, strict=True)) for values in zip(*cell.values(), strict=True)]
        return [span for group in cell.values() for span in group]  # spaCy's groups of spans.
    if not isinstance(cell := cell or [], list):
        raise ValueError(f"its entities must be a list of spans, such as {_FORM}")
    if not cell or not all(isinstance(own, Mapping) and "result" in own for own in cell):
        return cell
    # Label Studio keeps each person's work, which may also hold relations and choices.
    results = [
        [own["value"] for own in work["result"] if "start" in own.get("value", {})]
        for work in cell
        if not work.get("was_cancelled")
    ]
    if len({frozenset(map(_span, own)) for own in results}) != 1:
        raise ValueError("its annotations differ from each other, or were all cancelled. Keep one")
    return results[0]


def _span(given: Any) -> tuple[int, int, str, str | None]:
    """Return the start, the end, the label, and the text that the span quotes, if it does."""
    try:
        if isinstance(given, Mapping):
            start, end, label = (next(given[key] for key in keys if key in given) for keys in _KEYS.values())
        else:
            start, end, label = given
        (label,) = label if isinstance(label, list) else [label]
        quoted = given.get("text") if isinstance(given, Mapping) else None
        if name := as_label(label):
            return int(as_label(start)), int(as_label(end)), name, quoted if isinstance(quoted, str) else None
    except (ValueError, TypeError, RuntimeError):  # The last is for a missing key.
        pass
    raise ValueError(f"its span {given!r:.80} needs a start, an end and one label, as in {_FORM}")
