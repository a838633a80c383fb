"""A speech recogniser of transformers: Whisper, or a model with a CTC head."""

from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import nn

from framework.contracts import Batch
from framework.data.builder import Needs
from framework.errors import SettingError
from framework.models.pretrained import transformers_zoo
from framework.tasks.speech import ctc, whisper
from framework.utils.pretrained import fetching

WhisperTask = Literal["transcribe", "translate"] | None
_CTC_WINDOW = 120  # Seconds. Attention grows with the square of a sound's length.


class SpeechRecognizer(nn.Module):
    """Transcribes speech with Whisper, or with a CTC model such as wav2vec 2.0, HuBERT, WavLM or Wav2Vec2-BERT.

    Args:
        name: The model on the hub or in a folder.
        language: For Whisper, the spoken language, such as `de` or `german`. By default it is the checkpoint's own
            or, if that names none, it is detected in each recording.
        task: For Whisper, whether the texts are in the spoken language or translated into English. By default it is
            the checkpoint's own, which is usually `transcribe`.
        window: The most seconds that the model hears at once. By default it is 30 for Whisper and 120 for a CTC model.
            Whisper pads every sound to its window, so a shorter one trains much faster on short recordings.
        pretrained: Whether to load the weights of `name`. Otherwise only its architecture is taken.
        config: Changes to the model's config in transformers, such as `{apply_spec_augment: true}`.
        generation_config: What a saved Whisper knows of its special tokens. Lockstep fills it in.
        vocab_size: The number of tokens that a CTC head must have. The dataset fills it in.
        new_vocabulary: Whether that vocabulary was made from the transcripts alone. The dataset fills it in.
    """

    accepts_lora = generates = calls_vary = True

    def __init__(
        self,
        name: str | None = None,
        language: str | None = None,
        task: WhisperTask = None,
        window: PositiveInt | None = None,
        pretrained: bool = True,
        config: dict[str, Any] | None = None,
        generation_config: dict[str, Any] | None = None,
        vocab_size: int | None = None,
        new_vocabulary: bool = False,
    ) -> None:
        super().__init__()
        given = _config_of(name, config)
        self.is_whisper = given.model_type == "whisper"
        # A saved model starts from the checkpoint's shapes too, so that it can load the base of its adapters.
        self._saved = transformers_zoo.saved_config(given)
        kind = "AutoModelForSpeechSeq2Seq" if self.is_whisper else "AutoModelForCTC"
        self.network = transformers_zoo.build(kind, name, given, pretrained)
        if self.is_whisper:
            generation = generation_config or whisper.generation_of(name or "", given, language, task)
            whisper.prepare(self.network, generation, _window_of(given, window))
            self._saved["generation_config"] = generation
        else:
            ctc.prepare(self.network, vocab_size, new_vocabulary)

    @staticmethod
    def data_needs(
        name: str | None = None,
        language: str | None = None,
        task: WhisperTask = None,
        window: int | None = None,
        config: dict[str, Any] | None = None,
    ) -> Needs:
        if not name:
            raise ValueError("it needs a name, whose checkpoint says how to prepare sounds.")
        given = _config_of(name, config)
        with fetching(name) as transformers:
            extractor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False).to_dict()
        speech = {"checkpoint": name, "window": _window_of(given, window), "extractor": extractor}
        if given.model_type == "whisper":
            extractor["chunk_length"] = speech["window"]
            if speech["window"] < _window_of(given, None):  # Its timestamps could point beyond such a window.
                extractor[whisper.AT_PAUSES] = True
            generation = whisper.generation_of(name, given, language, task)
            speech["most_tokens"] = given.max_target_positions - len(whisper.prefix_of(generation))
        elif language or task:
            raise SettingError(f"model.{'language' if language else 'task'}", "is only for Whisper. Set it to null.")
        else:
            speech["layers"] = ctc.layers_of(given)
            speech["has_head"] = any(own.endswith("ForCTC") for own in given.architectures or ())
        return {"speech": speech}

    def export_arguments(self) -> dict[str, Any]:
        return self._saved

    def forward(self, batch: Batch) -> dict[str, Any]:
        """Return the tokens of each transcript if the batch has `generation`, and otherwise the sum of the losses."""
        family = whisper if self.is_whisper else ctc
        if "generation" in batch:
            return {"transcripts": family.transcribe(self.network, batch)}
        if not (rows := [row for row, length in enumerate(batch.get("target_lengths", ())) if length]):
            return {"token_loss": torch.zeros((), device=self.network.device)}
        return {"token_loss": family.summed_loss(self.network, batch, rows)}


def _config_of(name: str | None, settings: dict[str, Any] | None) -> Any:
    config = transformers_zoo.make_config(name, settings, {"model_type": "wav2vec2"})
    if config.model_type != "whisper" and not ctc.is_supported(config):
        raise ValueError(f"it takes Whisper, or wav2vec 2.0 and its kin, and not this {config.model_type}.")
    # With layer drop, an update would leave whole layers without a gradient, and the library turns it off under FSDP.
    drops = [key for key in ("layerdrop", "encoder_layerdrop", "decoder_layerdrop") if hasattr(config, key)]
    config.update({key: 0.0 for key in drops if key not in (settings or {})})
    return config


def _window_of(config: Any, window: int | None) -> int:
    if config.model_type != "whisper":
        return window or _CTC_WINDOW
    most: int = config.max_source_positions // whisper.POSITIONS_A_SECOND
    if window and window > most:
        raise SettingError("model.window", f"is {window}, and this Whisper hears at most {most} seconds at once.")
    return window or most
