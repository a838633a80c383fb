import codecs
import sys

import pytest

import framework
from framework.config.composition.compose import compose
from framework.errors import ConfigError
from framework.factory.components import Components, experiment_scope

BASE = """\
dataset: {_target_: framework.data.Digits}
model:
  _target_: framework.models.MLP
  dropout: 0.1
optimizer:
  lr: 1e-4
training:
  max_epochs: 1
"""


@pytest.fixture
def write(tmp_path):
    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


def checked(experiment, overrides=()):
    config = compose(experiment, overrides)
    with experiment_scope(config):
        Components(config)
    return config


def mistake(experiment, overrides=()):
    with pytest.raises(ConfigError) as caught:
        checked(experiment, overrides)
    assert len(str(caught.value).splitlines()) <= 8
    return str(caught.value)


def test_arguments_merge_and_need_no_plus(write):
    settings = checked(write("a.yaml", BASE), ["model.hidden=[8,8]", "+optimizer.eps=0.1", "~model.dropout"]).settings
    assert settings.model == {"_target_": "framework.models.MLP", "hidden": [8, 8]}
    assert settings.optimizer == {"_target_": "torch.optim.AdamW", "lr": 1e-4, "eps": 0.1}


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.depth=2", "model=convnet"],
        ["model.depth=2", "model._target_=framework.models.ConvNet"],
        {"model": "convnet", "model.depth": 2},
    ],
)
def test_a_group_choice_or_a_target_keeps_the_keys_that_the_new_component_takes(write, overrides):
    config = checked(write("a.yaml", BASE.replace("dropout:", "hidden: [7]\n  dropout:")), overrides)
    assert config.settings.model == {"_target_": "framework.models.ConvNet", "depth": 2, "dropout": 0.1}
    assert len(config.warnings) == 1
    assert "drops model.hidden=[7], from " in config.warnings[0]


def test_a_part_of_another_option_keeps_only_the_keys_that_it_takes():
    config = compose("easy_vqa", ["model=concat", "model/text_encoder=lstm"])
    assert "channels" not in config.settings.model["image_encoder"]
    assert config.settings.model["text_encoder"]["size"] == 96
    assert "drops model.image_encoder.channels=" in config.warnings[0]


def test_a_module_without_a_constructor_takes_no_key(write):
    config = compose(write("a.yaml", BASE), ["model._target_=torch.nn.Tanh"])
    assert config.settings.model == {"_target_": "torch.nn.Tanh"}


def test_a_whole_component_keeps_no_key(write):
    config = checked(write("a.yaml", BASE), ["model={_target_:framework.models.ConvNet,depth:2}"])
    assert config.settings.model == {"_target_": "framework.models.ConvNet", "depth": 2}


def test_files_extend_each_other_and_a_project_adds_groups(write):
    write("mine/configs/base.yaml", BASE)
    write("mine/configs/optimizer/gentle.yaml", "defaults: [sgd]\nlr: 0.001\n")
    write("mine/configs/callbacks/ema.yaml", "ema: {_target_: framework.training.EMA}\n")
    write("mine/configs/size/big.yaml", "# @package _global_\ntraining: {batch_size: 512}\n")
    child = (
        "defaults:\n  - base\n  - override /optimizer: gentle\n  - optional size: absent\n  - _self_\nbackend: ddp\n"
    )
    settings = checked(
        write("mine/configs/child.yaml", child + "training: {seed: 3}\n"), ["callbacks=ema", "size=big"]
    ).settings
    assert settings.optimizer == {"_target_": "torch.optim.SGD", "lr": 1e-4, "momentum": 0.9}  # As in Hydra.
    assert (settings.training.seed, settings.training.max_epochs, settings.training.batch_size) == (3, 1, 512)
    assert (settings.backend["_target_"], list(settings.callbacks)) == ("framework.distributed.DDP", ["ema"])


def test_a_file_extends_a_shipped_experiment_of_its_own_name(write):
    settings = compose(
        write("digits.yaml", "defaults: [digits]\noptimizer: {lr: '${training.seed}'}\n"), ["training.seed=2"]
    ).settings
    assert (settings.optimizer["lr"], settings.training.max_epochs) == (2, 20)


def test_a_project_is_found_by_entry_point(write, tmp_path, monkeypatch):
    write("site/plug/__init__.py", "from framework.models import MLP as Net\n")
    write("site/plug/configs/plugged.yaml", BASE.replace("framework.models.MLP", "plug.Net"))
    write("site/plug-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: plug\nVersion: 1.0\n")
    write("site/plug-1.0.dist-info/entry_points.txt", "[lockstep.projects]\nplug = plug\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert (
        checked("plugged").settings.model["_target_"]
        == checked("plug/plugged").settings.model["_target_"]
        == "plug.Net"
    )
    sys.modules.pop("plug", None)


