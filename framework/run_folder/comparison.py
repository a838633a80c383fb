"""What differs between two runs, by their folders alone. No code is run, and no data is read."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import groupby, zip_longest
from typing import Any

from framework.config import recorded, run_hash
from framework.errors import ConfigError
from framework.run_folder import fingerprint
from framework.run_folder.public_settings import public_settings
from framework.run_folder.status import read_status
from framework.utils.files import RunFolder, read_json
from framework.utils.secrets import without_secrets

Difference = tuple[str, str, str]  # A name, and its value in each run.

_ABSENT = "-"
_WIDTH = 40


@dataclass(frozen=True)
class StoredRun:
    name: str
    folder: RunFolder
    record: dict[str, Any]
    status: dict[str, Any]

    @classmethod
    def read(cls, name: str, folder: RunFolder) -> "StoredRun":
        if not (record := recorded.read_record(folder)):
            raise ConfigError(f"{folder.root} is not a run folder: it has no run.json. Of a sweep, name two trials.")
        if not record.get("settings"):
            raise ConfigError(f"{folder.root} has not recorded its settings yet. Start it, or let it go on.")
        return cls(name, folder, record, read_status(folder))

    @property
    def deciding_settings(self) -> dict[str, Any]:
        """Give the settings that decide the result, with what each default and each `auto` was for this run."""
        values = run_hash.canonical(run_hash.plain_defaults()) | self.record["settings"] | self.record["filled"]
        return {key: value for key, value in values.items() if not run_hash.is_runtime_setting(key)}

    def of_starts(self, *names: str) -> dict[str, Any]:
        """These facts by dotted key. One that changed when the run was continued has each of its values in turn."""
        seen: dict[str, list[Any]] = {}
        for start in self.record["starts"]:
            for key, value in run_hash.flatten({name: start.get(name) for name in names}).items():
                if value is not None:
                    seen.setdefault(key, []).append(value)
        turns = {key: [value for value, _ in groupby(values)] for key, values in seen.items()}
        return {key: own[0] if len(own) == 1 else ", then ".join(map(str, own)) for key, own in turns.items()}


def differing_settings(first: StoredRun, second: StoredRun) -> list[Difference]:
    ours, theirs = first.deciding_settings, second.deciding_settings
    replaced = tuple(
        key.removesuffix("_target_")
        for key in {*ours, *theirs}
        if key.endswith("._target_") and ours.get(key) != theirs.get(key)
    )
    # Another class has other arguments, which would bury the one real difference.
    keys = [
        key
        for key in {*ours, *theirs}
        if key.endswith("._target_") or not key.startswith(replaced) or (key in ours and key in theirs)
    ]
    return _rows(ours, theirs, keys, _secret_keys(first, second))


def differing_code(first: StoredRun, second: StoredRun) -> list[Difference]:
    """The checksums of each project's files, the state of its repository, and Lockstep's own source."""
    files = _rows(first.record["code"], second.record["code"])
    ours, theirs = first.of_starts("git", "lockstep_source"), second.of_starts("git", "lockstep_source")
    return files + _rows(ours, theirs, ours.keys() & theirs.keys())


def differing_data(first: StoredRun, second: StoredRun) -> tuple[list[Difference], list[str]]:
    """What the dataset told the model and which weights it began with; and sentences on the files."""
    ours, theirs = (run_hash.flatten(run.record.get("info") or {}) for run in (first, second))
    rows = _rows(ours, theirs, ours.keys() & theirs.keys())
    ours, theirs = first.of_starts("pretrained", "init_from"), second.of_starts("pretrained", "init_from")
    rows += _rows(ours, theirs, ours.keys() & theirs.keys())
    before, now = read_json(first.folder.fingerprint), read_json(second.folder.fingerprint)
    if not before or not now:
        return rows, [f"{(second if before else first).name} has no record of its data's content to compare."]
    return rows, [
        f"From {first.name} to {second.name}: {change}." for change in fingerprint.changes_between(before, now)
    ]


def differing_versions(first: StoredRun, second: StoredRun) -> list[Difference]:
    ours, theirs = (
        {"release": run.record.get("release")}
        | {key.removeprefix("packages."): value for key, value in run.of_starts("python", "packages").items()}
        for run in (first, second)
    )
    # A package that only one machine had is seldom one that the run used.
    return _rows(ours, theirs, ours.keys() & theirs.keys())


def differing_setup(first: StoredRun, second: StoredRun) -> list[Difference]:
    """The machines, and the settings that only say how to run."""
    ours, theirs = (
        {key: value for key, value in public_settings(run.folder).items() if run_hash.is_runtime_setting(key)}
        | run.of_starts("world_size", "hardware", "threads")
        | {"starts": len(run.record["starts"])}
        for run in (first, second)
    )
    return _rows(ours, theirs, (ours.keys() & theirs.keys()) - {"env.save_dir"}, _secret_keys(first, second))


def _secret_keys(*runs: StoredRun) -> set[str]:
    """What one run knew for a secret is hidden in the other too."""
    return {key for run in runs for key in run.record.get("secrets", ())}


def _rows(
    ours: Mapping[str, Any],
    theirs: Mapping[str, Any],
    keys: Collection[str] | None = None,
    secret: Collection[str] = (),
) -> list[Difference]:
    rows = []
    for key in sorted({*ours, *theirs} if keys is None else keys):
        if ours.get(key) != theirs.get(key):
            rows.append((key, *_shortened(_text(ours, key, secret), _text(theirs, key, secret))))
    return rows


def _text(values: Mapping[str, Any], key: str, secret: Collection[str]) -> str:
    value = without_secrets({key: values[key]}, secret)[key] if key in values else _ABSENT
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _shortened(first: str, second: str) -> tuple[str, str]:
    """Cut two long texts down to the place at which they begin to differ."""
    if max(len(first), len(second)) <= 2 * _WIDTH:
        return first, second
    alike = next((place for place, (own, other) in enumerate(zip_longest(first, second)) if own != other), 0)
    start = max(0, alike - _WIDTH // 2)

    def part(text: str) -> str:
        return ("..." if start else "") + text[start : start + _WIDTH] + ("..." if text[start + _WIDTH :] else "")

    return part(first), part(second)
