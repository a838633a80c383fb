"""BatchNorm over the batches of all ranks, made of public torch operations and a backend's all-reduce."""

from typing import Any

import torch
from torch import Tensor, nn

from framework.distributed.across_ranks import AcrossRanks, AllReduce, SumOverRanks
from framework.errors import ConfigError

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class SyncBatchNorm(nn.BatchNorm1d, AcrossRanks):
    """Takes over a BatchNorm's parameters and buffers, so the state dict stays the same. Any input rank works."""

    def __init__(self, plain: Any, all_reduce: AllReduce) -> None:
        super().__init__(plain.num_features, plain.eps, plain.momentum, plain.affine, plain.track_running_stats, "meta")
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(self, name, getattr(plain, name))
        self.train(plain.training)
        self.all_reduce = all_reduce

    def forward(self, input: Tensor) -> Tensor:
        if not self.training and self.running_mean is not None:
            return nn.functional.batch_norm(
                input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
            )
        values = input if input.dtype == torch.float64 else input.float()
        local = _moments(values)
        sums, squares, counts = SumOverRanks.apply(local if self.counts else local * 0, self.all_reduce)
        mean = sums / counts.clamp(min=1)
        variance = (squares / counts.clamp(min=1) - mean.square()).clamp(min=0)
        if self.training and self.running_mean is not None:
            self._track(mean, variance, counts)
        shape = (-1, *[1] * (input.dim() - 2))
        scale = torch.rsqrt(variance + self.eps).to(values.dtype)
        scale = scale if self.weight is None else scale * self.weight
        output = (values - mean.to(values.dtype).view(shape)) * scale.view(shape)
        return (output if self.bias is None else output + self.bias.view(shape)).to(input.dtype)

    @torch.no_grad()
    def _track(self, mean: Tensor, variance: Tensor, counts: Tensor) -> None:
        assert self.running_mean is not None
        assert self.running_var is not None
        assert self.num_batches_tracked is not None
        self.num_batches_tracked += 1
        step = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
        step = (step * (counts > 0)).to(self.running_mean.dtype)
        unbiased = variance * counts / (counts - 1).clamp(min=1)
        self.running_mean.lerp_(mean.to(step.dtype), step)
        self.running_var.lerp_(unbiased.to(step.dtype), step)


def _moments(values: Tensor) -> Tensor:
    """Each channel's sum, sum of squares and count, in double precision: the variance is a difference of the two."""
    dimensions = [0, *range(2, values.dim())]
    count = values.numel() // values.shape[1]
    if count:
        variance, mean = (part.double() for part in torch.var_mean(values, dimensions, correction=0))
    else:
        variance = mean = values.sum(dimensions).double()  # Zeros that keep this rank in the backward pass.
    return torch.stack([mean * count, (variance + mean.square()) * count, torch.full_like(mean, count)])


def synchronise_batch_norms(model: nn.Module, all_reduce: AllReduce) -> None:
    for name, child in model.named_children():
        if not isinstance(child, BATCH_NORMS):
            synchronise_batch_norms(child, all_reduce)
        elif any(type(child).forward is kind.forward for kind in BATCH_NORMS):
            setattr(model, name, SyncBatchNorm(child, all_reduce))
        else:
            raise ConfigError(
                f"training.sync_batchnorm: {type(child).__name__} has a forward of its own, which would be lost. "
                "Build it from a plain BatchNorm, or turn this off."
            )
