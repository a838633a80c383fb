"""A trained model in the format of transformers or peft, checked against `predict` from raw input.

The model's own answers are taken first, so that it can be dropped before the export is loaded. The export is loaded
by its `example.py`, and asked through `pipeline` or, where the library has none for its kind, through its class.
"""

import runpy
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from framework.errors import ConfigError, abridge
from framework.inference.export.scripts import write_example
from framework.inference.model import TrainedModel
from framework.models.pretrained import four_bit
from framework.models.pretrained.sources import source_of
from framework.utils.imports import optional
from framework.utils.pretrained import fetching, quiet_transformers

FORMATS = ("transformers", "peft")
TOLERANCE = 1e-3  # A share of the outputs' size.


class HubExport(ABC):
    """The steps that all tasks share. A subclass says how its inputs are saved, and how answers are compared."""

    peft_task_type: str | None = None
    template = "inference/export/hub_example.py.template"  # A task's own extends it, and so keeps its `load`.

    def __init__(self, model: TrainedModel, format: str, kind: type[nn.Module]) -> None:
        """What is exported is the `network` of the model's only part of that `kind`, which may be the model itself."""
        if format not in FORMATS:
            raise ConfigError(f"There is no format '{format}'. Use onnx, torch, transformers or peft.")
        found = {path: part for path, part in model.module.named_modules() if isinstance(part, kind)}
        if len(found) != 1 or any(getattr(part, "image_encoder", None) for part in found.values()):
            raise ConfigError(
                f"This {type(model.module).__name__} has layers that transformers has no class for. Only causal_lm, "
                "seq2seq, model=transformers and a pretrained image_to_text can be exported so, or a module that holds "
                "one of them. Use --format onnx, or ship the run's model/."
            )
        ((path, holder),) = found.items()
        self.model, self._format = model, format
        self.holder: Any = holder
        self._adapted, self._base = model.adapted.get(path), model.base_models.get(path)
        if format == "peft" and not self._base:
            raise ConfigError(
                "The run trained no adapters on a pretrained model (model.lora). Use --format transformers."
            )

    @abstractmethod
    def save_processors(self, folder: Path) -> None: ...

    @abstractmethod
    def describe(self, network: Any) -> None:
        """Put into the network's configs what its scores stand for, or how it generates."""

    @abstractmethod
    def take_answers(self) -> dict[str, Any]:
        """Keep the model's own answers for `compare`, and return the values for the template of `example.py`."""

    @abstractmethod
    def compare(self, loaded: Any, folder: Path) -> None:
        """Refuse unless what `example.py` has loaded gives those answers."""

    def save_beside_adapter(self, folder: Path) -> None:
        # transformers would take a folder with a config.json for a whole model.
        self.holder.network.config.save_pretrained(folder / "base_config")

    @torch.no_grad()
    def save(self, folder: Path) -> str:
        """Return a sentence on the entry point through which the export gave the model's answers."""
        module, network, left_out = self.model.module, self.holder.network, self._left_out()
        base = next(filter(None, map(source_of, network.parameters()))).name if self._base else None
        is_quantized = bool(four_bit.quantized_layers(network))
        # The four bits depend on the type that they were made from, so an adapter's base is loaded in that again.
        quantized_from = network.dtype if is_quantized and self._format == "peft" else None
        with quiet_transformers(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="peft|transformers")
            self.save_processors(folder)
            if self._adapted:
                if is_quantized:
                    four_bit.compute_in_float32(network)
                else:
                    _restore_float32(network, base)
                values = self.take_answers()
                (self._save_adapter if self._format == "peft" else self._save_merged)(self._adapted.peft_model, folder)
            else:
                self._save_whole(network, folder)
                module.float()
                values = self.take_answers()
            values |= {"is_adapter": self._format == "peft", "model_class": type(network).__name__}
            values["quantized_from"] = quantized_from and str(quantized_from).removeprefix("torch.")
            write_example(self.template, values, folder)
            self.holder.to_empty(device="meta")  # A large model is never held twice.
            example = runpy.run_path(str(folder / "example.py"))
            try:
                loaded = example["load"](base=base, dtype=quantized_from or torch.float32)
                if quantized_from:
                    four_bit.compute_in_float32(loaded.model if values["task"] else loaded[0])
                self.compare(loaded, folder)
            except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
                refuse(f"it fails with {type(error).__name__}: {' '.join(str(error).split()):.300}")
        entry = f'pipeline("{values["task"]}")' if values["task"] else values["model_class"]
        return f"From raw input, {entry} answers as predict does. Its example.py shows the call.{left_out}"

    def _left_out(self) -> str:
        held = set(self.holder.parameters())
        others = [name for name, parameter in self.model.module.named_parameters() if parameter not in held]
        return f"\nIt leaves out the parameters of your own module: {abridge(others)}." if others else ""

    def _save_adapter(self, wrapped: Any, folder: Path) -> None:
        assert self._base
        config = wrapped.peft_config["default"]
        config.base_model_name_or_path, config.revision = self._base["name"], self._base["revision"]
        wrapped.save_pretrained(folder, save_embedding_layers=False)
        if self.peft_task_type:
            config.task_type, config.inference_mode = self.peft_task_type, True
            config.save_pretrained(folder)
        (folder / "README.md").unlink(missing_ok=True)  # A form with every answer left open.
        self.describe(self.holder.network)
        self.save_beside_adapter(folder)

    def _save_merged(self, wrapped: Any, folder: Path) -> None:
        if four_bit.quantized_layers(wrapped):
            wrapped = _on_dequantized_base(wrapped)
        _untie_adapted(self.holder.network)
        self._save_whole(wrapped.merge_and_unload(), folder)

    def _save_whole(self, network: Any, folder: Path) -> None:
        self.describe(network)
        network.save_pretrained(folder)


def compare_tensors(name: str, ours: Tensor, theirs: Tensor, tolerance: float) -> None:
    if ours.shape != theirs.shape:
        refuse(f"its {name} have the shape {list(theirs.shape)}, and not {list(ours.shape)}")
    size = ours.nan_to_num(0, 0, 0).abs().max().clamp(min=1)
    gap = float((ours - theirs).masked_fill(ours == theirs, 0).abs().max() / size)
    if not gap <= tolerance:
        refuse(f"its {name} differ by {gap:.2g} of their size")


def refuse(problem: str) -> NoReturn:
    raise ConfigError(
        f"Under transformers, the export would not answer as `predict` does: {problem}.\n"
        "Ship the run's model/ instead, and use load_model or lockstep serve."
    )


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


def _on_dequantized_base(wrapped: Any) -> Any:
    """The adapters were trained on the quantised values. peft would quantise their sum again, and round them away."""
    peft, config = optional("peft"), wrapped.peft_config["default"]
    adapters = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)
    four_bit.dequantize(network := wrapped.unload())
    wrapped = peft.get_peft_model(network, config)
    peft.set_peft_model_state_dict(wrapped, adapters)
    return wrapped


def _untie_adapted(network: Any) -> None:
    """Merging into a weight that two layers share would change both."""
    names = Counter(parameter for _, parameter in network.named_parameters(remove_duplicate=False))
    for layer in [own.base_layer for own in network.modules() if hasattr(own, "lora_A")]:
        if names[getattr(layer, "weight", None)] > 1:
            if network.config.is_encoder_decoder:
                raise ConfigError("An adapter sits on the shared embedding, and cannot be merged. Use --format peft.")
            layer.weight = nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
            network.config.tie_word_embeddings = network.config.get_text_config().tie_word_embeddings = False
