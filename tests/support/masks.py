"""Generated images of a red and a blue box, with their masks."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

TINY = ["task=segmentation", "model.name=null", "model.channels=[8,8]", "loggers=null"]
_COLOURS = np.array([(30, 30, 30), (220, 40, 40), (40, 40, 220)])


def scene(number, shape=(24, 32), is_empty=False):
    """Return an image, and the class of each pixel: 0, 1 for red or 2 for blue."""
    random, classes = np.random.default_rng(number), np.zeros(shape, np.uint8)
    for own in () if is_empty else (1, 2):
        top = random.integers(shape[0] - 9)
        left = random.integers(shape[1] // 2 - 6) + (own - 1) * (shape[1] // 2)
        classes[top : top + 9, left : left + 6] = own
    return Image.fromarray((_COLOURS[classes] + random.integers(30, size=(*shape, 3))).astype(np.uint8)), classes


def save(picture, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(path, **options)


def write_masks(root, count=12, image="images/{}.png", mask="masks/{}.png", paint=lambda own: own, scene=scene):
    """`paint` turns the classes into what the mask's file holds."""
    for number in range(count):
        picture, classes = scene(number)
        save(picture, Path(root, image.format(number)))
        save(paint(classes), Path(root, mask.format(number)))
    return Path(root)


def write_nuclei(root):
    """Two COCO files with run lengths, as the shipped experiment reads them."""
    for split, numbers in (("train", range(20)), ("test", range(20, 24))):
        images, annotations = [], []
        for number in numbers:
            picture, classes = scene(number)
            save(picture, Path(root, "images", f"{number}.png"))
            images.append({"id": number, "file_name": f"{number}.png", "width": 32, "height": 24})
            edges = np.flatnonzero(np.diff(classes.T.ravel() > 0, prepend=False)).tolist()
            outline = {"size": [24, 32], "counts": np.diff([0, *edges, classes.size]).tolist()}
            annotations.append({"id": number, "image_id": number, "category_id": 1, "segmentation": outline})
        content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "nucleus"}]}
        Path(root, f"instances_{split}.json").write_text(json.dumps(content))
