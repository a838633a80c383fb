"""Comparing an export for transformers or peft with `predict`, from raw input.

The model's own answers are taken first, so that it can be dropped before the export is loaded. The export is loaded
by its `example.py`, and asked through `pipeline` or, where the library has none for its kind, through its class.
"""

import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from framework.errors import ConfigError
from framework.inference.model import TrainedModel
from framework.step.forward import call_model
from framework.targets.kinds import kind_of
from framework.tasks.common.companions import rendered
from framework.tasks.common.examples import example_image, example_samples
from framework.tasks.common.text_pairs import reads_pairs
from framework.tasks.language.processing import template_text
from framework.tasks.language.processing.processor import ChatProcessor
from framework.tasks.language.prompts import generation_settings, prompt_batch
from framework.utils.files import write_text
from framework.utils.imports import optional

_TOLERANCE = 1e-3  # A share of the outputs' size.
_WITH_IMAGES = 2e-2  # The libraries' ways to resize differ by a grey level.
_QUESTIONS, _NEW_TOKENS = ("What is it?", "a"), 8  # The second is for a model with few positions.
_PIPELINES = {
    ("ForSequenceClassification", "text"): "text-classification",
    ("ForImageClassification", "image"): "image-classification",
}


class HubCheck:
    def __init__(self, model: TrainedModel) -> None:
        module: Any = model.module
        self._class, chat = type(module.network).__name__, model._processors.get("text")
        self._kind = _Writer(model, chat) if isinstance(chat, ChatProcessor) else _Scorer(model, self._class)

    def write_example(self, format: str, folder: Path) -> None:
        values = {"is_adapter": format == "peft", "model_class": self._class} | self._kind.example_values
        write_text(folder / "example.py", rendered("hub_example.py.template", values))

    def compare(self, folder: Path, base: str | None) -> str:
        example = runpy.run_path(str(folder / "example.py"))
        try:
            self._kind.compare(example["load"](base=base, dtype=torch.float32), folder)
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            _refuse(f"it fails with {type(error).__name__}: {' '.join(str(error).split()):.300}")
        task = self._kind.example_values["task"]
        return f'pipeline("{task}")' if task else self._class


class _Writer:
    """Its tokens are compared, since a text would hide a special token. A run that samples is compared greedily."""

    def __init__(self, model: TrainedModel, processor: ChatProcessor) -> None:
        module: Any = model.module
        self._processor, self._image = processor, example_image() if processor.reads_images else None
        self._is_seq2seq, self._decode = processor.encoder.seq2seq, processor.format.tokenizer.decode
        template = processor.format.processor.chat_template  # As it was exported.
        self._has_template = bool(template) and not processor.continues
        self._adds_marks = not template_text.is_plain(template)
        task = "image-text-to-text" if processor.reads_images else None if self._is_seq2seq else "text-generation"
        self.example_values: dict[str, Any] = {"task": task, "writes": True, "has_template": self._has_template}
        self.example_values |= {"adds_marks": self._adds_marks, "inputs": ["text", *["image"] * bool(self._image)]}
        positions = getattr(module.network.config.get_text_config(), "max_position_embeddings", None) or 2**30
        for question in _QUESTIONS:
            self._question, asked = question, {"text": question} | ({"image": self._image} if self._image else {})
            batch = prompt_batch([asked], processor)
            self._prompt = batch["input_ids"][0].tolist()
            if (room := positions - (1 if self._is_seq2seq else len(self._prompt))) >= _NEW_TOKENS:
                break
        count = min(_NEW_TOKENS, max(1, room), model._generation["max_new_tokens"])
        self._changes: dict[str, Any] = {"max_new_tokens": count}
        self._changes |= {"do_sample": False} if model._generation["do_sample"] else {}
        if fewest := model._generation["min_new_tokens"]:
            self._changes["min_new_tokens"] = min(fewest, count)
        batch["generation"] = generation_settings(model._generation, self._changes)
        (self._written,) = call_model(module, batch)["tokens"]
        self._logits = self._logits_of(module.network)

    def compare(self, loaded: Any, folder: Path) -> None:
        network, tokenizer = (loaded.model, loaded.tokenizer) if self.example_values["task"] else loaded
        prompt, written = self._generated(network, tokenizer) if self._is_seq2seq else self._piped(loaded)
        if prompt != self._prompt:
            _refuse(f"its prompt is {tokenizer.decode(prompt)!r:.300}, and not {self._decode(self._prompt)!r:.300}")
        _compare("logits", self._logits, self._logits_of(network), _TOLERANCE)
        stops = network.generation_config.eos_token_id
        written = written[: next((place for place, token in enumerate(written) if token in stops), None)]
        if (written, tokenizer.decode(written)) != (self._written, self._decode(self._written)):
            _refuse(f"it writes {tokenizer.decode(written)!r}, and not {self._decode(self._written)!r}")

    def _logits_of(self, network: Any) -> Tensor:
        """A few tokens could hide a small change of the weights."""
        ids = torch.tensor([self._processor.format.tokenizer(self._question).input_ids[:4]])
        logits: Tensor = network(input_ids=ids, **({"decoder_input_ids": ids} if self._is_seq2seq else {})).logits
        return logits

    def _piped(self, pipeline: Any) -> tuple[list[int], list[int]]:
        if self._image:
            parts = [{"type": "image", "image": self._image}, {"type": "text", "text": self._question}]
            messages = [{"role": "user", "content": parts}]
            (row,) = pipeline(text=messages, return_tensors=True, generate_kwargs=dict(self._changes))
        else:
            asked = [{"role": "user", "content": self._question}] if self._has_template else self._question
            (row,) = pipeline(asked, return_tensors=True, **self._changes)
        ids = list(map(int, row["generated_token_ids"]))
        return ids[: len(self._prompt)], ids[len(self._prompt) :]

    def _generated(self, network: Any, tokenizer: Any) -> tuple[list[int], list[int]]:
        text, messages = self._question, [{"role": "user", "content": self._question}]
        if self._has_template:
            text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        inputs = tokenizer(text, truncation=True, add_special_tokens=self._adds_marks, return_tensors="pt")
        output = network.generate(inputs.input_ids, attention_mask=inputs.attention_mask, **self._changes)
        return inputs.input_ids[0].tolist(), output[0, 1:].tolist()


