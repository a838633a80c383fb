"""The speed benchmark's workloads, as a user's project."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from workloads.speed import WORKLOADS, Clock, build_model

import framework


class Data(framework.DatasetBuilder):
    def __init__(self, workload: str) -> None:
        self._workload = WORKLOADS[workload]

    def load(self, split: str) -> Any:
        if split != "train":
            return None
        if self._workload.items:
            return self._workload.dataset()
        return framework.InMemory(dict(zip(("inputs", "targets"), self._workload.tensors(), strict=True)))


class Model(nn.Module):
    graph_safe = channels_last = True

    def __init__(self, workload: str) -> None:
        super().__init__()
        self.network = build_model(WORKLOADS[workload])

    def forward(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        return {"scores": self.network(batch["inputs"])}


class Timer:
    may_stop = False

    def __init__(self, workload: str) -> None:
        self._clock = Clock(WORKLOADS[workload])

    def on_start(self, run: framework.RunState) -> None:
        import torch.distributed.checkpoint  # noqa: F401  Imports are not to count as the run's memory.

        self._clock.begin(run.model)

    def after_update(self, run: framework.RunState) -> None:
        self._clock.tick()

    def on_end(self, run: framework.RunState) -> None:
        self._clock.finish(run.model.network, run.rank)
