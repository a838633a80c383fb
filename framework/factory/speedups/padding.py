"""Whether sorting an update's samples by their length saves padding, and leaves the update as it is."""

from collections.abc import Sized

from torch import nn

from framework.config.schema import Training
from framework.contracts import declares
from framework.data.loading.batches import SampleReader
from framework.data.loading.lengths import Lengths
from framework.data.loading.streams import is_stream
from framework.factory.layer_kinds import has_batch_norm


def has_lengths(reader: SampleReader) -> bool:
    if is_stream(reader.dataset) or (lengths := getattr(reader.dataset, "lengths", None)) is None:
        return False
    return isinstance(lengths, Lengths) or (isinstance(lengths, Sized) and len(lengths) == len(reader.dataset))


def gains_from_sorting(reader: SampleReader, model: nn.Module, settings: Training, mixes_samples: bool) -> bool:
    """Sort only if nothing can compare the samples of a micro-batch, since sorting changes which those are.

    A causal model packs its samples. Sorted, the first micro-batch would only need more memory than the others.
    """
    is_cut = (settings.known_micro_batch_size or settings.batch_size) < settings.batch_size
    treats_samples_apart = declares(model, "graph_safe") and not has_batch_norm(model) and not mixes_samples
    return is_cut and treats_samples_apart and has_lengths(reader) and not hasattr(model, "graph_inputs")
