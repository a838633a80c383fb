"""The lab's `noisy` experiment as a plain PyTorch loop, written from the docs. It imports nothing of the framework."""

import hashlib
import random

import numpy as np
import torch
from torch import nn


def key(*parts):
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def seed(value):
    torch.manual_seed(value)
    np.random.seed(value >> 31)
    random.seed(value)


def mix(value):
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31


def sample_at(position, epoch):
    """For 101 samples: a Feistel network on two halves of four bits."""
    while True:
        left, right = divmod(position, 16)
        for number in range(8):
            left, right = right, left ^ mix(right + key(key(0, "order", epoch), number)) % 16
        if (position := left * 16 + right) < 101:
            return position


def augmented(inputs, index, epoch):
    seed(mix((mix(index) + key(0, "train", epoch)) % 2**64) >> 1)
    return inputs[index] + 0.1 * (torch.randn(8) + torch.from_numpy(np.random.randn(8)).float() + random.random())


def train_plainly(updates=50):
    """Return the first and the last weights."""
    generator = torch.Generator().manual_seed(106)
    inputs = torch.randn(101, 8, generator=generator)
    targets = (inputs[:, :3] + 0.5 * torch.randn(101, 3, generator=generator)).argmax(1)
    seed(key(0, "model"))
    model = nn.ModuleDict(
        {"body": nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.25)), "head": nn.Linear(16, 3)}
    )
    first = {name: value.clone() for name, value in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
    for update in range(1, updates + 1):
        epoch, step = divmod(update - 1, 8)
        batch = [sample_at(position, epoch) for position in range(step * 14, min(step * 14 + 14, 101))]
        scores = []
        for micro_batch, start in enumerate(range(0, len(batch), 4)):
            x = torch.stack([augmented(inputs, index, epoch) for index in batch[start : start + 4]])
            seed(key(0, "forward", update, micro_batch))
            scores.append(model["head"](model["body"](x)))
        optimizer.zero_grad()
        nn.functional.cross_entropy(torch.cat(scores), targets[batch]).backward()
        optimizer.step()
    return first, dict(model.state_dict())
