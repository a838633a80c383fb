"""Runs that a release left unfinished end with the weights that it gives, whatever the defaults have become since."""

import json
from pathlib import Path

import pytest
import yaml

import framework
from framework.cli import train
from framework.config import projects, run_hash
from framework.config.composition.compose import compose
from framework.config.default_arguments import left_out
from framework.config.migration import implied_arguments, implied_settings
from framework.config.signatures import Signature, locate
from framework.factory.entry_keys import entry_keys
from framework.public import PUBLIC
from framework.sweeps.executors.local import Runner
from framework.sweeps.executors.trial_main import read_config
from tests.releases import midway
from tests.support import runs

RUNS = {version: [name for name in midway.expected(version) if name != "search"] for version in (1, 2)}


def restore(name, version=1):
    folder = midway.expected(version)[name]["folder"]
    midway.restore(version, "data", "ends/average", folder)  # That model is a teacher.
    return Path(folder).resolve()


def assert_ends_as_it_would_have(name, result, capsys, version=1):
    assert f"Continuing from update {midway.STOP_AT}." in capsys.readouterr().out
    assert runs.gap(result.save_dir, midway.stored(version) / "ends" / name) < 1e-5
    for split, values in midway.expected(version)[name]["result"].items():  # The same samples are held out.
        compared = {key: values[key] for key in ("num_samples", "loss", "reward", "cut_share") if key in values}
        assert {key: result[split][key] for key in compared} == pytest.approx(compared, rel=1e-4)


@pytest.mark.parametrize(
    ("version", "name"),
    [*((1, name) for name in RUNS[1]), *(pytest.param(2, name, marks=pytest.mark.slow) for name in RUNS[2])],
)
def test_its_own_config_continues_a_run(version, name, capsys):
    folder = restore(name, version)
    assert_ends_as_it_would_have(name, framework.train(folder), capsys, version)
    assert yaml.safe_load((folder / "config.yaml").read_text())["format_version"] == 2
    # The command that began it still means it.
    assert compose(None, midway.words(name, version)).folder.root == folder


@pytest.mark.parametrize("name", ["lora", "splits", "average"])
def test_the_same_command_continues_a_run_whose_folder_has_another_name_by_now(name, capsys):
    folder = restore(name)
    assert compose(None, [*midway.words(name), "checkpoint.resume=false"]).folder.root != folder
    assert_ends_as_it_would_have(name, framework.train(None, midway.words(name)), capsys)
    assert list(Path("runs").iterdir()) == [folder.relative_to(Path.cwd())]


def test_a_run_that_set_deterministic_keeps_its_order_of_sums(capsys):
    folder = restore("average")
    config, record = folder / "config.yaml", json.loads((folder / "run.json").read_text())
    config.write_text(config.read_text().replace("deterministic: false", "deterministic: true"))
    record["settings"]["training.deterministic"] = True
    (folder / "run.json").write_text(json.dumps(record))
    assert_ends_as_it_would_have("average", framework.train(folder), capsys)
    saved = yaml.safe_load(config.read_text())["training"]
    assert (saved["deterministic"], saved["fixed_order"], saved["cpu_threads"]) == (True, False, "auto")


def test_another_experiment_does_not_take_an_older_run():
    folder = restore("average")
    for change in ("training.seed=1", "model.dropout=0.3", "optimizer.lr=0.5", "model=convnet"):
        config = compose(None, [*midway.words("average"), change])
        assert (config.folder.root != folder, config.older_run) == (True, None)


def test_the_same_command_never_starts_over_in_silence_when_a_shipped_option_has_changed():
    folder = restore("average")
    record = json.loads((folder / "run.json").read_text())
    record["settings"]["optimizer.lr"] = 0.003  # As if optimizer=adam had said so.
    (folder / "run.json").write_text(json.dumps(record))
    with pytest.raises(framework.ConfigError, match=rf"(?s)optimizer\.lr.*train config={folder}.*resume=false"):
        framework.train(None, midway.words("average"))
    new = framework.train(None, [*midway.words("average"), "checkpoint.resume=false"]).save_dir
    assert compose(None, midway.words("average")).folder.root == new != folder


def test_the_same_command_never_starts_over_in_silence_when_a_shipped_experiment_has_another_model(monkeypatch):
    folder = restore("average").rename(Path("runs/digits-00000000").absolute())
    record = json.loads((folder / "run.json").read_text())
    record["starts"][0]["command"] = ["train", "config=digits"]  # As if that had been an MLP.
    (folder / "run.json").write_text(json.dumps(record))
    for words, older_run in ((["launcher.nproc_per_node=2"], str(folder)), (["training.seed=1"], None)):
        monkeypatch.setattr("sys.argv", ["train", "config=digits", *words])
        assert compose("digits", words).older_run == older_run


def test_the_same_command_never_starts_over_in_silence_when_an_option_now_keeps_a_key():
    Path("config.yaml").write_text("optimizer: {lr: 0.02}")  # In 0.1.0, optimizer=adam dropped this rate.
    folder = restore("average")
    with pytest.raises(framework.ConfigError, match=rf"(?s)optimizer\.lr.*train config={folder}"):
        framework.train("config.yaml", midway.words("average"))


def test_a_continued_run_no_longer_holds_the_password_that_it_was_begun_with():
    folder, word = restore("average"), "loggers.lab.password=correct-horse"
    record = json.loads((folder / "run.json").read_text())
    record["starts"][0]["command"].append(word)
    (folder / "run.json").write_text(json.dumps(record))
    framework.train(folder)
    assert "correct-horse" not in (folder / "run.json").read_text()


