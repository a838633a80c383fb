"""From the scores of a passage's tokens to its best answer, by the rule of the pipeline of transformers 4.

An export's example.py holds a copy of all that follows the imports, and its template must supply those.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from framework.tasks.common.unspaced import UNSPACED

_CANDIDATES = 12  # Of each window.
_KOREAN = re.compile("[\uac00-\ud7af]")  # Its words end in particles, which an answer leaves out.
# The joiner of emoji, and their skin tones.
_ATTACHED = re.compile("[\u200d\U0001f3fb-\U0001f3ff]")


class Window(NamedTuple):
    """The scores are those of the window's first token, which stands for no answer, and then of the passage's."""

    start_logits: Tensor
    end_logits: Tensor
    offsets: Sequence[Sequence[int]]  # The characters of each of the passage's tokens.
    words: Sequence[int]  # The number of each one's word.


def best_answer(context: str, windows: Iterable[Window], most_tokens: int, allow_no_answer: bool) -> dict[str, Any]:
    """Spans with one text vote together, in all windows. The score is the text's probability in its best window."""
    votes: dict[str, float] = {}
    found: dict[str, dict[str, Any]] = {}
    no_answer = 1.0
    for window in windows:
        starts, ends = window.start_logits.double().softmax(0), window.end_logits.double().softmax(0)
        no_answer = min(no_answer, float(starts[0] * ends[0]))
        chances = starts[1:].outer(ends[1:]).triu().tril(most_tokens - 1).flatten()
        best, own = chances.topk(min(_CANDIDATES, len(chances))), defaultdict[str, float](float)
        for chance, place in zip(best.values.tolist(), best.indices.tolist(), strict=True):
            start, end = _whole_words(context, window, *divmod(place, len(window.offsets)))
            if chance > 0 and start < end:
                key = context[start:end].lower()
                votes[key] = votes.get(key, 0.0) + chance
                own[key] += chance
                answer = found.setdefault(key, {"answer": context[start:end], "start": start, "end": end, "score": 0.0})
                answer["score"] = max(answer["score"], own[key])
    winner = max(votes, key=votes.__getitem__, default=None)
    if winner is None or (allow_no_answer and no_answer > votes[winner]):
        return {"answer": "", "start": 0, "end": 0, "score": no_answer}
    return found[winner]


def _whole_words(context: str, window: Window, first: int, last: int) -> tuple[int, int]:
    """Widen the span of these tokens, so that it cuts no word, no letter from its accent, and no emoji."""
    while first > 0 and _continues_word(context, window, first):
        first -= 1
    while last + 1 < len(window.offsets) and _continues_word(context, window, last + 1):
        last += 1
    start, end = window.offsets[first][0], window.offsets[last][1]
    while 0 < start < len(context) and _is_attached(context, start):
        start -= 1
    while 0 < end < len(context) and _is_attached(context, end):
        end += 1
    start = end - len(context[start:end].lstrip())
    return start, start + len(context[start:end].rstrip())


def _continues_word(context: str, window: Window, token: int) -> bool:
    """To SentencePiece, all between two spaces is one word: that takes in a full stop, or a Chinese sentence."""
    before, after = (context[slice(*window.offsets[own])].strip() for own in (token - 1, token))
    seam = before[-1:] + after[:1]
    has_break = any(UNSPACED.match(own) or _KOREAN.match(own) or unicodedata.category(own)[0] == "P" for own in seam)
    return window.words[token - 1] == window.words[token] and not has_break


def _is_attached(context: str, place: int) -> bool:
    is_mark = unicodedata.category(context[place]).startswith("M")
    return is_mark or bool(_ATTACHED.match(context[place])) or context[place - 1] == "\u200d"
