"""Reading a batch at once, and seeding no more than is needed, give what reading sample by sample does."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Subset

import framework
from framework.data.datasets.small_images import small_images
from framework.data.loading.batches import SampleReader
from framework.utils.seeding import Draws, key, sample_keys, seed_all
from tests.support import runs

CPU = torch.device("cpu")
COLLATE = framework.DatasetBuilder().collate
DRAWS = {"torch": lambda: float(torch.rand(())), "numpy": np.random.randn, "python": random.random, "none": float}


class Drawing:
    def __init__(self, kinds):
        self.kinds = kinds

    def __getitem__(self, index):
        return {"value": float(DRAWS[self.kinds[index]]())}


@given(st.lists(st.sampled_from(list(DRAWS)), min_size=1, max_size=12), st.integers(1, 4))
def test_a_generator_that_is_drawn_from_late_is_keyed_all_the_same(kinds, size):
    expected = []
    for index, kind in enumerate(kinds):
        seed_all(int(sample_keys(key(0, "train", 3), [index])[0]))
        expected.append(float(DRAWS[kind]()))
    reader, indices = SampleReader(Drawing(kinds), "train", 0, COLLATE), range(len(kinds))
    micro_batches = [indices[start : start + size] for start in indices[::size]]
    assert [
        value
        for micro_batch in micro_batches
        for value in reader.read_batch(micro_batch, 3, micro_batch)["value"].tolist()
    ] == expected


def test_draws_depend_on_the_sample_and_are_uniform_and_independent():
    def table(seed, samples):
        draws = Draws(seed, samples, CPU)
        return torch.cat([draws.uniform(2), draws.uniform()[:, None], draws.integers(1000, 1) / 1000], 1)

    whole = table(1, range(20000))
    assert torch.equal(table(1, [70, 3]), whole[[70, 3]])
    assert 0 <= whole.min() <= whole.max() < 1
    assert (whole.T.sort().values - torch.linspace(0, 1, 20000)).abs().max() < 0.015
    columns = torch.cat([whole, table(2, range(20000)), whole.roll(1, 0)], 1)
    assert (torch.corrcoef(columns.T) - torch.eye(12)).abs().max() < 0.03


def test_each_image_is_a_shifted_and_perhaps_flipped_copy_and_all_of_them_occur():
    image = torch.arange(1, 13).view(1, 3, 4)
    split = small_images(image.expand(400, 3, 4), torch.zeros(400), torch.arange(400), 1, shift=1, flip=True)
    padded = torch.nn.functional.pad(image, [1] * 4).float()
    crops = [padded[:, top : top + 3, left : left + 4] for top in range(3) for left in range(3)]
    found = split.get_batch(range(400), Draws(0, range(400), CPU))["image"]
    assert {str(item.tolist()) for item in found} == {str(c.tolist()) for crop in crops for c in (crop, crop.flip(-1))}


def test_columns_of_any_kind_give_what_collating_would_also_behind_a_wrapper():
    columns = {"id": ["007", "b", "c"], "x": np.eye(3, dtype=np.float32)[::-1], "targets": range(3), "w": [0.5, 1, 2.0]}
    split = framework.InMemory(columns)
    whole = SampleReader(split, "train", 0, COLLATE, True).read_batch([2, 0], 0, [2, 0])
    wrapped = SampleReader(Subset(split, [0, 1, -1]), "train", 0, COLLATE).read_batch([2, 0], 0, [2, 0])
    assert whole.pop("id") == wrapped.pop("id") == ["c", "007"]
    torch.testing.assert_close(whole, wrapped)
    assert (whole["x"].tolist(), whole["targets"].tolist()) == ([[1, 0, 0], [0, 0, 1]], [2, 0])
    with pytest.raises(framework.DataError, match=r"one length.*'x': 3, 'targets': 2"):
        framework.InMemory({"x": torch.zeros(3), "targets": [1, 2]})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_batched_augmentation_is_the_same_for_any_cut_and_with_workers(tmp_path, device):
    words = ["dataset=digits", "dataset.shift=1", "model=mlp", "training.max_updates=8", f"training.device={device}"]
    words += runs.FULL_PRECISION
    cases = {"micro-batches": [], "whole": ["training.micro_batch_size=null"], "workers": ["training.num_workers=2"]}
    for name, extra in (cases | {"still": ["dataset.shift=0"]}).items():
        runs.train(tmp_path / name, *words, *extra)
    assert max(runs.gap(tmp_path / "micro-batches", tmp_path / name) for name in cases) < 1e-5
    assert runs.gap(tmp_path / "micro-batches", tmp_path / "still") > 1e-3


MEAN = torch.ones(8)


class Noisy(framework.DatasetBuilder):
    def __init__(self, on_cpu_only: bool):
        self.on_cpu_only = on_cpu_only

    def load(self, split):
        return framework.InMemory({"id": range(30), "x": torch.randn(30, 8), "targets": [0, 1, 2] * 10}, self.transform)

    def transform(self, batch, draws):
        return batch | {"x": torch.randn_like(batch["x"]) + batch["x"] - (MEAN if self.on_cpu_only else 1)}


@pytest.mark.parametrize("on_cpu_only", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_transform_that_draws_from_torch_resumes_exactly(tmp_path, capsys, device, on_cpu_only):
    words = [f"dataset={{_target_:{__name__}.Noisy,on_cpu_only:{on_cpu_only}}}", "model.num_classes=3"]
    words += ["training.max_updates=6", f"training.device={device}", "training.deterministic=true"]
    runs.train(tmp_path / "straight", *words)
    runs.interrupt(tmp_path / "resumed", 2, *words)
    runs.train(tmp_path / "resumed", *words)
    assert runs.gap(tmp_path / "straight", tmp_path / "resumed") == 0
    assert ("stays on the CPU" in capsys.readouterr().err) == (on_cpu_only and device == "cuda")
