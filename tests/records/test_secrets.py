"""A run stores the interpolation that gives a secret, and never its value. No secret enters a hash."""

import json
import sys
from pathlib import Path

import pytest
import torch
import yaml

import framework
from framework.cli import lockstep, train
from framework.config.composition.compose import compose
from framework.sweeps.executors.local import Runner
from framework.sweeps.executors.trial_main import read_config
from tests.support.multimodal import write_csv
from tests.support.tables import REGRESSION, houses

SECRET = "correct-horse-battery"
SEEN = []


class Points(torch.utils.data.TensorDataset):
    def __init__(self, fails=False, **login):
        SEEN.append(login)
        if fails:
            raise RuntimeError(f"the server refused {login}")
        points = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
        super().__init__(points, points.argmax(1))


class Net(torch.nn.Linear):
    def __init__(self, token=None):
        SEEN.append(token)
        super().__init__(4, 4)


def experiment(**login):
    dataset = {"_target_": "framework.data.Splits", "train": {"_target_": f"{__name__}.Points", **login}}
    training = {"max_updates": 1, "device": "cpu"}
    return {"dataset": dataset, "model": {"_target_": f"{__name__}.Net"}, "training": training, "loggers": None}


def holders(folder="."):
    return [str(file) for file in Path(folder).rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]


@pytest.fixture
def table(server):
    write_csv("rows.csv", houses(40))
    server.files["/rows.csv"] = server.files["/others.csv"] = Path("rows.csv").read_bytes()

    def run(url, *more):
        words = [*REGRESSION, "dataset.target=price", "training.max_updates=1", "env.data_dir=data", *more]
        return framework.train(None, [*words, f"dataset.train='{url}'"])

    return run


def test_a_password_is_not_stored_and_a_new_one_continues_the_run(table, server, monkeypatch):
    url = server.url.replace("://", "://me:${oc.env:TABLE_PW}@") + "/rows.csv"
    monkeypatch.setenv("TABLE_PW", SECRET)
    folder = table(url).save_dir
    assert yaml.safe_load((folder / "config.yaml").read_text())["dataset"]["train"] == url
    with pytest.raises(framework.ConfigError, match=r"dataset\.train") as refusal:
        table(url.replace("rows", "others"), f"env.save_dir={folder}")
    assert SECRET not in str(refusal.value)
    assert not holders()
    monkeypatch.setenv("TABLE_PW", SECRET[::-1])
    assert table(url).save_dir == framework.train(folder, ["training.max_updates=2"]).save_dir == folder


def folder_of(**login):
    return compose(experiment(**login)).folder.root


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("url", "https://host/a.csv?X-Amz-Date={}&X-Amz-Signature={}&versionId=3"),
        ("url", "https://host/a.csv?sv=1&se={}&sig={}"),
        ("url", "https://{}@host/a.csv"),
        ("url", "zip://a.csv::sftp://me:{}@host/a.zip"),
        ("hub_token", "{}"),
        ("connection_string", "AccountKey={}"),
    ],
)
def test_a_renewed_secret_names_the_same_folder(name, form):
    assert folder_of(**{name: form.replace("{}", "aaaa")}) == folder_of(**{name: form.replace("{}", "bbbb")})


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("url", "https://host/a.csv?sig=x&split={}"),
        ("url", "https://{}:pw@host/a.csv"),
        ("url", "abfs://{}@account.dfs.core.windows.net/a.csv"),
        ("url", "https://host/a.csv?policy={}"),
        ("token", "{}"),
        ("pad_token", "{}"),
        ("output_key", "{}"),
    ],
)
def test_what_is_no_secret_names_another_folder(name, form):
    assert folder_of(**{name: form.format("aaaa")}) != folder_of(**{name: form.format("bbbb")})


def test_other_values_from_the_environment_are_stored_and_hashed(monkeypatch):
    login = {"part": "${oc.env:PART}", "url": "${oc.env:PLACE}", "note": "Bearer ${oc.env:LAB_TOKEN}"}
    login |= {"kinds": {"password": "category"}, "headers": [{"X-Api-Key": "${oc.env:LAB_TOKEN}"}]}

    def config(part="a", place=f"https://me:{SECRET}@host/a", token=SECRET):
        for name, value in {"PART": part, "PLACE": place, "LAB_TOKEN": token}.items():
            monkeypatch.setenv(name, value)
        return compose(experiment(**login))

    saved = yaml.safe_load(config().to_saved_yaml())["dataset"]["train"]
    assert saved == {"_target_": saved["_target_"], **login, "part": "a"}
    renewed = config(place="https://me:other@host/a", token="another-token")
    assert config().folder.root == renewed.folder.root
    assert len({own.folder.root for own in (config(), config(part="b"), config(place="https://me:x@host/b"))}) == 3


