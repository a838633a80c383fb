"""What the columns of a file are called by the tools that write it."""

from collections.abc import Mapping
from typing import Any

from framework.data.formats.cells import folded

LINES = "lines of the tokens"  # A record has these if each of its tokens had a line of its own.
# The usual names of each role, the likeliest first. `label` holds tags beside tokens, and spans beside a text.
ROLES = {
    "text": ("text", "sentence", "content", "data"),
    "tokens": ("tokens", "words", "token", "word"),
    "tags": ("ner_tags", "tags", "ner", "tag", "ner_tag", "labels", "label"),
    "entities": ("entities", "ents", "spans", "label", "labels", "annotations"),
    "sentence_id": ("sentence_id", "sentence_#", "sent_id"),
    "id": ("id",),
    "split": ("split",),
}


def role_of(name: str, given: Mapping[str, Any]) -> str | None:
    return next((role for role in ROLES if folded(name) in _names_of(role, given)), None)


def by_role(record: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` has the user's name for a role, or None where no column has it."""
    present = {folded(str(name)): cell for name, cell in record.items()}
    found = {role: [present[name] for name in _names_of(role, given) if name in present] for role in ROLES}
    # spaCy writes `spans` beside `ents`, and doccano `entities` beside `label`.
    return {role: next(filter(None, cells), cells[0]) for role, cells in found.items() if cells}


def _names_of(role: str, given: Mapping[str, Any]) -> tuple[str, ...]:
    if role not in given:
        return ROLES[role]
    return () if given[role] is None else (folded(str(given[role])),)
