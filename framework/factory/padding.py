"""Telling a run that would compute mostly padding what to set."""

from collections.abc import Sized

import numpy as np
from torch import nn

from framework.config.schema import Training
from framework.data.loading.batches import SampleReader
from framework.data.loading.lengths import Lengths
from framework.data.loading.sampler import MicroBatchSplitter, permute
from framework.data.loading.streams import is_stream
from framework.data.processors.text import TextProcessor
from framework.distributed.backends.base import World
from framework.factory.datasets import Data
from framework.utils.console import log

_TEXTS_TRIED = 512
_FEWEST_TOKENS = 500  # In an update. Fewer take no time, however they are padded.


def has_lengths(reader: SampleReader) -> bool:
    if is_stream(reader.dataset) or (lengths := getattr(reader.dataset, "lengths", None)) is None:
        return False
    return isinstance(lengths, Lengths) or (isinstance(lengths, Sized) and len(lengths) == len(reader.dataset))


def advise_on_padding(data: Data, model: nn.Module, settings: Training, world: World, has_graphs: bool) -> None:
    reader, processor = data.readers["train"], getattr(data.builder, "text_processor", None)
    if not has_lengths(reader):
        if settings.sort_by_length and (is_stream(reader.dataset) or data.may_reorder):
            log.warning("training.sort_by_length does nothing here. It needs a dataset with indices and `lengths`.")
        return
    if settings.compile and "text_lengths" in next(iter(data.first_batches["train"].values())):
        log.warning("Conversations differ in length, and each length is compiled anew. Set training.compile=false.")
    if not isinstance(processor, TextProcessor) or processor.padding == "full":
        return
    if settings.compile or has_graphs:
        if processor.buckets is None:
            log.warning("Each length of text is compiled or recorded anew. Set a few dataset.text_processor.buckets.")
        return
    if world.device.type == "cpu" and getattr(getattr(model, "text_encoder", None), "packed", False):
        return
    if (share := _padding_share(reader, processor, settings, world.dp_size)) <= 0.5:
        return
    keys = ["dataset.text_processor.buckets=null"] * (processor.buckets is not None)
    keys += ["training.sort_by_length=true"] * (not settings.sort_by_length)
    if (settings.micro_batch_size or settings.batch_size) > (quarter := max(8, settings.batch_size // 4)):
        keys.append(f"training.micro_batch_size={quarter}")
    if keys:
        log.info(f"Hint: about {share:.0%} of the tokens are padding. A new run is faster with {' '.join(keys)}")


def _padding_share(reader: SampleReader, processor: TextProcessor, settings: Training, world_size: int) -> float:
    size, known = len(reader.dataset), reader.dataset.lengths
    batch_size = min(size, settings.batch_size, 4 * _TEXTS_TRIED)
    count = max(1, min(size, _TEXTS_TRIED) // batch_size) * batch_size
    batches = np.array([known[index] for index in permute(np.arange(count), size, 0).tolist()]).reshape(-1, batch_size)
    batches = -np.sort(-batches) if settings.sort_by_length else batches
    spans = MicroBatchSplitter(settings.micro_batch_size, 0, world_size).split(batch_size)
    computed = sum(len(span) * processor.width(int(batch[span].max())) for batch in batches for span in spans)
    return 0.0 if computed < _FEWEST_TOKENS * len(batches) else float(1 - batches.sum() / computed)
