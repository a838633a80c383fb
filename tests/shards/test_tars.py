"""Which files are shards, and which members of a tar are samples."""

import subprocess
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

import framework
from tests.support.multimodal import contents, prepared, write_json_lines
from tests.support.tables import members, picture, write_tar

BY_FOLDER = {"columns": {"label": "folder"}}


def read(train="shard.tar", **arguments):
    """The classes, and each sample's image."""
    needs = {"image": {"size": 12}, "label": {}}
    samples = (builder := prepared(framework.data.Shards, train=train, model_needs=needs, **arguments)).load("train")
    return builder.info()["classes"], [samples.file("image", index) for index in range(len(samples))]


def in_folders(count, top=""):
    return [(f"{top}{['cat', 'dog'][n % 2]}/{n}.png", picture(n)) for n in range(count)]


def pictures(*numbers):
    return list(map(picture, numbers))


def add_link(name, target):
    with tarfile.open("shard.tar", "a") as tar:
        link = tarfile.TarInfo(name)
        link.type, link.linkname = tarfile.SYMTYPE, target
        tar.addfile(link)


def test_a_dot_may_be_part_of_a_name():
    write_tar("shard.tar", [(name.replace(".", "_v2.0_final."), content) for name, content in members(range(3))])
    assert read() == (["0", "1", "2"], pictures(0, 1, 2))
    write_tar("shard.tar", [*in_folders(2), ("cat/cat.0.png", picture(2)), ("cat/cat.1.png", picture(3))])
    with pytest.raises(framework.DataError, match="ends at its first dot"):
        read(**BY_FOLDER)


def test_a_link_is_a_sample_or_is_named():
    write_tar("shard.tar", in_folders(2))
    add_link("dog/link.png", "../cat/0.png")
    assert read(**BY_FOLDER) == (["cat", "dog"], pictures(0, 1, 0))
    add_link("owl", "/mnt/owls")
    with pytest.raises(framework.DataError, match=r"owl is a link to /mnt/owls.*--dereference"):
        read(**BY_FOLDER)


def test_tars_that_were_joined_end_to_end_are_read_whole():
    write_tar("a.tar", members(range(3)))
    write_tar("b.tar", members(range(2, 5)))
    Path("shard.tar").write_bytes(Path("a.tar").read_bytes() + Path("b.tar").read_bytes())
    assert read()[1] == pictures(0, 1, 2, 2, 3, 4)
    Path("shard.tar").write_bytes(Path("a.tar").read_bytes() + b"something else" * 100)
    with pytest.raises(framework.DataError, match="what follows its end is no tar file"):
        read()


@pytest.mark.parametrize("top", ["", "./", "home/.cache/pets/"])
def test_clutter_in_a_tar_is_no_sample(top):
    litter = ["cat/.ipynb_checkpoints/0.png", "dog/@eaDir/1.png/THUMB.png", "cat/Thumbs.db", "README.md", "LICENSE.txt"]
    write_tar("shard.tar", [*in_folders(4, top), *((top + name, picture(9)) for name in litter)])
    assert read(**BY_FOLDER) == (["cat", "dog"], pictures(0, 1, 2, 3))
    write_tar("shard.tar", [*in_folders(4, top), (f"{top}cat/phone.heic", b"photo")])
    with pytest.raises(framework.DataError, match="sample 5: it has no image"):
        read(**BY_FOLDER)


def texts(**arguments):
    builder = prepared(framework.data.Shards, model_needs={"text": {}}, **arguments)
    return {split: [item["text"] for item in items] for split, items in contents(builder).items()}


@pytest.mark.parametrize("braces", ["{0..010}", "{005..000}", "{8..10}", "{10..8}", "{09..11}", "{0..0}"])
def test_braces_expand_as_in_a_shell(braces):
    names = subprocess.run(["bash", "-c", f"echo {braces}"], capture_output=True, text=True, check=True).stdout.split()
    for name in names:
        write_json_lines(f"{name}.jsonl", [{"text": name}])
    assert texts(train=f"{braces}.jsonl") == {"train": names}


def test_a_pattern_for_train_leaves_out_the_shards_of_other_splits():
    for name in ("train", "val", "test"):
        write_json_lines(f"{name}-0.jsonl", [{"text": name}])
    Path("alias.ndjson").symlink_to("test-0.jsonl")
    assert texts(train="*.jsonl", val="val-*", test="alias.ndjson") == {own: [own] for own in ("train", "val", "test")}
    assert texts(train="val-0.jsonl", val="val-*") == {"train": ["val"], "val": ["val"]}
    with pytest.raises(framework.ConfigError, match=r"dataset\.val: also names the files of dataset\.train"):
        texts(train="train-*", val="*.jsonl")


@pytest.mark.parametrize("other", ["b.jsonl", "b.jsonl.zst"])
def test_shards_of_another_format_in_a_folder_are_not_dropped(other):
    Path("data").mkdir()
    pyarrow.parquet.write_table(pa.table({"text": ["a"]}), "data/a.parquet")
    for description in ("a.csv", "dataset_info.json", "README.md"):
        Path("data", description).touch()
    assert texts(train="data") == {"train": ["a"]}
    Path("data", other).touch()
    with pytest.raises(framework.ConfigError, match=f"has {other} beside shards such as a.parquet"):
        texts(train="data")


def test_a_path_that_two_folders_of_shards_both_have_is_refused():
    for number, folder in enumerate(("a", "b")):
        Path(folder).mkdir()
        Path(folder, "0.png").write_bytes(picture(number))
        write_json_lines(f"{folder}/own.jsonl", [{"image": "0.png", "label": folder}])
        write_json_lines(f"{folder}/shared.jsonl", [{"image": "../a/0.png", "label": folder}])
    read("*/shared.jsonl")
    read("*/own.jsonl", images="a")
    with pytest.raises(framework.ConfigError, match=r"dataset\.images: .*b/own\.jsonl names 0\.png"):
        read("*/own.jsonl")
