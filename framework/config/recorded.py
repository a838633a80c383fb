"""A run's recorded settings, against those of a command.

Beside the `settings` that were asked for, run.json holds what Lockstep `filled` in: each default, and what each `auto`
became. A command that leaves such a key open again means the recorded value, whatever the default is by now.
"""

import re
from collections.abc import Mapping
from typing import Any

from framework.config import run_hash
from framework.config.default_arguments import components_in
from framework.config.migration import upgraded_record
from framework.config.resolved import Config
from framework.utils.files import RunFolder, read_json
from framework.utils.secrets import HIDDEN

AUTO = "auto"
_NOT_SET = "not set"


def read_record(folder: RunFolder) -> dict[str, Any]:
    """run.json in today's format, or an empty dict."""
    return upgraded_record(read_json(folder.record))


def filled_values(config: Config, record: Mapping[str, Any]) -> dict[str, Any]:
    """What to record as `filled`. A run's own config spells out what was filled in before, and that stays so."""
    asked, before = run_hash.hashed_settings(config.masked_settings), record.get("filled", {})
    return {
        key: value
        for key, value in _values_of(config).items()
        if key not in asked or key in config.settled or (key in before and before[key] == value)
    }


def recalled_values(record: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """The recorded value of each key that the config leaves open. A component of another class starts afresh."""
    before, now, defaults = _recorded_values(record), _values_of(config), run_hash.plain_defaults()
    targets = {key: spec["_target_"] for key, spec in components_in(config.settings.model_dump())}
    parents = {key.rsplit(".", depth)[0] for key in now for depth in range(1, key.count(".") + 1)}

    def keeps_its_component(key: str) -> bool:
        owner = key.rpartition(".")[0]
        target = f"{owner}._target_"
        if owner in targets:  # One inside a list has no recorded class of its own.
            return bool(before.get(target, targets[owner]) == targets[owner])
        # A processor that the dataset makes itself, by default.
        return target in record["filled"] and owner not in now and keeps_its_component(owner)

    def is_open(key: str) -> bool:
        if key in defaults:
            is_default = key not in config.origins and now.get(key) == run_hash.canonical(defaults[key])
            return is_default or now.get(key) == AUTO
        return now.get(key, AUTO) == AUTO and key not in parents and keeps_its_component(key)

    filled = record.get("filled", {})
    return {key: value for key, value in filled.items() if is_open(key) and now.get(key, _NOT_SET) != value}


def differences(record: Mapping[str, Any], config: Config) -> dict[str, tuple[Any, Any]]:
    """Key -> (the run's value, the config's), for each key on which they disagree."""
    before, now = _recorded_values(record), _values_of(config) | recalled_values(record, config)
    defaults = run_hash.canonical(run_hash.plain_defaults())
    pairs = {key: (before.get(key, defaults.get(key, _NOT_SET)), now.get(key, _NOT_SET)) for key in {*before, *now}}
    # The default arguments of a component that is gone are no difference of their own.
    gone = record.get("filled", {}).keys() - now.keys()
    # A record of format 1 holds the values of secret variables themselves.
    secret = config.secrets.keys() & record.get("secrets", ())
    same = gone | {key for key in secret if key in before and _fits(before[key], config.secrets[key].masked)}
    return {key: pair for key, pair in sorted(pairs.items()) if pair[0] != pair[1] and key not in same}


def _fits(value: Any, masked: str) -> bool:
    return bool(re.fullmatch(".+".join(map(re.escape, masked.split(HIDDEN))), str(value)))


def _recorded_values(record: Mapping[str, Any]) -> dict[str, Any]:
    return {**record.get("settings", {}), **record.get("filled", {})}


def _values_of(config: Config) -> dict[str, Any]:
    return run_hash.comparable(config.defaulted) | run_hash.deciding_settings(config.masked_settings)
