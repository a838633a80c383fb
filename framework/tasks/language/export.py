"""A language model, with its tokenizer and chat template, in the format of transformers or peft."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from framework.config.tree import as_list
from framework.inference.export.examples import example_samples
from framework.inference.export.hugging_face import TOLERANCE, HubExport, compare_tensors, refuse
from framework.inference.generation import generation_settings
from framework.inference.model import TrainedModel
from framework.tasks.language.models.base import LanguageModel
from framework.tasks.language.models.text import CausalLM, Seq2Seq
from framework.tasks.language.processing import template_text
from framework.tasks.language.processing.processor import ChatProcessor
from framework.tasks.language.prompts import prompt_batch
from framework.utils.files import read_json, write_text
from framework.utils.imports import optional

_PROBE = "Hello"
_QUESTIONS, _NEW_TOKENS = ("What is it?", "a"), 8  # The second is for a model with few positions.


class GenerationExport(HubExport):
    """Tokens are compared, since a text would hide a special token. A run that samples is compared greedily."""

    def __init__(self, model: TrainedModel, format: str, processor: ChatProcessor) -> None:
        super().__init__(model, format, LanguageModel)
        self._processor = processor
        if isinstance(self.holder, CausalLM | Seq2Seq):
            self.peft_task_type = "CAUSAL_LM" if isinstance(self.holder, CausalLM) else "SEQ_2_SEQ_LM"

    def save_processors(self, folder: Path) -> None:
        _save_chat(self._processor, self.model.info.get("scored_marks", {}), folder)

    def save_beside_adapter(self, folder: Path) -> None:
        super().save_beside_adapter(folder)
        self.holder.network.generation_config.save_pretrained(folder)

    def describe(self, network: Any) -> None:
        """With this config, the library's `generate` gives what the run gave."""
        defaults = self.holder.generation_defaults
        unknown = ("seed", "val_prompts", "examples", "num_completions", "batch_size")
        run = {name: own for name, own in self.model.generation.items() if own is not None and name not in unknown}
        stops = dict.fromkeys([*self._processor.stop_ids, *as_list(defaults.get("eos_token_id"))])
        values = defaults | run | {"eos_token_id": list(stops), "pad_token_id": self.model.info["pad_id"]}
        unused = ["length_penalty", "early_stopping"] if run["num_beams"] == 1 else []
        if run["do_sample"]:
            values = {"top_k": 0} | values  # The library's default is 50.
        else:
            unused.append("temperature")
        used = {name: value for name, value in values.items() if name not in unused}
        network.generation_config = optional("transformers").GenerationConfig(**used)

    def take_answers(self) -> dict[str, Any]:
        processor, model = self._processor, self.model
        self._image = example_samples(model.task, 1, 1)[0].get("image")
        self._is_seq2seq, self._decode = processor.encoder.seq2seq, processor.format.tokenizer.decode
        template = processor.format.processor.chat_template  # As it was exported.
        self._has_template = bool(template) and not processor.continues
        self._adds_marks = not template_text.is_plain(template)
        task = "image-text-to-text" if processor.reads_images else None if self._is_seq2seq else "text-generation"
        self._pipeline = task
        positions = getattr(self.holder.network.config.get_text_config(), "max_position_embeddings", None) or 2**30
        for question in _QUESTIONS:
            self._question, asked = question, {"text": question} | ({"image": self._image} if self._image else {})
            batch = prompt_batch([asked], processor)
            self._prompt = batch["input_ids"][0].tolist()
            if (room := positions - (1 if self._is_seq2seq else len(self._prompt))) >= _NEW_TOKENS:
                break
        count = min(_NEW_TOKENS, max(1, room), model.generation["max_new_tokens"])
        self._changes: dict[str, Any] = {"max_new_tokens": count}
        self._changes |= {"do_sample": False} if model.generation["do_sample"] else {}
        if fewest := model.generation["min_new_tokens"]:
            self._changes["min_new_tokens"] = min(fewest, count)
        batch["generation"] = generation_settings(model.generation, self._changes)
        if "tokens" not in (output := model.run({**batch, "task": model.part} if model.part else batch)):
            refuse("the model gives no `tokens` to compare with")
        (self._expected,) = output["tokens"]
        self._logits = self._logits_of(self.holder.network)
        values = {"task": task, "generates": True, "has_template": self._has_template, "adds_marks": self._adds_marks}
        return values | {"inputs": ["text", "image"] if self._image else ["text"]}

    def compare(self, loaded: Any, folder: Path) -> None:
        network, tokenizer = (loaded.model, loaded.tokenizer) if self._pipeline else loaded
        prompt, tokens = self._generated(network, tokenizer) if self._is_seq2seq else self._piped(loaded)
        if prompt != self._prompt:
            refuse(f"its prompt is {tokenizer.decode(prompt)!r:.300}, and not {self._decode(self._prompt)!r:.300}")
        compare_tensors("logits", self._logits, self._logits_of(network), TOLERANCE)
        stops = network.generation_config.eos_token_id
        tokens = tokens[: next((place for place, token in enumerate(tokens) if token in stops), None)]
        if (tokens, tokenizer.decode(tokens)) != (self._expected, self._decode(self._expected)):
            refuse(f"it generates {tokenizer.decode(tokens)!r}, and not {self._decode(self._expected)!r}")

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


