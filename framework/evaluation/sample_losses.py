"""Each sample's loss, for prediction files."""

from collections.abc import Mapping
from itertools import accumulate, pairwise, starmap
from typing import Any

import torch
from torch import Tensor

from framework.contracts import Batch, Output
from framework.data.loading.batches import task_of
from framework.losses.classification import BinaryCrossEntropy, CrossEntropy
from framework.losses.regression import Regression
from framework.losses.tensor_loss import TensorLoss
from framework.step.train_module import TrainModule
from framework.targets.outputs import per_sample_outputs

# Any other may compare samples with each other, or pass on a sum that the model took over all of them.
_OF_ONE_SAMPLE = (CrossEntropy, BinaryCrossEntropy, Regression, TensorLoss)


def sample_losses(train_module: TrainModule, output: Output, batch: Batch, samples: int) -> Tensor | None:
    """What `loss` would be on a split of that sample alone. None where a loss has no such value."""
    losses = train_module.losses_for(task_of(batch))
    # A sample has one row, or one for each of its windows.
    counts_of_rows = torch.bincount(batch["window_sample"]).tolist() if "window_sample" in batch else [1] * samples
    outputs, entries = (per_sample_outputs(own, sum(counts_of_rows)) for own in (output, batch))
    if not losses or not all(_applies(loss, outputs, entries) for loss in losses.values()):
        return None
    rest = {"task": batch["task"]} if task_of(batch) else {}
    values: list[Any] = []
    for rows in starmap(slice, pairwise(accumulate(counts_of_rows, initial=0))):
        own = _rows(entries, rows) | rest
        sums, counts = train_module.sums(_rows(outputs, rows), own, 1, losses), train_module.counts(own, 1, 1, losses)
        values.append(sum(train_module.loss_weights[name] * sums[name].float() / counts[name] for name in losses))
    return torch.stack(values)


def _applies(loss: Any, outputs: Output, entries: Batch) -> bool:
    has_two = not isinstance(loss, TensorLoss) or len(loss.arguments) == 2
    has_scores = getattr(loss, "output_key", "scores") in outputs
    return type(loss) in _OF_ONE_SAMPLE and has_two and has_scores and loss.target_key in entries


def _rows(columns: Mapping[Any, Any], rows: slice) -> dict[Any, Any]:
    return {name: values[rows] for name, values in columns.items()}
