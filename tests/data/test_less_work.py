"""Less padding, less decoding and frozen encoders that run once: each leaves the result as it was."""

import os
import pickle
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
from PIL import Image

import framework
from framework.data.processors import image as image_module
from framework.utils import shared_arrays
from framework.utils.shared_arrays import SharedArrays
from tests.support import runs
from tests.support.multimodal import CONV, TINY, WORDS, shop, write_shop
from tests.support.ranks import assert_finished, run_jobs

SHORT = ["training.batch_size=16", "training.micro_batch_size=4", "training.max_updates=9", "training.num_workers=0"]
CONCAT = ["model=concat", *CONV, *WORDS]
UNPADDED = ["dataset.text_processor.buckets=null", "training.sort_by_length=true"]
FROZEN = ["model.image_encoder.frozen=true", "model.text_encoder.frozen=true"]
ONCE = "training.precompute_frozen=true"
AUGMENTED = "dataset.image_processor.train=[RandomResizedCrop,RandomHorizontalFlip]"


class Sees:
    updates: ClassVar = []

    def after_update(self, run):
        Sees.updates.append(run.batches)


class Unfreezes:
    def after_update(self, run):
        run.model.requires_grad_(True)


@pytest.fixture(autouse=True)
def _shop():
    write_shop("shop", 80)


def train(name, *words, model=CONCAT):
    Sees.updates = []
    runs.train(name, *shop("shop"), *model, *SHORT, f"callbacks.sees._target_={__name__}.Sees", *words, config=None)
    return Sees.updates


def counting(monkeypatch, owner, name):
    calls, inner = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: (calls.append(arguments), inner(*arguments))[1])
    return calls


@pytest.mark.parametrize("sampling", ["shuffle", "balanced"])
def test_sorting_keeps_each_updates_samples_augmentation_and_result(sampling):
    words = [f"training.sampling={sampling}", AUGMENTED]
    for plain, ordered in zip(
        train("plain", *words, "training.sort_by_length=false"), train("sorted", *words, *UNPADDED), strict=True
    ):
        ids = [sorted(name for batch in batches for name in batch["id"]) for batches in (plain, ordered)]
        lengths = torch.cat([batch["text_mask"].sum(1) for batch in ordered]).tolist()
        assert ids[0] == ids[1]
        assert lengths == sorted(lengths, reverse=True)
        assert all(batch["text_mask"][0].all() for batch in ordered)
    assert runs.gap("plain", "sorted") < 1e-4
    assert framework.load_model("sorted").predict(image="shop/photos/0.png", text="small")["label"]


