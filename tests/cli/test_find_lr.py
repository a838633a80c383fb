"""`lockstep find-lr`: its updates, its suggestion, and that it leaves no run."""

import os
import random
import shlex
from collections import OrderedDict
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import framework
from framework.cli import lockstep
from framework.optim import rate_curve
from tests.support import runs
from tests.support.processes import BIN

SHORT = ["--updates=40", "--min-lr=1e-4", "--max-lr=100"]


class Rows(list):
    def __init__(self):
        inputs = torch.randn(16, 2, generator=torch.Generator().manual_seed(0))
        super().__init__((row, row @ torch.tensor([[1.0, 2.0], [3.0, -1.0]])) for row in inputs)


class Line(nn.Sequential):
    def __init__(self):
        super().__init__(OrderedDict(first=nn.Linear(2, 3), middle=nn.Linear(3, 3), last=nn.Linear(3, 2)))


@pytest.fixture
def experiment():
    Path("line.yaml").write_text(
        f"""
dataset: {{_target_: framework.data.Splits, train: {{_target_: {__name__}.Rows}}}}
model: {{_target_: {__name__}.Line}}
losses: {{cross_entropy: null, error: {{_target_: torch.nn.MSELoss}}}}
metrics: {{accuracy: null}}
optimizer: {{_target_: torch.optim.SGD, lr: 0.01}}
training: {{batch_size: 16, max_updates: 40, device: cpu}}
"""
    )
    return "config=line.yaml"


def find(*words):
    """The exit code, and the rates and losses that were drawn."""
    from framework.reports import rate_plot

    with mock.patch.object(rate_plot, "draw_range_test", wraps=rate_plot.draw_range_test) as draw:
        code = lockstep.main(["find-lr", *words])
    return code, *(draw.call_args.args[2:4] if draw.called else ())


def test_the_losses_are_those_of_a_plain_loop_in_which_all_rates_keep_their_ratios(experiment, capsys):
    torch.manual_seed(0)
    save_file((model := Line()).state_dict(), "start.safetensors")
    words = [experiment, "checkpoint.init_from=start.safetensors", "parameter_groups.lr={middle:0.005}"]
    words += ["optimizers.last={_target_:torch.optim.SGD,lr:0.02,modules:[last]}", "scheduler=warmup_cosine"]
    code, rates, losses = find(*words, "parameter_groups.frozen_until={first:5}", *SHORT)
    assert (code, sorted(os.listdir())) == (0, ["find-lr.png", "line.yaml", "start.safetensors"])
    assert Image.open("find-lr.png").width > 500
    assert rates == pytest.approx(np.geomspace(1e-4, 100, 40)[: len(rates)])
    assert len(rates) < 30  # It has diverged.

    inputs, targets = map(torch.stack, zip(*Rows(), strict=True))
    for rate, loss in zip(rates[:-2], losses, strict=False):
        model.zero_grad()
        (expected := nn.functional.mse_loss(model(inputs), targets)).backward()
        assert loss == pytest.approx(expected.item(), rel=1e-3)
        for layer, ratio in zip(model, (1, 0.5, 2), strict=True):
            torch.optim.SGD(layer.parameters(), rate * ratio).step()

    typed = shlex.split(capsys.readouterr().out.splitlines()[-1])
    chosen = {key: float(value) for key, value in (word.split("=") for word in typed)}
    rate = chosen["optimizer.lr"]
    assert chosen == {"optimizer.lr": rate, "optimizers.last.lr": 2 * rate, "parameter_groups.lr.middle": rate / 2}
    trained = framework.train("line.yaml", [*words[1:], *typed, "training.max_updates=200"]).save_dir
    assert runs.history(trained)[-1]["loss"] < losses[0] / 20


def test_a_scheduler_that_overrules_the_rate_gets_the_suggestion(experiment, capsys):
    cycle = "scheduler={_target_:torch.optim.lr_scheduler.OneCycleLR,max_lr:0.1}"
    assert find(experiment, cycle, *SHORT)[0] == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith("  scheduler.max_lr=0.0")


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["--updates=40", "--min-lr=1e-3", "--max-lr=2e-2"], 1, "Raise --max-lr"),
        (["--updates=40", "--min-lr=0.1"], 1, "Lower --min-lr"),
        (["--min-lr=0"], 2, "--min-lr must be above 0"),
        (["--to=absent/curve.png"], 2, "not a folder that can be written to"),
        (["optimizer.lr=0"], 2, "no rate to raise"),
    ],
)
def test_it_suggests_nothing_where_it_cannot_tell(experiment, capsys, words, code, message):
    assert find(experiment, *words)[0] == code
    output = capsys.readouterr()
    assert (message in output.err, "optimizer.lr=" in output.out, Path("runs").exists()) == (True, False, False)


