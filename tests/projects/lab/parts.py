"""Small datasets, models, losses and callbacks, each awkward in one way."""

import itertools
import os
import random
import time
from pathlib import Path

import numpy as np
import torch
from lab.faults import record, strike
from torch import nn
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import framework
from framework.distributed.environment import read_topology


def points(split, size, classes):
    generator = torch.Generator().manual_seed(len(split) + size)
    inputs = torch.randn(size, 8, generator=generator)
    return inputs, (inputs[:, :classes] + 0.5 * torch.randn(size, classes, generator=generator)).argmax(1)


class Samples(Dataset):
    def __init__(self, inputs, targets, noise, flaw):
        self.inputs, self.labels, self.noise, self.flaw = inputs, targets, noise, flaw
        if flaw == "weighted":
            self.weights = [{3: 1, 4: 9}.get(index, 0) for index in range(len(inputs))]

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        noise = torch.randn(8) + torch.from_numpy(np.random.randn(8)).float() + random.random()
        if self.flaw == "unseeded":
            noise += np.random.default_rng().random()
        if self.flaw == "unreadable" and index == 50:
            raise framework.DataError("sample-50.jpg is cut short")
        item = {"id": index, "x": self.inputs[index] + self.noise * noise}
        if self.flaw == "words":
            item["words"] = f"sample {index}"
        if self.flaw == "poison" and index == 33:
            item["x"] = item["x"] * torch.nan
        return item if self.labels is None else item | {"targets": self.labels[index]}


class Points(framework.DatasetBuilder):
    def __init__(
        self,
        size: int = 101,
        val_size: int = 101,
        test_size: int = 81,
        classes: int = 3,
        noise: float = 0.1,
        flaw: str | None = None,
    ):
        self.sizes = {"train": size, "val": val_size, "test": test_size}
        self.classes, self.noise, self.flaw = classes, noise, flaw

    def prepare_data(self):
        record("prepare began")
        strike("prepare")
        self.prepared_here = True
        record("prepare ended")

    def load(self, split):
        assert not hasattr(self, "prepared_here")
        record("load", split=split)
        inputs, targets = points(split, self.sizes[split], self.classes)
        if split != "train":  # Sorted by label, so that a micro-batch or a rank can hold a single class.
            inputs, targets = inputs[targets.argsort(stable=True)], targets.sort().values
        if self.flaw == "shorter on rank 1" and read_topology().rank == 1:
            inputs = inputs[:-1]
        unlabelled = self.flaw == "unlabelled" and split == "test"
        training = split == "train"
        return Samples(inputs, None if unlabelled else targets, self.noise * training, training and self.flaw)

    def info(self):
        return {"num_classes": self.classes}


class Cached(Points):
    """Prepares a file that jobs share, slowly, unless it is there. `note` is any text."""

    def __init__(self, data_dir: str, note: str = ""):
        super().__init__()
        self.file, self.note = Path(data_dir) / "prepared", note

    def prepare_data(self):
        record("note", text=self.note)
        if not self.file.exists():
            record("really prepared")
            time.sleep(1)
            self.file.touch()


class Listing(framework.DatasetBuilder):
    """Reads a folder by a relative path. Unsorted, it lists the files in another order on each rank."""

    def __init__(self, root: str, unsorted: bool = False):
        self.root, self.unsorted = root, unsorted

    def load(self, split):
        files = sorted(Path(self.root).iterdir(), reverse=self.unsorted and read_topology().rank == 1)
        return [
            {"id": int(f.name), "x": torch.full([8], float(f.read_text())), "targets": int(f.name) % 3} for f in files
        ]

    def info(self):
        return {"num_classes": 3}


class Archive(framework.DatasetBuilder):
    def __init__(self, data_dir: str, url: str, checksum: str):
        self.folder, self.url, self.checksum = Path(data_dir), url, checksum

    def prepare_data(self):
        framework.download(self.url, self.folder, self.checksum, extract=True)

    def load(self, split):
        return Listing(self.folder / "numbers").load(split)

    def info(self):
        return {"num_classes": 3}


class Net(nn.Module):
    def __init__(
        self, num_classes: int, dropout: float = 0.25, norm: bool = False, flaw: str | None = None, ballast: int = 0
    ):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16), *[nn.BatchNorm1d(16)] * norm, nn.Tanh(), nn.Dropout(dropout))
        self.head = nn.Linear(16, num_classes)
        self.flaw, self.passes = flaw, 0
        if ballast:  # To make checkpoints large.
            self.ballast = nn.Parameter(torch.zeros(ballast), requires_grad=False)

    def forward(self, batch):
        if not self.training:
            strike("eval")
        scores = self.head(self.body(batch["x"]))
        self.passes += bool(self.flaw)
        if self.flaw == "raises" and self.passes == 9:
            raise RuntimeError("this [trial] is doomed")
        if self.flaw == "rank branch" and read_topology().rank == 1:
            scores = scores * 1.05
        if self.flaw == "rank rounding" and read_topology().rank == 1:
            scores = scores * (1 + 2**-23)
        return {"scores": scores}


