"""The models and data that every contender of the speed benchmark trains, and the clock that times them all."""

import json
import os
import random
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

CLASSES = 10


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, CLASSES))


def wide() -> nn.Module:
    hidden = [layer for _ in range(6) for layer in (nn.Linear(2048, 2048), nn.ReLU())]
    return nn.Sequential(nn.Linear(64, 2048), *hidden, nn.Linear(2048, CLASSES))


def convnet() -> nn.Module:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*stage(1, 32), *stage(32, 64), nn.Flatten(), nn.Linear(64 * 49, CLASSES))


def resnet18() -> nn.Module:
    import torchvision

    network = torchvision.models.resnet18(num_classes=CLASSES)
    network.conv1, network.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return network


class Bert(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        import transformers

        self.network = transformers.BertForSequenceClassification(transformers.BertConfig(num_labels=CLASSES))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.network(tokens).logits


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    shape: tuple[int, ...]  # Of one sample; () for 128 tokens.
    batch_size: int  # Over all ranks.
    warm_up: int
    timed: int
    rate: float = 1e-4
    items: str | None = None  # Lockstep too reads sample by sample: "plain", or "noisy" from all three generators.
    ranks: int = 1
    device: str = "cpu"

    def tensors(self, split: str = "train") -> tuple[Tensor, Tensor]:
        """Each class has a pattern under the noise, so there is something to learn."""
        size = self.batch_size * 100 if split == "train" else 512
        patterns, noise = torch.Generator().manual_seed(0), torch.Generator().manual_seed(len(split))
        targets = torch.randint(CLASSES, (size,), generator=noise)
        if not self.shape:
            return torch.cat([targets[:, None], torch.randint(30522, (size, 127), generator=noise)], 1), targets
        inputs = torch.randn(size, *self.shape, generator=noise)
        return inputs.add_(torch.randn(CLASSES, *self.shape, generator=patterns)[targets], alpha=0.3), targets

    def dataset(self) -> Dataset[Any]:
        return Items(*self.tensors(), self.items == "noisy") if self.items else TensorDataset(*self.tensors())


WORKLOADS = {
    "mlp": Workload(mlp, (64,), 64, 100, 3000),
    "mlp-items": Workload(mlp, (64,), 64, 100, 2000, items="plain"),
    "mlp-noisy-items": Workload(mlp, (64,), 64, 100, 1500, items="noisy"),
    "mlp-two-ranks": Workload(mlp, (64,), 128, 100, 1500, ranks=2),
    "convnet": Workload(convnet, (1, 28, 28), 128, 5, 40, rate=1e-3),
    "wide": Workload(wide, (64,), 64, 2, 20, rate=3e-4),
    "gpu-convnet": Workload(convnet, (1, 28, 28), 128, 30, 1000, device="cuda"),
    "gpu-resnet18": Workload(resnet18, (3, 32, 32), 256, 30, 300, device="cuda"),
    "gpu-bert": Workload(Bert, (), 32, 30, 150, rate=1e-5, device="cuda"),
}


class Items(Dataset[dict[str, Tensor]]):
    def __init__(self, inputs: Tensor, targets: Tensor, noisy: bool) -> None:
        self.inputs, self.labels, self.noisy = inputs, targets, noisy

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        inputs = self.inputs[index]
        if self.noisy:
            inputs = inputs.add(torch.randn(64), alpha=0.1 * random.random() * np.random.rand())
        return {"inputs": inputs, "targets": self.labels[index]}


def pair(batch: Any) -> tuple[Tensor, Tensor]:
    return (batch["inputs"], batch["targets"]) if isinstance(batch, Mapping) else tuple(batch)


class Clock:
    """The driver's variables say how many updates to time, and where rank 0's figures go."""

    def __init__(self, workload: Workload) -> None:
        self._workload, self._updates, self._times = workload, 0, {}
        self._warm_up, self.last = json.loads(os.environ["SPEED_UPDATES"])

    def begin(self, model: nn.Module) -> None:
        """With the imports done, and the data and model in memory. The model is counted in again."""
        weights = sum(tensor.nbytes for tensor in model.state_dict().values())
        if self._workload.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            self._floor = torch.cuda.memory_allocated() - weights
        else:
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
            self._floor = _peak_resident() - weights

    def tick(self) -> None:
        self._updates += 1
        if self._updates in (1, self._warm_up, self.last):
            if self._workload.device == "cuda":
                torch.cuda.synchronize()
            self._times[self._updates] = np.array([time.time(), time.process_time()])

    def finish(self, model: nn.Module, rank: int) -> None:
        peak = torch.cuda.max_memory_allocated() if self._workload.device == "cuda" else _peak_resident()
        inputs, targets = self._workload.tensors("held out")
        with torch.no_grad():
            scores = model.to(self._workload.device).eval()(inputs.to(self._workload.device))
        ms, cpu_ms = (self._times[self.last] - self._times[self._warm_up]) / (self.last - self._warm_up) * 1e3
        figures = {
            "ms": ms,
            "cpu_ms": cpu_ms,
            "first_update_at": self._times[1][0],
            "megabytes": (peak - self._floor) / 2**20,
            "loss": float(nn.functional.cross_entropy(scores.float().cpu(), targets)),
        }
        if rank == 0:
            Path(os.environ["SPEED_FIGURES"]).write_text(json.dumps(figures))


def _peak_resident() -> int:
    """Without the libraries' code, which is read in as it is first run."""
    kilobytes = dict(re.findall(r"(\w+):\s*(\d+) kB", Path("/proc/self/status").read_text()))
    return 1024 * (int(kilobytes["VmHWM"]) - int(kilobytes["RssFile"]))


def build_model(workload: Workload) -> nn.Module:
    torch.manual_seed(0)
    return workload.model()
