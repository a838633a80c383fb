"""An update's losses over all ranks, known to each. A survivor has no other way to the losses of a rank that died."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from framework.distributed.backends.base import Backend
from framework.step.loss_log import LossTotals


class LossTally:
    """They travel with the gradients, as fp32."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._calls: list[tuple[list[str], list[str], list[float]]] = []

    def finish_backward(
        self, sums: Sequence[Mapping[str, Any]], counts: Sequence[Mapping[str, Any]], names: Collection[str]
    ) -> None:
        """`counts` has an entry for each real micro-batch. `sums` has the fillers' too, so each rank knows the keys."""
        backend, keys, real = self._backend, list(sums[0]), sums[: len(counts)]
        numbers = [sum([float(own[name]) for own in counts]) for name in names]
        numbers += [sum([own[key].item() for own in real if key in own]) for key in keys]
        backend._tally = numbers[: backend._tally_size]
        backend.finish_backward()  # On a GPU, reading the sums makes the host wait until the gradients' are whole too.
        self._calls.append((list(names), keys, backend._tally))

    def add_to(self, totals: LossTotals) -> None:
        """Once the update is complete."""
        for names, keys, numbers in self._calls:
            totals.add(dict(zip(keys, numbers[len(names) :], strict=False)), dict(zip(names, numbers, strict=False)))
        self._calls.clear()
