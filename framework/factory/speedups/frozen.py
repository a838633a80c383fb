"""`training.precompute_frozen`: a frozen encoder runs once a sample, before the first update."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from framework.config.schema import Training
from framework.contracts import declares
from framework.data.loading.batches import SampleReader
from framework.distributed.backends.base import Backend
from framework.errors import SettingError
from framework.models.encoders.base import Encoder
from framework.step.train_module import TrainModule
from framework.step.transfer import to_device
from framework.utils import devices
from framework.utils.activity import doing
from framework.utils.console import log

_AT_ONCE = 32  # Always the same samples together, so that a vector's rounding depends on neither ranks nor resumes.


@doing("running the frozen encoders")
def precompute_frozen(root: TrainModule, reader: SampleReader, settings: Training, backend: Backend) -> None:
    """Every rank calls this, once the weights are in place. Evaluations run the encoders themselves."""
    if not settings.precompute_frozen:
        return
    encoders = dict(_frozen_encoders(root.model, reader.dataset))
    if not encoders or backend.shards_state or root.rule is not None:
        raise SettingError(
            "training.precompute_frozen",
            "needs a shipped model that reads one vector from an encoder with frozen=true, and a table or image folder "
            "that does not augment that input. It goes with neither an update_rule nor a backend that shards.",
        )
    log.info(f"Encoding {len(reader.dataset):,} samples once, with the frozen {' and '.join(encoders)} encoder.")
    with backend.world.coordinator.no_timeout():
        tables = _encode_own_share(encoders, reader, settings, backend)
    backend.world.coordinator.barrier("samples encoded")
    for name, table in tables.items():
        backend.all_reduce(table := table.to(backend.world.device))  # The other ranks' rows are zero.
        reader.precomputed[f"{name}_pooled"] = table.cpu()
        encoders[name].precomputed = f"{name}_pooled"


def _frozen_encoders(model: nn.Module, dataset: Any) -> Iterator[tuple[str, Encoder]]:
    if not (declares(model, "reads_pooled") and declares(model, "graph_safe")):
        return
    for name in sorted(getattr(dataset, "fixed_inputs", ())):
        encoder = getattr(model, f"{name}_encoder", None)
        if isinstance(encoder, Encoder) and encoder.is_frozen:
            yield name, encoder


@torch.no_grad()
def _encode_own_share(
    encoders: dict[str, Encoder], reader: SampleReader, settings: Training, backend: Backend
) -> dict[str, Tensor]:
    world, count = backend.world, len(reader.dataset)
    tables = {name: torch.zeros(count, encoder.size) for name, encoder in encoders.items()}
    for start in range(world.dp_rank * _AT_ONCE, count, world.dp_size * _AT_ONCE):
        indices = list(range(start, min(start + _AT_ONCE, count)))
        batch = to_device(reader.read_batch(indices, 0, indices), world.device)
        with devices.autocast(world.device.type, devices.PRECISIONS[settings.precision]):
            for name, encoder in encoders.items():
                tables[name][indices] = encoder(batch).pooled.float().cpu()
    return tables
