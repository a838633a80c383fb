"""What a config means when its model is a LightningModule."""

from typing import Any

from framework.config import recorded
from framework.config.resolved import Config
from framework.errors import SettingError
from framework.lightning.classes import DATA_MODULE, MODULE, STEPS, class_in, defines, refuse_uncalled_hooks

# `auto` keeps Lightning's precision, and the steps are Python that has to run for each batch.
_FOR_AUTO = {"training.precision": "fp32", "training.compile": False, "training.cuda_graph": False}
_NO_SWITCH = {
    "compile": "Call torch.compile on the module's own layers, in setup().",
    "cuda_graph": "A graph would not run training_step again.",
    "meta_init": "It is for sharded models.",
    "precompute_frozen": "It is for the shipped models.",
}


def runs_steps(config: Config) -> bool:
    """A config that names a loss or an update rule means the module's `forward`, as does a run that began so."""
    settings, kind = config.settings, class_in(config.settings.model, MODULE)
    if kind is None or not any(defines(kind, step) for step in STEPS.values()):
        return False
    if settings.update_rule or _named(config, "losses"):
        return False
    began_with = {} if settings.checkpoint.resume is False else recorded.read_record(config.folder).get("settings", {})
    return not any(key.startswith("losses.") for key in began_with)


def has_own_loaders(config: Config) -> bool:
    """Whether the data comes from the loaders of a data module or, with no `dataset`, from those of the model."""
    if config.settings.dataset is not None:
        return class_in(config.settings.dataset, DATA_MODULE) is not None
    kind = class_in(config.settings.model, MODULE)
    return any(defines(kind, f"{split}_dataloader") for split in STEPS)


def is_set(config: Config, key: str) -> bool:
    """Whether the experiment or the command gives this key, or one below it, a value other than `auto`."""
    is_given = any(f"{own}.".startswith(f"{key}.") for own in config.origins)
    return is_given and key not in config.settled and config.values_by_key().get(key) != recorded.AUTO


def without_defaults(config: Config) -> Config:
    """The config without the default loss, metric and optimizer, so that a run records only what it uses."""
    settings, kind = config.settings, class_in(config.settings.model, MODULE)
    assert kind
    refuse_uncalled_hooks(kind, "model")
    if names := _named(config, "metrics"):
        problem = f"reads the output of forward(), and {kind.__name__} has steps of its own."
        raise SettingError(f"metrics.{names[0]}", f"{problem} Give the metric to self.log() in validation_step().")
    if name := next((name for name in _NO_SWITCH if getattr(settings.training, name) not in ("auto", False)), None):
        raise SettingError(f"training.{name}", f"does not go with a LightningModule's steps. {_NO_SWITCH[name]}")
    if settings.run_type != "predict" and not defines(kind, STEPS[settings.run_type]):
        problem = f"{kind.__name__} has no {STEPS[settings.run_type]}(), which run_type={settings.run_type} calls."
        raise SettingError("model", problem)
    changes: dict[str, Any] = {"losses": dict.fromkeys(settings.losses), "metrics": dict.fromkeys(settings.metrics)}
    if defines(kind, "configure_optimizers"):
        _refuse_other_optimizers(config, kind)
        changes["optimizer"] = None
    config = config.model_copy(update={"settings": settings.model_copy(update=changes)})
    values, stopping = config.values_by_key(), settings.training.early_stop
    chosen = {key: value for key, value in _FOR_AUTO.items() if values[key] == recorded.AUTO}
    if stopping.patience and stopping.mode == "auto" and "loss" in stopping.metric:
        chosen["training.early_stop.mode"] = "min"
    return config.with_settled(chosen)


def _named(config: Config, group: str) -> list[str]:
    entries = getattr(config.settings, group)
    return [name for name, spec in entries.items() if spec and is_set(config, f"{group}.{name}")]


def _refuse_other_optimizers(config: Config, kind: type) -> None:
    settings = config.settings
    given = {
        "optimizer": settings.optimizer and is_set(config, "optimizer"),
        "scheduler": settings.scheduler,
        "optimizers": any(settings.optimizers.values()),
        "parameter_groups": any(settings.parameter_groups.model_dump(exclude={"frozen_until"}).values()),
    }
    if key := next((key for key, value in given.items() if value), None):
        raise SettingError(
            key,
            f"is set, and {kind.__name__}.configure_optimizers() decides that too.\nRemove the key, and change the "
            "rate through the module's own argument, as in model.lr=0.01. Or remove the method, to use the config's.",
        )
