"""The settings with which a saved model generates."""

from collections.abc import Mapping
from typing import Any

import torch
from pydantic import ValidationError

from framework.config.schema import Generation, wrong_value
from framework.errors import ConfigError, suggest
from framework.utils.devices import PRECISIONS


def generation_settings(saved: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the run's settings with the caller's changes. A choice of sampling or beams ends the other."""
    if unknown := [name for name in changes if name not in Generation.model_fields]:
        name = unknown[0]
        raise ConfigError(f"generation.{name}: unknown key. {suggest(name, Generation.model_fields, shown=24)}")
    changes = {name: value for name, value in changes.items() if (name, value) != ("max_new_tokens", "auto")}
    values = {name: value for name, value in saved.items() if name != "synced"}  # An earlier call has added that.
    values |= {"num_beams": 1} if changes.get("do_sample") else {}
    if changes.get("do_sample") is False or changes.get("num_beams", 1) != 1:
        values |= {"do_sample": False, "temperature": 1.0, "top_k": None, "top_p": None}
    try:
        settings = Generation.model_validate(values | dict(changes))
    except ValidationError as invalid:
        first = invalid.errors()[0]
        raise ConfigError(f"generation.{first['loc'][0]}: {wrong_value(first['msg'], first['input'])}") from None
    if problem := next(iter(settings.problems()), None):
        key, message = problem
        raise ConfigError(f"{key}: {message}")
    return settings.model_dump() | {"synced": False}


def generation_dtype(precision: str, device: torch.device) -> torch.dtype | None:
    """The run's precision on a GPU that has it. Elsewhere, half precision would only be slower."""
    if device.type != "cuda" or (precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False)):
        return None
    return PRECISIONS[precision]