@pytest.mark.parametrize("kind", ["bert", "roberta", "electra", "xlm-roberta", "distilbert"])
@pytest.mark.parametrize("left", [False, True])
def test_packed_texts_give_the_librarys_states_and_gradients(kind, left):
    config = {"model_type": kind, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    encoder = framework.models.TransformersEncoder(config=config, vocab_size=30, pad_id=int(left), packed=True).eval()
    mask = torch.arange(12) < torch.tensor([3, 11, 1, 7, 4, 4, 2])[:, None]
    mask = mask.flip(1) if left else mask
    ids, weights = torch.randint(2, 30, mask.shape).where(mask, int(left)), torch.randn(int(mask.sum()), 16)
    rows = []
    encoder.network.register_forward_hook(lambda _, __, output: rows.append(len(output[0])))
    ours, theirs = encoder({"input_ids": ids, "text_mask": mask.long()}).tokens, encoder.network(ids, mask.long())[0]
    assert rows == [3, 7]
    torch.testing.assert_close(ours[mask], theirs[mask])
    gradients = [torch.autograd.grad((own[mask] * weights).sum(), [*encoder.parameters()]) for own in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_only_some_models_are_packed():
    with pytest.raises(ValueError, match="packed is for the encoders bert"):
        framework.models.TransformersEncoder(config={"model_type": "gpt2"}, packed=True)


@pytest.mark.parametrize("words", [[], [AUGMENTED]])
def test_an_image_is_decoded_once(words, monkeypatch):
    reads = counting(monkeypatch, image_module, "read_image")
    train("kept", *words, "training.max_updates=40")
    kept = len(reads)
    train("forked", *words, "training.max_updates=40", "training.num_workers=1")
    monkeypatch.setattr(shared_arrays, "IS_AVAILABLE", False)
    train("decoded", *words, "training.max_updates=40")
    assert kept < 200 < 500 < len(reads)  # The checks before a run read some too.
    assert runs.gap("kept", "decoded") == runs.gap("forked", "decoded") == 0
    assert not any("memfd:lockstep" in os.path.realpath(path) for path in Path("/proc/self/fd").iterdir())


def test_a_copy_in_a_spawned_worker_shares_the_slots():
    first = SharedArrays.create(2, 12)
    second = pickle.loads(pickle.dumps(first))
    second.put(0, np.ones((2, 3, 3), np.uint8))
    second.put(1, values := np.arange(12, dtype=np.uint8).reshape(3, 2, 2).transpose(1, 2, 0))
    assert first.get(0) is None
    assert np.array_equal(first.get(1), values)
    assert SharedArrays.open(first.address[0], "another", 12) is None
    first.close()
    second.close()


@pytest.mark.parametrize(
    ("steps", "width"),
    [(None, 300), (["RandomHorizontalFlip", "RandomResizedCrop"], 1200), (["RandomCrop"], 2400)],
)
def test_a_draft_is_only_as_small_as_the_steps_allow(steps, width):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.radial_gradient("L").resize((3200, 2400)).convert("RGB").save("large.jpg", exif=exif)
    full, draft = (framework.data.ImageProcessor(96, train=steps, draft=draft) for draft in (False, True))
    assert draft.read_file(Path("large.jpg"), None, training=True).width == width
    assert (draft("large.jpg")["image"] - full("large.jpg")["image"]).abs().max() < 0.05
    assert draft.export_arguments()["draft"]


def test_a_frozen_encoder_runs_once_a_sample(monkeypatch):
    train("each time", *FROZEN)
    passes = counting(monkeypatch, torch.nn.Conv2d, "forward")
    train("once", *FROZEN, ONCE, "dataset.val_fraction=0", "dataset.test_fraction=0")
    assert sum(len(images) for layer, images in passes if layer.in_channels == 3) == 80
    train("whole", *FROZEN, ONCE)
    assert runs.gap("whole", "each time") < 1e-4
    train("extended", *FROZEN, ONCE, "training.max_updates=2")
    train("extended", *FROZEN, ONCE)
    assert runs.gap("whole", "extended") == 0


@pytest.mark.parametrize(
    ("words", "model", "message"),
    [
        ([], CONCAT, "needs a shipped model"),
        ([FROZEN[0], AUGMENTED], CONCAT, "does not augment"),
        (FROZEN[:1], TINY["mmbt"], "reads one vector"),
        ([*FROZEN, f"callbacks.it._target_={__name__}.Unfreezes"], CONCAT, "has been unfrozen"),
    ],
)
def test_vectors_that_would_be_wrong_are_refused(words, model, message):
    with pytest.raises(framework.LockstepError, match=message):
        train("run", ONCE, *words, model=model)


@pytest.mark.ranks
def test_two_ranks_agree_with_one(tmp_path):
    words = [*UNPADDED, FROZEN[0], ONCE]
    Path("empty.yaml").write_text("training: {seed: 0}")
    assert_finished(
        run_jobs(tmp_path, 2, {"two": ["config=empty.yaml", *shop("shop"), *CONCAT, *SHORT, *words]})["two"]
    )
    train("one", *words)
    assert runs.gap("one", "two") < 1e-4


@pytest.mark.slow
def test_spawned_loader_workers_read_a_table():
    words = [*UNPADDED, AUGMENTED, "dataset.val_fraction=0", "dataset.test_fraction=0"]
    train("here", *words)
    train("spawned", *words, "training.num_workers=1", "training.worker_start_method=spawn")
    assert runs.gap("here", "spawned") == 0
