"""Data is part of a run."""

import json
import shutil
from pathlib import Path

import pytest

import framework
from framework.cli import lockstep
from framework.errors import ConfigError
from framework.run_folder import fingerprint
from tests.support import runs
from tests.support.multimodal import CONV, WORDS, shop, write_csv, write_shop

SHOP = [*shop("shop"), "model=concat", "model.size=4", *CONV, *WORDS, "loggers.tensorboard=null", "env.save_dir=run"]


def train(*words, updates=2):
    return framework.train(None, [*SHOP, f"training.max_updates={updates}", *words])


def test_new_texts_about_trained_images_are_counted():
    rows = write_shop("shop", 40)
    write_csv("shop/asked.csv", [row | {"title": f"is this {row['title']}"} for row in rows[:8]])
    result = train("dataset.test=asked.csv", "dataset.val_fraction=0")
    assert result["test"]["trained_image_share"] == 1


def test_a_resume_on_changed_data_is_refused_and_so_is_a_finished_runs_result(capsys):
    rows = write_shop("shop", 40)
    first = train()
    write_csv("shop/items.csv", rows[::-1])
    with pytest.raises(ConfigError, match=r"since this run finished: shop/items\.csv has changed"):
        train()
    assert train("checkpoint.resume=force") == first
    assert "The results below are of the old data" in capsys.readouterr().err
    with pytest.raises(ConfigError, match=r"(?s)since the run was trained.*cut anew.*dataset\.test"):
        train("run_type=test")
    write_csv("shop/new.csv", write_shop("new", 8))
    for words in (["checkpoint.resume=force"], ["dataset.test=new.csv", "dataset.check_overlap=false"]):
        assert train("run_type=test", *words).save_dir.parent == Path("run/eval").resolve()
    with pytest.raises(ConfigError, match=r"(?s)shop/items\.csv has changed.*checkpoint\.resume=force"):
        train(updates=3)

    write_csv("shop/items.csv", rows)  # A new date is no change.
    train(updates=3)
    shutil.copy("shop/photos/0.png", "shop/photos/1.png")
    with pytest.raises(ConfigError, match=r"shop/photos/1\.png has changed"):
        train(updates=4)
    train("checkpoint.resume=force", updates=4)
    train(updates=5)

    Path("run/fingerprint.json").unlink()  # As the first release left its runs.
    write_csv("shop/items.csv", rows[::-1])
    train(updates=6)
    shutil.rmtree("shop")
    capsys.readouterr()
    train(updates=6)
    assert "changed" not in capsys.readouterr().err


def test_an_attribute_that_hides_the_hook_is_named():
    with pytest.raises(framework.DataError, match=r"HidesTheHook\.data_files hides"):
        runs.train("run", "dataset._target_=lab.parts.HidesTheHook")


def test_a_file_that_the_config_names_for_a_plain_dataset_counts():
    Path("rows.json").write_text("[1]")
    Path("cache.json").write_text("[1]")
    words = ["dataset._target_=lab.parts.FromFile", "dataset.path=rows.json", "dataset.cache_file=cache.json"]
    runs.train("run", *words, "training.max_updates=1")
    Path("cache.json").write_text("[2]")
    runs.train("run", *words, "training.max_updates=2")
    Path("rows.json").write_text("[2]")
    with pytest.raises(ConfigError, match=r"rows\.json has changed"):
        runs.train("run", *words, "training.max_updates=3")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda: Path("data/a/0").rename("data/a/9"), "data/a/0 is gone"),
        (lambda: Path("data/a/5").write_text("5"), "data/a/5 is new"),
        (lambda: Path("data/a/1").write_text("7"), "data/a/1 has changed"),
        (lambda: Path("data/a/.DS_Store").write_text("7"), None),
    ],
)
def test_a_folders_changes_are_named(change, words):
    Path("data/a").mkdir(parents=True)
    for number in range(3):
        Path(f"data/a/{number}").write_text(str(number))
    fingerprint.keep(run := fingerprint.RunFolder("run"), fingerprint.take([Path("data")], {}))
    change()
    assert list(fingerprint.changed_since(run)) == [words] * bool(words)


def test_what_was_understood_is_shown_before_training_and_by_inspect(capsys):
    write_shop("shop", 40)
    assert lockstep.main(["inspect", *SHOP, "training.max_updates=1", "launcher.nproc_per_node=4", "--samples=2"]) == 0
    inspected = capsys.readouterr().out
    assert not Path("run").exists()
    train()
    counts = json.loads(Path("run/run.json").read_text())["info"]["class_counts"]
    for shown, samples in ((inspected, 6), (capsys.readouterr().out, 1)):
        assert "Samples: train 26, val 4, test 10." in shown
        assert "image from 'photo', text from 'title', label from 'category'" in shown
        assert f"4 classes: large blue ({counts[0]}), large red ({counts[1]})" in shown
        assert shown.count("as the model gets it") == shown.count("float32 [1, 3, 16, 16], from") == samples


@pytest.mark.parametrize("key", ["env.save_dir", "env.data_dir", "checkpoint.init_from"])
def test_a_url_is_no_folder(key):
    with pytest.raises(ConfigError, match=f"{key}: memory://bucket/run is a URL"):
        framework.train("digits", [f"{key}=memory://bucket/run"])
