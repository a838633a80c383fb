"""The task of speech recognition: how a recording and its transcript become tensors, and what a prediction is."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from framework.contracts import Batch, Column, Columns, Output, Review, Sample
from framework.data.formats.cells import visible
from framework.data.processors.audio_io import Part, seconds_of, wave_of
from framework.errors import ConfigError, InputTooLarge, abridge
from framework.tasks.language.processing.text_format import TextFormat
from framework.tasks.language.processing.token_batches import UNSCORED
from framework.tasks.speech import ctc, whisper
from framework.tasks.speech.export import SpeechExport
from framework.tasks.speech.manifests import recordings_in
from framework.tasks.speech.metrics import edit_distance, normalized
from framework.tasks.speech.vocabulary import Speller, checkpoint_tokenizer, new_tokenizer
from framework.utils.imports import optional

_EXTRACTORS = ("WhisperFeatureExtractor", "Wav2Vec2FeatureExtractor", "SeamlessM4TFeatureExtractor")
_LONGEST_REQUEST = 3600  # Seconds. A small file can hold days of silence.


class SpeechRecognition:
    """Writes down what is said in a recording of any length.

    Args:
        speech: How the model wants its sounds and texts. The dataset fills it in from the model.
        characters: What the training transcripts add to a CTC model's vocabulary. The dataset fills it in.
        is_fine_tuned: Whether Whisper has been trained here, and so has lost its timestamps. The dataset fills it in.
        tokenizer: The files of a saved model's tokenizer. Lockstep fills them in.
    """

    generates = True
    columns: ClassVar[Mapping[str, Column]] = {"audio": Column("audio"), "text": Column("text", target=True)}

    def __init__(
        self,
        speech: dict[str, Any] | None = None,
        characters: list[str] | None = None,
        is_fine_tuned: bool = False,
        tokenizer: dict[str, str] | None = None,
    ) -> None:
        self.speech, self.characters, self._files = speech or {}, characters or [], tokenizer
        self.is_fine_tuned = is_fine_tuned

    def export_arguments(self) -> dict[str, Any]:
        speech = {name: value for name, value in self.speech.items() if name != "checkpoint"}
        return {"speech": speech, "tokenizer": TextFormat.of(self.tokenizer).files}

    def learn(self, texts: Iterable[str], trains: bool) -> dict[str, Any]:
        """Return the dataset's `info()`. A CTC vocabulary gains the characters that it lacks, but not in a baseline."""
        if self._is_whisper:
            self.is_fine_tuned |= trains
            return {"answer_room": self.speech["most_tokens"], "is_fine_tuned": self.is_fine_tuned}
        own = self._own_vocabulary()
        spell, found = Speller(own or new_tokenizer([])), set[str]()
        for text in texts if trains or not (own or self.characters) else ():
            found.update(spell(text))
        # Those of the run in `checkpoint.init_from` keep their rows of the head.
        self.characters = [*self.characters, *sorted(found - {*spell.ids, *self.characters})]
        # A checkpoint's tokenizer may have characters, or unused special tokens, for which its head has no row.
        size = 1 + max(self._speller.ids.values())
        return {"characters": self.characters, "vocab_size": size, "new_vocabulary": not own}

    def check(self, sample: Sample) -> None:
        if "text" not in sample or (seconds := seconds_of(sample["audio"])) > self.window:
            return
        tokens = self._tokens(sample["text"])
        if self._is_whisper and len(tokens) > (most := self.speech["most_tokens"]):
            raise ValueError(f"its transcript has {len(tokens):,} tokens, and Whisper writes at most {most}")
        if self._is_whisper and (marks := [own for own in tokens[:-1] if own >= tokens[-1]]):
            raise ValueError(f"its transcript holds {self.tokenizer.convert_ids_to_tokens(marks[0])}, a special token")
        if not self._is_whisper and (needed := _frames_for(tokens)) > (frames := self._frames(seconds * self.rate)):
            raise ValueError(
                f"its transcript is too long for its sound: CTC needs {needed:,} frames for it, and {seconds:g} "
                f"seconds give {frames:,}"
            )

    def encode(self, sample: Sample) -> dict[str, Any]:
        wave, size = wave_of(sample["audio"], self.rate), self.window * self.rate
        is_long = len(wave) > size
        item = {"prompt": _name_of(sample["audio"]), "samples": len(wave)}
        if self._is_whisper:
            at_pauses = self.is_fine_tuned or self.speech["extractor"].get(whisper.AT_PAUSES)
            whole = {"truncation": False, "padding": "longest"} if is_long and not at_pauses else {}
            pieces = whisper.cut_at_pauses(wave, size) if at_pauses else [wave]
            item["sound"] = [self._features(own, return_attention_mask=True, **whole) for own in pieces]
        else:
            # A sound of a few milliseconds would give no frame, or one from which no deviation can be taken.
            wave = np.pad(wave, (0, max(0, ctc.fewest_samples(self.speech["layers"]) - len(wave))))
            windows = ctc.windows_of(len(wave), size, self.speech["layers"])
            item["sound"] = [self._features(wave[span]) for span, _ in windows]
            item["kept_frames"] = [kept for _, kept in windows]
        if "text" not in sample:
            return item
        # Nothing says which words lie in which window, so a long recording has no loss. The metrics still score it.
        tokens = [] if is_long else self._tokens(sample["text"])
        item |= {"targets": torch.tensor(tokens, dtype=torch.long), "target_lengths": len(tokens)}
        return item | {"references": [sample["text"]], "seed": torch.initial_seed()}  # Each sample is seeded anew.

    def collate(self, items: Sequence[Mapping[str, Any]]) -> Batch:
        """Sounds stay in a list, so that none is padded to the length of another."""
        batch: dict[str, Any] = {name: [item[name] for item in items] for name in items[0]}
        return batch | ({"targets": pad_sequence(batch["targets"], True, UNSCORED)} if "targets" in batch else {})

    def make_batch(self, samples: Sequence[Mapping[str, Any]]) -> Batch:
        for sample in samples:
            if sample.keys() != {"audio"}:
                raise ConfigError(f"The model takes one input, audio, and got {abridge(sample) or 'none'}.")
        return self.collate([self.encode(dict(sample)) for sample in samples])

    def decode(self, output: Output, batch: Batch) -> Columns:
        return {"text": ["".join(self._text_of(own.tolist()) for own in row).strip() for row in output["transcripts"]]}

    def truth(self, batch: Batch) -> Columns:
        return {"references": batch["references"]}

    def review(self, row: Mapping[str, Any]) -> Review:
        """The error is the number of wrong, missing and added words."""
        said, heard = row["references"][0], row["text"]
        errors = edit_distance(normalized(heard).split(), normalized(said).split())
        return Review(errors, {"said": said, "heard": heard, "word errors": errors}, is_wrong=errors > 0)

    def read_file(self, path: Path) -> Iterator[tuple[Any, Mapping[str, Any]]]:
        return recordings_in(path)

    def limit_requests(self, model: Any, max_tokens: int | None) -> Callable[[Mapping[str, Any]], None]:
        return _refuse_long

    def export(self, model: Any, format: str, folder: Path) -> str:
        return SpeechExport(model, format).save(folder)

    @property
    def window(self) -> int:
        return int(self.speech["window"])

    @property
    def rate(self) -> int:
        return int(self.speech["extractor"]["sampling_rate"])

    @cached_property
    def extractor(self) -> Any:
        if (kind := self.speech["extractor"]["feature_extractor_type"]) not in _EXTRACTORS:
            raise ConfigError(f"The model's feature extractor is not one of {abridge(_EXTRACTORS)}.")
        derived = ("n_samples", "nb_max_frames")  # They follow from the window.
        settings = {name: value for name, value in self.speech["extractor"].items() if name not in derived}
        return getattr(optional("transformers"), kind)(**settings)

    @cached_property
    def tokenizer(self) -> Any:
        if self._files or self._is_whisper:
            return TextFormat(self._files or self.speech["checkpoint"]).tokenizer
        if not (own := self._own_vocabulary()):
            return new_tokenizer(self.characters)
        own.add_tokens(self.characters)
        return own

    @property
    def _is_whisper(self) -> bool:
        return "most_tokens" in self.speech

    @cached_property
    def _end(self) -> int:
        return int(self.tokenizer.convert_tokens_to_ids("<|endoftext|>"))

    @cached_property
    def _speller(self) -> Speller:
        return Speller(self.tokenizer)

    def _own_vocabulary(self) -> Any:
        return checkpoint_tokenizer(self.speech["checkpoint"]) if self.speech["has_head"] else None

    def _features(self, wave: Any, **options: Any) -> dict[str, Any]:
        return dict(self.extractor(wave, sampling_rate=self.rate, return_tensors="pt", **options))

    def _frames(self, samples: float) -> int:
        return ctc.frames_of(int(samples), self.speech["layers"])

    def _text_of(self, tokens: list[int]) -> str:
        if not self._is_whisper:
            return str(self.tokenizer.decode(tokens))
        # The ids of Whisper's special tokens and timestamps all follow that of a text's end.
        words = [token for token in tokens if token < self._end]
        return str(self.tokenizer.decode(words, clean_up_tokenization_spaces=False))

    def _tokens(self, text: str) -> list[int]:
        if not self._is_whisper:  # Only a held-out text can have other characters. They count in the metrics alone.
            return [self._speller.ids[own] for own in self._speller(text) if own in self._speller.ids]
        # Whisper starts a text with a space, but never writes one as a token of its own, as it would be in Chinese.
        text = " ".join(visible(text).split())
        tokens = self.tokenizer.encode(f" {text}", add_special_tokens=False, verbose=False)
        if self.tokenizer.decode(tokens[:1], clean_up_tokenization_spaces=False) == " ":
            tokens = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return [*tokens, self._end]


def _frames_for(tokens: Sequence[int]) -> int:
    """CTC needs a blank between two equal tokens."""
    return len(tokens) + sum(first == second for first, second in pairwise(tokens))


def _name_of(sound: Any) -> str:
    name = sound.file.name if isinstance(sound, Part) and isinstance(sound.file, Path) else "a sound"
    return f"{name} from second {sound.start:g}" if isinstance(sound, Part) and sound.start else name


def _refuse_long(sample: Mapping[str, Any]) -> None:
    seconds = 0.0
    with suppress(ValueError):  # Reading the sound says what is wrong with it.
        seconds = seconds_of(sample["audio"]) if isinstance(sample.get("audio"), bytes) else 0.0
    if seconds > _LONGEST_REQUEST:
        raise InputTooLarge("audio lasts over an hour. Divide it, or use lockstep infer.")
