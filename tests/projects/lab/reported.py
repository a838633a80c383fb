"""Code like that in the bug reports of other frameworks."""

import collections
import dataclasses

import torch
from lab.kinds import Base, Rows, around, points
from torch import nn
from torch.utils.checkpoint import checkpoint


class AddsGroup:
    """A parameter of its own joins the optimizer: at the start, or in the second epoch."""

    def __init__(self, late: bool):
        self.late, self.probe = late, nn.Parameter(torch.ones(1))

    def on_start(self, run):
        if not self.late:
            run.optimizer.add_param_group({"params": [self.probe], "lr": 0.5})

    def on_epoch_start(self, run):
        if self.late and run.epoch == 1:
            run.optimizer.add_param_group({"params": [self.probe], "lr": 0.5})


class Unfreezes:
    def __init__(self, adds: bool):
        self.adds = adds

    def on_epoch_start(self, run):
        if run.epoch == 1:
            run.model[1].requires_grad_(True)
            if self.adds:
                run.optimizer.add_param_group({"params": run.model[1].parameters(), "lr": 0.01})


class SetsRate:
    def on_epoch_start(self, run):
        run.optimizer.param_groups[0]["lr"] /= 2


class CountsInState(torch.optim.SGD):
    """As MADGRAD keeps its step."""

    def step(self, closure=None):
        self.state["k"] = self.state.get("k", torch.zeros(1)) + 1
        self.param_groups[0]["lr"] = 0.1 / float(self.state["k"])
        super().step()


class Wrapping(torch.optim.Optimizer):
    """As many a SAM or Lookahead: its state dict lacks that of the optimizer inside."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.inner = torch.optim.Adam(self.param_groups)

    def step(self, closure=None):
        self.inner.step()


class Transposed(Base):
    def __init__(self):
        super().__init__()
        self.mixer = nn.Parameter(torch.randn(8, 8).T)

    def middle(self, hidden, x):
        return hidden @ self.mixer / 3


class Reentrant(Base):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(8, 8)

    def middle(self, hidden, x):
        return checkpoint(self.inner, hidden, use_reentrant=True)


class Forces(Base):
    def middle(self, hidden, x):
        hidden = hidden if hidden.requires_grad else hidden.requires_grad_()
        return torch.autograd.grad(hidden.sin().sum(), hidden, create_graph=True)[0]


class LossInTraining(Base):
    """As torchvision's detectors."""

    def forward(self, x):
        scores = self.last(self.first(x))
        return {"loss": scores.square().mean()} if self.training else {"scores": scores}


class InAList(Base):
    def __init__(self):
        super().__init__()
        self.blocks = [nn.Linear(8, 8)]

    def middle(self, hidden, x):
        return self.blocks[0](hidden)


class Queue(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(0, 8))

    def middle(self, hidden, x):
        if self.training:
            self.seen = torch.cat([self.seen, hidden.detach()])[-50:]
        return hidden - self.seen.mean(0)


class LateBuffer(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", None)

    def middle(self, hidden, x):
        if self.centre is None:
            self.centre = hidden.detach().mean(0)
        return hidden - self.centre


class LateLayer(Base):
    def middle(self, hidden, x):
        if "late" not in self._modules:
            self.late = nn.Linear(8, 8)
        return self.late(hidden)


class Codebook(Base):
    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.zeros(8), requires_grad=False)

    def middle(self, hidden, x):
        if self.training:
            self.codes.data.lerp_(hidden.detach().mean(0), 0.5)
        return hidden - self.codes


def compiled_inside():
    return torch.compile(around(), backend="eager")


class Named(Rows):
    def __init__(self):
        self.kind = collections.namedtuple("Sample", "x y")

    def __getitem__(self, index):
        return self.kind(*(values[index] for values in points()))


class Mutating(Rows):
    def __init__(self):
        self.x, self.y = points()

    def __getitem__(self, index):
        return self.x[index].add_(1), self.y[index]


@dataclasses.dataclass
class Packed:
    x: torch.Tensor


def pack(items):
    return Packed(torch.stack([x for x, _ in items])), torch.stack([y for _, y in items])


class Unpacking(Base):
    def forward(self, packed):
        return self.last(self.first(packed.x))


class Hooked(Base):
    def __init__(self):
        super().__init__()
        self.first.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))

    def middle(self, hidden, x):
        return hidden


class Counting(Base):
    def __init__(self):
        super().__init__()
        self.passes = 0
        self.register_buffer("warmth", torch.zeros(()), persistent=False)
        self.register_buffer("constant", torch.ones(3), persistent=False)

    def middle(self, hidden, x):
        self.passes += self.training
        self.warmth += self.training
        return hidden


class CountsItself(torch.optim.SGD):
    def __init__(self, params, lr=0.1):
        super().__init__(params, lr)
        self.steps = 0

    def step(self, closure=None):
        self.steps += 1
        return super().step(closure)
