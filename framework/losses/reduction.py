"""Losses whose value is no plain sum."""

from typing import Any

import torch
from torch import Tensor, nn


class ReducedLoss(nn.Module):
    gives_mean = False  # `forward` gives the mean over its count, which the train module turns back into a sum.
    is_divided = True  # False: the update's loss is the sum itself.


def sum_from_mean(mean: Tensor, count: Any) -> Tensor:
    """The mean of nothing is NaN, and its sum is 0."""
    total = mean.float() * count if mean.element_size() < 4 else mean * count
    return torch.where(count > 0, total, 0) if isinstance(count, Tensor) else total
