import gzip
import tarfile
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st

import framework
from framework.data.remote import servers
from framework.data.shards.order import ShardOrder
from framework.data.shards.samples import ShardSamples
from tests.support import runs
from tests.support.generated import write_photos
from tests.support.multimodal import contents, prepared, write_json_lines, write_shop
from tests.support.tables import members, picture, write_shards, write_sounds, write_tar

NEEDS = {"image": {"size": 12}, "text": {}, "label": {}}


def shards(train, **arguments):
    return prepared(framework.data.Shards, **{"train": train, "model_needs": NEEDS, **arguments})


def samples(builder):
    return [(item["image"], item["text"], item["targets"]) for item in contents(builder)["train"]]


@pytest.fixture
def memory():
    system = fsspec.filesystem("memory")
    yield lambda folder: system.put(folder, f"memory://bucket/{folder}", recursive=True) or f"memory://bucket/{folder}"
    system.rm("memory://bucket", recursive=True)


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(servers, "PAUSES", (0, 0, 0))


def test_every_format_gives_the_samples_that_webdataset_reads(memory):
    write_shards("data", 3, 4)
    process = framework.data.ImageProcessor(size=12)
    theirs = webdataset.WebDataset("data/train-{000..002}.tar", shardshuffle=False).decode("pil")
    expected = [(process(own["png"])["image"].tolist(), own["json"]["caption"], own["cls"]) for own in theirs]
    for shard in range(3):
        numbers = range(4 * shard, 4 * shard + 4)
        write_tar(f"data/unsorted-{shard}.tar.gz", sorted(members(numbers), key=lambda member: member[0][5:]))
        rows = [{"caption": f"picture {n}", "label": n % 3} for n in numbers]
        embedded = [row | {"image": {"bytes": picture(n), "path": None}} for n, row in zip(numbers, rows, strict=True)]
        pyarrow.parquet.write_table(pa.Table.from_pylist(embedded), f"data/{shard}.parquet", row_group_size=3)
        write_json_lines(
            lines := Path(f"data/{shard}.jsonl"),
            [row | {"image": f"{n}.png"} for n, row in zip(numbers, rows, strict=True)],
        )
        lines.with_suffix(".jsonl.gz").write_bytes(gzip.compress(lines.read_bytes()))
        for number in numbers:
            Path(f"data/{number}.png").write_bytes(picture(number))
    names = [
        "train-{000..002}.tar",
        ["train-000.tar", "train-00[12].tar"],
        "*.tar.gz",
        "*.parquet",
        "*.jsonl",
        "*.jsonl.gz",
    ]
    for root in ("data", memory("data")):
        assert [name for name in names if samples(shards(name, root=root)) != expected] == []


def test_class_labels_of_hugging_face_go_by_their_names():
    import datasets

    for name, order in (("a", ["cat", "dog"]), ("b", ["dog", "cat"])):
        features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=order)})
        datasets.Dataset.from_dict({"text": ["purrs", "barks"], "label": ["cat", "dog"]}, features).to_parquet(
            f"{name}.parquet"
        )
    builder = shards("?.parquet", model_needs={"text": {}, "label": {}})
    assert builder.info()["classes"] == ["cat", "dog"]
    assert [item["targets"] for item in contents(builder)["train"]] == [0, 1, 0, 1]


@given(st.lists(st.integers(0, 40), min_size=1, max_size=30).filter(any), st.integers(1, 60), st.integers(1, 5))
def test_an_epoch_has_each_sample_once_and_any_position_is_found_alone(sizes, buffer, at_once):
    starts, positions = np.cumsum([0, *sizes]), np.arange(sum(sizes))
    whole = ShardOrder(starts, buffer, at_once)(positions, 3, 1)
    assert sorted(whole) == list(positions)
    assert ShardOrder(starts, buffer, at_once)(positions[-1:], 3, 1) == whole[-1]


