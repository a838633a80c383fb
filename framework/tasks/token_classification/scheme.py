"""What tags such as B-PER mean, in BIO, IOB1, BIOES and BILOU."""

import re
from collections.abc import Iterable, Iterator, Sequence

OUTSIDE = "O"
_PREFIXED = re.compile(r"([BIESLUM])[-_](\S.*)", re.IGNORECASE)
_NO_LABEL = re.compile(r"|\d+|[BIESLU][-_]|.+[-_][BI]")  # Alone, these are no names of labels.
_SAME_AS = {"L": "E", "U": "S", "M": "I"}
_UNNAMED = "entity"  # The label of tags that are only B and I.


def looks_like_a_tag(cell: str) -> bool:
    return cell.upper() in ("O", "B", "I") or bool(_PREFIXED.fullmatch(cell))


def bio_tags(labels: Iterable[str]) -> list[str]:
    return [OUTSIDE, *(f"{prefix}-{label}" for label in labels for prefix in "BI")]


class Scheme:
    """Reads tags by all those that a file or a model's head has.

    Where none has a prefix, a run of one tag is an entity. If there is no O either, as with parts of speech, each token
    is one.
    """

    def __init__(self, tags: Iterable[str]) -> None:
        tags = list(dict.fromkeys(tags))
        self.parts = {tag: (OUTSIDE, "") for tag in tags if tag.upper() == OUTSIDE}  # Each tag's prefix and label.
        others = [tag for tag in tags if tag not in self.parts]
        if prefixed := list(filter(None, map(_PREFIXED.fullmatch, others))):
            self.parts |= {own[0]: (_SAME_AS.get(own[1].upper(), own[1].upper()), own[2]) for own in prefixed}
        elif {tag.upper() for tag in others} <= {*"BIES"}:
            self.parts |= {tag: (tag.upper(), _UNNAMED) for tag in others}
        else:
            prefix = "I" if self.parts else "S"
            self.parts |= {tag: (prefix, tag) for tag in others if not _NO_LABEL.fullmatch(tag)}
        self.prefixes = {prefix for prefix, _ in self.parts.values()}
        self.labels = {label.casefold(): label for _, label in self.parts.values() if label}
        self._tags = {part: tag for tag, part in self.parts.items()}

    def spans(self, tags: Sequence[str]) -> list[tuple[int, int, str]]:
        """Return each entity's first token, the token after its last, and its label, as conlleval finds them."""
        spans: list[tuple[int, int, str]] = []
        is_open = False
        for place, tag in enumerate(tags):
            prefix, label = self.parts.get(tag, (OUTSIDE, ""))
            if is_open and prefix in "IE" and label.casefold() == spans[-1][2].casefold():
                spans[-1] = (spans[-1][0], place + 1, spans[-1][2])
            elif prefix != OUTSIDE:
                spans.append((place, place + 1, label))
            is_open = prefix in "BI"
        return spans

    def faults(self, tags: Sequence[str]) -> Iterator[tuple[int, str]]:
        """Yield the place of each tag that no scheme allows there, with the reason. IOB1 lets I begin an entity."""
        unknown = [place for place, tag in enumerate(tags) if tag not in self.parts]
        for place in unknown:
            advice = ". Name the numbers in dataset.tag_names" if tags[place].isdigit() else ""
            yield place, f"{tags[place]!r:.40} is no tag{advice}"
        for first, stop, _ in self.spans(tags) if self.prefixes >= {"B", "E"} and not unknown else ():
            if self.parts[tags[first]][0] not in "BS":
                yield first, f"{tags[first]} continues an entity that no B tag has begun"
            elif self.parts[tags[stop - 1]][0] not in "ES":
                yield stop - 1, f"{tags[stop - 1]} ends an entity, and this file's entities end with E, S, L or U"

    def tags_of(self, label: str, words: int) -> list[str]:
        """Return the tags of an entity of that many words."""
        wanted = ["SBI"] if words == 1 else ["BIS", *["ISB"] * (words - 2), "EISB"]
        return [next(self._tags[own, label] for own in order if (own, label) in self._tags) for order in wanted]

    def tag_within_word(self, label: str) -> str | None:
        """Return the tag of a word's later tokens. They have none where a word's tag says that the entity ends."""
        return None if self.prefixes & {"E", "S"} else self._tags.get(("I", label))
