"""Leaving a base model's weights out of a state dict, which holds their name, revision and checksum instead."""

import functools
import json
import zlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from framework.errors import ConfigError, abridge
from framework.models.pretrained.four_bit import is_quantized
from framework.utils.console import log

_ENTRY = "base_model"
_IN_BF16 = "checksum_in_bf16"


def checksums(weights: Collection[Any]) -> dict[str, Any]:
    """Hash the weights as they are and in bf16, since a GPU holds a frozen base in bf16 and a CPU in fp32.

    Quantising keeps each tensor's largest magnitude, so those peaks tell whether a quantised base is another's source.
    """
    scales = {own: own.quant_state.absmax.bfloat16() for own in weights if is_quantized(own)}
    tensors = [*(own.detach() for own in weights), *scales.values()]
    exact = in_bf16 = _checksum(tensors)
    if any(own.is_floating_point() and own.dtype != torch.bfloat16 for own in tensors):
        in_bf16 = _checksum(own.bfloat16() if own.is_floating_point() else own for own in tensors)
    ranges = (torch.stack(scales.get(own, own).detach().aminmax()) for own in weights if own.numel())
    peaks = _checksum(own.abs().max().bfloat16() for own in ranges)
    return {"checksum": exact, _IN_BF16: in_bf16, "peaks": peaks, "quantized": bool(scales)}


def _checksum(tensors: Iterable[Tensor]) -> str:
    total = 0
    for tensor in tensors:
        total = zlib.crc32(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


def leave_out(part: nn.Module, names: Collection[str], record: Mapping[str, Any]) -> None:
    """Checkpoints, averages and `model/` all start from the state dict, and every way of loading passes these hooks."""
    base = _Base(frozenset(names), dict(record))
    part.register_state_dict_post_hook(functools.partial(_Base.save, base))
    part.register_load_state_dict_pre_hook(functools.partial(_Base.check, base))
    part.register_load_state_dict_post_hook(functools.partial(_Base.excuse, base))


@dataclass
class _Base:
    names: frozenset[str]
    record: dict[str, Any]
    prefix: str = ""  # It belongs to the state dict that is being loaded.

    def save(self, part: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
        for name, parameter in part.named_parameters(remove_duplicate=False):
            if name in self.names and parameter.requires_grad:
                raise ConfigError(
                    f"model.lora: {name} has been unfrozen, and checkpoints leave it out. To train a layer whole, "
                    "list it in model.lora.modules_to_save."
                )
        for name in self.names:
            state.pop(prefix + name, None)
        state[prefix + _ENTRY] = json.dumps(self.record)

    def check(self, _: nn.Module, state: dict[str, Any], prefix: str, *__: Any) -> None:
        self.prefix = prefix
        if (saved := json.loads(state.pop(prefix + _ENTRY, "null"))) and not self._has_weights_of(saved):
            if _IN_BF16 not in saved and self.record[_IN_BF16] == self.record["checksum"]:
                raise ConfigError(
                    f"model.dtype: these adapters were trained on {_shown(saved)} in another precision, or with other "
                    "weights. Set it to float32."
                )
            raise ConfigError(
                f"The base model has changed since training: the adapters were trained on {_shown(saved)}, and "
                f"{_shown(self.record)} has other weights.\n{fetch_remedy(saved)}\n"
                "Then name the folder as base (--base) or, for a run, as the model's name with checkpoint.resume=force."
            )
        if saved and saved["scaling"] != self.record["scaling"]:
            raise ConfigError(
                f"model.lora: the adapters were trained at the scale {abridge(saved['scaling'])}, and would now act at "
                f"{abridge(self.record['scaling'])}. Give r, lora_alpha and use_rslora the values of that run."
            )
        if saved and self._is_held_otherwise(saved):
            log.info("These adapters were trained with another model.quantize, so they act a little differently here.")

    def _is_held_otherwise(self, saved: Mapping[str, Any]) -> bool:
        return bool(saved.get("quantized", False) != self.record["quantized"])

    def _has_weights_of(self, saved: Mapping[str, Any]) -> bool:
        own = self.record
        if self._is_held_otherwise(saved):
            return bool(saved["peaks"] == own["peaks"] if "peaks" in saved else saved["name"] == own["name"])
        return saved["checksum"] in (own["checksum"], own[_IN_BF16]) or saved.get(_IN_BF16) == own["checksum"]

    def excuse(self, _: nn.Module, incompatible: Any) -> None:
        missing = incompatible.missing_keys
        missing[:] = [
            key for key in missing if not (key.startswith(self.prefix) and key[len(self.prefix) :] in self.names)
        ]


def fetch_remedy(record: Mapping[str, Any]) -> str:
    if not record["revision"]:
        return f"Find a copy of {record['name']} as it was."
    return f"Fetch it with: hf download {record['name']} --revision {record['revision']} --local-dir FOLDER"


def _shown(record: Mapping[str, Any]) -> str:
    return str(record["name"]) + (f" (revision {record['revision']:.12})" if record["revision"] else "")
