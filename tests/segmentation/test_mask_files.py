"""Masks as people save them and lay them out, and what is wrong with some."""

import io
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image, ImageFilter
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO

import framework
from tests.support.masks import save, scene, write_masks

RGB = np.array([(0, 0, 0), (128, 0, 0), (0, 64, 255)], np.uint8)


def loaded(train="set", **arguments):
    options = {"val_fraction": 0, "test_fraction": 0, "data_dir": "cache"} | arguments
    framework.data.Masks(train=str(train), **options).prepare_data()
    builder = framework.data.Masks(train=str(train), **options)
    builder.run_type = "predict"  # Nothing is augmented.
    return builder


def classes_in(builder, split="train"):
    samples = builder.load(split)
    items = (samples[index] for index in range(len(samples)))
    return {item["id"]: builder.task.legend.numbers_in(item["true_mask"]) for item in items}


def assert_reads(builder, expected=lambda own: own, count=12):
    found = classes_in(builder)
    assert len(found) == count
    for name, classes in found.items():
        number = name if isinstance(name, int) else int("".join(filter(str.isdigit, Path(name).stem)))
        assert np.array_equal(classes, expected(scene(number)[1].astype(int))), name


def refusal(*words, **arguments):
    with pytest.raises((framework.ConfigError, framework.DataError)) as caught:
        loaded(*words, **arguments)
    return str(caught.value)


def with_palette(indices, colours):
    picture = Image.fromarray(indices.astype(np.uint8))
    picture.putpalette(np.asarray(colours, np.uint8).tobytes())
    return picture


def own_palette(classes):
    order = np.random.default_rng(classes.argmax()).permutation(3)
    return with_palette(order.argsort()[classes], RGB[order])


def layer(classes):
    return np.dstack([np.full((*classes.shape, 3), 255, np.uint8), (classes > 0) * np.uint8(255)])


@pytest.mark.parametrize(
    ("image", "mask", "arguments"),
    [
        ("Images/{}.JPG", "Masks/{}.PNG", {}),
        ("{}.jpg", "{}_mask.png", {}),
        ("{}_sat.jpg", "{}_mask.tif", {}),
        ("Kvasir-SEG/img/img_{}.bmp", "Kvasir-SEG/gt/mask_{}.png", {}),
        ("PNGImages/Ped{}.png", "PedMasks/Ped{}_mask.png", {}),
        ("images/mask_{}.jpg", "labels/mask_{}.jpg.png", {}),
        ("train/{}.png", "trainannot/{}.png", {}),
        ("VOC/JPEGImages/{}.jpg", "VOC/SegmentationClass/{}.png", {}),
        ("left/ulm/{}_left.png", "fine/ulm/{}_ids.png", {"images": "left/*_left.png", "masks": "fine/*_ids.png"}),
        ("a/{}.png", "b/{}.png", {"images": "a", "masks": "b"}),
    ],
)
def test_each_layout_gives_the_same_pairs(image, mask, arguments):
    write_masks("set", 3, image, mask)
    Path("set/.DS_Store").touch()
    assert_reads(loaded(**arguments), count=3)


@pytest.mark.parametrize(
    ("paint", "arguments", "classes"),
    [
        (lambda own: own.astype(np.uint16) * 300, {}, ["0", "300", "600"]),
        (lambda own: np.dstack([own] * 3), {"classes": ["sky", "red", "blue"]}, ["sky", "red", "blue"]),
        (lambda own: with_palette(own, RGB), {}, ["0", "1", "2"]),
        (lambda own: RGB[own], {"classes": {"a": "#000000", "b": "#800000", "c": "#0040FF"}}, ["a", "b", "c"]),
        (own_palette, {"classes": {"a": 0, "b": "#800000", "c": "#0040ff"}}, ["a", "b", "c"]),
        (lambda own: own + 1, {"classes": ["unlabelled", "a", "b", "c"], "ignore": 0}, ["a", "b", "c"]),
        (lambda own: np.uint8([0, 128, 255])[own], {"ignore": []}, ["0", "128", "255"]),
    ],
)
def test_each_kind_of_mask_gives_the_same_classes_and_is_written_back_in_its_kind(paint, arguments, classes):
    builder = loaded(write_masks("set", paint=paint), **arguments)
    assert builder.info()["classes"] == classes
    assert builder.info()["class_counts"] == [12 * (24 * 32 - 108), 12 * 54, 12 * 54]
    assert_reads(builder)
    written, given = builder.task.legend.picture_of(scene(0)[1]), Image.open("set/masks/0.png")
    if "#" in str(arguments):
        assert np.array_equal(written.convert("RGB"), given.convert("RGB"))
    else:
        assert np.array_equal(written, np.atleast_3d(given)[..., 0])


