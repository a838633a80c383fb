"""Among how many tokens a model hesitates."""

import math

from torch import Tensor, nn

from framework.tasks.language.processing.token_batches import UNSCORED


class Perplexity:
    """Gives e to the power of the mean loss of a scored token. For a model that gives `scores`, set `output_key:
    scores`.
    """

    higher_is_better = False
    output_key = "token_loss"

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._nats, self._tokens = 0.0, 0

    def update(self, given: Tensor, targets: Tensor) -> None:
        if given.dim() > 1:
            given = nn.functional.cross_entropy(given.flatten(0, -2), targets.flatten(), reduction="sum")
        self.merge((float(given), int((targets != UNSCORED).sum())))

    def state(self) -> tuple[float, int]:
        return self._nats, self._tokens

    def merge(self, state: tuple[float, int]) -> None:
        self._nats, self._tokens = self._nats + state[0], self._tokens + state[1]

    def compute(self) -> float:
        return math.exp(min(self._nats / self._tokens, 700)) if self._tokens else math.nan
