"""Nothing that is held out of a folder or a text was trained on, and the user's own overlap is measured."""

import random
import re
import shutil
import string
from pathlib import Path

import pytest
from PIL import Image

import framework
from tests.support import runs
from tests.support.generated import write_photos
from tests.support.multimodal import contents, prepared, write_json_lines


def folder(**arguments):
    return prepared(framework.data.ImageFolder, root="root", model_needs={"image": {"size": 4}}, **arguments)


def images(**arguments):
    splits = contents(folder(**arguments))
    return {split: {Path("root", item["id"]).read_bytes() for item in items} for split, items in splits.items()}


@pytest.mark.parametrize("arguments", [{}, {"folds": 3, "fold": 1}])
def test_copies_of_an_image_stay_in_one_split(arguments):
    for path in list(write_photos(Path("root"), each=20).rglob("*.png")):
        shutil.copy(path, path.with_stem(f"{path.stem} - Copy"))
        shutil.copy(path, f"root/red/also {path.parent.name} {path.name}")
    splits = images(**arguments)
    assert all(splits.values())
    assert sum(map(len, splits.values())) == 40


def test_renaming_images_moves_none_to_another_split():
    write_photos(Path("root"), each=20)
    before = images()
    for path in list(Path("root").rglob("*.png")):
        path.rename(path.with_stem(f"IMG_{path.stem}"))
    assert images() == before


def test_images_that_differ_only_in_their_middle_are_no_copies():
    for number in range(20):
        (path := Path("root", "ab"[number % 2], f"{number}.bmp")).parent.mkdir(parents=True, exist_ok=True)
        (image := Image.new("RGB", (80, 80), "white")).putpixel((40, 40), (number, 0, 0))
        image.save(path)
    assert {split: len(own) for split, own in images().items()} == {"train": 16, "val": 2, "test": 2}


def test_the_overlap_of_split_folders_is_in_the_result_or_refused():
    write_photos(Path("root/train"), each=4)
    for name in ("blue", "red"):
        Path("root/test", name).mkdir(parents=True)
        Path(f"root/train/{name}/0.png").rename(f"root/test/{name}/new.png")
        Path(f"root/train/{name}/1.png").rename(f"root/test/{name}/newer.png")
    shutil.copy("root/train/red/2.png", "root/test/red/old.png")
    words = ["dataset=image_folder", "dataset.root=root", "dataset.image_processor.size=4", "dataset.val_fraction=0"]
    framework.train(None, [*words, "model=mlp", "training.max_updates=1", "loggers=null", "env.save_dir=run"])
    assert runs.result("run")["test"]["overlap_share"] == 0.2
    assert folder(train="train", val="train", test="test").split_shares().keys() == {"test"}
    shutil.copytree("root/train", "root/val")
    with pytest.raises(framework.ConfigError, match=r"dataset\.val: 100% .* as val/blue/2\.png is"):
        folder().split_shares()
    assert folder(check_overlap=False).split_shares()["val"] == {"overlap_share": 1}


def test_images_that_must_be_converted_are_not_dropped():
    write_photos(Path("root"), each=3)
    Path("root/red/0.CR2").write_bytes(b"the raw file beside its image")
    folder()
    Path("root/red/phone.HEIC").write_bytes(b"a photo")
    with pytest.raises(framework.ConfigError, match=r"(?s)phone\.HEIC.*Convert.*dataset\.exclude=\[\*\.heic\]"):
        folder()
    assert images(exclude=["*.heic"]) == images(check_files=False)


def prose(seed, length=400):
    return "".join(random.Random(seed).choices(string.ascii_lowercase, k=length))


def text(**arguments):
    return prepared(framework.data.Text, max_length=50, **arguments)


def decoded(builder):
    return {
        split: builder.processor.decode([token for item in items for token in item["input_ids"]])
        for split, items in contents(builder).items()
    }


