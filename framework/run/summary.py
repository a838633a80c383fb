"""What was understood of the data: before training, and for `lockstep inspect`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from framework.contracts import Batch
from framework.data.builder import SPLITS
from framework.data.loading.batches import as_list
from framework.data.loading.inspection import single_samples
from framework.data.loading.streams import is_stream
from framework.data.loading.tasks import locate, sample_to_draw
from framework.data.marked_text import as_line
from framework.errors import DataError, abridge
from framework.evaluation.diagnostics import DRAWN, spread
from framework.evaluation.sheets import sheet_of
from framework.factory.datasets import Data
from framework.run.job import Job
from framework.run_folder.result import Result
from framework.targets.kinds import info_of
from framework.targets.scaling import SCALED
from framework.utils.console import log, number, table
from framework.utils.files import replacing

_CLASSES_SHOWN, _VALUES_SHOWN = 12, 16


def summarise_data(data: Data) -> None:
    log.info("\n".join([*_overview(data, _CLASSES_SHOWN), *_samples(data, "train", None)]))


def inspect_data(job: Job, samples: int) -> Result:
    data = job.load_data(SPLITS, job.enter_world())
    if not data.readers:
        raise DataError(f"{job.components['dataset'].path} gave no samples. Check its path and load().")
    log.info("\n".join(_overview(data, 100)))
    for split in data.readers:
        log.info("\n".join(["", *_samples(data, split, samples)]))
        _mark_samples(data, split, samples)
        _draw_samples(data, split, max(samples, DRAWN), Path(job.config.settings.env.data_dir) / "inspect")
    return Result({}, job.config.folder.root)


def _mark_samples(data: Data, split: str, count: int) -> None:
    """Where the task marks spans in its texts, print some."""
    reader = data.readers[split]
    for index in () if is_stream(reader.dataset) else spread(len(reader.dataset), count):
        if (task := data.tasks[locate(reader.dataset, index)[0]]).has("mark"):
            reader.seed_for("inspect", index)
            texts = task.mark(sample_to_draw(reader.dataset, index), None)
            rows = [("", caption, as_line(own)) for caption, own in texts.items()]
            if rows:
                log.info(f"A sample of {split}, with its spans:\n{table(rows)}")


def _draw_samples(data: Data, split: str, count: int, folder: Path) -> None:
    """Where the task draws its samples, write some as training sees them."""
    reader, pictures = data.readers[split], []
    for index in () if is_stream(reader.dataset) else spread(len(reader.dataset), count):
        if (task := data.tasks[locate(reader.dataset, index)[0]]).has("draw"):
            identity = as_list(reader.read_batch([index], 0, [index]).get("id", [index]))[0]
            reader.seed_for("inspect", index)
            pictures.append((identity, task.draw(sample_to_draw(reader.dataset, index), None)))
    if pictures:
        with replacing(path := folder / f"{split}.png") as partial:
            sheet_of(pictures).save(partial, "PNG")
        log.info(f"The samples of {split} are drawn in {path}")


def _overview(data: Data, classes_shown: int) -> Iterator[str]:
    sizes = (
        f"{split} {len(reader.dataset):,}" if hasattr(reader.dataset, "__len__") else f"{split} (a stream)"
        for split, reader in data.readers.items()
    )
    yield f"Samples: {', '.join(sizes)}."
    yield from data.builder.reading_notes()
    for split, shares in data.shares.items():
        yield f"Shares of {split}: {', '.join(f'{name} {share:.1%}' for name, share in shares.items())}."
    for task in data.first_batches.get("train", {}):
        info, train = info_of(data.info, task), data.readers["train"].dataset
        of_task = f" of {task}" if task else ""
        if info.get(SCALED):
            scales = zip(info["target_names"], info["target_mean"], info["target_std"], strict=True)
            shown: Any = (f"{name} (mean {number(mean)}, deviation {number(std, 3)})" for name, mean, std in scales)
            yield f"Targets{of_task}: {abridge(shown, classes_shown)}."
        if classes := _classes(info):
            counts: Any = info.get("class_counts") or _counts(train if task is None else train.part(task), len(classes))
            has_counts = isinstance(counts, list) and len(counts) == len(classes)
            shown = (f"{name!s:.40} ({counts[n]:,})" if has_counts else name for n, name in enumerate(classes))
            yield f"{len(classes):,} classes{of_task}: {abridge(shown, classes_shown)}."


def _classes(info: Mapping[str, Any]) -> list[Any]:
    if info.get("real_targets"):
        return []
    classes, count = info.get("classes"), info.get("num_classes")
    return list(classes if isinstance(classes, list | tuple) else range(count) if type(count) is int else ())


def _counts(dataset: Any, classes: int) -> list[int] | None:
    """Count the samples of each class, but only where none has to be read."""
    if hasattr(dataset, "samples_by_class"):
        return list(dataset.samples_by_class)
    whole, rows = (dataset.dataset, dataset.indices) if type(dataset) is Subset else (dataset, slice(None))
    try:
        labels = np.asarray(getattr(whole, "targets", None))[rows]
        fits = len(labels) == len(dataset) and not getattr(whole, "target_transform", None) and labels.max() < classes
        return np.bincount(labels, minlength=classes).tolist() if fits else None
    except (TypeError, ValueError, IndexError, RuntimeError):
        return None


def _samples(data: Data, split: str, count: int | None) -> Iterator[str]:
    """Without a `count`, the one that has been read already."""
    for task, first in data.first_batches[split].items():
        for batch in single_samples(data.readers[split], task, count) if count else [first]:
            entries = data.builder.sample_as_text(batch) or _entries(batch, info_of(data.info, task))
            rows = [("", name, text) for name, text in entries]
            place = f"{split} in {task}" if task else split
            yield f"A sample of {place}, as the model gets it:\n{table(rows)}"


def _entries(batch: Batch, info: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in batch.items():
        if name not in ("task", "image_id"):
            meaning = _meaning(value, info) if name == "targets" else ""
            yield f"input {name}" if type(name) is int else str(name), _described(value) + meaning


def _described(value: Any) -> str:
    if isinstance(value, list | tuple) and len(value) == 1:
        return _described(value[0])
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_nested:
        return f"{value!r:.100}" if isinstance(value, str | int | float) else f"a {type(value).__name__}"
    kind = f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    if value.is_complex() or not value.numel():
        return kind
    if value.dtype == torch.bool and value.numel() > 1:
        return f"{kind}, {int(value.sum()):,} true"
    if value.numel() > _VALUES_SHOWN and (value.is_floating_point() or value.dim() > 2):
        return f"{kind}, from {number(value.double().min().item(), 3)} to {number(value.double().max().item(), 3)}"
    numbers = value.flatten()[:_VALUES_SHOWN].tolist()
    shown = " ".join(number(own) if isinstance(own, float) else str(own) for own in numbers)
    return f"{kind}: {shown} ..." if value.numel() > _VALUES_SHOWN else f"{kind}: {shown}"


def _meaning(targets: Any, info: Mapping[str, Any]) -> str:
    classes = _classes(info) if "classes" in info else []
    if not isinstance(targets, Tensor) or targets.layout != torch.strided or not classes:
        return ""
    # Larger whole numbers are classes, one for each token, and only by chance as many as there are classes.
    if targets.shape == (1, len(classes)) and (targets.is_floating_point() or targets.max() <= 1):
        numbers = targets[0].nonzero().flatten().tolist()
    else:
        numbers = targets.flatten().tolist() if targets.numel() == 1 and not targets.is_floating_point() else []
    names = [classes[number] for number in numbers if 0 <= number < len(classes)]
    return f" ({abridge(names, 6)})" if names else ""
