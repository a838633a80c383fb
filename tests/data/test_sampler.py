import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from framework.data.loading.sampler import BatchSampler, MicroBatchSplitter

sizes, batches, seeds = st.integers(1, 400), st.integers(1, 70), st.integers(0, 2**40)
micros, worlds = st.none() | st.integers(1, 80), st.integers(1, 12)


def epoch_of(sampler, epoch):
    first = epoch * sampler.updates_per_epoch + 1
    return [sampler.samples(update).tolist() for update in range(first, first + sampler.updates_per_epoch)]


@given(sizes, batches, seeds, st.integers(0, 10**6))
def test_an_epoch_holds_each_sample_once_and_keeps_its_short_last_batch(size, batch, seed, epoch):
    epoch_batches = epoch_of(BatchSampler(size, batch, seed), epoch)
    assert sorted(np.concatenate(epoch_batches)) == list(range(size))
    assert [len(samples) for samples in epoch_batches] == [batch] * (size // batch) + [size % batch] * (
        size % batch > 0
    )


@given(st.integers(1, 30_000), batches, seeds, st.lists(st.integers(1, 5000), max_size=6), st.booleans())
def test_an_update_does_not_depend_on_what_was_asked_before(size, batch, seed, updates, weighted):
    weights = np.arange(1.0, size + 1) if weighted else None
    used = BatchSampler(size, batch, seed, weights)
    for update in updates:
        assert used.samples(update).tolist() == BatchSampler(size, batch, seed, weights).samples(update).tolist()


@given(sizes, batches, batches, seeds)
def test_the_order_of_an_epoch_does_not_depend_on_the_batch_size(size, first, second, seed):
    orders = [np.concatenate(epoch_of(BatchSampler(size, batch, seed), 1)).tolist() for batch in (first, second)]
    assert orders[0] == orders[1]


@given(st.integers(1, 300), micros, worlds)
def test_dealing_gives_each_sample_to_one_rank_in_as_many_rounds(size, micro, world):
    dealers = [MicroBatchSplitter(micro, rank, world) for rank in range(world)]
    micro_batches = dealers[0].split(size)
    dealt = {number: span for splitter in dealers for number, span in splitter.own(micro_batches).items()}
    assert [position for number in sorted(dealt) for position in dealt[number]] == list(range(size))
    assert all(dealt.values())
    assert sum(len(splitter.own(micro_batches)) for splitter in dealers) == len(micro_batches)
    assert {splitter.accumulation_steps(micro_batches) for splitter in dealers} == {
        max(len(splitter.own(micro_batches)) for splitter in dealers)
    }
    if micro:
        assert micro_batches == MicroBatchSplitter(micro, 0, 1).split(size)
    else:
        assert max(map(len, micro_batches)) - min(map(len, micro_batches)) <= 1


@pytest.mark.parametrize("micro", [None, 3])
def test_1024_ranks_with_plans_of_their_own_cover_an_epoch_once(micro):
    seen = []
    for rank in range(1024):
        sampler, splitter = BatchSampler(4500, 4000, seed=5), MicroBatchSplitter(micro, rank, 1024)
        for samples in (sampler.samples(3), sampler.samples(4)):
            seen += [
                int(samples[position])
                for span in splitter.own(splitter.split(len(samples))).values()
                for position in span
            ]
    assert sorted(seen) == list(range(4500))


def test_shuffles_are_even_and_differ_by_seed_and_epoch():
    orders = np.array([BatchSampler(7, 7, seed).samples(update) for seed in range(30) for update in range(1, 36)])
    visits = np.array([np.bincount(orders[:, position], minlength=7) for position in range(7)])
    assert np.abs(visits - 150).max() < 45  # Four standard deviations.
    large = BatchSampler(10_000_000, 8000, seed=0).samples(1)
    assert abs(np.corrcoef(large[:-1], large[1:])[0, 1]) < 0.05


def test_weighted_draws_follow_the_weights_and_never_take_a_weight_of_zero():
    weights = np.tile([0.0, 1.0, 3.0, 0.0], 5000)
    shares = np.bincount(np.concatenate(epoch_of(BatchSampler(20_000, 512, 1, weights), 0)) % 4, minlength=4) / 20_000
    assert shares[0] == shares[3] == 0
    assert shares[2] == pytest.approx(0.75, abs=0.015)
