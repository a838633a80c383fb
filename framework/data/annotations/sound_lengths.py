"""How long a split's sounds are, and how many of them the model does not hear whole."""

import numpy as np
from numpy.typing import NDArray

from framework.data.annotations.samples import Samples
from framework.data.checks.shares import MOST_CUT
from framework.data.processors.audio import AudioProcessor
from framework.data.processors.audio_io import seconds_of
from framework.errors import SettingError

_TRIED = 50
_LEEWAY = 1.05  # Clips of "30 seconds" are often a little longer.


def sounds_note(train: Samples) -> str:
    lengths = _lengths(train)
    return f"Sounds: from {lengths.min():.2g} to {lengths.max():.3g} seconds, among {len(lengths)} of them."


def cut_sounds(split: str, samples: Samples, processor: AudioProcessor) -> dict[str, float]:
    """For `split_shares`. Too large a share is refused, unless the config has set the length."""
    share = float(np.mean(_lengths(samples) > _LEEWAY * processor.max_seconds))
    if share > MOST_CUT and not processor.has_chosen_length:
        raise SettingError(
            "dataset.audio_processor.max_seconds",
            f"about {share:.0%} of the {split} split's sounds would be cut at {processor.max_seconds:g} seconds.\n"
            f"Set it to a length that holds them, if the model takes that, or to {processor.max_seconds:g} if a part "
            "of each is enough.",
        )
    return {"cut_sound_share": share} if share else {}


def _lengths(samples: Samples) -> NDArray[np.float64]:
    tried = np.random.RandomState(0).permutation(len(samples))[:_TRIED]
    return np.array([seconds_of(samples.sound(int(index))) for index in np.sort(tried)])
