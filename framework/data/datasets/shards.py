"""Data that is too large for one file: WebDataset tars, Parquet and JSONL, on a disk or behind URLs."""

import json
import os
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from framework.config.run_hash import full_digest
from framework.config.tree import as_list
from framework.data.annotations.named_columns import NamedColumns
from framework.data.annotations.rows import Source
from framework.data.builder import SPLITS, Fraction
from framework.data.patterns import taken_in
from framework.data.remote import copies
from framework.data.remote.servers import Remote
from framework.data.remote.urls import identity, joined, refuse_lookalikes, shown, with_access_of
from framework.data.shards.cache import ShardCache
from framework.data.shards.index import Indexer
from framework.data.shards.listing import format_of, identity_of, is_compressed, list_shards, places_of
from framework.data.shards.order import ShardOrder
from framework.data.shards.samples import ShardSamples
from framework.data.shards.store import ShardStore
from framework.errors import DataError, SettingError, abridge
from framework.run_folder.fingerprint import Summed
from framework.utils.console import number
from framework.utils.files import is_url, write_text

Names = str | list[str]


@dataclass(kw_only=True, eq=False)
class Shards(NamedColumns):
    """Reads a split from many files: WebDataset tars, Parquet, JSONL or CSV, on a disk or behind URLs.

    An index holds every sample's id, text and labels. Images and sounds are read from the shards as they are needed.

    Args:
        train: The training shards: a file, a folder, a pattern such as `train-{000..127}.tar`, or a list of those.
        val: The validation shards.
        test: The test shards.
        root: The folder or URL from which relative paths start.
        images: The folder from which the paths of images start.
        audio: The folder from which the paths of sounds start.
        val_fraction: The share of the training samples that is held out for validation, if no validation split is
            given.
        test_fraction: The share of the training samples that is held out for testing, if no other split is given.
        shuffle_buffer: About how many samples are shuffled together.
        shards_at_once: How many shards are read side by side.
        shard_cache_gb: The most that is kept of remote shards. Lockstep fills it in from `env.shard_cache_gb`.
    """

    train: Names
    val: Names | None = None
    test: Names | None = None
    root: str = "."
    images: str | None = None
    audio: str | None = None
    val_fraction: Fraction = 0.0
    test_fraction: Fraction = 0.0
    shuffle_buffer: PositiveInt = 5000
    shards_at_once: PositiveInt = 8
    shard_cache_gb: PositiveFloat = 50.0

    def prepare_data(self) -> None:
        refuse_lookalikes(place for split in SPLITS for place in self._places(split))
        needed = {split if self._names(split) else "train" for split in self.needed_splits}
        # Which shards are trained on depends on those that the other splits name.
        for split in filter(self._names, SPLITS) if "train" in needed else needed:
            found = list_shards(self._places(split), f"dataset.{split}")
            write_text(self._listing(split), json.dumps([[n, shown(shard.url), *shard[1:]] for n, shard in found]))
        super().prepare_data()
        for split in self._tables:
            self._refuse_unclear_paths(split, "image", "images")
            self._refuse_unclear_paths(split, "audio", "audio")
        if self.run_type == "train":
            self._refuse_small_cache()

    def sources(self) -> dict[str, Source]:
        return {split: self._source(split) for split in SPLITS if self._names(split)}

    def data_files(self) -> list[Any]:
        named = [entry for entry in super().data_files() if entry.names]
        return named + [
            Summed(shown(shard.url), f"{rows}:{checksum:08x}")
            for name, table in self._tables.items()
            for shard, (rows, _, checksum) in zip(self._shards(name), table.layout.shards, strict=True)
        ]

    def reading_notes(self) -> list[str]:
        counts = ", ".join(f"{name} {len(table.layout.shards):,}" for name, table in self._tables.items())
        note = f"Shards: {counts}."
        if "train" in self._tables and (count := len(self._listed("train")) - len(self._training_shards)):
            note += f" dataset.train matches {count:,} more, which are left to dataset.val and dataset.test."
        return [note, *super().reading_notes()]

    def _samples(self, split: str, *arguments: Any) -> ShardSamples:
        rows = arguments[0]
        starts = np.searchsorted(rows.rows, np.cumsum([0, *(count for count, _, _ in rows.table.layout.shards)]))
        order = ShardOrder(starts, self.shuffle_buffer, self.shards_at_once)
        return ShardSamples(*arguments, store=self._store(self._shards(self._source_split(split))), shard_order=order)

    def _is_training_data(self, source_split: str) -> bool:
        if "train" not in self._tables:  # Then its shards have not been listed.
            return self._places(source_split) == self._places("train")
        return set(map(identity_of, self._listed(source_split))) == set(map(identity_of, self._listed("train")))

    def _names(self, split: str) -> list[str]:
        return as_list(getattr(self, split))

    def _places(self, split: str) -> list[str]:
        return places_of(self.root, self._names(split), f"dataset.{split}")

    def _listing(self, split: str) -> Path:
        """The preparing rank lists the shards, so that all ranks have the same, and the server is asked once."""
        places = [joined(self.root, name) for name in self._names(split)]
        about = [identity(place) if is_url(place) else os.path.abspath(place) for place in places]
        return self._cache.folder / f"{full_digest(about)[:24]}.listing.json"

    def _listed(self, split: str) -> list[Remote]:
        """Others can read the listing, so each rank takes logins and signatures from its own config."""
        if not self._listing(split).exists():
            raise DataError(
                f"dataset.{split} was not prepared in {self._cache.folder}. If nodes do not share env.data_dir, set "
                "distributed.prepare_on=node."
            )
        places, listing = self._places(split), json.loads(self._listing(split).read_bytes())
        return [Remote(with_access_of(places[number], url), size, version) for number, url, size, version in listing]

    def _shards(self, split: str) -> list[Remote]:
        return self._training_shards if split == "train" else self._listed(split)

    @cached_property
    def _training_shards(self) -> list[Remote]:
        listed = self._listed("train")
        own = list(map(identity_of, listed))
        held_out = {name: list(map(identity_of, self._listed(name))) for name in ("val", "test") if self._names(name)}
        taken = taken_in(own, held_out)
        return [shard for shard, name in zip(listed, own, strict=True) if name not in taken]

    def _source(self, split: str) -> Source:
        is_needed = split in self.needed_splits or (split == "train" and not all(map(self._names, self.needed_splits)))
        shards = self._shards(split) if is_needed else []
        inputs = [*self.required_inputs, "image", "audio"] if self.reads_all else [*self.required_inputs]
        indexer = Indexer(shards, self._shard_cache, self._store(shards), self._columns(), inputs)
        beside = copies.local_path(self.data_dir, shards[0].url).parent if shards else Path()
        images, audio = (
            copies.local_path(self.data_dir, self.root, own) if own else beside for own in (self.images, self.audio)
        )
        options = self._options | {"shards": full_digest([[identity_of(shard), *shard[1:]] for shard in shards])}
        name = abridge((shown(joined(self.root, name)) for name in self._names(split)), 2)
        return Source(name, indexer.rows, [], images, beside, options, audio)

    def _store(self, shards: list[Remote]) -> ShardStore:
        return ShardStore(shards, self._shard_cache, 3 * self.shuffle_buffer, 4 * self.shards_at_once)

    @cached_property
    def _shard_cache(self) -> ShardCache:
        return ShardCache(Path(self.data_dir) / "shards", int(self.shard_cache_gb * 1e9))

    def _refuse_unclear_paths(self, split: str, role: str, key: str) -> None:
        """Paths start from the first shard's folder. A shard in another folder may mean the files beside itself."""
        table, first = self._tables[split], self._sources[split].folders[role]
        if getattr(self, key) or role not in self._inputs or not table.has(role):
            return
        starts = np.cumsum([0, *(rows for rows, _, _ in table.layout.shards)]).tolist()
        for shard, (start, end) in zip(self._shards(split), pairwise(starts), strict=True):
            if start == end or not (name := table.cell(role, start)):
                continue
            own = copies.local_path(self.data_dir, shard.url).parent / name
            if os.path.realpath(own) != os.path.realpath(first / name) and (is_url(shard.url) or own.exists()):
                raise SettingError(
                    f"dataset.{key}",
                    f"is not set, and {shown(shard.url)} names {name}, which may lie beside it or beside the first "
                    "shard.\nSet it to the one folder that all paths start from.",
                )

    def _refuse_small_cache(self) -> None:
        """A shard that can only be fetched whole would be fetched again for every sample."""
        table = self._tables["train"]
        whole = [
            size
            for shard, (_, size, _) in zip(self._shards("train"), table.layout.shards, strict=True)
            if is_compressed(shard.url) or (is_url(shard.url) and format_of(shard.url) == "parquet")
        ]
        at_once = 2 * max(self.shards_at_once, self.shuffle_buffer * len(whole) // len(table) + 1)
        needed = sum(sorted(whole)[-at_once:]) / 1e9
        if needed > self.shard_cache_gb and (table.has("image_stored") or table.has("audio_stored")):
            problem = f"the shards that are read at once take up to {number(needed, 2)} GB."
            raise SettingError(
                "env.shard_cache_gb", f"{problem} Raise it, or lower dataset.shards_at_once and shuffle_buffer."
            )
