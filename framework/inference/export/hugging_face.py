"""A trained model in the format of transformers or peft, for use without Lockstep."""

import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from framework.config.tree import as_list
from framework.errors import ConfigError, abridge
from framework.inference.model import TrainedModel
from framework.models.pretrained.sources import source_of
from framework.models.transformers_model import TransformersModel
from framework.targets.kinds import info_of
from framework.targets.scaling import SCALED
from framework.tasks.common.hub_check import HubCheck
from framework.tasks.common.hub_processors import save_processors
from framework.tasks.language.models.base import LanguageModel
from framework.tasks.language.models.text import CausalLM, Seq2Seq
from framework.utils.imports import optional
from framework.utils.pretrained import fetching, quiet_transformers

_OF_TARGETS = ("classes", "target_names", "multi_label", "soft_targets", "real_targets")


@torch.no_grad()
def save_for_hugging_face(model: TrainedModel, format: str, task: str | None, folder: Path) -> str:
    """Return the entry point through which the export gave the model's answers. `model` is of no use afterwards."""
    _refuse_unsuited(model, format)
    module: Any = model.module
    model, base = _of_one_task(model, task), _base_folder(model)
    with quiet_transformers(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="peft|transformers")
        save_processors(model, folder)
        if "" in model._adapted:
            _restore_float32(module.network, base)
            check = HubCheck(model)
            (_save_adapter if format == "peft" else _save_merged)(model, folder)
        else:
            _save_whole(model, module.network, folder)
            check = HubCheck(replace(model, module=module.float()))
        check.write_example(format, folder)
        module.to_empty(device="meta")  # A large model is never held twice.
        return check.compare(folder, base)


def _refuse_unsuited(model: TrainedModel, format: str) -> None:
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
    if format == "peft" and ("" not in model._adapted or not model._base_models):
        raise ConfigError("The run trained no adapters on a pretrained model (model.lora). Use --format transformers.")


def _of_one_task(model: TrainedModel, task: str | None) -> TrainedModel:
    """An export has one template and one list of classes, so a mixture whose tasks differ in those must name one."""
    tasks = list(model.info.get("tasks", ()))
    if tasks and not task:
        if any(_handling(model, own) != _handling(model, tasks[0]) for own in tasks):
            raise ConfigError(
                f"The model's tasks differ in their inputs or classes. Name one of {abridge(tasks)} with --task."
            )
        task = tasks[0]
    processors = model._processors_of(task)
    info = {name: value for name, value in {**model.info, **info_of(model.info, task)}.items() if name != "tasks"}
    return replace(model, info=info, _processors=processors)


def _handling(model: TrainedModel, task: str) -> list[Any]:
    processors, info = model._processors_of(task), info_of(model.info, task)
    arguments: dict[str, Any] = {name: getattr(own, "export_arguments", dict)() for name, own in processors.items()}
    return [arguments, *map(info.get, _OF_TARGETS)]


def _base_folder(model: TrainedModel) -> str | None:
    """Where `load_model` has found the base model of the adapters."""
    module: Any = model.module
    sources = filter(None, map(source_of, module.network.parameters()))
    return next(sources).name if "" in model._base_models else None


def _restore_float32(network: Any, base: str | None) -> None:
    """Added to weights of half precision, much of what adapters have learnt would be rounded away."""
    rounded = {name: own for name, own in network.named_parameters() if own.dtype != torch.float32}
    frozen = {name: own for name, own in rounded.items() if source_of(own) and not own.requires_grad}
    if frozen and base:
        with fetching(base):
            options = {"config": network.config, "dtype": torch.float32, "ignore_mismatched_sizes": True}
            original = type(network).from_pretrained(base, use_kernels=False, **options).state_dict()
        for name, parameter in frozen.items():
            parameter.data = original[name.replace(".base_layer", "").replace(".original_module", "")]
    network.float()


def _save_adapter(model: TrainedModel, folder: Path) -> None:
    module: Any = model.module
    wrapped, base = model._adapted[""].peft_model, model._base_models[""]
    config = wrapped.peft_config["default"]
    config.base_model_name_or_path, config.revision = base["name"], base["revision"]
    wrapped.save_pretrained(folder, save_embedding_layers=False)
    if isinstance(module, CausalLM | Seq2Seq):
        config.task_type, config.inference_mode = "CAUSAL_LM" if isinstance(module, CausalLM) else "SEQ_2_SEQ_LM", True
        config.save_pretrained(folder)
    (folder / "README.md").unlink(missing_ok=True)  # A form with every answer left open.
    _describe(model, module.network)
    # transformers would take a folder with a config.json for a whole model.
    module.network.config.save_pretrained(folder / "base_config")
    if isinstance(module, LanguageModel):
        module.network.generation_config.save_pretrained(folder)


def _save_merged(model: TrainedModel, folder: Path) -> None:
    module: Any = model.module
    _untie_adapted(module.network)
    _save_whole(model, model._adapted[""].peft_model.merge_and_unload(), folder)


def _save_whole(model: TrainedModel, network: Any, folder: Path) -> None:
    _describe(model, network)
    network.save_pretrained(folder)


def _untie_adapted(network: Any) -> None:
    """Merging into a weight that two layers share would change both."""
    names = Counter(parameter for _, parameter in network.named_parameters(remove_duplicate=False))
    for layer in [own.base_layer for own in network.modules() if hasattr(own, "lora_A")]:
        if names[getattr(layer, "weight", None)] > 1:
            if network.config.is_encoder_decoder:
                raise ConfigError("An adapter sits on the shared embedding, and cannot be merged. Use --format peft.")
            layer.weight = nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
            network.config.tie_word_embeddings = network.config.get_text_config().tie_word_embeddings = False


def _describe(model: TrainedModel, network: Any) -> None:
    """Put into the network's configs what its scores stand for, or how it writes."""
    if isinstance(model.module, LanguageModel):
        network.generation_config = optional("transformers").GenerationConfig(**_generation_config(model))
        return
    info, config = model.info, network.config
    names = info.get("target_names") if info.get("real_targets") else info.get("classes")
    if isinstance(names, list) and len(names) == getattr(config, "num_labels", None):
        config.id2label = dict(enumerate(map(str, names)))
        config.label2id = {str(name): number for number, name in enumerate(names)}
    if info.get("real_targets"):
        config.problem_type = "regression"
    elif info.get("multi_label") or info.get("soft_targets"):
        config.problem_type = "multi_label_classification"
    elif names and len(names) > 1:
        config.problem_type = "single_label_classification"


def _generation_config(model: TrainedModel) -> dict[str, Any]:
    """With it, `generate` writes as the run did."""
    module: Any = model.module
    unknown = ("seed", "val_prompts", "examples")
    run = {name: value for name, value in model._generation.items() if value is not None and name not in unknown}
    stops = dict.fromkeys([*model._processors["text"].stop_ids, *as_list(module._defaults.get("eos_token_id"))])
    values = module._defaults | run | {"eos_token_id": list(stops), "pad_token_id": model.info["pad_id"]}
    unused = ["length_penalty", "early_stopping"] * (run["num_beams"] == 1) + ["temperature"] * (not run["do_sample"])
    no_limit = {"top_k": 0} if run["do_sample"] else {}  # The library's default is 50.
    return no_limit | {name: value for name, value in values.items() if name not in unused}
