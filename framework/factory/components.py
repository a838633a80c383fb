"""Every component of a config, imported and checked before any worker starts or any byte is downloaded."""

import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from typing import Any

from framework.config import projects, run_hash
from framework.config.default_arguments import with_changed_defaults
from framework.config.instantiate import Component
from framework.config.resolved import Config
from framework.config.schema import Training, components_of, missing_parts
from framework.config.tree import COMPONENT_MAPS, COMPONENTS, locating_settings
from framework.contracts import UpdateRule, implements, methods_of
from framework.data.builder import DatasetBuilder
from framework.distributed.backends.base import Backend
from framework.errors import SettingError, suggest
from framework.factory.entry_keys import entry_keys
from framework.lightning.integration import LightningData, LightningSteps
from framework.losses.tensor_loss import is_torch_loss
from framework.models.lora.options import lora_keys, lora_options
from framework.training.callbacks.base import HOOKS, misspelt_hooks
from framework.training.integration import Integration
from framework.utils.imports import require
from framework.utils.process_state import restoring_process_state
from framework.utils.telemetry import without_telemetry

# The names under which torch's schedulers, and ours, ask for the length of the run.
RUN_LENGTH = ("total_updates", "total_steps", "T_max")
# What the framework fills in. The model, losses, metrics and callbacks wait for the dataset's info().
_INJECTED = {
    "dataset": ("data_dir",),
    "optimizer": ("params",),
    "scheduler": ("optimizer", *RUN_LENGTH),
    "backend": ("world_size",),
    "launcher": (),
    "loggers": ("save_dir", "first_update"),
}
_INTEGRATIONS = (LightningSteps, LightningData, Integration)  # The first that applies serves a config.
_WITH_AUTO_RATE = ("torch.optim.Adam", "torch.optim.AdamW")
_METHODS: dict[str, tuple[str, ...]] = {
    "dataset": ("load",),
    "model": ("forward",),
    "losses": ("forward",),
    "optimizer": ("step",),
}
_METHODS |= {"scheduler": ("step",), "loggers": ("log", "close"), "launcher": ("launch",)}


def _kind_of(key: str) -> str:
    group = key.partition(".")[0]
    return group if group != "optimizers" else "scheduler" if key.count(".") == 2 else "optimizer"


def _specs_in(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: values[key] for key in COMPONENTS + COMPONENT_MAPS}