def test_the_shuffle_reads_few_shards_at_a_time_each_in_order():
    order, positions = ShardOrder(np.arange(0, 40_001, 1000), 400, 4), np.arange(40_000)
    first = order(positions, 0, 0)
    assert {len(set(window // 1000)) for window in first.reshape(-1, 400)} == {4}
    assert max(np.abs(first[first // 1000 == shard] % 1000 - np.arange(1000)).max() for shard in range(40)) < 100
    assert len({tuple(order(positions, *key)[:50] // 1000) for key in ((0, 0), (0, 1), (1, 0))}) == 3


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        (lambda ends: ends[6] + 700, "train-001.tar, sample 3 (0012): it ends inside 0012.png"),
        (lambda ends: ends[9], "train-001.tar, sample 3 (0012): the mark that ends a tar is missing"),
        (lambda ends: ends[9] + 100, "train-001.tar, sample 3 (0012)"),
        (lambda ends: 0, "train-001.tar: it is no tar file"),
    ],
)
def test_a_cut_shard_is_named_with_its_sample(keep, message):
    write_shards("data", 2)
    with tarfile.open(path := Path("data/train-001.tar")) as tar:
        ends = [member.offset for member in tar]
    path.write_bytes(path.read_bytes()[: keep(ends)])
    with pytest.raises(framework.DataError) as refusal:
        shards("data/train-*.tar")
    assert message in str(refusal.value)


def test_bad_samples_and_later_damage_are_named():
    write_tar("bad.tar", [*members(range(4)), ("0004.png", b"<html>"), *list(members([4]))[1:], ("0005.cls", b"1")])
    with pytest.raises(framework.DataError, match=r"(?s)sample 5: the image of 0004 .*web page.*sample 6: it has no"):
        shards("bad.tar")
    with pytest.raises(framework.ConfigError, match=r"train-001\.tar names no file"):
        shards(["bad.tar", "train-001.tar"])
    write_shards("data", 1)
    train = shards("data/train-000.tar").load("train")
    Path("data/train-000.tar").write_bytes(Path("data/train-000.tar").read_bytes()[:9000])
    with pytest.raises(framework.DataError, match=r"sample 0009: .*train-000\.tar has changed or been cut"):
        train[9]


def test_a_resume_reads_no_past_sample_and_refuses_a_changed_shard(monkeypatch):
    write_shards("data")
    words = [
        "dataset=shards",
        "dataset.train=data/train-*.tar",
        "dataset.image_processor.size=12",
        "model=mlp",
        "loggers=null",
    ]
    words += ["training.batch_size=5", "dataset.shuffle_buffer=10", "dataset.shards_at_once=2"]
    read, original = [], ShardSamples.__getitem__
    framework.train(None, [*words, "env.save_dir=whole", "training.max_updates=12"])
    framework.train(None, [*words, "env.save_dir=run", "training.max_updates=9"])
    monkeypatch.setattr(ShardSamples, "__getitem__", lambda self, index: read.append(index) or original(self, index))
    framework.train(None, [*words, "env.save_dir=run", "training.max_updates=12"])
    assert runs.gap("whole", "run") == 0
    assert len(read) == 1 + 15  # The first is shown before training.
    write_tar("data/train-002.tar", members(range(120, 130)))
    with pytest.raises(framework.ConfigError, match=r"train-002\.tar has changed"):
        framework.train(None, [*words, "env.save_dir=run", "training.max_updates=14"])


def test_the_cache_stays_within_its_size(memory):
    Path("data").mkdir()
    for shard in range(12):
        write_tar(f"data/{shard:02}.tar", [(f"{shard}-{n}.png", picture(n, 90)) for n in range(8)])
    limit, sizes = 3 * Path("data/00.tar").stat().st_size, []
    train = shards(f"{memory('data')}/*.tar", model_needs={"image": {"size": 8}}, shard_cache_gb=limit / 1e9).load(
        "train"
    )
    for index in range(len(train)):
        assert train.file("image", index) == picture(index % 8, 90)
        sizes.append(sum(512 * file.stat().st_blocks for file in Path("cache/shards").iterdir()))
    assert limit / 2 < max(sizes) < 1.05 * limit


def test_a_failing_server_is_tried_again_and_then_named(server):
    write_shards("data", 1)
    url, _ = server.offer("train.tar", Path("data/train-000.tar").read_bytes())
    server.cut_short = 5  # Every other request only asks for the size.
    builder = shards(url)
    assert samples(builder) == samples(shards("data/train-000.tar"))
    for file in Path("cache/shards").iterdir():
        file.unlink()
    server.cut_short = 2
    assert builder.load("train")[3]["id"] == "0003"
    for file in Path("cache/shards").iterdir():
        file.unlink()
    server.cut_short = 99
    with pytest.raises(framework.DataError, match=rf"sample 0004: {url} cannot be read, after 4 tries"):
        builder.load("train")[4]
    with pytest.raises(framework.DataError, match=r"other\.tar does not exist") as refusal:
        shards(f"{server.url}/other.tar?signature=secret")
    assert "secret" not in str(refusal.value)


def test_the_other_datasets_take_urls(memory, server):
    write_shop("shop", 12)
    write_photos(Path("photos"), each=4)
    write_sounds("sounds", each=4)
    columns = {"image": "photo", "text": "title", "label": "category"}
    for kind, root, arguments in (
        (framework.data.Annotations, "shop", {"train": "items.csv", "images": "photos", "columns": columns}),
        (framework.data.Table, "shop", {"train": "items.csv", "images": "photos", "target": "category"}),
        (framework.data.ImageFolder, "photos", {}),
        (framework.data.AudioFolder, "sounds", {}),
        (framework.data.Text, "shop", {"train": "*.csv", "column": "title", "max_length": 8}),
        (framework.data.Chat, "shop", {"train": "items.csv", "columns": {"prompt": "title", "completion": "category"}}),
    ):
        local, remote = (contents(prepared(kind, root=own, **arguments)) for own in (root, memory(root)))
        assert local == remote, kind
    gone = sorted(Path("sounds/low").iterdir())[0]
    fsspec.filesystem("memory").rm(f"memory://bucket/{gone}")
    assert sum(map(len, contents(prepared(framework.data.AudioFolder, root="memory://bucket/sounds")).values())) == 7
    for file in (Path("shop/items.csv"), *Path("shop/photos").iterdir()):
        server.offer(str(file), file.read_bytes())
    del server.files["/shop/photos/5.png"]
    with pytest.raises(framework.DataError, match=r"(?s)1 problem.*items\.csv:7: .*5\.png"):
        prepared(root=f"{server.url}/shop", train="items.csv", images="photos", columns=columns)
