"""A pass over one split. Ranks share the forward passes; rank 0 gets their outputs and does the counting."""

from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from framework.data.loading.batches import LocalBatch, MicroBatch, as_list
from framework.data.loading.loaders import DataLoader
from framework.data.loading.tasks import has_targets
from framework.data.task_adapter import TaskAdapters
from framework.distributed.across_ranks import masked
from framework.distributed.backends.base import Backend
from framework.distributed.fixed_order import FixedOrder
from framework.errors import entry
from framework.evaluation.diagnostics import Diagnostics, Observed
from framework.evaluation.generation import Generated, PromptPass, reads_text
from framework.evaluation.pictures import as_pictures
from framework.evaluation.predictions import PredictionWriter
from framework.evaluation.sample_losses import sample_losses
from framework.metrics.adapter import MetricAdapter
from framework.step.forward import without_gradients
from framework.step.logged import logged_means, with_logged
from framework.step.loss_log import LossTotals, to_floats
from framework.step.train_module import TrainModule
from framework.step.transfer import Transfer, to_host
from framework.step.two_passes import after_first_pass, pair_losses
from framework.targets.outputs import rows_of
from framework.utils.activity import doing
from framework.utils.process_state import evaluating
from framework.utils.seeding import key, seed_all


class _Scored(NamedTuple):
    task: str | None
    samples: int
    sums: dict[str, Any]
    counts: dict[str, Any]
    states: dict[str, Any]  # By metric.
    observed: Observed
    pictures: dict[str, Any]