class Components:
    def __init__(self, config: Config, known: dict[str, Component] | None = None) -> None:
        """A sweep's trials share `known`, the components that have been checked. These are not for a run."""
        self.integration = next(kind for kind in _INTEGRATIONS if kind.applies(config))
        self.config = config = self.integration.adapt(config)
        self._brought = self.integration.stands_in_for(config)
        if missing := next(missing_parts(config.settings, self._brought), None):
            raise config.error(*missing)
        self._components: dict[str, Component] = {}
        self._checked = checked = {} if known is None else known
        values = with_changed_defaults(config.settings.model_dump(), config.defaulted)
        for key, spec in components_of(config.settings.model_copy(update=_specs_in(values))).items():
            if _kind_of(key) in ("optimizer", "scheduler"):  # Hydra projects leave these to be called with the rest.
                spec = {name: value for name, value in spec.items() if name != "_partial_"}
            if spec.get("lr") == "auto" and spec["_target_"] in _WITH_AUTO_RATE:
                spec = {name: value for name, value in spec.items() if name != "lr"}  # Until the model is known.
            if (text := repr((key, spec))) not in checked:
                checked[text] = Component(key, spec, config.error, entry_keys, lora_keys)
            self._components[key] = checked[text]
        for key, component in self._components.items():
            group = _kind_of(key)
            if inspect.isclass(component.target) and key not in self._brought:
                self._check_contract(group, component)
            if group in _INJECTED:
                component.require(_INJECTED[group])
        self._components.setdefault("dataset", self["model"])  # It brings its own data.
        self._refuse_forgotten_default(config.origins)
        self._refuse_class_loss_for_generation()
        self._refuse_missing_rewards()
        self.lora = self._lora_options()
        if self.lora is not None and config.settings.training.meta_init:
            raise SettingError("training.meta_init", "would lose the weights that model.lora adapts. Turn it off.")
        self._ask_backend(config.settings.training if config.settings.run_type == "train" else None)
        self.rates = self._numbers("parameter_groups.lr", config.settings.parameter_groups.lr)
        self.frozen_until = self._numbers(
            "parameter_groups.frozen_until", config.settings.parameter_groups.frozen_until, whole=True
        )
        self.code = projects.code_in_use(config.user_projects) if known is None else {}

    def for_settled(self, config: Config) -> "Components":
        """Return the components once the config has more of its values. Only what has changed is checked again."""
        components = Components(config, self._checked)
        components.code = self.code
        return components

    def __getitem__(self, key: str) -> Component:
        return self._components[key]

    def __contains__(self, key: str) -> bool:
        return key in self._components

    def get(self, key: str) -> Component | None:
        return self._components.get(key)

    def group(self, name: str) -> dict[str, Component]:
        """The entries of `losses`, `rewards`, `metrics`, `callbacks`, `loggers` or `optimizers`."""
        own = {key: item for key, item in self._components.items() if key.startswith(f"{name}.")}
        return {key[len(name) + 1 :]: item for key, item in own.items() if _kind_of(key) != "scheduler"}

    def _check_contract(self, group: str, component: Component) -> None:
        target: Any = component.target
        problem = None
        if missing := [name for name in _METHODS.get(group, ()) if not hasattr(target, name)]:
            problem = f"has no {missing[0]}(), so it cannot serve under '{group}'."
        elif group == "dataset" and not issubclass(target, DatasetBuilder):
            problem = "must be a subclass of framework.DatasetBuilder."
        elif group == "losses" and target.__module__.startswith("torch.nn") and not is_torch_loss(target):
            problem = "is no loss. Name one such as torch.nn.MSELoss."
        elif group == "batch_transforms" and target.__module__.startswith(("torchvision", "timm")):
            problem = "takes tensors, and not a batch. Use batch_transforms=mixup or cutmix, or a class of your own."
        elif group == "batch_transforms" and not any("__call__" in vars(kind) for kind in target.__mro__):
            problem = "has no __call__(batch), so it cannot serve under 'batch_transforms'."
        elif group == "callbacks":
            problem = _hooks_problem(target, HOOKS, "hook")
            if not problem and (names := misspelt_hooks(target)):
                problem = f"has {names[0]}(), which is no hook and would never be called. {suggest(names[0], HOOKS)}"
        elif group == "update_rule":
            problem = _hooks_problem(target, methods_of(UpdateRule), "update(), roll_out(), forward() or evaluate()")
        if problem:
            raise SettingError(f"{component.key}._target_", f"{component.path} {problem}")

    def _refuse_forgotten_default(self, origins: Mapping[str, str]) -> None:
        """A script's criterion is meant to take the default loss's place, and under a new name it would join it."""
        default = self.get("losses.cross_entropy")
        if default is None or len(default.spec) > 1 or f"{default.key}._target_" in origins:
            return
        for loss in self.group("losses").values():
            if is_torch_loss(loss.target) and not loss.options.keys() & {"output_key", "target_key", "for_task"}:
                remedy = "Set losses.cross_entropy=null or, for their sum, losses.cross_entropy.weight=1."
                raise SettingError(loss.key, f"would be added to the default loss, cross_entropy.\n{remedy}")

    def _refuse_class_loss_for_generation(self) -> None:
        target, default = self["model"].target, self.get("losses.cross_entropy")
        if default and getattr(target, "generates", False):
            raise SettingError("model", "it generates text, but the loss is for classes. Add objective=language_model.")

    def _refuse_missing_rewards(self) -> None:
        needing = [key for key, part in self._components.items() if getattr(part.target, "needs_rewards", False)]
        if needing and not self.group("rewards") and self.config.settings.run_type != "predict":
            remedy = "Add one, as with rewards=exact_match, or your own with rewards.NAME._target_=MODULE.FUNCTION."
            raise SettingError("rewards", f"is empty, and {needing[0]} needs a reward. {remedy}")

    def _lora_options(self) -> dict[str, Any] | None:
        """Return those of the model or, if only parts of it have adapters, of the first such part."""
        given = {part.key: lora_options(part.options.get("lora")) for part in self["model"].with_nested()}
        adapted = {key: options for key, options in given.items() if options is not None}
        if inner := [key for key in adapted if any(key.startswith(f"{outer}.") for outer in adapted)]:
            raise SettingError(f"{inner[0]}.lora", "lies within a part that has lora already. Set one of them to null.")
        return next(iter(adapted.values()), None)

    def _ask_backend(self, training: Training | None) -> None:
        backend = self["backend"].build({"world_size": 1})
        if not isinstance(backend, Backend):
            problem = f"{self['backend'].path} must give a subclass of framework.distributed.Backend."
            raise SettingError("backend._target_", problem)
        self._check_quantized(backend)
        if training:
            targets = {key: component.target for key, component in self._components.items()}
            if unsupported := next(iter(backend.unsupported_settings(training, targets)), None):
                raise SettingError(*unsupported)

    def _check_quantized(self, backend: Backend) -> None:
        parts = self["model"].with_nested()
        adapted = tuple(f"{part.key}." for part in parts if lora_options(part.options.get("lora")) is not None)
        for part in parts:
            if getattr(part.target, "accepts_lora", False) and part.argument("quantize"):
                key = f"{part.key}.quantize"
                if not key.startswith(adapted):
                    raise SettingError(key, f"weights in four bits cannot be trained. Set {part.key}.lora=true.")
                if not backend.holds_quantized:
                    name = type(backend).__name__.lower()
                    raise SettingError(key, f"backend={name} cannot hold weights in four bits. Use backend=ddp.")
                require("bitsandbytes")

    def _numbers(self, key: str, values: dict[str, Any], whole: bool = False) -> dict[str, Any]:
        flat = run_hash.flatten(values)
        for name, value in flat.items():
            if type(value) not in ((int,) if whole else (int, float)) or value < 0:
                kind = "a whole number" if whole else "a number"
                raise SettingError(f"{key}.{name}", f"should be {kind} that is not negative, not {value!r}.")
        return flat


def _hooks_problem(target: type, hooks: tuple[str, ...], what: str) -> str | None:
    if hasattr(target, "state_dict") != hasattr(target, "load_state_dict"):
        return "needs both state_dict() and load_state_dict(state), or it would not resume."
    if not any(implements(target, hook) for hook in hooks):
        own = [name for name in vars(target) if not name.startswith("_")]
        return f"has no {what}, so it would never be called. {suggest(own[0] if own else '', hooks)}"
    return None


@contextmanager
def experiment_scope(config: Config) -> Iterator[None]:
    """Make the config's relative paths and project modules mean what they should, until the block ends."""
    work_dir = str(config.settings.env.work_dir)
    is_far_away = config.project_copies is not None and not os.path.isdir(work_dir)
    with (
        chdir("." if is_far_away else work_dir),
        projects.importable(config.user_projects),
        restoring_process_state(),
        without_telemetry(),
        locating_settings(config.origins),
    ):
        yield
