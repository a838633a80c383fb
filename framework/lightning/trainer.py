"""What a module finds under `self.trainer` and `self.logger`."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

from framework.errors import SettingError, suggest
from framework.utils.files import RunFolder


class MissingAttribute(SettingError, AttributeError):
    """It is an AttributeError too, so that a module may ask with `hasattr`."""


class _Part(SimpleNamespace):
    """A part of the trainer, which names what it lacks as the trainer does."""

    def __getattr__(self, name: str) -> Any:
        raise MissingAttribute("model", f"Lockstep has no self.trainer.{vars(self).get('_name')}.{name}.")


class Trainer:
    """It describes one process, since the module sees whole batches and whole splits on any number of workers."""

    world_size = num_devices = num_nodes = accumulate_grad_batches = 1
    sanity_checking = fast_dev_run = barebones = should_stop = is_last_batch = False
    progress_bar_callback = None
    current_epoch = global_step = global_rank = local_rank = 0
    max_epochs = max_steps = -1
    gradient_clip_val: float | None = None
    loop = ""  # The one that is running: "train", "val", "test" or "predict".
    run_type, precision = "train", "32-true"
    datamodule: Any = None
    lightning_module: Any = None
    logger: Any = None
    default_root_dir = log_dir = "."

    def __init__(self) -> None:
        self.optimizers: list[Any] = []
        self.lr_scheduler_configs: list[Any] = []
        self.callback_metrics: dict[str, Any] = {}
        self.logged_metrics = self.callback_metrics
        self.callbacks: list[Any] = []  # Lightning's own kind, of which a run has none.
        alone = dict.fromkeys(("all_gather", "reduce", "barrier"), _unchanged)
        self.strategy = _Part(_name="strategy", _lightning_optimizers=self.optimizers, **alone)
        self.count_batches: Callable[[], float] = lambda: math.inf
        self.find_loader: Callable[[str], Any] = _no_loader
        self.on_log: Callable[..., None] = _unchanged

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the module, or of the data module in a loader's process, takes nothing of the run along."""
        return {}

    def __getattr__(self, name: str) -> Any:
        known = [own for own in dir(self) if not own.startswith("_")]
        raise MissingAttribute("model", f"Lockstep has no self.trainer.{name}. {suggest(name, known)}")

    def log(self, *arguments: Any, **options: Any) -> None:
        """Takes the place of the module's `log`."""
        vars(self).get("on_log", _unchanged)(*arguments, **options)

    @property
    def num_training_batches(self) -> float:
        return self.count_batches()

    @property
    def estimated_stepping_batches(self) -> float:
        by_epochs = self.max_epochs * self.count_batches() if self.max_epochs > 0 else math.inf
        if (updates := min(by_epochs, self.max_steps if self.max_steps > 0 else math.inf)) == math.inf:
            problem = "is needed for self.trainer.estimated_stepping_batches, since the training data has no length."
            raise SettingError("training.max_updates", problem)
        return updates

    @property
    def state(self) -> Any:
        """Lightning's enums are equal to these strings."""
        function = self.loop if self.loop in ("test", "predict") else self.run_type
        function = {"train": "fit", "val": "validate"}.get(function, function)
        return _Part(_name="state", fn=function, stage={"val": "validate", "": None}.get(self.loop, self.loop))

    def _batches_of(self, split: str) -> list[float]:
        if self.find_loader is _no_loader:
            raise SettingError(
                "model", f"self.trainer.num_{split}_batches needs a {split}_dataloader(), not a dataset."
            )
        if (loader := self.find_loader(split)) is None:
            return []
        return [len(loader) if hasattr(loader.dataset, "__len__") else math.inf]

    num_val_batches = property(lambda self: self._batches_of("val"))
    num_test_batches = property(lambda self: self._batches_of("test"))
    is_global_zero = property(lambda self: self.global_rank == 0)
    model = property(lambda self: self.lightning_module)
    loggers = property(lambda self: [self.logger])
    training = property(lambda self: self.loop == "train")
    validating = property(lambda self: self.loop == "val")
    testing = property(lambda self: self.loop == "test")
    predicting = property(lambda self: self.loop == "predict")
    evaluating = property(lambda self: self.loop in ("val", "test"))
    train_dataloader = property(lambda self: self.find_loader("train"))
    val_dataloaders = property(lambda self: self.find_loader("val"))
    test_dataloaders = property(lambda self: self.find_loader("test"))


class Logger:
    """Like Lightning's TensorBoardLogger, it gives rank 0 a SummaryWriter, and the others one that writes nothing."""

    name, version = "lockstep", ""

    def __init__(self, folder: Path, rank: int) -> None:
        self.log_dir = self.save_dir = str(folder)
        # A run has claimed its folder by now. `inspect` and `find-lr` have not, and must leave nothing there.
        self._has_folder = folder.exists()
        self.writes = self._has_folder and rank == 0
        self._events = RunFolder(folder).tensorboard / (f"module-{rank}" if rank else "module")
        self._writer: Any = None

    def __getattr__(self, name: str) -> Any:
        problem = "It has log_metrics(), log_dir, and TensorBoard's writer as `experiment`."
        raise MissingAttribute("model", f"Lockstep has no self.logger.{name}. {problem}")

    @property
    def experiment(self) -> Any:
        if not self.writes:
            return _NoWriter()
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = type("SummaryWriter", (SummaryWriter,), {"__getattr__": _refuse})(str(self._events))
        return self._writer

    @contextmanager
    def for_own_batch(self) -> Iterator[None]:
        """Any rank writes during a step of an evaluation, since no other rank sees that batch."""
        writes, self.writes = self.writes, self._has_folder
        try:
            yield
        finally:
            self.writes = writes

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            self.experiment.add_scalar(name, value, step)

    def log_hyperparams(self, params: Any, metrics: Any = None) -> None:
        self.experiment.add_text("hyperparameters", str(params))

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


class _NoWriter:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        is_known = name.startswith("add_") or name in ("flush", "close", "get_logdir", "log_dir")
        return _unchanged if is_known else _refuse(self, name)


def _refuse(writer: Any, name: str) -> NoReturn:
    problem = "It is TensorBoard's SummaryWriter. Give numbers to self.log(), which reaches every logger."
    raise MissingAttribute("model", f"Lockstep has no self.logger.experiment.{name}. {problem}")


def _no_loader(split: str) -> None:
    return None


def _unchanged(value: Any = None, *arguments: Any, **options: Any) -> Any:
    return value
