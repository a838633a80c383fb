"""Images leave the loader workers as bytes, and all that follows gets the floats that the processor gives."""

from types import SimpleNamespace
from typing import ClassVar

import pytest
import torch

import framework
from framework.data.loading import image_bytes
from framework.data.loading.batches import SampleReader
from framework.factory import loader_workers, loaders
from tests.support import runs
from tests.support.multimodal import CONV, shop, write_shop

AUGMENTED = "dataset.image_processor.train=[RandomResizedCrop,{RandomApply:{transforms:[Grayscale]}}]"
SHORT = ["training.batch_size=8", "training.micro_batch_size=4", "training.max_updates=3", "loggers=null"]


class Sees:
    images: ClassVar[list] = []

    def after_update(self, run):
        Sees.images += [batch["image"].cpu() for batch in run.batches]


class Halves:
    def __call__(self, batch):
        return batch | {"image": batch["image"] / 2}


def train(name, *words):
    Sees.images = []
    words = [*shop("shop"), "model=image_only", *CONV, *SHORT, f"callbacks.sees._target_={__name__}.Sees", *words]
    return runs.train(name, *words, config=None)["val"]["loss"], Sees.images


@pytest.fixture
def handed_over(monkeypatch):
    """The types of the images that were normalised after loading."""
    write_shop("shop", 40)
    types, inner = set(), image_bytes.normalised
    monkeypatch.setattr(
        image_bytes, "normalised", lambda pixels, *rest: types.add(pixels.dtype) or inner(pixels, *rest)
    )
    return types


@pytest.mark.parametrize(
    "words",
    [
        [],
        [AUGMENTED, "batch_transforms=[mixup,cutmix]", "training.num_workers=1"],
        [f"batch_transforms.own._target_={__name__}.Halves"],
    ],
    ids=["kept", "mixed", "own transform"],
)
def test_a_run_has_the_bits_that_it_has_with_floats(handed_over, monkeypatch, words):
    loss, images = train("bytes", *words)
    assert handed_over == {torch.uint8}
    monkeypatch.setattr(loaders, "can_stay_bytes", lambda *_: False)
    expected_loss, expected = train("floats", *words)
    assert all(own.is_contiguous() and torch.equal(own, other) for own, other in zip(images, expected, strict=True))
    assert (loss, runs.gap("bytes", "floats")) == (expected_loss, 0)


def test_a_collate_or_a_step_of_ones_own_gets_floats():
    def stays_bytes(collate, steps=None):
        images = type("Images", (), {"__module__": "framework.data", "__getitem__": None})()
        images.image_reader = image_bytes.ImageReader(framework.data.ImageProcessor(train=steps), training=True)
        return image_bytes.can_stay_bytes(SampleReader(images, "train", 0, collate), None)

    assert stays_bytes(framework.DatasetBuilder().collate, ["RandomResizedCrop"])
    assert not stays_bytes(framework.DatasetBuilder().collate, [{"RandomApply": {"transforms": [torch.sqrt]}}])
    assert not stays_bytes(lambda items: items)


@pytest.mark.parametrize(
    ("cores", "side", "room", "training", "expected"),
    [
        (16, 224, 2**36, True, 15),
        (128, 224, 2**36, True, 32),
        (1, 224, 2**36, True, 0),
        (16, 28, 2**36, True, 8),
        (16, 224, 2**36, False, 4),
        (16, 224, 2**29, True, 4),
        (16, 224, 2**26, True, 0),
    ],
)
def test_workers_on_a_gpu_are_the_spare_cores_as_far_as_they_help(monkeypatch, cores, side, room, training, expected):
    monkeypatch.setattr(loader_workers, "_room", lambda: room)
    samples = [{"image": torch.zeros(3, side, side, dtype=torch.uint8)}] * 400
    reader = SampleReader(samples, "train", 0, framework.DatasetBuilder().collate)
    settings = SimpleNamespace(num_workers="auto", batch_size=128)
    placement = SimpleNamespace(cores=cores, nodes=1)
    for device, count in (("cuda", expected), ("cpu", 0)):
        world = SimpleNamespace(device=torch.device(device), placement=placement, size=1, dp_size=1)
        assert loader_workers.loader_workers(reader, settings, world, training) == count


@pytest.mark.gpu
def test_a_gpu_gets_the_images_that_a_cpu_gets(handed_over):
    words = [AUGMENTED, "batch_transforms=[mixup,cutmix]"]
    images, expected = (train(device, *words, f"training.device={device}")[1] for device in ("cuda", "cpu"))
    assert handed_over == {torch.uint8}
    torch.testing.assert_close(images, expected)
