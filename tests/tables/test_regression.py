import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import framework
from framework.cli import lockstep
from tests.support import runs
from tests.support.multimodal import TINY, paint, shop, write_csv, write_shop
from tests.support.tables import REGRESSION, houses

pytestmark = pytest.mark.slow

HOUSES = [*REGRESSION, "dataset.train=houses.csv", "env.save_dir=run", "optimizer.lr=0.01", "training.max_epochs=12"]


def predictions(run="run", split="test"):
    framework.train(run, ["run_type=predict", f"prediction.split={split}"])
    return runs.json_lines(f"{run}/predictions/{split}.jsonl")


def test_metrics_and_predictions_are_in_the_users_units(capsys):
    write_csv("houses.csv", rows := houses())
    result = framework.train(
        None, [*HOUSES, "dataset.target=price", "loggers.board._target_=framework.training.TensorBoard"]
    )
    found = predictions()
    true, given = [rows[int(row["id"])]["price"] for row in found], [row["prediction"] for row in found]
    expected = {"rmse": metrics.root_mean_squared_error, "mae": metrics.mean_absolute_error, "r2": metrics.r2_score}
    assert {name: result["test"][name] for name in expected} == pytest.approx(
        {name: own(true, given) for name, own in expected.items()}
    )
    model = framework.load_model("run")
    assert result["test"]["r2"] > 0.9
    assert result["test"]["loss"] == pytest.approx(
        (result["test"]["rmse"] / model.info["target_std"][0]) ** 2, rel=1e-4
    )
    trained = [rows[int(row["id"])]["price"] for row in predictions(split="train")]
    assert model.info["target_mean"] + model.info["target_std"] == pytest.approx(
        [np.mean(trained), np.std(trained)], rel=1e-5
    )
    assert "predictions/test" in EventAccumulator("run/tensorboard").Reload().Tags()["images"]

    row = rows[int(found[0]["id"])]
    assert model.predict(**row)["prediction"] == pytest.approx(given[0], rel=1e-5)
    assert 0 < model.predict(**row | {"town": "Elm", "rooms": None, "sold": ""})["prediction"] < 1e6
    with pytest.raises(framework.DataError, match="has no area"):
        model.predict(**{name.replace("area", "aera"): cell for name, cell in row.items()})
    german = [
        {name.upper(): str(cell).replace(".", ",") for name, cell in rows[int(own["id"])].items()} for own in found
    ]
    write_csv("new.csv", german, delimiter=";")
    capsys.readouterr()
    assert (
        lockstep.main(["infer", "run", "--row", json.dumps(row)])
        == lockstep.main(["infer", "run", "--file=new.csv"])
        == 0
    )
    printed = [json.loads(line)["prediction"] for line in capsys.readouterr().out.splitlines()]
    assert printed == pytest.approx([given[0], *given], rel=1e-5)
    write_csv("new.csv", [row, row | {"area": "large"}])
    assert lockstep.main(["infer", "run", "--file=new.csv"]) == 2
    assert "new.csv:3: its 'area' is 'large'" in "".join(capsys.readouterr())


def test_several_targets_each_have_their_scale_and_scores():
    write_csv("houses.csv", [row | {"share": (row["area"] + row["id"] % 3 * 40) / 1e6} for row in houses()])
    result = framework.train(None, [*HOUSES, "dataset.target=[price,share]"])["test"]
    assert min(result["r2/price"], result["r2/share"]) > 0.9
    assert result["rmse"] == pytest.approx((result["rmse/price"] + result["rmse/share"]) / 2)
    columns = {f"{kind}({name})" for kind in ("prediction", "target") for name in ("price", "share")}
    assert predictions()[0].keys() == {"id", "scores", "loss", *columns}


@pytest.mark.parametrize(
    ("kind", "theirs"),
    [("mse", torch.nn.MSELoss()), ("l1", torch.nn.L1Loss()), ("huber", torch.nn.HuberLoss(delta=0.5))],
)
def test_each_loss_is_torchs_on_scaled_targets(kind, theirs):
    scores, targets = torch.randn(2, 9, 2, generator=torch.Generator().manual_seed(0))
    ours, scale = framework.losses.Regression(kind, 0.5, target_std=[2.0, 0.1]), torch.tensor([2.0, 0.1])
    assert ours({"scores": scores}, {"targets": targets}) / 9 == pytest.approx(theirs(scores / scale, targets / scale))


@pytest.mark.parametrize(
    "model", [TINY["concat"], TINY["late_fusion"], TINY["mmbt"], ["model=mlp"]], ids=lambda words: words[0]
)
def test_other_models_predict_numbers_from_annotations(model):
    rows = write_shop("shop", 40)
    write_csv("shop/items.csv", [row | {"category": f"${5000 + 1000 * (n % 2):,}"} for n, row in enumerate(rows)])
    words = [*shop("shop"), *model, "objective=regression", "training.max_updates=15", "optimizer.lr=0.003"]
    assert framework.train(None, [*words, "loggers=null", "training.evaluation_interval=99"])["test"]["rmse"] < 400


