"""COCO, YOLO and Pascal VOC, as tools write them, and what is wrong with users' files."""

import json
import struct
import zlib

import pytest
import torch
from PIL import ExifTags, Image

from framework.errors import DataError
from framework.tasks.detection.data.dataset import Objects
from framework.tasks.detection.task import Detection
from tests.support import shapes

SCENES = shapes.scenes(10, seed=1)
NAMES = "\n".join(shapes.CLASSES)


def prepared(tmp_path, train, **options):
    def build():
        return Objects(task=Detection(), train=str(train), data_dir=str(tmp_path / "cache"), **options)

    build().prepare_data()
    return build()


def samples_of(dataset, split):
    samples = dataset.load(split)
    return [(own["image"].tobytes(), own["objects"]) for own in map(samples.sample, range(len(samples)))]


def expected(listed):
    return [(own.tobytes(), [{"box": box, "label": label} for label, box in objects]) for own, objects in listed]


def refusal(tmp_path, train, **options):
    with pytest.raises(DataError) as caught:
        prepared(tmp_path, train, **options)
    return str(caught.value)


def edit(path, change):
    change(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))


def test_the_three_formats_give_the_same_samples_in_the_same_splits(tmp_path):
    coco = shapes.write_coco(tmp_path / "coco" / "objects.json", SCENES, tmp_path / "coco" / "images")
    shapes.write_yolo(tmp_path / "yolo" / "images", tmp_path / "yolo" / "labels", SCENES)
    (tmp_path / "yolo" / "classes.txt").write_bytes(f"\ufeff{NAMES}\n\n".replace("\n", "\r\n").encode())
    shapes.write_voc(tmp_path / "voc" / "JPEGImages", tmp_path / "voc" / "Annotations", SCENES)
    shapes.write_voc(tmp_path / "labelimg", tmp_path / "labelimg", SCENES)
    shapes.write_yolo(tmp_path / "darknet", tmp_path / "darknet", SCENES)
    (tmp_path / "darknet" / "obj.names").write_text(NAMES)
    found = []
    for place in (coco, *(tmp_path / name for name in ("yolo", "voc", "labelimg", "darknet"))):
        dataset = prepared(tmp_path, place)
        assert dataset.info()["classes"] == sorted(shapes.CLASSES)
        found.append([samples_of(dataset, split) for split in ("train", "val", "test")])
    assert all(own == found[0] for own in found)
    assert [len(own) for own in found[0]] == [8, 1, 1]
    assert dict(own for split in found[0] for own in split) == dict(expected(SCENES))


def test_a_folder_with_splits_is_read_as_its_tool_wrote_it(tmp_path):
    parts = {"train": SCENES[:7], "valid": SCENES[7:]}
    for name, listed in parts.items():
        folder, short = tmp_path / "roboflow_coco" / name, name[:3] if name == "valid" else name
        path = shapes.write_coco(folder / "_annotations.coco.json", listed, folder)
        parent = {"id": 0, "name": "circle", "supercategory": "none"}
        edit(path, lambda own, parent=parent: own["categories"].extend([parent]))
        edit(path, lambda own: own["categories"][0].update(supercategory="circle"))
        shapes.write_yolo(*(tmp_path / "roboflow_yolo" / name / own for own in ("images", "labels")), listed)
        shapes.write_voc(*[tmp_path / "roboflow_voc" / name] * 2, listed)
        shapes.write_yolo(*(tmp_path / "ultralytics" / own / short for own in ("images", "labels")), listed)
        official = tmp_path / "coco"
        shapes.write_coco(official / "annotations" / f"instances_{short}2017.json", listed, official / f"{short}2017")
    (tmp_path / "roboflow_yolo" / "data.yaml").write_text(
        "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
        "names: ['square', 'circle', 'triangle']\nroboflow: {version: 1}"
    )
    (tmp_path / "ultralytics" / "val.txt").write_text("".join(f"./images/val/000{n}.png\n" for n in range(3)))
    (tmp_path / "ultralytics" / "shapes.yaml").write_text(
        "path: /content/elsewhere\ntrain: images/train\nval: val.txt\ntest:\nnames: {0: square, 1: circle, 2: triangle}"
    )
    shapes.write_voc(tmp_path / "voc" / "JPEGImages", tmp_path / "voc" / "Annotations", SCENES)
    (lists := tmp_path / "voc" / "ImageSets" / "Main").mkdir(parents=True)
    for name, numbers in (("train", range(7)), ("val", range(7, 10))):
        (lists / f"{name}.txt").write_text("".join(f"{number:04}\n" for number in numbers))
    places = ["roboflow_coco", "roboflow_yolo", "roboflow_voc", "ultralytics", "ultralytics/shapes.yaml", "coco", "voc"]
    for place in places:
        dataset = prepared(tmp_path, tmp_path / place)
        assert dataset.info()["classes"] == sorted(shapes.CLASSES), place
        assert [samples_of(dataset, own) for own in ("train", "val")] == list(map(expected, parts.values())), place


