"""Multimodal runs on two and three ranks, each behind one launch, against the same run on one."""

import csv

import pytest

from tests.support import runs
from tests.support.multimodal import CONV, TINY, WORDS, shop, write_coco, write_json_lines, write_shop
from tests.support.ranks import assert_finished, run_jobs

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), pytest.mark.xdist_group("models on ranks")]

# Plain SGD, so that weights differ as gradients do.
SGD = ["optimizer=sgd", "optimizer.momentum=0", "optimizer.lr=0.1", "training.max_updates=3", "loggers=null"]
PIECES = [*SGD, "training.batch_size=12", "training.micro_batch_size=5"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    rows = write_shop(folder / "shop", count=48)
    write_coco(folder / "coco", images=13)
    (folder / "empty.yaml").write_text("training: {seed: 0}\n")
    ids = ["zebra", 7, "00123", "007", "é 1", 3, "1e5", "-4", "b", "a", "10", 9]
    write_json_lines(
        folder / "shop" / "unsorted.jsonl",
        [{"id": own, "photo": row["photo"], "title": row["title"]} for own, row in zip(ids, rows, strict=False)],
    )
    whole = (folder / "coco" / "train2017" / "000000001012.jpg").read_bytes()
    write_coco(folder / "cut", images=13)
    (folder / "cut" / "train2017" / "000000001012.jpg").write_bytes(whole[:-25])
    return folder


def alone(folder, name, words):
    return runs.train(folder / f"{name}-alone", *words, config=folder / "empty.yaml")


def together(folder, world_size, jobs):
    return run_jobs(
        folder, world_size, {name: [f"config={folder / 'empty.yaml'}", *words] for name, words in jobs.items()}
    )


def coco(root):
    data = [
        "dataset=coco_captions",
        f"dataset.root={root}",
        "dataset.image_processor.size=16",
        "dataset.val_fraction=0",
    ]
    return [*data, "model=dual_encoder", "objective=contrastive", "model.size=8", *CONV, *WORDS, *SGD]


def mixture(folder):
    members = {"shop": "annotations", "captions": "coco_captions"}
    words = ["dataset=mixture", *(f"dataset@dataset.datasets.{name}={kind}" for name, kind in members.items())]
    words += [word.replace("dataset.", "dataset.datasets.shop.") for word in shop(folder / "shop")[1:]]
    captions = (f"root={folder / 'coco'}", "mismatch=0.5", "val_fraction=0.2", "image_processor.size=16")
    words += [f"dataset.datasets.captions.{word}" for word in captions]
    return [*words, *TINY["concat"], *PIECES, "dataset.sampling=round_robin", "training.max_updates=7"]


@pytest.fixture(scope="module")
def two(folder):
    jobs = {name: [*shop(folder / "shop"), *words, *PIECES] for name, words in TINY.items()}
    jobs["mmbt-fsdp"] = [*jobs["mmbt"], "backend=fsdp", "backend.shard_modules=[BertLayer]"]
    jobs |= {"mixture#first": [*mixture(folder), "training.max_updates=3"], "mixture": mixture(folder)}
    for form in ("jsonl", "csv"):
        predicting = ["run_type=predict", "dataset.test=unsorted.jsonl", f"prediction.format={form}"]
        jobs[f"concat#{form}"] = [*jobs["concat"], *predicting]
    jobs["cut"] = [
        *coco(folder / "cut"),
        "training.num_workers=1",
        "training.sampling=sequential",
        "training.batch_size=4",
    ]
    jobs["cut"] += ["training.max_updates=9"]
    return jobs, together(folder, 2, jobs)


@pytest.mark.parametrize("name", [*TINY, "mmbt-fsdp"])
def test_two_ranks_train_a_model_as_one_does(folder, two, name):
    jobs, outcomes = two
    assert_finished(outcomes[name])
    reference = alone(folder, name, [word for word in jobs[name] if not word.startswith("backend")])
    assert runs.gap(folder / name, reference.save_dir) < 1e-5
    assert outcomes[name][0]["result"]["test"] == pytest.approx(reference["test"], abs=1e-5)
    assert [outcome["left"] for outcome in outcomes[name]] == [{}, {}] or name == "text_only"  # The first to import.


def test_a_mixture_that_is_resumed_on_two_ranks_ends_as_on_one(folder, two):
    _, outcomes = two
    assert_finished(outcomes["mixture#first"] + outcomes["mixture"])
    assert "Continuing from update 3" in (folder / "mixture" / "logs" / "rank0.log").read_text()
    reference = alone(folder, "mixture", mixture(folder))
    assert runs.gap(folder / "mixture", reference.save_dir) < 1e-5
    assert outcomes["mixture"][0]["result"]["test"] == pytest.approx(reference["test"], abs=1e-5)


def test_predictions_keep_the_files_order_and_its_ids(folder, two):
    assert_finished(two[1]["concat#jsonl"] + two[1]["concat#csv"])
    ids = [row["id"] for row in runs.json_lines(folder / "shop" / "unsorted.jsonl")]
    (predictions,) = (folder / "concat" / "eval").glob("*/predictions")
    assert [row["id"] for row in runs.json_lines(predictions / "test.jsonl")] == ids
    with (predictions / "test.csv").open(encoding="utf-8") as file:
        assert [row["id"] for row in csv.DictReader(file)] == list(map(str, ids))


def test_a_jpeg_cut_short_stops_all_ranks_with_its_path_and_id(folder, two):
    for outcome in two[1]["cut"]:
        assert outcome["code"] == 2
        assert "cut/train2017/000000001012.jpg (id 202" in outcome["error"]
        assert "truncated" in outcome["error"]


@pytest.fixture(scope="module")
def three(folder):
    # Batches of 12, 12 and 2: in the last, one rank has no sample.
    words = [*coco(folder / "coco"), "training.batch_size=12"]
    jobs = {f"contrastive-{backend}": [*words, f"backend={backend}"] for backend in ("ddp", "fsdp")}
    jobs["contrastive-buckets"] = [*words, "backend=ddp", "backend.bucket_mb=0.001"]
    jobs["contrastive-micro-batches"] = [*words, "training.micro_batch_size=7"]
    accumulated = [*words, "training.micro_batch_size=3"]  # One rank has two micro-batches, and the others a filler.
    jobs["contrastive-accumulated"] = [*accumulated, "backend=ddp", "backend.bucket_mb=0.001"]
    jobs["contrastive-accumulated-fsdp"] = [*accumulated, "backend=fsdp", "backend.shard_modules=[Linear]"]
    return alone(folder, "contrastive", words), together(folder, 3, jobs)


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "buckets", "micro-batches", "accumulated", "accumulated-fsdp"])
def test_contrastive_gradients_and_recall_on_three_ranks_are_those_of_one(folder, three, layout):
    reference, outcomes = three
    name = f"contrastive-{layout}"
    assert_finished(outcomes[name])
    assert runs.gap(folder / name, reference.save_dir) < 1e-5 * 0.1  # The learning rate.
    assert outcomes[name][0]["result"]["test"] == pytest.approx(reference["test"], abs=1e-5)
    temperatures = [runs.load_file(run / "model" / "losses.safetensors") for run in (folder / name, reference.save_dir)]
    assert runs.gap(*temperatures) < 1e-6
