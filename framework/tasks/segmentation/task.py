"""The task: a training sample is one random crop, and any other image is cut into tiles."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pydantic import PositiveFloat
from torch import Tensor, nn

from framework.contracts import Batch, Column, Columns, Output, Review, Sample
from framework.data.processors.image import Steps, pipeline_of
from framework.data.processors.image_io import open_image
from framework.data.processors.presets import as_tensor
from framework.errors import ConfigError, DataError, InputTooLarge, SettingError, entry
from framework.inference.export.examples import example_image
from framework.tasks.common.shared_classes import check_classes
from framework.tasks.segmentation.data.legend import IGNORED, Legend
from framework.tasks.segmentation.data.mask_files import Values, resized_mask
from framework.tasks.segmentation.drawing import draw_masks
from framework.tasks.segmentation.export import export_segmenter
from framework.tasks.segmentation.metric import ious, overlaps
from framework.tasks.segmentation.models.segmenter import Segmenter
from framework.tasks.segmentation.tiling import Shape, Tiling

_MOST_SERVED = 2**28  # The numbers in the tiles or the scores of one request's image, which take four bytes each.


class Segmentation:
    """Predicts a class for each pixel of an image. A prediction has the `mask`, and the `shares` of its classes.

    A batch has a row of `image` and `targets` for each crop or tile. The model gives `scores` of the shape (rows,
    classes, height, width), which may be coarser than the tiles.

    Args:
        legend: The classes and their values in a mask. The dataset fills it in.
        tiling: How images are resized, cut and normalised. The dataset fills it in.
        augmentations: The steps of `transforms.v2` that change a training crop and its mask together.
        max_value: The value of white, for images of more than 8 bits.
    """

    def __init__(
        self,
        legend: dict[str, Any] | None = None,
        tiling: dict[str, Any] | None = None,
        augmentations: Steps | None = None,
        max_value: PositiveFloat | None = None,
    ) -> None:
        self.columns = {
            "image": Column("image", max_value=max_value),
            "mask": Column("file", target=True),
            "mask_contents": Column("json", target=True),
        }
        self._augmentations = augmentations or []
        if legend and tiling:
            self.configure(Legend(**legend), Tiling(**tiling))

    def configure(self, legend: Legend, tiling: Tiling) -> None:
        """Take what the dataset has found in its files."""
        self.legend, self.tiling = legend, tiling
        self.known_values = legend.numbers  # Rows are checked again when a task's plain attributes have changed.
        self._steps: list[Any] = pipeline_of(self._augmentations, list(tiling.size))

    def export_arguments(self) -> dict[str, Any]:
        parts = {name: getattr(self, name).model_dump(mode="json") for name in ("legend", "tiling")}
        return parts | {"max_value": self.columns["image"].max_value}

    def check(self, sample: Sample) -> None:
        if "mask" in sample:
            with _naming(sample["mask"], ValueError):
                self.legend.numbers_of(sample["mask_contents"])

    def check_model(self, model: nn.Module) -> None:
        check_classes(model, Segmenter, self.legend.classes)

    def augment(self, sample: Sample) -> Sample:
        from torchvision import tv_tensors  # It takes seconds, which a server need not pay.

        image = self.tiling.scaled(sample["image"])
        numbers = torch.from_numpy(resized_mask(self._true_numbers(sample), image.size))
        pixels, numbers = _random_crop(as_tensor(image), numbers, self.tiling.size)
        # Steps fill what they uncover with 0, so the classes are numbered from 1 meanwhile.
        pair = tv_tensors.Image(pixels), tv_tensors.Mask((numbers + 1).clamp(min=0))
        for step in self._steps:
            pair = step(*pair)
        pixels, numbers = _random_crop(pair[0].data, pair[1].data, self.tiling.size)
        crop = Image.fromarray(pixels.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy())
        return {"image": crop, "crop_mask": torch.where(numbers > 0, numbers - 1, IGNORED).numpy()}

    def encode(self, sample: Sample) -> dict[str, Any]:
        image = sample["image"]
        scaled = image if "crop_mask" in sample else self.tiling.scaled(image)
        pixels, tiles = as_tensor(scaled), self.tiling.tiles((scaled.height, scaled.width))
        item = {
            "image": [pixels[:, rows.seen, columns.seen] for rows, columns in tiles],
            "shapes": ((image.height, image.width), (scaled.height, scaled.width)),
        }
        if "mask" not in sample and "crop_mask" not in sample:
            return item
        numbers, targets = self._true_numbers(sample), []
        scaled_numbers = torch.from_numpy(resized_mask(numbers, scaled.size))
        for rows, columns in tiles:
            targets.append(torch.full_like(scaled_numbers[rows.seen, columns.seen], IGNORED))
            targets[-1][rows.inner, columns.inner] = scaled_numbers[rows.kept, columns.kept]
        return item | {"targets": targets, "true_mask": self.legend.picture_of(numbers)}

    def collate(self, items: Sequence[Mapping[str, Any]]) -> Batch:
        tiles = [tile for item in items for tile in item["image"]]
        # The model reads these to run each tile at the shape that it would have alone.
        extents = [tuple(tile.shape[1:]) if self.tiling.whole else self.tiling.size for tile in tiles]
        shape = [max(sides) for sides in zip(*extents, strict=True)]
        batch = {key: [item[key] for item in items] for key in ("shapes", "true_mask") if key in items[0]}
        images = _padded(map(self.tiling.normalised, tiles), torch.zeros(len(tiles), 3, *shape))
        if "targets" not in items[0]:
            return {"image": images, "extents": extents} | batch
        empty = torch.full((len(tiles), *shape), IGNORED, dtype=torch.int16)
        targets = _padded((own for item in items for own in item["targets"]), empty)
        return {"image": images, "targets": targets, "extents": extents} | batch

    def decode(self, output: Output, batch: Batch) -> Columns:
        scores, classes = entry(output, "scores", "output"), self.legend.classes
        if scores.dim() != 4 or scores.shape[1] != len(classes):
            wanted = f"(tiles, {len(classes)} classes, height, width)"
            raise SettingError("model", f"gave scores of the shape {list(scores.shape)}, and masks need {wanted}.")
        padded, masks, shares = tuple(batch["image"].shape[2:]), [], []
        counts = [len(self.tiling.tiles(scaled)) for _, scaled in batch["shapes"]]
        for own, (shape, scaled) in zip(scores.split(counts), batch["shapes"], strict=True):
            numbers = self.tiling.best_classes(own, padded, scaled, shape).numpy()
            masks.append(self.legend.picture_of(numbers))
            pixels = np.bincount(numbers.ravel()).tolist()
            shares.append({name: count / numbers.size for name, count in zip(classes, pixels, strict=False) if count})
        return {"shares": shares, "mask": masks}

    def truth(self, batch: Batch) -> Columns:
        return {"true_mask": batch["true_mask"]}

    def predict(self, model: Any, samples: Sequence[Mapping[str, Any]]) -> Columns:
        """Predict one image at a time, since the tiles of many large ones would not fit in memory together."""
        rows = [self.decode(model.run(batch), batch) for batch in (model.batch([sample]) for sample in samples)]
        return {name: [row[name][0] for row in rows] for name in rows[0]}

    def review(self, row: Mapping[str, Any]) -> Review:
        if not (by_class := ious(self.legend, overlaps(self.legend, row["mask"], row["true_mask"]))):
            return Review(0.0, {"miou": "every pixel is ignored"})
        mean, weakest = sum(by_class.values()) / len(by_class), min(by_class, key=by_class.__getitem__)
        return Review(1 - mean, {"miou": mean, f"iou/{weakest}": by_class[weakest]}, is_wrong=mean < 0.5)

    def draw(self, sample: Sample, prediction: Mapping[str, Any] | None) -> Image.Image:
        masks = {"truth": self._true_numbers(sample)} if sample.keys() & {"mask", "crop_mask"} else {}
        if prediction:
            masks["prediction"] = self.legend.numbers_in(prediction["mask"])
        return draw_masks(sample["image"], masks, self.legend)

    def example(self, size: int) -> Sample:
        height, width = (64 + size, 80 + 2 * size) if self.tiling.whole else self.tiling.size
        return {"image": example_image().resize((width, height))}

    def export(self, model: Any, format: str, folder: Path) -> str:
        unscaled = Segmentation()  # Each of its examples is one tile.
        unscaled.configure(self.legend, self.tiling.model_copy(update={"resize": None}))
        return export_segmenter(model, unscaled, format, folder)

    def limit_requests(self, model: Any, max_tokens: int | None) -> Callable[[Mapping[str, Any]], None]:
        if max_tokens:
            raise ConfigError("--max-tokens is for a model that generates text.")
        height, width = self.tiling.largest_tile
        most = max(1, _MOST_SERVED // (max(3, len(self.legend.classes)) * height * width))

        def check(sample: Mapping[str, Any]) -> None:
            if not isinstance(sample.get("image"), bytes):
                return
            with open_image(sample["image"]) as image:
                tiles = len(self.tiling.tiles(self.tiling.scaled_shape((image.height, image.width))))
            if tiles > most:
                raise InputTooLarge(f"The image makes {tiles:,} tiles, and the limit is {most:,}. Send it in parts.")

        return check

    def _true_numbers(self, sample: Sample) -> Values:
        if "crop_mask" in sample:
            return np.asarray(sample["crop_mask"])
        with _naming(sample["mask"], DataError):
            numbers = self.legend.read(sample["mask"], sample["mask_contents"])
            if numbers.shape[::-1] != sample["image"].size:
                raise ValueError("its size is no longer that of its image")
        return numbers


@contextmanager
def _naming(mask: Path | bytes, kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise kind(f"{mask if isinstance(mask, Path) else 'its mask'}: {error}") from None


def _random_crop(pixels: Tensor, numbers: Tensor, size: Shape) -> tuple[Tensor, Tensor]:
    top, left = (
        int(torch.randint(max(0, side - kept) + 1, ())) for side, kept in zip(numbers.shape, size, strict=True)
    )
    rows, columns = slice(top, top + size[0]), slice(left, left + size[1])
    return pixels[:, rows, columns], numbers[rows, columns]


def _padded(tiles: Iterator[Tensor], batch: Tensor) -> Tensor:
    for row, tile in zip(batch, tiles, strict=True):
        row[..., : tile.shape[-2], : tile.shape[-1]] = tile
    return batch
