"""The choices that make an update fast, and that a model has to allow."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from framework.config.schema import Training
from framework.distributed.across_ranks import AcrossRanks
from framework.distributed.backends.base import Backend
from framework.distributed.backends.support.flat_gradients import has_sparse_gradients
from framework.step.cuda_graphs import recorder
from framework.step.train_module import TrainModule
from framework.utils.console import log


def declares(module: nn.Module, name: str) -> bool:
    """A subclass with a `forward` of its own does not inherit what was said of another."""
    for holder in (module, *type(module).__mro__):
        if name in vars(holder):
            return bool(getattr(module, name))
        if holder is not module and "forward" in vars(holder):
            break
    return False


def choose_recorder(
    train_module: TrainModule, backend: Backend, settings: Training, optimizers: int
) -> recorder.Recorder | None:
    """Before the backend wraps the model. None means eager updates."""
    world = backend.world
    is_safe = all(declares(part, "graph_safe") for part in (train_module.model, *train_module.losses.values()))
    if not settings.cuda_graph or (settings.cuda_graph == "auto" and not is_safe):
        return None
    if (chosen := recorder.recorder_for(world.device)) is None:
        return None  # The same config runs on a laptop.
    if train_module.rule is not None or optimizers > 1:
        log.warning("Going on without CUDA graphs: they replay only the default update, with one optimizer.")
        return None
    if has_sparse_gradients(train_module):
        log.warning("Going on without CUDA graphs: the size of a sparse gradient changes from batch to batch.")
        return None
    causes = ["training.sync_batchnorm"] * settings.sync_batchnorm
    causes += [f"losses.{name}" for name, loss in train_module.losses.items() if isinstance(loss, AcrossRanks)]
    if causes and (settings.micro_batch_size or settings.batch_size) < settings.batch_size:
        log.warning(f"Going on without CUDA graphs: {causes[0]} spans the micro-batches.")
        return None
    if (causes and world.coordinator.world_size > 1) or not backend.keep_passes_local():
        cause = causes[0] if causes else f"backend {type(backend).__name__}"
        log.warning(f"Going on without CUDA graphs: {cause} needs collectives inside the forward pass.")
        return None
    if not settings.deterministic:
        torch.backends.cudnn.benchmark = True  # Shapes are few, so the search for the best kernels pays.
    return chosen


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
    """Not SGD: its fused step fails on a parameter whose first gradient comes late, or after a skipped step."""
    if optimizer not in (torch.optim.Adam, torch.optim.AdamW) or arguments.keys() & {"foreach", "differentiable"}:
        return False
    parameters = list(parameters)
    return len({getattr(parameter, "device_mesh", None) for parameter in parameters}) == 1 and all(
        parameter.is_floating_point()
        and parameter.device.type in ("cpu", "cuda")
        and (parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last))
        for parameter in parameters
    )
