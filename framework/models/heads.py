"""Heads turn what a model has made of a sample into outputs. The model tells each how large that is."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from pydantic import PositiveInt
from torch import Tensor, nn

from framework.contracts import Batch
from framework.data.builder import Fraction, Needs
from framework.errors import ConfigError, abridge


class States(NamedTuple):
    pooled: Tensor  # (samples, size)
    words: Tensor | None = None  # (samples, tokens, size), in a model that has a state for each of the text's tokens.


class Head(nn.Module):
    def __init__(self) -> None:  # A module's own takes any argument, so a typo would pass the config's check.
        super().__init__()

    def attach(self, size: int, words: nn.Embedding | None) -> None:
        """Make the layers. `words` is the model's word embedding, if it has a state for each token."""
        raise NotImplementedError


class ClassificationHead(Head):
    """Gives `scores`. For a mixture, it has layers of its own for each dataset that has classes.

    Args:
        num_classes: The number of classes. The dataset fills it in.
        tasks: What each dataset of a mixture says of its targets. The mixture fills it in.
        hidden: The size of each hidden layer.
        dropout: The share of units that dropout drops.
    """

    graph_safe = channels_last = True

    def __init__(
        self,
        num_classes: int | None = None,
        tasks: dict[str, dict[str, Any]] | None = None,
        hidden: Sequence[PositiveInt] = (),
        dropout: Fraction = 0.0,
    ) -> None:
        super().__init__()
        self._hidden, self._dropout, self._num_classes = hidden, dropout, num_classes
        self._classes_of = {name: info["num_classes"] for name, info in (tasks or {}).items() if "num_classes" in info}
        if not num_classes and not self._classes_of:
            raise ValueError("the dataset has no classes. Give it labels, set num_classes, or set this head to null.")

    @staticmethod
    def data_needs() -> Needs:
        return {"label": {}}

    def attach(self, size: int, words: nn.Embedding | None) -> None:
        if self._classes_of:
            # With a prefix, since a task may be called `train` or `type`, like a method of every module.
            self.tasks = nn.ModuleDict({f"for_{name}": self._layers(size, n) for name, n in self._classes_of.items()})
        else:
            self.layers = self._layers(size, self._num_classes or 0)

    def forward(self, states: States, batch: Batch) -> dict[str, Tensor]:
        if not self._classes_of:
            return {"scores": self.layers(states.pooled)}
        if "task" not in batch:
            raise ConfigError(f"The model has the tasks {abridge(self._classes_of)}. Name one.")
        task = batch["task"]
        return {"scores": self.tasks[f"for_{task}"](states.pooled)} if task in self._classes_of else {}

    def _layers(self, size: int, num_classes: int) -> nn.Sequential:
        layers, sizes = nn.Sequential(), [size, *self._hidden]
        for inputs, outputs in pairwise(sizes):
            layers.extend([nn.Dropout(self._dropout), nn.Linear(inputs, outputs), nn.ReLU()])
        return layers.extend([nn.Dropout(self._dropout), nn.Linear(sizes[-1], num_classes)])


class MultiLabelHead(ClassificationHead):
    """Gives `scores` for a sigmoid on each class.

    They start at one label a sample, since the first updates would otherwise only lower them all.
    """

    def _layers(self, size: int, num_classes: int) -> nn.Sequential:
        layers = super()._layers(size, num_classes)
        nn.init.constant_(layers[-1].get_parameter("bias"), -math.log(max(1, num_classes - 1)))
        return layers


class MatchingHead(Head):
    """Gives `match_scores`: for "the text is about another image", and for "they belong together"."""

    graph_safe = channels_last = True

    def attach(self, size: int, words: nn.Embedding | None) -> None:
        self.layer = nn.Linear(size, 2)

    def forward(self, states: States, batch: Batch) -> dict[str, Tensor]:
        return {"match_scores": self.layer(states.pooled)}


class MaskedLanguageHead(Head):
    """Guesses hidden tokens. It gives `word_loss`, a sum, and `words`: its scores are too large to pass on."""

    graph_safe = channels_last = True

    def attach(self, size: int, words: nn.Embedding | None) -> None:
        if words is None:
            raise ValueError("a MaskedLanguageHead needs a model with a state for each word, such as VisualBERT.")
        width = words.embedding_dim
        self.transform = nn.Sequential(nn.Linear(size, width), nn.GELU(), nn.LayerNorm(width))
        self.decoder = nn.Linear(width, words.num_embeddings)
        self.decoder.weight.data.copy_(words.weight)  # A copy, since tied weights could not be sharded apart.

    def forward(self, states: States, batch: Batch) -> dict[str, Tensor]:
        if "word_targets" not in batch:
            return {}
        scores = self.decoder(self.transform(states.words))
        loss = nn.functional.cross_entropy(scores.flatten(0, 1), batch["word_targets"].flatten(), reduction="sum")
        return {"word_loss": loss, "words": scores.argmax(-1)}


HeadMap = Mapping[str, nn.Module | None]


class Heads(nn.ModuleDict):
    """A model's heads, by name. Those set to null are left out."""

    def __init__(self, heads: HeadMap, size: int, words: nn.Embedding | None = None) -> None:
        super().__init__({name: head for name, head in heads.items() if head is not None})
        head: Any
        for head in self.values():
            head.attach(size, words)

    def forward(self, states: States, batch: Batch) -> dict[str, Tensor]:
        outputs: dict[str, Tensor] = {}
        for name, head in self.items():
            own = head(states, batch)
            if twice := own.keys() & outputs.keys():
                raise ConfigError(f"model.heads.{name}: another head gives {abridge(twice)} too. Set one to null.")
            outputs |= own
        return outputs
