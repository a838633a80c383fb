"""Replayed and eager updates agree. On a CPU, a tape of operations stands in for CUDA's graphs."""

import random
import re

import pytest
import torch
from torch import nn

from framework.contracts import declares
from framework.models import MLP
from tests.support import runs

ADAM = ["optimizer={_target_:torch.optim.AdamW,lr:0.02}", "scheduler=warmup_cosine"]
# Epochs of three batches, the last of them short: two shapes.
BASE = [*ADAM, "dataset.size=36", "training.max_updates=18", "training.clip_norm=0.5", "training.deterministic=true"]
BASE += ["training.fixed_order=false"]  # As by default. test_fixed_order.py has graphs under a fixed order.
GRAPH, EAGER = "training.cuda_graph=true", "training.cuda_graph=false"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def words(request):
    return [*BASE, *runs.FULL_PRECISION, f"training.device={request.param}"]


class Flawed(nn.Module):
    passes = 0

    def __init__(self, num_classes: int, flaw: str | None = None):
        super().__init__()
        self.body, self.head, self.flaw = nn.Linear(8, 8), nn.Linear(8, num_classes), flaw
        self.register_buffer("total", torch.zeros(()))
        self.factor = 1.0

    def forward(self, batch):
        Flawed.passes += self.training
        if self.flaw == "rewrites":
            batch["x"] = batch["x"].mul_(2) + 1
        factor = self.factor if self.training else 1
        features = self.body(batch["x"]) * factor * (2 if self.flaw == "reads a list" and "words" in batch else 1)
        if self.flaw == "reads a value" and features.sum() > 0:
            features = features * 2
        if self.flaw == "draws on the host":
            features = features * (1 + random.random() / 1e6)
        if self.flaw == "replaces a buffer" and self.training:
            self.total = self.total + 1
        return {"scores": self.head(features.tanh())}

    def get_extra_state(self):
        return self.factor

    def set_extra_state(self, factor):
        self.factor = factor


class Drifts:
    def after_update(self, run):
        run.model.factor = 1 + run.update / 4


class ChangesOnce:
    def after_update(self, run):
        run.model.factor = 1.0 if run.update < 9 else 3.0


class HooksLate:
    def after_update(self, run):
        if run.update == 9:
            run.model.body.register_forward_hook(lambda _, __, output: output * 2)


class Freezes:
    def after_update(self, run):
        run.model.body.requires_grad_(run.update < 8)


class HalvesGradients:
    def before_step(self, run):
        for parameter in run.model.parameters():
            parameter.grad.mul_(0.5)


def flawed(flaw="null"):
    return f"model={{_target_:{__name__}.Flawed,flaw:{flaw}}}"


def callback(name):
    return f"callbacks.own={{_target_:{__name__}.{name}}}"


