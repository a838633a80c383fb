"""What an evaluation keeps for people to look at: which classes are confused, and a few samples."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from framework.data.loading.batches import MicroBatch, as_list
from framework.targets.kinds import info_of, kind_of
from framework.utils.seeding import sample_keys

EXAMPLES, POINTS, TARGETS_PLOTTED = 12, 2000, 8
_MOST_PAIRS, _CLASSES_FOLLOWED = 100_000, 100


class Example(NamedTuple):
    id: Any
    image: Tensor
    text: str | None
    scores: Tensor
    targets: Any


@dataclass
class TaskDiagnostics:
    info: Mapping[str, Any]
    confusion: Counter[tuple[int, int]] = field(default_factory=Counter)  # By (target, prediction).
    examples: dict[int, Example] = field(default_factory=dict)  # By a hash of the index: the same ones each time.
    totals: Counter[int] = field(default_factory=Counter)  # By target.
    texts: list[dict[str, Any]] = field(default_factory=list)  # Each has its prompt, text and references.
    points: dict[int, Any] = field(default_factory=dict)  # Targets over predictions, by a hash of the index.
    followed: set[int] | None = None  # With very many pairs, only those among the commonest classes so far are kept.

    def plot(self, points: Mapping[int, Any]) -> None:
        self.points |= points
        if len(self.points) > 2 * POINTS:
            self.points = {key: self.points[key] for key in sorted(self.points)[:POINTS]}

    def count(self, verdicts: list[tuple[int, int]]) -> None:
        self.totals.update(target for target, _ in verdicts)
        self.confusion.update(pair for pair in verdicts if self.followed is None or self.followed.issuperset(pair))
        if len(self.confusion) > _MOST_PAIRS:
            kept = self.followed = {number for number, _ in self.totals.most_common(_CLASSES_FOLLOWED)}
            self.confusion = Counter({pair: count for pair, count in self.confusion.items() if kept.issuperset(pair)})


@dataclass
class Diagnostics:
    info: Mapping[str, Any]
    tasks: dict[str | None, TaskDiagnostics] = field(default_factory=dict)

    def of(self, task: str | None) -> TaskDiagnostics:
        return self.tasks.setdefault(task, TaskDiagnostics(info_of(self.info, task)))

    def verdicts(self, micro_batch: MicroBatch, output: Mapping[str, Any]) -> list[tuple[int, int]]:
        kind = kind_of(info_of(self.info, micro_batch.task))
        return kind.confusion(class_scores(output, len(micro_batch.indices)), micro_batch.batch.get("targets"))

    def points(self, micro_batch: MicroBatch, output: Mapping[str, Any]) -> dict[int, Any]:
        """Of a regression with a few targets."""
        info, samples = info_of(self.info, micro_batch.task), len(micro_batch.indices)
        pair = micro_batch.batch.get("targets"), output.get("scores")
        if not info.get("real_targets") or not all(isinstance(part, Tensor) for part in pair):
            return {}
        targets, scores = (part.double().flatten().numpy() for part in pair)  # type: ignore[union-attr]
        if len(targets) != len(scores) or len(targets) != samples * len(info.get("target_names") or [0]):
            return {}
        rows = np.stack([part.reshape(samples, -1)[:, :TARGETS_PLOTTED] for part in (targets, scores)], 1)
        return dict(zip(sample_keys(0, micro_batch.indices).tolist(), rows, strict=True))

    def consider(self, micro_batch: MicroBatch, output: Mapping[str, Any]) -> None:
        """Only rank 0's own micro-batches are offered, so that no image has to travel."""
        batch, scores = micro_batch.batch, class_scores(output, len(micro_batch.indices))
        images = batch.get("image", batch.get(0))
        if info_of(self.info, micro_batch.task).get("real_targets"):
            return
        if scores is None or "targets" not in batch or not isinstance(images, Tensor) or images.dim() != 4:
            return
        kept = self.of(micro_batch.task).examples
        for key, row in sorted((key, row) for row, key in enumerate(sample_keys(0, micro_batch.indices).tolist())):
            if len(kept) == EXAMPLES:
                if key > max(kept):
                    break
                del kept[max(kept)]
            text = batch["text"][row] if isinstance(batch.get("text"), list) else None
            image, own = (values[row].detach().to("cpu", copy=True) for values in (images, scores))
            kept[key] = Example(as_list(micro_batch.unread_ids)[row], image, text, own, batch["targets"][row])


def class_scores(output: Mapping[str, Any], samples: int) -> Tensor | None:
    scores = output.get("scores")
    fits = isinstance(scores, Tensor) and scores.dim() == 2 and len(scores) == samples and scores.shape[1] > 1
    return scores if fits else None
