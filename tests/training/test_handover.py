"""`model/` is the model that was trained, or the run is refused."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import framework
from tests.support import runs
from tests.training.test_settings import Points, own, train


class Net(nn.Module):
    """`kind` says what it keeps outside its state dict."""

    def __init__(self, kind=""):
        super().__init__()
        self.kind, self.head, self.temperature, self.passes = kind, nn.Linear(8, 4), 1.0, 0
        self.centre, self.mixer, self.cache, self.cached = torch.zeros(8), torch.eye(8), None, 0
        self.register_buffer("shift", torch.zeros(8), persistent=False)
        if kind == "random":
            self.mixer = torch.randn(8, 8)
        if kind == "nested":
            self.stages = [[nn.Linear(8, 8)]]
        if kind == "view":
            self.view = self.head.weight.detach().T

    def forward(self, x):
        self.passes += self.training
        self.last_input = x
        if self.training and self.kind == "tensor":
            self.centre.data.lerp_(x.mean(0), 0.5)
        if self.training and self.kind == "buffer" and self.passes > 3:
            self.shift += 0.1
        if self.kind == "cache" and self.cached < len(x):
            self.cache, self.cached = torch.ones(len(x), 1), len(x)
        if self.kind == "cache":
            x = x * self.cache[: len(x)]
        scores = self.head((x - self.centre - self.shift) @ self.mixer) / self.temperature
        return scores + x @ self.view if self.kind == "view" else scores


class Forgetful(Net):
    def get_extra_state(self):
        return {"passes": self.passes}

    def set_extra_state(self, state):
        self.passes = state["passes"]


class Careful(Net):
    def get_extra_state(self):
        return {"centre": self.centre.numpy()}

    def set_extra_state(self, state):
        self.centre = torch.from_numpy(state["centre"])


class Pickling(Forgetful):
    def get_extra_state(self):
        return {"passes": self.passes, "random": np.random.default_rng(0)}


class Filtering(Net):
    def state_dict(self, *arguments, **keywords):
        state = super().state_dict(*arguments, **keywords)
        del state[keywords.get("prefix", "") + "head.bias"]
        return state


class RunningMean:
    def __init__(self):
        self.value = torch.zeros(8)


class Centring(Net):
    def __init__(self):
        super().__init__()
        self.mean = RunningMean()

    def forward(self, x):
        if self.training:
            self.mean.value = self.mean.value.lerp(x.mean(0), 0.5)
        return self.head(x - self.mean.value)


class Activated(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))


class Swaps:
    def on_epoch_start(self, run):
        run.model[1] = nn.ReLU()


class Projecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = [nn.Linear(4, 4)]

    def forward(self, output, batch):
        return self.heads[0](output["scores"]).square().sum()


class Anneals:
    def on_epoch_end(self, run):
        run.model.temperature /= 2


class Prunes:
    def on_epoch_end(self, run):
        prune.l1_unstructured(run.model.head, "weight", 0.5)


@pytest.mark.parametrize(
    ("model", "callback", "cause"),
    [
        (own(Net, kind="nested"), None, "stages keeps layers in a plain list"),
        (own(Net, kind="tensor"), None, "changed .*centre.*, which the state dict leaves out"),
        (own(Net, kind="buffer"), None, "changed .*shift.*, which the state dict leaves out"),
        (own(Net), own(Anneals), "changed temperature"),
        (own(Centring), None, "changed mean, which the state dict leaves out"),
        (own(Activated), own(Swaps), "replaced 1 by a ReLU"),
        (own(Net), own(Prunes), "added or removed head.weight, head.weight_mask"),
        (own(Forgetful, kind="tensor"), None, "changed .*centre"),
        (own(Pickling), None, r"get_extra_state\(\) gives a Generator"),
        (own(Filtering), None, "leaves out head.bias, which is trained"),
    ],
)
def test_what_the_saved_model_would_lack_is_refused_before_anything_is_saved(model, callback, cause):
    with pytest.raises(framework.ConfigError, match=cause):
        train(own(Points), model, {"callbacks.it": callback})
    assert not list(Path("run").glob("checkpoints/*"))


def test_a_loss_with_layers_in_a_plain_list_is_refused():
    with pytest.raises(framework.ConfigError, match=r"losses\.own: heads keeps layers in a plain list"):
        train(own(Points), own(Net), {"losses.own": own(Projecting)})


@pytest.mark.parametrize(
    "model", [*(own(Net, kind=kind) for kind in ("", "random", "cache", "view")), own(Careful, kind="tensor")]
)
def test_the_saved_model_gives_the_runs_loss(model):
    result = train(own(Points), model)
    points, classes = Points().tensors
    loss = nn.functional.cross_entropy(framework.load_model("run", trust=True).module(points), classes)
    assert loss.item() == pytest.approx(result["val"]["loss"], abs=1e-6)


class Counts(Net):
    def forward(self, x):
        self.passes += self.training
        return self.head(x * min(1, self.passes / 8) if self.training else x)


class CountsItself(torch.optim.SGD):
    def __init__(self, params, lr=0.1):
        super().__init__(params, lr)
        self.steps = 0

    def step(self, closure=None):
        self.steps += 1
        self.param_groups[0]["lr"] = 0.1 / self.steps
        return super().step(closure)


@pytest.mark.parametrize(
    ("model", "settings"),
    [(own(Counts), {}), (own(Net, kind="cache"), {}), (own(Net), {"optimizer": own(CountsItself)})],
)
def test_a_resume_goes_on_from_counters_that_no_state_dict_has(model, settings):
    for folder, updates in (("whole", 6), ("run", 3), ("run", 6)):
        train(own(Points), model, settings | {"training.max_updates": updates}, folder)
    assert runs.gap("whole", "run") == 0
