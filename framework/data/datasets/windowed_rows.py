"""Rows whose task reads a text through windows, with the tokenizer of the model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow.compute as pc

from framework.data.builder import Needs
from framework.data.datasets.rows import Rows, RowSamples
from framework.data.processors.windows import WindowProcessor


@dataclass(kw_only=True, eq=False)
class WindowedRows(Rows):
    """The task finds the processor in its `processors["text"]`. A trained model passes that to its constructor.

    Args:
        text_processor: The tokenizer, and the length and overlap of the windows.
        model_needs: The tokenizer and the length that the model wants, which Lockstep fills in.
    """

    text_processor: WindowProcessor = field(default_factory=WindowProcessor)
    model_needs: Needs = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.text_processor.configure(self.model_needs.get("text", {}))
        self.task.processors = self.processors()

    def prepare_data(self) -> None:
        self.text_processor.fetch()
        super().prepare_data()

    def load(self, split: str) -> RowSamples | None:
        samples: Any = super().load(split)
        if samples:  # The sizes of the inputs show which sample needs the most memory, and how to sort them.
            samples.lengths = pc.binary_length(samples.split.table.columns["text"]).to_numpy()[samples.split.rows]
        return samples

    def info(self) -> dict[str, Any]:
        return super().info() | self.text_processor.info()

    def processors(self) -> Mapping[str, Any]:
        return {"text": self.text_processor}
