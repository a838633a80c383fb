"""The things that people put in models, optimizers and datasets. Each takes six numbers, and gives three scores."""

import functools
import json
import sqlite3
import zipfile
from pathlib import Path

import numpy as np
import torch
from lab import faults
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset

MODELS = {}


def kind(function):
    MODELS[function.__name__.lower()] = function
    return function


def model(name):
    """With the same first weights wherever it is built."""
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return MODELS[name]()


def around(*middle, first=None):
    return nn.Sequential(first or nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def channels(layer):
    return around(nn.Unflatten(1, (2, 4)), layer, nn.Flatten())


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).T


def symmetric():
    return parametrize.register_parametrization(nn.Linear(8, 8), "weight", Symmetric())


def frozen_backbone():
    backbone = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
    return around(first=backbone.requires_grad_(False).eval())


MODELS |= {
    "linear": around,
    "no_biases": lambda: nn.Sequential(nn.Linear(6, 8, bias=False), nn.Tanh(), nn.Linear(8, 3, bias=False)),
    "weight_norm": lambda: around(parametrizations.weight_norm(nn.Linear(8, 8))),
    "spectral_norm": lambda: around(parametrizations.spectral_norm(nn.Linear(8, 8))),
    "orthogonal": lambda: around(parametrizations.orthogonal(nn.Linear(8, 8))),
    "own_parametrization": lambda: around(symmetric()),
    "old_weight_norm": lambda: around(nn.utils.weight_norm(nn.Linear(8, 8))),
    "old_spectral_norm": lambda: around(nn.utils.spectral_norm(nn.Linear(8, 8))),
    "pruned": lambda: around(prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.5)),
    "batch_norm": lambda: around(nn.BatchNorm1d(8)),
    "cumulative_batch_norm": lambda: around(nn.BatchNorm1d(8, momentum=None, affine=False)),
    "layer_norm": lambda: around(nn.LayerNorm(8)),
    "rms_norm": lambda: around(nn.RMSNorm(8)),
    "group_norm": lambda: channels(nn.GroupNorm(1, 2)),
    "instance_norm": lambda: channels(nn.InstanceNorm1d(2, affine=True)),
    "local_response_norm": lambda: channels(nn.LocalResponseNorm(2)),
    "convolution": lambda: around(nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 2, 3, padding=1), nn.Flatten()),
    "attention": lambda: channels(nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)),
    "lazy": lambda: around(first=nn.LazyLinear(8)),
    "lazy_batch_norm": lambda: around(nn.LazyBatchNorm1d()),
    "frozen": lambda: around(nn.Linear(8, 8).requires_grad_(False)),
    "frozen_backbone": frozen_backbone,
    "batch_norm_in_eval": lambda: around(nn.BatchNorm1d(8).eval()),
    "dropout_in_eval": lambda: around(nn.Dropout(0.5).eval()),
    "one_layer_twice": lambda: around(*[nn.Linear(8, 8)] * 2),
}


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.last(self.middle(self.first(x).tanh(), x))


@kind
class Tied(Base):
    def __init__(self):
        super().__init__()
        self.words, self.output = nn.Embedding(8, 8), nn.Linear(8, 8, bias=False)
        self.output.weight = self.words.weight

    def middle(self, hidden, x):
        return self.output(hidden + self.words(x.argmax(1))).tanh()


class Looked(Base):
    def __init__(self, **options):
        super().__init__()
        self.words = nn.Embedding(6, 8, **options)

    def middle(self, hidden, x):
        return hidden + self.words(x.argmax(1))


MODELS["sparse"] = functools.partial(Looked, sparse=True)
MODELS["padding_row"] = functools.partial(Looked, padding_idx=0)
MODELS["max_norm"] = functools.partial(Looked, max_norm=1.0)


@kind
class Scalar(Base):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(1.5))

    def middle(self, hidden, x):
        return hidden * self.scale


@kind
class Unused(Base):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(8, 8)

    def middle(self, hidden, x):
        return hidden


class InType(Base):
    def __init__(self, dtype, trains):
        super().__init__()
        self.inner = nn.Linear(8, 8).to(dtype).requires_grad_(trains)

    def middle(self, hidden, x):
        return self.inner(hidden.to(self.inner.weight.dtype)).float()


MODELS["frozen_bfloat16"] = functools.partial(InType, torch.bfloat16, False)
MODELS["bfloat16"] = functools.partial(InType, torch.bfloat16, True)
MODELS["float64"] = functools.partial(InType, torch.float64, True)


@kind
class Complex(Base):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(5, dtype=torch.complex64))

    def middle(self, hidden, x):
        return torch.fft.irfft(torch.fft.rfft(hidden) * self.filter)


@kind
class Quantised(Base):
    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.randint(-127, 127, (8, 8), dtype=torch.int8), requires_grad=False)

    def middle(self, hidden, x):
        return hidden @ self.codes.float() / 200


@kind
class Buffers(Base):
    """A counter, an order, a mask of -inf, and one that is not saved."""

    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("order", torch.randperm(8))
        self.register_buffer("mask", torch.tensor([0.0] * 7 + [-torch.inf]))
        self.register_buffer("signs", torch.arange(8) % 2 == 0, persistent=False)

    def middle(self, hidden, x):
        self.steps += self.training
        return (hidden[:, self.order] + self.mask + self.signs).softmax(1) * (1 + self.steps)


