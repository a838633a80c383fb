"""A trained model in the format of transformers or peft, for use without Lockstep."""

import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from framework.config.tree import as_list
from framework.data.processors.chat import ChatProcessor
from framework.data.processors.text import TextProcessor
from framework.errors import ConfigError
from framework.inference.model import TrainedModel
from framework.models.language.base import LanguageModel
from framework.models.transformers_model import TransformersModel
from framework.targets.scaling import SCALED
from framework.utils.console import log
from framework.utils.imports import optional
from framework.utils.pretrained import quiet_transformers


def save_for_hugging_face(model: TrainedModel, format: str, folder: Path) -> None:
    """It merges the adapters into `model`."""
    module = model.module
    if not isinstance(module, LanguageModel | TransformersModel) or getattr(module, "image_encoder", None):
        raise ConfigError(
            f"This {type(module).__name__} has layers that transformers has no class for. Only causal_lm, seq2seq, "
            "model=transformers and a pretrained image_to_text can be exported so. "
            "Use --format onnx, or ship the run's model/."
        )
    if any(own.get(SCALED) for own in (model.info, *model.info.get("tasks", {}).values())):
        raise ConfigError(
            f"The model predicts scaled targets, and {format} has no place for their scale. To export a regression, "
            "use --format onnx, or train it with losses.regression.scale=false."
        )
    if "tasks" in model.info:  # Their tokenizer is the model's, and so the same for all.
        first = next(iter(model.info["tasks"]))
        model = replace(model, info={**model.info, **model.info["tasks"][first]}, _processors=model._processors[first])
    with quiet_transformers(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="peft")
        (_save_adapter if format == "peft" else _save_whole)(model, folder)
        _save_tokenizer(model, folder)


def _save_adapter(model: TrainedModel, folder: Path) -> None:
    if "" not in model._adapted or not model._base_models:
        raise ConfigError("The run trained no adapters on a pretrained model (model.lora). Use --format transformers.")
    wrapped, base = model._adapted[""].peft_model, model._base_models[""]
    config = wrapped.peft_config["default"]
    config.base_model_name_or_path, config.revision = base["name"], base["revision"]
    kind = {"CausalLM": "CAUSAL_LM", "Seq2Seq": "SEQ_2_SEQ_LM"}.get(type(model.module).__name__)
    wrapped.save_pretrained(folder, save_embedding_layers=False)
    if kind:
        config.task_type, config.inference_mode = kind, True
        config.save_pretrained(folder)
    if isinstance(model.module, LanguageModel) and set(ends := _stop_ids(model)) - set(_own_stop_ids(model.module)):
        log.warning(f"The base model does not stop at the template's end mark. Give generate() eos_token_id={ends}.")
    (folder / "README.md").unlink(missing_ok=True)  # A form with every answer left open.


def _save_whole(model: TrainedModel, folder: Path) -> None:
    module: Any = model.module
    _untie_adapted(module.network)
    network = model._adapted[""].peft_model.merge_and_unload() if "" in model._adapted else module.network
    classes = model.info.get("classes")
    if isinstance(classes, list) and len(classes) == getattr(network.config, "num_labels", None):
        network.config.id2label = dict(enumerate(map(str, classes)))
        network.config.label2id = {str(name): number for number, name in enumerate(classes)}
    if isinstance(module, LanguageModel):
        network.generation_config = optional("transformers").GenerationConfig(**_generation_config(model))
    network.save_pretrained(folder)


def _untie_adapted(network: Any) -> None:
    """Merging into a weight that two layers share would change both."""
    names = Counter(parameter for _, parameter in network.named_parameters(remove_duplicate=False))
    for layer in [own.base_layer for own in network.modules() if hasattr(own, "lora_A")]:
        if names[layer.weight] > 1:
            if network.config.is_encoder_decoder:
                raise ConfigError("An adapter sits on the shared embedding, and cannot be merged. Use --format peft.")
            layer.weight = nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
            network.config.tie_word_embeddings = network.config.get_text_config().tie_word_embeddings = False


def _generation_config(model: TrainedModel) -> dict[str, Any]:
    """With it, `generate` writes as the run did."""
    module: Any = model.module
    unknown = ("seed", "val_prompts", "examples")
    run = {name: value for name, value in model._generation.items() if value is not None and name not in unknown}
    values = module._defaults | run | {"eos_token_id": _stop_ids(model), "pad_token_id": model.info["pad_id"]}
    unused = ["length_penalty", "early_stopping"] * (run["num_beams"] == 1) + ["temperature"] * (not run["do_sample"])
    no_limit = {"top_k": 0} if run["do_sample"] else {}  # The library's default is 50.
    return no_limit | {name: value for name, value in values.items() if name not in unused}


def _stop_ids(model: TrainedModel) -> list[int]:
    return list(dict.fromkeys([*model._processors["text"].stop_ids, *_own_stop_ids(model.module)]))


def _own_stop_ids(module: Any) -> list[int]:
    return as_list(module._defaults.get("eos_token_id"))


def _save_tokenizer(model: TrainedModel, folder: Path) -> None:
    processor = model._processors.get("text")
    if isinstance(processor, ChatProcessor):
        own = processor.format.processor
        own.chat_template = processor.encoder.source
        own.save_pretrained(folder)
        for name, text in processor.export_arguments().items():
            if name in ("system", "prompt_prefix", "prompt_suffix") and text:
                log.warning(f"The export does not add dataset.{name}, {text!r}. Write it into your prompts.")
    elif isinstance(processor, TextProcessor) and isinstance(saved := processor.export_arguments()["tokenizer"], dict):
        backend = optional("tokenizers").Tokenizer.from_str(saved["definition"])
        pad = backend.id_to_token(saved["pad_id"])
        optional("transformers").PreTrainedTokenizerFast(tokenizer_object=backend, pad_token=pad).save_pretrained(
            folder
        )
    if "image" in model._processors:
        log.warning("The export has no image processor. The run's model/model.json has the size, mean and deviation.")
