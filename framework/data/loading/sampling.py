"""The weights behind `training.sampling`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from framework.data.items import as_dict
from framework.data.loading.batches import SampleReader
from framework.errors import ConfigError
from framework.utils.console import log


def sampling_weights(sampling: str, reader: SampleReader) -> NDArray[np.float64] | None:
    if sampling == "weighted":
        return _given_weights(reader.dataset)
    if sampling == "balanced":
        _, classes, counts = np.unique(_labels(reader), return_inverse=True, return_counts=True)
        return 1.0 / counts[classes]
    return None


def _given_weights(dataset: Any) -> NDArray[np.float64]:
    weights = np.asarray(getattr(dataset, "weights", ()), dtype=np.float64)
    if weights.shape != (len(dataset),) or not np.isfinite(weights).all() or weights.min() < 0 or not weights.any():
        raise ConfigError(
            f"training.sampling: weighted needs the training split to have an attribute `weights`: {len(dataset)} "
            "finite numbers, none negative and not all zero."
        )
    return weights


def _labels(reader: SampleReader) -> NDArray[Any]:
    size = len(reader.dataset)
    labels = getattr(reader.dataset, "targets", None)
    if labels is None:
        log.info("Reading every sample for its class. An attribute `targets` on the training split would spare this.")
        labels = [
            np.asarray(as_dict(reader.read(index, 0, index)).get("targets", ())).tolist() for index in range(size)
        ]
    try:
        return np.asarray(labels).reshape(size)
    except ValueError:
        raise ConfigError("training.sampling: balanced needs one class a sample, as `targets`. Use weighted.") from None
