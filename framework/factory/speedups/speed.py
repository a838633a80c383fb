"""The choices that make an update fast, and that a model has to allow."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from framework.config.schema import Training
from framework.contracts import declares
from framework.distributed.across_ranks import AcrossRanks
from framework.distributed.backends.base import Backend
from framework.distributed.backends.support.flat_gradients import has_sparse_gradients
from framework.step.train_module import TrainModule
from framework.utils import recorder
from framework.utils.console import log


def unsafe_part(train_module: TrainModule) -> str | None:
    """The name of the first part that does not say `graph_safe`: the model, a loss or the update rule."""
    parts = [train_module.model, *train_module.losses.values(), train_module.rule]
    return next((type(part).__name__ for part in parts if part is not None and not declares(part, "graph_safe")), None)


def choose_recorder(train_module: TrainModule, backend: Backend, settings: Training) -> recorder.Recorder | None:
    """Return what records CUDA graphs, or None for eager updates. Call it before the backend wraps the model."""
    if not settings.cuda_graph or (settings.cuda_graph == "auto" and unsafe_part(train_module)):
        return None
    if (chosen := recorder.recorder_for(backend.world.device)) is None:
        return None  # The same config runs on a laptop.
    if problem := _graph_problem(train_module, backend, settings):
        log.warning(f"Going on without CUDA graphs: {problem}.")
        return None
    if not settings.deterministic:
        torch.backends.cudnn.benchmark = True  # Shapes are few, so the search for the best kernels pays.
    return chosen


def _graph_problem(train_module: TrainModule, backend: Backend, settings: Training) -> str | None:
    if train_module.rule is not None and not declares(train_module.rule, "graph_safe"):
        return "the update rule does not say graph_safe"  # It may keep gradients, which a replay would overwrite.
    if has_sparse_gradients(train_module):
        return "the size of a sparse gradient changes from batch to batch"
    causes = [f"losses.{name}" for name, loss in train_module.losses.items() if isinstance(loss, AcrossRanks)]
    if settings.sync_batchnorm:
        causes.insert(0, "training.sync_batchnorm")
    if causes and (settings.known_micro_batch_size or settings.batch_size) < settings.batch_size:
        return f"{causes[0]} spans the micro-batches"
    # Under a fixed order, a batch of one micro-batch stays on one rank.
    if causes and backend.world.size > 1 and not (settings.orders_sums and backend.orders_sums):
        return f"{causes[0]} needs collectives inside the forward pass"
    if not backend.keep_passes_local():
        return f"backend {type(backend).__name__} needs collectives inside the forward pass"
    return None


def use_fixed_shapes(model: nn.Module, settings: Training) -> None:
    """A model that lays its batches out itself, as a language model does, has `use_fixed_shapes`."""
    for module in model.modules() if settings.fixed_shapes else ():
        if method := getattr(module, "use_fixed_shapes", None):
            method()


def wants_channels_last(model: nn.Module, settings: Training) -> bool:
    wanted = settings.channels_last
    return declares(model, "channels_last") if wanted == "auto" else wanted


def use_channels_last(convolution: nn.Conv2d, weight_too: bool) -> None:
    """The output is converted whatever the weight's layout, so that dropout falls alike under every backend."""
    convolution.register_forward_hook(_to_channels_last)
    if weight_too:
        convolution.weight.data = convolution.weight.data.to(memory_format=torch.channels_last)


def _to_channels_last(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output.contiguous(memory_format=torch.channels_last) if output.dim() == 4 else output


def can_fuse(optimizer: type | Any, arguments: Mapping[str, Any], parameters: Iterable[Tensor]) -> bool:
    """Only Adam is fused. SGD's fused step fails if a first gradient comes late, or after a skipped step."""
    if optimizer not in (torch.optim.Adam, torch.optim.AdamW) or arguments.keys() & {"foreach", "differentiable"}:
        return False
    parameters = list(parameters)
    return len({getattr(parameter, "device_mesh", None) for parameter in parameters}) == 1 and all(
        parameter.is_floating_point()
        and parameter.device.type in ("cpu", "cuda")
        and (parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last))
        for parameter in parameters
    )
