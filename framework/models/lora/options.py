"""The keys of `model.lora`, which are peft's."""

from collections.abc import Mapping
from typing import Any

from framework.config.signatures import Signature
from framework.errors import SettingError, suggest
from framework.utils.imports import require

# The others rewrite the base model, read files, or are Lockstep's to set.
OPTIONS = (
    *("r", "lora_alpha", "lora_dropout", "target_modules", "exclude_modules", "modules_to_save", "bias", "use_rslora"),
    *("use_dora", "rank_pattern", "alpha_pattern", "layers_to_transform", "layers_pattern", "init_lora_weights"),
    "target_parameters",
)
_FOUND_ANYWAY = ("task_type", "fan_in_fan_out")


def lora_keys(key: str, target: Any, spec: Mapping[str, Any]) -> dict[str, Any]:
    """Lockstep reads `lora` on the model and on those of its parts that accept it, unless the class takes it."""
    if key.partition(".")[0] != "model" or "lora" in (signature := Signature(target)).named:
        return {}
    is_read = getattr(target, "accepts_lora", False) or (key == "model" and not signature.open_ended)
    return {"lora": dict[str, Any] | bool | None} if is_read else {}


def lora_options(given: Mapping[str, Any] | bool | None) -> dict[str, Any] | None:
    """Checked, before anything is fetched."""
    if given is None or given is False:
        return None
    require("peft")
    options = {} if given is True else {name: value for name, value in given.items() if name not in _FOUND_ANYWAY}
    if unknown := [name for name in options if name not in OPTIONS]:
        name = unknown[0]
        meant = f"lora_{name}" if f"lora_{name}" in OPTIONS else {"rank": "r"}.get(name, name)
        raise SettingError(f"model.lora.{name}", f"unknown key. {suggest(meant, OPTIONS, shown=24)}")
    if options.get("init_lora_weights", True) not in (True, False, "gaussian"):
        raise SettingError(
            "model.lora.init_lora_weights", "should be true, false or gaussian, which keep the base model."
        )
    if type(rank := options.get("r", 1)) is not int or rank < 1:
        raise SettingError("model.lora.r", f"should be a whole number above 0, not {rank!r}.")
    for name in ("lora_alpha", "lora_dropout"):
        if type(value := options.get(name, 0)) not in (int, float) or value < 0:
            raise SettingError(f"model.lora.{name}", f"should be a number that is not negative, not {value!r}.")
    return options
