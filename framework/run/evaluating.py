"""`run_type=val`, `test` or `predict`, in one worker. It takes no lock, so it works while the run trains."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from framework.checkpoint.rule_state import restore_rule_beside
from framework.checkpoint.weights import load_for_evaluation
from framework.data.builder import SPLITS
from framework.errors import ConfigError, Interrupted, abridge
from framework.evaluation.predictions import SUFFIXES, PredictionWriter
from framework.factory.distribute import connect_ranks, distribute
from framework.factory.evaluators import build_evaluator, build_metrics, missing_labels
from framework.factory.generation import generates
from framework.factory.model import build_train_module
from framework.factory.trial_passes import TrialPasses
from framework.run.baseline import build_baseline
from framework.run.job import Job, announce
from framework.run.micro_batches import settle_micro_batches
from framework.run.reference import keep_reference
from framework.run.rollouts import build_rewards
from framework.run.speed_settings import settle_for_device, settle_precision
from framework.run_folder.evaluation_plan import EvaluationPlan, find_weights, plan_evaluation
from framework.run_folder.init_from import has_other_classes, refuse_other_meanings
from framework.run_folder.result import Result
from framework.step.train_module import TrainModule
from framework.utils.activity import doing
from framework.utils.console import log
from framework.utils.files import RunFolder, read_json, write_json, write_text

_LOAD_ATTEMPTS = 5


def evaluate(job: Job) -> Result:
    world = job.enter_world()
    settle_for_device(job, world)
    config, coordinator, settings = job.config, job.coordinator, job.config.settings
    plan = EvaluationPlan(**coordinator.on_rank_zero("plan", lambda: asdict(plan_evaluation(config))))
    output = RunFolder(plan.output)
    predicting = settings.run_type == "predict"
    split = settings.prediction.split if predicting else settings.run_type
    # Without saved info, info() runs, and it may rely on any split having been loaded.
    info = plan.info
    if info and not plan.is_own and has_other_classes(settings.checkpoint, info):
        info = None
    data = job.load_data(SPLITS if info is None else [split], world, info, is_baseline=plan.source is None)
    if plan.source and not plan.is_own:
        refuse_other_meanings(settings.checkpoint, data.info, trains=False)
    if split not in data.readers:
        raise ConfigError(f"run_type={settings.run_type}: the dataset has no samples in its '{split}' split.")
    if plan.source is None:
        train_module = build_baseline(job, data, world)
    else:
        train_module = build_train_module(job.components, data, settings.training, world)
    settle_precision(job, train_module, data, world)
    config, settings = job.config, job.config.settings
    metrics = {} if predicting else build_metrics(job.components, data, train_module)
    if not predicting and (missing := missing_labels(split, data, train_module, metrics)):
        raise ConfigError(
            f"run_type={split}: the {split} split has no {abridge(missing)}, so there is nothing to score.\n"
            f"Write its predictions with run_type=predict prediction.split={split}."
        )
    job.log_to(output)
    rewards = build_rewards(job, data, world)
    backend = job.start_backend(world)
    wrapped = distribute(train_module, backend, settings.training, settings.run_type)
    data.integration.on_placed(backend)
    if not predicting:
        keep_reference(job, train_module, backend, None if plan.is_own else plan.source)
    if plan.source:
        _load(job, train_module, Path(plan.source), backend.world.device, plan.is_own and config.trusts_checkpoints)
    only_writes = (predicting or train_module.rolls_out) and generates(data, split)
    trial = TrialPasses(train_module, wrapped, backend, data, None, scored=not predicting)
    batching = settle_micro_batches(job, trial, [] if only_writes else [split])
    connect_ranks(train_module, backend, batching, settings.run_type)
    if predicting and data.may_reorder and any("id" not in keys for keys in data.keys[split].values()):
        batching = batching.model_copy(update={"micro_batch_size": 1})  # Only then is each row's sample known.
    evaluator = build_evaluator(
        [split], data, train_module, metrics, backend, settings.model_copy(update={"training": batching}), rewards
    )
    job.teardown.callback(evaluator.close)
    job.announce_choices()

    def safe_point() -> None:
        if signal_number := coordinator.safe_point():
            raise Interrupted(signal_number)

    results: dict[str, Any] = {}
    if predicting:
        path = output.predictions / (split + SUFFIXES[settings.prediction.format])
        rows = evaluator.predict(split, PredictionWriter(path, settings.prediction.format, data.tasks), safe_point)
        log.info(f"Wrote {rows:,} predictions to {path}")
    else:
        results[split] = evaluator.score(split, safe_point) | data.shares.get(split, {})

    def record() -> None:
        if output.root != config.folder.root:
            # A run may be trained in the folder later, and a baseline's config must not come to mean that.
            own = job.config if plan.source else job.config.with_settled({"checkpoint.baseline": True})
            write_text(output.config, own.to_yaml())
        if results:
            write_json(output.result, read_json(output.result) | results)

    coordinator.on_rank_zero("finish", record)
    return announce(results, output)


@doing("loading the weights")
def _load(job: Job, train_module: TrainModule, source: Path, device: torch.device, trusted: bool) -> None:
    """A run that is still training may prune the checkpoint while it is read; there is then a newer one."""
    for attempts_left in reversed(range(_LOAD_ATTEMPTS)):
        with job.coordinator.no_timeout():
            weights = Path(job.coordinator.on_rank_zero("find weights", lambda: str(find_weights(source))))
        try:
            load_for_evaluation(train_module.model, train_module.losses, weights, trusted)
            restore_rule_beside(train_module.rule, job.config.masked_settings.update_rule, weights, device, trusted)
            loaded = True
        except Exception:
            if weights.exists() or not attempts_left:
                raise
            loaded = False
        if all(job.coordinator.gather("weights loaded", loaded)):
            log.info(f"Using the weights in {weights}")
            return
