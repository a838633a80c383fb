"""A config means what it means in Hydra."""

import json
import os
import random
import re
import sys
from pathlib import Path

import pytest
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

import framework
from framework.cli import lockstep, train
from framework.config.composition.compose import compose
from framework.config.config_name import ConfigName
from framework.config.run_hash import flatten
from framework.errors import ConfigError
from tests.config.random_trees import Tree, by_hydra
from tests.support import runs

TEMPLATE = runs.LAB.with_name("template")
FIRST, TREES = map(int, os.environ.get("HYDRA_TREES", "0,24").split(","))
OURS = ("dataset", "model", "optimizer", "callbacks")
BASE = "dataset: {_target_: a.Data}\nmodel: {_target_: a.Net}\ntraining: {max_epochs: 1}\n"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def exactly(*words, folder="conf"):
    return compose(ConfigName("config", Path(folder).resolve(), None), words)


def conveniently(*words, folder="conf"):
    return compose(f"{folder}/config.yaml", words)


def attempt(form, words):
    try:
        return form(*words)
    except ConfigError as error:
        return error


def over_defaults(values):
    training = compose(None, ["model=mlp", "dataset=digits", "training.max_epochs=1"]).settings.training.model_dump()
    return {key: values.get(key, {}) for key in OURS} | {"training": training | values["training"]}


def leaves(values):
    return flatten({key: values[key] for key in (*OURS, "training")})


def is_an_experiment(values):
    """Hydra composes some that Lockstep must refuse afterwards: a component without a class, or a key left unread."""
    components = [values.get("model", {}), values.get("optimizer", {}), *values.get("callbacks", {}).values()]
    has_classes = all(isinstance(item, dict) and "_target_" in item for item in components)
    return has_classes and values.keys() <= {*OURS, "training", "paths", "width"}


@pytest.fixture
def registered():
    OmegaConf.register_new_resolver("twice", lambda value: 2 * value)
    ConfigStore.instance().store(group="extra", name="stored", node={"a": "${width}"}, package="model.extra")
    yield
    OmegaConf.clear_resolver("twice")
    del ConfigStore.instance().repo["extra"]


@pytest.mark.parametrize("seed", range(FIRST, FIRST + TREES))
def test_random_trees_compose_as_in_hydra(seed, tmp_path, registered):
    tree = Tree(random.Random(seed))
    tree.write(tmp_path / "conf")
    for words in ([], tree.command(), tree.command()):
        expected, exact, convenient = (
            by_hydra(tmp_path / "conf", words),
            *(attempt(form, words) for form in (exactly, conveniently)),
        )
        if expected is None or not is_an_experiment(expected[0]):
            assert isinstance(exact, ConfigError), words
            continue
        assert not isinstance(exact, ConfigError), (words, exact)
        wanted = leaves(over_defaults(expected[0]))
        assert (leaves(exact.settings.model_dump()), exact.warnings) == (wanted, []), words
        if expected[1].startswith("out/"):
            assert exact.folder.root == tmp_path / expected[1]
        check_conveniences(convenient, wanted, words)


def check_conveniences(config, wanted, words):
    if isinstance(config, ConfigError):  # Only where a replacement has dropped the key that is to be removed.
        assert "cannot be removed" in str(config), (words, config)
        return
    found, text = leaves(config.settings.model_dump()), " ".join(config.warnings)
    different = {key for key in wanted.keys() | found.keys() if found.get(key) != wanted.get(key)}
    named = set(re.findall(r"(?:drops|,) ([\w.]+)=", text))
    adds = " adds to " in text
    assert named <= different, (words, text)
    assert not adds or any(key.startswith("callbacks.") for key in different), (words, text)
    for key in different - named:
        is_added = adds and key.startswith("callbacks.")
        # A part that was dropped is named by its own keys, and the part in its place brings others.
        is_in_its_place = any(name.startswith(key.rpartition(".")[0]) for name in named) and key not in wanted
        assert is_added or is_in_its_place, (words, key, found.get(key), wanted.get(key), text)


