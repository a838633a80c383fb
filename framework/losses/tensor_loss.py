"""A loss of plain PyTorch, which takes tensors."""

import inspect
from typing import Any, Literal

import torch
from torch import Tensor, nn

from framework.contracts import Batch, Output
from framework.errors import entry
from framework.losses.reduction import ReducedLoss

_REGRESSION = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.PoissonNLLLoss)
_ELEMENTWISE = (*_REGRESSION, nn.BCELoss, nn.BCEWithLogitsLoss, nn.KLDivLoss, nn.SoftMarginLoss, nn.HingeEmbeddingLoss)
_SCORES, _TARGETS = ("input", "log_probs"), ("target", "targets")


def is_torch_loss(kind: Any) -> bool:
    """A subclass with a `forward` of its own is the user's, and may take `(output, batch)`."""
    home = getattr(getattr(kind, "forward", None), "__module__", None)
    return home in ("torch.nn.modules.loss", "torch.nn.modules.adaptive")


def is_regression(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, (*_REGRESSION, nn.GaussianNLLLoss))


class TensorLoss(ReducedLoss):
    """Gives the value that `loss(scores, targets)` would have on the whole update.

    A loss of more than two tensors gets each from the output or the batch, under the name of its argument.

    Args:
        loss: A module with a `_target_`, or a function with `_partial_: true`.
        reduction: What `loss` returns, if it has no attribute `reduction`.
        output_key: The entry of the model's output that holds the scores.
        target_key: The entry of the batch that holds the targets.
    """

    def __init__(
        self,
        loss: Any,
        reduction: Literal["mean", "batchmean", "sum"] | None = None,
        output_key: str = "scores",
        target_key: str = "targets",
    ) -> None:
        super().__init__()
        if not callable(loss):
            raise ValueError("loss must be a module with a _target_, or a function with _partial_: true.")
        self.loss: Any = loss
        self._reduction = self._checked(reduction)
        self.arguments = _arguments_of(loss)
        self.output_key = output_key
        self.target_key = target_key if set(self.arguments) & set(_TARGETS) else None
        self.graph_safe = is_torch_loss(loss)
        self.has_classes_second = is_torch_loss(loss) and hasattr(loss, "ignore_index")  # Cross-entropy and NLL.
        self.is_divided = self._reduction != "sum"
        self.gives_mean = self.is_divided and not self.has_classes_second
        if self.has_classes_second:
            self.loss.reduction = "sum"  # Its mean is NaN on a micro-batch with no weight.

    def forward(self, output: Output, batch: Batch) -> Tensor:
        tensors = [self._read(name, output, batch) for name in self.arguments]
        if isinstance(self.loss, _ELEMENTWISE):
            tensors[1] = _like_scores(*tensors)
        value = self.loss(*tensors)
        result: Tensor = getattr(value, "loss", value)  # Adaptive softmax gives its scores too.
        return result

    def count(self, batch: Batch) -> Tensor | int | None:
        """The divisor of torch's own mean, up to a factor that all micro-batches share."""
        if self.target_key is None or self._reduction != "mean" or isinstance(self.loss, nn.CTCLoss):
            return None
        targets = entry(batch, self.target_key, "batch")
        if not isinstance(targets, Tensor):
            return None
        if not self.has_classes_second:
            return targets.numel()
        if targets.is_floating_point():  # A probability for each class.
            return targets.numel() // targets.shape[min(1, targets.dim() - 1)]
        ignored = -100 if self.loss.ignore_index is None else self.loss.ignore_index
        scored = targets.long() != ignored
        if (weights := self.loss.weight) is None:
            return scored.sum()
        return (weights[targets.long().clamp(0, len(weights) - 1)] * scored).sum()  # Torch names a class out of range.

    def _checked(self, given: str | None) -> str:
        own = getattr(self.loss, "reduction", "mean" if is_torch_loss(self.loss) else None)
        if given and own and given != own:
            raise ValueError(f"reduction is {given}, and the loss's own is {own}. Leave it out.")
        if (reduction := given or own) not in ("mean", "batchmean", "sum"):
            raise ValueError("set reduction to mean or sum, whichever one number the loss gives for a batch.")
        return str(reduction)

    def _read(self, argument: str, output: Output, batch: Batch) -> Any:
        if argument in _SCORES:
            return entry(output, self.output_key, "output")
        if argument in _TARGETS:
            return entry(batch, str(self.target_key), "batch")
        if argument not in output and argument not in batch:
            raise ValueError(f"it takes '{argument}' too. Return a dict with that entry from the model")
        return output[argument] if argument in output else batch[argument]


def _arguments_of(loss: Any) -> list[str]:
    try:
        parameters = inspect.signature(getattr(loss, "forward", loss)).parameters.values()
    except ValueError:  # Written in C.
        return ["input", "target"]
    named = [item for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD and item.default is item.empty]
    return [item.name for item in named] if len(named) > 2 else ["input", "target"]


def _like_scores(scores: Tensor, targets: Tensor) -> Tensor:
    """Torch would broadcast [N, 1] against [N], and so compare each score with every sample's target."""
    if targets.shape == (1, *scores.shape):  # On one sample, squeeze() takes the batch's dimension too.
        targets = targets[0]
    if scores.shape != targets.shape:
        raise ValueError(
            "their shapes must be equal. Squeeze the scores in forward, or unsqueeze the targets. For one logit and "
            "two classes, framework.losses.BinaryCrossEntropy takes both as they are"
        )
    return targets.to(torch.promote_types(scores.dtype, torch.float32))  # Python's floats are collated as doubles.
