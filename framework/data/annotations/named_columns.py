"""What datasets share whose columns the user names."""

from dataclasses import dataclass, field
from typing import Any

from framework.data.annotations.builder import TableBuilder
from framework.data.annotations.columns import Columns, Named
from framework.data.annotations.label_columns import LabelReader
from framework.data.formats.cells import NO_VALUE
from framework.data.formats.numbers import Decimal


@dataclass(kw_only=True, eq=False)
class NamedColumns(TableBuilder):
    """The base of datasets whose columns the user names.

    Args:
        columns: The column that plays each role, such as `{text: title, label: category}`. `null` ignores a role.
        label_separators: The characters that divide several labels in one cell.
        decimal: The decimal mark of the file's numbers. Set it only if the file does not show it.
        image_pairs: Whether each row has two images. Naming `columns.image_pair` says so too.
    """

    columns: Named = field(default_factory=dict)
    label_separators: str = ",;|"
    decimal: Decimal | None = None
    image_pairs: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.image_pairs |= bool(self.columns.get("image_pair"))
        self._columns()

    def _columns(self, **more: str) -> Columns:
        named: Any = ({"text_pair": None} if self.text_pairs is False else {}) | self.columns | more
        required = [*self.required_inputs, "label"] if self._needs_labels else [*self.required_inputs]
        return Columns(named, [*required, *self._paired_images], self._label_reader)

    @property
    def _paired_images(self) -> list[str]:
        reads_images = "image" in self.required_inputs or self.reads_all
        return ["image", "image_pair"] if self.image_pairs and reads_images else []

    @property
    def _label_reader(self) -> LabelReader:
        classes = [str(name) for name in self.classes or []]
        no_value = NO_VALUE - set(classes) if self.check_labels else ()
        return LabelReader(self.label_separators, classes, no_value, (), self._wants_numbers, self.decimal)

    @property
    def _options(self) -> dict[str, Any]:
        """All that the rows depend on, beside the file."""
        names = ("columns", "label_separators", "classes", "check_labels", "_needs_labels", "_wants_numbers", "decimal")
        return {name: getattr(self, name) for name in names} | {"one_text": self.text_pairs is False}
