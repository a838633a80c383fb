"""Running statistics, against torch's own layers in a plain loop. Threads stand in for the ranks."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from framework.data.loading.batches import MicroBatch
from framework.step.running_statistics import RunningStatistics
from tests.support import runs

MICRO_BATCHES = 7


class Uncounted(nn.BatchNorm1d):
    def forward(self, values):
        return nn.functional.batch_norm(values, self.running_mean, self.running_var, None, None, True, self.momentum)


class Norms(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain, self.twice, self.rare, self.recomputed = (nn.BatchNorm1d(3, momentum=0.3) for _ in range(4))
        self.cumulative, self.frozen = nn.BatchNorm1d(3, momentum=None), nn.BatchNorm1d(3).eval()
        self.instance, self.uncounted = nn.InstanceNorm1d(3, track_running_stats=True), Uncounted(3, momentum=0.5)

    def forward(self, values, number):
        outputs = [self.plain(values), self.twice(2 * self.twice(values)), self.frozen(values), self.uncounted(values)]
        outputs.append(checkpoint(self.recomputed, values, use_reentrant=False))
        for turn in range(number % 3):
            outputs += [layer(values + turn) for layer in (self.rare, self.cumulative, self.instance)]
        sum(outputs).square().sum().backward()


def on_ranks(model, updates, size):
    barrier, tables = threading.Barrier(size, timeout=30), {}

    def run(rank):
        def all_reduce(table):
            tables[rank] = table.clone()
            barrier.wait()
            table.copy_(sum(tables.values()))
            barrier.wait()

        own = copy.deepcopy(model)
        backend = SimpleNamespace(world=SimpleNamespace(dp_size=size), all_reduce=all_reduce)
        settings = SimpleNamespace(
            known_micro_batch_size=4, batch_size=4 * MICRO_BATCHES, batchnorm_statistics="all_ranks", orders_sums=False
        )
        statistics = RunningStatistics(own, backend, settings)
        for batches in updates:
            with statistics.in_order(MICRO_BATCHES) as keep:
                for number in range(rank, len(batches), size):
                    own(batches[number], number)
                    keep(MicroBatch(number, {}, []))
        return dict(own.named_buffers())

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


def test_they_are_those_of_a_plain_loop_with_the_same_bits_at_any_world_size():
    model, generator = Norms(), torch.Generator().manual_seed(0)
    updates = [3 + 2 * torch.randn(count, 4, 3, 5, generator=generator) for count in (MICRO_BATCHES, 2, MICRO_BATCHES)]
    first, *others = (buffers for size in (1, 2, 3, 4) for buffers in on_ranks(model, updates, size))
    for batches in updates:
        for number, batch in enumerate(batches):
            model(batch, number)
    torch.testing.assert_close(first, dict(model.named_buffers()), rtol=1e-5, atol=1e-6)
    assert all(runs.gap(first, other) == 0 for other in others)


class Follower(nn.Module):
    """A teacher that takes its student's statistics in each pass, as in mean-teacher training."""

    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.BatchNorm1d(3), nn.BatchNorm1d(3).eval()

    def forward(self, values, number):
        self.teacher.load_state_dict(self.student.state_dict())
        self.student(values)


def test_statistics_that_a_pass_copies_into_a_frozen_layer_are_not_taken_for_its_own_steps():
    updates = [3 + torch.randn(MICRO_BATCHES, 4, 3, generator=torch.Generator().manual_seed(0))] * 4
    (earlier,), (found, _) = on_ranks(Follower(), updates[:-1], 1), on_ranks(Follower(), updates, 2)
    for name in ("running_mean", "running_var", "num_batches_tracked"):
        torch.testing.assert_close(found[f"teacher.{name}"], earlier[f"student.{name}"])


@pytest.mark.parametrize("more", [[], ["training.cuda_graph=true"]])
def test_a_run_keeps_what_torch_keeps_in_one_process(tmp_path, more):
    words = ["model.norm=true", "dataset.size=100", "training.batch_size=16", "training.max_updates=8", *more]
    runs.train(tmp_path / "merged", *words)
    runs.train(tmp_path / "plain", *words, "training.batchnorm_statistics=rank_zero")
    assert runs.gap(tmp_path / "merged", tmp_path / "plain") < 1e-6
    assert runs.weights(tmp_path / "merged")["body.1.num_batches_tracked"] == 7 * 4 + 1
