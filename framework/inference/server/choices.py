"""One of the answers to a chat: where it ends, and how much of it can be sent so far."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from framework.contracts import Draft
from framework.utils.texts import without_start_of


class Piece(NamedTuple):
    """What an answer has gained. The last piece has the whole answer too."""

    number: int
    text: str
    reasoning: str
    whole: Draft | None


@dataclass
class Choice:
    """It listens in the model's thread, and never waits for the client."""

    number: int
    sample: dict[str, Any]
    variant: int
    stops: Sequence[str]
    pieces: asyncio.Queue[Any]
    loop: asyncio.AbstractEventLoop
    is_wanted: bool = True
    _text: str = ""  # These two have been passed on.
    _reasoning: str = ""

    def hear(self, draft: Draft) -> bool:
        if not self.is_wanted:
            return False
        if found := [place for stop in self.stops if (place := draft.text.find(stop)) >= 0]:
            draft = replace(draft, text=draft.text[: min(found)], finish_reason="stop")
        whole = draft if draft.finish_reason else None
        certain = draft.text if whole else without_start_of(self.stops, draft.text)
        # A draft may be shorter than the last one, as when a batch starts again without a sample that failed.
        text, reasoning = certain[len(self._text) :], draft.reasoning[len(self._reasoning) :]
        self._text += text
        self._reasoning += reasoning
        if whole:
            self.is_wanted = False
        if text or reasoning or whole:
            self.loop.call_soon_threadsafe(self.pieces.put_nowait, Piece(self.number, text, reasoning, whole))
        return self.is_wanted
