"""An optimizer's state between two layouts: by parameter, as checkpoints hold it, and ZeRO's slices of flat tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from framework.errors import ConfigError


class ZeroState:
    """DeepSpeed rebuilds the groups of the optimizer that it gets, so it gets a twin. Schedulers keep the original."""

    def __init__(self, optimizer: Optimizer, deepspeed: Any) -> None:
        self._plain, self._utils = optimizer, deepspeed.utils
        trainable = [[item for item in group["params"] if item.requires_grad] for group in optimizer.param_groups]
        self._numbers = [number for number, members in enumerate(trainable) if members]
        groups = [optimizer.param_groups[number] | {"params": list(trainable[number])} for number in self._numbers]
        self.flat_optimizer: Optimizer = type(optimizer)(groups)  # type: ignore[call-arg]

    def follow_schedule(self) -> None:
        for number, twin in zip(self._numbers, self.flat_optimizer.param_groups, strict=True):
            twin.update({key: value for key, value in self._plain.param_groups[number].items() if key != "params"})
        self._plain.zero_grad()
        self._plain.step()  # With no gradient it changes nothing, and a scheduler sees that a step was made.

    def scatter(self, zero: Any) -> None:
        """Move what a checkpoint has restored into this rank's slices."""
        self._zero = zero
        for flat, members in self._flat_groups():
            states = [self._plain.state.get(parameter, {}) for parameter in members]
            if len({(len(state), float(state.get("step", 0))) for state in states}) > 1:
                raise ConfigError(
                    "backend=deepspeed cannot continue this run: some parameters have had more steps than others.\n"
                    "Use backend=ddp or fsdp."
                )
            self.flat_optimizer.state[flat] = {
                key: value if key == "step" else torch.zeros_like(flat) for key, value in states[0].items()
            }
            self._link(flat, members)
            for parameter, state in zip(members, states, strict=True):
                for key, value in state.items():
                    if key != "step":
                        self._set(parameter, key, value)
        self._plain.state.clear()

    @contextmanager
    def gathered(self, keep: bool) -> Iterator[None]:
        """Every rank enters. Where `keep`, the original optimizer has the whole state meanwhile, on the CPU."""
        for flat, members in self._flat_groups():
            self._link(flat, members)
            for parameter in members:
                for key, value in self.flat_optimizer.state.get(flat, {}).items():
                    whole = value if key == "step" else self._utils.safe_get_full_optimizer_state(parameter, key)
                    if keep:
                        self._plain.state[parameter][key] = whole.cpu()
        try:
            yield
        finally:
            self._plain.state.clear()

    def _flat_groups(self) -> Iterator[tuple[Tensor, list[Tensor]]]:
        zero = self._zero
        if hasattr(zero, "fp32_partitioned_groups_flat"):  # Stage 3.
            return zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True)
        return zip(zero.single_partition_of_fp32_groups, zero.bit16_groups, strict=True)

    def _link(self, flat: Tensor, members: list[Tensor]) -> None:
        """Tell each parameter where its state is. DeepSpeed does so once, when only the first group has any."""
        if hasattr(members[0], "_hp_mapping"):  # Stages 1 and 2.
            linkage = self._utils.mixed_precision_linkage
            linkage.lazy_init_hp_params_optimizer_state(members, flat, self.flat_optimizer.state)

    def _set(self, parameter: Any, key: str, whole: Tensor) -> None:
        if not hasattr(parameter, "ds_id"):
            self._utils.safe_set_full_optimizer_state(parameter, whole, key)
            return
        # At stage 3, that function fails where the ranks do not divide the parameter evenly.
        local = self._utils.safe_get_local_optimizer_state(parameter, key)
        own = whole.flatten()[len(local) * torch.distributed.get_rank() :][: len(local)]
        padded = torch.nn.functional.pad(own, (0, len(local) - len(own)))
        self._utils.safe_set_local_optimizer_state(parameter, padded, key)
