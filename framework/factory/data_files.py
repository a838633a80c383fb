"""What a run's fingerprint is taken of: the files that a dataset reads and, where those are unknown, a few samples."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from framework.config.instantiate import Component
from framework.data.builder import declared_files
from framework.data.loading.inspection import probe_targets
from framework.factory.datasets import Data
from framework.run_folder import fingerprint

_WRITTEN_TO = re.compile(r"cache|log|out|tmp|temp|save|lock", re.IGNORECASE)


def fingerprint_of(data: Data, dataset: Component) -> dict[str, Any]:
    if declared := declared_files(data.builder):
        return fingerprint.take(declared, {})
    # A folder may also hold what the dataset writes, so only files are taken on a guess.
    named = [path for text in _texts_in(dataset.spec) if os.path.isfile(path := os.path.expanduser(text))]
    samples = {name: value for reader in data.readers.values() for name, value in probe_targets(reader).items()}
    return fingerprint.take(map(Path, dict.fromkeys(named)), samples)


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, Mapping):
        for name, item in value.items():
            if not any(map(_WRITTEN_TO.match, str(name).split("_"))):
                yield from _texts_in(item)