@pytest.mark.parametrize(
    "case",
    [
        ["parameter_groups.lr.head=0.005"],
        ["training.precision=bf16", "training.micro_batch_size=null"],
        ["training.precision=fp16", "training.micro_batch_size=null", "optimizer.lr=1e-3"],
        # Not Adam, which would blow up the rounding in the gradient of the bias before BatchNorm, which is zero.
        ["model.norm=true", "optimizer={_target_:torch.optim.SGD,lr:0.1,momentum:0.9,fused:true}"],
        ["optimizer={_target_:torch.optim.RMSprop}"],
        ["scheduler={_target_:torch.optim.lr_scheduler.OneCycleLR,max_lr:0.02}"],
        ["losses.cross_entropy.class_weights=[1,1,9]", "callbacks.ema={_target_:framework.training.EMA,decay:0.5}"],
        [flawed("rewrites")],
        [flawed(), callback("Freezes")],
        [flawed(), callback("ChangesOnce")],
        ["optimizers.heads={_target_:torch.optim.AdamW,modules:[head],lr:0.005,clip_norm:0.1}"],
        [flawed(), callback("HalvesGradients")],
    ],
    ids=lambda case: case[-1][-30:],
)
def test_graphs_give_the_eager_result(tmp_path, words, case):
    for name, extra in (("eager", [EAGER]), ("graph", [GRAPH])):
        runs.train(tmp_path / name, *words, *case, *extra)
    assert "without CUDA graphs" not in runs.log_of(tmp_path / "graph")
    assert "for batch shape 2" in runs.log_of(tmp_path / "graph")
    tolerance = 1e-2 if "precision" in case[0] else 1e-4
    assert runs.gap(tmp_path / "eager", tmp_path / "graph") < tolerance
    for eager, graph in zip(runs.history(tmp_path / "eager"), runs.history(tmp_path / "graph"), strict=True):
        assert graph == pytest.approx(eager, abs=tolerance)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("config", "own"),
    [
        ("digits_gan", []),
        ("digits_distillation", []),
        ("digits", ["model=mlp", "batch_transforms=[mixup,cutmix]", "callbacks.ema._target_=framework.training.EMA"]),
    ],
)
def test_shipped_rules_mixing_and_averages_replay_with_no_key_set(tmp_path, device, config, own):
    words = [*own, "training.max_updates=9", f"training.device={device}", *runs.FULL_PRECISION]
    runs.train(tmp_path / "eager", *words, EAGER, config=config)
    runs.train(tmp_path / "graph", *words, "training.cuda_graph=auto", config=config)
    assert "Recorded a CUDA graph" in runs.log_of(tmp_path / "graph")
    assert "without CUDA graphs" not in runs.log_of(tmp_path / "graph")
    assert runs.gap(tmp_path / "eager", tmp_path / "graph") < 1e-4


def test_a_resume_is_exact_to_the_bit_though_it_starts_eagerly(tmp_path, words):
    words = [*words, GRAPH, "model.norm=true"]
    runs.train(tmp_path / "straight", *words)
    runs.interrupt(tmp_path / "resumed", 10, *words)
    runs.train(tmp_path / "resumed", *words)
    assert runs.gap(tmp_path / "straight", tmp_path / "resumed") == 0
    assert runs.history(tmp_path / "straight") == runs.history(tmp_path / "resumed")


def test_a_replay_runs_no_python_of_the_model(tmp_path, words):
    Flawed.passes = 0
    runs.train(tmp_path / "run", *words, GRAPH, flawed(), "dataset.size=14", "training.micro_batch_size=null")
    assert Flawed.passes == 2 + 1 + 2  # Eager updates, the recording, and the checks.


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ([flawed("'reads a value'")], "synchroniz"),
        ([flawed("'draws on the host'")], "draws random numbers on the CPU"),
        ([flawed("'replaces a buffer'")], "model.total is replaced|a buffer of the model is replaced"),
        ([flawed("'reads a list'"), "dataset.flaw=words"], "differ from eager code's"),
        ([flawed(), callback("Drifts")], "an attribute or a buffer of the model is replaced in every update"),
        ([flawed(), callback("HooksLate")], "a hook has been added"),
    ],
)
def test_what_a_graph_would_freeze_is_named_once_and_runs_eagerly(tmp_path, words, capsys, case, reason):
    runs.train(tmp_path / "eager", *words, *case)
    runs.train(tmp_path / "graph", *words, *case, GRAPH)
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "Replacing a component" not in line]
    assert warning.startswith("Warning: Going on without CUDA graphs")
    assert re.search(reason, warning)
    assert runs.gap(tmp_path / "eager", tmp_path / "graph") < 1e-4


def test_auto_records_only_a_model_that_says_it_is_safe(tmp_path, words):
    shipped = ["dataset=digits", "model=mlp", "dataset.shift=1"]
    for name, extra in (("own", []), ("shipped", shipped)):
        runs.train(tmp_path / name, *(word for word in words if "size" not in word), "training.cuda_graph=auto", *extra)
        assert ("Recorded" in runs.log_of(tmp_path / name)) == (name == "shipped")


def test_a_subclass_with_its_own_forward_must_say_so_again():
    class Renamed(MLP):
        pass

    class Branching(MLP):
        def forward(self, batch):
            return {}

    assert [declares(kind(2, [1]), "graph_safe") for kind in (MLP, Renamed, Branching)] == [True, True, False]
