"""No held-out sample is a copy of one that is trained on, or else the result says how many are."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import TensorDataset

import framework
from tests.support.multimodal import contents, prepared, write_shop

TEXT = {"model_needs": {"text": {}, "label": {}}}


def noise(rows, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.random((rows, 4)).round(4), columns=list("abcd"))
    return frame.assign(y=random.choice(["no", "yes"], rows))


def saved(frame, name="rows.csv"):
    frame.to_csv(name, index=False)
    return name


def table(frame, **arguments):
    needs = {"row": {}, "label": {}}
    return prepared(framework.data.Table, train=saved(frame), target="y", model_needs=needs, **arguments)


def values_by_split(builder, values):
    return {split: {values[item["id"]] for item in items} for split, items in contents(builder).items()}


def assert_apart(splits):
    assert all(splits.values())
    assert sum(map(len, splits.values())) == len(set.union(*splits.values()))


@pytest.mark.parametrize("arguments", [{}, {"folds": 3, "fold": 1}])
def test_copies_stay_together_and_sorting_moves_no_row(arguments):
    frame = pd.concat([noise(100)] * 3, ignore_index=True)
    assert_apart(before := values_by_split(table(frame, **arguments), frame.a))
    frame = frame.sort_values("b", ignore_index=True)
    assert values_by_split(table(frame, **arguments), frame.a) == before


def test_so_do_texts_in_another_case_and_images_under_another_name():
    texts = [f"text number {n}" for n in range(50)]
    frame = pd.DataFrame({"text": texts + [f" {text.upper()}" for text in texts], "label": [0, 1] * 50})
    assert_apart(values_by_split(prepared(train=saved(frame), **TEXT), texts * 2))
    write_shop(".", 30)
    shutil.copytree("photos", "copies")
    frame = pd.DataFrame({"image": [f"{folder}/{n}.png" for folder in ("photos", "copies") for n in range(30)]})
    builder = prepared(train=saved(frame), model_needs={"image": {"size": 2}})
    assert_apart(values_by_split(builder, [*range(30)] * 2))


def test_the_share_of_copies_in_a_file_is_reported_and_over_half_is_refused():
    frame = noise(200)
    mixed = saved(pd.concat([frame[:30], noise(70, 1)]), "mixed.csv")
    assert table(frame, test=mixed, val_fraction=0).split_shares()["test"] == {"overlap_share": 0.3}
    copy = saved(frame[::-1], "copy.csv")
    with pytest.raises(framework.ConfigError, match=r"dataset\.test.*90% .*copy\.csv:\d"):
        table(frame, test=copy).split_shares()
    assert table(frame, test=copy, check_overlap=False).split_shares()["test"] == {"overlap_share": 0.9}
    assert not table(frame, test="rows.csv").split_shares()["test"]


def test_inputs_with_few_values_repeat_by_nature():
    def survey(seed):
        return noise(400, seed).pipe(lambda own: own.assign(**{name: own[name] // 0.34 for name in "abcd"}))

    builder = table(survey(0), test=saved(survey(1), "new.csv"))
    assert not any(builder.split_shares().values())
    assert len(builder.load("val")) == 40


def test_an_evaluation_refuses_a_copy_of_the_training_file():
    words = ["dataset=table", "model=tabular", f"dataset.train={saved(noise(100))}", "dataset.target=y"]
    run = framework.train(None, [*words, "training.max_updates=1", "loggers=null"]).save_dir
    with pytest.raises(framework.ConfigError, match="copies of samples that are trained on"):
        framework.train(run, ["run_type=test", f"dataset.test={saved(noise(100), 'copy.csv')}"])


@pytest.mark.parametrize(
    "cells", [["Train", "Test"] * 50, ["train", "train", "", "test"] * 25, ["train", "holdout"] * 50]
)
def test_a_column_that_names_the_splits_is_not_left_unread(cells):
    frame = noise(100).assign(subset=cells)
    with pytest.raises(framework.DataError, match=r"(?s)dataset\.columns\.split.*'subset'"):
        table(frame)
    assert len(table(frame, ignore="subset").load("test")) == 10
    with pytest.raises(framework.DataError, match="'subset' is not read as the split"):
        prepared(train=saved(frame.rename(columns={"a": "text", "y": "label"})), **TEXT)


@pytest.mark.parametrize(
    "column",
    [
        lambda y: np.where(y == "yes", "2021-03-04", ""),  # The day on which a customer left.
        lambda y: np.where(y == "yes", np.random.default_rng(1).uniform(1, 48, len(y)).round(1), 0),
        lambda y: np.where(y == "yes", "the customer has left us for good", "the customer is still with us"),
    ],
    ids=["missing", "refund", "sentence"],
)
def test_a_column_that_gives_the_target_is_refused(column):
    frame = noise(300)
    with pytest.raises(framework.DataError, match=r"dataset\.ignore=\[told\]"):
        table(frame.assign(told=column(frame.y)))


def test_a_class_that_a_threshold_defines_is_learnt_and_the_column_is_named(caplog):
    table(noise(300).pipe(lambda own: own.assign(y=own.a > 0.5)))
    assert "'a' tells much of the target" in caplog.text


def test_a_missing_cell_meets_no_rule_under_not_and_and():
    frame = noise(120).assign(year=[2010, 2015, None] * 40, make="audi")
    splits = values_by_split(table(frame, splits={"test": "not (year > 2013 and make == 'audi')"}), frame.index % 3)
    assert splits["test"] == {0}


class Noisy(TensorDataset):
    def __getitem__(self, index):
        point, target = super().__getitem__(index)
        return point + torch.randn(3), target


def test_a_fraction_of_a_torch_dataset_keeps_copies_together_and_is_not_augmented():
    tensors = torch.randn(40, 3, generator=torch.Generator().manual_seed(0)).repeat(3, 1), torch.zeros(120)
    plain = TensorDataset(*tensors)
    for arguments in ({"val_fraction": 0.25}, {"folds": 4, "fold": 2}):
        with pytest.raises(framework.ConfigError, match=r"(?s)augmented.*dataset\.val_from"):
            framework.data.Splits(Noisy(*tensors), **arguments).load("val")
        for builder in (
            framework.data.Splits(plain, **arguments),
            framework.data.Splits(Noisy(*tensors), val_from=plain, **arguments),
        ):
            train, val = builder.load("train"), builder.load("val")
            assert_apart({"train": {n % 40 for n in train.indices}, "val": {n % 40 for n in val.indices}})
            assert (len(val), val[0][0].tolist()) == (30, tensors[0][val.indices[0]].tolist())
