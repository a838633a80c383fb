"""Generated pictures of shapes, with their boxes in each format, and tiny detectors for them."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

CLASSES = ("square", "circle", "triangle")
CATEGORY_IDS = {"square": 7, "circle": 3, "triangle": 12}

_RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
_SIZES = {"encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "num_queries": 12}
_HEADS = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
_STAGES = {"out_indices": [2, 3, 4]}
_DETR = {"d_model": 32, **_SIZES, **_HEADS, "backbone_config": _RESNET | {"out_indices": [4]}}
_REAL_TIME = {
    **_DETR,
    **{"encoder_hidden_dim": 32, "encoder_in_channels": [8] * 3, "decoder_in_channels": [32] * 3, "num_denoising": 8},
    "backbone_config": _RESNET | _STAGES,
}
TINY = {
    "detr": _DETR | {"auxiliary_loss": True},
    "table-transformer": _DETR,
    "conditional_detr": _DETR,
    "dab-detr": {"hidden_size": 32} | {key: value for key, value in _DETR.items() if key != "d_model"},
    "deformable_detr": _DETR | {"backbone_config": _RESNET | _STAGES, "with_box_refine": True, "d_model": 64},
    "yolos": {
        **{"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16},
        **{"image_size": [64, 64], "num_detection_tokens": 12},
    },
    "rt_detr": _REAL_TIME,
    "rt_detr_v2": _REAL_TIME,
    "d_fine": _REAL_TIME,
}


def save_detector(folder, family="detr", labels=("kite", "Circle", "square", "triangle"), **settings):
    """Save a tiny detector with random weights, which stands in for a pretrained one."""
    import torch
    import transformers

    from framework.utils.pretrained import quiet_transformers

    settings = json.loads(json.dumps(TINY[family] | settings))
    config = transformers.AutoConfig.for_model(family, **settings, id2label=dict(enumerate(labels)))
    if family in ("rt_detr", "rt_detr_v2", "d_fine"):
        processor = transformers.RTDetrImageProcessor(size={"height": 64, "width": 64})
    else:
        kind = {"yolos": "Yolos", "detr": "Detr", "table-transformer": "Detr"}.get(family, "ConditionalDetr")
        processor = getattr(transformers, f"{kind}ImageProcessor")(size={"shortest_edge": 64, "longest_edge": 96})
    with quiet_transformers(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModelForObjectDetection.from_config(config)
        with torch.no_grad():  # As they are built, all queries give nearly the same box and the same scores.
            for parameter in (own for own in model.parameters() if own.dim() in (2, 4)):
                parameter += torch.randn_like(parameter) / parameter.shape[1:].numel() ** 0.5
        model.save_pretrained(folder)
        processor.save_pretrained(folder)
    return Path(folder)


def scenes(count, seed=0, sizes=((64, 48), (48, 64), (80, 56)), empty=lambda number: number % 5 == 4):
    """Return pairs of a picture and its objects. Each object is a class and the edges of its box."""
    draw, found = random.Random(seed), []
    for number in range(count):
        width, height = draw.choice(sizes)
        picture, objects = Image.new("RGB", (width, height), tuple(draw.randint(170, 255) for _ in "rgb")), []
        pen = ImageDraw.Draw(picture)
        for _ in range(0 if empty(number) else draw.randint(1, 3)):
            side, label = draw.randint(min(width, height) // 5, min(width, height) // 2), draw.choice(CLASSES)
            left, top = draw.randint(0, width - side), draw.randint(0, height - side)
            if any(
                -side < left - own[0] < own[2] - own[0] and -side < top - own[1] < own[3] - own[1] for _, own in objects
            ):
                continue
            right, bottom, colour = left + side - 1, top + side - 1, tuple(draw.randint(0, 150) for _ in "rgb")
            if label == "triangle":
                pen.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], colour)
            else:
                (pen.ellipse if label == "circle" else pen.rectangle)([left, top, right, bottom], colour)
            objects.append((label, [left, top, left + side, top + side]))
        found.append((picture, objects))
    return found


def write_coco(path, listed, images=None, ids=CATEGORY_IDS):
    path = Path(path)
    folder = Path(images or path.with_suffix(""))
    folder.mkdir(parents=True, exist_ok=True)
    content = {"images": [], "annotations": [], "categories": [{"id": ids[name], "name": name} for name in ids]}
    for number, (picture, objects) in enumerate(listed):
        picture.save(folder / f"{number:04}.png")
        size = {"width": picture.width, "height": picture.height}
        content["images"].append({"id": 100 + number, "file_name": f"{number:04}.png", **size})
        for label, (left, top, right, bottom) in objects:
            record = {"id": len(content["annotations"]) + 1, "image_id": 100 + number, "category_id": ids[label]}
            box = {"bbox": [left, top, right - left, bottom - top], "area": (right - left) * (bottom - top)}
            content["annotations"].append(record | box | {"iscrowd": 0})
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def write_yolo(images, labels, listed):
    for folder in (images, labels):
        folder.mkdir(parents=True, exist_ok=True)
    for number, (picture, objects) in enumerate(listed):
        picture.save(images / f"{number:04}.png")
        lines = []
        for label, (left, top, right, bottom) in objects:
            box = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
            shares = [f"{value / side:.6f}" for value, side in zip(box, picture.size * 2, strict=True)]
            lines.append(" ".join([str(CLASSES.index(label)), *shares]))
        if lines:
            (labels / f"{number:04}.txt").write_text("\n".join(lines) + "\n")


def write_voc(images, annotations, listed):
    for folder in (images, annotations):
        folder.mkdir(parents=True, exist_ok=True)
    for number, (picture, objects) in enumerate(listed):
        picture.save(images / f"{number:04}.png")
        parts = [f"<filename>{number:04}.png</filename>"]
        parts.append(f"<size><width>{picture.width}</width><height>{picture.height}</height></size>")
        for label, (left, top, right, bottom) in objects:
            box = f"<xmin>{left + 1}</xmin><ymin>{top + 1}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax>"
            parts.append(f"<object><name>{label}</name><difficult>0</difficult><bndbox>{box}</bndbox></object>")
        (annotations / f"{number:04}.xml").write_text(f"<annotation>{''.join(parts)}</annotation>")