def test_weights_keep_the_columns_and_scales_of_their_run():
    write_csv("houses.csv", rows := houses())
    write_csv("dear.csv", [dict(reversed(row.items())) for row in rows if row["town"] == "Cedar"])
    usual = [*HOUSES, "dataset.target=[price,tax]", "dataset.test=houses.csv", "training.max_epochs=1"]
    trained = framework.train(None, usual)["test"]
    taken = [*usual, "checkpoint.init_from=run", "env.save_dir=other", "dataset.train=dear.csv"]
    expected = pytest.approx(trained | {"overlap_share": 59 / 200})  # Cedar's 66 houses, less 7 for validation.
    assert framework.train(None, [*taken, "run_type=test"])["test"] == expected
    assert framework.train(None, [*taken, "optimizer.lr=0", "env.save_dir=again"])["test"] == expected
    for words, message in (
        ([*taken, "dataset.ignore=[area]", "env.save_dir=third"], r"they differ in area \(number\)"),
        ([*taken, "dataset.target=[price,area]", "env.save_dir=third"], "'area' is an input of the trained model"),
        ([*usual, "run_type=test", "dataset.target=[tax,price]"], "Name the same targets, in that order"),
    ):
        with pytest.raises(framework.ConfigError, match=message):
            framework.train(None, words)


def test_a_plain_model_and_dataset_are_scaled_too():
    Path("mine").mkdir()
    Path("mine/parts.py").write_text(
        "import torch\ndef line():\n    x = torch.linspace(-1, 1, 64)[:, None]\n"
        "    return torch.utils.data.TensorDataset(x, 1e5 + 1e3 * x[:, 0])\n"
    )
    data = ["dataset=splits", "dataset.train._target_=mine.parts.line", "dataset.val._target_=mine.parts.line"]
    words = [
        *data,
        "env.user_dir=mine",
        "model={_target_:torch.nn.Linear,in_features:1,out_features:1}",
        "loggers=null",
    ]
    result = framework.train(
        None,
        [
            *words,
            "objective=regression",
            "optimizer=sgd",
            "optimizer.lr=0.1",
            "training.max_updates=120",
            "training.evaluation_interval=999",
        ],
    )
    assert result["val"]["rmse"] < 5


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["config=digits", "objective=regression"], "this dataset's targets are classes"),
        (
            ["dataset=table", "model=tabular", "dataset.train=houses.csv", "dataset.target=area"],
            "set objective=regression",
        ),
        (
            ["dataset=table", "model=tabular", "dataset.train=houses.csv", "dataset.target=age"],
            "set objective=regression",
        ),
        (
            [*REGRESSION, "dataset.train=houses.csv", "dataset.target=town"],
            "houses.csv:2: its 'town' is 'Ash', which is no number",
        ),
        ([*REGRESSION, "dataset.train=houses.csv", "dataset.target=rooms"], "houses.csv:34: other rows have one"),
    ],
)
def test_numbers_and_classes_are_not_taken_for_each_other(words, message):
    write_csv("houses.csv", [row | {"age": 20 + 2 * (row["id"] % 30)} for row in houses()])
    experiment = words.pop(0).partition("=")[2] if words[0].startswith("config") else None
    with pytest.raises(framework.LockstepError, match=message):
        framework.train(experiment, [*words, "training.max_updates=1"])


def test_a_number_a_text_and_a_picture_are_needed_together():
    """Each has a third of the target's variance, so two of them explain 0.67 at best."""
    random, rows = np.random.default_rng(0), []
    for n in range(1500):
        number, (colour, size) = random.uniform(-(3**0.5), 3**0.5), random.integers(2, size=2)
        paint(Path(f"photos/{n}.png"), ("red", "blue")[colour], random)
        words = random.permutation([("tiny", "huge")[size], *random.choice(list("abcdefgh"), 5)])
        rows.append(
            {
                "weight": number,
                "note": " ".join(words),
                "photo": f"photos/{n}.png",
                "y": number + 2 * (colour + size),
            }
        )
    write_csv("things.csv", rows)
    Path("things.yaml").write_text(
        "defaults: [{dataset: table}, {model: tabular}, {model/text_encoder: bag_of_words},"
        " {model/image_encoder: conv}, {objective: regression}]\n"
        "dataset: {train: things.csv, target: y, test_fraction: 0.3, image_processor: {size: 16}}\n"
        "training: {max_epochs: 4}\n"
    )

    def r2(*words):
        return framework.train("things.yaml", [*words, "loggers=null"])["test"]["r2"]

    assert r2() > 0.9
    without = {"weight": "table", "note": "text", "photo": "image"}
    scores = [r2(f"dataset.ignore={column}", f"model.{name}_encoder=null") for column, name in without.items()]
    assert all(0.45 < score < 0.7 for score in scores), scores


def test_a_target_std_of_the_users_own_scales_nothing(monkeypatch):
    words, info = ["model=mlp", "training.max_updates=2", "loggers=null"], framework.data.Digits.info
    plain = framework.train("digits", [*words, "env.save_dir=plain"])
    own = {"target_mean": [5.0], "target_std": [2.0], "target_names": list("abcdefghij")}
    monkeypatch.setattr(framework.data.Digits, "info", lambda self: info(self) | own)
    assert framework.train("digits", [*words, "env.save_dir=own"])["val"] == plain["val"]