def test_a_typed_secret_is_asked_for_again(monkeypatch):
    word = f"dataset.train.password={SECRET}"
    monkeypatch.setattr(sys, "argv", ["train", word, f"dataset.train={{api_key:{SECRET}}}"])
    folder = framework.train(experiment(), [word]).save_dir
    assert not holders()
    with pytest.raises(framework.ConfigError, match=r"Give it again, as dataset\.train\.password="):
        framework.train(folder, ["training.max_updates=2"])
    assert framework.train(folder, ["training.max_updates=2", word]).save_dir == folder
    assert {"password": SECRET} in SEEN


def test_a_secret_that_the_shell_put_in_is_stored_as_its_variable(monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", SECRET)
    assert "token: ${oc.env:HUB_TOKEN}" in compose(experiment(token=SECRET)).to_saved_yaml()


def test_a_failure_that_quotes_a_secret_is_stored_without_it():
    with pytest.raises(framework.RunFailed):
        framework.train(experiment(password=SECRET, fails=True), ["env.save_dir=run"])
    assert "refused {'password': '***'}" in json.loads(Path("run/status.json").read_text())["error"]
    assert not holders()


def test_a_saved_model_reads_its_secret_from_the_environment(monkeypatch):
    monkeypatch.setenv("LAB_TOKEN", SECRET)
    folder = framework.train(experiment(), ["model.token=${oc.env:LAB_TOKEN}"]).save_dir
    framework.train(folder, ["run_type=predict", "prediction.split=train", "training.batch_size=2"])
    assert not holders()
    monkeypatch.setenv("LAB_TOKEN", "renewed-token")
    framework.load_model(folder, trust=True)
    assert SEEN[-1] == "renewed-token"


def test_a_sweep_stores_no_secret(monkeypatch, capsys):
    monkeypatch.setattr(Runner, "run", lambda runner, trials: None)
    monkeypatch.setenv("LAB_TOKEN", SECRET)
    Path("points.yaml").write_text(yaml.safe_dump(experiment(note="${oc.env:LAB_TOKEN}")))
    words = ["-m", "config=points.yaml", "training.seed=1,2", "--folder=sweep"]
    train.main(words)
    assert not holders()
    assert read_config(Path("sweep/orders/001.json")).settings.dataset["train"]["note"] == SECRET
    assert train.main([*words, "dataset.train.password=typed-in"]) == 2
    assert "write ${oc.env:NAME}" in capsys.readouterr().err


class Rule:
    def __init__(self, api_key):
        pass

    def update(self, step):
        step.backward()
        step.apply()


def test_a_checkpoint_holds_no_secret_of_an_update_rule(monkeypatch):
    monkeypatch.setenv("LAB_TOKEN", SECRET)
    framework.train(experiment(), [f"update_rule._target_={__name__}.Rule", "update_rule.api_key=${oc.env:LAB_TOKEN}"])
    assert not holders()


def test_a_secret_that_another_key_repeats_is_not_stored():
    config = compose({**experiment(note="Bearer ${lab_password}", password="${lab_password}"), "lab_password": SECRET})
    assert SECRET not in config.to_saved_yaml()


def test_a_model_with_a_typed_secret_loads_without_it():
    framework.load_model(framework.train(experiment(), [f"model.token={SECRET}"]).save_dir, trust=True)
    assert (SEEN[-1], holders()) == (None, [])


def test_a_missing_file_behind_a_signed_url_is_named_without_its_signature(table, server, capsys):
    with pytest.raises(framework.LockstepError, match=r"lost\.csv") as failure:
        table(f"{server.url}/lost.csv?X-Amz-Signature={SECRET}")
    assert SECRET not in str(failure.value) + "".join(capsys.readouterr())
    assert not holders()


def test_an_evaluation_of_a_signed_url_and_its_report_store_no_signature(table, server):
    url = f"{server.url}/rows.csv?sig={SECRET}"
    server.files[f"/rows.csv?sig={SECRET}"] = server.files["/rows.csv"]
    folder = table(url, "loggers={board:{_target_:framework.training.TensorBoard}}").save_dir
    framework.train(folder, [f"dataset.train='{url}'", "run_type=test", "training.batch_size=3"])
    assert lockstep.main(["report", str(folder), "--trust"]) == 0
    assert not holders()
