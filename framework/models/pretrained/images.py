"""The size, crop and normalisation that pretrained weights want of an image."""

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from framework.data.processors.image import ImageProcessor
from framework.errors import ConfigError
from framework.utils.console import log
from framework.utils.pretrained import fetching

Wanted = dict[str, Any]  # As `ImageProcessor.configure` takes it.

_RESAMPLING = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # By Pillow's numbers.


def of_timm(settings: Mapping[str, Any]) -> Wanted:
    _, height, width = settings["input_size"]
    statistics = {"size": height, "mean": list(settings["mean"]), "std": list(settings["std"])}
    mode, scaled = settings.get("crop_mode"), [math.floor(side / settings["crop_pct"]) for side in (height, width)]
    if mode == "border" or (height != width and mode != "squash"):  # These keep the aspect in ways of their own.
        return statistics
    resize = scaled if mode == "squash" else scaled[:1]
    return statistics | _preset("pillow", resize, settings["interpolation"], [height, width])


def of_torchvision(transforms: Any) -> Wanted:
    return _preset("pillow", transforms.resize_size, transforms.interpolation.value, transforms.crop_size[:1] * 2)


def of_torchvision_video(transforms: Any) -> Wanted:
    statistics = {"size": transforms.crop_size[0], "mean": transforms.mean, "std": transforms.std}
    interpolation = transforms.interpolation.value
    return statistics | _preset("torchvision_video", transforms.resize_size, interpolation, transforms.crop_size)


def of_transformers_video(name: str) -> Wanted:
    """The mean and deviation come from what black and white become, since ViViT also shifts its pixels."""
    try:
        with fetching(name) as transformers:
            processor = transformers.AutoVideoProcessor.from_pretrained(name, trust_remote_code=False)
    except ConfigError:
        return {"unknown": f"{name} gives no video_preprocessor_config.json, which says how to normalise its frames."}
    frames = torch.tensor([0, 255], dtype=torch.uint8).view(2, 1, 1, 1).repeat(1, 3, 32, 32)
    made = processor(frames, do_sample_frames=False, return_tensors="pt")
    black, white = made[processor.model_input_names[0]][0, :, :, 0, 0].double()
    statistics = {"mean": black / (black - white), "std": 1 / (white - black)}
    return {key: own.round(decimals=6).tolist() for key, own in statistics.items()} | geometry_of(processor)


def of_transformers(name: str, config: Any) -> Wanted:
    try:
        with fetching(name) as transformers:
            processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except ConfigError:
        return _without_processor(name, config)
    if hasattr(processor, "data_config"):
        return of_timm(processor.data_config)
    wanted = statistics_of(processor) | geometry_of(processor)
    if not _agrees(wanted, processor):
        log.warning(
            f"{name} prepares images in a way of its own, and Lockstep takes only its size, mean and deviation. "
            "Check the steps in dataset.image_processor.eval."
        )
    return wanted


def _without_processor(name: str, config: Any) -> Wanted:
    """A folder from `save_pretrained` of the model alone has none. On the hub, it may just be out of reach."""
    problem = f"{name} gives no preprocessor_config.json, which says how to normalise its images."
    if not os.path.isdir(name):
        return {"unknown": problem}
    with fetching(name) as transformers:
        kinds = transformers.IMAGE_PROCESSOR_MAPPING.get(type(config), None)
    kinds = kinds.values() if isinstance(kinds, Mapping) else kinds or ()
    usual = next((statistics_of(kind()) for kind in kinds if kind), {})
    taken = f"those usual for {config.model_type}" if usual else "ImageNet's"
    log.warning(f"{problem} Unless dataset.image_processor sets mean and std, they are {taken}.")
    return usual


def statistics_of(processor: Any) -> Wanted:
    """Return the mean and deviation for pixels from 0 to 1, whatever the library scales them to."""
    scale = 255 * processor.rescale_factor if getattr(processor, "do_rescale", False) else 255
    mean, std = (processor.image_mean, processor.image_std) if getattr(processor, "do_normalize", False) else (0, 1)
    return {name: (np.broadcast_to(own, 3) / scale).tolist() for name, own in (("mean", mean), ("std", std))}


def geometry_of(processor: Any) -> Wanted:
    size, crop = (_sides(getattr(processor, name, None)) for name in ("size", "crop_size"))
    if not size or not getattr(processor, "do_resize", False):
        return {}
    if share := getattr(processor, "crop_pct", None):  # ConvNeXt's way, which ResNet shares.
        crop = size[:1] * 2
        size = [int(size[0] / share)] if size[0] < 384 else crop
    elif not (crop and getattr(processor, "do_center_crop", False)):
        crop = size
    if len(crop) < 2:  # Images would differ in size, and could not be stacked.
        return {}
    resampling = getattr(processor.resample, "value", processor.resample)
    interpolation = _RESAMPLING[resampling] if isinstance(resampling, int) else resampling.partition("-")[0]
    library = (
        "transformers" if hasattr(processor, "_preprocess") and "Pil" not in type(processor).__name__ else "pillow"
    )
    return {"size": crop[0]} | _preset(library, size, interpolation, crop)


def _sides(size: Any) -> list[int]:
    found = {name: size.get(name) for name in ("height", "width", "shortest_edge")} if hasattr(size, "get") else {}
    return [side for side in found.values() if side][:2]


def _preset(library: str, resize: Any, interpolation: str, crop: Any) -> Wanted:
    return {"preset": {"library": library, "resize": list(resize), "interpolation": interpolation, "crop": list(crop)}}


def _agrees(wanted: Wanted, processor: Any) -> bool:
    image, ours = Image.radial_gradient("L").resize((403, 301)), ImageProcessor()
    image = Image.merge("RGB", [image, image.point(lambda value: value // 2), image.rotate(30)])
    ours.configure(wanted)
    try:
        theirs = processor(image, return_tensors="pt")["pixel_values"][0]
    except (TypeError, ValueError, KeyError):
        return False
    found = ours(image)["image"]
    return bool(found.shape == theirs.shape and torch.allclose(found, theirs.float(), atol=0.05))
