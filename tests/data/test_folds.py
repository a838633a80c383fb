"""Cross-validation."""

from collections import Counter
from pathlib import Path

import pytest

import framework
from framework import data
from tests.support import multimodal, tables
from tests.support.generated import write_fashion, write_photos


def builder_of(name):
    rows = [{"id": n, "image": f"photos/red/{n // 3}.png", "text": f"word{n}", "label": n % 2} for n in range(60)]
    for row in rows:
        Path(row["image"]).parent.mkdir(parents=True, exist_ok=True)
        Path(row["image"]).write_bytes(tables.picture(row["id"] // 3))
    multimodal.write_csv("rows.csv", rows)
    write_photos(Path("folder"), each=20)
    write_fashion(Path("fashion"))
    return {
        "annotations": lambda **own: data.Annotations(data_dir="cache", train="rows.csv", **own),
        "image_folder": lambda **own: data.ImageFolder("folder", **own),
        "digits": data.Digits,
        "fashion": lambda **own: data.FashionMNIST("cache", root="fashion", **own),
        "splits": lambda **own: data.Splits([{"id": number} for number in range(41)], **own),
    }[name]


def ids_of(builder):
    builder.prepare_data()
    splits = {split: builder.load(split) or [] for split in ("train", "val", "test")}
    items = {split: [own[index] for index in range(len(own))] for split, own in splits.items()}
    return {split: [str(item["id"]) for item in items[split]] for split in items}


@pytest.mark.parametrize("name", ["annotations", "image_folder", "digits", "fashion", "splits"])
def test_each_sample_is_validated_once_and_the_test_split_stays(name):
    make = builder_of(name)
    whole, folds = ids_of(make()), [ids_of(make(folds=4, fold=fold)) for fold in range(4)]
    pool = sorted(whole["train"] + whole["val"])
    assert sorted(sample for fold in folds for sample in fold["val"]) == pool
    assert all(sorted(fold["train"] + fold["val"]) == pool and fold["test"] == whole["test"] for fold in folds)
    sizes = [len(fold["val"]) for fold in folds]
    assert max(sizes) - min(sizes) <= (3 if name == "annotations" else 1)
    if name == "annotations":
        assert all(set(Counter(int(sample) // 3 for sample in fold["val"]).values()) == {3} for fold in folds)
    if name == "image_folder":
        assert {count for fold in folds for count in Counter(own[0] for own in fold["val"]).values()} == {4, 5}


def test_what_is_learnt_from_the_training_split_is_each_folds_own():
    make = builder_of("annotations")
    multimodal.write_csv("houses.csv", tables.houses())
    centres = set()
    for fold in range(3):
        trained = ids_of(builder := make(folds=3, fold=fold))["train"]
        assert builder.info()["words"] == sorted(f"word{sample}" for sample in trained)
        (table := data.Table(data_dir="cache", train="houses.csv", target="town", folds=3, fold=fold)).prepare_data()
        centres.add(repr(table.info()["table_columns"]))
    assert len(centres) == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["dataset.folds=3"], r"set dataset.fold to a number from 0 to 2 or, in a sweep, to 'range\(3\)'"),
        (["dataset.folds=3", "dataset.fold=3"], "from 0 to 2"),
        (["dataset.fold=0"], "fold is set, and folds is not"),
        (["dataset.folds=3", "dataset.fold=0", "dataset.val=rows.csv"], "has a val split of its own"),
        (["dataset.folds=30", "dataset.fold=0"], "only 18 samples or groups"),
    ],
)
def test_folds_that_cannot_be_made_are_refused(words, message):
    builder_of("annotations")
    with pytest.raises(framework.ConfigError, match=message):
        framework.train("digits", ["dataset=annotations", "dataset.train=rows.csv", "model=mlp", *words])