class _Scorer:
    """A classifier, or any other model of `model=transformers`."""

    def __init__(self, model: TrainedModel, class_name: str) -> None:
        self._model, names = model, list(model._processors)
        found = (task for (end, name), task in _PIPELINES.items() if class_name.endswith(end) and names == [name])
        self.example_values: dict[str, Any] = {"task": next(found, None), "writes": False}
        self.example_values["inputs"] = names + ["text_pair"] * reads_pairs(model._processors)
        # The longer text is cut, as a user's may be. A dataset that recorded no inputs has no example.
        has_inputs = names or model._tensor_inputs
        self._samples = [example_samples(model, None, 1, length)[0] for length in (3, 600)] if has_inputs else []
        self._batches = [model._batch([sample], None) for sample in self._samples]
        self._outputs = [call_model(model.module, batch) for batch in self._batches]

    def compare(self, loaded: Any, folder: Path) -> None:
        for sample, batch, output in zip(self._samples, self._batches, self._outputs, strict=True):
            if self.example_values["task"]:
                self._compare_piped(loaded, sample, output["scores"])
                continue
            _compare_inputs(sample, batch, folder)
            self._model.module.network = loaded
            for name, found in call_model(self._model.module, batch).items():
                if isinstance(found, Tensor):
                    _compare(name, output[name], found, _TOLERANCE)

    def _compare_piped(self, pipeline: Any, sample: Mapping[str, Any], scores: Tensor) -> None:
        info, config = self._model.info, pipeline.model.config
        options: dict[str, Any] = {"top_k": scores.shape[1]} | ({"truncation": True} if "text" in sample else {})
        given = dict(sample) if "text" in sample else sample["image"]
        tolerance = _TOLERANCE if "text" in sample else _WITH_IMAGES

        def piped(**more: Any) -> Tensor:
            by_name = {row["label"]: row["score"] for row in pipeline([given], **options, **more)[0]}
            return torch.tensor([[by_name[config.id2label[number]] for number in range(scores.shape[1])]])

        _compare("scores", scores, piped(function_to_apply="none"), tolerance)
        if info.get("real_targets"):
            _compare("predictions", scores, piped(), tolerance)
        elif scores.shape[1] > 1:
            chances = torch.stack(list(kind_of(info).probabilities(scores).values()), 1)
            _compare("probabilities", chances, piped(), tolerance * max(1, float(scores.abs().max())))


def _compare_inputs(sample: Mapping[str, Any], batch: Mapping[str, Any], folder: Path) -> None:
    library = optional("transformers")
    if "text" in sample:
        tokenizer = library.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        found = tokenizer(sample["text"], sample.get("text_pair"), truncation=True).input_ids
        if found != batch["input_ids"][batch["text_mask"]].tolist():
            _refuse(f"its tokenizer gives other tokens for {sample['text']!r:.80}")
    if "image" in sample and "image" in batch:
        pixels = library.AutoImageProcessor.from_pretrained(folder)(sample["image"], return_tensors="pt").pixel_values
        _compare("pixels", batch["image"], pixels, _WITH_IMAGES)


def _compare(name: str, ours: Tensor, theirs: Tensor, tolerance: float) -> None:
    if ours.shape != theirs.shape:
        _refuse(f"its {name} have the shape {list(theirs.shape)}, and not {list(ours.shape)}")
    size = ours.nan_to_num(0, 0, 0).abs().max().clamp(min=1)
    gap = float((ours - theirs).masked_fill(ours == theirs, 0).abs().max() / size)
    if not gap <= tolerance:
        _refuse(f"its {name} differ by {gap:.2g} of their size")


def _refuse(problem: str) -> NoReturn:
    raise ConfigError(
        f"Under transformers, the export would not answer as `predict` does: {problem}.\n"
        "Ship the run's model/ instead, and use load_model or lockstep serve."
    )
