"""What is format without looking like it: random keys, held-out rows and the public names.

Run as a module with a release's code, this stores their values, and runs that were stopped midway.
"""

import json
import os
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from safetensors.torch import load_file

import framework
from framework.public import PUBLIC
from framework.sweeps.grid import expand
from tests.support.generated import write_photos
from tests.support.multimodal import shop, write_shop

STORED = Path(__file__).with_name("format-1-stopped")
EXPERIMENT = "pinned/configs/base.yaml"
STOP_AT = 6
_TASKS = "{a:{_target_:pinned.parts.Points},b:{_target_:pinned.parts.Points,size:9}}"
RUNS = {
    "mixture": ["dataset=mixture", f"dataset.datasets={_TASKS}", "scheduler=warmup_cosine"],
    "stream": ["dataset.kind=stream", "training.meta_init=true"],
    "fp16": ["training.precision=fp16", "losses.cross_entropy.weight=8", "dataset.kind=in memory"],
    "plateau": [
        *("scheduler=plateau", "scheduler.patience=1", "scheduler.threshold=0.5", "training.evaluation_interval=2"),
        "training.sampling=weighted",
    ],
}


def train(name, folder):
    """Return the keys that the run's code saw."""
    framework.train(EXPERIMENT, [*RUNS[name], f"env.save_dir={folder}", f"loggers.keys._target_={__name__}.Keys"])
    return Keys.seen


class Keys:
    """A logger, since those are no part of a run's hash. A project's modules are forgotten when its run ends."""

    seen = None

    def log(self, update, split, values):
        Keys.seen = sys.modules["pinned.parts"].KEYS

    def close(self):
        pass


def weights(folder):
    return {name: value.flatten().tolist() for name, value in load_file(f"{folder}/model/model.safetensors").items()}


def held_out():
    """The ids of the val split, for the two kinds of dataset that hold one out by hashes."""
    write_photos(Path("photos"), each=20)
    write_shop("shop", 40)
    small = ["model=mlp", "dataset.image_processor.size=8", "training.max_updates=1", "loggers=null"]
    folder, found = ["dataset=image_folder", "dataset.root=photos", "dataset.split_by=id"], {}
    for name, overrides in {"folder": folder, "table": shop("shop")}.items():
        run = framework.train(None, [*overrides, *small]).save_dir
        framework.train(run, ["run_type=predict", "prediction.split=val"])
        found[name] = [json.loads(row)["id"] for row in (run / "predictions" / "val.jsonl").read_text().splitlines()]
    return found


def sweep_draws():
    return expand({"a": framework.LogUniform(1e-4, 1), "b": framework.Choice([1, 2, 3])}, None, 4)


class Stop(Keys):
    def log(self, update, split, values):
        if update == STOP_AT:
            os.kill(os.getpid(), signal.SIGTERM)


def _store_stopped(name):
    stop = ["training.log_interval=1", f"loggers.stop._target_={__name__}.Stop"]
    with suppress(framework.Interrupted):
        framework.train(EXPERIMENT, [*RUNS[name], f"env.save_dir={name}", *stop])
    record = json.loads(Path(name, "run.json").read_text())
    for start in record["starts"]:  # Nothing of the machine that made it.
        start |= {"host": "node1", "command": ["train"], "packages": {}}
    Path(name, "run.json").write_text(json.dumps(record, indent=2) + "\n")
    shutil.copytree(name, STORED / name, ignore=shutil.ignore_patterns(".live", "logs"))


def save():
    shutil.copytree(STORED / "pinned", "pinned")
    pins = {"public": {module: sorted(names) for module, names in PUBLIC.items()}, "keys": {}, "weights": {}}
    for name in RUNS:
        pins["keys"][name] = train(name, f"{name}-whole")
        pins["weights"][name] = weights(f"{name}-whole")
        _store_stopped(name)
    pins |= {"held out": held_out(), "draws": sweep_draws()}
    (STORED / "pins.json").write_text(json.dumps(pins) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="release-") as scratch:
        os.chdir(scratch)
        save()