def test_adversaries_are_refused(capsys):
    assert find("config=digits_gan") == (2,)
    assert "lockstep sweep" in capsys.readouterr().err


def test_noise_and_single_hard_batches_do_not_move_the_turn():
    for seed in range(20):
        draw = random.Random(seed)
        shape = [2 - 1.5 * min(1, max(0, (update - 40) / 60)) for update in range(140)] + [9.0] * 7
        losses = [loss + draw.gauss(0, 0.1) + 5 * (draw.random() < 0.03) for loss in shape]
        assert 128 <= rate_curve.turning_point(losses, 13) <= 140
        assert not any(rate_curve.has_diverged(losses[:count], 13) for count in range(1, 141))
        assert (rate_curve.has_fallen(losses, 13), rate_curve.has_diverged(losses, 13)) == (True, True)


def test_ctrl_c_leaves_nothing_and_a_trained_run_is_not_touched(monkeypatch):
    monkeypatch.setenv("LAB_FAULT", "INT:0:train:3")
    assert (find(f"config={runs.NOISY}"), os.listdir()) == ((130,), [])
    monkeypatch.delenv("LAB_FAULT")
    run = runs.train(Path("run").resolve(), "training.max_updates=2").save_dir
    before = {path: path.is_file() and path.read_bytes() for path in run.rglob("*")}
    assert find(f"config={run}", *SHORT) == find(f"config={runs.NOISY}", *SHORT)
    assert {path: path.is_file() and path.read_bytes() for path in run.rglob("*")} == before


@pytest.mark.slow
def test_two_workers_find_what_one_does_and_stop_cleanly(start, capsys):
    words = [f"config={runs.NOISY}", "--updates=40", "--min-lr=1e-3", "--max-lr=1e6"]
    assert find(*words)[0] == 0
    alone = capsys.readouterr().out.splitlines()[-3:]
    words = [BIN / "lockstep", "find-lr", *words, "launcher.nproc_per_node=2"]
    for fault, code in (("", 0), ("INT:1:train:3", 130)):
        command = start(*words, env={"LAB_FAULT": fault})
        command.expect(code)
        command.assert_leaves_nothing()
        assert fault or command.output.splitlines()[-3:] == alone
        assert not Path("runs").exists()


@pytest.mark.slow
def test_the_rate_for_digits_trains_to_within_a_point_of_the_best_in_a_grid(capsys):
    assert find("config=digits")[0] == 0
    typed = capsys.readouterr().out.split()[-1]
    grid = [typed, *(f"optimizer.lr={rate}" for rate in (1e-3, 5e-3, 2e-2))]
    scores = [framework.train("digits", [word, "loggers.tensorboard=null"])["val"]["accuracy"] for word in grid]
    assert scores[0] >= max(scores) - 0.01


LIGHTNING = """
import lightning, torch

class Line(lightning.LightningModule):
    def __init__(self, lr=0.01, scale=1.0):
        super().__init__()
        self.layer, self.rate = torch.nn.Linear(2, 2), lr * scale

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.rate)
        warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda update: min(1, update / 1000))
        cycle = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, self.rate, epochs=self.trainer.max_epochs, steps_per_epoch=9, cycle_momentum=False
        )
        return [optimizer], [{"scheduler": warmup, "interval": "step"}, cycle]
"""


@pytest.mark.slow
def test_a_lightning_modules_own_rate_is_raised_without_its_warm_up(capsys):
    Path("mine").mkdir()
    Path("mine/parts.py").write_text(LIGHTNING)
    words = [f"dataset={{_target_:framework.data.Splits,train:{{_target_:{__name__}.Rows}}}}", "env.user_dir=mine"]
    words += ["model={_target_:mine.parts.Line}", "training.max_epochs=1", *SHORT]
    code, *curve = find(*words)
    key, rate = capsys.readouterr().out.split()[-1].split("=")
    assert (code, key, Path("runs").exists()) == (0, "model.lr", False)
    inputs = nn.functional.pad(torch.stack([row for row, _ in Rows()]), (0, 1), value=1)
    limit = 2 / torch.linalg.eigvalsh(inputs.T @ inputs / len(inputs)).max()  # Gradient descent diverges above it.
    assert limit / 20 < float(rate) < limit / 2
    assert find(*words, "model.scale=2") == (0, *curve)
    assert f"own optimizer to {rate}," in capsys.readouterr().out
