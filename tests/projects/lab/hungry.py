"""A model whose passes need much memory, backends that limit it, and parts that remember each call."""

import random
import resource

import psutil
import torch
from torch import nn
from torch.utils.data import Dataset

from framework import DatasetBuilder
from framework.distributed.backends.ddp import DDP
from framework.distributed.backends.fsdp import FSDP
from framework.distributed.backends.single import Single
from framework.distributed.environment import read_topology


class Rows(Dataset):
    """Sample 7 is `longest` times as long as the others. It counts its readings, and they enter the samples."""

    def __init__(self, size, longest, tells_lengths, counts):
        self.size, self.longest, self.counts, self.readings = size, longest, counts, 0
        self.noise = random.Random(0)
        if tells_lengths:
            self.lengths = [longest if index == 7 else 1 for index in range(size)]

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.readings += 1
        values = torch.randn(self.longest if index == 7 else 1, 8, generator=torch.Generator().manual_seed(index))
        drift = self.readings / 100 + self.noise.random() if self.counts else 0
        return {"id": index, "x": values + drift, "targets": index % 3}


class Sequences(DatasetBuilder):
    def __init__(self, size=32, longest=1, longest_in_val=1, tells_lengths=False, counts=False):
        self.sizes, self.longest = {"train": size, "val": 8}, {"train": longest, "val": longest_in_val}
        self.options = tells_lengths, counts

    def load(self, split):
        return Rows(self.sizes[split], self.longest[split], *self.options) if split in self.sizes else None

    def collate(self, items):
        padded = nn.utils.rnn.pad_sequence([item["x"] for item in items], batch_first=True)
        return {"x": padded} | {name: torch.tensor([item[name] for item in items]) for name in ("id", "targets")}

    def info(self):
        return {"num_classes": 3}


class Hungry(nn.Module):
    """At the default `width`, a pass takes 12 MB for each position of each sample."""

    def __init__(self, width=2**16, dropout=0.0, norm=False, habit=None, ballast=0):
        super().__init__()
        self.body, self.head = nn.Linear(8, 16, bias=False), nn.Linear(16, 3)
        self.noise = nn.Sequential(*[nn.BatchNorm1d(16)] * bool(norm), nn.Dropout(dropout))
        if norm == "spatial":  # It gets four values a channel from one sample, as after a convolution.
            self.noise = nn.Sequential(nn.Unflatten(1, (4, 4)), nn.BatchNorm1d(4), nn.Flatten())
        self.width, self.habit = width, habit
        if habit == "too large":
            raise torch.OutOfMemoryError("CUDA out of memory.")
        if ballast:
            self.ballast = nn.Parameter(torch.zeros(ballast))

    def forward(self, batch):
        features = self.body(batch["x"])
        if self.habit == "small second GPU" and read_topology().rank == 1 and len(features) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        if self.habit == "fails on one worker" and read_topology().rank == 1:
            raise ValueError("This worker lacks a file.")
        if self.habit == "needs distinct samples" and len(set(batch["id"].tolist())) < len(features):
            raise ValueError("The batch has no negatives.")
        if self.habit == "fails backward" and features.requires_grad and len(set(batch["id"].tolist())) < len(features):
            features.register_hook(lambda _: 1 / 0)
        features = (features[..., None] * torch.linspace(0, 1, self.width)).tanh().mean(3).sum(1)
        if self.habit == "draws":
            features = nn.functional.dropout(features, 0.5, self.training)
        if self.habit == "centres":
            features = features - features.mean(0)
        scores = self.head(self.noise(features))
        if self.habit in ("centres", "logs"):  # The first would hide a loss that does not add up, the second fake one.
            return {"scores": scores, "log": {"told": 1e9 if self.habit == "centres" else len(scores)}}
        return scores


class Remembering(Hungry):
    def __init__(self):
        super().__init__(width=2, dropout=0.2, norm=True)
        self.shift, self.teacher = nn.Parameter(torch.zeros(8)), nn.Parameter(torch.zeros(8), requires_grad=False)
        self.calls, self.sizes, self.generator = 0, [], torch.Generator().manual_seed(0)
        self.bank = torch.zeros(50_000)  # It has a place for each sample, as in temporal ensembling.

    def forward(self, batch):
        if self.training:
            if not self.calls:  # As ActNorm starts from its first batch.
                self.shift.data.copy_(batch["x"].mean((0, 1)))
            self.teacher.data = 0.5 * self.teacher.data + batch["x"].mean((0, 1))
            self.calls += 1
            self.sizes.append(len(batch["x"]))
            extra = self.calls / 10 + sum(self.sizes) / 100 + torch.rand((), generator=self.generator)
            self.bank[batch["id"]] += 1
            batch = {"x": batch["x"] + extra + self.bank.sum() / 100}
        return super().forward({"x": batch["x"] - self.shift + self.teacher})


class InBatch(nn.Module):
    """Each sample has to pick itself out of the batch."""

    def forward(self, output, batch):
        scores = output["scores"]
        return nn.functional.cross_entropy(scores @ scores.T, torch.arange(len(scores)), reduction="sum")


class ShardsLater(Single):
    """To `auto` it looks like DeepSpeed, which needs less memory in training than in a trial."""

    shards_optimizer = True


def _limited(backend):
    class Limited(backend):
        """Leaves the process `room_mb` more of address space, as `ulimit -v` does."""

        def __init__(self, room_mb, **options):
            super().__init__(**options)
            self.room_mb = room_mb

        def wrap(self, train_module, materialise):
            wrapped, before = super().wrap(train_module, materialise), resource.getrlimit(resource.RLIMIT_AS)
            self._undoing.callback(resource.setrlimit, resource.RLIMIT_AS, before)
            limit = psutil.Process().memory_info().vms + self.room_mb * 2**20
            resource.setrlimit(resource.RLIMIT_AS, (limit, before[1]))
            return wrapped

    return Limited


LimitedSingle, LimitedDDP, LimitedFSDP = map(_limited, (Single, DDP, FSDP))
