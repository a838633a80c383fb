"""A trained model, loaded for prediction from its `model/` folder alone."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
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
from framework.config.specs import Specs
from framework.config.tree import as_list, dotted, is_component
from framework.contracts import Batch, Output
from framework.data.task_adapter import TaskAdapter, TaskAdapters
from framework.errors import ConfigError, DataError, abridge
from framework.inference.base_models import Base, find_bases, with_bases
from framework.inference.description import SPECS, read_description, with_secrets
from framework.inference.generation import generation_dtype, generation_settings
from framework.inference.tensor_inputs import TensorInput
from framework.inference.trust import refuse_foreign_code, without_file_names
from framework.models.lora.adapters import Adapted, add_configured_lora
from framework.models.lora.options import lora_keys
from framework.step.forward import call_model, without_gradients
from framework.step.transfer import to_device, to_host
from framework.targets.kinds import info_of
from framework.targets.outputs import rows_of
from framework.targets.scaling import scale_scores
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
    key: str | None = Field(pattern=r"^model(\.|$)")


class _Description(BaseModel):
    model: _Spec
    processors: dict[str, dict[str, Any]]
    task: _Spec | dict[str, _Spec]
    info: _Info | None = None
    user_dir: str | list[str] | None = None
    generation: Generation | None = None
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    inputs: dict[str, TensorInput] = {}
    adapted: dict[str, list[str]] | None = None
    base_models: dict[str, _BaseModel] = {}


@dataclass(frozen=True, repr=False)
class TrainedModel:
    """A model that `load_model` has loaded, with the task that turns raw inputs into its predictions.

    Attributes:
        module: The `torch.nn.Module`, in evaluation mode.
        info: The dataset's `info()` at training.
        processors: The dataset's `processors()` at training.
        device: The device that holds the module.
        generation: The run's `generation` settings. They are empty unless the task generates.
    """

    module: nn.Module
    info: Mapping[str, Any]
    processors: Mapping[str, Any]
    device: torch.device
    generation: Mapping[str, Any]
    precision: str  # The run's, which generation keeps to.
    tasks: TaskAdapters
    adapted: Mapping[str, Adapted]  # By the path of each part that has adapters.
    base_models: Mapping[str, Any]
    part: str | None = None  # The part of a mixture to which `for_task` has confined it.

    def predict(self, task: str | None = None, **inputs: Any) -> dict[str, Any]:
        """Predict one sample, as in `predict(image=PATH, text="...")`, and return its row as a prediction file has it.

        Args:
            task: For a model of a mixture, the name of the part that the sample belongs to.
            **inputs: The sample's inputs or a table's columns, by name. `generation` is as for `predict_batch`.
        """
        generation = inputs.pop("generation", None) if self.generation else None
        return self.predict_batch([inputs], task, generation)[0]

    def predict_batch(
        self, samples: Sequence[Mapping[str, Any]], task: str | None = None, generation: Mapping[str, Any] | None = None
    ) -> list[dict[str, Any]]:
        """Predict several samples in one forward pass, and return a row for each.

        Args:
            samples: Each sample's inputs by name, or a DataFrame.
            task: For a model of a mixture, the name of the part that the samples belong to.
            generation: Changes to the run's settings of that name, such as `{"num_beams": 4}`.
        """
        samples = samples.to_dict("records") if hasattr(samples, "to_dict") else samples
        if not samples:
            return []
        model = self.for_task(task).with_generation(generation or {})
        return rows_of(model.task.predict(model, samples))

    def batch(self, samples: Sequence[Mapping[str, Any]]) -> Batch:
        """Return the batch that the module gets for these inputs.

        Args:
            samples: Each sample's inputs, by name.
        """
        batch = dict(self.task.make_batch(samples))
        if self.part:
            batch["task"] = self.part
        if self.task.generates:
            batch["generation"] = self.generation
        return batch

    def run(self, batch: Batch) -> Output:
        """Run the module on its device, with no gradients, and return its output on the CPU.

        Args:
            batch: A batch such as the method `batch` returns.
        """
        batch, dtype = to_device(batch, self.device), generation_dtype(self.precision, self.device)
        with devices.autocast(self.device.type, dtype if self.task.generates else None):
            output: Output = to_host(without_gradients(lambda: call_model(self.module, batch)))
        return output

    def for_task(self, name: str | None) -> "TrainedModel":
        """Return the same module with the info, processors and task of one part of its mixture.

        Args:
            name: The part's name, or None for a model that was trained on no mixture.
        """
        if name not in self.tasks:
            if None not in self.tasks:
                raise ConfigError(f"The model has the tasks {abridge(self.tasks)}. Name one of them.")
            raise ConfigError("The model has no tasks. Name none, and give inputs by name, as in text=.")
        if name is None:
            return self
        info, tasks = info_of(self.info, name), TaskAdapters({None: self.tasks[name]})
        return replace(self, info=info, processors=self.processors.get(name, {}), tasks=tasks, part=name)

    def with_generation(self, changes: Mapping[str, Any]) -> "TrainedModel":
        """Return the same model with other settings for generation.

        Args:
            changes: The keys of `generation` that are to differ from the run's.
        """
        if self.task.generates:
            return replace(self, generation=generation_settings(self.generation, changes))
        if changes:
            raise ConfigError("generation is for a model that generates text, and this one does not.")
        return self

    @property
    def task(self) -> TaskAdapter:
        return self.for_task(None).tasks[None]


def load_model(
    path: str | os.PathLike[str],
    *,
    device: str | torch.device = "cpu",
    trust: bool = False,
    user_dir: str | os.PathLike[str] | None = None,
    base: Base = None,
) -> TrainedModel:
    """Load a trained model for prediction.

    Args:
        path: A finished run's folder, or a copy of its `model/`.
        device: The device on which it runs.
        trust: Whether the model may name any code, such as a project's. Give it only for a folder that you trust.
        user_dir: The project's folder, if it has moved since training.
        base: The folder of the base model under LoRA, or a map from names to folders. By default it comes from the
            hub's cache.
    """
    if (kind := torch.device(device).type) in ("cuda", "mps") and not devices.accelerator(kind):
        raise ConfigError(f"The device is {device}, but no such GPU is visible. Leave it out, to use the CPU.")
    file = _find_description(Path(path).expanduser())
    saved = read_description(file)
    _check_types(saved, file)
    if trust:
        saved = with_secrets(saved, file)
    if not trust:
        refuse_foreign_code({key: saved[key] for key in SPECS}, file)
    at_training = [moved_with(str(folder), file.resolve().parent.parent) for folder in as_list(saved.get("user_dir"))]
    folders = [Path(folder).expanduser().resolve() for folder in as_list(user_dir) or at_training]
    info, bases = saved.get("info") or {}, saved.get("base_models") or {}
    base_folders = find_bases(bases, base, trust)
    specs = Specs()

    def error(key: str, message: str) -> ConfigError:
        return ConfigError(f"{file}: {key}: {message}")

    def build(key: str, spec: Any, injected: Mapping[str, Any]) -> Any:
        if not is_component(spec):
            return {name: build(f"{key}.{name}", item, injected) for name, item in spec.items()}
        return Component(key, spec, error, lora_keys, lora_keys).build(injected, specs)

    def given(values: Mapping[str, Any]) -> dict[str, Any]:
        return dict(values) if trust else without_file_names(values)

    def build_task(name: str | None, spec: Any) -> TaskAdapter:
        own = info_of(info, name) if name else info
        facts = {"processors": processors.get(name, {}) if name else processors, "tensor_inputs": saved.get("inputs")}
        return TaskAdapter(build(f"task.{name}" if name else "task", spec, given(own) | facts | {"info": own}))

    in_reach = projects.importable([folder for folder in folders if folder.is_dir()]) if trust else nullcontext()
    with in_reach, restoring_randomness():
        try:
            if "seed" in saved:  # A constructor may draw tensors that its state dict leaves out.
                seed_all(seed_key(saved["seed"], "model"))
            module = build("model", with_bases(saved["model"], bases, base_folders), given(info))
            processors = build("processors", saved["processors"], {})
            for path in (path for path in bases if bases[path]["library"] == "timm"):
                module.get_submodule(path).load_base(base_folders[path] / "model.safetensors")
            scale_scores(module, info)
            adapted = add_configured_lora(module, specs, saved.get("adapted"))
            by_name = {None: saved["task"]} if is_component(saved["task"]) else saved["task"]
            tasks = TaskAdapters({name: build_task(name, spec) for name, spec in by_name.items()})
        except (TypeError, AttributeError, LookupError, RuntimeError, AssertionError) as cause:
            if trust:  # It may be a bug in the project, whose traceback helps.
                raise
            raise DataError(f"{file} describes no model that can be built ({cause!s:.200}). Copy it again.") from cause
    load_weights(module, file.with_name(RunFolder(".").weights.name), {}, is_same_model=True)
    return TrainedModel(
        module=devices.place(module.eval(), torch.device(device)),
        info=info,
        processors=processors,
        device=torch.device(device),
        generation=saved.get("generation") or {},
        precision=saved.get("precision", "fp32"),
        tasks=tasks,
        adapted=adapted,
        base_models=bases,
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
