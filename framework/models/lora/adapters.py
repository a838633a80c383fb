"""`model.lora`: adapters in each pretrained network of a model. All that is new, such as a head, is trained whole."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from framework.config.specs import Specs
from framework.errors import SettingError, abridge
from framework.models.lora.base_weights import checksums, leave_out
from framework.models.lora.options import lora_options
from framework.models.pretrained.four_bit import quantized_layers
from framework.models.pretrained.sources import Source, record_of, source_of
from framework.models.transformers_model import TransformersModel
from framework.utils.imports import optional

_IN_CHECKPOINTS = (["gate", "gate_proj", "up_proj", "down_proj"], ["gate", "w1", "w2", "w3"])


@dataclass
class Adapted:
    peft_model: Any  # It wraps the part's network, and is no part of the model. None where no target lies in it.
    heads: list[str]  # The network's layers that are trained whole.
    record: dict[str, Any] | None  # It finds a base model that is left out of what is saved.


def add_configured_lora(
    model: nn.Module, specs: Specs, heads: Mapping[str, list[str]] | None = None
) -> dict[str, Adapted]:
    """Adapt the model, or those of its parts whose entries in the config have `lora`. `specs` saw it being built."""
    adapted: dict[str, Adapted] = {}
    for path, module in list(model.named_modules()):
        if (options := lora_options(specs.entry_of(module)[1].get("lora"))) is not None:
            adapted |= add_lora(module, options, heads, path)
    return adapted


def add_lora(
    model: nn.Module, options: Mapping[str, Any], heads: Mapping[str, list[str]] | None = None, prefix: str = ""
) -> dict[str, Adapted]:
    """By the path of each part that has a `network`. A saved model says which those were, with their `heads`."""
    parts: dict[str, Any] = {path: part for path, part in model.named_modules(prefix=prefix) if _has_network(part)}
    chosen = _pretrained(parts) if heads is None else {path: parts[path] for path in heads if path in parts}
    trained = {path: part for path, part in chosen.items() if not getattr(part, "is_frozen", False)}
    if not trained:
        raise SettingError("model.lora", "has nothing to adapt, since each pretrained encoder is frozen.")
    names = [name for part in trained.values() for name in _layer_names(part.network)]
    for key in ("target_modules", "modules_to_save"):
        _refuse_unmatched(key, options.get(key), names)
    return {path: _adapt(part, options, path in trained, heads and heads[path]) for path, part in chosen.items()}


def describe_adapters(adapted: Mapping[str, Adapted], model: nn.Module, specs: Specs) -> dict[str, Any]:
    """Return what `model/` records. A base model's `key` is its place in the config, or None if code built it."""
    keys = {path: specs.entry_of(model.get_submodule(path))[0] for path in adapted}
    bases = {path: own.record | {"key": keys[path]} for path, own in adapted.items() if own.record}
    return {"adapted": {path: own.heads for path, own in adapted.items()}, "base_models": bases}


def _pretrained(parts: dict[str, Any]) -> dict[str, Any]:
    if chosen := {path: part for path, part in parts.items() if _source(part.network)}:
        return chosen
    raise SettingError("model.lora", "adapts pretrained weights, and the model has none. Name some, or set it to null.")


def _has_network(part: nn.Module) -> bool:
    return getattr(part, "accepts_lora", False) and isinstance(getattr(part, "network", None), nn.Module)


def _source(network: nn.Module) -> Source | None:
    return next(filter(None, map(source_of, network.parameters())), None)


def _adapt(part: Any, options: Mapping[str, Any], is_trained: bool, heads: Any) -> Adapted:
    network, source = part.network, _source(part.network)
    new = _new_parameters(part, source)
    base = [parameter for parameter in network.parameters() if parameter not in new]
    if heads is None:
        heads = [
            name for name, own in network.named_modules() if _is_leaf(own) and not new.isdisjoint(own.parameters())
        ]
    known = source and source.library and record_of(source) | checksums(base)
    network.requires_grad_(False)
    peft_model = _wrapped(part, options, heads) if is_trained else None
    copied = {p for name, p in network.named_parameters() if ".original_module." in name}  # They are never run.
    for parameter in new - copied if is_trained else ():
        parameter.requires_grad_(True)
    if known:
        unsaved = {parameter for parameter in base if not parameter.requires_grad} | copied
        named = network.named_parameters("network", remove_duplicate=False)
        names = {name for name, parameter in named if parameter in unsaved}
        # A quantised weight's scales are saved under its name, as in `weight.absmax`.
        names |= {key for key in network.state_dict(prefix="network.") if key.split(".weight.")[0] + ".weight" in names}
        leave_out(part, names, known | _scaling(network))
    return Adapted(peft_model, heads, known or None)


def _scaling(network: nn.Module) -> dict[str, list[float]]:
    """No shape shows it, so weights that were trained with another would load."""
    scales = (getattr(module, "scaling", None) for module in network.modules() if hasattr(module, "lora_A"))
    return {"scaling": sorted({float(own["default"]) for own in scales if own})}


