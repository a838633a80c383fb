"""Modules end with the weights and the logged values of one real Lightning process."""

import json
import sys
from collections import defaultdict
from unittest import mock

import pytest
from hydra.utils import instantiate

import framework
from tests.support import runs
from tests.support.processes import ROOT
from tests.support.ranks import assert_finished, run_jobs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

PROJECT = ROOT / "tests" / "projects" / "lit"
POINTS, TEXTS, STREAM = ({"_target_": f"lit.data.{name}"} for name in ("Points", "Texts", "Stream"))
TEMPLATE = {
    "net": {"_target_": "lit.modules.mlp"},
    "optimizer": {"_target_": "torch.optim.Adam", "_partial_": True, "lr": 0.01},
    "scheduler": {
        "_target_": "torch.optim.lr_scheduler.ReduceLROnPlateau",
        "_partial_": True,
        "patience": 0,
        "threshold": 0.5,
    },
}
CASES = {
    "AutoEncoder": None,
    "Template": POINTS,
    "Plateau": POINTS,
    "EpochMetrics": POINTS | {"drop_last": True},
    "Bert": TEXTS,
    "LanguageModel": TEXTS,
    "SummedLoss": POINTS,
    "FineTuning": POINTS,
    "MeanTeacher": POINTS,
    "Regressor": STREAM,
    "Quantised": POINTS,
    "Shrinking": POINTS,
    "LateTerm": POINTS,
    "Mixup": POINTS,
    "Masked": STREAM,
}
WHOLE = {"Quantised", "Shrinking", "LateTerm", "Mixup", "Masked"}  # Their batches cannot be cut.
STOPS = "callbacks.stops._target_=lit.stops.Stops"
OURS = {"update", "split", "loss", "lr", "num_samples", "grad_norm"}


def config_of(name):
    model = {"_target_": f"lit.modules.{name}", **(TEMPLATE if name == "Template" else {})}
    training = {"max_epochs": 3, "log_interval": 1}
    return {"model": model, "dataset": CASES[name], "training": training, "env": {"user_dir": str(PROJECT)}}


def in_lightning(name, folder):
    """The weights, and each name's values in their order."""
    config, logged = config_of(name), defaultdict(list)
    module, data = instantiate(config["model"]), config["dataset"] and instantiate(config["dataset"])
    is_old = isinstance(module, sys.modules["pytorch_lightning"].LightningModule)
    library = sys.modules["pytorch_lightning" if is_old else "lightning.pytorch"]

    class Logger(library.loggers.logger.DummyLogger):
        def log_metrics(self, metrics, step=None):
            for key in metrics.keys() - {"epoch"}:
                logged[key].append(metrics[key])

    quiet = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    options = {"max_epochs": 3, "log_every_n_steps": 1, "num_sanity_val_steps": 0, "accelerator": "cpu"}
    trainer = library.Trainer(logger=Logger(), default_root_dir=folder, **options, **quiet)
    trainer.fit(module, datamodule=data)
    if type(module).test_step is not library.LightningModule.test_step:
        trainer.test(module, datamodule=data, verbose=False)
    return {key: value.clone() for key, value in module.state_dict().items()}, dict(logged)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    with mock.patch.object(sys, "path", [str(PROJECT.parent), *sys.path]):
        found = {name: in_lightning(name, tmp_path_factory.mktemp(name)) for name in CASES}
    for name in [name for name in sys.modules if name.partition(".")[0] == "lit"]:
        del sys.modules[name]
    return found


def assert_like_lightning(folder, weights, logged):
    ours = runs.weights(folder)
    assert ours.keys() | {"model.lm_head.weight", "model.transformer.wte.weight"} >= weights.keys()  # Those are tied.
    assert runs.gap(ours, {name: weights[name] for name in ours}) < 1e-5
    values = defaultdict(list)
    for row in runs.history(folder):
        for name in row.keys() - OURS:
            values[name].append(row[name])
    assert values.keys() == logged.keys()
    for name, own in values.items():
        assert own == pytest.approx(logged[name], rel=1e-5, abs=1e-5), name


@pytest.mark.parametrize("name", CASES)
def test_one_worker_with_and_without_resumes(name, expected, tmp_path):
    framework.train(config_of(name), [f"env.save_dir={tmp_path / 'straight'}"])
    assert_like_lightning(tmp_path / "straight", *expected[name])
    with pytest.raises(framework.Interrupted):
        framework.train(config_of(name), [f"env.save_dir={tmp_path / 'resumed'}", STOPS, "callbacks.stops.update=2"])
    with pytest.raises(framework.Interrupted):  # In the middle of a validation.
        framework.train(config_of(name), [f"env.save_dir={tmp_path / 'resumed'}", STOPS, "callbacks.stops.update=2"])
    framework.train(tmp_path / "resumed" / "config.yaml")
    assert runs.gap(tmp_path / "resumed", tmp_path / "straight") == 0
    assert runs.history(tmp_path / "resumed") == runs.history(tmp_path / "straight")


@pytest.mark.ranks
def test_three_workers_across_resumes(expected, tmp_path):
    jobs = {}
    for name in CASES:
        (file := tmp_path / f"{name}.yaml").write_text(json.dumps(config_of(name)))
        jobs |= {f"{name}#{start}": [f"config={file}", STOPS, "callbacks.stops.update=2"] for start in range(3)}
    outcomes = run_jobs(tmp_path, 3, jobs)
    for name in CASES:
        assert [outcomes[f"{name}#{start}"][0]["code"] for start in range(2)] == [143, 143], outcomes[f"{name}#0"]
        assert_finished(outcomes[f"{name}#2"])
        assert_like_lightning(tmp_path / name, *expected[name])
        assert ("now gets the whole batch" in runs.log_of(tmp_path / name)) == (name in WHOLE), name
    written = b"".join(file.read_bytes() for file in (tmp_path / "SummedLoss" / "tensorboard").glob("module*/events*"))
    assert all(f"batch {index}".encode() in written for index in range(5))
