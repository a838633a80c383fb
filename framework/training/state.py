"""All that a run needs to go on exactly where it stopped."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from framework.checkpoint.format import Keys, SavedState, dtype_of, on_host, put_on, shape_of
from framework.checkpoint.rule_state import restore_rule, rule_state
from framework.checkpoint.weights import fit_buffers, load_into
from framework.config.migration import upgraded_state
from framework.config.schema import Training
from framework.data.loading.loaders import Position
from framework.errors import ConfigError, abridge
from framework.optim.optimizers import Optimizers
from framework.step.logged import logged_means, with_logged
from framework.step.loss_log import LossLog, LossTotals
from framework.step.train_module import TrainModule
from framework.training.attributes import Attributes
from framework.training.callbacks.base import Callbacks
from framework.training.early_stop import Best, EarlyStopping
from framework.training.switches import Switches

_EPOCH_HOOKS = ("on_epoch_start", "on_epoch_end")


@dataclass
class Progress:
    update: int = 0
    epoch: int = 0
    batch_in_epoch: int = 0
    evaluation_due: bool = False  # Still true in a checkpoint that was saved in the middle of that evaluation.
    evaluated_at: int | None = None
    stop_requested: bool = False

    @property
    def position(self) -> Position:
        return Position(self.epoch, self.batch_in_epoch)

    @property
    def last_epoch(self) -> int:
        """The epoch of the last update."""
        return self.epoch - 1 if self.update and not self.batch_in_epoch else self.epoch

    def advance(self, ends_epoch: bool) -> None:
        self.update += 1
        self.epoch, self.batch_in_epoch = (self.epoch + 1, 0) if ends_epoch else (self.epoch, self.batch_in_epoch + 1)


@dataclass
class TrainingState:
    train_module: TrainModule
    optimizers: Optimizers
    callbacks: Callbacks
    early_stopping: EarlyStopping
    losses: LossLog
    # What the saved position and a callback's stop are good for: they are compared on a resume.
    batch_size: int
    stream_world_size: int | None
    settings_digest: str
    data_facts: dict[str, Any]  # The number of training samples, and the dataset's info.
    rule_spec: dict[str, Any] | None
    progress: Progress = field(default_factory=Progress)
    last_rates: dict[str, float] = field(default_factory=dict)  # The log shows the last update's rates.
    last_norms: dict[str, float] = field(default_factory=dict)  # They are kept if that update ends a line.
    # Only a rescued checkpoint has these: whether `on_epoch_start` has run for the next update, and log lines.
    epoch_begun: bool = False
    unlogged_rows: list[tuple[str, dict[str, Any]]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._switches = Switches(self.train_module)
        self.attributes = Attributes(self.train_module.model)

    def limit_reached(self, settings: Training) -> str | None:
        """What ends the run here, if anything does."""
        progress = self.progress
        limits = {
            "a callback": progress.stop_requested,
            "early stopping": self.early_stopping.exhausted,
            "training.max_updates": settings.max_updates and progress.update >= settings.max_updates,
            "training.max_epochs": settings.max_epochs and progress.epoch >= settings.max_epochs,
        }
        return next((name for name, is_reached in limits.items() if is_reached), None)

    def training_values(self, window: LossTotals) -> dict[str, Any]:
        """A training line, but for what callbacks have logged."""
        ours = window.means(self.train_module.loss_weights) | self.last_rates | self.last_norms
        return with_logged(ours, logged_means(window.sums))

    def state_dict(self) -> dict[str, Any]:
        weights = self.train_module.state_dict()
        stand_ins = {f"model.{name}": tensor for name, tensor in self.callbacks.evaluation_weights().items()}
        own = {
            "update_rule": rule_state(self.train_module.rule, self.rule_spec),
            "callbacks": self.callbacks.state_dict(),
        }
        is_on_device = self.callbacks.state.device.type != "cpu"
        return {
            "weights": weights,
            **own,
            "on_host": {name: on_host(part) for name, part in own.items() if is_on_device},
            **self.optimizers.state_dict(),
            "switches": self._switches.state_dict(),
            "attributes": self.attributes.state_dict(),
            "rates": self.last_rates,
            "gradient_norms": self.last_norms,
            "logged": self.callbacks.logged.window.sums,
            "evaluated": {**weights, **stand_ins},  # The same tensors again, which are stored once.
            "progress": asdict(self.progress),
            "best": asdict(self.early_stopping.best),
            "watched": self.early_stopping.settings.metric,
            "window": asdict(self.losses.window),
            "batch_size": self.batch_size,
            "stream_world_size": self.stream_world_size,
            "settings_digest": self.settings_digest,
            "data_facts": self.data_facts,
        }

    def restore(self, checkpoint: Path, forced: bool, updates_per_epoch: int | None) -> None:
        saved = SavedState(checkpoint, trusted=True)
        metadata = upgraded_state(saved.metadata, self.data_facts)
        self._check_stream(metadata["stream_world_size"])
        if not forced:
            self._check_data(metadata["data_facts"])
        for key in ("classes", "words", "characters", "table_columns"):
            if metadata["data_facts"].get(key) != self.data_facts.get(key) and forced:
                raise ConfigError(
                    f"The dataset's {key} have changed, and the weights still stand for the earlier ones.\n"
                    f"Fine-tune them in another env.save_dir, with checkpoint.init_from={checkpoint.parents[1]}."
                )
        shapes = {name: shape_of(value) for name, value in metadata["weights"].items()}
        fit_buffers(self.train_module, shapes, lambda name: dtype_of(metadata["weights"][name]), any_shape=not forced)
        own = self.train_module.state_dict()

        def template(keys: Keys) -> Tensor | None:
            """State that is filed under a parameter's name, as an optimizer's is, is sharded like that parameter."""
            found = (own.get(name) for key in reversed(keys) for name in (key, f"model.{key}"))
            return next((tensor for tensor in found if isinstance(tensor, Tensor)), None)

        weights = {name: value for name, value in metadata["weights"].items() if not name.startswith("rule.")}
        of_rule = {name: value for name, value in own.items() if name.startswith("rule.")}
        self._load_weights(saved.read(weights, template) | of_rule, checkpoint)
        device = self.callbacks.state.device
        restore_rule(self.train_module.rule, self.rule_spec, saved, device)
        self.progress, self.last_rates = Progress(**metadata["progress"]), metadata["rates"]
        optimizers = {key: metadata[key] for key in ("optimization", "optimizers") if key in metadata}
        self.optimizers.load_state_dict(saved.read(optimizers, template), self.progress.update, self.progress.epoch)
        # Other hooks run again at a resume, and set what they need.
        if self.rule_spec or any(map(self.callbacks.has, _EPOCH_HOOKS)):
            self._switches.load_state_dict(metadata["switches"])
        self.attributes.load_state_dict(saved.read(metadata["attributes"], lambda _: None))
        kept = metadata["on_host"].get("callbacks")
        self.callbacks.load_state_dict(put_on(device, saved.read(metadata["callbacks"], template), kept))
        self.losses.window = LossTotals(**metadata["window"])
        self.last_norms = metadata.get("gradient_norms", {})
        self.callbacks.logged.window = LossTotals(metadata.get("logged", {}))
        if rescued := metadata.get("rescued"):
            self.epoch_begun, self.unlogged_rows = rescued["epoch_begun"], rescued["rows"]
        if self.early_stopping.is_on and metadata["watched"] == self.early_stopping.settings.metric:
            self.early_stopping.best = Best(**metadata["best"])
        if metadata["settings_digest"] != self.settings_digest:
            self.progress.stop_requested = False  # The run has been extended or forced.
        if metadata["batch_size"] != self.batch_size:
            self.progress.batch_in_epoch = self.progress.batch_in_epoch * metadata["batch_size"] // self.batch_size
        if updates_per_epoch and self.progress.batch_in_epoch >= updates_per_epoch:  # Forced, onto less data.
            self.progress.epoch, self.progress.batch_in_epoch = self.progress.epoch + 1, 0

    def _load_weights(self, weights: Mapping[str, Any], checkpoint: Path) -> None:
        try:
            load_into(self.train_module, weights)
        except RuntimeError as error:
            problems = [line.strip()[:200] for line in str(error).splitlines()[1:]]
            raise ConfigError(
                f"{checkpoint} does not fit the model: {abridge(problems, 2)}\n"
                "Start a new run from a part of it, with checkpoint.init_from and checkpoint.init_mapping."
            ) from None

    def _check_data(self, saved: Mapping[str, Any]) -> None:
        now = self.data_facts
        if changed := [
            f"  {key}: was {saved[key]!r:.80}, is {now[key]!r:.80}"
            for key in now
            if now[key] != saved.get(key, now[key])
        ]:
            remedy = "checkpoint.resume=force goes on regardless; checkpoint.resume=false starts over."
            raise ConfigError("\n".join(["The data has changed since the checkpoint:", *changed[:5], remedy]))

    def _check_stream(self, saved: int | None) -> None:
        if saved and self.stream_world_size and saved != self.stream_world_size:
            raise ConfigError(
                f"The run was saved at world size {saved}, and an iterable dataset cannot go on at world size "
                f"{self.stream_world_size}.\nStart {saved} workers, or a new run with checkpoint.init_from."
            )
