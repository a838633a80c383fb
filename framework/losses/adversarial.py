"""The two losses of a GAN, on what the adversarial rule gives."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from framework.contracts import Batch, Output
from framework.errors import SettingError, entry

Kind = Literal["logistic", "hinge", "least_squares", "wasserstein"]
Cost = Callable[[Tensor], Tensor]

# The discriminator's cost of a real sample's score and of a fake's, and the generator's cost of a fake's.
_COSTS: dict[str, tuple[Cost, Cost, Cost]] = {
    "logistic": (lambda real: softplus(-real), softplus, lambda fake: softplus(-fake)),
    "hinge": (lambda real: (1 - real).relu(), lambda fake: (1 + fake).relu(), Tensor.neg),
    "least_squares": (lambda real: (real - 1).square(), Tensor.square, lambda fake: (fake - 1).square()),
    "wasserstein": (Tensor.neg, lambda fake: fake, Tensor.neg),
}


class DiscriminatorLoss(nn.Module):
    """Scores a discriminator by the logits `real_scores` and `fake_scores`, and adds the rule's gradient `penalty`.

    Args:
        kind: The kind of adversarial loss.
    """

    graph_safe = True

    def __init__(self, kind: Kind = "logistic") -> None:
        super().__init__()
        self._kind = kind

    def forward(self, output: Output, batch: Batch) -> Tensor:
        if self._kind == "logistic" and not torch.compiler.is_compiling():
            _refuse_probabilities(entry(output, "real_scores", "output"))
        of_real, of_fake, _ = _COSTS[self._kind]
        total = _summed(of_real, output, "real_scores") + _summed(of_fake, output, "fake_scores")
        return total + output["penalty"].sum() if "penalty" in output else total


class GeneratorLoss(nn.Module):
    """Scores a generator by the logits `fake_scores`.

    Args:
        kind: The kind of adversarial loss. `logistic` is the non-saturating one.
    """

    graph_safe = True

    def __init__(self, kind: Kind = "logistic") -> None:
        super().__init__()
        self._kind = kind

    def forward(self, output: Output, batch: Batch) -> Tensor:
        return _summed(_COSTS[self._kind][2], output, "fake_scores")


def _refuse_probabilities(scores: Tensor) -> None:
    node = scores.grad_fn
    while node and node.name().startswith(("View", "Squeeze", "Unsqueeze", "Reshape")):
        node = node.next_functions[0][0]
    if node and node.name().startswith("Sigmoid"):
        raise SettingError(
            "model", "the discriminator ends in a sigmoid, and the logistic loss applies one. Remove it."
        )


def _summed(cost: Cost, output: Output, key: str) -> Tensor:
    """A sample with a map of scores, as from a patch discriminator, costs their mean."""
    scores = entry(output, key, "output").float()
    return cost(scores).reshape(len(scores), -1).mean(1).sum()