def test_a_choice_keeps_the_experiments_keys_and_names_those_that_it_drops(capsys):
    write({"mine.yaml": "defaults: [digits]\noptimizer: {lr: 2e-5, amsgrad: true}"})
    assert train.main(["config=mine.yaml", "optimizer=sgd", "--cfg", "job", "--resolve"]) == 0
    output, errors = capsys.readouterr()
    assert "lr: 2.0e-05" in output
    assert re.fullmatch(r"Warning: .* drops optimizer.amsgrad=True, from .*mine.yaml\.\n", errors)
    config = compose("hateful_memes", ["dataset.root=x", "optimizer=adam"])
    assert (config.settings.optimizer, config.warnings) == ({"_target_": "torch.optim.Adam", "lr": 2e-5}, [])


def test_no_shipped_experiment_warns():
    names = [path.stem for path in TEMPLATE.parents[2].glob("projects/*/configs/*.yaml")]
    assert [config.warnings for name in names if (config := compose(name, ["dataset.root=x"])).warnings] == []


def test_an_objective_takes_the_place_of_the_other_and_metrics_add_up():
    settings = compose("coco_retrieval", ["dataset.root=x", "objective=multi_label", "metrics=roc_auc"]).settings
    assert [name for name, spec in settings.losses.items() if spec] == ["binary_cross_entropy"]
    assert [name for name, spec in settings.metrics.items() if spec] == ["f1", "roc_auc"]


def test_the_released_conveniences_in_a_file():
    write(
        {
            "conf/bases/left.yml": "defaults: [digits, {metrics: f1}]\ntraining: {seed: 1}",
            "conf/right.yaml": "defaults: [hateful_memes, {model/image_encoder: conv}]\ndataset: {root: x}",
            "conf/config.yaml": "defaults: [right, bases/left, {metrics: roc_auc}, {optimizer: sgd}, {loggers: null}]\n"
            "model: concat\nobjective: vqa\nlosses: {binary_cross_entropy: {weight: 2}}",
        }
    )
    settings = conveniently().settings
    assert settings.model == compose("digits", ["model=concat", "model/image_encoder=conv"]).settings.model
    assert (settings.optimizer["_target_"], settings.training.seed) == ("torch.optim.SGD", 1)
    assert [name for name, spec in settings.metrics.items() if spec] == ["roc_auc", "f1", "vqa_accuracy"]
    assert (settings.loggers, settings.losses["binary_cross_entropy"]["weight"]) == ({"tensorboard": None}, 2)


def test_of_a_choice_without_override_and_an_options_override_the_later_wins():
    write({"conf/experiment/x.yaml": "# @package _global_\ndefaults: [{override /optimizer: sgd}]"})
    write({"conf/config.yaml": "defaults: [digits, {optimizer: adam}]"})
    assert conveniently("experiment=x").settings.optimizer["_target_"] == "torch.optim.SGD"
    write({"conf/config.yaml": "defaults: [digits, {experiment: x}, {optimizer: adam}]"})
    assert conveniently().settings.optimizer["_target_"] == "torch.optim.Adam"


def test_locksteps_groups_are_added_with_a_plus_and_change_no_key_of_the_users():
    write({"conf/config.yaml": BASE + "scheduler: {_target_: a.Schedule}\n"})
    settings = exactly("+backend=ddp", "scheduler=null", "+launcher.nproc_per_node=2").settings
    assert (settings.backend["_target_"], settings.scheduler) == ("framework.distributed.DDP", None)
    assert exactly("~model._target_", "+model._target_=b.Net", "+prediction={}", "~prediction").settings.model == {
        "_target_": "b.Net"
    }
    assert settings.launcher == {"_target_": "framework.launchers.Local", "nproc_per_node": 2}


