"""The keys of an entry that Lockstep reads itself, and does not pass to the constructor."""

from collections.abc import Mapping
from typing import Any, Literal

from framework.config.schema import Amount
from framework.config.signatures import Signature, is_from_torch
from framework.losses.tensor_loss import is_torch_loss
from framework.models.lora.options import lora_keys

_BY_GROUP: dict[str, dict[str, Any]] = {
    "losses": {"weight": float, "for_task": str},
    "rewards": {"weight": float},
    "metrics": {"output_key": str | list[str], "target_key": str, "from_logits": bool, "for_task": str},
    "optimizers": {"modules": str | list[str], "scheduler": dict | None, "clip_norm": Amount | None},
}


def entry_keys(key: str, target: Any, spec: Mapping[str, Any]) -> Mapping[str, Any]:
    """Name -> type, for the component at a dotted key."""
    group, _, name = key.partition(".")
    if key == "scheduler" or (group == "optimizers" and name.endswith(".scheduler")):
        signature = Signature(target)
        has_own_interval = "interval" in signature.named or (signature.open_ended and not is_from_torch(target))
        return {"metric": str} | ({} if has_own_interval else {"interval": Literal["update", "epoch"]})
    if group == "losses" and is_torch_loss(target):
        # A number under `weight` scales the loss. Anything else is torch's weight of each class.
        scale = {"weight": float} if isinstance(spec.get("weight"), int | float | str) else {}
        return scale | {"for_task": str, "output_key": str, "target_key": str}
    if key == "model":
        return lora_keys(key, target, spec)
    return _BY_GROUP.get(group, {})
