"""A speech recogniser with its tokenizer and feature extractor, in the format of transformers or peft."""

import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from framework.data.processors.audio_io import wave_of
from framework.errors import ConfigError
from framework.inference.export.examples import example_samples
from framework.inference.export.hugging_face import FORMATS, TOLERANCE, HubExport, compare_tensors, refuse
from framework.inference.model import TrainedModel
from framework.tasks.speech import whisper
from framework.tasks.speech.model import SpeechRecognizer

_TENTHS, _NEW_TOKENS = 10, 8  # The generated sound lasts a second, and Whisper's text for it is kept short.


class SpeechExport(HubExport):
    template = "tasks/speech/example.py.template"

    def __init__(self, model: TrainedModel, format: str) -> None:
        if format not in FORMATS:
            raise ConfigError(f"A speech recogniser is not exported as {format}. Use --format transformers.")
        super().__init__(model, format, SpeechRecognizer)
        self._task = model.task.own

    def save_processors(self, folder: Path) -> None:
        self._task.tokenizer.save_pretrained(folder)
        if self.holder.is_whisper:
            setattr(self._task.extractor, whisper.AT_PAUSES, True)
        self._task.extractor.save_pretrained(folder)

    def save_beside_adapter(self, folder: Path) -> None:
        super().save_beside_adapter(folder)
        if self.holder.is_whisper:
            self.holder.network.generation_config.save_pretrained(folder)

    def describe(self, network: Any) -> None:
        if self.holder.is_whisper:
            options = whisper.search_options(network, self.model.generation)
            if options["num_beams"] == 1:
                options.pop("length_penalty", None)
            network.generation_config.update(**options)
            network.generation_config.return_timestamps = False  # The pipeline then refuses a long sound.

    def take_answers(self) -> dict[str, Any]:
        (sample,), is_whisper = example_samples(self.model.task, 1, _TENTHS), self.holder.is_whisper
        self._wave = wave_of(sample["audio"], self._task.rate)
        (self._inputs,) = self._task.encode(sample)["sound"]
        count = min(_NEW_TOKENS, self.model.generation["max_new_tokens"])
        self._changes = {"max_new_tokens": count, "min_new_tokens": 0, "do_sample": False} if is_whisper else {}
        self._text = self.model.predict(**sample, generation=self._changes)["text"]
        self._logits = self._logits_of(self.holder.network)
        values = {"task": "automatic-speech-recognition", "generates": is_whisper, "inputs": ["audio"]}
        return values | {
            "window": self._task.window,
            "cut_at_pauses": inspect.getsource(whisper.cut_at_pauses).rstrip(),
        }

    def compare(self, loaded: Any, folder: Path) -> None:
        compare_tensors("logits", self._logits, self._logits_of(loaded.model), TOLERANCE)
        greedy = {"temperature": 0.0} if self.model.generation["do_sample"] and self._changes else {}
        if (text := loaded(self._wave, **self._changes, **greedy)["text"].strip()) != self._text:
            refuse(f"it hears {text!r:.200}, and not {self._text!r:.200}")

    def _logits_of(self, network: Any) -> Tensor:
        """A short text could hide a small change of the weights."""
        start = {"decoder_input_ids": torch.tensor([[0, 1, 2]])} if self.holder.is_whisper else {}
        logits: Tensor = network(**self._inputs, **start).logits
        return logits
