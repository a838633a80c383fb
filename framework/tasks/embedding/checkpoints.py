"""The files in which sentence-transformers describes a model: reading them, and writing them for an export."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from safetensors.torch import load_file, save_file
from torch import nn

from framework.models.pretrained.sources import Source, note_source
from framework.models.pretrained.texts import file_of, pooling_modes, read_settings
from framework.tasks.embedding.head import Head, Layer
from framework.utils.files import write_json

_LIBRARY = "sentence_transformers."
_TRANSFORMER, _MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"
# Any other setting of the first module changes its tokens or its outputs.
_HARMLESS = ("max_seq_length", "do_lower_case", "unpad_inputs")
_USUAL = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "model_args": {"add_pooling_layer": False},
}


def head_arguments(name: str, has_own_layers: bool) -> dict[str, Any] | None:
    """Return None for a plain encoder. Raise ValueError for a model whose embeddings Lockstep would not give."""
    if (modules := read_settings(name, "modules.json")) is None:
        return None
    kinds = [own["type"].rpartition(".")[2] if own["type"].startswith(_LIBRARY) else own["type"] for own in modules]
    settings = [read_settings(name, f"{own['path']}/config.json") or {} if own["path"] else {} for own in modules]
    arguments: dict[str, Any] = {}
    if "Pooling" in kinds:
        own = settings[kinds.index("Pooling")]
        arguments = {"pooling": pooling_modes(own), "include_prompt": own.get("include_prompt", True)}
    is_at_root = kinds[:1] == ["Transformer"] and not modules[0]["path"]
    if has_own_layers and is_at_root:
        return arguments

    def refusal(what: str) -> ValueError:
        problem = f"Lockstep lacks {what} of {name}, so its embeddings would differ from sentence-transformers'."
        remedy = " or, to train on from its transformer and pooling alone, set model.layers=[]" if is_at_root else ""
        return ValueError(f"{problem} Name another model{remedy}.")

    if not is_at_root or kinds[1:2] != ["Pooling"]:
        raise refusal(f"the modules ({', '.join(kinds)})")
    for key, value in (read_settings(name, _TRANSFORMER) or {}).items():
        if value and key not in _HARMLESS and value != _USUAL.get(key):
            raise refusal(f"the setting {key}")
    if (read_settings(name, "tokenizer_config.json") or {}).get("truncation_side") == "left":
        raise refusal("the setting truncation_side")
    layers = []
    for kind, own, module in list(zip(kinds, settings, modules, strict=True))[2:]:
        if (layer := _layer(kind, own, module["path"])) is None:
            raise refusal(f"the module {kind} in {module['path']}")
        layers.append(layer)
    return arguments | {"layers": layers, "truncate_dim": (read_settings(name, _MODEL) or {}).get("truncate_dim")}


def _layer(kind: str, settings: Mapping[str, Any], path: str) -> dict[str, Any] | None:
    entries = {settings.get(key) or "sentence_embedding" for key in ("module_input_name", "module_output_name")}
    library, _, activation = settings.get("activation_function", "torch.nn.Tanh").rpartition(".")
    if entries != {"sentence_embedding"} or settings.get("use_residual") or not library.startswith("torch.nn"):
        return None
    layer = {"type": kind}
    if kind == "Dense":
        layer |= {key: settings[key] for key in ("out_features", "bias") if key in settings}
        layer |= {"activation": activation, "path": path}
    try:
        Layer.model_validate(layer)
    except ValidationError:
        return None
    return layer


def text_settings(name: str) -> dict[str, Any]:
    """Return the length at which the model cuts texts, if it names one, and what it does to them before."""
    transformer, model = (read_settings(name, file) or {} for file in (_TRANSFORMER, _MODEL))
    prompts = {key: text or "" for key, text in (model.get("prompts") or {}).items()}
    if document := next(filter(None, map(prompts.get, ("document", "passage", "corpus"))), None):
        prompts["document"] = document
    settings = {"prompts": prompts, "default_prompt": model.get("default_prompt_name")}
    return settings | {
        "usual_length": transformer.get("max_seq_length"),
        "lowercase": bool(transformer.get("do_lower_case")),
    }


def load_layers(head: Head, name: str) -> None:
    for module, layer in zip(head.layers, head.specs, strict=True):
        if layer.path:
            _load(module, name, layer.path)


def _load(module: nn.Module, name: str, path: str) -> None:
    if file := file_of(name, f"{path}/model.safetensors"):
        weights = load_file(file)
    elif file := file_of(name, f"{path}/pytorch_model.bin"):
        weights = torch.load(file, "cpu", weights_only=True)
    else:
        raise ValueError(f"{name} has no weights in {path}.")
    if {key: own.shape for key, own in weights.items()} != {key: own.shape for key, own in module.state_dict().items()}:
        raise ValueError(f"the layer in {path} of {name} does not fit this pooling. To drop it, set model.layers=[].")
    module.load_state_dict(weights)
    note_source(module.parameters(), Source(None, name))


def save_modules(head: Head, transformer: Mapping[str, Any], model: Mapping[str, Any], folder: Path) -> None:
    """The names are those of older releases, which newer ones read too."""
    pooling = {"word_embedding_dimension": head.token_size, "include_prompt": head.include_prompt}
    kinds = ["Pooling", *(layer.type for layer in head.specs)]
    paths = [f"{number}_{kind}" for number, kind in enumerate(kinds, 1)]
    for path in paths:
        (folder / path).mkdir()
    modes = head.pooling[0] if len(head.pooling) == 1 else head.pooling
    write_json(folder / paths[0] / "config.json", pooling | {"pooling_mode": modes})
    for path, module, layer in zip(paths[1:], head.layers, head.specs, strict=True):
        if layer.type == "Dense":
            (outputs, inputs), activation = module.get_parameter("linear.weight").shape, type(module.activation)
            settings: dict[str, Any] = {"in_features": inputs, "out_features": outputs, "bias": layer.bias}
            settings["activation_function"] = f"{activation.__module__}.{activation.__name__}"
            write_json(folder / path / "config.json", settings)
            save_file(module.state_dict(), folder / path / "model.safetensors")
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"{_LIBRARY}models.{kind}"}
        for number, (kind, path) in enumerate(zip(["Transformer", *kinds], ["", *paths], strict=True))
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / _TRANSFORMER, transformer)
    write_json(folder / _MODEL, {**model, "similarity_fn_name": "cosine"})
