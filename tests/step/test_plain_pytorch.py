"""Tuple datasets, `forward(x)` and torch's losses, from YAML alone."""

import csv
import json
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn

import framework
from framework.config.signatures import converted
from framework.data import Splits
from framework.losses import TensorLoss
from framework.step.train_module import TrainModule
from tests.step import scripts
from tests.step.cases import HEAD, MSE, OWN_LOSS, PLAIN, VALUES, WITNESS, items
from tests.support import runs
from tests.support.runs import gap

WEIGHTED = nn.CrossEntropyLoss(torch.tensor([1, 0.3, 4]), ignore_index=99)


def train(*overrides, folder="run", fault=""):
    return runs.train(Path(folder).resolve(), *overrides, config=PLAIN, fault=fault)


def training_losses():
    return [row["loss"] for row in runs.history("run") if row["split"] == "train"]


@pytest.mark.parametrize(
    ("overrides", "criterion", "task"),
    [
        ([], WEIGHTED, "classes"),
        (items("tensors"), WEIGHTED, "classes"),
        (items("stream"), WEIGHTED, "classes"),
        (["training.num_workers=1", "training.worker_start_method=spawn"], WEIGHTED, "classes"),
        (["dataset.keys=[x,targets]", "model._target_=lab.plain.ReadsADict"], WEIGHTED, "classes"),
        (MSE, nn.MSELoss(), "values"),
        ([*MSE, "losses.fit.weight=0.25"], lambda *pair: 0.25 * nn.MSELoss()(*pair), "values"),
        (
            ["losses.fit.reduction=sum", "losses.fit.weight=0.05"],
            lambda *pair: 0.05 * nn.CrossEntropyLoss(ignore_index=99, reduction="sum")(*pair),
            "classes",
        ),
        (OWN_LOSS, nn.CrossEntropyLoss(ignore_index=99), "classes"),
        (
            ["losses.fit={_target_:framework.losses.TensorLoss,loss:{_target_:lab.plain.Focal},reduction:mean}"],
            scripts.plain.Focal(),
            "classes",
        ),
    ],
)
def test_a_script_runs_from_yaml_alone(overrides, criterion, task):
    train(*overrides)
    weights, losses = scripts.fit(criterion, task)
    assert gap("run", weights) < 1e-5
    assert training_losses() == pytest.approx(losses, abs=1e-5)


def test_a_collate_function_gets_the_items_as_they_are():
    train(*items("ragged"), "dataset.collate_fn={_target_:lab.plain.pad,_partial_:true}")
    weights, _ = scripts.fit(WEIGHTED, dataset=scripts.plain.items("train", "ragged"), collate_fn=scripts.plain.pad)
    assert gap("run", weights) < 1e-5


def test_predictions_keep_their_samples_when_a_collate_function_sorts():
    train(*items("ragged"), "dataset.collate_fn={_target_:lab.plain.sorted_by_length,_partial_:true}")
    framework.train("run", ["run_type=predict", "prediction.split=val"])
    x, _ = scripts.plain.pad(scripts.plain.items("val", "ragged"))
    scores = torch.tensor([row["scores"] for row in runs.json_lines("run/predictions/val.jsonl")])
    torch.testing.assert_close(scores, framework.load_model("run", trust=True).module(x))


def test_metrics_learn_from_the_loss_what_it_ignores_and_whether_scores_are_probabilities():
    measured = train("metrics.accuracy=null", "metrics.plain._target_=framework.metrics.Accuracy")["val"]
    points = scripts.plain.Points("val")
    right = framework.load_model("run", trust=True).module(points.x).argmax(1) == points.y
    assert measured["plain"] == pytest.approx(right[points.y != 99].float().mean().item())

    binary = [f"dataset.{part}={{_target_:lab.plain.Binary,part:{part}}}" for part in ("train", "val")]
    binary += ["model={_target_:lab.plain.Probability,outputs:1}", "losses.fit={_target_:torch.nn.BCELoss}"]
    binary += ["metrics.accuracy={_target_:torchmetrics.Accuracy,task:binary}", "training.micro_batch_size=16"]
    measured, points = train(*binary, folder="binary")["val"], scripts.plain.Binary("val")
    chances = framework.load_model("binary", trust=True).module(points.x)
    assert measured["accuracy"] == pytest.approx(((chances > 0.5) == points.y).float().mean().item())
    framework.train("binary", ["run_type=predict", "prediction.split=val"])
    rows = runs.json_lines("binary/predictions/val.jsonl")
    assert [row["scores"] for row in rows] == pytest.approx(chances.tolist(), abs=1e-6)