REGISTERS = """
from dataclasses import dataclass
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

@dataclass
class Typed:
    _target_: str = "torch.optim.SGD"
    lr: float = "${oc.env:UNSET_RATE,'0.5'}"
    momentum: float = "${half:1.8}"

OmegaConf.register_new_resolver("half", lambda value: value / 2)
ConfigStore.instance().store(group="optimizer", name="typed", node=Typed)
"""


@pytest.mark.parametrize(("form", "rate"), [(exactly, 0.5), (conveniently, "0.5")])
def test_a_projects_resolvers_and_structured_configs(form, rate):
    config = "defaults: [{optimizer: typed}, _self_]\nhydra: {searchpath: ['pkg://registers']}\n" + BASE
    write({"app/registers.py": REGISTERS, "app/conf/config.yaml": config})
    for _ in range(2):
        assert form(folder="app/conf").settings.optimizer == {
            "_target_": "torch.optim.SGD",
            "lr": rate,
            "momentum": 0.9,
        }
    assert "registers" not in sys.modules


@pytest.mark.parametrize("form", [exactly, conveniently])
def test_idioms_of_hydra_projects(form):
    write({"conf/scheduler/none.yaml": "", "conf/model/part/a.yaml": "size: 1"})
    write({f"conf/extra/{name}.yaml": f"# @package model\n{name}: 1" for name in "abc"})
    base = "defaults: [_self_, {scheduler: none}, {model/part: a}, {extra: [a, b]}]\nlr: 1\noptimizer: {lr: '${lr}'}\n"
    write({"conf/base.yaml": base + BASE, "conf/config.yaml": "defaults: [base, _self_, {override extra: c}]"})
    settings = form("optimizer.lr=2", "~model/part").settings
    assert (settings.optimizer["lr"], settings.scheduler, settings.model) == (2, None, {"_target_": "a.Net", "c": 1})


def test_callbacks_add_up_as_released_and_say_so():
    write({f"conf/callbacks/{name}.yaml": f"{name}: {{_target_: a.B}}" for name in "ab"})
    write({"conf/config.yaml": "defaults: [{callbacks: [a, b]}, _self_]\n" + BASE})
    assert list(exactly("callbacks=[a]").settings.callbacks) == ["a"]
    assert list((config := conveniently("callbacks=[a]")).settings.callbacks) == ["a", "b"]
    assert "callbacks=a adds to b, where Hydra would replace it" in config.warnings[0]


def test_config_dir_is_searched_after_config_path(capsys):
    write({"conf/config.yaml": "defaults: [{size: a}]\n" + BASE, "conf/size/a.yaml": "# @package training\nseed: 1"})
    write({f"more/size/{name}.yaml": "# @package training\nseed: 2" for name in "ab"})
    for option, seed in (("a", 1), ("b", 2)):
        assert train.main(["-cp", "conf", "--config-dir=more", f"size={option}", "--cfg=job"]) == 0
        assert f"seed: {seed}" in capsys.readouterr().out
    for form in (["-cp", "conf"], ["config=conf/config.yaml"]):
        assert train.main([*form, "--info", "defaults"]) == 0
        assert re.search(r"size/a +training +False +config\nconfig +True", capsys.readouterr().out)


RELATIVE_BOMB = f"a0: {[1] * 10}\n" + "".join(f"a{n}: {[f'${{..a{n - 1}}}'] * 10}\n" for n in range(1, 5))
BOMB = "".join(f"v{n}: ${{v{n + 1}}}${{v{n + 1}}}\n" for n in range(40)) + "v40: x\nprediction: {split: '${v0}'}\n"