class Branching(nn.Module):
    """Only some micro-batches use `rare`, and report a loss for it; no micro-batch uses `never`."""

    def __init__(self, num_classes: int):
        super().__init__()
        self.body, self.rare, self.never = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.head = nn.Linear(8, num_classes)

    def forward(self, batch):
        features = self.body(batch["x"]).tanh()
        losses = {"size": features.square().sum()}
        if (batch["id"] % 25 == 7).any():
            features = self.rare(features)
            losses["rare"] = features.abs().sum()
        return {"scores": self.head(features), "loss": losses}


class Tokens(framework.DatasetBuilder):
    """Samples with 5 or 200 scored tokens. Those from 8 to 11, and from 14 to 27, have none."""

    def load(self, split):
        generator = torch.Generator().manual_seed(0)
        items = []
        for index in range(42):
            inputs = torch.randn(200, 8, generator=generator)
            targets = inputs[:, :3].argmax(1)
            targets[0 if 8 <= index < 12 or 14 <= index < 28 else 200 if index % 7 == 0 else 5 :] = -100
            items.append({"id": index, "x": inputs, "targets": targets})
        return items

    def info(self):
        return {"num_classes": 3}


class Stream(IterableDataset):
    def __init__(self, indices):
        self.indices = indices

    def __iter__(self):
        inputs, targets = points("train", 101, 3)
        return ({"id": index, "x": inputs[index], "targets": targets[index]} for index in self.indices)

    def process(self, item):
        return item | {"x": item["x"] + 0.1 * torch.randn(8)}


class ShardedStream(Stream):
    def shard(self, num_shards, index):
        """Very uneven: the first shard has all but three samples a shard."""
        return Stream(range(3 * (num_shards - 1), 101) if index == 0 else range(3 * (index - 1), 3 * index))


class SelfShardingStream(Stream):
    def __iter__(self):
        worker = get_worker_info()
        return itertools.islice(super().__iter__(), *((worker.id, None, worker.num_workers) if worker else (None,)))


class Streams(framework.DatasetBuilder):
    def __init__(self, kind: str = "plain"):
        self.kind = {"plain": Stream, "sharded": ShardedStream, "self-sharding": SelfShardingStream}[kind]

    def load(self, split):
        return self.kind(range(101))

    def info(self):
        return {"num_classes": 3}


class CountingLoss(nn.Module):
    """It keeps a plain attribute, which no checkpoint holds."""

    calls = 0

    def forward(self, output, batch):
        self.calls += 1
        return nn.functional.cross_entropy(output["scores"], batch["targets"], reduction="sum") * (1 + self.calls / 100)


class MeanLoss(nn.Module):
    def forward(self, output, batch):
        return nn.functional.cross_entropy(output["scores"], batch["targets"])


class Scripted:
    """A metric that gives the listed values in turn, by the number of evaluations that `Counter` has seen."""

    higher_is_better = True

    def __init__(self, values: list[float]):
        self.values = values

    def reset(self):
        pass

    def update(self, scores, targets):
        pass

    def compute(self):
        return self.values[min(int(os.environ.get("LAB_EVALUATIONS", "0")), len(self.values) - 1)]


class Counter:
    def __init__(self):
        self.evaluations = 0

    def on_start(self, run):
        os.environ["LAB_EVALUATIONS"] = str(self.evaluations)

    def after_evaluation(self, run, split, values):
        self.evaluations += 1
        os.environ["LAB_EVALUATIONS"] = str(self.evaluations)

    def state_dict(self):
        return {"evaluations": self.evaluations}

    def load_state_dict(self, state):
        self.evaluations = state["evaluations"]


class StopOnLastRank:
    def __init__(self, update: int):
        self.update = update

    def after_update(self, run):
        if run.update == self.update and run.rank == run.world_size - 1:
            run.request_stop()


class OwnBarrier:
    def after_update(self, run):
        run.barrier(f"only for rank {run.rank}")


class Pace:
    may_stop = False

    def __init__(self, seconds: float):
        self.seconds = seconds

    def after_update(self, run):
        time.sleep(float(os.environ.get("LAB_PACE", self.seconds)))


class Meddler:
    """Changes what users' code changes, and what a run must put back."""

    def on_start(self, run):
        os.environ["LAB_LEFT_BEHIND"] = "1"
        torch.backends.cudnn.benchmark = True
        torch.set_num_threads(2)


class Wrapper(nn.Module):
    def __init__(self, num_classes: int):
        super().__init__()
        self.net = Net(num_classes)

    def forward(self, batch):
        return self.net(batch)


class Tied(nn.Module):
    def __init__(self, num_classes: int):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, num_classes)
        self.second.weight = self.first.weight

    def forward(self, batch):
        return {"scores": self.head(self.second(self.first(batch["x"]).tanh()))}