@pytest.fixture
def change_defaults(monkeypatch, tmp_path):
    """What a later release might do: to a plain key, to an argument, and to one of a processor that no config names."""

    def change():
        defaults = tmp_path / "defaults.yaml"
        defaults.write_text(projects.DEFAULTS.read_text().replace("  seed: 0", "  seed: 7"))
        monkeypatch.setattr(projects, "DEFAULTS", defaults)
        changed = {**run_hash.plain_defaults(), "training.seed": 7}
        monkeypatch.setattr(run_hash, "plain_defaults", lambda: changed)
        for kind, name, value in (
            (framework.losses.CrossEntropy, "label_smoothing", 0.3),
            (framework.models.ClassificationHead, "hidden", (3,)),
            (framework.data.TextProcessor, "max_length", 2),
        ):
            named = Signature(kind).named
            values = [
                value if own == name else item.default for own, item in named.items() if item.default is not item.empty
            ]
            monkeypatch.setattr(kind.__init__, "__defaults__", tuple(values))

    return change


@pytest.mark.parametrize("by", ["config", "command"])
@pytest.mark.parametrize("format_version", [1, 2])
def test_a_changed_default_moves_no_stored_run(change_defaults, format_version, by, capsys):
    folder, words = restore("annotations"), midway.words("annotations")
    if format_version == 2:  # Today's code goes on to the checkpoint at which it is, and stores that in its own format.
        framework.train(folder, [f"training.max_updates={midway.STOP_AT}", "checkpoint.resume=force"])
    change_defaults()
    result = (
        framework.train(folder, ["training.max_updates=6"])
        if by == "config"
        else framework.train(None, [*words, f"env.save_dir={folder}"])
    )
    assert_ends_as_it_would_have("annotations", result, capsys)
    assert framework.load_model(folder).predict(image="data/shop/photos/0.png", text="a large old thing")["label"]


def test_a_changed_default_does_move_a_new_run(change_defaults):
    restore("annotations")
    change_defaults()
    saved = framework.train(None, [*midway.words("annotations"), "env.save_dir=new"]).save_dir / "config.yaml"
    config = yaml.safe_load(saved.read_text())
    assert (config["training"]["seed"], config["losses"]["cross_entropy"]["label_smoothing"]) == (7, 0.3)


def roughly(value):
    if isinstance(value, dict):
        return {key: roughly(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(roughly, value))
    return pytest.approx(value, rel=1e-4) if isinstance(value, float) else value


@pytest.mark.parametrize(
    ("version", "name"), [(version, name) for version in RUNS for name in RUNS[version] if name in midway.QUESTIONS]
)
def test_a_model_gives_the_same_answer(version, name, change_defaults):
    midway.restore(version, "data", f"ends/{name}")
    change_defaults()
    answer = framework.load_model(f"ends/{name}").predict(**midway.QUESTIONS[name])
    stored = midway.expected(version)[name]["answer"]
    assert {key: answer[key] for key in stored} == roughly(stored)


def test_each_argument_of_format_1_still_exists():
    for target in (f"{module}.{name}" for module, names in PUBLIC.items() for name in names):
        for key in implied_arguments({"model": {"_target_": target}}, {}):
            name = key.split(".")[1]
            assert name in {*Signature(locate(target)).named, *entry_keys("scheduler", locate(target), {})}, target


def test_each_default_that_a_format_1_run_could_rest_on_has_its_old_value():
    """A new key or argument needs a line in format_1.yaml, with the value that gives the old behaviour."""
    plain = {key for key in run_hash.plain_defaults() if key != "defaults" and not run_hash.is_runtime_setting(key)}
    lacking = plain - implied_settings().keys()
    for target in (f"{module}.{name}" for module, names in PUBLIC.items() for name in names):
        spec = {"model": {"_target_": target}}
        if old := implied_arguments(spec, {}):  # A class that is newer is in no such run.
            # A processor that the dataset makes by default is checked under its own name.
            lacking |= {f"{target}: {key}" for key in left_out(spec).keys() - old.keys() if key.count(".") == 1}
    assert not lacking


SEARCHES = {1: [*midway.SEARCH, "model.dropout=0"], 2: midway.SEARCH}  # In 0.1.0, model=mlp dropped the dropout.


@pytest.mark.parametrize("version", SEARCHES)
def test_a_search_knows_its_draws(version, capsys):
    midway.restore(version, "sweeps")
    assert train.main([*SEARCHES[version], "--dry-run"]) == 0
    assert "Would continue 0 trials and make 1 more draws" in capsys.readouterr().out


def test_a_new_trial_of_an_older_search_gets_its_defaults(change_defaults, monkeypatch):
    midway.restore(1, "sweeps")
    change_defaults()
    monkeypatch.setattr(Runner, "run", lambda runner, trials, draw: draw())
    train.main(SEARCHES[1])
    trial = yaml.safe_load(read_config(Path("sweeps/digits/orders/003.json")).to_yaml())
    assert (trial["training"]["seed"], trial["training"]["precision"]) == (0, "fp32")
    assert trial["losses"]["cross_entropy"]["label_smoothing"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("version", SEARCHES)
def test_a_search_goes_on_with_the_draw_that_it_would_have_made(version):
    midway.restore(version, "sweeps")
    assert train.main(SEARCHES[version]) == 0
    trials = json.loads(Path("sweeps/digits/sweep.json").read_text())["trials"]
    assert [trial["values"] for trial in trials] == list(map(pytest.approx, midway.expected(version)["search"]))
    assert runs.gap("sweeps/digits/trials/003", midway.stored(version) / "ends" / "search") < 1e-5
