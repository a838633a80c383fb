"""Several datasets as one, with each batch from a single task."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from pydantic import PositiveFloat
from torch.utils.data import Dataset

from framework.data.builder import DatasetBuilder, declared_files
from framework.data.checks.shares import MOST_OVERLAP
from framework.data.loading.mixture_sampler import Sampling
from framework.data.loading.streams import is_stream
from framework.data.loading.tasks import Tasks
from framework.errors import ConfigError, SettingError

_ONE_FOR_ALL = ("words", "vocab_size", "pad_id")  # The tasks share a text encoder.


class Mixture(DatasetBuilder):
    """Trains on several datasets. Each batch comes from one of them, whose name is the batch's `task`.

    `info()` has each dataset's own values under `tasks`, and those that all have alike at the top.

    Args:
        datasets: The datasets by name, each with a `_target_`.
        sampling: How the datasets share the updates of an epoch.
        weights: The share of each dataset, under `sampling=weighted`.
    """

    def __init__(
        self,
        datasets: dict[str, DatasetBuilder],
        sampling: Sampling = "proportional",
        weights: dict[str, PositiveFloat] | None = None,
    ) -> None:
        if not datasets or not all(isinstance(item, DatasetBuilder) for item in datasets.values()):
            raise ValueError("datasets must give each task's name a dataset with a _target_.")
        if any(isinstance(item, Mixture) for item in datasets.values()):
            raise ValueError("a mixture cannot hold another. List all its datasets in one.")
        if any(getattr(item, "has_own_collate", False) for item in datasets.values()):
            raise ValueError("a task cannot have keys or a collate_fn. Make it a DatasetBuilder whose items are dicts.")
        if (weights or {}).keys() != (datasets.keys() if sampling == "weighted" else set()):
            raise ValueError(f"weights go with sampling=weighted, which needs one for each of {', '.join(datasets)}.")
        self._members, self._sampling, self._weights = datasets, sampling, weights
        self._is_ready = False

    def prepare_data(self) -> None:
        for member in self._members.values():
            member.needed_splits, member.run_type = self.needed_splits, self.run_type
            member.prepare_data()

    def load(self, split: str) -> Dataset[dict[str, Any]]:
        self._get_ready()
        parts: dict[str, Any] = {name: member.load(split) for name, member in self._members.items()}
        for name, part in parts.items():
            if part is not None and is_stream(part):
                raise ConfigError(f"dataset.datasets.{name}: is a stream, and a mixture needs datasets with indices.")
        present = {name: part for name, part in parts.items() if part is not None and len(part)}
        return Tasks(present, self._sampling, self._weights)

    def collate(self, items: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
        task = items[0]["task"]
        return {**self._members[task].collate(items), "task": task}

    def processors(self) -> dict[str, Any]:
        return {name: member.processors() for name, member in self._members.items()}

    def make_task(self, info: dict[str, Any]) -> dict[str, Any]:
        infos = info.get("tasks", {})
        return {name: member.make_task(infos.get(name, {})) for name, member in self._members.items()}

    def data_files(self) -> list[Any]:
        return [entry for member in self._members.values() for entry in declared_files(member)]

    def split_shares(self) -> dict[str, dict[str, float]]:
        shares: dict[str, dict[str, float]] = {}
        for task, member in self._members.items():
            try:
                found = member.split_shares()
            except SettingError as error:
                key = error.key.replace("dataset", f"dataset.datasets.{task}", 1)
                raise SettingError(key, error.message) from None
            for split, own in found.items():
                shares.setdefault(split, {}).update({f"{name}/{task}": share for name, share in own.items()})
        for split, task, share in self._shares_of_other_tasks() if self.run_type == "train" else ():
            own, name = shares.setdefault(split, {}), f"overlap_share/{task}"
            own[name] = max(share, own.get(name, 0))
        return shares

    def reading_notes(self) -> list[str]:
        return [f"{name}: {note}" for name, member in self._members.items() for note in member.reading_notes()]

    def sample_as_text(self, batch: Mapping[str, Any]) -> list[tuple[str, str]]:
        return self._members[batch["task"]].sample_as_text(batch)

    def info(self) -> dict[str, Any]:
        tasks = {name: dict(member.info()) for name, member in self._members.items()}
        values: dict[str, list[Any]] = {}
        for info in tasks.values():
            for name, value in info.items():
                values.setdefault(name, []).append(value)
            info.pop("words", None)
        alike = {name: found[0] for name, found in values.items() if all(value == found[0] for value in found)}
        if any(name in values and name not in alike for name in _ONE_FOR_ALL):
            raise ConfigError("dataset.datasets: they split text in different ways. Give them one text_processor.")
        # Classes that only some tasks have must not be offered to the others.
        shared = {name: value for name, value in alike.items() if len(values[name]) == len(tasks) or name != "classes"}
        return shared | {"tasks": tasks}

    def _shares_of_other_tasks(self) -> Iterator[tuple[str, str, float]]:
        """Each task holds out images by itself, so another may train on them. Too large a share is refused."""
        tasks: dict[str, Any] = {name: item for name, item in self._members.items() if hasattr(item, "image_files")}
        trained = {name: member.image_files("train") for name, member in tasks.items()}
        for (task, member), split in product(tasks.items(), ("val", "test")):
            held_out = member.image_files(split) if split in self.needed_splits else set()
            # The task itself answers for those that it trains on.
            by_task = {other: (held_out - trained[task]) & files for other, files in trained.items()}
            if not (shared := set().union(*by_task.values())):
                continue
            share, other = len(shared) / len(held_out), max(by_task, key=lambda name: len(by_task[name]))
            if share > MOST_OVERLAP and getattr(member, "check_overlap", True):
                raise SettingError(
                    f"dataset.datasets.{task}",
                    f"another task such as '{other}' trains on {share:.0%} of the images of its {split} split, as on "
                    f"{min(by_task[other])}.\nGive the tasks the same splits, in files or a split column. If new data "
                    "will have such known images too, set this task's check_overlap=false.",
                )
            yield split, task, share

    def _get_ready(self) -> None:
        """Give the tasks that make a vocabulary a shared one, from the texts of them all."""
        if self._is_ready:
            return
        self._is_ready = True
        for member in self._members.values():
            member.needed_splits, member.run_type = self.needed_splits, self.run_type
        learners: list[Any] = [member for member in self._members.values() if getattr(member, "lacks_words", False)]
        counts = sum((Counter(member.word_counts()) for member in learners), Counter[str]())
        for member in learners:
            member.text_processor.learn(counts)