def test_a_changed_label_file_is_read_again(tmp_path):
    shapes.write_yolo(tmp_path / "set" / "images", labels := tmp_path / "set" / "labels", SCENES)
    options = {"val_fraction": 0, "test_fraction": 0, "class_names": ["no", "1", "star"]}
    prepared(tmp_path, tmp_path / "set", **options)
    (labels / "0000.txt").write_text("2 0.25 0.25 0.75 0.25 0.5 1\n")  # An outline counts by its box.
    width, height = SCENES[0][0].size
    box = [width / 4, height / 4, width * 3 / 4, height]
    assert samples_of(prepared(tmp_path, tmp_path / "set", **options), "train")[0][1] == [{"box": box, "label": "star"}]


def test_all_faults_of_a_coco_file_are_reported_together(tmp_path):
    path = shapes.write_coco(tmp_path / "objects.json", shapes.scenes(10, sizes=[(64, 48)]))
    boxes = [[-0.4, 0, 65.2, 48.3], [40, 30, 60, 45], [5, 5, 0, 9], [0.1, 0.2, 0.3, 0.4], [1, 2, 3], [9, 9, -5, 5]]

    def spoil(content):
        for own, box in zip(content["annotations"], boxes, strict=False):
            own["bbox"] = box
        content["annotations"][6]["category_id"] = 99
        content["images"][8]["width"] = 640
        content["images"][7]["file_name"] = "gone.png"

    edit(path, spoil)
    message = refusal(tmp_path, path)
    assert "have 8 problems" in message
    for part in (
        "annotation id 2: it reaches from (40, 30) to (100, 75), in an image of 64 x 48. COCO's bbox is the left edge",
        "Boxes of no area (1)",
        "annotation id 4: [0.1, 0.2, 0.3, 0.4] goes from 0 to 1",
        "annotation id 5: its bbox is [1, 2, 3]",
        "which is backwards",
        "objects.json, annotation 7: its category_id is 99",
        "(0008.png): it is annotated as 640 x 48 pixels, but its image has 64 x 48",
        "gone.png",
    ):
        assert part in message


def test_corners_in_a_coco_file_are_refused_where_they_lie_inside_the_image(tmp_path):
    path = shapes.write_coco(tmp_path / "objects.json", [(own, [("circle", [4, 4, 14, 14])]) for own, _ in SCENES])
    edit(path, lambda content: [own.update(bbox=[4, 4, 14, 14]) for own in content["annotations"]])
    assert "each bbox holds two corners" in refusal(tmp_path, path)


def test_faults_of_yolo_and_voc_name_the_file_and_the_line(tmp_path):
    shapes.write_yolo(tmp_path / "yolo" / "images", labels := tmp_path / "yolo" / "labels", SCENES)
    (labels / "classes.txt").write_text(NAMES)
    (labels / "0001.txt").write_text(
        "0 0.5 0.5 1.0001 1\n\n3 0.5 0.5 0.1 0.1\n0 20 20 10 10\n0 .9 .9 .5 .5\n0 .5 .5 .1 .1 .9"
    )
    message = refusal(tmp_path, tmp_path / "yolo")
    assert "have 4 problems" in message
    for part in ("3: its class is 3, and the classes go from 0 to 2", "4: it has 20", "5: it reaches", "6: it has 6 n"):
        assert f"{labels / '0001.txt'}:{part}" in message

    shapes.write_voc(*[tmp_path / "voc"] * 2, SCENES[:7])
    shapes.write_voc(*[tmp_path / "held"] * 2, [(SCENES[8][0], [("Circle", [0, 0, 9, 9])])])
    (tmp_path / "voc" / "0002.xml").write_text("<annotation><object>")
    message = refusal(tmp_path, tmp_path / "voc", val=str(tmp_path / "held"))
    assert "0002.xml: no element found: line 1" in message
    assert "(0000.png): the training split has no 'Circle'" in message
    assert "Training splits without any object" in refusal(
        tmp_path, shapes.write_coco(tmp_path / "a.json", SCENES[4:5])
    )


def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path):
    path = shapes.write_coco(tmp_path / "objects.json", SCENES)
    content, header = (tmp_path / "objects" / "0000.png").read_bytes(), b"IHDR" + struct.pack(">2I", 14_000, 14_000)
    header += content[24:29]
    (tmp_path / "objects" / "0000.png").write_bytes(
        content[:12] + header + zlib.crc32(header).to_bytes(4) + content[33:]
    )
    assert "(196000000 pixels) exceeds limit of 178956970" in refusal(tmp_path, path)


def test_boxes_turn_with_a_photograph_or_are_refused(tmp_path):
    picture, exif = Image.new("RGB", (64, 48)), Image.Exif()
    picture.paste("white", (8, 16, 24, 40))
    exif[ExifTags.Base.Orientation] = 6
    listed, whole = [(picture, [("square", [8, 16, 24, 40])])], {"val_fraction": 0, "test_fraction": 0}
    path = shapes.write_coco(tmp_path / "objects.json", listed)
    shapes.write_yolo(*[tmp_path / "yolo"] * 2, listed)
    for folder in ("objects", "yolo"):
        picture.save(tmp_path / folder / "0000.png", exif=exif)
    assert "dataset.annotated_on=stored" in refusal(tmp_path, tmp_path / "yolo")
    for dataset in (
        prepared(tmp_path, path, **whole),
        prepared(tmp_path, tmp_path / "yolo", annotated_on="stored", **whole),
    ):
        sample = dataset.load("train").sample(0)
        assert tuple(sample["objects"][0]["box"]) == sample["image"].getbbox() == (8, 8, 32, 24)


