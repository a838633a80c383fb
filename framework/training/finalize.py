"""The end of training: choose the weights, export them, and evaluate `val` and `test`."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from framework.checkpoint.export import export_model
from framework.checkpoint.store import damage, update_of
from framework.checkpoint.weights import load_for_evaluation
from framework.training.trainer import Loop
from framework.utils.console import log
from framework.utils.files import RunFolder


def conclude(loop: Loop, folder: RunFolder, description: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Nothing here enters a checkpoint, so an extended run goes on as if it had never ended."""
    state, coordinator, last = loop.state, loop.coordinator, loop.state.progress.update
    if "val" in loop.evaluator.feeds and state.progress.evaluated_at != last:
        with state.callbacks.evaluation_weights_in_place():
            loop.validations[last] = _evaluate(loop, "val")
    with coordinator.patient():
        chosen = Path(coordinator.on_rank_zero("export", lambda: _export(loop, folder, description)))
    is_last = update_of(chosen) == last
    if not is_last:
        log.info(f"Using the weights of update {update_of(chosen)}, the best on val.")
        with loop.checkpointer.backend.plain_state():
            load_for_evaluation(state.learner.model, state.learner.losses, chosen)
    results = {}
    with state.callbacks.evaluation_weights_in_place() if is_last else nullcontext():
        if "val" in loop.evaluator.feeds:
            results["val"] = loop.validations.get(update_of(chosen)) or loop.evaluator.score("val", loop.safe_point)
        if "test" in loop.evaluator.feeds:
            results["test"] = _evaluate(loop, "test")
        state.callbacks.call("on_end")
    return results


def _evaluate(loop: Loop, split: str) -> dict[str, Any]:
    values = loop.evaluator.score(split, loop.safe_point)
    loop.reporter.log(loop.state.progress.update, split, values, quiet=True)
    loop.reporter.show(loop.state.progress.update, split, loop.evaluator.review)
    loop.state.callbacks.call("after_evaluation", split, values)
    return values


def _export(loop: Loop, folder: RunFolder, description: Mapping[str, Any]) -> str:
    stopping, last, shelf = loop.state.early_stopping, loop.state.progress.update, loop.checkpointer.shelf
    chosen = shelf.at(last)
    last_is_best = stopping.is_on and last in loop.validations and stopping.improves(loop.validations[last])
    if stopping.best.update not in (None, last) and not last_is_best:
        best = shelf.at(stopping.best.update)
        if best and not damage(best):
            chosen = best
        else:
            log.warning(f"The best checkpoint, of update {stopping.best.update}, is damaged or gone. Using the last.")
    assert chosen
    loop.checkpointer.confirm_hold()
    export_model(chosen, folder, description)
    return str(chosen)
