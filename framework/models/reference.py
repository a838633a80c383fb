"""The model as it was when its run began.

There is no second model. For one pass, new adapters are skipped, and copies of the starting weights stand in for the
trained ones. So a base model under LoRA is held once, and a backend has nothing more to wrap, sum or save.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from framework.utils import devices
from framework.utils.process_state import evaluating, overriding
from framework.utils.sharded import is_sharded, local_part, shard_like, whole


class Reference(nn.Module):
    """Turns the model, for a moment, into what it was when the run began. DPO and GRPO compare the model with that.

    Keep one as an attribute of an update rule that is a `torch.nn.Module`. Lockstep finds it, and gives it the
    starting weights at each start of the run and in each evaluation. No checkpoint holds them.

    Attributes:
        needs_all_ranks: Whether the backend shards the model, so that every rank must make the same passes.
    """

    def __init__(self) -> None:
        super().__init__()
        self.needs_all_ranks = False
        self._skipped: list[Any] = []  # These are layers with new adapters.
        self._copies: list[tuple[nn.Module, str, Tensor]] = []

    def keep(self, model: nn.Module, adapters_are_new: bool, needs_all_ranks: bool = False) -> None:
        """Take the model's present weights as the reference. A run calls this itself.

        Args:
            model: The model, on its device.
            adapters_are_new: Whether the reference is the model without its adapters.
            needs_all_ranks: Whether the backend shards the model.
        """
        self.needs_all_ranks = needs_all_ranks
        self._skipped = [layer for layer in model.modules() if adapters_are_new and hasattr(layer, "lora_A")]
        saved, copies = model.state_dict().keys(), dict[Tensor, Tensor]()  # A frozen base model is not among them.
        self._copies = []
        for path, tensor in (
            *model.named_parameters(remove_duplicate=False),
            *model.named_buffers(remove_duplicate=False),
        ):
            if path in saved and not (adapters_are_new and ".lora_" in path):
                if tensor not in copies:  # Tied weights share a copy.
                    copies[tensor] = tensor.detach().clone()
                owner, _, name = path.rpartition(".")
                self._copies.append((model.get_submodule(owner), name, copies[tensor]))

    @contextmanager
    def applied(self, model: nn.Module) -> Iterator[None]:
        """Inside this block, the model is the reference. It is in evaluation mode, and records no gradients.

        Args:
            model: The model that the update rule is given.
        """
        with evaluating(model), ExitStack() as undo:
            for layer in self._skipped:
                undo.enter_context(overriding(layer, "forward", layer.base_layer))
            shards: dict[Tensor, Tensor] = {}
            for owner, name, copy in self._copies:
                present: Any = getattr(owner, name)
                if is_sharded(present) and present.device_mesh == getattr(copy, "device_mesh", None):
                    shards[present] = copy  # FSDP has yet to gather this layer, and will read the shard.
                else:
                    undo.enter_context(overriding(owner, name, shard_like(whole(copy), present)))
            _exchange(shards)
            undo.callback(_exchange, shards)
            yield


def _exchange(shards: dict[Tensor, Tensor]) -> None:
    """FSDP gathers on streams of its own, which must neither be reading a shard now nor begin too early."""
    accelerators = {shard.device for shard in shards if not shard.is_cpu}
    for device in accelerators:
        devices.synchronize(device)
    for first, second in shards.items():
        kept = local_part(first).clone()
        local_part(first).copy_(local_part(second))
        local_part(second).copy_(kept)
    if shards:  # FSDP gathers into the same tensors each time, so autocast would reuse its casts of the other weights.
        torch.clear_autocast_cache()
    for device in accelerators:
        devices.synchronize(device)


def remove_dropout(model: nn.Module) -> None:
    """Make the model compute in training what it computes in an evaluation.

    Evaluation mode as a whole would do that too, but transformers then ignores activation checkpointing.
    """
    for module in model.modules():
        if any(word in type(module).__name__ for word in ("Drop", "StochasticDepth", "BatchNorm")):
            module.eval()
        for name, value in vars(module).items():  # Attention layers apply a rate themselves, even that of a Dropout.
            is_rate = "drop" in name or name == "jitter_noise" or (name == "p" and isinstance(module, nn.Dropout))
            if is_rate and isinstance(value, float):
                setattr(module, name, 0.0)
