"""Which settings decide a run's result, and so name its folder."""

import functools
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from framework.config.projects import DEFAULTS
from framework.config.schema import Settings
from framework.config.tree import COMPONENT_MAPS, COMPONENTS
from framework.config.yaml_file import read_yaml

# These only say how or where to run.
RUNTIME_SETTINGS = (
    *("launcher", "backend", "distributed", "env", "loggers", "run_type", "prediction"),
    *("checkpoint.resume", "checkpoint.max_to_keep", "checkpoint.background", "training.cuda_graph"),
    *("checkpoint.rescue", "checkpoint.rescue_seconds"),
    *("training.num_workers", "training.worker_start_method", "training.device", "training.max_minutes"),
    *("training.log_interval", "training.checkpoint_interval", "training.checkpoint_minutes", "generation.examples"),
)
_RUNTIME_PREFIXES = tuple(f"{name}." for name in RUNTIME_SETTINGS)
LENGTHS = ("training.max_epochs", "training.max_updates")


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def hashed_settings(settings: Settings) -> dict[str, Any]:
    """The settings that decide the result, by dotted key.

    A plain key at its default is left out, so that a release that adds a key moves no run to another folder.
    """
    values = settings.model_dump()
    for key in COMPONENT_MAPS:
        values[key] = {name: spec for name, spec in values[key].items() if spec is not None}
    if values["update_rule"] is None:  # Unlike `scheduler`, it came after the first release had named its folders.
        del values["update_rule"]
    if (values["model"] or {}).get("lora") == {}:  # It turns adapters on, and an empty map leaves no key.
        values["model"]["lora"] = True
    defaults = _plain_defaults()
    return {
        key: _canonical(value)
        for key, value in sorted(flatten(values).items())
        if not is_runtime_setting(key) and not (key in defaults and defaults[key] == value)
    }


def is_runtime_setting(key: str) -> bool:
    return f"{key}.".startswith(_RUNTIME_PREFIXES)


def digest(value: Any) -> str:
    return full_digest(value)[:8]


def full_digest(value: Any) -> str:
    """Among thousands of trials, eight digits could collide."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Of two results of `hashed_settings`: key -> (value before, value now)."""
    defaults = _plain_defaults()
    pairs = {
        key: (before.get(key, defaults.get(key, "not set")), now.get(key, defaults.get(key, "not set")))
        for key in sorted({*before, *now})
    }
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


@functools.cache
def _plain_defaults() -> Mapping[str, Any]:
    content = read_yaml(DEFAULTS).content
    return flatten({key: value for key, value in content.items() if key not in COMPONENTS + COMPONENT_MAPS})


def _canonical(value: Any) -> Any:
    """1 and 1.0 are one setting; infinity, which JSON lacks, is kept as text."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else value if abs(value) < float("inf") else str(value)
    if isinstance(value, Mapping):
        return {str(key): _canonical(item) for key, item in value.items()}
    return [_canonical(item) for item in value] if isinstance(value, list) else value
