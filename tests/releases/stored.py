"""What users of a release have stored. Before a release that has a new format version, run this as a module.

A folder that has been saved is never made again, nor edited.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import framework
from framework.public import PUBLIC
from framework.utils.files import FORMAT_VERSION
from tests.support import multimodal, runs

HERE = Path(__file__).parent
DIGITS = ["config=digits", "model=mlp", "model.hidden=[4]", "loggers.tensorboard=null", "training.device=cpu"]
RUN = [
    *("callbacks.average._target_=framework.training.EMA", "callbacks.average.decay=0.5", "scheduler=constant"),
    *("training.early_stop.patience=5", "training.evaluation_interval=2", "checkpoint.max_to_keep=1"),
]
SWEEP = ["-m", *DIGITS, "training.max_updates=4", "optimizer.lr=0.01,0.02", "--folder", "sweep"]
QUESTION = {"image": "photo.png", "text": "a large old thing"}


def train(*words):
    subprocess.run([sys.executable, "-m", "framework", "env.data_dir=data", *words], check=True)


def save(scratch, target):
    os.chdir(scratch)
    train(*DIGITS, *RUN, "env.save_dir=run", "training.max_updates=4", "backend=fsdp", "launcher.nproc_per_node=2")
    train(*DIGITS, *RUN, "env.save_dir=longer", "training.max_updates=8")
    train(*SWEEP)
    multimodal.write_shop("shop", 64)
    small = [
        "model.size=4",
        "model.image_encoder.channels=[2]",
        "model.text_encoder.size=4",
        "model.text_encoder.word_size=4",
    ]
    train(
        *DIGITS[:1], *multimodal.shop("shop"), "model=cnn_lstm", *small, "training.max_updates=4", "env.save_dir=sold"
    )
    shutil.copytree("run", target / "run", ignore=shutil.ignore_patterns(".live", "logs"))
    shutil.copytree("sweep", target / "sweep", ignore=shutil.ignore_patterns(".live", "logs", "code", "orders"))
    shutil.copytree("sold/model", target / "model")
    shutil.copy("shop/photos/0.png", target / QUESTION["image"])
    os.chdir(target)
    for path in Path().rglob("run.json"):  # Nothing of the machine that made them.
        record = json.loads(path.read_text())
        for start in record["starts"]:
            start |= {"host": "node1", "command": ["train", *start["command"][1:]], "packages": {}}
        path.write_text(json.dumps(record, indent=2) + "\n")
    expected = {
        "extended": runs.result(Path(scratch, "longer")),
        "answer": framework.load_model("model").predict(**QUESTION),
        "public": {module: list(names) for module, names in PUBLIC.items()},
    }
    Path("expected.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    (folder := HERE / f"format-{FORMAT_VERSION}").mkdir()
    with tempfile.TemporaryDirectory(prefix="release-") as name:
        save(name, folder)