def _new_parameters(part: Any, source: Source | None) -> set[nn.Parameter]:
    """Return the parameters that the checkpoint lacks, and a classifier's last layers."""
    own = set(part.network.parameters())
    new = {parameter for parameter in own if source and not source_of(parameter)}
    return new | (own - set(part.network.base_model.parameters()) if isinstance(part, TransformersModel) else set())


def _is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None


def _wrapped(part: Any, options: Mapping[str, Any], heads: list[str]) -> Any:
    peft, names = optional("peft"), _layer_names(part.network)
    wanted = options.get("modules_to_save") or []
    saved = [*heads, *(name for name in _listed(wanted) if _matches(name, names))]
    _refuse_training_quantized(part.network, saved)
    targets = _targets(part, options.get("target_modules"), names, saved)
    if options.get("target_modules") == "all-linear" and "target_parameters" not in options:
        targets = [*targets, *_fused_layers(part.network)]
    if not targets and not options.get("target_parameters"):
        return None
    kept = {name: value for name, value in options.items() if name not in ("target_modules", "modules_to_save")}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it for each layer.
            warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # An export unties them.
            config = peft.LoraConfig(**kept, target_modules=targets, modules_to_save=saved or None)
            return peft.get_peft_model(part.network, config)
    except (ValueError, TypeError, NotImplementedError) as error:
        reason = re.sub(r"Target module (\w+)\(.*\) is not", r"A \1 is not", str(error), flags=re.DOTALL)
        raise SettingError("model.lora", f"peft refuses it: {reason:.400}") from None


def _refuse_training_quantized(network: nn.Module, saved: list[str]) -> None:
    layers = quantized_layers(network)
    if held := [name for name in saved if any(f".{name}." in f".{layer}." for layer in layers)]:
        raise SettingError(
            "model.lora.modules_to_save",
            f"model.quantize holds '{held[0]}' in four bits, so it cannot be trained whole. Adapt it instead, with "
            "target_modules. Embeddings, norms and the last layer can be listed here.",
        )


def _targets(part: Any, wanted: Any, names: list[str], saved: list[str]) -> list[str] | str:
    """By default, peft's choice for the architecture or, where it has none, every linear layer of the text."""
    if isinstance(wanted, str) and wanted != "all-linear" and not _matches(wanted, names):
        return wanted if any(re.fullmatch(wanted, name) for name in names) else []
    if wanted and wanted != "all-linear":
        return [target for target in _listed(wanted) if _matches(target, names)]
    network = part.network
    usual = optional("peft").utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    own = usual.get(getattr(getattr(network, "config", None), "model_type", None), [])
    if not wanted and own and not hasattr(network.config, "vision_config") and all(_matches(n, names) for n in own):
        return list(own)
    skipped = {network.get_output_embeddings()} if hasattr(network, "get_output_embeddings") else set()
    skipped |= set() if wanted else set(getattr(part, "image_input_modules", ()))
    # nn.MultiheadAttention reads this layer's weight, and never calls it.
    skipped |= {own.out_proj for own in network.modules() if isinstance(own, nn.MultiheadAttention)}
    layers = {name: own for name, own in network.named_modules() if own not in skipped and name not in saved}
    linear = [name for name, own in layers.items() if isinstance(own, nn.Linear) or type(own).__name__ == "Conv1D"]
    return linear or [name for name, own in layers.items() if isinstance(own, nn.Conv2d) and own.groups == 1]


def _layer_names(network: nn.Module) -> list[str]:
    return [*(name for name, _ in network.named_modules()), *_fused_layers(network)]


def _fused_layers(network: Any) -> list[str]:
    """A mixture's experts and its router are tensors and no layers. peft reaches them by their checkpoints' names."""
    if not any(name.endswith(".experts.gate_up_proj") for name, _ in network.named_parameters()):
        return []
    conversion = optional("peft.utils.transformers_weight_conversion")
    for names in _IN_CHECKPOINTS:
        config = optional("peft").LoraConfig(target_modules=names)
        conversion.convert_peft_config_for_transformers(config, network, None)
        if "gate_up_proj" in (config.target_parameters or ()):
            return names
    return []


def _refuse_unmatched(key: str, wanted: Any, names: list[str]) -> None:
    """peft is content if one of several matches."""
    for target in _listed(wanted) if wanted and wanted != "all-linear" else ():
        try:
            is_pattern = key == "target_modules" and target is wanted and any(re.fullmatch(target, n) for n in names)
        except re.error:
            is_pattern = False
        if not is_pattern and not _matches(target, names):
            layers = {last for name in names if not (last := name.rpartition(".")[2]).isdigit()} - {""}
            advice = f"Its layers are called {abridge(sorted(layers), 24)}"
            raise SettingError(
                f"model.lora.{key}",
                f"'{target}' matches nothing in the model. {advice}; all-linear takes each linear one.",
            )


def _listed(names: Any) -> list[str]:
    return list(map(str, names)) if isinstance(names, list) else [names]


def _matches(target: str, names: list[str]) -> bool:
    return any(name == target or name.endswith(f".{target}") for name in names)
