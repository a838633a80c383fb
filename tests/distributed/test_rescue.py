"""A survivor saves the last complete update. Ranks are real processes, and real signals strike them."""

import os
import random
import signal
import time

import pytest
import torch
from torch import nn

from framework.step.train_module import TrainModule
from framework.training.undo import Undo
from tests.support import runs
from tests.support.launches import await_update, lab_command
from tests.support.warm_train import NO_UNLOADING

JOB = ["launcher.nproc_per_node=3", "model.norm=true", "training.batch_size=15", "training.micro_batch_size=5"]
JOB += ["training.drop_last=true", "training.max_updates=24", "training.evaluation_interval=8"]
JOB += ["callbacks.ema={_target_:framework.training.EMA,decay:0.9}", "callbacks.epochs={_target_:lab.parts.EpochDecay}"]
JOB += ["training.checkpoint_interval=null", "distributed.heartbeat_timeout=3"]
BUCKETS = ["backend=ddp", "backend.bucket_mb=0.0001"]
BRANCHING = ["model={_target_:lab.parts.Branching}", "losses.own={_target_:framework.losses.ModelLoss,weight:0.01}"]
LBFGS = ["optimizer={_target_:torch.optim.LBFGS,lr:0.1,max_iter:3}"]


@pytest.fixture(scope="module")
def train(warm):
    return [warm]


def unbroken(start, train, run, *words):
    lab_command(start, run, *words, program=train, env=NO_UNLOADING).expect(0)
    return run


def assert_goes_on_from(update, start, train, run, reference, *words):
    """Bit for bit, with the same log."""
    lab_command(start, run, *words, program=train, env=NO_UNLOADING).expect(0)
    assert runs.events(run, "start")[-1]["update"] in update
    assert runs.gap(run, reference) == 0
    runs.assert_same_history(run, reference)


@pytest.mark.slow
@pytest.mark.parametrize("words", [JOB, [*JOB, *BUCKETS]], ids=["at once", "buckets"])
def test_only_the_update_in_flight_is_made_again(start, train, tmp_path, words):
    reference = unbroken(start, train, tmp_path / "unbroken", *words)
    cases = {
        "KILL:0:train:7": [7],  # Before it has written that update's log line.
        "KILL:2:forward:13": [12],  # The others' BatchNorm and on_epoch_start have run for the next.
        "STOP:1:forward:10": [9],
        "KILL:0:eval": [8],  # With the averages in the weights' place.
        "raise:1:forward:5": [4],
    }
    for fault, update in list(cases.items())[: 5 if words is JOB else 3]:
        command = lab_command(start, run := tmp_path / fault.replace(":", "-"), *words, program=train, fault=fault)
        assert f"has saved update {update[0]}." in command.expect(1, deadline=40)
        assert command.output.splitlines()[-1].startswith(f"Error: rank {fault.split(':')[1]} on ")
        command.assert_leaves_nothing()
        assert_goes_on_from(update, start, train, run, reference, *words)


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], BUCKETS, LBFGS], ids=["at once", "buckets", "closure"])
def test_the_log_is_rescued_where_only_some_micro_batches_report_a_loss(start, train, tmp_path, more):
    words = [*BRANCHING, "launcher.nproc_per_node=2", "training.max_updates=14", *more]
    reference, run = unbroken(start, train, tmp_path / "unbroken", *words), tmp_path / "run"
    lab_command(start, run, *words, program=train, fault="KILL:0:train:7").expect(1, deadline=40)
    assert_goes_on_from([7], start, train, run, reference, *words)
    assert "loss/own/rare" in runs.history(run)[0]


@pytest.mark.slow
def test_any_rank_may_be_killed_at_a_random_moment(start, train, tmp_path):
    words = [*JOB, "training.max_updates=300", "training.evaluation_interval=40"]
    reference, run, draw = unbroken(start, train, tmp_path / "unbroken", *words), tmp_path / "run", random.Random(0)
    for rank in range(3):
        began, command = time.time(), lab_command(start, run, *words, program=train)
        await_update(run, 1, command, since=began)
        time.sleep(0.05 + draw.random() / 20)
        os.kill([event["pid"] for event in runs.events(run, "start") if event["rank"] == rank][-1], signal.SIGKILL)
        command.expect(1, deadline=40)
        made = max(event["update"] for event in runs.events(run, "update"))
        assert int(runs.checkpoints(run)[-1].removeprefix("update-")) in (made - 1, made), command.output
    assert_goes_on_from((made - 1, made), start, train, run, reference, *words)


@pytest.mark.slow
def test_a_half_made_update_is_never_kept_and_a_failed_rescue_hides_nothing(start, train, tmp_path):
    words = [*JOB, "launcher.nproc_per_node=2", "training.checkpoint_interval=4", "checkpoint.background=false"]
    two_steps = ["update_rule={_target_:lab.rules.TwoSteps}"]
    cases = [
        ("KILL:1:second step:7", two_steps, "has changed a part of its state"),
        ("raise:0:train:7", [], "has changed a part of its state"),
        ("KILL:1:train:7,raise:0:save:7", [], "cannot save its last update: the planted fault"),
        ("KILL:1:train:7,sleep100:0:save:7", ["checkpoint.rescue_seconds=1"], "killed"),
        ("KILL:1:train:7", ["backend=fsdp"], "fsdp has no rescue"),
    ]
    for number, (fault, more, said) in enumerate(cases):
        command = lab_command(start, run := tmp_path / str(number), *words, *more, program=train, fault=fault)
        assert said in command.expect(1, deadline=30)
        assert command.output.splitlines()[-1].startswith(f"Error: rank {fault.split(':')[1]} on ")
        command.assert_leaves_nothing()
        assert [name for name in runs.checkpoints(run) if not name.startswith(".")] == ["update-00000004"]
    runs.train(tmp_path / "3", *words[1:], "launcher.nproc_per_node=1")
    assert not list((tmp_path / "3" / "checkpoints").glob(".*"))


class Counting(nn.BatchNorm1d):
    calls = 0

    def forward(self, values):
        self.calls += 1
        return super().forward(values)

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, calls):
        self.calls = calls


class Perturbing:
    def update(self, step):
        pass


def test_passes_are_undone_with_no_copy_of_a_parameter_unless_a_rule_has_written_to_one():
    model = nn.Sequential(nn.Linear(64, 64), Counting(64))
    undo = Undo(TrainModule(model, {}, {}, "fp32", {}, Perturbing()))
    for _ in range(3):
        undo.keep()
        before = {name: torch.as_tensor(value).clone() for name, value in model.state_dict().items()}
        model(torch.randn(4, 64))
    assert sum(tensor.numel() for tensor in [*undo._copies, *undo._other[2]]) < 200
    assert undo.restore()
    assert runs.gap(before, {name: torch.as_tensor(value) for name, value in model.state_dict().items()}) == 0
    undo.keep()
    model[0].weight.data.add_(1e-3)
    assert not undo.restore()
