"""The overrides that `lockstep infer` and `lockstep serve` take."""

from typing import Any

from framework.config.composition.overrides import parse_overrides
from framework.errors import ConfigError


def generation_keys(overrides: list[str]) -> dict[str, Any]:
    parsed = parse_overrides(overrides)
    if others := [override.key for override in parsed if override.path[:-1] != ("generation",)]:
        raise ConfigError(f"{others[0]}: only keys under generation can be set here, as in generation.num_beams=4.")
    return {override.path[-1]: override.value for override in parsed}
