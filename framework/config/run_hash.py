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
from framework.utils.secrets import masked

# These only say how or where to run.
RUNTIME_SETTINGS = (
    *("launcher", "backend", "distributed", "env", "loggers", "run_type", "prediction"),
    *("checkpoint.resume", "checkpoint.max_to_keep", "checkpoint.background", "training.cuda_graph"),
    *("checkpoint.rescue", "checkpoint.rescue_seconds", "checkpoint.baseline", "training.evaluate_at_start"),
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


def deciding_settings(settings: Settings) -> dict[str, Any]:
    """The settings that decide the result, by dotted key."""
    values = settings.model_dump()
    for key in COMPONENT_MAPS:
        values[key] = {name: spec for name, spec in values[key].items() if spec is not None}
    if (values["model"] or {}).get("lora") == {}:  # It turns adapters on, and an empty map leaves no key.
        values["model"]["lora"] = True
    return comparable({key: value for key, value in sorted(flatten(values).items()) if not is_runtime_setting(key)})


def hashed_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings that name the run's folder. Defaults are left out, so that a new key moves no run."""
    defaults, values = plain_defaults(), deciding_settings(settings)
    return {key: value for key, value in values.items() if not (key in defaults and defaults[key] == value)}


def comparable(values: Mapping[str, Any]) -> dict[str, Any]:
    """Settings by dotted key, as they are hashed, recorded and compared: with no secret."""
    return {key: canonical(masked(key, value)) for key, value in values.items()}


def is_runtime_setting(key: str) -> bool:
    return f"{key}.".startswith(_RUNTIME_PREFIXES)


def digest(value: Any) -> str:
    return full_digest(value)[:8]


def full_digest(value: Any) -> str:
    """Return the whole hash. Among thousands of trials, eight digits could collide."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@functools.cache
def plain_defaults() -> Mapping[str, Any]:
    """Today's default of each key outside the components."""
    content = read_yaml(DEFAULTS).content
    return flatten({key: value for key, value in content.items() if key not in COMPONENTS + COMPONENT_MAPS})


def canonical(value: Any) -> Any:
    """1 and 1.0 are one setting; infinity, which JSON lacks, is kept as text."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else value if abs(value) < float("inf") else str(value)
    if isinstance(value, Mapping):
        return {str(key): canonical(item) for key, item in value.items()}
    return [canonical(item) for item in value] if isinstance(value, list) else value
