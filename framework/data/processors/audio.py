"""Sound to tensors: log-mel features with SpecAugment, or what a pretrained model was trained on."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from framework.data.processors.audio_io import wave_of
from framework.data.processors.base import Item
from framework.errors import abridge
from framework.utils.imports import optional

_EXTRACTORS = ("Wav2Vec2FeatureExtractor", "WhisperFeatureExtractor")
_WINDOW, _HOP = 0.025, 0.010  # Seconds.
_USUAL_SECONDS = 30.0
_FLOOR = 1e-8  # This is 80 dB below a file's loudest band.


class AudioProcessor:
    """Turns a sound into log-mel features of (frames, mels), less their mean, or into what a pretrained model reads.

    Args:
        sample_rate: The rate to which sounds are resampled. By default it is the model's, or else 16,000.
        max_seconds: The longest sound, by default 30 s. Of a longer one, training takes a random part and evaluation
            the start.
        mels: The number of mel bands.
        frequency_masks: How many ranges of bands SpecAugment hides in training (Park et al., 2019).
        time_masks: How many ranges of frames it hides.
        mask_share: The largest share of its axis that one mask hides.
        extractor: The settings of a pretrained model's feature extractor. Its checkpoint fills it in.
    """

    def __init__(
        self,
        sample_rate: Annotated[int, Field(ge=1000, le=384_000)] | None = None,
        max_seconds: PositiveFloat | None = None,
        mels: Annotated[PositiveInt, Field(le=512)] = 64,
        frequency_masks: NonNegativeInt = 0,
        time_masks: NonNegativeInt = 0,
        mask_share: Annotated[float, Field(gt=0, lt=1)] = 0.15,
        extractor: dict[str, Any] | None = None,
    ) -> None:
        self._given_rate, self._mels = sample_rate, mels
        self._given_seconds, self.max_seconds = max_seconds, max_seconds or _USUAL_SECONDS
        self._masks, self._mask_share = (time_masks, frequency_masks), mask_share
        self._settings: dict[str, Any] = {}
        self.configure({"extractor": extractor})

    def configure(self, wanted: Mapping[str, Any]) -> None:
        self._settings = settings = self._settings or wanted.get("extractor") or {}
        self._rate = settings.get("sampling_rate") or self._given_rate or 16_000
        if not settings:
            return
        if settings.get("feature_extractor_type") not in _EXTRACTORS:
            raise ValueError(f"the model's feature extractor is not one of {abridge(_EXTRACTORS)}.")
        if self._given_rate not in (None, self._rate):
            raise ValueError(f"the pretrained model listens at {self._rate} Hz. Leave out audio_processor.sample_rate.")
        if any(self._masks) and self._gives_waves:
            raise ValueError("the model reads the waveform, which has no bands to mask. Set both masks to 0.")
        self.max_seconds = min(self.max_seconds, settings.get("chunk_length", math.inf))

    def __call__(self, sound: Any, training: bool = False, sample_id: object = None) -> dict[str, Any]:
        """`sound` is a path, a file's bytes, or (samples, rate) as soundfile reads them."""
        wave = self._wave(sound, training, sample_id)
        wave = np.pad(wave, (0, max(0, round(_WINDOW * self._rate) - len(wave))))
        features, length = self._extracted(wave) if self._settings else self._log_mel(torch.from_numpy(wave))
        if training:
            self._mask(features[:length])
        return {"audio": features, "audio_length": length}

    def collate(self, items: Sequence[Item]) -> dict[str, Any]:
        if "audio" not in items[0]:
            return {}
        audio = nn.utils.rnn.pad_sequence([item["audio"] for item in items], batch_first=True)
        lengths = [item["audio_length"] for item in items]  # A list stays on the host.
        mask = torch.arange(audio.shape[1]) < torch.tensor(lengths)[:, None]
        return {"audio": audio, "audio_mask": mask, "audio_length": lengths}

    def info(self) -> dict[str, Any]:
        return {} if self._settings else {"mels": self._mels}

    def export_arguments(self) -> dict[str, Any]:
        own = {"sample_rate": self._rate, "max_seconds": self.max_seconds, "mels": self._mels}
        return own | {"frequency_masks": 0, "time_masks": 0, "extractor": self._settings or None}

    @property
    def has_chosen_length(self) -> bool:
        return self._given_seconds == self.max_seconds

    @property
    def _gives_waves(self) -> bool:
        return bool(self._settings.get("feature_extractor_type") == _EXTRACTORS[0])

    def _wave(self, sound: Any, training: bool, sample_id: object) -> Any:
        def start(latest: int) -> int:
            return int(torch.randint(latest + 1, ())) if training else 0

        return wave_of(sound, self._rate, self.max_seconds, start, sample_id)

    def _log_mel(self, wave: Tensor) -> tuple[Tensor, int]:
        window, bands = self._analysis
        size, hop = 2 * (bands.shape[1] - 1), round(_HOP * self._rate)
        spectrum = torch.stft(wave, size, hop, len(window), window, pad_mode="constant", return_complex=True)
        power = (bands @ (spectrum.real.square() + spectrum.imag.square())).T
        logs = power.clamp(min=max(_FLOOR * float(power.max()), 1e-20)).log()
        return ((logs - logs.mean()) / 4).contiguous(), len(logs)

    @cached_property
    def _analysis(self) -> tuple[Tensor, Tensor]:
        """The window, and triangles that are evenly spaced on the mel scale of HTK."""
        window = torch.hann_window(round(_WINDOW * self._rate))
        frequencies = torch.linspace(0, self._rate / 2, 2 ** len(window).bit_length() // 2 + 1)
        edges = 700 * torch.linspace(0, math.log1p(self._rate / 1400), self._mels + 2).expm1()[:, None]
        rising, falling = (
            (frequencies - edges[:-2]) / edges.diff(dim=0)[:-1],
            (edges[2:] - frequencies) / edges.diff(dim=0)[1:],
        )
        return window, torch.minimum(rising, falling).clamp(min=0)

    def _extracted(self, wave: Any) -> tuple[Tensor, int]:
        found = self._extractor(wave, sampling_rate=self._rate, return_tensors="pt")
        if self._gives_waves:
            return found["input_values"][0], len(wave)
        features = found["input_features"][0].T.contiguous()
        return features, min(len(features), -(-len(wave) // self._extractor.hop_length))

    @cached_property
    def _extractor(self) -> Any:
        return getattr(optional("transformers"), self._settings["feature_extractor_type"])(**self._settings)

    def _mask(self, features: Tensor) -> None:
        for axis, count in enumerate(self._masks):
            for _ in range(count):
                width = int(torch.randint(int(self._mask_share * features.shape[axis]) + 1, ()))
                features.narrow(axis, int(torch.randint(features.shape[axis] - width + 1, ())), width).zero_()
