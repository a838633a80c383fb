"""Hand-written PyTorch loops to compare with. They import nothing of the framework."""

import functools
import runpy
from itertools import cycle, islice
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from tests.support.processes import ROOT
from tests.training.plain_loop import key, seed

plain = SimpleNamespace(**runpy.run_path(str(ROOT / "tests/projects/lab/plain.py")))


def fit(criterion, task="classes", dataset=None, optimizers=None, after_epoch=None, **loader):
    """Return the weights, and each update's loss."""
    seed(key(0, "model"))
    model, losses = plain.Net(), []
    stepping = optimizers(model) if optimizers else [torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)]
    for _ in range(4):
        for x, y in DataLoader(dataset or plain.Points("train", task), batch_size=17, **loader):
            model.zero_grad()
            loss = criterion(model(x), y)
            loss.backward()
            for optimizer in stepping:
                optimizer.step()
            losses.append(loss.item())
        if after_epoch:
            after_epoch(stepping)
    return dict(model.state_dict()), losses


def digit_batches(updates):
    rows = np.loadtxt(ROOT / "framework/data/datasets/digits.csv.gz", delimiter=",", dtype=np.float32)
    rows = torch.from_numpy(rows[~np.isin(np.arange(len(rows)) % 10, (0, 1, 5))])
    dataset = TensorDataset(rows[:, :64].reshape(-1, 1, 8, 8) / 16, rows[:, 64].long())
    return enumerate(islice(cycle(DataLoader(dataset, batch_size=64)), updates), start=1)


def _mlp(*sizes):
    first, second, third = (nn.Linear(*sizes[index : index + 2]) for index in range(3))
    return first, nn.LeakyReLU(0.2), second, nn.LeakyReLU(0.2), third


def _draws(update, count, size, *call):
    """Each micro-batch of 32 has a key of its own, and draws its noise and then its mixing weights."""
    parts = []
    for number, start in enumerate(range(0, count, 32)):
        seed(key(0, "forward", update, number, *call))
        parts.append((torch.randn(min(32, count - start), size), torch.rand(min(32, count - start), 1, 1, 1)))
    return map(torch.cat, zip(*parts, strict=True))


def gan(updates, make_optimizer, n_critic=1, penalty=0.0, decay=False, latent=32, width=128):
    """With a gradient `penalty` it is a Wasserstein GAN, and otherwise the original."""
    seed(key(0, "model"))
    generator = nn.Sequential(*_mlp(latent, width, width, 64), nn.Sigmoid(), nn.Unflatten(1, (1, 8, 8)))
    critic = nn.Sequential(nn.Flatten(), *_mlp(64, width, width, 1))
    of_generator, of_critic = make_optimizer(generator.parameters()), make_optimizer(critic.parameters())

    def cost(images, real):
        scores = critic(images)
        if penalty:
            return -scores.mean() if real else scores.mean()
        return functional.binary_cross_entropy_with_logits(scores, torch.full_like(scores, real))

    for update, (real, _) in digit_batches(updates):
        for group in (*of_generator.param_groups, *of_critic.param_groups) * decay:
            group["lr"] = of_critic.defaults["lr"] * (1 - (update - 1) / updates)
        noise, mix = _draws(update, len(real), latent)
        fake = generator(noise).detach()
        loss = cost(real, True) + cost(fake, False)
        if penalty:
            between = (mix * real + (1 - mix) * fake).requires_grad_()
            (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
            loss = loss + penalty * ((slope.flatten(1).norm(dim=1) - 1) ** 2).mean()
        of_critic.zero_grad()
        loss.backward()
        of_critic.step()
        if update % n_critic == 0:
            noise, _ = _draws(update, len(real), latent, 1)
            of_generator.zero_grad()
            cost(generator(noise), True).backward()
            of_generator.step()
    return dict(nn.ModuleDict({"generator": generator, "discriminator": critic}).state_dict())


def distil(updates):
    stages = [(nn.Conv2d(*pair, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for pair in ((1, 16), (16, 32))]
    features = nn.Sequential(*stages[0], *stages[1], nn.Flatten(), nn.Linear(128, 64), nn.ReLU())
    teacher = nn.ModuleDict({"features": features, "classifier": nn.Linear(64, 10)})
    teacher.load_state_dict(load_file(ROOT / "projects/vision/digits_teacher/model.safetensors"))
    seed(key(0, "model"))
    student = nn.ModuleDict({"features": nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU())})
    student["classifier"] = nn.Linear(32, 10)
    optimizer = torch.optim.SGD(student.parameters(), lr=0.1)
    for _, (images, labels) in digit_batches(updates):
        ours, theirs = (net["classifier"](net["features"](images)) for net in (student, teacher))
        soft = functional.kl_div((ours / 4).log_softmax(1), (theirs.detach() / 4).softmax(1), reduction="batchmean")
        optimizer.zero_grad()
        (0.1 * functional.cross_entropy(ours, labels) + 0.9 * 16 * soft).backward()
        optimizer.step()
    return dict(student.state_dict())


def shipped_gan(updates):
    adam = functools.partial(torch.optim.Adam, lr=2e-3, betas=(0.5, 0.9))
    return gan(updates, adam, n_critic=2, penalty=1.0, decay=True)