@dataclass
class Evaluator:
    train_module: TrainModule
    backend: Backend
    loaders: Mapping[str, DataLoader]
    metrics: Mapping[str, MetricAdapter]
    seed: int
    tasks: TaskAdapters
    datasets: Mapping[str, Any]  # By split.
    prompts: Mapping[str, PromptPass] = field(default_factory=dict)  # By split.
    order: FixedOrder | None = None
    diagnostics: Diagnostics = field(init=False)  # They come from the latest `score`, on rank 0.
    _pictured: set[str] = field(default_factory=set)  # The names of those that this rank has given in this pass.
    _open: dict[DataLoader, Generator[LocalBatch, None, None]] = field(default_factory=dict)

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def score(self, split: str, safe_point: Callable[[], None]) -> dict[str, Any]:
        """The loss, each metric, each logged value and `num_samples`, on every rank."""
        self.diagnostics = Diagnostics(self.tasks, self.datasets[split])
        self._pictured.clear()
        for adapter in self.metrics.values():
            adapter.reset()
        totals, samples, fed, shares = LossTotals(), 0, set[str](), {}
        if not self.train_module.rolls_out:  # Otherwise the split has only prompts, and its texts are scored.
            samples, fed = self._score_samples(split, safe_point, totals)
        if split in self.prompts:
            generated, of_text = self._score_texts(split, safe_point)
            samples, fed = generated if of_text or not samples else samples, fed | of_text
            if of_text and (share := self.prompts[split].unfinished_share):
                shares["unfinished_share"] = share

        def compute() -> dict[str, Any]:
            # A mean over no targets would read as a perfect loss.
            values: dict[str, Any] = totals.means(self.train_module.loss_weights) if any(totals.counts.values()) else {}
            for name, adapter in self.metrics.items():
                values |= adapter.compute(name) if name in fed else {}
            values |= _means_over_tasks(values, self.metrics) | shares
            return with_logged(values, logged_means(totals.sums)) | {"num_samples": samples}

        coordinator = self.backend.world.coordinator
        with coordinator.no_timeout():
            return coordinator.on_rank_zero(f"metrics of {split}", compute)

    def predict(self, split: str, writer: PredictionWriter, safe_point: Callable[[], None]) -> int:
        """Write one row a sample, in the dataset's order. Return their number."""

        def keep(micro_batch: MicroBatch, output: Any, _: Any, batch: Any, __: int) -> Any:
            task, losses = (
                self.tasks[micro_batch.task],
                sample_losses(self.train_module, output, batch, len(micro_batch.indices)),
            )
            ids, output, batch, losses = to_host([micro_batch.unread_ids, output, micro_batch.batch, losses])
            predictions = task.decode(output, batch, ids := as_list(ids))
            # The model's raw outputs may be long, so they come last in a row.
            columns = {name: values for name, values in predictions.items() if name not in output}
            if has_targets(self.datasets[split], micro_batch.task):
                columns |= task.truth(batch, ids)
            return ids, columns | ({} if losses is None else {"loss": losses}) | dict(predictions), micro_batch.task

        coordinator = self.backend.world.coordinator
        if split in self.prompts:
            outputs = self._generated(split, safe_point)
        else:
            outputs = self._micro_batches(split, self.loaders[split], safe_point, keep, scored=False)
        with writer.open(coordinator.rank == 0), closing(outputs):
            for kept in outputs:
                writer.add(*kept)
        return coordinator.on_rank_zero(f"predictions of {split}", lambda: writer.rows)

    def _score_samples(self, split: str, safe_point: Callable[[], None], totals: LossTotals) -> tuple[int, set[str]]:
        """Add the losses to `totals`. Return the number of samples, and the metrics that got some."""
        count, fed, loader = 0, set[str](), self.loaders[split]
        with closing(self._micro_batches(split, loader, safe_point, self._score_micro_batch, True)) as micro_batches:
            for micro_batch in micro_batches:
                count += micro_batch.samples
                totals.add(micro_batch.sums, micro_batch.counts)
                self.diagnostics.merge(micro_batch.task, micro_batch.observed)
                self.diagnostics.pictures = micro_batch.pictures | self.diagnostics.pictures
                fed |= micro_batch.states.keys()
                for name, state in micro_batch.states.items():
                    self.metrics[name].merge(state)
        return count, fed

    def _score_texts(self, split: str, safe_point: Callable[[], None]) -> tuple[int, set[str]]:
        """Return the number of texts, and the metrics that got some."""
        count, fed = 0, set[str]()
        with closing(self._generated(split, safe_point)) as micro_batches:
            for _, columns, task in micro_batches:
                count += len(columns["text"])
                shown = self.diagnostics.texts[task]
                shown += rows_of(columns)[: self.prompts[split].examples - len(shown)]
                for name, adapter in self.metrics.items():
                    if reads_text(adapter) and adapter.for_task in (None, task):
                        adapter.merge(adapter.state(adapter.read(columns), columns["references"]))
                        fed.add(name)
        return count, fed

    def _generated(self, split: str, safe_point: Callable[[], None]) -> Generator[Any, None, None]:
        prompts, unfinished, total = self.prompts[split], 0, 0

        def keep(micro_batch: MicroBatch, output: Any, *_: Any) -> Generated:
            return prompts.read(micro_batch.batch, to_host(output), micro_batch.task)

        with closing(self._micro_batches(split, prompts.loader, safe_point, keep, scored=False)) as micro_batches:
            for generated in micro_batches:
                unfinished, total = unfinished + generated.unfinished, total + len(generated.ids)
                yield generated.ids, generated.columns, generated.task
        prompts.note_unfinished(unfinished, total, split)

    def _score_micro_batch(
        self, micro_batch: MicroBatch, output: Any, sums: dict[str, Any], batch: Any, batch_size: int
    ) -> _Scored:
        counts = self.train_module.counts(batch, len(micro_batch.indices), batch_size, self.train_module.loss_weights)
        adapters = {name: item for name, item in self.metrics.items() if item.for_task in (None, micro_batch.task)}
        if self.prompts:  # Texts come from the pass over those.
            adapters = {name: item for name, item in adapters.items() if not reads_text(item)}
        task, samples = self.tasks[micro_batch.task], len(micro_batch.indices)
        wanted, predictions = [key for item in adapters.values() for key in item.output_keys], dict[str, Any]()
        read = [item.target_key for item in adapters.values() if item.target_key is not None]
        # A metric may read a column of the predictions or of the truth, such as boxes, in place of a raw entry.
        is_drawn = self.diagnostics.wants_predictions(micro_batch)
        decodes = is_drawn or (set(wanted) - output.keys() and not task.generates)
        needs_truth = set(read) - micro_batch.batch.keys() or (
            is_drawn and self.diagnostics.is_labelled(micro_batch.task)
        )
        truth: Mapping[str, Any] = {}
        if decodes or needs_truth:
            ids, whole, inputs = to_host([micro_batch.unread_ids, output if decodes else {}, micro_batch.batch])
            if decodes:
                predictions |= task.decode(whole, inputs, as_list(ids))
            if needs_truth:
                truth = task.truth(inputs, as_list(ids))
        pictures = self._new_pictures(output)
        outputs = {key: entry({**predictions, **output}, key, "output") for key in wanted}
        targets = {key: entry({**truth, **micro_batch.batch}, key, "batch") for key in read}
        if isinstance(scores := output.get("scores"), Tensor) and scores.dim() <= 2:  # For the task's tally.
            outputs["scores"] = scores
        targets |= {key: micro_batch.batch[key] for key in ("targets", "id") if key in micro_batch.batch}
        sums, counts, output, targets = to_host([sums, counts, outputs, targets])
        to_floats([sums, counts])
        states = {name: item.state(*item.inputs(output, targets, samples)) for name, item in adapters.items()}
        micro_batch = micro_batch._replace(batch={**micro_batch.batch, **targets})
        columns = {**truth, **predictions, "id": as_list(ids)} if is_drawn else {}
        observed = self.diagnostics.observe(micro_batch, output, columns)
        return _Scored(micro_batch.task, samples, sums, counts, states, observed, pictures)

    def _new_pictures(self, output: Mapping[str, Any]) -> dict[str, Any]:
        """Each name in `output["pictures"]` is shown from the first micro-batch that has it."""
        if not isinstance(given := output.get("pictures"), Mapping):
            return {}
        new = {name: picture for name, picture in given.items() if name not in self._pictured}
        self._pictured.update(new)
        return as_pictures(new, "model", 'output["pictures"]')

    def _micro_batches(
        self, split: str, loader: DataLoader, safe_point: Callable[[], None], keep: Callable[..., Any], scored: bool
    ) -> Generator[Any, None, None]:
        """On rank 0, what `keep` takes from each micro-batch of the split, in order. Other ranks get nothing."""
        transfer = Transfer(self.backend.world.device)
        name, done = f"evaluating {split}" if scored else f"predicting for {split}", 0
        with evaluating(self.train_module), closing(self._one_pass(loader)) as local_batches, doing(name) as activity:
            activity.detail = lambda: f"{done:,} samples done"
            for step, local_batch in enumerate(local_batches):
                safe_point()
                kept = self._run(local_batch, transfer(local_batch.micro_batches), (split, step), keep, scored)
                everyone = {number: value for own in self.backend.gather(kept) for number, value in own.items()}
                done += local_batch.size
                yield from (everyone[number] for number in sorted(everyone))

    def _run(
        self,
        local_batch: LocalBatch,
        batches: list[Any],
        place: tuple[str, int],
        keep: Callable[..., Any],
        scored: bool,
    ) -> dict[int, Any]:
        root, micro_batches, device, kept = self.train_module, local_batch.micro_batches, self.backend.world.device, {}

        def run(turn: int) -> Any:
            seed_all(key(self.seed, "evaluate", *place, micro_batches[turn].number), device)
            samples = len(micro_batches[turn].indices)
            return without_gradients(partial(root, batches[turn], device.type, samples, scored=scored))

        self.backend.check_model(lambda: root(batches[0], device.type, len(micro_batches[0].indices), scored=False))
        losses = pair_losses(root, micro_batches, root.loss_weights if scored else (), self.order)
        with after_first_pass(root, losses, micro_batches, run, self.order) if losses else nullcontext():
            for turn, micro_batch in enumerate(micro_batches):
                with masked(root) if micro_batch.filler else nullcontext():
                    output, sums = run(turn)
                if not micro_batch.filler:
                    kept[micro_batch.number] = keep(micro_batch, output, sums, batches[turn], local_batch.size)
        return kept

    def _one_pass(self, loader: DataLoader) -> Generator[LocalBatch, None, None]:
        """Only a loader that has reached the end of a pass is kept for the next."""
        local_batches = self._open.pop(loader) if loader in self._open else loader.first_epoch_forever()
        with ExitStack() as unfinished:
            unfinished.callback(local_batches.close)
            for local_batch in local_batches:
                yield local_batch
                if local_batch.ends_epoch:
                    self._open[loader] = local_batches
                    unfinished.pop_all()
                    return


def _means_over_tasks(values: Mapping[str, Any], metrics: Mapping[str, MetricAdapter]) -> dict[str, float]:
    """`accuracy` from `accuracy/vqa` and `accuracy/memes`, so that early stopping has one number to watch."""
    groups: dict[str, list[float]] = {}
    for name, adapter in metrics.items():
        if name.endswith(f"/{adapter.for_task}") and isinstance(values.get(name), float):
            groups.setdefault(name.partition("/")[0], []).append(values[name])
    return {name: sum(group) / len(group) for name, group in groups.items()}