def test_what_a_script_means_and_lockstep_does_not_do_gets_a_warning(capsys):
    train("model._target_=lab.plain.NormInEval")
    warnings = capsys.readouterr().err
    assert "has undone the constructor's eval() of body, which has weights to train" in warnings
    with pytest.raises(framework.ConfigError, match=r"on_train_epoch_start\(\), which is no hook.* 'on_epoch_start'"):
        train("callbacks.hooks._target_=lab.rules.FromLightning")


def test_a_torch_loss_is_not_added_to_the_default_unasked():
    words = ["losses.own._target_=torch.nn.CrossEntropyLoss", "training.max_updates=1"]
    with pytest.raises(framework.ConfigError, match=r"losses\.own: would be added to the default loss"):
        runs.train(Path("run").resolve(), *words, config="digits")
    measured = runs.train(Path("run").resolve(), *words, "losses.cross_entropy.weight=1", config="digits")["val"]
    assert measured["loss"] == pytest.approx(2 * measured["loss/own"])


@pytest.mark.parametrize("name", ["torch.float16", "float16"])
def test_a_dtype_is_written_by_name(name):
    assert converted(torch.dtype | dict, name) is torch.float16


def test_several_inputs_go_to_forward_in_order():
    train(*items("triples"), "model._target_=lab.plain.TwoInputs")
    weights, _ = scripts.fit(WEIGHTED, dataset=[(2 * x, y) for x, _, y in scripts.plain.items("train", "triples")])
    assert gap("run", weights) < 1e-5


def _loss_cases():
    generator = torch.Generator().manual_seed(0)
    a, b, c = torch.randn(3, 9, 4, generator=generator)
    maps, classes = torch.randn(9, 4, 5, generator=generator), torch.tensor([0, 1, 2, 2, 2, 3, 1, 0, 3])
    pixels, signs = torch.randint(4, (9, 5), generator=generator), b.sign()
    weights = torch.tensor([1.0, 0.5, 0.0, 3.0])
    pairs = [
        *((kind(), a, b) for kind in (nn.L1Loss, nn.MSELoss, nn.SmoothL1Loss, nn.HuberLoss)),
        *((kind(), a, signs) for kind in (nn.SoftMarginLoss, nn.HingeEmbeddingLoss)),
        (nn.MSELoss(reduction="sum"), a, b),
        (nn.PoissonNLLLoss(), a, b.abs()),
        (nn.BCELoss(weights), a.sigmoid(), b.sigmoid()),
        (nn.BCEWithLogitsLoss(pos_weight=weights), a, b.sigmoid()),
        (nn.KLDivLoss(reduction="batchmean"), a.log_softmax(1), b.softmax(1)),
        (nn.CrossEntropyLoss(weights, ignore_index=1, label_smoothing=0.1), a, classes),
        (nn.CrossEntropyLoss(weights, ignore_index=0), maps, pixels),
        (nn.CrossEntropyLoss(weights), maps, maps.flip(0).softmax(1)),
        (nn.NLLLoss(weights, ignore_index=3), a.log_softmax(1), classes),
        (nn.MultiMarginLoss(weight=weights), a, classes),
        (nn.MultiLabelMarginLoss(), a, torch.stack([classes, *[classes * 0 - 1] * 3], 1)),
        (nn.MultiLabelSoftMarginLoss(weights), a, signs.relu()),
        (nn.AdaptiveLogSoftmaxWithLoss(4, 4, [2], div_value=2), a, classes),
        *(
            [(nn.LinearCrossEntropyLoss(4, 4, weight=weights), a, classes)]
            if hasattr(nn, "LinearCrossEntropyLoss")
            else []
        ),
    ]
    return [(loss, {"scores": scores, "targets": targets}) for loss, scores, targets in pairs] + [
        (nn.GaussianNLLLoss(), {"scores": a, "targets": b, "var": c.exp()}),
        (nn.CosineEmbeddingLoss(), {"input1": a, "input2": b, "targets": signs[:, 0]}),
        (nn.MarginRankingLoss(), {"input1": a[:, 0], "input2": c[:, 0], "targets": signs[:, 0]}),
        (nn.TripletMarginLoss(), {"anchor": a, "positive": b, "negative": c}),
        (nn.TripletMarginWithDistanceLoss(), {"anchor": a, "positive": b, "negative": c}),
        (
            nn.CTCLoss(),
            {"scores": maps.log_softmax(2), "targets": 1 + pixels[:, :2], "input_lengths": classes * 0 + 4}
            | {"target_lengths": 1 + classes % 2},
        ),
    ]


class Echo(nn.Module):
    def __init__(self, time_first):
        super().__init__()
        self.time_first = time_first

    def forward(self, batch):
        return batch | ({"scores": batch["scores"].transpose(0, 1)} if self.time_first else {})


