"""The DataLoaders of a data module, or of the model itself, as a dataset builder.

Lockstep takes each loader's dataset, batch size, order and `collate_fn`, and makes the batches itself.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader, Subset

from framework.config.resolved import Config
from framework.contracts import Batch
from framework.data.builder import DatasetBuilder
from framework.data.items import positional_inputs
from framework.data.loading.streams import is_stream
from framework.errors import SettingError
from framework.lightning.classes import STEPS, defines
from framework.lightning.settings import is_set
from framework.utils.console import log
from framework.utils.seeding import key, seed_all

_SAMPLERS = (
    "Lockstep orders the samples and shares them among the workers itself. Use shuffle=True, or set "
    "training.sampling=weighted for a WeightedRandomSampler's weights, or training.sampling=balanced."
)


@dataclass(frozen=True)
class CollatedBatch:
    """Keeps a batch of any type from the engine, which would read its entries and rebuild its containers."""

    value: Any


def as_collated(batch: Batch) -> Any:
    """The batch as a DataLoader would have given it."""
    if isinstance(batch.get(0), CollatedBatch):
        return batch[0].value
    inputs = positional_inputs(batch)
    return [*inputs, batch["targets"]] if inputs and "targets" in batch else inputs or dict(batch)


@dataclass(frozen=True)
class _Collate:
    function: Callable[..., Any]
    for_steps: bool
    moves_itself: bool

    def __call__(self, items: Sequence[Any]) -> Any:
        batch = self.function(list(items))
        is_pair = type(batch) is list and len(batch) == 2 and all(isinstance(own, Tensor) for own in batch)
        is_dict = type(batch) is dict and all(isinstance(name, str) for name in batch)
        if not self.for_steps or ((is_pair or is_dict) and not self.moves_itself):
            return batch
        return {0: CollatedBatch(batch), "targets": None}


class Loaders(DatasetBuilder):
    def __init__(self, config: Config, data_module: Any, module: Any, for_steps: bool) -> None:
        """Either object may be None. With `for_steps`, the batches go to the module's steps and not to `forward`."""
        self._config, self._module, self._for_steps = config, module, for_steps
        self._owners = [owner for owner in (data_module, module) if owner is not None]
        self._loaders: dict[str, DataLoader[Any] | None] = {}
        self.stages: list[str] = []  # These have been set up.

    def prepare_data(self) -> None:
        for owner in self._owners:
            owner.prepare_data()

    def load(self, split: str) -> Any:
        if (loader := self.loader(split)) is None:
            return None
        hooks = ("on_before_batch_transfer", "transfer_batch_to_device")
        moves_itself = any(defines(owner, hook) for owner in self._owners for hook in hooks)
        # Each loader has its own, and the engine takes `collate` after each `load`.
        self.collate = _Collate(loader.collate_fn, self._for_steps, moves_itself)  # type: ignore[method-assign]
        self.collate_may_reorder = loader.collate_fn is not data.default_collate
        return self._samples(split, loader)

    def info(self) -> dict[str, Any]:
        """A LightningModule keeps its own defaults."""
        classes = getattr(self._owners[0], "num_classes", None)
        return {"num_classes": classes} if type(classes) is int and not self._for_steps else {}

    def loader(self, split: str) -> DataLoader[Any] | None:
        if split not in self._loaders:
            self._loaders[split] = self._find(split)
        return self._loaders[split]

    def training_settings(self) -> dict[str, Any]:
        """What the training loader decides, for the keys that the config leaves open."""
        if "train" not in self.needed_splits or (loader := self.loader("train")) is None:
            return {}
        shuffles = not is_stream(loader.dataset) and type(loader.sampler) is not data.SequentialSampler
        values = {
            "training.batch_size": loader.batch_size,
            "training.sampling": "shuffle" if shuffles else "sequential",
            "training.drop_last": loader.drop_last,
        }
        return {name: value for name, value in values.items() if not is_set(self._config, name)}

    def reading_notes(self) -> list[str]:
        loader, size = self._loaders.get("train"), self._config.settings.training.batch_size
        notes = []
        if loader is not None and is_set(self._config, "training.batch_size") and loader.batch_size != size:
            notes.append(
                f"An update has the {size} samples of training.batch_size, not the loader's {loader.batch_size}."
            )
        if any(own is not None and own.worker_init_fn for own in self._loaders.values()):
            notes.append("The loader's worker_init_fn is not called: Lockstep seeds each sample itself.")
        return notes

    def set_up(self, stage: str) -> None:
        if stage not in self.stages:
            self.stages.append(stage)
            for owner in self._owners:
                set_up_stage(owner, stage, self._config.settings.training.seed)

    def _find(self, split: str) -> DataLoader[Any] | None:
        predicts = self.run_type == "predict" and split == self._config.settings.prediction.split
        kind = "predict" if predicts and split == "test" and self._owner_of("predict") else split
        if self._module is not None and (defines(self._module, "setup") or defines(self._module, "configure_model")):
            self.set_up("fit")  # The layers that training saved may be built for this stage alone.
        owner, step = self._owner_of(kind), STEPS[split]
        if self._for_steps and not predicts and (owner is None) == defines(self._module, step):
            given, lacking = (step, f"{kind}_dataloader") if owner is None else (f"{kind}_dataloader", step)
            log.info(f"{given}() is not called, since there is no {lacking}().")
            return None
        if owner is None:
            return None
        self.set_up("fit" if kind in ("train", "val") else kind)
        seed_all(key(self._config.settings.training.seed, "load"))
        return self._checked(getattr(owner, f"{kind}_dataloader")(), kind)

    def _owner_of(self, kind: str) -> Any:
        """A data module takes the place of all the model's loaders."""
        return self._owners[0] if defines(self._owners[0], f"{kind}_dataloader") else None

    def _checked(self, loader: Any, kind: str) -> DataLoader[Any] | None:
        if kind != "train" and isinstance(loader, list | tuple) and len(loader) <= 1:
            loader = loader[0] if loader else None
        if loader is None:
            return None
        if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
            problem = "Return one torch DataLoader; ConcatDataset joins several datasets."
            raise self._refusal(kind, f"gives a {type(loader).__name__}. {problem}")
        if loader.batch_sampler is None:
            raise self._refusal(kind, "has batch_size=None. Let its dataset give single samples, and set a batch size.")
        if loader.batch_size is None:
            raise self._refusal(kind, f"has the batch_sampler {type(loader.batch_sampler).__name__}.\n{_SAMPLERS}")
        return loader

    def _samples(self, split: str, loader: DataLoader[Any]) -> Any:
        dataset: Any = loader.dataset
        sampler: Any = loader.sampler
        if is_stream(dataset):
            return dataset
        sampling = self._config.settings.training.sampling if split == "train" else None
        is_shuffle = type(sampler) is data.RandomSampler and not sampler.replacement
        if type(sampler) is data.SubsetRandomSampler:
            dataset = Subset(dataset, [int(index) for index in sampler.indices])
        elif type(sampler) is data.WeightedRandomSampler and sampling in ("weighted", "balanced"):
            if not sampler.replacement or len(sampler) != len(dataset):
                remedy = (
                    f"Give it num_samples={len(dataset)} and replacement=True, which is how an epoch is drawn here."
                )
                raise self._refusal(split, f"has a WeightedRandomSampler that draws in another way. {remedy}")
            dataset = Subset(dataset, range(len(dataset)))
            dataset.weights = sampler.weights.numpy()
        elif not (is_shuffle or type(sampler) is data.SequentialSampler) or len(sampler) != len(dataset):
            raise self._refusal(split, f"has the sampler {type(sampler).__name__}.\n{_SAMPLERS}")
        if split != "train" and loader.drop_last and loader.batch_size:
            return Subset(dataset, range(len(dataset) - len(dataset) % loader.batch_size))
        return dataset

    def _refusal(self, kind: str, problem: str) -> SettingError:
        setting = "dataset" if self._config.settings.dataset else "model"
        return SettingError(setting, f"{kind}_dataloader() {problem}")


def set_up_stage(owner: Any, stage: str, seed: int) -> None:
    """Every stage has one random key, so that a `random_split` in `setup` falls the same way for each."""
    seed_all(key(seed, "load"))
    try:
        owner.setup(stage=stage)
    except AttributeError as error:
        if (rank := owner.trainer.global_rank) and error.obj is owner and defines(owner, "prepare_data"):
            problem = f"{type(owner).__name__} has no '{error.name}' on rank {rank}."
            raise SettingError(
                "dataset", f"{problem} prepare_data() runs on rank 0 alone: set it in setup()."
            ) from None
        raise
    if defines(owner, "configure_model"):
        owner.configure_model()
