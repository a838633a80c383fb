"""A trained model, loaded for prediction from its `model/` folder alone."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, Field, StrictInt, ValidationError
from torch import nn

from framework.checkpoint.weights import load_weights
from framework.config import projects
from framework.config.instantiate import Component
from framework.config.schema import Generation
from framework.config.snapshot import moved_with
from framework.config.tree import as_list, dotted, is_component
from framework.data.processors.base import collate
from framework.errors import ConfigError, DataError, abridge, suggest
from framework.evaluation.generation import texts_of
from framework.inference.base_models import Base, find_bases, with_bases
from framework.inference.description import read_description, with_secrets
from framework.inference.tensor_inputs import TensorInput, tensor_batch
from framework.inference.trust import refuse_foreign_code, without_file_names
from framework.models.lora.adapters import Adapted, add_lora
from framework.models.lora.options import lora_options
from framework.step.forward import call_model, without_gradients
from framework.step.transfer import to_device, to_host
from framework.targets.kinds import info_of, kind_of
from framework.targets.outputs import per_sample_outputs, rows_of
from framework.targets.scaling import scale_scores
from framework.tasks.common.text_pairs import with_texts_paired
from framework.tasks.language.processing.processor import ChatProcessor
from framework.tasks.language.prompts import generation_settings, prompt_batch, refuse_long_prompts, writing_dtype
from framework.tasks.tabular.processor import TableProcessor
from framework.utils import devices
from framework.utils.files import MODEL_FILE, SWEEP_FILE, RunFolder, read_json
from framework.utils.process_state import restoring_randomness
from framework.utils.seeding import key as seed_key
from framework.utils.seeding import seed_all


class _Spec(BaseModel):
    target: str = Field(alias="_target_")


class _Info(BaseModel):
    classes: list[Any] | dict[Any, Any] | int | None = None
    num_classes: StrictInt | list[Any] | dict[Any, Any] | None = None
    tasks: dict[str, dict[str, Any]] | list[Any] = {}


class _BaseModel(BaseModel):
    library: Literal["transformers", "timm"]
    name: str
    revision: str | None


class _Description(BaseModel):
    model: _Spec
    processors: dict[str, dict[str, Any]]
    info: _Info | None = None
    user_dir: str | list[str] | None = None
    generation: Generation | None = None
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    inputs: dict[str, TensorInput] = {}
    adapted: dict[str, list[str]] | None = None
    base_models: dict[Literal["", "image_encoder", "text_encoder", "audio_encoder"], _BaseModel] = {}


@dataclass(frozen=True, repr=False)
class TrainedModel:
    module: nn.Module  # In evaluation mode.
    info: Mapping[str, Any]  # The dataset's, at training.
    _processors: Mapping[str, Any]
    _device: torch.device
    _generation: Mapping[str, Any] = field(default_factory=dict)
    _adapted: Mapping[str, Adapted] = field(default_factory=dict)
    _base_models: Mapping[str, Any] = field(default_factory=dict)
    _tensor_inputs: Mapping[str, Any] = field(default_factory=dict)
    _precision: str = "fp32"  # The run's, of a model that writes.

    def predict(self, task: str | None = None, **inputs: Any) -> dict[str, Any]:
        """One sample's row, as in a prediction file: `predict(image=PATH, text="...")`, or a table's columns."""
        generation = inputs.pop("generation", None) if self._generation else None
        return self.predict_batch([inputs], task, generation)[0]

    def predict_batch(
        self, samples: Sequence[Mapping[str, Any]], task: str | None = None, generation: Mapping[str, Any] | None = None
    ) -> list[dict[str, Any]]:
        """A row for each sample's inputs, from one forward pass. `generation` changes the run's keys of that name."""
        samples = samples.to_dict("records") if hasattr(samples, "to_dict") else samples  # A DataFrame.
        if not samples:
            return []
        processors = self._processors_of(task)
        if isinstance(chat := processors.get("text"), ChatProcessor):
            return self._write(samples, chat, generation_settings(self._generation, generation or {}))
        if generation:
            raise ConfigError("generation is for a model that writes text, and this one does not.")
        batch = self._batch(samples, task)
        try:
            batch = to_device(batch, self._device)
            output = without_gradients(lambda: call_model(self.module, batch))
        except (ConfigError, KeyError):
            if "row" not in processors and (missing := (processors or self._tensor_inputs).keys() - samples[0].keys()):
                raise ConfigError(f"The model needs {' and '.join(sorted(missing))} as well.") from None
            raise
        outputs = to_host(per_sample_outputs(output, len(samples)))
        return rows_of(kind_of(info_of(self.info, task)).decode(outputs.get("scores")) | outputs)

    def _batch(self, samples: Sequence[Mapping[str, Any]], task: str | None) -> dict[Any, Any]:
        processors = self._processors_of(task)
        for number, sample in enumerate(samples):
            if sample.keys() != samples[0].keys() and "row" not in processors:
                raise ConfigError(f"Sample {number} has {abridge(sample)}, and sample 0 has {abridge(samples[0])}.")
        if self._tensor_inputs:
            return tensor_batch(samples, self._tensor_inputs)
        batch = collate([self._item(sample, processors) for sample in samples], processors.values())
        return batch | ({"task": task} if task else {})

    def _write(
        self, samples: Sequence[Mapping[str, Any]], processor: ChatProcessor, generation: dict[str, Any]
    ) -> list[dict[str, Any]]:
        batch = to_device(prompt_batch(samples, processor) | {"generation": generation}, self._device)
        refuse_long_prompts(self.module, batch, processor)
        with devices.autocast(self._device.type, writing_dtype(self._precision, self._device)):
            output = to_host(without_gradients(lambda: call_model(self.module, batch)))
        return [processor.answer_in(text) for text in texts_of(output, processor)]

    def _processors_of(self, task: str | None) -> Mapping[str, Any]:
        tasks = self.info.get("tasks", {})
        if task not in (tasks or [None]):
            problem = (
                f"has the tasks {abridge(tasks)}. Name one of them."
                if tasks
                else "has no tasks. Name none, and give inputs by name, as in text=."
            )
            raise ConfigError(f"The model {problem}")
        own: Mapping[str, Any] = self._processors.get(task, {}) if task else self._processors
        return own

    def _item(self, sample: Mapping[str, Any], processors: Mapping[str, Any]) -> dict[str, Any]:
        if not processors:
            raise ConfigError("The model's dataset saved no processors(). Call its `module` yourself instead.")
        if isinstance(table := processors.get("row"), TableProcessor):
            item = table(sample)
            sample = item.pop("inputs")
            return item | self._item(sample, {name: processors[name] for name in sample}) if sample else item
        if not sample:
            raise ConfigError(f"Give the model its input: {' and '.join(processors)}.")
        sample = with_texts_paired(sample, processors)
        for name in sample.keys() - processors.keys():
            raise ConfigError(f"The model takes no {name}. {suggest(name, processors)}")
        return {key: entry for name, value in sample.items() for key, entry in processors[name](value).items()}


def load_model(
    path: str | os.PathLike[str],
    *,
    device: str | torch.device = "cpu",
    trust: bool = False,
    user_dir: str | os.PathLike[str] | None = None,
    base: Base = None,
) -> TrainedModel:
    """Load a finished run, or a copy of its `model/`.

    With `trust`, it may name any code, such as a project's. That is sought in `user_dir`, or where it was at training.
    The base model of `model.lora` comes from the folder `base`, or from the hub's cache.
    """
    if (kind := torch.device(device).type) in ("cuda", "mps") and not devices.accelerator(kind):
        raise ConfigError(f"The device is {device}, but no such GPU is visible. Leave it out, to use the CPU.")
    file = _find_description(Path(path).expanduser())
    saved = read_description(file)
    _check_types(saved, file)
    if trust:
        saved = with_secrets(saved, file)
    specs = {key: saved.get(key) for key in ("model", "processors")}
    if not trust:
        refuse_foreign_code(specs, file)
    at_training = [moved_with(str(folder), file.resolve().parent.parent) for folder in as_list(saved.get("user_dir"))]
    folders = [Path(folder).expanduser().resolve() for folder in as_list(user_dir) or at_training]
    info, bases = saved.get("info") or {}, saved.get("base_models") or {}
    base_folders = find_bases(bases, base, trust)
    is_ours = str(saved["model"]["_target_"]).startswith("framework.models.") or saved.get("adapted")
    lora = lora_options(saved["model"].pop("lora", None)) if is_ours else None

    def error(key: str, message: str) -> ConfigError:
        return ConfigError(f"{file}: {key}: {message.replace('set env.user_dir', 'set user_dir (--user-dir)')}")

    def build(key: str, spec: Any, injected: Mapping[str, Any]) -> Any:
        if is_component(spec):
            return Component(key, spec, error).build(injected)
        return {name: build(f"{key}.{name}", item, injected) for name, item in spec.items()}

    in_reach = projects.importable([folder for folder in folders if folder.is_dir()]) if trust else nullcontext()
    with in_reach, restoring_randomness():
        injected = info if trust else without_file_names(info)
        try:
            if "seed" in saved:  # A constructor may draw tensors that its state dict leaves out.
                seed_all(seed_key(saved["seed"], "model"))
            module = build("model", with_bases(saved["model"], bases, base_folders), injected)
            processors = build("processors", specs["processors"], {})
            for path in (path for path in bases if bases[path]["library"] == "timm"):
                module.get_submodule(path)._load_base(base_folders[path] / "model.safetensors")
            scale_scores(module, info)
            adapted = {} if lora is None else add_lora(module, lora, saved.get("adapted"))
        except (TypeError, AttributeError, LookupError, RuntimeError, AssertionError) as cause:
            if trust:  # It may be a bug in the project, whose traceback helps.
                raise
            raise DataError(f"{file} describes no model that can be built ({cause!s:.200}). Copy it again.") from cause
    load_weights(module, file.with_name(RunFolder(".").weights.name), {}, is_same_model=True)
    return TrainedModel(
        devices.place(module.eval(), torch.device(device)),
        info,
        processors,
        torch.device(device),
        saved.get("generation") or {},
        adapted,
        bases,
        saved.get("inputs") or {},
        saved.get("precision", "fp32"),
    )


def _check_types(saved: dict[str, Any], file: Path) -> None:
    try:
        _Description.model_validate(saved)
    except ValidationError as invalid:
        first = invalid.errors()[0]
        problem = f"{dotted(first['loc'][:2])}: {first['msg']}"
        raise DataError(f"{file} does not describe a model ({problem}). Copy it again.") from None


def _find_description(path: Path) -> Path:
    folder = path.parent if path.is_file() else path
    for file in (folder / MODEL_FILE, RunFolder(folder).model / MODEL_FILE):
        if file.is_file():
            return file
    if (folder / SWEEP_FILE).exists():
        raise ConfigError(f"{folder} is a sweep. Name one of its trials, or {folder / 'best'}.")
    if read_json(RunFolder(folder).status).get("state") == "pruned":
        raise ConfigError(f"{folder} was pruned, and has no model/. Finish it with: train config={folder}")
    if RunFolder(folder).record.exists():
        raise ConfigError(f"{folder} has no model/ yet. A run writes it when it finishes.")
    raise ConfigError(f"{path} is neither a run folder nor its model/: it has no {MODEL_FILE}.")
