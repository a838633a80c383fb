"""Encoders of sound. Each gives the same result however far a sound is padded."""

from collections.abc import Sequence
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from framework.contracts import Batch
from framework.data.builder import Fraction, Needs
from framework.models.encoders.base import Encoded, Encoder, masked_mean, read
from framework.models.pretrained import transformers_zoo
from framework.utils.pretrained import fetching

_KERNEL = 5


class AudioConvEncoder(Encoder):
    """Encodes log-mel features with convolutions along time, which are trained from scratch.

    Args:
        mels: The number of mel bands. The dataset fills it in.
        channels: The channels of each stage. Each stage after the first halves the frames.
        depth: The number of convolutions in a stage.
        dropout: The share of units that dropout drops.
        frozen: Whether to keep the encoder as it is. It then learns nothing, has no dropout, and keeps its BatchNorm
            statistics.
    """

    channels_last = True  # It is not graph_safe, since each batch of sound has its own length.

    def __init__(
        self,
        mels: int,
        channels: Sequence[PositiveInt] = (128, 128, 192),
        depth: PositiveInt = 2,
        dropout: Fraction = 0.0,
        frozen: bool = False,
    ) -> None:
        super().__init__()
        self.layers, self.size = nn.ModuleList(), mels
        for stage, outputs in enumerate(channels):
            for layer in range(depth):
                self.layers.append(_Convolution(self.size, outputs, 2 if stage and not layer else 1, dropout))
                self.size = outputs
        self.freeze_if(frozen)

    @staticmethod
    def data_needs() -> Needs:
        return {"audio": {}}

    def forward(self, batch: Batch) -> Encoded:
        frames, mask = read(batch, "audio"), read(batch, "audio_mask")
        for layer in self.layers:
            frames, mask = layer(frames, mask)
        loudest = frames.masked_fill(~mask[..., None], -torch.inf).amax(1)
        return Encoded(frames, mask, (masked_mean(frames, mask) + loudest) / 2)


class _Convolution(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, dropout: float) -> None:
        super().__init__()
        self.convolution = nn.Conv1d(inputs, outputs, _KERNEL, stride, _KERNEL // 2)
        self.norm, self.dropout = nn.LayerNorm(outputs), nn.Dropout(dropout)
        self._stride, self._adds = stride, stride == 1 and inputs == outputs

    def forward(self, frames: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        found = self.convolution((frames * mask[..., None]).transpose(1, 2)).transpose(1, 2)
        found = self.dropout(nn.functional.gelu(self.norm(found)))
        return frames + found if self._adds else found, mask[:, :: self._stride]


class TransformersAudioEncoder(Encoder):
    """Encodes a sound with wav2vec 2.0 or Whisper's encoder. The mean of its frames stands for the sound.

    Args:
        name: The model on the hub or in a folder.
        pretrained: Whether to load the weights of `name`. Otherwise only its architecture is taken.
        config: Changes to the model's config in transformers, such as `{num_hidden_layers: 2}`.
        frozen: Whether to keep the encoder as it is. It then learns nothing, has no dropout, and keeps its BatchNorm
            statistics.
    """

    channels_last = True  # It is not graph_safe, since each batch of sound has its own length.

    def __init__(
        self,
        name: str | None = None,
        pretrained: bool = True,
        config: dict[str, Any] | None = None,
        frozen: bool = False,
    ) -> None:
        super().__init__()
        self._config = _config_of(name, config)
        network = transformers_zoo.build("AutoModel", name, self._config, pretrained)
        self._is_whisper = self._config.model_type == "whisper"
        self.network, self.size = network.get_encoder() if self._is_whisper else network, self._config.hidden_size
        if self._is_whisper:
            self.network.embed_positions.requires_grad_(False)  # Sinusoids, which loading has made trainable.
        else:
            # Its authors fine-tune it with this part frozen.
            self.network.feature_extractor._freeze_parameters()  # noqa: SLF001 - HuBERT has no public method for it.
        self.freeze_if(frozen)

    @staticmethod
    def data_needs(name: str | None = None, config: dict[str, Any] | None = None) -> Needs:
        is_whisper = _config_of(name, config).model_type == "whisper"
        with fetching(name or "") as transformers:
            usual = transformers.WhisperFeatureExtractor if is_whisper else transformers.Wav2Vec2FeatureExtractor
            extractor = (
                transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False) if name else usual()
            )
        return {"audio": {"extractor": extractor.to_dict()}}

    def forward(self, batch: Batch) -> Encoded:
        if self._is_whisper:  # It always hears 30 seconds, padding and all.
            tokens, mask = self.network(read(batch, "audio").transpose(1, 2))[0], read(batch, "audio_mask")[:, ::2]
        else:
            tokens, mask = self._of_waves(read(batch, "audio"), read(batch, "audio_length"))
        return Encoded(tokens, mask, masked_mean(tokens, mask))

    def _of_waves(self, waves: Tensor, lengths: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The first convolution normalises over time, and would count the padding. So it gets each sound alone."""
        network = self.network
        own = [network.feature_extractor(wave[None, :length])[0].T for wave, length in zip(waves, lengths, strict=True)]
        present = [frames.new_ones(len(frames), dtype=torch.bool) for frames in own]
        frames, mask = (nn.utils.rnn.pad_sequence(parts, batch_first=True) for parts in (own, present))
        return network.encoder(network.feature_projection(frames)[0], attention_mask=mask)[0], mask

    def export_arguments(self) -> dict[str, Any]:
        return transformers_zoo.saved_config(self._config)


def _config_of(name: str | None, settings: dict[str, Any] | None) -> Any:
    config = transformers_zoo.make_config(name, settings, {"model_type": "wav2vec2"})
    if config.model_type not in ("wav2vec2", "whisper") or getattr(config, "add_adapter", False):
        raise ValueError(f"it takes wav2vec2 without an adapter, or whisper, and not this {config.model_type}.")
    if config.model_type == "wav2vec2":
        # Ranks would skip different layers, which FSDP cannot follow. The masks are left out with their embedding.
        own = {"layerdrop": 0.0, "mask_time_prob": 0.0, "mask_feature_prob": 0.0}
        config.update({key: value for key, value in own.items() if key not in (settings or {})})
    return config
