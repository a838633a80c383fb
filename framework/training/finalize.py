"""The end of training: choose the weights, export them, and evaluate `val` and `test`."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from framework.checkpoint.export import export_model
from framework.checkpoint.rule_state import restore_rule_beside
from framework.checkpoint.store import damage, update_of
from framework.checkpoint.weights import load_for_evaluation
from framework.errors import SettingError
from framework.run_folder.history import read_history
from framework.step.logged import logged_means, with_logged
from framework.training.trainer import Trainer
from framework.utils.activity import doing
from framework.utils.console import log
from framework.utils.files import RunFolder


def finalize(trainer: Trainer, folder: RunFolder, description: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Nothing here enters a checkpoint, so an extended run goes on as if it had never ended."""
    state, coordinator, last = trainer.state, trainer.coordinator, trainer.state.progress.update
    if "val" in trainer.evaluator.loaders and state.progress.evaluated_at != last:
        with state.callbacks.evaluation_weights_in_place():
            trainer.validations[last] = _evaluate(trainer, "val")
    with coordinator.no_timeout(), doing("writing the model"):
        chosen = Path(coordinator.on_rank_zero("export", lambda: _export(trainer, folder, description)))
    is_last = update_of(chosen) == last
    if not is_last:
        log.info(f"Using the weights of update {update_of(chosen)}, the best on val.")
        with trainer.checkpointer.backend.plain_state():
            load_for_evaluation(state.train_module.model, state.train_module.losses, chosen, trusted=True)
            restore_rule_beside(
                state.train_module.rule, state.rule_spec, chosen, state.callbacks.state.device, trusted=True
            )
    results = {}
    with state.callbacks.evaluation_weights_in_place() if is_last else nullcontext():
        if "val" in trainer.evaluator.loaders:
            results["val"] = trainer.validations.get(update_of(chosen)) or _validate_again(trainer, folder, chosen)
        if "test" in trainer.evaluator.loaders:
            results["test"] = _evaluate(trainer, "test")
        state.callbacks.call("on_end")
    logged = state.callbacks.logged
    after_last_line = {} if state.losses.window.sums else logged_means(logged.window.sums)
    if values := with_logged({}, after_last_line | logged.take_values()):
        results["end"] = values
        trainer.reporter.log(last, "end", values, quiet=True)
    trainer.pass_on_pictures("end")
    return results


def _evaluate(trainer: Trainer, split: str) -> dict[str, Any]:
    values = trainer.evaluator.score(split, trainer.safe_point)
    trainer.state.callbacks.after_evaluation(split, values)
    values = with_logged(values, trainer.state.callbacks.logged.take_values())
    trainer.report_evaluation(split, values, quiet=True)
    return values


def _validate_again(trainer: Trainer, folder: RunFolder, checkpoint: Path) -> dict[str, Any]:
    """An earlier start validated these weights. What callbacks logged then is in the history."""

    def logged_line() -> dict[str, Any]:
        rows = {(row.pop("update"), row.pop("split")): row for row in read_history(folder.metrics)}
        return rows.get((update_of(checkpoint), "val"), {})

    values = trainer.evaluator.score("val", trainer.safe_point)
    return trainer.coordinator.on_rank_zero("earlier validation", logged_line) | values


def _export(trainer: Trainer, folder: RunFolder, description: Mapping[str, Any]) -> str:
    stopping, last, store = trainer.state.early_stopping, trainer.state.progress.update, trainer.checkpointer.store
    chosen = store.at(last)
    last_is_best = stopping.is_on and last in trainer.validations and stopping.improves(trainer.validations[last])
    if stopping.best.update not in (None, last) and not last_is_best:
        best = store.at(stopping.best.update)
        if not best or damage(best):
            raise SettingError(
                "training.early_stop",
                f"the best checkpoint, of update {stopping.best.update}, is damaged or gone. Restore it or, to end "
                "with the last weights, set training.early_stop.patience=null checkpoint.resume=force.",
            )
        chosen = best
    assert chosen
    trainer.checkpointer.confirm_lock()
    export_model(chosen, folder, description)
    return str(chosen)