def test_two_projects_of_one_name_do_not_mix(write):
    for place, name in (("one", "First"), ("two", "Second")):
        write(f"{place}/twin/parts.py", f"from framework.models import MLP as {name}\n")
        config = checked(
            write(f"{place}/twin/configs/a.yaml", BASE.replace("framework.models.MLP", f"twin.parts.{name}"))
        )
        assert config.user_projects[0].parent.name == place


def test_every_spelling_of_a_rate_gives_one_float_and_one_folder(write):
    path = write("a.yaml", BASE)
    configs = [compose(path, words) for words in ([], ["optimizer.lr=1e-4"], ["optimizer.lr=0.0001"])]
    assert [config.settings.optimizer["lr"] for config in configs] == [0.0001] * 3
    assert len({config.folder.root for config in configs}) == 1


def test_only_what_decides_the_result_names_the_folder():
    def folder(*words):
        return compose("digits", words).folder.root.name

    circumstances = ["backend=fsdp", "launcher.nproc_per_node=4", "distributed.timeout=5", "loggers.tensorboard=null"]
    circumstances += ["run_type=test", "checkpoint.resume=force", "checkpoint.max_to_keep=9", "env.data_dir=x"]
    circumstances += [
        f"training.{word}" for word in ("num_workers=3", "device=cpu", "log_interval=1", "checkpoint_interval=3")
    ]
    assert folder(*circumstances, "training.seed=0") == folder()
    hashed_settings = [
        "training.seed=1",
        "optimizer.lr=1",
        "training.precision=bf16",
        "metrics.accuracy=null",
        "model=mlp",
    ]
    assert len({folder(), *map(folder, hashed_settings)}) == 6


def test_a_saved_config_reads_back_unchanged(write):
    texts = ["1e-4", "null", "a: b", "données", r"\${not.a.key}", "00123", r"C:\new"]
    config = compose(
        write("a.yaml", BASE), {"model.texts": texts, "metrics.accuracy": None, "optimizer.eps": float("inf")}
    )
    again = compose(write("saved.yaml", config.to_saved_yaml()))
    assert again.settings == config.settings
    assert again.settings.model["texts"][4] == "${not.a.key}"


@pytest.mark.parametrize("value", ["données/été", "photos (1)", "a=b"])
def test_text_that_the_shell_has_unquoted_stays_text(value):
    assert compose("image_folder", [f"dataset.root={value}"]).settings.dataset["root"] == value