def test_no_loss_of_torch_is_left_out():
    assert {type(loss).__name__ for loss, _ in _loss_cases()} == {name for name in vars(nn) if name.endswith("Loss")}


@pytest.mark.parametrize(("loss", "batch"), _loss_cases(), ids=lambda value: type(value).__name__)
def test_each_torch_loss_gives_its_value_on_the_whole_batch(loss, batch):
    model = Echo(isinstance(loss, nn.CTCLoss))
    whole = loss(*model(batch).values())
    expected = getattr(whole, "loss", whole).item()
    module = TrainModule(model, {"fit": TensorLoss(loss)}, {"fit": 1.0}, "fp32", {})
    total = count = 0
    for span in (slice(0, 2), slice(2, 5), slice(5, 9)):
        part, samples = {name: values[span] for name, values in batch.items()}, span.stop - span.start
        total += module(part, "cpu", samples)[1]["fit"].item()
        count += float(module.counts(part, samples, 9, ["fit"])["fit"])
    assert total / count == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("overrides", "key", "words"),
    [
        (["model._target_=lab.plain.TwoInputs"], "model", "TwoInputs.forward(x, scale) cannot take the items"),
        (items("triples"), "model", "give it float32 [5, 6], float32 [5].\nAll but an item's last element go"),
        (["model._target_=lab.plain.ReadsADict"], "model", "set dataset.keys"),
        (items("dicts"), "model", "one dict, of x, y, scored, targets"),
        (["model.inputs=7"], "model", "(5x6 and 7x10) (at "),
        (["model._target_=lab.plain.Recurrent"], "model", "returned a tuple. Return a tensor, or a dict"),
        (["losses.fit={_target_:lab.plain.Focal}"], "losses.fit", "framework.losses.TensorLoss"),
        (["losses.fit.reduction=none"], "losses.fit.reduction", "mean or sum"),
        (["losses.fit.weight=[1,2]"], "losses.fit", "CrossEntropyLoss cannot take scores float32 [5, 3]"),
        (["losses.fit.weight=[a,b,c]"], "losses.fit.weight", "Tensor"),
        (["losses.fit._target_=torch.nn.ReLU"], "losses.fit._target_", "is no loss"),
        ([*MSE, "dataset.train.task='one value'", "model.outputs=1"], "losses.fit", "Squeeze the scores"),
        (MSE[:-1], "metrics.accuracy", "the targets are real numbers. Set it to null"),
        ([*VALUES, "losses.fit._target_=framework.losses.CrossEntropy"], "losses.fit", "torch.nn.MSELoss"),
        (items("ragged"), "dataset", "dataset.collate_fn"),
        (items("inputs"), "dataset", "for an autoencoder, (x, x)"),
        (["dataset.collate_fn._target_=lab.plain.pad"], "dataset.collate_fn.pairs", "_partial_=true"),
        (items("objects"), "dataset", "of type object"),
        (items("loader"), "dataset.train", "is a DataLoader"),
        (["dataset.train=points.csv"], "dataset.train", "no dataset"),
        (items("triples")[1:], "dataset", "an item of val has 2 elements before its target"),
        (["dataset.keys=[x]"], "dataset.keys", "items of 2 elements"),
        (["dataset.val_fraction=0.2"], "dataset", "Keep one"),
        (["dataset.val={_target_:lab.plain.Points}"], "dataset.val.part", "is missing"),
    ],
)
def test_a_misfit_exits_2_with_the_key_and_the_remedy(overrides, key, words):
    with pytest.raises(framework.LockstepError) as caught:
        train(*overrides)
    assert caught.value.exit_code == 2
    assert f"{key}: " in str(caught.value)
    assert words in str(caught.value)


@pytest.mark.parametrize("format", ["jsonl", "csv"])
def test_real_valued_targets_are_not_predicted_as_classes(format):
    unlabelled = "dataset.test={_target_:lab.plain.items,part:test,form:inputs}"
    assert list(train(*MSE, unlabelled)) == ["val"]
    train(*MSE, unlabelled, "run_type=predict", f"prediction.format={format}")
    path = Path(f"run/predictions/test.{format}")
    rows = runs.json_lines(path) if format == "jsonl" else list(csv.DictReader(path.read_text().splitlines()))
    assert [list(row) for row in rows] == [["id", "scores"]] * 11


class SquaredError(nn.Module):
    def forward(self, output, batch):
        return (output["scores"] - batch["targets"]).square().sum()


