"""A pass over one split. Ranks share the forward passes; rank 0 gets their outputs and does the counting."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from framework.data.loading.batches import Piece, Share, as_list
from framework.data.loading.loaders import Feed
from framework.distributed.across_ranks import uncounted
from framework.distributed.backends.base import Backend
from framework.errors import entry
from framework.evaluation.diagnostics import Review, verdicts
from framework.evaluation.predictions import PredictionWriter
from framework.metrics.adapter import MetricAdapter
from framework.step.loss_log import LossTotals, to_floats
from framework.step.train_module import Learner
from framework.step.transfer import to_device
from framework.targets.decoding import per_sample_outputs
from framework.utils.process_state import scratch_buffers
from framework.utils.seeding import key, seed_all

_CPU = torch.device("cpu")


class _Scored(NamedTuple):
    task: str | None
    samples: int
    sums: dict[str, Any]
    counts: dict[str, Any]
    pairs: dict[str, tuple[Any, Any]]  # Metric -> (output, targets)
    verdicts: list[tuple[int, int]]


@dataclass
class Evaluator:
    learner: Learner
    backend: Backend
    feeds: Mapping[str, Feed]
    metrics: Mapping[str, MetricAdapter]
    seed: int
    info: Mapping[str, Any]
    review: Review = field(init=False)  # Of the latest `score`, on rank 0.
    _open: dict[str, Generator[Share, None, None]] = field(default_factory=dict)

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def score(self, split: str, safe_point: Callable[[], None]) -> dict[str, Any]:
        """The loss, each metric and `num_samples`, on every rank."""
        totals, samples, fed, self.review = LossTotals(), 0, set[str](), Review(self.info)
        for adapter in self.metrics.values():
            adapter.reset()
        with closing(self._pieces(split, safe_point, self._score_piece, scored=True)) as pieces:
            for piece in pieces:
                samples += piece.samples
                totals.add(piece.sums, piece.counts)
                self.review.of(piece.task).confusion.update(piece.verdicts)
                fed |= piece.pairs.keys()
                for name, pair in piece.pairs.items():
                    self.metrics[name].update(*pair)

        def compute() -> dict[str, Any]:
            values: dict[str, Any] = totals.means(self.learner.loss_weights) if totals.sums else {}
            for name, adapter in self.metrics.items():
                values |= adapter.compute(name) if name in fed else {}
            return values | _means_over_tasks(values, self.metrics) | {"num_samples": samples}

        coordinator = self.backend.world.coordinator
        with coordinator.patient():
            return coordinator.on_rank_zero(f"metrics of {split}", compute)

    def predict(self, split: str, writer: PredictionWriter, safe_point: Callable[[], None]) -> int:
        """Write one row a sample, in the dataset's order. Return their number."""

        def keep(piece: Piece, batch: Any, output: Any, sums: Any) -> Any:
            outputs = to_device(per_sample_outputs(output, len(piece.indices)), _CPU)
            return as_list(piece.unread_ids), outputs, piece.task

        coordinator = self.backend.world.coordinator
        with writer.open(coordinator.rank == 0), closing(self._pieces(split, safe_point, keep, scored=False)) as pieces:
            for kept in pieces:
                writer.add(*kept)
        return coordinator.on_rank_zero(f"predictions of {split}", lambda: writer.rows)

    def _score_piece(self, piece: Piece, batch: Any, output: Any, sums: dict[str, Any]) -> _Scored:
        counts = self.learner.counts(batch, len(piece.indices))
        to_floats([sums, counts])
        adapters = {name: item for name, item in self.metrics.items() if item.for_task in (None, piece.task)}
        keys = {key for item in adapters.values() for key in item.output_keys}
        outputs = to_device({key: entry(output, key, "output") for key in keys}, _CPU)
        keys = {item.target_key for item in adapters.values()}
        targets = to_device({key: entry(piece.batch, key, "batch") for key in keys}, _CPU)
        pairs = {name: (item.read(outputs), targets[item.target_key]) for name, item in adapters.items()}
        if self.backend.world.coordinator.rank == 0:
            self.review.consider(piece, output)
        return _Scored(piece.task, len(piece.indices), sums, counts, pairs, verdicts(output, piece))

    def _pieces(
        self, split: str, safe_point: Callable[[], None], keep: Callable[..., Any], scored: bool
    ) -> Generator[Any, None, None]:
        """On rank 0, what `keep` takes from each piece of the split, in order. Other ranks get nothing."""
        device = self.backend.world.device
        with _evaluating(self.learner), closing(self._one_pass(split)) as shares:
            for step, share in enumerate(shares):
                safe_point()
                kept = {}
                for piece in share.pieces:
                    seed_all(key(self.seed, "evaluate", split, step, piece.number), device)
                    batch = to_device(piece.batch, device)
                    with uncounted(self.learner) if piece.filler else nullcontext():
                        output, sums = self.learner(batch, device.type, scored=scored)
                    if not piece.filler:
                        kept[piece.number] = keep(piece, batch, output, sums)
                everyone = {number: value for own in self.backend.gather(kept) for number, value in own.items()}
                yield from (everyone[number] for number in sorted(everyone))

    def _one_pass(self, split: str) -> Generator[Share, None, None]:
        """Only a feed that has reached the end of a pass is kept for the next."""
        shares = self._open.pop(split) if split in self._open else self.feeds[split].first_epoch_forever()
        with ExitStack() as unfinished:
            unfinished.callback(shares.close)
            for share in shares:
                yield share
                if share.ends_epoch:
                    self._open[split] = shares
                    unfinished.pop_all()
                    return


def _means_over_tasks(values: Mapping[str, Any], metrics: Mapping[str, MetricAdapter]) -> dict[str, float]:
    """`accuracy` from `accuracy/vqa` and `accuracy/memes`, so that early stopping has one number to watch."""
    groups: dict[str, list[float]] = {}
    for name, adapter in metrics.items():
        if name.endswith(f"/{adapter.for_task}") and isinstance(values.get(name), float):
            groups.setdefault(name.partition("/")[0], []).append(values[name])
    return {name: sum(group) / len(group) for name, group in groups.items()}


@contextmanager
def _evaluating(learner: nn.Module) -> Iterator[None]:
    """Evaluating leaves no trace: not in buffers, nor in the mode of a part that the user has frozen."""
    modes = {module: module.training for module in learner.modules()}
    learner.eval()
    try:
        with torch.no_grad(), scratch_buffers(learner):
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
