"""`run_type=train`, in one worker."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from framework.checkpoint.manager import Checkpointer
from framework.checkpoint.store import CheckpointStore
from framework.config.instantiate import Component
from framework.config.resolved import Config
from framework.config.specs import Specs
from framework.data.builder import SPLITS
from framework.distributed.backends.base import Backend, World
from framework.errors import DataError, LockstepError, SettingError
from framework.factory.data_files import fingerprint_of
from framework.factory.datasets import Data
from framework.factory.distribute import connect_ranks, distribute, warn_of_layout_dependence
from framework.factory.evaluators import build_evaluator, build_metrics, labelled_splits
from framework.factory.generation import describe_generation
from framework.factory.loaders import (
    build_batch_transforms,
    build_loader,
    keep_on_device,
    short_batches,
    slow_data_remedy,
)
from framework.factory.model import build_train_module, refuse_untrained_tasks
from framework.factory.optimizers import RunLength, build_optimizers
from framework.factory.speedups.decoded_images import keep_decoded_images
from framework.factory.speedups.frozen import precompute_frozen
from framework.factory.speedups.speed import choose_recorder
from framework.factory.surgery.layers import guard_batch_norm, refuse_renormalising
from framework.factory.tasks import describe_tasks
from framework.factory.trainers import (
    build_callbacks,
    build_early_stopping,
    build_runner,
    build_unfreezing,
    refuse_watching_without_val,
)
from framework.factory.trial_passes import TrialPasses
from framework.inference.description import completed
from framework.inference.tensor_inputs import describe_inputs
from framework.metrics.adapter import MetricAdapter
from framework.models.pretrained.four_bit import count_weights
from framework.run.compiling import arrange_compiling
from framework.run.finished import show_finished
from framework.run.job import Job, announce
from framework.run.micro_batches import describe_need, report_idle_ranks, settle_micro_batches, settle_whole_batches
from framework.run.reference import keep_reference, load_starting_weights
from framework.run.rescuing import arrange_rescue
from framework.run.rollouts import build_rewards, build_rollouts
from framework.run.setup_record import describe_setup
from framework.run.speed_settings import settle_for_device, settle_precision, settle_sorting
from framework.run.starting_values import settle_rates, settle_warmups
from framework.run.summary import summarise_data
from framework.run_folder import fingerprint, resume
from framework.run_folder.init_from import refuse_other_meanings
from framework.run_folder.lock import RunLock
from framework.run_folder.provenance import add_to_start
from framework.run_folder.result import Result
from framework.run_folder.status import StatusWriter, report_for_rank_zero
from framework.step.loss_log import LossLog
from framework.step.train_module import TrainModule
from framework.training.data_wait import DataWait
from framework.training.display import Display
from framework.training.finalize import finalize
from framework.training.reporting import RankZeroReporter, Reporter
from framework.training.state import TrainingState
from framework.training.trackers.loggers import Tracker
from framework.training.trainer import Pruned, Trainer
from framework.utils.activity import doing
from framework.utils.console import log
from framework.utils.files import write_json


class TrainingRun:
    def __init__(self, job: Job) -> None:
        self._job, self._coordinator = job, job.coordinator
        self._folder = job.config.folder
        self._status: StatusWriter | None = None  # On rank 0.
        self._fingerprint: dict[str, Any] = {}  # Only rank 0 takes the data's fingerprint.
        self._digest = ""

    @property
    def _config(self) -> Config:
        return self._job.config  # Each `auto` that is settled replaces it.

    def run(self) -> Result:
        try:
            return self._run()
        except (OSError, RuntimeError):
            if self._status:
                self._status.confirm_lock()  # If the folder is gone, that is the cause.
            raise

    def _run(self) -> Result:
        job, coordinator, folder = self._job, self._coordinator, self._folder
        world, token = self._enter_folder()
        if token is None:
            return show_finished(self._config)
        job.log_to(folder)
        log.info(f"Run folder: {folder.root}")
        trainer, data, description = self.prepare(world)
        job.stops_at_safe_points = True
        try:
            trainer.run()
        except Pruned:
            return self._end_pruned(trainer)
        results = data.with_shares(finalize(trainer, folder, description))
        trainer.reporter.close()
        coordinator.barrier("evaluated")
        coordinator.on_rank_zero("finish", lambda: self._finish(results))
        return announce(results, folder)

    def prepare(self, world: World) -> tuple[Trainer, Data, dict[str, Any]]:
        """All up to the first update, with the description for `model/`. It writes only to a folder that it holds."""
        job, coordinator = self._job, self._coordinator
        settle_for_device(job, world)
        data = job.load_data(SPLITS, world)
        if "train" not in data.readers:
            raise DataError(
                f"{job.components['dataset'].path} gave no samples for the split 'train'. Check its path and load()."
            )
        with coordinator.no_timeout():
            coordinator.on_rank_zero("fingerprint", lambda: self._check_data(data))
        specs = Specs()
        train_module = build_train_module(job.components, data, self._config.settings.training, world, specs)
        refuse_untrained_tasks(train_module, data)
        if self._status:
            add_to_start(self._folder, describe_setup(train_module.model, world.device))
        settle_rates(job, train_module)
        settle_precision(job, train_module, data, world)
        settle_whole_batches(job, train_module)
        description = {"model": specs.describe(train_module.model), "processors": data.processors}
        description |= {"task": describe_tasks(data)}
        description |= {"info": data.savable_info, "user_dir": self._config.settings.env.user_dir}
        description |= {"pretrained": data.pretrained} | describe_generation(self._config.settings, data)
        description |= {"seed": self._config.settings.training.seed} | train_module.adapters
        description = completed(description, self._config, data.info)
        if not data.processors and None in data.first_batches["train"]:
            description["inputs"] = describe_inputs(data.first_batches["train"][None])
        return self._build_trainer(train_module, data, world), data, description

    def _enter_folder(self) -> tuple[World, str | None]:
        """Rank 0 claims the folder before it waits for the others, so that the status can name one that never comes."""
        coordinator, token, refusal = self._coordinator, None, None
        if coordinator.rank == 0:
            try:
                token = self._claim()
            except LockstepError as error:
                refusal = error  # Ranks that have not started yet could not be told.
        world = self._job.enter_world()
        if refusal:
            raise refusal
        token, self._digest = coordinator.on_rank_zero("run folder", lambda: (token, self._digest))
        if token and coordinator.rank != 0:
            coordinator.on_failure(functools.partial(report_for_rank_zero, self._folder, token))
        return world, token

    def _claim(self) -> str | None:
        """Return the token of the lock, or None if the run has finished."""
        config, coordinator, teardown = self._config, self._coordinator, self._job.teardown
        restarted, timeout = coordinator.topology.restarted, config.settings.distributed.heartbeat_timeout
        if resume.decide(config, restarted).finished:
            return None
        lock = RunLock(self._folder, timeout, coordinator.rendezvous.job if coordinator.rendezvous else None)
        try:
            lock.take()
        except OSError as error:
            raise SettingError("env.save_dir", f"cannot write to {self._folder.root}: {error.strerror}.") from None
        teardown.callback(lock.release)
        verdict = resume.decide(config, restarted)  # The job that held the folder may have changed it.
        if verdict.finished:
            return None
        if verdict.start_over:
            resume.move_aside(self._folder)
        resume.mark_as_run(self._folder)
        self._status = StatusWriter(self._folder, lock, coordinator.world_size, period=min(2.0, timeout / 5))
        teardown.callback(self._status.close)
        coordinator.on_failure(self._status.fail)
        self._digest = resume.settings_digest(config)
        resume.record_start(config, self._job.components.code, coordinator.world_size)
        return lock.token

    @doing("checking the data")
    def _check_data(self, data: Data) -> None:
        self._fingerprint = fingerprint_of(data, self._job.components["dataset"])
        continues = bool(CheckpointStore(self._folder.checkpoints).newest_first())
        if continues and self._config.settings.checkpoint.resume != "force":
            fingerprint.refuse_changes(self._folder, self._fingerprint)
        summarise_data(data)

    def _build_trainer(self, train_module: TrainModule, data: Data, world: World) -> Trainer:
        job, settings = self._job, self._config.settings.training
        metrics = build_metrics(job.components, data, train_module)
        scored = labelled_splits(data, train_module, metrics)
        refuse_renormalising(train_module.model, world.size)
        rewards = build_rewards(job, data, world)
        backend = job.start_backend(world)
        world = replace(world, tp_size=backend.world.tp_size)
        recorder = choose_recorder(train_module, backend, settings)
        wrapped = distribute(train_module, backend, settings, "train")
        data.integration.on_placed(backend)
        keep_reference(job, train_module, backend)
        keep_decoded_images(data.readers, settings, world, job.teardown)
        keep_on_device(data.readers.values(), settings, world, job.teardown)
        transforms = build_batch_transforms(job.components, data.info, settings)
        rollouts = build_rollouts(job, train_module, data, backend, rewards)
        trial = TrialPasses(train_module, wrapped, backend, data, transforms, scored=True, rollouts=rollouts)
        settle_micro_batches(job, trial, ["train"] if rollouts else ["train", *scored])
        settle_sorting(job, train_module, data)
        settings = self._config.settings.training
        connect_ranks(train_module, backend, settings, "train")
        recorder = recorder and choose_recorder(train_module, backend, settings)  # A loss may span micro-batches now.
        loader = data.integration.train_loader(
            lambda own: build_loader(data.readers["train"], own, backend, training=True, transforms=transforms),
            settings,
        )
        length = RunLength.of(settings, loader.updates_per_epoch)
        settle_warmups(job, length)
        arrange_compiling(job, train_module, backend, data, transforms, length.updates)
        settings = self._config.settings.training
        guard_batch_norm(train_module.model, short_batches(data.readers["train"], settings), settings, world.dp_size)
        unfreezing = build_unfreezing(job.components, train_module, backend)
        state = self._build_state(train_module, data, metrics, length, backend)
        if "val" not in scored:
            refuse_watching_without_val(state.early_stopping, state.optimizers)
            if settings.evaluate_at_start:
                raise SettingError("training.evaluate_at_start", "needs a val split with labels, and there is none.")
        checkpointer = self._build_checkpointer(backend)
        job.announce_choices()
        self._describe(train_module, backend)
        self._restore(state, checkpointer.find(self._folder), loader.updates_per_epoch)
        if self._status:
            job.on_settled = functools.partial(self._adopt_settings, data)
            self._adopt_settings(data)
            fingerprint.keep(self._folder, self._fingerprint)
            add_to_start(self._folder, describe_need(job, trial))
        report_idle_ranks(job, world, continues=state.progress.update > 0)
        state.optimizers.enter_training_mode()
        if not state.limit_reached(settings):
            precompute_frozen(train_module, data.readers["train"], settings, backend)
        wrapped = backend.begin_training(wrapped, state.optimizers.first, settings)
        step = build_runner(recorder, train_module, wrapped, state.optimizers, backend, settings, data.integration)
        step.rollouts = rollouts
        job.teardown.callback(step.close)
        evaluator = build_evaluator(scored, data, train_module, metrics, backend, self._config.settings, rewards)
        job.teardown.callback(evaluator.close)
        return Trainer(
            settings=settings,
            state=state,
            loader=loader,
            step=step,
            evaluator=evaluator,
            checkpointer=checkpointer,
            reporter=self._reporter(state, length),
            data_wait=DataWait(self._coordinator, slow_data_remedy(data.readers["train"], settings, world)),
            coordinator=self._coordinator,
            started_at=self._config.started_at,
            unfreezing=unfreezing,
            should_prune=self._pruner("val" in scored),
            phases=arrange_rescue(job, state, step, checkpointer),
        )

    def _adopt_settings(self, data: Data) -> None:
        resume.adopt_settings(self._config, self._digest, self._job.components.code, data.savable_info, data.pretrained)

    def _pruner(self, has_val: bool) -> Callable[[], bool] | None:
        if self._config.pruner is None:
            return None
        if not has_val:
            raise SettingError("dataset", "has no labelled val split, and a sweep prunes by val alone. Give it one.")
        pruner: Callable[[], bool] = Component("pruner", self._config.pruner, self._config.error).build()
        return pruner

    def _build_state(
        self,
        train_module: TrainModule,
        data: Data,
        metrics: dict[str, MetricAdapter],
        length: RunLength,
        backend: Backend,
    ) -> TrainingState:
        components, settings, world = self._job.components, self._config.settings, backend.world
        training = settings.training
        optimizers = build_optimizers(
            components, train_module, settings.parameter_groups, training, length, metrics, backend, data.integration
        )
        self._job.teardown.callback(optimizers.release)
        callbacks = build_callbacks(
            components, data, train_module, optimizers, backend, self._folder.root, length.updates
        )
        self._job.teardown.callback(callbacks.close)
        # Under a fixed order, any number of workers read a stream as one does.
        stream_readers = 1 if training.orders_sums and backend.orders_sums else world.dp_size
        size = len(data.readers["train"].dataset) if length.updates_per_epoch else None
        return TrainingState(
            train_module=train_module,
            optimizers=optimizers,
            callbacks=callbacks,
            early_stopping=build_early_stopping(training.early_stop, metrics),
            losses=LossLog(backend),
            batch_size=training.batch_size,
            stream_world_size=None if length.updates_per_epoch else stream_readers,
            data_facts={"training samples": size, **(data.savable_info or {})},
            settings_digest=self._digest,
            rule_spec=self._config.masked_settings.update_rule,
        )

    def _build_checkpointer(self, backend: Backend) -> Checkpointer:
        confirm_lock = self._status.confirm_lock if self._status else lambda: None
        store = CheckpointStore(self._folder.checkpoints)
        checkpointer = Checkpointer(store, backend, self._config.settings.checkpoint, confirm_lock)
        self._job.teardown.callback(checkpointer.close)
        return checkpointer

    @doing("loading the checkpoint")
    def _restore(self, state: TrainingState, checkpoint: Path | None, updates_per_epoch: int | None) -> None:
        settings = self._config.settings.checkpoint
        if checkpoint:
            state.restore(checkpoint, settings.resume == "force", updates_per_epoch)
            update = state.progress.update
            if limit := state.limit_reached(self._config.settings.training):
                log.info(
                    f"The checkpoint is at update {update}, where {limit} ends the run. No update is left to make."
                )
            else:
                log.info(f"Continuing from update {update}.")
        elif settings.init_from:
            weights = load_starting_weights(self._job, state.train_module.model, settings)
            refuse_other_meanings(settings, state.data_facts, trains=True)
            log.info(f"Starting from the weights in {weights}")
            if self._status:
                add_to_start(self._folder, {"init_from": fingerprint.checksum(weights)})

    def _reporter(self, state: TrainingState, length: RunLength) -> Reporter:
        if self._status is None:
            self._job.teardown.enter_context(doing("training"))  # On rank 0, the display says so.
            return Reporter()
        update = state.progress.update
        display = Display(length.updates, length.epochs, self._config.quiet)
        reporter = RankZeroReporter(self._folder, self._status, state.progress, length.updates, display)
        self._job.teardown.callback(reporter.close)
        for part in self._job.components.group("loggers").values():
            logger = part.build({"save_dir": self._folder.root, "first_update": update + 1})
            reporter.add_logger(logger, self._job.teardown if isinstance(logger, Tracker) else None)
        return reporter

    def _describe(self, train_module: TrainModule, backend: Backend) -> None:
        world, world_size = backend.world, self._coordinator.world_size
        parameters = sum(map(count_weights, train_module.model.parameters()))
        trained = sum(p.numel() for p in train_module.model.parameters() if p.requires_grad)
        share = "" if self._job.components.lora is None else f", of which {trained:,} are trained"
        log.info(f"Model: {self._job.components['model'].target.__name__}, {parameters:,} parameters{share}.")
        log.info(
            f"Workers: {world_size}, nodes: {world.placement.nodes}, backend: {type(backend).__name__.lower()}, "
            f"device: {world.device.type}, threads a worker: {torch.get_num_threads()}."
        )
        warn_of_layout_dependence(train_module, self._job.components, self._config.settings.training, world)

    def _end_pruned(self, trainer: Trainer) -> Result:
        update = trainer.state.progress.update
        trainer.reporter.close()
        if self._status:
            self._status.finish("pruned")
        self._coordinator.barrier("pruned")
        log.info(f"The sweep has pruned this trial, at update {update}. To go on: train config={self._folder.config}")
        return Result({"val": trainer.validations[update]}, self._folder.root)

    def _finish(self, results: dict[str, Any]) -> None:
        assert self._status
        write_json(self._folder.result, results)
        self._status.finish()