def test_accuracy_on_real_targets_is_refused_but_a_format_1_run_that_left_it_out_goes_on(capsys):
    own = ["dataset.keys=[x,targets]", "model._target_=lab.plain.ReadsADict"]
    own += [*VALUES, f"losses.fit={{_target_:{__name__}.SquaredError}}", "training.max_updates=2"]
    with pytest.raises(framework.ConfigError, match=r"metrics\.accuracy: is for classes"):
        train(*own)
    train(*own, "metrics.accuracy=null")
    accuracy = "framework.metrics.Accuracy"
    config, record = yaml.safe_load(Path("run/config.yaml").read_text()), json.loads(Path("run/run.json").read_text())
    del config["defaulted"]
    config |= {"format_version": 1, "metrics": {"accuracy": {"_target_": accuracy}}}
    settings = record["settings"] | record["filled"] | {"metrics.accuracy._target_": accuracy}
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    Path("run/run.json").write_text(json.dumps(record | {"format_version": 1, "settings": settings}))
    assert list(framework.train("run", ["training.max_updates=3"])["val"]) == ["loss", "num_samples"]
    assert "Continuing from update 2" in capsys.readouterr().out


def test_only_needed_splits_are_built_with_their_own_arguments_and_their_classes_are_named():
    downloads = [f"dataset.{part}={{_target_:lab.plain.Downloads,part:{part}}}" for part in ("train", "val")]
    train(*downloads, "metrics.f1={_target_:torchmetrics.F1Score,task:multiclass,ignore_index:99}")
    Path("downloads/train").unlink()
    framework.train("run", ["run_type=predict", "prediction.split=val"])
    assert [path.name for path in Path("downloads").iterdir()] == ["val"]
    assert {row["label"] for row in runs.json_lines("run/predictions/val.jsonl")} == {"ant", "bee", "cat"}
    x = scripts.plain.Points("val").x
    scores = torch.tensor([row["scores"] for row in runs.json_lines("run/predictions/val.jsonl")])
    torch.testing.assert_close(framework.load_model("run", trust=True).module(x), scores)


def test_generated_splits_differ_from_each_other():
    generated = [f"dataset.{part}._target_=lab.plain.Generated" for part in ("train", "val", "test")]
    measured = train(*generated)
    assert measured["val"]["loss"] != measured["test"]["loss"]


def test_a_held_out_part_shares_no_sample_with_the_rest():
    splits = Splits([(index, 0) for index in range(50)], val_fraction=0.2)
    train, val = ({index for index, _ in splits.load(split)} for split in ("train", "val"))
    assert (len(val), train | val, train & val) == (10, set(range(50)), set())
    assert val != set(range(10))


def test_splits_that_number_their_classes_otherwise_are_refused():
    class Named(list):
        classes = ("ant", "bee")

    class Lacking(list):
        classes = ("bee",)

    splits = Splits(Named(), Lacking())
    splits.prepare_data()
    with pytest.raises(framework.DataError, match="numbers its classes otherwise"):
        splits.info()


def test_a_scheduler_steps_once_an_epoch_and_learns_their_number():
    schedulers = []

    def optimizers(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        schedulers.append(torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=4))
        return [optimizer]

    train("scheduler={_target_:torch.optim.lr_scheduler.CosineAnnealingLR,interval:epoch}")
    assert (
        gap("run", scripts.fit(WEIGHTED, optimizers=optimizers, after_epoch=lambda _: schedulers[0].step())[0]) < 1e-5
    )


def test_each_rate_is_logged_under_its_name():
    train(*HEAD, "parameter_groups.lr.body.0.bias=0.2", "parameter_groups.lr.head.bias=0.4")
    rates = {name: value for name, value in runs.history("run")[6].items() if name.startswith("lr")}
    assert rates == pytest.approx({"lr": 0.1, "lr/body.0.bias": 0.2, "lr/head": 0.025, "lr/head/head.bias": 0.2})


@pytest.mark.parametrize("stop", [4, 6])
def test_epoch_hooks_run_once_and_what_they_freeze_stays_frozen_through_a_resume(stop):
    hooks = ["callbacks.epochs._target_=lab.rules.Epochs", WITNESS]
    train(*hooks, folder="whole")
    with suppress(framework.Interrupted):
        train(*hooks, fault=f"TERM:*:train:{stop}")
    assert runs.status("run")["update"] == stop
    train(*hooks)
    ((whole,), (resumed,)) = (runs.events(Path(folder).resolve(), "epochs") for folder in ("whole", "run"))
    expected = [call for epoch in range(4) for call in (["start", epoch, 4 * epoch + 1], ["end", epoch, 4 * epoch + 4])]
    assert [call[:3] for call in whole["calls"]] == expected
    assert (resumed["calls"], resumed["body_trains"]) == (whole["calls"], False)
    assert gap("run", "whole") == 0
