"""Recognising Lightning's classes, and refusing what one defines and Lockstep would not call."""

import dis
import inspect
import sys
from collections.abc import Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from framework.config.signatures import BadTarget, locate
from framework.errors import SettingError, suggest
from framework.training.callbacks.base import HOOKS as CALLBACK_HOOKS
from framework.training.callbacks.base import uncalled_methods

MODULE, DATA_MODULE = "LightningModule", "LightningDataModule"
STEPS = {"train": "training_step", "val": "validation_step", "test": "test_step", "predict": "predict_step"}
LOOPS = {"train": "train", "val": "validation", "test": "test", "predict": "predict"}  # As the hooks spell them.

_EVENTS = ("start", "end", "epoch_start", "epoch_end", "batch_start", "batch_end")
_CALLED = (
    *STEPS.values(),
    *(f"{split}_dataloader" for split in STEPS),
    *(f"on_{loop}_{event}" for loop in LOOPS.values() for event in _EVENTS),
    *(f"on_{loop}_model_eval" for loop in ("validation", "test", "predict")),
    *("on_validation_model_train", "on_test_model_train", "on_fit_start", "on_fit_end"),
    *("prepare_data", "setup", "teardown", "configure_model", "configure_optimizers", "lr_scheduler_step"),
    *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
    *("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"),
)
_OWN_STATE = "Attributes and metrics resume by themselves. Return any other state from get_extra_state()."
_REMOVED = "Lightning 2 does not call it either. Keep the outputs in a list, and read that in on_{}_epoch_end()."
_NOT_CALLED = {
    "backward": "For a backward pass of your own, write an update_rule.",
    "optimizer_step": "For a warm-up, return a scheduler with the interval 'step'. For more, write an update_rule.",
    "optimizer_zero_grad": "Lockstep sets the gradients to None before each update.",
    "on_validation_model_zero_grad": "Lockstep sets the gradients to None before each update.",
    "configure_gradient_clipping": "Set training.clip_norm, or clip in on_before_optimizer_step().",
    "configure_callbacks": "Use training.early_stop, `checkpoint` and `callbacks` in the config.",
    "configure_sharded_model": "Build the layers in the constructor or in setup().",
    "on_save_checkpoint": _OWN_STATE,
    "on_load_checkpoint": _OWN_STATE,
    "on_exception": "Release what it holds in teardown().",
    **{step.replace("_step", "_epoch_end"): _REMOVED.format(LOOPS[split]) for split, step in STEPS.items()},
    **{f"{step}_end": _REMOVED.format(LOOPS[split]) for split, step in STEPS.items()},
}
MANUAL = (
    "Lockstep does not do Lightning's manual optimization. Name each optimizer under `optimizers`, and order their "
    "steps in an update_rule; update_rule=adversarial does so for a GAN."
)


def is_subclass(kind: Any, name: str) -> bool:
    """Whether a class derives from the class of that name in either of Lightning's packages."""
    bases = tuple(base for package in _packages() if (base := getattr(package, name, None)))
    return isinstance(kind, type) and issubclass(kind, bases)


def class_in(spec: Mapping[str, Any] | None, name: str) -> type | None:
    """The Lightning class that a component builds: its target, a class method's class, or a function's annotation."""
    path = str((spec or {}).get("_target_", "framework."))
    if path.startswith("framework."):
        return None
    with suppress(BadTarget):  # The check of the component reports it.
        kind: Any = locate(path)
        if not isinstance(kind, type):
            owner = locate(path.rpartition(".")[0])
            kind = owner if isinstance(owner, type) else getattr(kind, "__annotations__", {}).get("return")
            kind = getattr(owner, kind, None) if isinstance(kind, str) else kind
        if is_subclass(kind, name):
            return kind
    return None


def defines(owner: Any, name: str) -> bool:
    """Whether an object or a class has a method of its own, in place of Lightning's."""
    method = getattr(owner, name, None)
    function = getattr(method, "__func__", method)
    bases = [getattr(package, base, None) for package in _packages() for base in (MODULE, DATA_MODULE)]
    return callable(method) and all(function is not getattr(base, name, None) for base in bases)


def reads_argument(method: Any, position: int) -> bool:
    """Whether a bound method's code uses the argument at this position."""
    names = list(inspect.signature(method).parameters)
    name = names[min(position, len(names) - 1)]
    instructions = dis.get_instructions(inspect.unwrap(method))
    return any(name in (own.argval if isinstance(own.argval, tuple) else (own.argval,)) for own in instructions)


def refuse_uncalled_hooks(kind: type, key: str) -> None:
    if name := next((name for name in _NOT_CALLED if defines(kind, name)), None):
        raise SettingError(key, f"{kind.__name__} has {name}(), which Lockstep does not call.\n{_NOT_CALLED[name]}")
    # Lightning 1 had hooks under some of the names that our callbacks have.
    for name in (*uncalled_methods(kind), *(name for name in CALLBACK_HOOKS if hasattr(kind, name))):
        is_misspelt = any(not defines(kind, near) for near in get_close_matches(name, _CALLED, 1, 0.9))
        if name not in _CALLED and (name.startswith("on_") or is_misspelt):
            problem = f"{kind.__name__} has {name}(), which is no hook and would never be called."
            raise SettingError(key, f"{problem} {suggest(name, _CALLED)}")
    for step in (step for step in STEPS.values() if defines(kind, step)):
        parameters = inspect.signature(getattr(kind, step)).parameters
        if "optimizer_idx" in parameters:
            raise SettingError(key, f"{kind.__name__}.{step}() takes optimizer_idx. {MANUAL}")
        if "dataloader_iter" in parameters:
            problem = "takes dataloader_iter, and Lockstep reads each batch itself. Let it take `batch`."
            raise SettingError(key, f"{kind.__name__}.{step}() {problem}")


def _packages() -> list[Any]:
    return [sys.modules[name] for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
