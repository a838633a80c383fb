"""What `auto` became, and each default, is part of a run from its first start."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

import framework
from framework.cli import train
from framework.config.composition.compose import compose
from framework.launchers.start import start
from framework.run.job import Job
from framework.sweeps.executors.local import Runner
from framework.sweeps.executors.trial_main import read_config
from framework.verify.checks import Verification
from tests.support import runs

KEY = "training.tf32"
EXPERIMENT = ["model=mlp", "loggers=null", "training.device=cpu", "training.max_epochs=null", f"{KEY}=auto"]


@pytest.fixture
def choices(monkeypatch):
    """Each start settles KEY, with the next of these values. What the worker then holds is noted in `seen`."""

    class Choices(list):
        seen = None

    values, enter_world = Choices([True, False, False]), Job.enter_world

    def settle_then_enter(job):
        settle = job.settle
        job.settle = lambda key, choose: settle(key, (lambda: values.pop(0)) if key == KEY else choose)
        world = enter_world(job)
        values.seen = job.settle(KEY, lambda: None), job.config.settings.training.tf32
        return world

    monkeypatch.setattr(Job, "enter_world", settle_then_enter)
    return values


def saved(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def test_auto_is_chosen_once_and_then_part_of_the_run(choices, capsys):
    command = [*EXPERIMENT, "env.save_dir=run"]
    framework.train("digits", [*command, "training.max_updates=2"])
    assert re.search(rf"Chosen for auto: .*{KEY}=true[,.]", capsys.readouterr().out)
    assert saved("run")["training"]["tf32"] is True
    for experiment, overrides in (
        ("digits", [*command, "training.max_updates=3"]),
        ("run", ["training.max_updates=4"]),
        ("digits", [*command, "training.max_updates=5"]),
        ("digits", [*command, "training.max_updates=5", "run_type=test"]),
    ):
        framework.train(experiment, overrides)
        assert choices.seen == (True, True)
    assert capsys.readouterr().out.count("Continuing from update") == 3
    assert not Path("run/eval").exists()
    with pytest.raises(framework.ConfigError, match=f"{KEY}: was True, is False"):
        framework.train("digits", [*command, "training.max_updates=5", f"{KEY}=false"])
    assert choices == [False, False]


def test_the_folder_is_named_by_the_word_auto_and_a_copy_of_its_config_repeats_the_run(choices):
    command = [*EXPERIMENT, "training.max_updates=2"]
    folder = framework.train("digits", command).save_dir
    assert compose("digits", command).folder.root == folder
    copy = framework.train(shutil.copy(folder / "config.yaml", "copy.yaml")).save_dir
    assert copy != folder
    assert choices.seen == (True, True)
    assert runs.gap(copy, folder) == 0


def test_the_trials_of_a_sweep_share_what_the_first_chose(choices, monkeypatch):
    def run_here(runner, trials):
        for trial, _ in trials:
            start(read_config(Path(f"sweep/orders/{trial.name}.json")))

    monkeypatch.setattr(Runner, "run", run_here)
    words = [*EXPERIMENT, "training.max_updates=1", "training.seed=1,2"]
    assert train.main(["-m", "config=digits", *words, "--folder=sweep"]) == 0
    assert [saved(f"sweep/trials/{name}")["training"]["tf32"] for name in ("001", "002")] == [True, True]
    assert choices == [False]  # The second trial's own choice was another.


def test_the_trials_of_verify_have_the_values_of_the_full_run(choices, tmp_path):
    def values_of_trials(name):
        config = compose("digits", [*EXPERIMENT, "training.max_updates=60", "scheduler=warmup_cosine"])
        findings = Verification(config, tmp_path / name, updates=2, workers=2, preforked=[]).findings()
        assert next(findings).verdict == "ok"
        trials = [saved(tmp_path / name / trial / "run") for trial in ("reference", "again")]
        return config, [(own["training"]["tf32"], own["scheduler"]["warmup_updates"]) for own in trials]

    config, before = values_of_trials("before")
    start(config)
    warmup = saved(config.folder.root)["scheduler"]["warmup_updates"]
    assert warmup > 2
    assert before == [(True, warmup)] * 2
    choices[:] = [True]  # The full run has chosen False by now.
    assert values_of_trials("after")[1] == [(False, warmup)] * 2


def test_a_saved_config_holds_the_default_arguments_of_shipped_components():
    folder = framework.train("digits", [*EXPERIMENT, "training.max_updates=1"]).save_dir
    config = saved(folder)
    assert config["losses"]["cross_entropy"]["label_smoothing"] == 0
    assert "losses.cross_entropy.label_smoothing" in config["defaulted"]
    assert "num_classes" not in config["model"]  # The dataset gave it.
    assert json.loads((folder / "run.json").read_text())["filled"]["training.seed"] == 0

    config["losses"]["cross_entropy"]["label_smoothing"] = 0.5
    Path("edited.yaml").write_text(yaml.safe_dump(config))
    by_command = framework.train(folder / "config.yaml", ["losses.cross_entropy.label_smoothing=0.5", "env.save_dir=a"])
    assert runs.gap(framework.train("edited.yaml").save_dir, by_command.save_dir) == 0
    assert runs.gap(folder, by_command.save_dir) > 0
    # Another class does not get the defaults of the first.
    other = compose(folder, ["losses.cross_entropy._target_=framework.losses.BinaryCrossEntropy"])
    assert "ignore_index" not in yaml.safe_load(other.to_yaml())["losses"]["cross_entropy"]
