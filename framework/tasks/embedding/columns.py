"""Telling pairs, triplets and scored pairs apart by the names of their columns, and reading their cells."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from framework.data.formats.cells import as_flag, as_list, as_text, folded
from framework.data.formats.numbers import written
from framework.errors import abridge

ROLES = ("text", "text_pair", "negatives", "score")
# Names are compared without letter case, spaces and underscores. Of several that a file has, the earliest counts.
QUERIES = ("anchor", "query", "question", "searchquery", "title", "headline")
_POSITIVES = ("positive", "positives", "pos", "positivepassage", "positivepassages", "positivetext", "posdoc")
DOCUMENTS = (*_POSITIVES, "passage", "document", "doc", "context", "paragraph", "answer", "text", "body", "article")
_ALIKE = [(stem + "1", stem + "2") for stem in ("sentence", "text", "question", "caption", "sent", "s", "q")]
_ALIKE += [(stem + "a", stem + "b") for stem in ("sentence", "text")] + [("text", "textpair")]
_ALIKE.insert(0, ("sent0", "sent1"))  # As SimCSE names them.
_SCORES = ("score", "similarity", "similarityscore", "relatednessscore", "relevance", "isduplicate", "label")
_NEGATIVES = r"(hard)?neg(ative)?s?(passages?|texts?|docs?)?\d*"
_LIKE_A_SCORE = re.compile(r"label|score|rating|grade|relevan|similar|match|correct|selected|^(rel|sim|target|y)$")
_IDS = re.compile(r".*(id|idx|index)\d*|unnamed:0|column\d+|year|split")
_TEXTS_IN_BRACKETS = re.compile(r"""\[\s*(["'].*["']\s*)?\]""", re.DOTALL)

Given = Mapping[str, str | None]  # `dataset.columns`.


def plain(name: Any) -> str:
    return folded(str(name)).replace("_", "")


def known_among(names: Iterable[str], given: Given) -> int:
    """Count the names that have a meaning, by which a file's header is found."""
    known = {*QUERIES, *DOCUMENTS, *_SCORES, *map(plain, filter(None, given.values()))}.union(*_ALIKE)
    return sum(plain(name) in known for name in names)


class Roles(NamedTuple):
    """The names that a row has for each role."""

    text: str
    text_pair: str | None
    negatives: list[str]
    score: str | None

    @property
    def has_queries(self) -> bool:
        """Whether the first text seeks the second. Otherwise the two are of one kind, and get one prompt."""
        return plain(self.text) in QUERIES or plain(self.text_pair) in DOCUMENTS

    def samples(self, record: Mapping[str, Any], separator: str | None) -> Iterator[dict[str, Any]]:
        """Yield a sample for each of the row's positives."""
        sample: dict[str, Any] = {"text": _filled(record[self.text], self.text)}
        sample["prompt_name"] = "query" if self.has_queries else None
        if self.text_pair is None:
            yield sample | {"prompt_name": prompt_for(self.text)}
            return
        sample["negatives"] = [text for name in self.negatives for text in _texts(record[name], name)]
        sample["score"] = _score(record[self.score], self.score, separator) if self.score else None
        cell = record[self.text_pair]
        is_list = not self.score and (isinstance(cell, list) or plain(self.text_pair) in _POSITIVES)
        for text in (_texts(cell, self.text_pair) or [""]) if is_list else [cell]:
            yield sample | {"text_pair": _filled(text, self.text_pair)}


def prompt_for(column: str) -> str | None:
    """The prompt for a column of texts that stands alone."""
    name = plain(column)
    return "query" if name in QUERIES else "document" if name in DOCUMENTS and name != "text" else None


def roles_of(record: Mapping[str, Any], given: Given, needs_pair: bool) -> Roles:
    """Raise ValueError for a row whose columns have no reading, or two."""
    names = {plain(name): name for name in record}
    if absent := [
        role for role in ("text", "text_pair", "score") if given.get(role) and plain(given[role]) not in names
    ]:
        raise ValueError(
            f"it has no '{given[absent[0]]}', which dataset.columns.{absent[0]} names, only {abridge(record)}"
        )
    taken = set(map(plain, filter(None, given.values())))

    def find(role: str, usual: Iterable[str]) -> str | None:
        if role in given:
            return given[role] and names[plain(given[role])]
        found = next((name for name in usual if name in names and name not in taken), None)
        taken.add(found or "")
        return found and names[found]

    alike = next((pair for pair in _ALIKE if names.keys() >= set(pair)), ())
    first = find("text", [*alike[:1], *QUERIES, "text", "sentence", *DOCUMENTS])
    second = find("text_pair", [*alike[1:], *DOCUMENTS])
    if first is None:
        example = "dataset.columns.text=YOURS dataset.columns.text_pair=YOURS"
        raise ValueError(f"none of {abridge(record)} is a usual name for a text. Name the two, as in {example}")
    if second is None and needs_pair:
        example = "dataset.columns.text_pair=YOURS"
        raise ValueError(f"it has the text '{first}', and no second one of a usual name. Name it, as in {example}")
    pattern = rf"{re.escape(plain(given['negatives']))}\d*" if "negatives" in given else _NEGATIVES
    negatives = [own for name, own in names.items() if re.fullmatch(pattern, name)]
    # Mined rows carry a retriever's scores, and are positives whatever those are.
    may_have_score = second and not negatives and plain(second) not in _POSITIVES
    score = find("score", _SCORES if may_have_score else ())
    roles = Roles(first, second, [] if score else negatives, score)
    if may_have_score and not score and "score" not in given:
        others = {name: cell for name, cell in record.items() if plain(name) not in taken}
        _refuse_unnamed_score(others, roles.has_queries)
    return roles


def _refuse_unnamed_score(others: Mapping[str, Any], has_queries: bool) -> None:
    """Taken for pairs that all match, scored pairs would teach the opposite of what half of them say.

    A query usually comes with a passage that matches, so there only a column's name raises a doubt.
    """
    for name, cell in others.items():
        is_number = not has_queries and isinstance(cell, str | int | float) and _is_number(cell)
        is_label = is_number or _LIKE_A_SCORE.search(plain(name))
        if is_label and not _IDS.fullmatch(plain(name)):
            raise ValueError(
                f"its '{name}' may say how alike the texts are. If so, set dataset.columns.score={json.dumps(name)}. "
                "If the texts of every row belong together, set dataset.columns.score=null"
            )


def _is_number(cell: Any) -> bool:
    with suppress(ValueError):
        return math.isfinite(_score(cell, "", None))
    return False


def _filled(cell: Any, name: str) -> str:
    if not (text := as_text(cell, f"'{name}'")).strip():
        raise ValueError(f"its '{name}' is empty")
    return text


def _texts(cell: Any, name: str) -> list[str]:
    """A cell holds a text, a list of them, or such a list as JSON or Python prints it."""
    if isinstance(cell, str) and _TEXTS_IN_BRACKETS.fullmatch(cell.strip()):
        cell = as_list(cell)
    texts = (as_text(own, f"'{name}'") for own in (cell if isinstance(cell, list) else [cell]))
    return [text for text in texts if text.strip()]


def _score(cell: Any, name: str, separator: str | None) -> float:
    if (flag := as_flag(cell)) is not None:
        return float(flag)
    found = written(text := as_text(cell, f"'{name}'").strip())
    if found is None or not all(map(math.isfinite, found.values.values())):
        remedy = ". If that column holds no scores, set dataset.columns.score=null" if text else ""
        raise ValueError(f"its '{name}' is {text!r:.40}, which is no number{remedy}")
    if "," in text and separator != ";" and len(set(found.values.values())) > 1:
        raise ValueError(f"in its '{name}', the comma of {text} may end the whole number or group its thousands")
    return found.values.get("," if "," in text and "." not in text else ".", max(found.values.values()))