@pytest.mark.parametrize("documents", [1, 20])
def test_copies_of_a_document_stay_in_one_split_and_keep_their_weight(documents):
    write_json_lines("rows.jsonl", [{"text": prose(seed, 8000 // documents)} for seed in range(documents)] * 3)
    splits = decoded(builder := text(train="rows.jsonl"))
    assert not [start for start in range(0, 750, 10) if splits["val"][start : start + 20] in splits["train"]]
    assert (len(splits["train"]), len(splits["val"])) == pytest.approx((3 * 7200, 800), rel=0.01)
    assert builder.split_shares() == {"val": {}}


def test_sorting_the_documents_moves_none_to_another_split():
    write_json_lines("rows.jsonl", rows := [{"text": prose(seed)} for seed in range(20)])
    write_json_lines("sorted.jsonl", sorted(rows, key=str))
    assert decoded(text(train="rows.jsonl")) == decoded(text(train="sorted.jsonl"))


def test_a_folder_for_train_leaves_out_the_text_of_val():
    Path("texts").mkdir()
    for seed, name in enumerate(("train", "val")):
        Path(f"texts/{name}.txt").write_text(prose(seed))
    assert decoded(text(train="texts", val="texts/val.txt")) == {"train": prose(0)[:-1], "val": prose(1)[:-1]}


def test_passages_that_are_trained_on_are_measured_or_refused():
    Path("book.txt").write_text(book := prose(0, 8000))
    Path("quotes.txt").write_text(prose(1, 3000) + book[1234:2234])
    assert text(train="book.txt", val="quotes.txt").split_shares()["val"] == {
        "overlap_share": pytest.approx(0.24, abs=0.01)
    }
    assert text(train="book.txt", val="book.txt").split_shares() == {}
    Path("twice.txt").write_text(book * 2)
    with pytest.raises(framework.ConfigError, match=r"dataset\.train: 100% .* the passage"):
        text(train="twice.txt").split_shares()
    assert text(train="twice.txt", check_overlap=False).split_shares() == {"val": {"overlap_share": 1}}
    Path("toy.txt").write_text("one two three\n" * 200)
    assert text(train="toy.txt").split_shares() == {"val": {}}


def test_a_picture_that_was_saved_in_two_formats_stays_in_one_split():
    for path in list(write_photos(Path("root"), each=20).rglob("*.png")):
        Image.open(path).save(path.with_suffix(".jpg"))
    splits = [{item["id"].partition(".")[0] for item in items} for items in contents(folder()).values()]
    assert list(map(len, splits)) == [32, 4, 4]


def test_a_folder_for_train_leaves_out_the_folder_of_val_inside_it():
    for path in list(write_photos(Path("root"), each=4).rglob("0.png")):
        Path("root/held", path.parent.name).mkdir(parents=True)
        path.rename(Path("root/held", path.parent.name, path.name))
    builder = folder(train=".", val="held", test_fraction=0)
    assert builder.info()["classes"] == ["blue", "red"]
    assert (len(builder.load("train")), len(builder.load("val")), builder.split_shares()) == (6, 2, {})


@pytest.mark.parametrize("name", ["download", "photo.jpg?w=200", "photo.jpg.1", "scan.jp2"])
def test_images_with_other_endings_are_not_dropped(name):
    write_photos(Path("root"), each=3)
    Path("root/red/0.txt").write_text("a note")
    folder()
    Image.new("RGB", (8, 8)).save(f"root/red/{name}", "JPEG2000" if name.endswith("jp2") else "JPEG")
    with pytest.raises(framework.ConfigError, match=re.escape(f"root/red/{name}")):
        folder()


def test_a_class_whose_link_leads_nowhere_is_not_dropped():
    write_photos(Path("root"), each=3)
    Path("root/green").symlink_to("unmounted/green")
    with pytest.raises(framework.DataError, match=r"root/green is a link to unmounted/green"):
        folder()
    folder(exclude=["green"])


def test_the_further_pages_of_a_tiff_are_not_dropped():
    write_photos(Path("root"), each=3)
    page = Image.new("L", (8, 8), 200)
    page.save("root/red/with a thumbnail.tif", save_all=True, append_images=[page.resize((2, 2))])
    folder()
    page.save("root/red/stack.tif", save_all=True, append_images=[page, page])
    with pytest.raises(framework.DataError, match=r"stack\.tif.*3 pages"):
        folder()


def test_a_task_that_trains_on_what_another_holds_out_is_measured_or_refused():
    def shares(**arguments):
        tasks = {"a": folder(), "b": folder(**arguments)}
        (mixture := framework.data.Mixture(tasks)).prepare_data()
        return mixture.split_shares()

    write_photos(Path("root"), each=20)
    assert not any(shares().values())
    assert shares(test_fraction=0.05)["test"] == {"overlap_share/a": 0.5}
    with pytest.raises(framework.ConfigError, match=r"dataset\.datasets\.a: .*'b' trains on 100%"):
        shares(val_fraction=0, test_fraction=0)
