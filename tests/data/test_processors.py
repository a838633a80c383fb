from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given, strategies
from PIL import Image

import framework
from framework.data.processors.tokenizers import split_words
from framework.targets.answers import SoftTargets, choose_answers, normalise


@pytest.mark.parametrize(
    ("answer", "form"),
    [
        ("The Two  Dogs.", "2 dogs"),
        ("none", "0"),
        ("1,000", "1000"),
        ("11.98/kg", "11.98 kg"),
        ("12:40", "12:40"),
        ("t-shirt", "t shirt"),
        ("black - white-ish", "black whiteish"),
        ("dont know!", "don't know"),
        ("couldnt've", "couldn't've"),
        ("lets\tgo", "lets go"),
        ("a", ""),
        ("Café", "café"),
    ],
)
def test_answers_are_normalised_as_the_challenge_does(answer, form):
    assert normalise(answer) == form


@given(strategies.lists(strategies.sampled_from(["2", "two", "Two.", "3", "a dog"]), min_size=10, max_size=10))
def test_a_soft_target_is_the_mean_accuracy_against_each_nine_people(given_answers):
    answers = ["two", "3", "dog", "cat"]
    clean = normalise if len(set(given_answers)) > 1 else str
    expected = [
        np.mean([min(1, [*map(clean, nine)].count(clean(answer)) / 3) for nine in combinations(given_answers, 9)])
        for answer in answers
    ]
    assert SoftTargets(answers)(given_answers).tolist() == pytest.approx(expected)


def test_soft_targets_by_the_number_of_people():
    targets = SoftTargets(["x"])
    assert [float(targets(["x"] * n + ["y"] * (10 - n))) for n in range(5)] == pytest.approx([0, 0.3, 0.6, 0.9, 1])
    assert (float(targets(["two"] * 10)), float(SoftTargets(["2"])(["two"] * 10)), float(targets(["x"]))) == (0, 0, 1)


def test_an_answer_is_named_by_its_commonest_spelling():
    assert choose_answers({"t shirt": 2, "t-shirt": 3, "yes": 4, "rare": 1}, most=2) == ["t-shirt", "yes"]


def test_words_in_several_scripts():
    assert split_words("Cafe\u0301's 2nd नमस्ते 猫が好き!") == ["café", "'", "s", "2nd", "नमस्ते", *"猫が好き!"]


def test_text_is_cut_and_padded_to_a_bucket():
    process = framework.data.TextProcessor(words=["a"], buckets=[4, 8, 99], max_length=10)
    batches = [process.collate([process("a " * count), process("")]) for count in (0, 3, 4, 8, 50)]
    assert [batch["input_ids"].shape[1] for batch in batches] == [4, 4, 8, 10, 10]
    assert process.collate([process("A new"), process("")])["input_ids"].tolist() == [[2, 4, 1, 0], [2, 0, 0, 0]]
    assert batches[2]["text_mask"].sum(1).tolist() == [5, 1]


def test_masking_follows_berts_shares_and_spares_special_tokens():
    torch.manual_seed(0)
    process = framework.data.TextProcessor(words=[f"w{n}" for n in range(999)], max_length=101, mask_probability=0.15)
    batch = process.collate([process("w5 " * 100) for _ in range(400)] + [process("")])
    inputs, chosen = batch["input_ids"], batch["masked"]
    assert not chosen[:, 0].any()
    assert not chosen[-1].any()
    assert (batch["word_targets"][chosen] == 9).all()
    assert (inputs[:-1, 1:][~chosen[:-1, 1:]] == 9).all()
    shares = [chosen[:-1, 1:], inputs[chosen] == 3, inputs[chosen] == 9]
    assert [float(share.float().mean()) for share in shares] == pytest.approx([0.15, 0.8, 0.1], abs=0.015)


def test_image_steps_are_torchvisions_and_the_config_beats_the_models_wishes():
    from torchvision.transforms import v2

    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (30, 40, 3), np.uint8))
    flip = {"RandomApply": {"p": 1.0, "transforms": [{"RandomHorizontalFlip": {"p": 1.0}}]}}
    steps = [{"Resize": {"interpolation": "bicubic"}}, "CenterCrop"]
    process = framework.data.ImageProcessor(12, train=[*steps, flip], eval=steps)
    process.configure({"size": 99, "mean": [0.5] * 3, "std": [0.25] * 3})
    theirs = [v2.PILToTensor(), v2.Resize(12, v2.InterpolationMode.BICUBIC), v2.CenterCrop(12)]
    expected = v2.Compose([*theirs, v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.25] * 3)])(image)
    torch.testing.assert_close(process(image)["image"], expected)
    torch.testing.assert_close(process(image, training=True)["image"], expected.flip(2))


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ("RandomFlip", "has no step 'RandomFlip'. Did you mean"),
        ("{ColorJitter:{brigthness:0.1}}", "Did you mean 'brightness'"),
        ("{Normalize:{mean:[0],std:[1]}}", "leave out Normalize"),
        ("{Resize:32}", "takes its arguments by name"),
        ("RandomRotation", "missing 1 required"),
    ],
)
def test_a_bad_step_is_refused_before_any_data_is_read(step, words):
    with pytest.raises(framework.ConfigError, match=f"dataset.image_processor: .*{words}"):
        framework.train("image_folder", ["dataset.root=nowhere", f"dataset.image_processor.train=[{step}]"])


def test_region_files_are_padded_and_never_unpickled():
    process = framework.data.RegionProcessor(max_regions=20)
    np.save("a.npy", np.ones((3, 5), np.float16))
    np.savez("b.npz", features=np.ones((30, 5)), boxes=np.full((30, 4), 0.5))
    assert process.collate([process("a.npy")])["features"].shape == (1, 12, 5)
    assert process.collate([process("a.npy"), process("b.npz")])["region_mask"].sum(1).tolist() == [3, 20]
    np.save("objects.npy", np.array({"features": 1}))
    np.savez("pixels.npz", features=np.ones((1, 5)), boxes=[[0, 0, 640, 480]])
    for name, words in (("objects.npy", "pickle"), ("pixels.npz", "in pixels"), ("gone.npy", "No such file")):
        with pytest.raises(framework.DataError, match=f"{name} cannot be read.*{words}"):
            process(name)