def test_boxes_follow_their_objects_through_augmentations(tmp_path):
    picture = Image.new("RGB", (64, 48))
    picture.paste("white", (8, 16, 24, 40))
    path = shapes.write_coco(tmp_path / "objects.json", [(picture, [("square", [8, 16, 24, 40])])])
    steps = ["RandomHorizontalFlip", {"RandomZoomOut": {"side_range": [1, 2]}}, {"RandomCrop": {"size": 30}}]
    samples, kept = prepared(tmp_path, path, augmentations=steps, val_fraction=0, test_fraction=0).load("train"), 0
    for seed in range(30):
        torch.manual_seed(seed)
        sample = samples.sample(0)
        assert [tuple(own["box"]) for own in sample["objects"]] == [own for own in [sample["image"].getbbox()] if own]
        kept += len(sample["objects"])
    assert 5 < kept < 30


def test_roboflows_copies_of_one_image_stay_in_one_split(tmp_path):
    shapes.write_yolo(*[folder := tmp_path / "set"] * 2, shapes.scenes(40, empty=lambda _: False))
    for path in list(folder.iterdir()):
        path.rename(folder / f"photo{int(path.stem) // 4}_jpg.rf.{path.name}")
    dataset = prepared(tmp_path, folder)
    originals = [{own["id"].partition(".")[0] for own in dataset.load(split)} for split in ("train", "val", "test")]
    assert list(map(len, originals)) == [8, 1, 1]


def test_a_misnamed_label_file_is_refused_and_that_of_a_deleted_image_is_not(tmp_path):
    shapes.write_yolo(images := tmp_path / "set" / "Images", labels := tmp_path / "set" / "Labels", SCENES)
    (images / "0000.png").unlink()
    options = {"val_fraction": 0, "test_fraction": 0, "class_names": list(shapes.CLASSES)}
    assert samples_of(prepared(tmp_path, tmp_path / "set", **options), "train") == expected(SCENES[1:])
    (labels / "0001.txt").rename(labels / "0001.png.TXT")
    (images / "0002.png").rename(images / "0002 (1).png")
    message = refusal(tmp_path, tmp_path / "set", **options)
    assert "0001.png.TXT: it seems to be that of 0001.png" in message
    assert "0002.txt: it seems to be that of 0002 (1).png" in message


def test_thumbnails_runs_and_links_back_are_no_images(tmp_path):
    shapes.write_yolo(*[folder := tmp_path / "set"] * 2, SCENES)
    for name in ("@eaDir", "runs/first"):
        (folder / name).mkdir(parents=True)
        SCENES[0][0].save(folder / name / "picture.png")
    (folder / "again").symlink_to(".")
    assert len(prepared(tmp_path, folder, val_fraction=0, test_fraction=0).load("train")) == len(SCENES)


def test_the_splits_of_cvat_and_vocs_trainval_are_kept(tmp_path):
    for name, listed in (("Train", SCENES[:7]), ("Test", SCENES[7:])):
        shapes.write_yolo(*[tmp_path / "cvat_yolo" / f"obj_{name}_data"] * 2, listed)
    for place, names in (("cvat_voc", ("Train", "Test")), ("voc", ("trainval", "test"))):
        shapes.write_voc(tmp_path / place / "JPEGImages", tmp_path / place / "Annotations", SCENES)
        (lists := tmp_path / place / "ImageSets" / "Main").mkdir(parents=True)
        for name, numbers in zip(names, (range(7), range(7, 10)), strict=True):
            (lists / f"{name}.txt").write_text("".join(f"{number:04}\n" for number in numbers))
    for place in ("cvat_yolo", "cvat_voc", "voc"):
        dataset = prepared(tmp_path, tmp_path / place, class_names=list(shapes.CLASSES))
        assert samples_of(dataset, "test") == expected(SCENES[7:]), place


def test_an_image_that_is_resized_after_a_run_is_checked_again(tmp_path):
    prepared(tmp_path, path := shapes.write_coco(tmp_path / "objects.json", SCENES))
    SCENES[0][0].resize((32, 32)).save(tmp_path / "objects" / "0000.png")
    assert "but its image has 32 x 32" in refusal(tmp_path, path)


def test_images_of_twelve_bits_are_read_with_their_value_of_white(tmp_path):
    deep = [(Image.new("I;16", own.size, 4000 + number), objects) for number, (own, objects) in enumerate(SCENES)]
    path = shapes.write_coco(tmp_path / "objects.json", deep)
    assert "dataset.max_value" in refusal(tmp_path, path)
    dataset = prepared(tmp_path, path, max_value=4095)
    assert dataset.load("train")[0]["images"].min() >= 249
    assert dataset.info()["max_value"] == 4095
