"""Tables, folders and images as pandas, NumPy, Excel, R, archives, cameras and file servers leave them."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import framework
from framework.data.processors.image_io import read_image
from framework.errors import DataError
from framework.models.pretrained.images import of_timm
from tests.support.generated import write_photos
from tests.support.multimodal import contents, prepared, write_csv, write_json_lines

TEXT = {"model_needs": {"text": {}, "label": {}}, "val_fraction": 0, "test_fraction": 0}
IMAGE = TEXT | {"model_needs": {"image": {}, "label": {}}}
FRAME = pd.DataFrame({"text": ['a "red", kite', "blue", "green é"], "label": [0, 1, 0]})
MARKS = np.array([[1, 0, 1], [0, 1, 0], [0, 0, 0]])


def read(name, content=None, needs=TEXT, **arguments):
    if content is not None:
        Path(name).write_text(content)
    builder = prepared(train=name, image_processor=framework.data.ImageProcessor(2), **needs | arguments)
    return builder.info()["classes"], contents(builder)["train"]


def refusal(*arguments, **options):
    with pytest.raises(DataError) as caught:
        read(*arguments, **options)
    return str(caught.value)


def table(labels, column="label"):
    return pd.DataFrame({"text": [f"t{number}" for number in range(len(labels))], column: labels}).to_csv(index=False)


WRITERS = {
    "index.csv": FRAME.to_csv,
    "floats.csv": FRAME.astype({"label": float}).to_csv,
    "excel.csv": lambda name: FRAME.to_csv(name, sep=";", encoding="utf-8-sig", lineterminator="\r\n", index=False),
    "tabs.txt": lambda name: FRAME.to_csv(name, sep="\t"),
    **{f"packed.csv.{kind}": FRAME.to_csv for kind in ("gz", "bz2", "xz")},
    **{
        f"{orient}.json": lambda name, orient=orient: FRAME.to_json(name, orient=orient)
        for orient in ("columns", "index", "records", "split", "table")
    },
    "lists.json": lambda name: Path(name).write_text(json.dumps(FRAME.to_dict("list"))),
    "lines.jsonl": lambda name: FRAME.to_json(name, orient="records", lines=True),
    "categories.parquet": FRAME.astype({"label": "category"}).to_parquet,
    "savetxt.tsv": lambda name: np.savetxt(name, FRAME, "%s", "\t", header="text\tlabel", encoding="utf-8"),
    "write_csv.csv": lambda name: FRAME.set_axis(["1", "2", "3"]).to_csv(name, quoting=2),
    "write_table.tsv": lambda name: FRAME.set_axis(["1", "2", "3"]).to_csv(name, sep="\t", index_label=False),
    "joined.csv": lambda name: Path(name).write_text(FRAME[:1].to_csv(index=False) + FRAME[1:].to_csv(index=False)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_way_to_save_a_table_gives_its_rows(name):
    WRITERS[name](name)
    classes, items = read(name)
    assert (classes, [[item["text"], item["targets"]] for item in items]) == (["0", "1"], FRAME.to_numpy().tolist())


@pytest.mark.parametrize(
    "spell",
    [
        lambda row: row.tolist(),
        str,
        lambda row: str(row.astype(float)),
        lambda row: str(list(row)),
        lambda row: tuple(row.tolist()),
        lambda row: row.astype(bool).tolist(),
        lambda row: f"tensor({row.tolist()})",
        lambda row: f"c({', '.join(map(str, row))})",
        lambda row: " ".join(map(str, row)),
        lambda row: ",".join(map(str, row)),
    ],
)
def test_multi_hot_cells_are_positions(spell):
    content = table(list(map(spell, MARKS)), "labels")
    classes, items = read("a.csv", content)
    assert (classes, [item["targets"] for item in items]) == (["0", "1", "2"], MARKS.tolist())
    assert read("a.csv", classes=["x", "y", "z"])[1] == items


@pytest.mark.parametrize(
    "cell", ["['a' 'b']", "('a', 'b')", "{'a', 'b'}", 'c("a", "b")', "[np.str_('a'), np.str_('b')]"]
)
def test_lists_of_names_in_any_notation(cell):
    assert [item["targets"] for item in read("a.csv", table([cell, "b"], "labels"))[1]] == [[1, 1], [0, 1]]


def test_a_column_for_each_class():
    frame = pd.DataFrame(np.eye(3, dtype=int), columns=["scab", "rust", "healthy"]).assign(text="leaf")
    classes, items = read("a.csv", frame.to_csv(index=False))
    assert (classes, [item["targets"] for item in items]) == (["scab", "rust", "healthy"], [0, 1, 2])
    frame[["scab", "rust", "healthy"]] = MARKS
    assert "dataset.columns.labels=[scab,rust,healthy]" in refusal("b.csv", frame.to_csv(index=False))
    items = read("b.csv", columns={"labels": ["scab", "rust", "healthy"]})[1]
    assert [item["targets"] for item in items] == MARKS.tolist()


def test_quotes_in_a_tsv():
    lines = 'text\tlabel\n"Great" film\tpos\ndull\tneg\n'
    assert [item["text"] for item in read("a.tsv", lines)[1]] == ['"Great" film', "dull"]
    lines = 'text\tlabel\nfine\tpos\n"It opens\tpos\ndull\tneg\nand closes"\tneg\n'
    assert "b.tsv:3: a quote opens here and closes on line 5" in refusal("b.tsv", lines)
    assert [len(read("b.tsv", quotes=quotes)[1]) for quotes in (False, True)] == [4, 2]


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        ([f"{1.003 + 0.37 * n:.3f}" for n in range(60)], "holds real numbers"),
        ([f"${n}" for n in range(60)], "holds real numbers"),
        ([f"user{n}" for n in range(60)], "that no other has"),
        (["[0, 1]", "[1, 0]"], "dataset.columns.labels=label"),
        (["a", "b", "a;b"], "joins classes"),
        *((["a", "b", missing], "a.csv:4: other rows have one") for missing in ("NA", "#N/A", "nan", "NULL", "<NA>")),
        (["a", "a"], "every row has the label 'a'"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_labels_that_are_no_classes_are_refused_even_where_splits_are_held_out(labels, words):
    assert words in refusal("a.csv", table(labels), val_fraction=0.2)


def test_labels_that_only_look_odd_are_classes():
    assert read("a.csv", table(["cat", "cat\u200b", "dog"]))[0] == ["cat", "dog"]
    assert read("b.csv", table(["EU", "NA"]), classes=["EU", "NA"])[0] == ["EU", "NA"]
    assert read("c.csv", table(pd.cut([1, 15], [0, 10, 20])))[0] == ["(0, 10]", "(10, 20]"]
    assert len(read("d.csv", table([f"user{n}" for n in range(60)]), check_labels=False)[0]) == 60


def test_two_columns_of_labels_need_a_choice():
    content = "text,label,answers\nx,a,c\ny,b,d\n"
    assert "dataset.columns.label=label or dataset.columns.answers=answers" in refusal("a.csv", content)
    assert read("a.csv", columns={"label": "label"})[0] == ["a", "b"]


def test_few_distinct_texts_are_named_when_they_skew_the_splits(caplog):
    write_csv("a.csv", [{"text": "abc"[n % 3], "label": n % 2} for n in range(600)])
    read("a.csv", val_fraction=0.1, test_fraction=0.1)
    assert "has 3 distinct texts in 600 rows" in caplog.text


def test_the_row_that_differs_is_blamed():
    write_json_lines("a.jsonl", [{"label": 0}, *({"text": "x", "label": n % 2} for n in range(5))])
    report = refusal("a.jsonl")
    assert "have 1 problem" in report
    assert "a.jsonl:1: it has no text" in report


def test_what_is_no_file_is_called_by_its_name():
    Path("parts").mkdir()
    Path("train.csv.zip").touch()
    for name, words in {"parts": "is a folder", "parts/*.csv": "is a pattern", "train.csv": "Unpack it"}.items():
        assert words in (report := refusal(name))
        assert "UTF-8" not in report


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_row_past_the_limit_is_refused(name):
    cell = "x" * 21_000_000
    content = f"text,label\n{cell},1\n" if name == "a.csv" else f'\n{{"text": "{cell}", "label": 1}}\n'
    assert f"{name}:2: it has over 20,000,000 characters" in refusal(name, content)


def test_only_the_unseen_labels_that_are_shown_get_advice(monkeypatch):
    asked = []
    monkeypatch.setattr("framework.data.checks.labels.suggest", lambda name, *_, **__: asked.append(name) or "")
    report = refusal("a.csv", table([f"new{n}" for n in range(200)]), classes=[f"c{n}" for n in range(50_000)])
    assert ("Labels unseen in training (200)" in report, len(asked)) == (True, 5)


def test_image_cells_find_their_files_or_name_the_cause():
    for name, colour in (("p0.png", "red"), ("p1.JPG", "blue")):
        Image.new("RGB", (4, 4), colour).save(name)
    exact = read("a.csv", "image,label\np0.png,a\np1.JPG,b\n", IMAGE)
    assert read("b.csv", "image,label\nP0.PNG,a\np1,b\n", IMAGE) == exact
    Path("phone.jpg").write_bytes(b"\0\0\0\x18ftypheic" + bytes(40))
    Path("lfs.png").write_text("version https://git-lfs.github.com/spec/v1")
    cells = ["phone.jpg", "lfs.png", "C:\\Users\\me\\p0.png", "https://example.org/a.png"]
    report = refusal("c.csv", pd.DataFrame({"image": cells, "label": [0, 1] * 2}).to_csv(), IMAGE)
    assert all(words in report for words in ("HEIC", "git lfs pull", "Windows drive", "it is a URL"))


def test_images_of_other_ranges_are_scaled_or_refused():
    ramp = np.linspace(0, 1, 16, dtype=np.float32).reshape(4, 4)
    Image.fromarray(ramp).save("float.tif")
    assert np.abs(np.asarray(read_image(Path("float.tif")))[..., 0] - 255 * ramp).max() <= 0.5
    for white in (255, 4095):
        Image.fromarray((ramp * white).astype(np.uint16)).save("deep.png")
        content = "image,label\ndeep.png,a\nfloat.tif,b\n"
        assert "dataset.image_processor.max_value" in refusal(f"{white}.csv", content, IMAGE)
        assert np.abs(np.asarray(read_image(Path("deep.png"), max_value=white))[..., 0] - 255 * ramp).max() <= 1


def test_karpathys_captions():
    images = [
        {"filepath": "val2014", "filename": f"{n}.jpg", "split": split, "sentences": [{"raw": split, "sentid": n}]}
        for n, split in enumerate(["train", "restval", "val", "test"])
    ]
    Path("dataset_coco.json").write_text(json.dumps({"images": images, "dataset": "coco"}))
    found = contents(prepared(train="dataset_coco.json", model_needs={"text": {}}))
    texts = {split: [item["text"] for item in items] for split, items in found.items()}
    assert texts == {"train": ["train", "restval"], "val": ["val"], "test": ["test"]}


def test_saved_hugging_face_datasets_with_slices_and_a_column_called_labels():
    import datasets

    features = datasets.Features({"text": datasets.Value("string"), "labels": datasets.ClassLabel(names=["z", "NA"])})
    datasets.Dataset.from_dict({"text": list("abcdefghij"), "labels": [0, 1] * 5}, features).save_to_disk("saved")
    builder = prepared(framework.data.HuggingFace, name="saved", train="train[:80%]", val="train[80%:]", **TEXT)
    assert builder.info()["classes"] == ["z", "NA"]
    assert [(item["text"], item["targets"]) for item in contents(builder)["val"]] == [("i", 0), ("j", 1)]


def folder(**arguments):
    small = framework.data.ImageProcessor(2)
    builder = prepared(framework.data.ImageFolder, root="root", image_processor=small, val_fraction=0, **arguments)
    return builder.info()["classes"], {split: len(items) for split, items in contents(builder).items() if items}


@pytest.mark.parametrize(
    ("folders", "sizes"),
    [
        (["seg_train", "seg_test"], {"train": 6, "test": 6}),
        (["seg_train/seg_train", "seg_test/seg_test"], {"train": 6, "test": 6}),
        (["train/train"], {"train": 6}),
        (["archive/Training Set", "archive/valid"], {"train": 6, "val": 6}),
        (["pets"], {"train": 6}),
    ],
)
def test_unpacked_archives_with_clutter(folders, sizes):
    for name in folders:
        photos = write_photos(Path("root", name), each=3)
        for clutter in (photos / "red/@eaDir", photos / ".ipynb_checkpoints", photos / "#recycle"):
            shutil.copytree(photos / "blue", clutter)
    shutil.copytree(photos, "root/__MACOSX")
    assert folder(test_fraction=0) == (["blue", "red"], sizes)


def test_folders_that_could_be_splits_or_classes_need_a_key():
    for name in ("2019", "2020"):
        write_photos(Path("root", name), each=3)
    with pytest.raises(DataError, match=r"dataset\.train=2019"):
        folder()
    assert folder(train="2019", test="2020") == (["blue", "red"], {"train": 6, "test": 6})
    assert folder(train=".", test_fraction=0) == (["2019", "2020"], {"train": 12})


def test_splits_that_are_there_and_not_read_get_a_warning(caplog):
    import datasets

    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["a", "a "])})
    part = datasets.Dataset.from_dict({"text": ["x", "y"], "label": [0, 1]}, features).with_format("torch", ["label"])
    datasets.DatasetDict(train=part, validation=part, test=part).save_to_disk("saved")
    builder = prepared(framework.data.HuggingFace, name="saved", test="test", **TEXT)
    assert (builder.info()["classes"], builder.info()["class_counts"]) == (["a", "a (1)"], [1, 1])
    warnings = caplog.text
    assert "set dataset.val=validation" in warnings
    assert "dataset.test" not in warnings


def test_an_image_stays_in_one_split_under_its_absolute_and_its_relative_path():
    write_photos(Path("images"), ("red",), 10)
    names = [f"images/red/{number}.png" for number in range(10)]
    write_json_lines("rows.jsonl", [{"image": name} for name in (*names, *map(os.path.abspath, names))])
    builder = prepared(train="rows.jsonl", test_fraction=0.5, image_processor=framework.data.ImageProcessor(1))
    for items in contents(builder).values():
        assert set(Counter(item["id"] % 10 for item in items).values()) == {2}


def test_tags_that_seldom_stand_alone_empty_sets_and_empty_texts():
    assert "label_separators=' '" in refusal("a.csv", table(["clear", "clear primary water", "haze primary"], "labels"))
    assert read("b.csv", table([{"a", "b"}, set(), {"b"}], "labels"))[0] == ["a", "b"]
    pd.DataFrame({"text": ["a", "", "b"]}).to_csv("c.csv", index=False)
    items = contents(prepared(train="c.csv", val_fraction=0, test_fraction=0))["train"]
    assert [item["text"] for item in items] == ["a", "", "b"]


def test_copies_and_masks_in_class_folders():
    write_photos(Path("root"), each=10)
    shutil.copytree("root", "copy")
    shutil.move("copy", "root")
    with pytest.raises(DataError, match="copy holds the other classes once more"):
        folder()
    for name in ("blue", "red"):
        shutil.move(f"root/copy/{name}", f"root/{name}/masks")
    with pytest.raises(framework.ConfigError, match=r"(?s)has a folder 'masks'.*dataset\.exclude=\[masks\]"):
        folder()
    assert folder(exclude=["masks"])[1] == {"train": 18, "test": 2}
    assert folder(check_files=False)[1] == {"train": 36, "test": 4}  # Each image stays with its copy.


def test_another_size_keeps_the_interpolation_and_crop_of_a_checkpoint():
    import timm

    settings = {"input_size": (3, 224, 224), "crop_pct": 0.875, "interpolation": "bicubic"}
    settings |= {"mean": (0.5,) * 3, "std": (0.25,) * 3}
    (ours := framework.data.ImageProcessor(56)).configure(of_timm(settings))
    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (90, 130, 3), np.uint8))
    theirs = timm.data.create_transform(**settings | {"input_size": (3, 56, 56)})
    np.testing.assert_allclose(ours(image)["image"], theirs(image), atol=1e-5)