def test_palettes_that_differ_between_files_count_by_their_colours():
    builder = loaded(write_masks("set", paint=own_palette))
    assert builder.info()["classes"] == ["0", "#0040ff", "#800000"]
    assert_reads(builder, lambda own: np.array([0, 2, 1])[own])


@pytest.mark.parametrize("paint", [lambda own: (own > 0) * np.uint8(255), lambda own: own > 0, layer])
def test_black_and_white_are_two_classes(paint):
    builder = loaded(write_masks("set", paint=paint))
    assert builder.info()["classes"] == ["background", "foreground"]
    assert_reads(builder, lambda own: own > 0)


def test_255_beside_other_values_needs_the_key_except_in_the_palette_of_voc():
    values, expected = np.uint8([0, 1, 255]), lambda own: np.where(own == 2, -100, own)
    write_masks("set", paint=values.__getitem__)
    assert "dataset.ignore=255" in refusal()
    assert_reads(loaded(ignore=255), expected)
    assert_reads(loaded(classes={"background": 0, "object": [1, 255]}), lambda own: own > 0)
    voc = [(0, 0, 0), *[(128, 0, 0)] * 254, (224, 224, 192)]
    write_masks("set", paint=lambda own: with_palette(values[own], voc))
    assert_reads(loaded(), expected)
    write_masks("set", paint=np.uint16([0, 1, 65535]).__getitem__)
    assert "dataset.ignore=65535" in refusal()


def test_masks_that_number_their_objects_need_the_key():
    write_masks("set")
    for number in range(12):
        classes = scene(number)[1]
        save(np.uint16(np.where(classes, np.arange(24)[:, None] % (1 + number % 6) + 1, 0)), f"set/masks/{number}.png")
    assert "dataset.instances" in refusal()
    assert "dataset.instances" in refusal(classes=["background", "nucleus"])
    assert_reads(loaded(instances=True, classes=["background", "nucleus"]), lambda own: own > 0)
    assert loaded(instances=False).info()["num_classes"] == 7


def test_split_folders_and_the_lists_of_voc_are_followed():
    for split, first in (("training", 0), ("valid", 5)):
        write_masks(
            "set", 3, f"images/{split}/{{}}.png", f"masks/{split}/{{}}.png", scene=lambda n, k=first: scene(k + n)
        )
    save(scene(9)[0], "set/images/test/0.png")
    builder = loaded()
    assert [len(builder.load(split)) for split in ("train", "val", "test")] == [3, 3, 1]
    assert np.array_equal(classes_in(builder, "val")["images/valid/1.png"], scene(6)[1])
    assert not builder.load("test").has_targets

    write_masks("voc", 3, "JPEGImages/{}.jpg", "SegmentationClass/{}.png")
    save(scene(0)[1], "voc/SegmentationObject/0.png")
    save(scene(9)[0], "voc/JPEGImages/for_detection.jpg")
    Path("voc/ImageSets/Segmentation").mkdir(parents=True)
    Path("voc/ImageSets/Segmentation/train.txt").write_text("0\r\n2\r\n")
    Path("voc/ImageSets/Segmentation/val.txt").write_text("1\n")
    assert list(classes_in(loaded("voc"), "val")) == ["JPEGImages/1.jpg"]


def test_a_table_names_its_files_or_holds_them_and_an_edited_mask_is_read_again():
    write_masks("set")
    Path("set/rows.csv").write_text("Photo;Mask\n" + "".join(f"images\\{n}.png;MASKS\\{n}.png\n" for n in range(12)))
    assert_reads(loaded("set/rows.csv", columns={"image": "photo"}))
    files = {own: [{"bytes": Path(f"set/{own}s/{n}.png").read_bytes()} for n in range(12)] for own in ("image", "mask")}
    pq.write_table(pa.table({"image": files["image"], "label": files["mask"]}), "rows.parquet")
    assert_reads(loaded("rows.parquet", columns={"mask": "label"}))
    assert loaded().info()["num_classes"] == 3
    save(scene(0)[1] * 2, "set/masks/0.png")
    assert (
        loaded().info()["num_classes"] == loaded("set/rows.csv", columns={"image": "photo"}).info()["num_classes"] == 4
    )


