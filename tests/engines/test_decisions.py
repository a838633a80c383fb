"""What needs no engine: refusals, the way to install one, and collectives that are made of sums."""

import importlib.util
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import framework
from framework.config.composition.compose import compose
from framework.distributed.backends.deepspeed import DeepSpeed
from framework.distributed.backends.support import from_sums
from framework.distributed.backends.support.guards import parameters_behind
from framework.distributed.backends.xla import XLA
from framework.distributed.environment import read_topology, without_ranks
from framework.launchers.processes.remote import shared_folder
from framework.launchers.ray import topologies
from framework.rules import Adversarial, Distillation
from framework.training.callbacks.ema import EMA
from tests.support import runs
from tests.support.processes import Command


@pytest.mark.parametrize(
    ("choice", "remedy"),
    [
        ("backend=horovod", "tools/install-horovod"),
        ("launcher=horovod", "tools/install-horovod"),
        ("launcher=ray", "pip install ray"),
        ("backend=deepspeed", "pip install 'deepspeed"),
        ("backend=xla", "pip install torch==2.9.0"),
    ],
)
def test_a_missing_engine_is_named_before_any_work(choice, remedy, tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(framework.ConfigError, match=f"is not installed. Run: {remedy}"):
        runs.train(tmp_path / "run", choice)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_no_engine_is_imported_unless_chosen(tmp_path):
    code = (
        "import sys, framework; from framework.distributed import DeepSpeed, Horovod, XLA;"
        "from framework.launchers import Horovod, Ray; framework.train('digits', ['training.max_updates=1']);"
        "print('imported:', [name for name in ('horovod', 'ray', 'deepspeed', 'torch_xla') if name in sys.modules])"
    )
    assert "imported: []" in Command([sys.executable, "-c", code], tmp_path).expect(0)


class Clips:
    def before_step(self, run):
        pass


@pytest.mark.parametrize(
    ("backend", "override", "targets", "refused"),
    [
        (DeepSpeed(2), "training.precision=bf16", {"callbacks.ema": EMA}, []),
        (DeepSpeed(1), "training.precision=fp16", {}, ["training.precision"]),
        (DeepSpeed(2), "training.seed=1", {"optimizer": torch.optim.Adafactor}, ["optimizer._target_"]),
        (DeepSpeed(2), "training.seed=1", {"callbacks.clip": Clips}, ["callbacks.clip._target_"]),
        (DeepSpeed(3), "training.compile=true", {"callbacks.ema": EMA}, ["training.compile", "callbacks.ema._target_"]),
        (DeepSpeed(2), "training.seed=1", {"update_rule": Distillation}, []),
        (DeepSpeed(2), "training.seed=1", {"update_rule": Adversarial}, ["update_rule._target_"]),
        (DeepSpeed(2), "training.seed=1", {"optimizers.critic": torch.optim.SGD}, ["optimizers.critic"]),
        (XLA(), "training.precision=fp16", {}, ["training.precision"]),
        (XLA(), "training.compile=true", {}, ["training.compile"]),
        (XLA(), "training.device=cuda", {}, ["training.device"]),
    ],
)
def test_a_backend_refuses_what_it_cannot_get_right(backend, override, targets, refused):
    training = compose(runs.NOISY, [override]).settings.training
    assert [
        key for key, _ in backend.unsupported_settings(training, {"optimizer": torch.optim.AdamW} | targets)
    ] == refused


def test_a_backend_must_be_one(tmp_path):
    with pytest.raises(framework.ConfigError, match=r"must give a subclass of framework\.distributed\.Backend"):
        runs.train(tmp_path / "run", "backend._target_=lab.faults.Witness")


def test_any_bytes_and_values_travel_by_sums():
    rendezvous, parts = threading.Barrier(3, timeout=20), {}

    def on_rank(rank):
        def all_reduce(tensor):
            parts[rank] = tensor.clone()
            rendezvous.wait()
            tensor.copy_(sum(parts.values()))
            rendezvous.wait()

        world, value = SimpleNamespace(rank=rank, device=torch.device("cpu")), {"é": [255] * rank}
        data = torch.tensor([255, 0, 128, 255, rank], dtype=torch.uint8)
        from_sums.broadcast(data, rank == 1, all_reduce)
        gathered = from_sums.collect(value, range(3), rank == 0, world, all_reduce)
        return data.tolist(), gathered, from_sums.collect(value, [2], True, world, all_reduce)

    with ThreadPoolExecutor(3) as pool:
        data, gathered, shared = zip(*pool.map(on_rank, range(3)), strict=True)
    assert data == ([255, 0, 128, 255, 1],) * 3
    assert gathered == ([{"é": []}, {"é": [255]}, {"é": [255, 255]}], [], [])
    assert shared == ([{"é": [255, 255]}],) * 3


def test_actors_are_numbered_by_their_nodes():
    numbered = topologies(["a", "b", "b"], "job", restarted=False)
    found = [(item.node, item.local_rank, item.local_size, item.one_machine) for item in numbered]
    assert found == [(0, 0, 1, False), (1, 0, 2, False), (1, 1, 2, False)]


def test_horovodruns_workers_do_not_inherit_an_outer_rank():
    outer = without_ranks({"RANK": "0", "WORLD_SIZE": "1", "PATH": "/bin"})
    assert outer == {"PATH": "/bin"}
    assert read_topology(outer | {"HOROVOD_RANK": "1", "HOROVOD_SIZE": "2", "HOROVOD_ELASTIC": "1"}).is_elastic


def test_a_killed_launchers_folder_goes_with_the_next(tmp_path):
    config = compose(runs.NOISY, [f"env.save_dir={tmp_path}"])
    with shared_folder(config) as living:
        (stale := living.with_name(living.name.replace(f"@{os.getpid()}@", "@99999999@"))).mkdir()
        with shared_folder(config):
            assert (living.exists(), stale.exists()) == (True, False)
    assert list(config.folder.live.iterdir()) == []


def test_parameters_behind_a_loss_are_found_or_said_to_be_hidden():
    used, inputs = torch.nn.Linear(2, 2), torch.ones(2, requires_grad=True)
    assert parameters_behind(checkpoint(used, inputs, use_reentrant=False).sum()) == {*used.parameters()}
    with pytest.raises(framework.ConfigError, match="use_reentrant=False"):
        parameters_behind(checkpoint(used, inputs, use_reentrant=True).sum())
