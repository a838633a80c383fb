"""Shards on a real S3 server, and the recipes that span an update, on three ranks and then two."""

import os
import sys
from unittest import mock

import pytest
import s3fs

from tests.support import runs
from tests.support.multimodal import write_csv
from tests.support.processes import Command, free_port, wait_until
from tests.support.ranks import assert_finished, run_jobs
from tests.support.tables import REGRESSION, houses, write_shards, write_sounds

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), pytest.mark.xdist_group("shards on ranks")]

SGD = ["optimizer=sgd", "optimizer.lr=0.05", "scheduler=null", "loggers=null", "training.micro_batch_size=null"]
FSDP = ["backend=fsdp", "backend.shard_modules=[Linear]"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("shards"), free_port()
    (folder / "empty.yaml").write_text("training: {seed: 0}\n")
    write_shards(folder / "data")
    write_csv(folder / "houses.csv", houses(50))
    write_sounds(folder / "sounds", each=10)
    env = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_EC2_METADATA_DISABLED": "true"}
    env |= {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_DEFAULT_REGION": "us-east-1"}
    server = Command([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port], folder, {})
    try:
        wait_until(lambda: "Running on" in server.output)
        with mock.patch.dict(os.environ, env):
            system = s3fs.S3FileSystem(skip_instance_cache=True)
            system.mkdir("bucket")
            system.put(str(folder / "data"), "bucket/data", recursive=True)
            yield folder
    finally:
        server.kill()


@pytest.fixture(scope="module")
def jobs(folder):
    digits = ["config=digits", "model=mlp", "model.dropout=0", "training.batch_size=400"]
    own = {
        "s3": [
            *(
                "dataset=shards",
                "dataset.root=s3://bucket/data",
                "dataset.train='train-{000..005}.tar'",
                "dataset.val=val-*",
            ),
            *(
                "dataset.image_processor={size:12,train:[RandomHorizontalFlip,Resize]}",
                "model=convnet",
                "training.batch_size=7",
            ),
            *(
                "dataset.shuffle_buffer=10",
                "dataset.shards_at_once=2",
                "env.shard_cache_gb=1e-5",
                "training.num_workers=1",
            ),
        ],
        "mixup": [*digits, "batch_transforms=mixup"],
        "cutmix": [*digits, "batch_transforms=cutmix"],
        "thaw": [*digits, "parameter_groups={layer_decay:0.5,frozen_until:{features:1}}"],
        "table": [
            *REGRESSION,
            f"dataset.train={folder}/houses.csv",
            "dataset.target=price",
            "optimizer.lr=0.01",
            "training.batch_size=13",
        ],
        "sound": [
            *("dataset=audio_folder", f"dataset.root={folder}/sounds", "dataset.audio_processor.time_masks=2"),
            *("model=audio_only", "model.audio_encoder.channels=[8,8]", "training.batch_size=7"),
        ],
    }
    return {
        name: [f"config={folder}/empty.yaml", *SGD, *words][words[0].startswith("config") :]
        for name, words in own.items()
    }


@pytest.fixture(scope="module")
def outcomes(folder, jobs):
    layouts = jobs | {f"{name}-fsdp": [*jobs[name], *FSDP] for name in ("thaw", "table")}
    layouts["thaw-buckets"] = [*jobs["thaw"], "backend=ddp", "backend.bucket_mb=0.001"]
    launches = [(3, 5), (2, 11)]
    return [
        run_jobs(folder, size, {name: [*words, f"training.max_updates={end}"] for name, words in layouts.items()}, 240)
        for size, end in launches
    ]


@pytest.mark.parametrize("name", ["s3", "mixup", "cutmix", "thaw", "table", "sound"])
def test_three_ranks_and_then_two_give_the_weights_of_one(folder, jobs, outcomes, name):
    (config,) = [word.removeprefix("config=") for word in jobs[name] if word.startswith("config=")]
    words = [word.replace("s3://bucket", str(folder)) for word in jobs[name] if not word.startswith("config=")]
    alone = runs.train(folder / f"{name}-alone", *words, "training.max_updates=11", config=config)
    for layout in (layout for layout in outcomes[0] if layout.startswith(name)):
        assert_finished([*outcomes[0][layout], *outcomes[1][layout]])
        assert runs.gap(alone.save_dir, folder / layout) < 1e-5, layout
        assert outcomes[1][layout][0]["result"]["val"] == pytest.approx(alone["val"], rel=1e-4)