def write_coco(outlines):
    save(scene(0)[0], "images/0.png")
    annotations = [
        {"id": number, "image_id": 7, "category_id": 3 * number + 3, "segmentation": outline}
        for number, outline in enumerate(outlines)
    ]
    categories = [{"id": 3 * number + 3, "name": name} for number, name in enumerate("abcde")]
    images = [{"id": 7, "file_name": "0.png", "width": 32, "height": 24}]
    Path("coco.json").write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return annotations


@pytest.mark.filterwarnings("ignore:__array__ implementation")  # It is pycocotools' own.
def test_cocos_outlines_give_the_pixels_that_pycocotools_gives():
    speckles = np.asfortranarray(np.random.default_rng(0).random((24, 32)) < 0.1, np.uint8)
    packed = coco_masks.encode(speckles)
    outlines = [
        [[1.5, 2, 30.2, 3, 33, 25, 4, 20.7]],
        packed | {"counts": packed["counts"].decode()},
        [[5, 5, 12, 5, 12, 12.5], [20, 10, 24, 10, 24, 15]],
        {"size": [24, 32], "counts": [30, 4, 24 * 32 - 34]},
    ]
    expected, annotations = np.zeros((24, 32)), write_coco(outlines)
    for number, annotation in enumerate(annotations, 1):  # They are listed from the largest to the smallest.
        expected[COCO("coco.json").annToMask(annotation) > 0] = number
    builder = loaded("coco.json")
    assert builder.info()["classes"] == ["background", *"abcde"]
    assert np.array_equal(classes_in(builder)[7], expected)
    assert np.array_equal(
        classes_in(loaded("coco.json", ignore="a"))[7], np.select([expected == 1, expected > 1], [-100, expected - 1])
    )


def test_a_polygon_of_two_points_does_not_stop_the_others():
    """https://github.com/cocodataset/cocoapi/issues/348"""
    write_coco([[[9, 1, 9, 5], [2, 2, 6, 2, 6, 6, 2, 6]]])
    assert classes_in(loaded("coco.json"))[7].sum() == 16


@pytest.mark.parametrize(
    ("outline", "message"),
    [
        ([], "use task=detection"),
        ([[0, 0, 2e8, 3e8, 5, 5]], "far outside"),
        ([[0.1, 0.1, 0.5, 0.1, 0.5, 0.9]], "shares of the image"),
        ({"size": [32, 24], "counts": [768]}, "have the size"),
        ({"size": [24, 32], "counts": "34"}, "cover 7 pixels"),
        ({"counts": 5}, "neither polygons nor run lengths"),
    ],
)
def test_a_bad_outline_is_named(outline, message):
    write_coco([outline])
    assert "coco.json, image 1: images/0.png: annotation 0" in (found := refusal("coco.json"))
    assert message in found


def claiming(width, height):
    """A PNG file whose header states that size."""
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + file.getvalue()[24:29]
    return file.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + file.getvalue()[33:]


def test_all_bad_files_are_reported_together():
    write_masks("set", 14)
    white = Image.fromarray((scene(0)[1] > 0) * np.uint8(255))
    save(scene(0)[1][:20], "set/masks/0.png")
    save(white, "set/masks/1.png", format="JPEG")
    save(white.filter(ImageFilter.GaussianBlur(1.5)), "set/masks/2.png")
    Path("set/masks/3.png").write_bytes(claiming(40_000, 40_000))
    Path("set/images/4.png").write_bytes(claiming(40_000, 40_000))
    save(scene(5)[1] * 7, "set/masks/5.png")
    Path("set/images/6.png").write_bytes(Path("set/images/6.png").read_bytes()[:200])
    Path("set/masks/7.png").unlink()
    Path("set/images/8.png").unlink()
    save(scene(9)[1], "set/masks/9.bmp")
    lines = refusal(classes=["background", "red", "blue"]).splitlines()
    assert "have 10 problems" in lines[0]
    for file, cause in {
        "masks/0.png": "32 x 20 pixels, but its image has 32 x 24",
        "masks/1.png": "is a JPEG",
        "masks/2.png": "is blurred",
        "masks/3.png": "exceeds limit",
        "masks/4.png": "exceeds limit",
        "masks/5.png": "holds 7, 14, which no class has",
        "images/6.png": "truncated",
        "images/7.png": "has no mask",
        "masks/8.png": "has no image",
        "images/9.png": "goes with masks/9.bmp, masks/9.png",
    }.items():
        assert any(file in line and cause in line for line in lines), (file, lines)


