"""An update's losses over all ranks, known to each. A survivor has no other way to the losses of a rank that died."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from framework.distributed.backends.base import Backend
from framework.distributed.fixed_order import FixedOrder
from framework.step.loss_log import LossTotals

_SUM, _COUNT = "sum ", "count "


class LossTally:
    """The losses' sums and counts travel with the gradients, as fp32.

    A model may report a loss for some micro-batches only, so the ranks first agree on a place for each key.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # Each key's value lies here. The next number says whether a rank had the key.
        self._places: dict[str, int] = {}
        self._calls: list[dict[str, float]] = []

    def finish_backward(self, sums: Sequence[Mapping[str, Any]], counts: Sequence[Mapping[str, Any]]) -> None:
        """`counts` has an entry for each real micro-batch. `sums` ends with the fillers'."""
        backend, own = self._backend, _total(sums[: len(counts)], _SUM) | _total(counts, _COUNT)
        unplaced = {key: value for key, value in own.items() if key not in self._places}
        numbers = [float(bool(unplaced))]
        for key in self._places:
            numbers += (own[key], 1.0) if key in own else (0.0, 0.0)
        backend.loss_tally = numbers
        backend.finish_backward()  # On a GPU, reading the sums makes the host wait until the gradients' are whole too.
        summed = backend.loss_tally
        totals = {key: summed[place] for key, place in self._places.items() if summed[place + 1]}
        self._calls.append(totals | self._place(unplaced) if summed[0] else totals)

    def keep_first_call(self) -> None:
        del self._calls[1:]

    def add_to(self, totals: LossTotals) -> None:
        """Add the update's losses to `totals`, once the update is complete."""
        for call in self._calls:
            totals.add(_of_kind(call, _SUM), _of_kind(call, _COUNT))
        self._calls.clear()

    def _place(self, unplaced: dict[str, float]) -> dict[str, float]:
        """Sum new keys through the coordinator. Those that find no room take this way in every update."""
        coordinator = self._backend.world.coordinator
        totals = coordinator.deal("new losses", unplaced, lambda everyone: [_total(everyone)] * len(everyone))
        places = range(1 + 2 * len(self._places), self._backend.loss_tally_size - 1, 2)
        self._places.update(zip(totals, places, strict=False))
        return totals


class OrderedTally(LossTally):
    """Under a fixed order, each rank learns each micro-batch's losses, and adds them up as `LossLog` does."""

    def __init__(self, order: FixedOrder) -> None:
        super().__init__(order.backend)
        self._order = order
        self._keys: list[str] = []

    def finish_backward(self, sums: Sequence[Mapping[str, Any]], counts: Sequence[Mapping[str, Any]]) -> None:
        own = [_total([its], _SUM) | _total([count], _COUNT) for its, count in zip(sums, counts, strict=False)]
        rows = self._exchange(own)
        if any(row[0] for row in rows):
            keys = [key for values in own for key in values]
            self._keys += self._backend.world.coordinator.deal("new losses", keys, self._new_keys)
            rows = self._exchange(own)
        for row in rows:
            found = zip(self._keys, row[1::2], row[2::2], strict=True)
            self._calls.append({key: value for key, value, is_present in found if is_present})

    def keep_first_call(self) -> None:
        del self._calls[self._order.leaves :]

    def add_to(self, totals: LossTotals) -> None:
        leaves = self._order.leaves
        self._calls = [row for number in range(leaves) for row in self._calls[number::leaves]]
        super().add_to(totals)

    def _exchange(self, own: list[dict[str, float]]) -> list[list[float]]:
        """A row says whether its micro-batch has a new key, and then gives each key's value and whether it has one."""
        like = torch.empty(1 + 2 * len(self._keys), dtype=torch.float64, device=self._backend.world.device)
        rows = []
        for values in own:
            pairs = [number for key in self._keys for number in (values.get(key, 0.0), key in values)]
            rows.append(like.new_tensor([bool(values.keys() - self._keys), *pairs]))
        return self._order.table(rows, like).tolist()

    def _new_keys(self, everyone: list[list[str]]) -> list[list[str]]:
        keys = dict.fromkeys(key for theirs in everyone for key in theirs if key not in self._keys)
        return [list(keys)] * len(everyone)


def _total(mappings: Iterable[Mapping[str, Any]], kind: str = "") -> dict[str, float]:
    totals: dict[str, float] = {}
    for mapping in mappings:
        for key, value in mapping.items():
            totals[kind + key] = totals.get(kind + key, 0.0) + float(value)
    return totals


def _of_kind(totals: Mapping[str, float], kind: str) -> dict[str, float]:
    return {key.removeprefix(kind): value for key, value in totals.items() if key.startswith(kind)}