class Awkward(nn.Module):
    """Starts half frozen, insists on its version, keeps extra state, and has a cache that grows with its input."""

    _version = 2

    def __init__(self, num_classes: int):
        super().__init__()
        self.body, self.head = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, num_classes)
        self.register_buffer("ones", torch.ones(1), persistent=False)
        self.cached, self.gain = 1, 1.0

    def forward(self, batch):
        needed = int(batch["id"].max()) + (1 if self.training else 200)
        if needed > self.cached:
            self.ones, self.cached = torch.ones(needed), needed
        return {"scores": self.head(self.body(batch["x"]).tanh()) * self.ones[needed - 1] * self.gain}

    def get_extra_state(self):
        return {"gain": self.gain}

    def set_extra_state(self, state):
        self.gain = state["gain"]

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        assert metadata["version"] == 2
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Thaw:
    """Acts on the epoch, from hooks that a resume also calls."""

    def on_start(self, run):
        self.after_update(run)

    def after_update(self, run):
        run.model.body.requires_grad_(run.epoch > 0)
        run.model.gain = 1 + run.update / 10


class Size(nn.Module):
    """A loss for a model without a head."""

    def forward(self, output, batch):
        return output["scores"].square().sum()


class FromFile(Points):
    def __init__(self, path: str, cache_file: str):
        super().__init__()


class HidesTheHook(Points):
    data_files = ("rows.json",)


class ManyClasses(Points):
    def __init__(self):
        super().__init__(val_size=20_000)

    def info(self):
        return {"num_classes": 25_000}


class Misspelt:
    def after_update(self, run):
        self.on_step_done()

    def on_step_done(self):
        pass

    def on_epoch_begin(self, run):
        pass


class Loading(nn.Linear):
    def __init__(self):
        super().__init__(8, 3)
        self.load_state_dict({"weight": torch.ones(3, 8, device="cpu"), "bias": torch.ones(3, device="cpu")})


class Stack(nn.Module):
    """Two layers that tensor parallelism can split. With `scaled`, a whole one lies between them."""

    def __init__(self, num_classes, scaled=False):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, num_classes)
        self.gain = nn.Parameter(torch.ones(1)) if scaled else 1

    def forward(self, batch):
        return {"scores": self.down(self.up(batch["x"]).tanh() * self.gain)}


class Attending(nn.Module):
    """Attention over four pairs of features. Each `flaw` is right on one process, and wrong on a part of the heads."""

    def __init__(self, num_classes, flaw=None):
        super().__init__()
        self.query, self.value, self.out = nn.Linear(2, 16), nn.Linear(2, 16), nn.Linear(16, num_classes)
        self.flaw = flaw

    def forward(self, batch):
        tokens = batch["x"].view(-1, 4, 2)
        heads = {"head count": (4, -1), "fixed shape": (4, 4)}.get(self.flaw, (-1, 4))
        query, value = (layer(tokens).unflatten(-1, heads).transpose(1, 2) for layer in (self.query, self.value))
        if self.flaw == "fused":
            query = torch.cat(query.chunk(2, 1)[::-1], 1)
        mixed = nn.functional.scaled_dot_product_attention(query, query, value, dropout_p=0.5 * (self.flaw == "random"))
        return {"scores": self.out(mixed.transpose(1, 2).flatten(2)).mean(1)}


class EpochDecay:
    """Its change to the run would show if it were made twice, or not at all."""

    def on_start(self, run):
        run.model.register_forward_hook(lambda model, *_: strike("forward", run.update) if model.training else None)

    def on_epoch_start(self, run):
        run.optimizer.param_groups[0]["lr"] *= 0.9


class Paired(Net):
    """Embeds two views of each sample, for a contrastive loss."""

    def __init__(self, num_classes: int, plain: bool = False):
        super().__init__(num_classes, dropout=0 if plain else 0.25, norm=not plain)
        self.texts = nn.Linear(8, 16) if plain else nn.utils.parametrizations.spectral_norm(nn.Linear(8, 16))

    def forward(self, batch):
        images = self.body(batch["x"])
        return {"scores": self.head(images), "image_embeds": images, "text_embeds": self.texts(batch["x"])}


class Hooked(Net):
    """Its hook would give even a filler a gradient."""

    def __init__(self, num_classes: int):
        super().__init__(num_classes)
        self.head.weight.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05) + 0.01 * torch.randn_like(gradient))


class Unpooling(Net):
    """Torch has no deterministic kernel for this layer, not even on a CPU."""

    def forward(self, batch):
        pooled, places = nn.functional.max_pool1d(batch["x"][:, None], 2, return_indices=True)
        return super().forward({"x": nn.functional.max_unpool1d(pooled, places, 2)[:, 0]})


class WithLengths(Points):
    def load(self, split):
        samples = super().load(split)
        samples.lengths = [index * 7 % 23 for index in range(len(samples))]
        return samples
