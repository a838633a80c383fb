"""Whether labels are the classes that their owner meant. Each check takes the number of samples with each label."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from framework.data.checks.problems import SHOWN, Kind
from framework.errors import abridge, suggest
from framework.utils.console import log

Counts = Mapping[str, int]

UNSEEN_LABEL = Kind("Labels unseen in training", "Correct them, or list every class in dataset.classes.")
LABEL_SPELLING = Kind("One label in several spellings", "Spell them alike, or list every class in dataset.classes.")
NO_CLASSES = Kind("Labels that do not look like classes", "If they are, set dataset.check_labels=false.")
ONE_CLASS = Kind("Only one class", "A classifier needs two or more. Add samples, or list them in dataset.classes.")

_FEWEST_JUDGED = 30  # Samples. Fewer show too little.
_MOST_GRADES = 20  # Ratings such as 3.5 may well be classes.
_REAL_NUMBER = re.compile(r"[-+]?[$€£]?\d*([.,]\d+)+([eE][-+]?\d+)?|[$€£]\d+|[\d.,]+ ?[%€]")
_LIST = re.compile(r"(tensor\(|array\(|c)?[\[({].*[,\s].*[\])}]", re.DOTALL)


def unseen_labels(names: Sequence[str], classes: Collection[str]) -> dict[str, str]:
    """Label -> problem. Only the first, which are shown, get advice: each takes a while to find."""
    known = set(classes)
    unseen = [name for name in names if name not in known]
    advice = {name: " " + suggest(name, classes, shown=6) for name in unseen[:SHOWN]}
    return {name: f"'{name}' is not a class.{advice.get(name, '')}" for name in unseen}


def odd_spellings(counts: Counts) -> dict[str, str]:
    """Label -> problem."""
    usual = {_bare(name): name for name in sorted(counts, key=lambda name: (counts[name], name))}
    return {name: f"'{name}' is '{usual[_bare(name)]}' elsewhere" for name in counts.keys() - usual.values()}


def why_no_classes(counts: Counts, column: str, separators: str) -> str | None:
    """Say why a column of one label a sample cannot be classes, or return None."""
    samples, several = sum(counts.values()), f"For several labels a sample, set dataset.columns.labels={column}"
    if lists := [name for name in counts if _LIST.fullmatch(name) and not _is_interval(name, counts)]:
        return f"'{column}' holds lists, such as {lists[0]:.40}. {several}"
    if separators and (joined := _joined(counts, f"[{re.escape(separators)}]", fewest=1)):
        return f"'{column}' joins classes, as in '{joined:.40}'. {several}"
    numbers = [name for name in counts if _REAL_NUMBER.fullmatch(name)]
    if len(numbers) > max(_MOST_GRADES, len(counts) / 2):
        return (
            f"'{column}' holds real numbers, such as {abridge(numbers, 3)}. To predict them, set objective=regression"
        )
    if samples >= _FEWEST_JUDGED and (alone := sum(count == 1 for count in counts.values())) > samples / 2:
        return f"{alone:,} of {samples:,} rows have a '{column}' that no other has, as ids, amounts and free text do"
    return None


def are_amounts(counts: Counts) -> bool:
    """Many whole numbers that do not count classes from 0 or 1."""
    if len(counts) <= _MOST_GRADES or not all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in counts):
        return False
    numbers = sorted(map(int, counts))
    return numbers[0] not in (0, 1) or numbers[-1] - numbers[0] >= len(numbers)


def why_not_split(counts: Counts, column: str) -> str | None:
    """Say why a column of several labels, in which no cell was split, seems to need a separator."""
    for separator in " /+&":
        if joined := _joined(counts, re.escape(separator), fewest=2) or _sharing_parts(counts, separator):
            return f"'{column}' joins classes, as in '{joined:.40}'. Set \"dataset.label_separators='{separator}'\""
    return None


def warn_of_untrained(split: str, counts: Counts, trained: Counts) -> None:
    if untrained := sorted(name for name in counts if not trained.get(name)):
        log.warning(
            f"{len(untrained):,} of the classes in the {split} split have no training sample, so the model cannot "
            f"learn them: {abridge(untrained, 5)}."
        )


def _joined(counts: Counts, separator: str, fewest: int) -> str | None:
    """An example, if many labels are made of others. A few, such as 'red, white' among answers, mean nothing."""
    parts = {name: [part.strip() for part in re.split(separator, name)] for name in counts}
    joined = [name for name, own in parts.items() if len(own) > 1 and all(part in counts for part in own)]
    return joined[0] if len(joined) >= max(fewest, len(counts) / 4) else None


def _sharing_parts(counts: Counts, separator: str) -> str | None:
    """An example, if most labels have a part in common with another, as tags do that seldom stand alone."""
    uses = Counter(part for name in counts for part in set(name.split(separator)))
    sharing = [name for name in counts if separator in name and any(uses[part] > 1 for part in name.split(separator))]
    sizes = {name.count(separator) for name in counts}  # 'small red' and 'large red' may well be two classes.
    return sharing[0] if len(sharing) > len(counts) / 2 and len(sizes) > 2 else None


def _is_interval(name: str, counts: Counts) -> bool:
    """pandas and R name bins as in (0, 10]."""
    return bool(re.fullmatch(r"[\[(][^,]+,[^,]+[\])]", name)) and any(
        other[0] + other[-1] in ("(]", "[)") for other in (name, *counts)
    )


def _bare(label: str) -> str:
    """Remove what varies in typing. Other signs stay, since they tell C from C++, and 1 from -1."""
    words = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    return words.rstrip(" .,;") or words