def _save_chat(processor: ChatProcessor, scored_marks: Mapping[str, int], folder: Path) -> None:
    own, encoder = processor.format.processor, processor.encoder
    frame = processor.system, processor.prefix, processor.suffix, encoder.takes_parts
    templates = encoder.template.standalone(processor.thinks) if encoder.template else _plain_templates(processor)
    framed = {name: template_text.with_frame(text, *frame) for name, text in templates.items()}
    own.chat_template = framed if len(framed) > 1 else framed.get("default")
    if encoder.seq2seq:
        processor.format.tokenizer.model_max_length = encoder.max_length
    own.save_pretrained(folder)
    unwritten = {*processor.unwritten_ids, *encoder.checkpoint_stops}
    _keep_in_texts([mark for mark, number in scored_marks.items() if number not in unwritten], folder)


def _plain_templates(processor: ChatProcessor) -> dict[str, str]:
    """A model without a template gets one only if its prompt is more than the user's text, tokenized as usual."""
    tokenizer, question = processor.format.tokenizer, [{"role": "user", "content": _PROBE}]
    ours = processor.prompt(question)["input_ids"].tolist()
    if processor.continues or ours == tokenizer(_PROBE).input_ids:
        return {}
    marked = tokenizer(_PROBE, return_special_tokens_mask=True)
    tokens, is_added = tokenizer.convert_ids_to_tokens(marked.input_ids), marked.special_tokens_mask
    before = "".join(tokens[: is_added.index(0)])
    after = "".join(tokens[len(tokens) - is_added[::-1].index(0) :]) if processor.encoder.seq2seq else ""
    # SentencePiece puts a space before a text's first word, and some tokenizers leave it out after a mark.
    text = before + processor.prefix + _PROBE + processor.suffix + after
    space = "" if tokenizer(text, add_special_tokens=False).input_ids == ours else " "
    return {"default": template_text.plain_template(before + space, after, tokenizer.eos_token)}


def _keep_in_texts(marks: Collection[str], folder: Path) -> None:
    """transformers drops special tokens from what a model generates, and these are part of its answers."""
    if not marks or not (folder / "tokenizer.json").exists():
        return
    definition, settings = read_json(folder / "tokenizer.json"), read_json(folder / "tokenizer_config.json")
    for token in (*definition["added_tokens"], *settings.get("added_tokens_decoder", {}).values()):
        token["special"] &= token["content"] not in marks
    for key in ("extra_special_tokens", "additional_special_tokens"):
        if isinstance(settings.get(key), list):
            settings[key] = [token for token in settings[key] if token not in marks]
    for name, content in (("tokenizer.json", definition), ("tokenizer_config.json", settings)):
        write_text(folder / name, json.dumps(content, ensure_ascii=False, indent=2))