@pytest.mark.parametrize(
    "saved",
    [
        BASE.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + BASE.replace("\n", "\r\n").encode(),
        BASE.replace("\n", "\r\n").encode("utf-16"),
        f"---\n\n# café\n{BASE}\ncheckpoint:\n  # resume: false\n\n".encode(),
    ],
    ids=["crlf", "bom", "utf-16", "empty heading"],
)
def test_a_file_saved_on_windows_gives_the_clean_files_config(write, saved):
    assert compose(write("x/a.yaml", saved)).settings == compose(write("a.yaml", BASE)).settings


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("  dropout", "\tdropout", "a.yaml:4: a tab"),
        (
            "  max_epochs: 1",
            "  max_epochs: 1\n  max_epochs: 2",
            "a.yaml:9: duplicate key 'training.max_epochs', first set on line 8",
        ),
        ("Digits}", "Digits", "a.yaml:2: not valid YAML"),
        ("0.1", r'"C:\Users"', "a.yaml:4: a backslash inside double quotes"),
        ("max_epochs", "max_epoch", "a.yaml:8: training.max_epoch: unknown key. Did you mean 'max_epochs'?"),
        ("training:", "Training:", "a.yaml:7: Training: unknown key. Did you mean 'training'?"),
        (
            "training:",
            "batch_size: 8\ntraining:",
            "a.yaml:7: batch_size: unknown key. Did you mean 'training.batch_size'?",
        ),
        (
            "dropout",
            "dropuot",
            "a.yaml:4: model.dropuot: framework.models.MLP has no such argument. Did you mean 'dropout'?",
        ),
        ("0.1", "lots", "a.yaml:4: model.dropout: should be a valid number"),
        ("0.1", "yes", "a.yaml:4: model.dropout: should be a number, not True"),
        ("1e-4", "0,001", "a.yaml:6: optimizer.lr: should be a valid number"),
        (
            "1e-4",
            "${training.sed}",
            "a.yaml:6: optimizer.lr: Interpolation key 'training.sed' not found. Did you mean 'training.seed'?",
        ),
        ("1e-4", "???", "a.yaml:6: optimizer.lr: needs a value"),
        ("max_epochs: 1", "max_epochs: None", "Write null for no value"),
        ("max_epochs: 1", "seed: 1", "a.yaml: training.max_epochs: the run has no end"),
        ("models.MLP", "models.Mlp", "a.yaml:3: model._target_: framework.models has no 'Mlp'. Did you mean 'MLP'?"),
        ("framework.models", "framwork.models", "there is no module 'framwork'. Did you mean 'framework'?"),
        (
            "  _target_: framework.models",
            "  target: framework.models",
            "model: has no _target_. Did you mean it by 'target'?",
        ),
        ("data.Digits", "data.ImageFolder", "a.yaml:1: dataset.root: is missing"),
        ("data.Digits", "models.MLP", "has no load()"),
        ("dataset:", "defaults: [a.yaml]\ndataset:", "a.yaml:1: defaults: there is no other config"),
    ],
)
def test_a_mistake_in_a_file_names_its_line_and_the_remedy(write, old, new, expected):
    assert expected in mistake(write("a.yaml", BASE.replace(old, new)))


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("backend=fdsp", "there is no option 'fdsp'. Did you mean 'fsdp'?"),
        ("+training.batchsize=3", "Did you mean 'batch_size'?"),
        ("training.batch_size=0", "should be greater than or equal to 1"),
        ("training.precision=16", "should be 'auto', 'fp32', 'bf16' or 'fp16'"),
        ("optimizer.lr=1,2", "several values"),
        ("optimizer.lr", "not of the form key=value"),
        ("optimizer.lr.x=1", "optimizer.lr is 0.005"),
        ("model.channels=[8,-1]", "model.channels: should be greater than 0"),
        ("model.channels=[8", "Check its brackets"),
        ("dataset.shift=nan", "dataset.shift: should be a finite number"),
        ("losses.cross_entropy.wieght=2", "Did you mean 'weight'?"),
        ("losses.cross_entropy=null", "nothing to minimise"),
        ("losses.l1._target_=torch.nn.ReLU", "is no loss"),
        ("training.early_stop.metric=acuracy", "Did you mean 'accuracy'?"),
        ("parameter_groups.lr.features=fast", "should be a number"),
        ("model={_target_:framework.models.TorchvisionClassifier,name:resnet81}", "Did you mean 'resnet18'?"),
        (
            "model.channels=[{_target_:torch.nn.Linear,in_feature:2}]",
            "model.channels.0.in_feature: torch.nn.Linear has no",
        ),
        ("launcher=static", "launcher.nnodes: needs a value"),
        ("env.user_dir=nowhere", "is not a folder"),
    ],
)
def test_a_mistake_on_the_command_line(override, expected):
    assert expected in mistake("digits", [override])


def test_a_misspelt_experiment_gets_the_nearest_name():
    assert "Did you mean 'digits'?" in mistake("digit")


def test_a_broken_project_module_names_its_line(write):
    write("mine/parts.py", "import os\nimport not_installed\n")
    message = mistake(write("mine/configs/a.yaml", BASE.replace("framework.models.MLP", "mine.parts.Net")))
    assert "parts.py:2: ModuleNotFoundError: No module named 'not_installed'" in message


def test_a_file_in_another_encoding_names_the_line(write):
    assert "a.yaml:9: cannot be read as text" in mistake(write("a.yaml", f"{BASE}# café\n".encode("cp1252")))


def test_files_that_extend_each_other_in_a_circle(write):
    write("b.yaml", "defaults: [a]")
    assert "a.yaml -> b.yaml -> a.yaml" in mistake(write("a.yaml", "defaults: [b]"))


@pytest.mark.parametrize(
    "content",
    [
        "a: " + "[" * 5000,
        "# " + "x" * 1_000_000,
        "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
        "a: &a [*a]",
    ],
    ids=["deep", "large", "aliases", "recursive"],
)
def test_input_past_the_limits_is_refused(write, content):
    assert "at most" in mistake(write("a.yaml", content))


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("metrics.auc={_target_:torchmetrics.AUROC,task:multiclass,avrage:macro}", r"metrics\.auc\.avrage.*'average'"),
        ("model={_target_:torch.nn.Linear,out_features:2}", r"model\.in_features: is missing"),
        ("optimizer.lr=-1", "Invalid learning rate"),
        ("parameter_groups.lr.feature=0.1", "Did you mean 'features'"),
        ("metrics.accuracy.output_key=score", "has no 'score'. Did you mean 'scores'"),
        ("losses.cross_entropy.target_key=target", "have no 'target'. Did you mean 'targets'"),
    ],
)
def test_what_only_building_can_show_is_a_config_error_too(override, expected):
    with pytest.raises(ConfigError, match=expected):
        framework.train("digits", [override, "training.max_updates=1"])