def test_a_photograph_that_needs_converting_is_named_unless_it_has_been_converted():
    write_masks("set")
    Path("set/images/0.HEIC").touch()
    assert_reads(loaded())
    Path("set/images/new.HEIC").touch()
    assert "cannot be read: images/new.HEIC. Convert" in refusal()


def test_a_threshold_reads_masks_that_jpeg_has_blurred():
    write_masks("set", mask="masks/{}.jpg", paint=lambda own: np.dstack([(own > 0) * np.uint8(255)] * 3))
    assert "dataset.threshold=128" in refusal()
    assert_reads(loaded(threshold=128), lambda own: own > 0)


def test_a_folder_of_images_alone_is_refused_for_training_and_read_for_prediction():
    assert "Name the folder that holds both" in refusal(write_masks("set") / "images")
    for number, name in enumerate(("bottle", "price label")):
        save(scene(50 + number)[0], f"new/{name}.jpg")
    assert len(loaded(test="new").load("test")) == 2


@pytest.mark.parametrize(("orientation", "quarters"), [(6, 1), (3, 2)])
def test_a_mask_turns_with_its_photograph_or_the_frame_is_asked_for(orientation, quarters):
    (exif := Image.Exif())[274] = orientation
    for number in range(12):
        picture, classes = scene(number)
        save(np.rot90(np.asarray(picture), quarters).copy(), f"set/images/{number}.jpg", exif=exif)
        save(np.rot90(classes, quarters).copy(), f"set/masks/{number}.png")
    if quarters == 2:
        assert "dataset.annotated_on=stored" in refusal()
    assert_reads(loaded(annotated_on="stored" if quarters == 2 else "auto"))
    for number in range(12):
        save(np.rot90(scene(number)[1], quarters).copy(), f"set/masks/{number}.png", exif=exif)
    assert_reads(loaded())


def test_images_of_12_bits_need_their_white():
    write_masks("set", scene=lambda n: (Image.fromarray(scene(n)[1].astype(np.uint16) * 2000 + n), scene(n)[1]))
    assert "dataset.max_value" in refusal()
    assert np.asarray(loaded(max_value=4000).load("train").sample(0)["image"]).max() == 255


def test_resizing_and_augmenting_move_a_mask_with_its_image_and_make_no_new_class():
    """https://github.com/albumentations-team/albumentations/issues/1294"""

    def apart(number):  # The mean of 0 and 2 would be 1, which only one image has.
        picture, classes = scene(number)
        return picture, np.where(classes, 2, int(number == 11)).astype(np.uint8)

    steps = [
        "RandomHorizontalFlip",
        {"RandomAffine": {"degrees": 40, "scale": [0.6, 1.4], "interpolation": "bilinear"}},
    ]
    builder = loaded(write_masks("set", scene=apart), augmentations=steps, resize=67, size=[64, 72])
    builder.run_type = "train"
    samples, seen = builder.load("train"), set()
    for seed in range(10):
        torch.manual_seed(seed)
        item = samples[0]
        ((pixels,), (targets,)) = item["image"], item["targets"]
        assert pixels.shape == (3, 64, 72)
        assert ((pixels.amax(0) > 140) != (targets == 2)).float().mean() < 0.02
        seen |= set(targets.unique().tolist())
    assert seen == {-100, 0, 2}  # The corners that a rotation uncovers are ignored.


def test_an_ending_that_all_masks_share_is_no_part_of_their_names():
    assert_reads(loaded(write_masks("set", image="train/{}.png", mask="train_labels/{}_L.png")))
    save(scene(50)[0], "set/sample.png")
    assert "sample.png: it has no mask" in refusal()


def test_the_splits_of_cvat_are_kept():
    write_masks("set", image="JPEGImages/{}.png", mask="SegmentationClass/{}.png")
    (lists := Path("set/ImageSets/Segmentation")).mkdir(parents=True)
    (lists / "Validation.txt").write_text("3\n4\n")
    assert set(classes_in(loaded(), "val")) == {"JPEGImages/3.png", "JPEGImages/4.png"}


def test_roboflows_copies_of_one_image_stay_in_one_split():
    for copy in range(4):
        names = (f"{{}}_jpg.rf.a{copy}{end}.png" for end in ("", "_mask"))
        write_masks("set", 10, *names, scene=lambda number, copy=copy: scene(4 * number + copy))
    builder = loaded(val_fraction=0.2)
    train, val = ({name.partition(".")[0] for name in classes_in(builder, own)} for own in ("train", "val"))
    assert (len(train), len(val)) == (8, 2)
