"""Finding out what the values in a dataset's masks mean. Where that could be either of two things, the config says."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from framework.data.builder import Needs
from framework.errors import SettingError, abridge
from framework.targets.classes import in_order_of, rows_among
from framework.tasks.segmentation.data.legend import BACKGROUND, IGNORED, Legend
from framework.tasks.segmentation.data.mask_files import Contents, as_value

GivenValues = int | str | list[int | str]
Classes = list[str | int] | dict[str | int, GivenValues] | None

_VOID_OF_VOC = "#e0e0c0"  # The colour of 255 in the palette of Pascal VOC.
_USUAL_MARKS = ("255", "65535", "-1")  # Datasets give these values to the pixels that are to be ignored.
_MOST_UNLISTED = 256


@dataclass
class Conventions:
    """What the config says of the values, under the names of the dataset's arguments."""

    classes: Classes
    ignore: GivenValues | None
    instances: bool | None
    threshold: int | None

    @property
    def ignored(self) -> dict[str, int]:
        return dict.fromkeys(map(as_value, _listed(self.ignore)), IGNORED)

    def legend(self, masks: Sequence[Contents], categories: Sequence[str] | None) -> Legend:
        """`categories` are those of a COCO file."""
        own_values = self.classes.values() if isinstance(self.classes, Mapping) else ()
        given = [value for own in (self.ignore, *own_values) for value in _listed(own)]
        by_colour = any(str(value).startswith("#") for value in given) or _palettes_differ(masks)
        listings = (own["colours"] if by_colour and "colours" in own else own["values"] for own in masks)
        found, ignored = sorted(set().union(*listings), key=_order), self.ignored
        if categories is None and self.threshold is None and not isinstance(self.classes, Mapping):
            self._refuse_instances(masks, found)
            ignored |= self._ignored_by_convention(masks, found)
        values = self._values_by_class([value for value in found if value not in ignored], categories)
        kept = {name: own for name, own in values.items() if not own or set(own) - ignored.keys()}
        numbers = {value: number for number, own in enumerate(kept.values()) for value in own}
        if len(numbers) < sum(map(len, kept.values())):
            raise SettingError("dataset.classes", "gives one value to two classes. Write a colour as '#804080'.")
        return Legend(
            classes=list(kept),
            numbers=numbers | ignored,
            by_colour=by_colour,
            threshold=self.threshold,
            instances=bool(self.instances),
        )

    def _values_by_class(self, found: list[str], categories: Sequence[str] | None) -> dict[str, list[str]]:
        if isinstance(self.classes, Mapping):
            return {str(name): list(map(as_value, _listed(own))) for name, own in self.classes.items()}
        names = list(map(str, self.classes or ()))
        if len(set(names)) < len(names):
            raise SettingError(
                "dataset.classes", "has a name twice. For two values of one class, write {NAME: [1, 2]}."
            )
        if categories is not None:
            names = names or list(categories)
            return {name: [name] for name in (names if BACKGROUND in names else [BACKGROUND, *names])}
        is_black_and_white = set(found) <= {"0", "255"} and "255" in found and len(names) in (0, 2)
        if is_black_and_white or self.instances or self.threshold is not None:
            if len(names := names or [BACKGROUND, "foreground"]) != 2:
                raise SettingError("dataset.classes", "needs two names under dataset.instances or dataset.threshold.")
            return {names[0]: ["0"], names[1]: ["1" if self.instances else "255"]}
        if names:
            return {name: [str(number)] for number, name in enumerate(names)}
        if len(found) > _MOST_UNLISTED:
            raise SettingError(
                "dataset.classes",
                f"is not set, and the masks hold {len(found):,} values. If those are classes, list them. If they tell "
                "the objects of one class apart, set dataset.instances=true.",
            )
        return {value: [value] for value in found}

    def _refuse_instances(self, masks: Sequence[Contents], found: list[str]) -> None:
        """A mask that numbers its objects has each value up to its highest, and that differs from mask to mask."""
        if self.instances is not None or set(found) <= {*map(str, range(len(self.classes or ()))), *_USUAL_MARKS}:
            return
        left_out = {"0", *_USUAL_MARKS, *self.ignored}
        objects = [numbers for own in masks if (numbers := [value for value in own["values"] if value not in left_out])]
        counts = [len(own) for own in objects if own == [str(number + 1) for number in range(len(own))]]
        if len(set(counts)) >= 4 and len(counts) >= 0.9 * len(objects):
            raise SettingError(
                "dataset.instances",
                f"is not set, and the masks seem to number their objects: 1, 2 and so on, up to {max(counts)}.\n"
                "Set it to true to make all objects one class, or to false if each value is a class.",
            )

    def _ignored_by_convention(self, masks: Sequence[Contents], found: list[str]) -> dict[str, int]:
        """A usual mark is a class if it is white among colours, the only value beside 0, or one of a run of numbers."""
        marks = [own for own in _USUAL_MARKS if own in found and str(int(own) - 1) not in found]
        if self.ignore is not None or not marks or any(value.startswith("#") for value in found):
            return {}
        if any(("255", _VOID_OF_VOC) in zip(own["values"], own.get("colours", ()), strict=False) for own in masks):
            return {"255": IGNORED}
        mark = marks[0]
        if set(others := [own for own in found if own != mark]) <= {"0"}:
            return {}
        raise SettingError(
            "dataset.ignore",
            f"is not set, and the masks hold {mark} beside {abridge(others, 6)}.\n"
            f"If {mark} marks pixels to leave out, set dataset.ignore={mark}. If it is a class, set "
            f"'dataset.ignore=[]', or give each class its values, as in 'dataset.classes={{a: 0, b: [1, {mark}]}}'.",
        )


def fitted_to_model(legend: Legend, needs: Needs, trains: bool) -> Legend:
    """A pretrained model of these classes keeps its order. One that is only scored keeps its other classes too."""
    theirs = list(map(str, needs.get("classes", {}).get("order", ())))
    classes = in_order_of(needs, legend.classes, trains)
    places = {number: classes.index(name) for number, name in enumerate(legend.classes)}
    are_numbers = all(name.isdecimal() for name in legend.classes) and rows_among(theirs, legend.classes) is None
    if theirs and are_numbers and not trains and len(classes) == len(theirs):
        if theirs[0].casefold() != BACKGROUND:  # ADE20K's masks start with an unlabelled 0, and its models do not.
            raise SettingError(
                "dataset.classes",
                f"is not set, and the model's first class, {theirs[0]}, could be the value 0 or 1 in the masks. List "
                "the name of each value from 0, and name in dataset.ignore any value that is no class.",
            )
        classes = theirs
    if len(classes) < 2:
        found = f"the masks show only {abridge(classes)}" if classes else "no image has a mask"
        raise SettingError("dataset.train", f"{found}, and a model needs at least two classes to tell apart.")
    numbers = {value: places.get(number, IGNORED) for value, number in legend.numbers.items()}
    return legend.with_changes({"classes": classes, "numbers": numbers})


def _palettes_differ(masks: Sequence[Contents]) -> bool:
    """Programs that shrink PNG files give each file a palette of its own, or give one to only some."""
    pairs = {pair for own in masks if "colours" in own for pair in zip(own["values"], own["colours"], strict=True)}
    plain = {value for own in masks if "colours" not in own for value in own["values"]}
    return len(dict(pairs)) < len(pairs) or any(colour in plain - {"0", index} for index, colour in pairs)


def _listed(values: GivenValues | None) -> list[int | str]:
    return [] if values is None else values if isinstance(values, list) else [values]


def _order(value: str) -> tuple[bool, int, str]:
    return value.startswith("#"), len(value), value