@pytest.mark.parametrize("form", [exactly, conveniently])
@pytest.mark.parametrize(
    ("text", "words", "expected"),
    [
        ("defaults: [other]", [], r"(config|other).yaml.*without end"),
        ("defaults: [{size: loop}]", [], r"loop.yaml.*without end"),
        (
            "defaults:\n  - _self_\n  - size: smal",
            [],
            r"config.yaml:3: size: there is no option 'smal'. Did you mean 'small'",
        ),
        ("defaults: [{size: small}]", ["size=smal"], "command line: size: there is no option 'smal'. Did you"),
        ("defaults: [othr]", [], r"config.yaml:1: defaults: there is no .*config 'othr'. Did you mean 'other'"),
        ("defaults: [{size: '???'}]", [], "You must specify 'size'"),
        ("defaults: [{size: small}]\nseed: 3", [], r"config.yaml:2: seed: unknown key. Did you mean 'training.seed'"),
        ("defaults: [{size: typo}]", [], r"typo.yaml:2: prediction.splitt: unknown key. Did you mean 'split'"),
        (RELATIVE_BOMB, [], r"config.yaml:\d+: a4: its interpolations expand"),
        (BOMB, [], r"config.yaml:\d+: v\d+: its interpolations expand"),
        ("a: ${b}\nb: ${a}\nprediction: {split: '${a}'}", [], "config.yaml:.*Recursive"),
        ("prediction: {split: '${mine:1}'}", [], "config.yaml:1: prediction.split: .*hydra.searchpath"),
        ("hydra:\n  job:\n    chdir: true", [], "config.yaml:3: hydra.job.chdir: Lockstep cannot honour"),
        ("", ["hydra.mode=MULTIRUN"], "command line: hydra.mode: .* Add -m"),
        ("hp: {lr: 1}\nprediction: {split: '${hp.lr}'}", ["++hp.lrr=2"], "hp.lrr: nothing reads it.* 'hp.lr'"),
        ("defaults: [{override hydra/job_logging: colorlog}]", [], "config.yaml:1: hydra/job_logging: .* Remove"),
        ("", ["~size"], "command line: .*size"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_names_its_file_and_line(form, text, words, expected):
    write({"conf/config.yaml": f"{text}\n{BASE}", "conf/other.yaml": "defaults: [config]"})
    write({"conf/size/small.yaml": "# @package training\nseed: 1", "conf/size/loop.yaml": "defaults: [loop2]"})
    write({"conf/size/loop2.yaml": "defaults: [loop]", "conf/size/typo.yaml": "# @package prediction\nsplitt: val"})
    with pytest.raises(ConfigError, match=expected.replace("loop.yaml", "loop2?.yaml")):
        form(*words)


@pytest.mark.parametrize(
    "form", [["--config-path", TEMPLATE / "configs", "-cn", "train"], [f"config={TEMPLATE}/configs/train.yaml"]]
)
def test_a_project_in_the_layout_of_the_common_template_trains(form, capsys):
    assert train.main([*map(str, form), "experiment=wide", "debug=short"]) == 0
    (run,) = Path("logs/debug/runs").iterdir()
    assert "hydra.job_logging: without effect" in capsys.readouterr().err
    assert json.loads((run / "note.json").read_text()) == {"tags": ["wide"], "parameters": 64 * 48 + 48 + 48 * 10 + 10}
    assert (runs.status(run)["update"], "val" in framework.train(run.resolve(), ["run_type=val"])) == (3, True)


def test_a_sweep_of_a_hydra_project_gives_each_trial_its_folder(capsys):
    words = ["-cp", str(TEMPLATE / "configs"), "-cn", "train", "debug=short", "+optimizer.eps=0.1,0.2", "--folder=s"]
    assert lockstep.main(["sweep", *words]) == 0
    assert "--folder names a sweep's folder" in capsys.readouterr().err
    assert sorted(str(path.parent) for path in Path().rglob("note.json")) == ["s/trials/001", "s/trials/002"]
    assert lockstep.main(["sweep", *words, "--seeds=2", "--dry-run", "~training"]) == 0
    assert lockstep.main(["sweep", *words, "--seeds=2", "--dry-run"]) == 0
    assert "eps: 0.2" in Path("s/trials/002/config.yaml").read_text()