@kind
class Graph(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("edges", torch.eye(8).roll(1, 0).to_sparse())

    def middle(self, hidden, x):
        return torch.sparse.mm(self.edges, hidden.T).T


@kind
class Recurrent(Base):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 8, batch_first=True)

    def middle(self, hidden, x):
        return self.lstm(hidden[..., None])[0][:, -1]


@kind
class Recomputed(Base):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(8, 8)

    def middle(self, hidden, x):
        return checkpoint(self.inner, hidden, use_reentrant=False)


@kind
class Counting(Base):
    """State that is no tensor."""

    steps = 0

    def middle(self, hidden, x):
        self.steps += self.training
        return hidden * (1 + self.steps / 10)

    def get_extra_state(self):
        return {"steps": self.steps}

    def set_extra_state(self, state):
        self.steps = state["steps"]


@kind
class Switching(Base):
    """Its train() sets more than the flag, as that of an adapter which merges its weights does."""

    gain = 1.0

    def train(self, mode=True):
        self.gain = 1.0 if mode else 2.0
        return super().train(mode)

    def middle(self, hidden, x):
        return hidden * self.gain


class TwoModes(torch.optim.Optimizer):
    """Schedule-free: gradients are taken between the mean of the iterates and the newest. The mean is the result."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "steps": 0, "share": None})

    def train(self):
        self._place(0.5)

    def eval(self):
        self._place(0.0)

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            assert group["share"] == 0.5, "train() has not been called"
            group["steps"] += 1
            for p in group["params"]:
                state = self.state[p] = self.state[p] or {"newest": p.clone(), "mean": p.clone()}
                state["mean"].lerp_(state["newest"].sub_(p.grad, alpha=group["lr"]), 1 / group["steps"])
        self.train()

    @torch.no_grad()
    def _place(self, share):
        for group in self.param_groups:
            group["share"] = share
            for p in (p for p in group["params"] if self.state.get(p)):
                p.copy_(self.state[p]["mean"].lerp(self.state[p]["newest"], share))


def slowly(step):
    return 1 / (1 + step / 10)


def points(size=20, seed=0):
    inputs = torch.randn(size, 6, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs[:, :3].argmax(1)


def write_files(folder):
    """The same points in each kind of file. Rows are wide, so that a file's buffer holds few."""
    folder, rows = Path(folder), [json.dumps([x.tolist(), int(y)]) for x, y in zip(*points(), strict=True)]
    (folder / "rows.txt").write_text("".join(row.ljust(9_999) + "\n" for row in rows))
    np.save(folder / "rows.npy", points()[0].numpy())
    with zipfile.ZipFile(folder / "rows.zip", "w") as archive:
        for number, row in enumerate(rows):
            archive.writestr(str(number), row.ljust(9_999))
    with sqlite3.connect(folder / "rows.db") as database:
        database.execute("create table rows (row)")
        database.executemany("insert into rows values (?)", [[row] for row in rows])
    database.close()


class Rows(Dataset):
    def __init__(self, folder):
        self.folder = Path(folder)

    def __len__(self):
        return 20

    def __getitem__(self, index):
        x, y = json.loads(self.row(index))
        return torch.tensor(x), y


class OpenFile(Rows):
    def __init__(self, folder):
        self.file = (Path(folder) / "rows.txt").open("rb")

    def row(self, index):
        self.file.seek(10_000 * index)
        return self.file.readline()

    def __del__(self):
        self.file and self.file.close()


class LazyFile(OpenFile):
    def __init__(self, folder):
        self.folder, self.file = Path(folder), None

    def row(self, index):
        self.file = self.file or (self.folder / "rows.txt").open("rb")
        return super().row(index)


class Archive(Rows):
    def __init__(self, folder):
        self.archive = zipfile.ZipFile(Path(folder) / "rows.zip")

    def row(self, index):
        return self.archive.read(str(index))


class Database(Rows):
    connection = None

    def row(self, index):
        self.connection = self.connection or sqlite3.connect(self.folder / "rows.db")
        return self.connection.execute("select row from rows where rowid = ?", [index + 1]).fetchone()[0]


class Mapped(Rows):
    def __init__(self, folder):
        self.inputs = np.load(Path(folder) / "rows.npy", mmap_mode="r")

    def __getitem__(self, index):
        return np.array(self.inputs[index]), self.inputs[index, :3].argmax()


class ByEpoch(Rows):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        x, y = (values[index] for values in points())
        return x * (1 + self.epoch), y


class Stream(IterableDataset):
    def __init__(self, folder):
        self.path = Path(folder) / "rows.txt"

    def __iter__(self):
        with self.path.open() as file:
            yield from ((torch.tensor(x), y) for x, y in map(json.loads, file))


DATASETS = {
    "tensors": lambda folder: TensorDataset(*points()),
    "list": lambda folder: list(zip(*points(), strict=True)),
    "joined": lambda folder: ConcatDataset([Subset(LazyFile(folder), range(5, 20)), TensorDataset(*points(5, 2))]),
    **{kind.__name__.lower(): kind for kind in (OpenFile, LazyFile, Archive, Database, Mapped, ByEpoch, Stream)},
}


def dataset(name, folder):
    return DATASETS[name](folder)


def held_out():
    return TensorDataset(*points(10, seed=1))


class Stop:
    may_stop = False

    def after_update(self, run):
        faults.strike("train", run.update)
