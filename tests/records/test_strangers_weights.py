"""`init_from` and `load_model` run nothing that a folder holds."""

import json
import pickle
import shutil
import zipfile
from collections import defaultdict
from pathlib import Path

import pytest
import torch

import framework
from framework.checkpoint.store import checksum
from framework.checkpoint.tensors_only import read_state
from framework.errors import ConfigError, DataError
from tests.support import runs
from tests.support.processes import ROOT

STILL = ["training.max_updates=1", "optimizer.lr=0"]


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung").resolve(),)


def seal(checkpoint):
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    manifest["files"] = {name: checksum(checkpoint / name) for name in manifest["files"]}
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))


@pytest.fixture
def theirs(one_process):
    """Their newest checkpoint, with a trap in each of its pickles."""
    shutil.copytree(one_process, "theirs")
    checkpoint = max(Path("theirs/checkpoints").iterdir())
    state = torch.load(checkpoint / "state.pt", weights_only=False)
    torch.save(state | {"callbacks": {"trap": Trap(), "counts": defaultdict(list, a=[1])}}, checkpoint / "state.pt")
    index = pickle.loads((checkpoint / ".metadata").read_bytes())
    index.planner_data = Trap()
    (checkpoint / ".metadata").write_bytes(pickle.dumps(index))
    seal(checkpoint)
    return checkpoint


@pytest.mark.parametrize("form", ["checkpoint", "inside model/", "unfinished", "without model/"])
def test_only_tensors_are_read(form, theirs, one_process):
    source = {"checkpoint": theirs, "inside model/": "theirs/model"}.get(form, "theirs")
    if form == "inside model/":
        shutil.copytree("theirs/checkpoints", "theirs/model/checkpoints")
    elif form == "unfinished":
        Path("theirs/status.json").unlink()
    else:
        shutil.rmtree("theirs/model")
    runs.train("mine", *STILL, f"checkpoint.init_from={source}")
    assert runs.gap("mine", one_process) == 0
    scored = runs.train("scored", "run_type=test", f"checkpoint.init_from={source}")
    assert scored["test"] == runs.result(one_process)["test"]
    assert not Path("sprung").exists()


def test_a_checkpoint_under_the_name_of_a_models_weights_is_not_trusted(theirs):
    Path("theirs/model/model.safetensors").unlink()
    theirs.rename("theirs/model/model.safetensors")
    framework.load_model("theirs", trust=True)
    assert not Path("sprung").exists()


def test_a_checkpoint_of_the_first_release_gives_its_weights():
    run = ROOT / "tests/releases/format-1/run"
    words = ["model=mlp", "model.hidden=[4]", *STILL, f"checkpoint.init_from={max((run / 'checkpoints').iterdir())}"]
    assert runs.gap(framework.train("digits", words).save_dir, run) == 0


def test_small_tensors_come_back_as_torch_saved_them():
    entries = {str(dtype): torch.ones((), dtype=dtype) for dtype in (torch.bfloat16, torch.bool, torch.uint16)}
    entries |= {"empty": torch.zeros(0, 3), "view": torch.arange(6)[4], "edges": torch.eye(3).to_sparse()}
    torch.save({"evaluated": entries}, "state.pt")
    torch.testing.assert_close(read_state(Path("state.pt"))["evaluated"], entries)


@pytest.mark.parametrize(
    "write", [lambda path: path.write_bytes(pickle.dumps(Trap())), lambda path: zipfile.ZipFile(path, "w").close()]
)
def test_another_kind_of_file_is_refused(write, theirs):
    write(theirs / "state.pt")
    seal(theirs)
    with pytest.raises(DataError, match=r"state\.pt is not part of a Lockstep checkpoint"):
        runs.train("mine", *STILL, f"checkpoint.init_from={theirs}")
    assert not Path("sprung").exists()


def test_sources_without_weights_name_the_cause(theirs):
    for name in ("model", "checkpoints"):
        shutil.rmtree(f"theirs/{name}")
    Path("weights.pt").touch()
    for source, words in {"theirs": "are gone", "weights.pt": "is a pickle", "typo": "there is no"}.items():
        with pytest.raises(ConfigError, match=words):
            runs.train("mine", *STILL, f"checkpoint.init_from={source}")


def test_a_run_that_cannot_be_written_is_evaluated_elsewhere(theirs, monkeypatch):
    def refuse(dir):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("tempfile.TemporaryFile", refuse)  # Root may write anywhere.
    with pytest.raises(ConfigError, match=r"Permission denied.\n.*env.save_dir=FOLDER checkpoint.init_from="):
        framework.train("theirs/config.yaml", ["run_type=test"])


@pytest.mark.parametrize(
    "edit",
    [
        {"info": []},
        {"info": {"num_classes": "4"}},
        {"info": {"vocab_size": "many"}},
        {"processors": {"text": 3}},
        {"user_dir": 3},
        {"model": {"_target_": 3}},
    ],
    ids=str,
)
def test_a_wrong_type_in_a_models_description_names_the_file(edit):
    file = shutil.copytree(ROOT / "tests/releases/format-1/model", Path("model")) / "model.json"
    saved = json.loads(file.read_text())
    merged = {key: saved[key] | value if isinstance(value, dict) else value for key, value in edit.items()}
    file.write_text(json.dumps(saved | merged))
    with pytest.raises((DataError, ConfigError), match=r"model\.json"):
        framework.load_model("model")


def test_a_description_cannot_ask_for_files_through_its_info():
    file = shutil.copytree(ROOT / "tests/releases/format-1/model", Path("model")) / "model.json"
    saved = json.loads(file.read_text())
    saved["model"]["text_encoder"] = {
        "_target_": "framework.models.TransformersEncoder",
        "config": {"num_hidden_layers": 0},
    }
    file.write_text(json.dumps(saved | {"info": saved["info"] | {"name": "./elsewhere"}}))
    with pytest.raises(ConfigError, match="do not fit the model"):  # And not that ./elsewhere cannot be loaded.
        framework.load_model("model")
