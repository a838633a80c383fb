"""Plain PyTorch, as in a script that has never heard of Lockstep."""

import os
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset

SIZES = {"train": 53, "val": 20, "test": 11}


class Points(Dataset):
    """With `task=classes`, samples 5 to 9 and every seventh have the class 99, to be ignored."""

    def __init__(self, part, task="classes"):
        generator = torch.Generator().manual_seed(SIZES[part])
        self.x = torch.randn(SIZES[part], 6, generator=generator)
        self.y = self.x[:, :3] * self.x[:, 3:] + self.x[:, :3]
        if task == "classes":
            self.y = self.y.argmax(1)
            self.y[5:10] = self.y[::7] = 99
        elif task == "one value":
            self.y = self.y[:, 0].tolist()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class Net(nn.Module):
    def __init__(self, outputs=3, inputs=6):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(inputs, 10), nn.Tanh()), nn.Linear(10, outputs)

    def forward(self, x):
        return self.head(self.body(x))


class TwoInputs(Net):
    def forward(self, x, scale):
        return super().forward(x * scale[:, None])


class Recurrent(Net):
    def forward(self, x):
        return super().forward(x), None


class ReadsADict(Net):
    def forward(self, batch):
        return super().forward(batch["x"])


class OwnLoss(Net):
    def forward(self, batch):
        scores = super().forward(batch["x"])
        return {"scores": scores, "loss": nn.functional.cross_entropy(scores, batch["y"], ignore_index=99)}


class Focal(nn.Module):
    def forward(self, logits, labels):
        surprise = nn.functional.cross_entropy(logits, labels % 3, reduction="none")
        return ((1 - (-surprise).exp()) ** 2 * surprise).mean()


def items(part, form):
    pairs = [Points(part)[index] for index in range(SIZES[part])]
    return {
        "dicts": [{"x": x, "y": y, "scored": y != 99, "targets": y} for x, y in pairs],
        "triples": [(x, torch.tensor(2.0), y) for x, y in pairs],
        "ragged": [(x[: 2 + index % 5], y) for index, (x, y) in enumerate(pairs)],
        "inputs": [x for x, _ in pairs],
        "objects": [object() for _ in pairs],
        "tensors": torch.utils.data.TensorDataset(Points(part).x, Points(part).y),
        "stream": Stream(pairs),
        "loader": torch.utils.data.DataLoader(pairs),
    }[form]


class Stream(IterableDataset):
    def __init__(self, pairs):
        self.pairs = pairs

    def __iter__(self):
        return iter(self.pairs)


def pad(pairs):
    return torch.stack([nn.functional.pad(x, (0, 6 - len(x))) for x, _ in pairs]), torch.stack([y for _, y in pairs])


class Downloads(Points):
    """Like torchvision's with download=True: whoever comes first writes the file."""

    classes = ("ant", "bee", "cat")

    def __init__(self, part, data_dir="downloads"):
        super().__init__(part)
        if not (file := Path(data_dir, part)).exists():
            file.parent.mkdir(exist_ok=True)
            with file.open("a") as written:
                written.write(os.environ.get("RANK", "0"))


class Generated(Points):
    def __init__(self):
        self.x, self.y = torch.randn(10, 6), torch.zeros(10).long()


def sorted_by_length(pairs):
    return pad(sorted(pairs, key=lambda pair: -len(pair[0])))


class Binary(Points):
    def __init__(self, part):
        super().__init__(part, "values")
        self.y = (self.y[:, 0] > 0).float()


class Probability(Net):
    def forward(self, x):
        return super().forward(x).sigmoid().squeeze()


class NormInEval(Net):
    def __init__(self):
        super().__init__()
        self.body.append(nn.BatchNorm1d(10)).eval()

    def training_step(self, batch):
        raise AssertionError


class SigmoidGAN(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = nn.Linear(32, 64)
        self.discriminator = nn.Sequential(nn.Flatten(), nn.Linear(64, 1), nn.Sigmoid(), nn.Flatten(0))


class Bigrams(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.table = nn.Embedding(vocab_size, vocab_size)

    def forward(self, batch):
        return self.table(batch["input_ids"])


class Branches(Net):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class CountsWithLen(Net):
    def forward(self, x):
        return super().forward(x.view(len(x), -1))


class Draws(Net):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))
