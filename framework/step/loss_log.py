"""Losses wait on the device until they are logged or saved; then they are checked and added up."""

import math
import socket
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from framework.data.loading.batches import as_list
from framework.distributed.backends.base import Backend
from framework.errors import Failure, RunFailed, abridge
from framework.step.logged import is_logged
from framework.step.train_module import loss_name
from framework.utils.devices import fetch

MAX_PENDING_UPDATES = 500


class MicroBatchLoss(NamedTuple):
    update: int
    number: int
    ids: Any
    sums: dict[str, Any]
    counts: dict[str, Any]


@dataclass
class LossTotals:
    sums: dict[str, float] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)

    def add(self, sums: Mapping[str, float], counts: Mapping[str, float]) -> None:
        for totals, values in ((self.sums, sums), (self.counts, counts)):
            for name, value in values.items():
                totals[name] = totals.get(name, 0.0) + value

    def means(self, weights: Mapping[str, float]) -> dict[str, float]:
        """`loss`, and if there are several, each of its parts without its weight."""
        losses = sorted(item for item in self.sums.items() if not is_logged(item[0]))
        if not losses:
            return {}
        parts = {key: total / (self.counts[loss_name(key)] or math.inf) for key, total in losses}
        loss = sum(weights.get(loss_name(key), 0.0) * value for key, value in parts.items())
        return {"loss": loss} | ({f"loss/{key}": value for key, value in parts.items()} if len(parts) > 1 else {})


def to_floats(mappings: Iterable[dict[str, Any]]) -> None:
    """Replace the tensors in these dicts by numbers, with one wait for the device."""
    slots = [(mapping, key) for mapping in mappings for key, value in mapping.items() if torch.is_tensor(value)]
    kinds: dict[tuple[torch.device, torch.dtype], list[tuple[dict[str, Any], str]]] = {}
    for mapping, key in slots:
        kinds.setdefault((mapping[key].device, mapping[key].dtype), []).append((mapping, key))
    stacked = fetch([torch.stack([mapping[key].reshape(()) for mapping, key in own]) for own in kinds.values()])
    for own, numbers in zip(kinds.values(), stacked, strict=True):
        for (mapping, key), number in zip(own, numbers.double().tolist(), strict=True):
            mapping[key] = number


class LossLog:
    """The totals since the last log line. Rank 0 adds micro-batches in a fixed order, so a pause changes no digit."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._pending: list[MicroBatchLoss] = []
        self._pending_updates = 0
        self.window = LossTotals()

    def add(self, losses: list[MicroBatchLoss]) -> None:
        self._pending += losses
        self._pending_updates += 1
        if self._pending_updates >= MAX_PENDING_UPDATES:
            self.settle()

    def start_window(self) -> None:
        self.window = LossTotals()

    def settle(self) -> None:
        """Every rank calls this. Rank 0 raises for the earliest loss that is not finite."""
        if not self._pending_updates:
            return
        pending, self._pending, self._pending_updates = self._pending, [], 0
        to_floats(mapping for loss in pending for mapping in (loss.sums, loss.counts))
        report = [loss._replace(ids=as_list(loss.ids) if bad_loss(loss.sums) else []) for loss in pending]
        reports = self._backend.gather((self._backend.world.rank, socket.gethostname(), report))
        everyone = [(loss, rank, host) for rank, host, losses in reports for loss in losses]
        for loss, rank, host in sorted(everyone, key=lambda item: (item[0].update, item[0].number)):
            if name := bad_loss(loss.sums):
                message = (
                    f"the loss '{name}' is {loss.sums[name]} on the samples with ids {abridge(loss.ids, 64)}.\n"
                    "Check those samples, lower the learning rate, or set training.clip_norm."
                )
                raise RunFailed(Failure("error", rank, host, loss.update, message))
            self.window.add(loss.sums, loss.counts)


def bad_loss(sums: Mapping[str, float]) -> str | None:
    """The name of a loss that is not finite. A logged value may be anything, since it trains nothing."""
    return next((name for name, value in sums.items() if not math.isfinite(value) and not is_logged(name)), None)
