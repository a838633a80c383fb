from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, strategies

import framework
from framework.data.loading.mixture_sampler import MixtureSampler
from tests.support import runs
from tests.support.multimodal import write_csv, write_shop

SIZES = strategies.dictionaries(strategies.sampled_from("abc"), strategies.integers(1, 40), min_size=1)


def task_of(sampler, sizes, update):
    tasks = {[name for name in sizes for _ in range(sizes[name])][sample] for sample in sampler.batch(update).samples}
    (task,) = tasks
    return task


@given(SIZES, strategies.integers(1, 9), strategies.integers(0, 3))
def test_a_proportional_epoch_has_each_sample_once(sizes, batch, epoch):
    sampler = MixtureSampler(sizes, batch, seed=1)
    batches = [sampler.batch(epoch * sampler.updates_per_epoch + step + 1) for step in range(sampler.updates_per_epoch)]
    assert sorted(sample for item in batches for sample in item.samples) == list(range(sum(sizes.values())))
    assert [item.ends_epoch for item in batches] == [False] * (len(batches) - 1) + [True]
    assert {item.epoch for item in batches} == {epoch}


@given(
    SIZES, strategies.sampled_from(["proportional", "weighted", "round_robin"]), strategies.permutations(range(1, 30))
)
def test_a_batch_is_of_one_task_and_depends_on_nothing_before_it(sizes, sampling, updates):
    arguments = (sizes, 4, 7, sampling, {"a": 1, "b": 5, "c": 0.01})
    used = MixtureSampler(*arguments)
    for update in updates:
        assert used.batch(update).samples.tolist() == MixtureSampler(*arguments).batch(update).samples.tolist()
        task_of(used, sizes, update)


def test_weights_and_turns_decide_the_share_of_updates_and_a_small_task_starts_over():
    sizes = {"big": 392, "small": 8}
    weighted, in_turn = (
        MixtureSampler(sizes, 4, 0, "weighted", {"big": 1, "small": 3}),
        MixtureSampler(sizes, 4, 0, "round_robin"),
    )
    tasks = [task_of(weighted, sizes, update) for update in range(1, 201)]
    assert Counter(tasks) == {"big": 50, "small": 150}
    assert tasks[:100] != tasks[100:]
    assert [task_of(in_turn, sizes, update) for update in range(1, 197)] == ["big", "small"] * 98
    seen = [(item.epoch, sample) for item in map(in_turn.batch, range(2, 197, 2)) for sample in item.samples]
    assert sorted(seen) == [(epoch, sample) for epoch in range(49) for sample in range(392, 400)]


EXPERIMENT = """
defaults:
  - model: text_only
  - model/text_encoder: bag_of_words
dataset:
  _target_: framework.data.Mixture
  datasets:
    type: {_target_: framework.data.Annotations, train: kinds.csv}
    tags: {_target_: framework.data.Annotations, train: tags.csv}
losses:
  cross_entropy: {for_task: type}
  tags: {_target_: framework.losses.BinaryCrossEntropy, for_task: tags}
metrics:
  accuracy: {for_task: type}
  f1: {_target_: torchmetrics.F1Score, task: multilabel, for_task: tags}
optimizer: {lr: 0.02}
training: {batch_size: 16, max_epochs: 4}
"""


@pytest.fixture
def experiment():
    animals = [("cat", "dog", "fish")[number % 3] for number in range(90)]
    write_csv("kinds.csv", [{"text": f"a {name} {n}", "label": name} for n, name in enumerate(animals)])
    tags = {"cat": "furry", "dog": "furry;loud", "fish": ""}
    write_csv("tags.csv", [{"text": f"the {name} {n}", "labels": tags[name]} for n, name in enumerate(animals)])
    Path("both.yaml").write_text(EXPERIMENT)
    return "both.yaml"


def test_each_task_has_its_head_loss_metric_and_classes_and_all_share_a_vocabulary(experiment):
    trained = framework.train(experiment)
    assert (trained["test"]["accuracy"], trained["test"]["f1"], trained["test"]["num_samples"]) == (1, 1, 18)
    model = framework.load_model(trained.save_dir)
    assert {"a", "the"} < set(model.info["words"])
    assert model.predict("type", text="a dog")["label"] == "dog"
    assert model.predict("tags", text="the dog")["labels"] == ["furry", "loud"]
    with pytest.raises(framework.ConfigError, match="has the tasks type, tags"):
        model.predict(text="a dog")

    write_csv("fish.csv", [{"text": "a fish", "label": "fish"}])
    predicted = framework.train(trained.save_dir, ["run_type=predict", "dataset.datasets.type.test=fish.csv"])
    rows = runs.json_lines(predicted.save_dir / "predictions" / "test.jsonl")
    assert [row["task"] for row in rows] == ["type"] + ["tags"] * 9
    assert (rows[0]["prediction"], rows[0]["label"]) == (2, "fish")


def test_a_metric_for_no_one_task_is_given_for_each_and_as_their_mean(experiment):
    words = ["dataset.datasets.tags.train=kinds.csv", "metrics.f1=null", "~metrics.accuracy.for_task"]
    words += ["training.early_stop={patience:1,metric:accuracy}", "losses.tags.weight=0"]
    test = framework.train(experiment, words)["test"]
    assert test["accuracy/type"] > test["accuracy/tags"]
    assert test["accuracy"] == pytest.approx((test["accuracy/type"] + test["accuracy/tags"]) / 2)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("losses.tags.for_task=tag", "losses.tags.for_task: the dataset has no task 'tag'. Did you mean 'tags'"),
        ("losses.tags=null", "none is for the task 'tags'"),
        ("~losses.cross_entropy.for_task", "several labels a sample"),
        ("dataset.sampling=weighted", "needs one for each of type, tags"),
        ("training.sampling=balanced", "See dataset.sampling"),
    ],
)
def test_mistakes_in_a_mixture(experiment, override, words):
    with pytest.raises(framework.ConfigError, match=words):
        framework.train(experiment, [override])


def test_a_task_that_trains_on_anothers_held_out_images_is_refused():
    rows, columns = write_shop("shop", 40), {"image": "photo", "label": "category"}
    write_csv("shop/again.csv", [row | {"photo": f"photos/{row['photo']}"} for row in rows])

    def prepare(second, images):
        places = {"a": ("items.csv", "photos"), "b": (second, images)}
        options = {"root": "shop", "columns": columns, "data_dir": "data"}
        tasks = {name: framework.data.Annotations(train=a, images=b, **options) for name, (a, b) in places.items()}
        (mixture := framework.data.Mixture(tasks)).prepare_data()
        return mixture.split_shares()

    assert not any(prepare("items.csv", "photos").values())
    with pytest.raises(framework.ConfigError, match=r"dataset\.datasets\.a: .*'b' trains on"):
        prepare("again.csv", ".")
