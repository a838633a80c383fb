"""The two texts of a sample, for a model that was trained on pairs."""

from collections.abc import Mapping
from typing import Any

from framework.errors import ConfigError


def reads_pairs(processors: Mapping[str, Any]) -> bool:
    return bool(getattr(processors.get("text"), "pairs", False))


def with_texts_paired(sample: Mapping[str, Any], processors: Mapping[str, Any]) -> Mapping[str, Any]:
    """The text processor takes both at once."""
    if not reads_pairs(processors):
        return sample
    if not {"text", "text_pair"} <= sample.keys():
        raise ConfigError("The model was trained on pairs of texts. Give it both text and text_pair.")
    others = {name: value for name, value in sample.items() if name != "text_pair"}
    return others | {"text": (sample["text"], sample["text_pair"])}
