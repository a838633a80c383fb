"""The names under which well-known sets of text pairs keep their two texts."""

from collections.abc import Collection

_PAIRS = (
    ("text", "text_pair"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "passage"),
    ("question", "context"),
    ("query", "passage"),
    ("query", "document"),
    *((f"{stem}{first}", f"{stem}{second}") for stem in ("sentence", "question", "text")
      for first, second in (("1", "2"), ("_1", "_2"), ("_a", "_b"))),
)  # fmt: skip


def known_pair(present: Collection[str], text: str | None) -> tuple[str, str] | None:
    """Among folded column names, the pair that begins with the column `text` or, without that, any pair."""
    if text and "text_pair" in present and text != "text_pair":
        return text, "text_pair"
    return next((pair for pair in _PAIRS if text in (None, pair[0]) and all(name in present for name in pair)), None)
