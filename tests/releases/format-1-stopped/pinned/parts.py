"""A user's project, written against the first release. Its stored runs hold a digest of this file."""

import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset

import framework

KEYS = {}  # Place -> the first seeds that torch's generator had there.


def note(place):
    seen = KEYS.setdefault(place, [])
    if len(seen) < 12:
        seen.append(torch.initial_seed())


def point(index):
    x = torch.arange(4.0).add(index).mul(index + 1).sin()
    return {"id": index, "x": x, "targets": int(x[:3].argmax())}


def noisy(item):
    return item | {"x": item["x"] + 0.1 * torch.randn(4)}


class Items(Dataset):
    def __init__(self, size):
        self.weights = [1 + index % 3 for index in range(size)]

    def __len__(self):
        return len(self.weights)

    def __getitem__(self, index):
        note("item")
        return noisy(point(index))


class Stream(IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        note("stream opened")
        return map(self._read, range(self.size))

    def _read(self, index):
        note("stream item")
        return point(index)

    def process(self, item):
        note("stream item processed")
        return noisy(item)


def jitter(batch, draws):
    note("batch")
    return batch | {"x": batch["x"] + 0.1 * draws.uniform(4)}


def in_memory(size):
    return framework.InMemory({key: [point(index)[key] for index in range(size)] for key in point(0)}, jitter)


class Points(framework.DatasetBuilder):
    def __init__(self, kind: str = "items", size: int = 20):
        note("dataset")
        self.kind, self.size = {"items": Items, "stream": Stream, "in memory": in_memory}[kind], size

    def load(self, split):
        note("load")
        return self.kind(self.size)

    def info(self):
        return {"num_classes": 3}


class Linear(nn.Linear):
    def reset_parameters(self):
        note("init")
        super().reset_parameters()


class Net(nn.Module):
    def __init__(self, num_classes: int):
        super().__init__()
        self.body, self.head = nn.Sequential(Linear(4, 6), nn.Tanh(), nn.Dropout(0.2)), Linear(6, num_classes)

    def forward(self, batch):
        note("forward" if self.training else "evaluate")
        return {"scores": self.head(self.body(batch["x"]))}


class Watcher:
    def __init__(self):
        self.ids = []

    def on_start(self, run):
        note("start")

    def before_step(self, run):
        note("step")

    def after_update(self, run):
        self.ids += [int(number) for batch in run.batches for number in batch["id"]]
        KEYS["ids"] = self.ids

    def after_evaluation(self, run, split, values):
        note("evaluated")

    def state_dict(self):
        return {"ids": self.ids}

    def load_state_dict(self, state):
        self.ids = state["ids"]
