"""Layers that need care before the first update: those in `eval()`, lazy ones, and BatchNorm on one sample."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from framework.config.schema import Training
from framework.contracts import Batch
from framework.data.loading.sampler import MicroBatchSplitter
from framework.distributed.sync_batchnorm import BATCH_NORMS
from framework.errors import SettingError, abridge
from framework.step.train_module import TrainModule
from framework.utils.console import log
from framework.utils.process_state import modes_of, restoring_randomness, scratch_buffers, set_modes
from framework.utils.seeding import key, seed_all


def set_to_train(model: nn.Module) -> None:
    """What the constructor froze and put in `eval()` stays there. Libraries hand out trainable models in it too."""
    parts = dict(_parts_in_eval(model))
    kept = {name: part for name, part in parts.items() if _keeps_statistics(part) or not _is_trainable(part)}
    modes = {module: mode for part in kept.values() for module, mode in modes_of(part).items()}
    doubtful = {name: modes_of(part) for name, part in parts.items() if name not in kept}
    model.train()
    set_modes(modes)
    if thawed := [name or "the model" for name, before in doubtful.items() if _is_worth_a_warning(before)]:
        log.warning(
            f"model.train() has undone the constructor's eval() of {abridge(thawed, 3)}, which has weights to train. "
            "To keep it, freeze that part with requires_grad_(False), or call eval() in the model's own train()."
        )


def _parts_in_eval(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    if not module.training:
        yield name, module
        return
    for own, child in module.named_children():
        yield from _parts_in_eval(child, f"{name}.{own}".lstrip("."))


def _is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _keeps_statistics(module: nn.Module) -> bool:
    return bool(getattr(module, "track_running_stats", False))


def _is_worth_a_warning(before: dict[nn.Module, bool]) -> bool:
    thawed = [module for module, mode in before.items() if module.training and not mode]
    if hasattr(next(iter(before)), "from_pretrained"):  # Nobody called eval() on it.
        return any(_keeps_statistics(module) and not _is_trainable(module) for module in thawed)
    return any(_keeps_statistics(module) or "Drop" in type(module).__name__ for module in thawed)


def refuse_unregistered(part: nn.Module, setting: str) -> None:
    """torch does not look into a plain list or dict."""
    known = set(part.parameters())
    for prefix, module in part.named_modules():
        for name, value in vars(module).items():
            if any(parameter.requires_grad and parameter not in known for parameter in _parameters_in(value)):
                raise SettingError(
                    setting,
                    f"{f'{prefix}.{name}'.lstrip('.')} keeps layers in a plain {type(value).__name__}, so they would "
                    "be neither trained nor saved.\nUse nn.ModuleList, nn.ModuleDict or nn.ParameterList. If they are "
                    "meant to stay as they were built, freeze them with requires_grad_(False).",
                )


def _parameters_in(container: Any, depth: int = 3) -> Iterator[nn.Parameter]:
    if not depth or not isinstance(container, dict | list | tuple | set):
        return
    for item in islice(container.values() if isinstance(container, dict) else container, 1000):
        if isinstance(item, nn.Module):
            yield from item.parameters()
        elif isinstance(item, nn.Parameter):
            yield item
        else:
            yield from _parameters_in(item, depth - 1)


def size_lazy_layers(train_module: TrainModule, batches: Iterable[Batch], seed: int) -> None:
    """Run a sample through, since resuming, averaging and sharding need every shape beforehand."""
    if not _lazy_tensors(train_module):
        return
    modes, batches = modes_of(train_module), list(batches)
    in_training = {module: mode and not hasattr(module, "track_running_stats") for module, mode in modes.items()}
    with torch.no_grad(), restoring_randomness(), scratch_buffers(train_module):
        seed_all(key(seed, "forward", 1, 0))  # The key of the first pass, where they drew in the first release.
        for tried in (dict.fromkeys(modes, False), in_training):
            set_modes(tried)
            for batch in batches if _lazy_tensors(train_module) else ():
                train_module(batch, "cpu", 1, scored=False)
    set_modes(modes)
    if left := _lazy_tensors(train_module):
        raise SettingError("model", f"{abridge(left, 3)} is lazy, and a first pass does not reach it. Give its sizes.")


def _lazy_tensors(module: nn.Module) -> list[str]:
    tensors = (*module.named_parameters(), *module.named_buffers())
    return [name.removeprefix("model.") for name, tensor in tensors if is_lazy(tensor)]


def refuse_renormalising(model: nn.Module, world_size: int) -> None:
    for name, module in model.named_modules():
        if world_size > 1 and isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            message = f"{name} has max_norm, which rewrites the rows that a worker reads, and not the others' rows."
            raise SettingError("model", f"{message} Use one worker, or renormalise in a callback's after_update.")


def guard_batch_norm(model: nn.Module, last_batches: Sequence[int], settings: Training, world_size: int) -> None:
    """BatchNorm fails on one value a channel. The first pass shows whether a lone sample would give it that."""
    splitter = MicroBatchSplitter(settings.known_micro_batch_size, 0, 1 if settings.sync_batchnorm else world_size)
    sizes = {size: splitter.lengths(size) for size in (*last_batches, settings.batch_size)}
    if settings.compile in (True, "max-autotune") or not (lone := [size for size, own in sizes.items() if 1 in own]):
        return
    if settings.batch_size in lone:
        cause = "Choose a batch size and training.micro_batch_size that leave none, or set training.sync_batchnorm."
    else:
        cause = f"An epoch's last batch has {lone[0]}. Set training.drop_last=true, or another batch size."
    first_sizes = set().union(*sizes.values())

    def watch(name: str, norm: nn.Module) -> None:
        def check(_: nn.Module, inputs: Any) -> None:
            handle.remove()
            shape = inputs[0].shape if inputs and isinstance(inputs[0], Tensor) else ()
            if norm.training and shape and shape[0] in first_sizes and set(shape[2:]) <= {1}:
                raise SettingError("training.batch_size", f"the BatchNorm {name} would get one sample alone.\n{cause}")

        handle = norm.register_forward_pre_hook(check)

    for name, module in model.named_modules():
        if isinstance(module, BATCH_NORMS):
            watch(name, module)
