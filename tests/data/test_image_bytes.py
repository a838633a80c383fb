"""Images leave the loader workers as bytes, and all that follows gets the floats that the processor gives."""

from types import SimpleNamespace
from typing import ClassVar

import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import framework
from framework.data.items import ignores_pixels
from framework.data.loading import image_bytes
from framework.data.loading.batches import SampleReader
from framework.factory import loaders
from framework.factory.speedups import loader_workers
from tests.support import runs
from tests.support.multimodal import CONV, shop, write_shop

AUGMENTED = "dataset.image_processor.train=[RandomResizedCrop,{RandomApply:{transforms:[Grayscale]}}]"
SHORT = ["training.batch_size=8", "training.micro_batch_size=4", "training.max_updates=3", "loggers=null"]


class Sees:
    images: ClassVar[list] = []

    def after_update(self, run):
        Sees.images += [batch["image"] for batch in run.batches]


class Halves:
    def __call__(self, batch):
        return batch | {"image": batch["image"] / 2}


class Timed:
    """Each sample moves the clock on."""

    def __init__(self, monkeypatch, side, seconds):
        self.image, self.reads = torch.zeros(3, side, side, dtype=torch.uint8), 0
        monkeypatch.setattr(loader_workers, "time", SimpleNamespace(perf_counter=lambda: self.reads * seconds))

    def __len__(self):
        return 400

    def __getitem__(self, index):
        self.reads += 1
        return {"image": self.image}


def automatic_workers(samples, device, cores, training):
    reader = SampleReader(samples, "train", 0, framework.DatasetBuilder().collate)
    placement = SimpleNamespace(cores=cores, nodes=1)
    world = SimpleNamespace(device=torch.device(device), placement=placement, size=1, dp_size=1)
    return loader_workers.loader_workers(reader, SimpleNamespace(num_workers="auto", batch_size=128), world, training)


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
    def stays_bytes(collate, steps=None, mark=ignores_pixels):
        images = type("Images", (), {"__getitem__": mark(lambda self, index: None)})()
        images.image_reader = image_bytes.ImageReader(framework.data.ImageProcessor(train=steps), training=True)
        return image_bytes.can_stay_bytes(SampleReader(images, "train", 0, collate), None)

    assert stays_bytes(framework.DatasetBuilder().collate, ["RandomResizedCrop"])
    assert not stays_bytes(framework.DatasetBuilder().collate, [{"RandomApply": {"transforms": [torch.sqrt]}}])
    assert not stays_bytes(lambda items: items)
    assert not stays_bytes(framework.DatasetBuilder().collate, mark=lambda method: method)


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
    samples = Timed(monkeypatch, side, seconds=3e-3)
    assert [automatic_workers(samples, device, cores, training) for device in ("cuda", "cpu")] == [expected, 0]
    assert samples.reads <= 4


@pytest.mark.parametrize(("seconds", "expected"), [(1e-6, 0), (1e-4, 8)])
def test_batches_that_are_read_sooner_than_handed_over_get_no_workers(monkeypatch, seconds, expected):
    monkeypatch.setattr(loader_workers, "_room", lambda: 2**36)
    assert automatic_workers(Timed(monkeypatch, 8, seconds), "cuda", 16, training=True) == expected


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest"])
def test_a_random_crop_has_the_pixels_and_the_draws_of_torchvision(interpolation):
    pixels = torch.randint(256, (75, 100, 3), dtype=torch.uint8)
    steps = [{"RandomResizedCrop": {"interpolation": interpolation}}, {"ColorJitter": {"contrast": 0.4}}]
    ours = framework.data.ImageProcessor(48, train=steps, mean=[0], std=[1])
    theirs = v2.Compose([v2.RandomResizedCrop(48, interpolation=v2.InterpolationMode(interpolation))])
    theirs.transforms.append(v2.ColorJitter(contrast=0.4))
    for seed in range(20):
        torch.manual_seed(seed)
        expected = theirs(pixels.permute(2, 0, 1)) * (1 / 255)
        torch.manual_seed(seed)
        assert torch.equal(ours(Image.fromarray(pixels.numpy()), training=True)["image"], expected)


@pytest.mark.gpu
def test_a_gpu_gets_the_images_that_a_cpu_gets(handed_over):
    """A callback gets them on the host."""
    words = [AUGMENTED, "batch_transforms=[mixup,cutmix]", "training.num_workers=2"]
    images, expected = (train(device, *words, f"training.device={device}")[1] for device in ("cuda", "cpu"))
    assert handed_over == {torch.uint8}
    torch.testing.assert_close(images, expected)
