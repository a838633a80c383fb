"""Update rules and epoch hooks."""

import os
import random

import torch
from lab.faults import record, strike
from torch import nn

import framework


class Alternating:
    """Steps the body twice and the head now and then, by a draw. The head's count of steps is its state."""

    def __init__(self):
        self.head_steps = 0

    def update(self, step):
        for _ in range(2):
            step.backward("body", optimizers=["default"])
            step.apply()
        if random.random() < 0.7 - 0.05 * self.head_steps:
            step.backward("head", optimizers=["head"])
            step.apply("head")
            self.head_steps += 1

    def state_dict(self):
        return {"head_steps": self.head_steps}

    def load_state_dict(self, state):
        self.head_steps = state["head_steps"]


class Calibrated(nn.Module):
    """Has weights of its own, which train, and which evaluation needs."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, model, batch, phase):
        return self.layer(framework.call_model(model, batch)["scores"])

    def evaluate(self, model, batch):
        return self.forward(model, batch, "evaluate")


class Teaching(nn.Module):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Dropout().eval()

    def forward(self, model, batch, phase):
        return self.teacher(model(batch[0]))


class FromLightning:
    def on_start(self, run):
        pass

    def on_train_epoch_start(self, trainer, module):
        raise AssertionError


class Flawed(framework.UpdateRule):
    def __init__(self, flaw):
        self.flaw = flaw
        if flaw == "module":
            self.teacher = nn.Linear(1, 1)

    def update(self, step):
        flaw = self.flaw if step.number > 2 and os.environ.get("RANK", "1") == "1" else None
        step.backward("odd" if flaw == "phase" else "default", losses=["fitt"] if flaw == "loss" else None)
        if flaw == "late":
            self.teacher = nn.Linear(1, 1)
        if flaw == "discards":
            step.backward()
        if flaw != "skips":
            step.apply()
        if flaw == "twice":
            step.apply()


class Misspelt:
    def updates(self, step):
        pass


class Epochs:
    """Freezes the body from the second epoch on, and does so only once."""

    def __init__(self):
        self.calls = []

    def on_epoch_start(self, run):
        self.calls.append(["start", run.epoch, run.update, float(torch.rand(()))])
        if run.epoch == 1:
            run.model.body.requires_grad_(False).eval()

    def on_epoch_end(self, run):
        self.calls.append(["end", run.epoch, run.update, float(torch.rand(()))])

    def on_end(self, run):
        record("epochs", calls=self.calls, body_trains=run.model.body.training)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class TwoSteps:
    def update(self, step):
        step.backward()
        step.apply()
        strike("second step", step.number)
        step.backward()
        step.apply()
