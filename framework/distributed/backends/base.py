"""The backend interface. Its defaults train a whole model on each rank, and need nothing but `all_reduce`."""

import gc
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from framework.config.schema import Training
from framework.distributed.backends.support import from_sums
from framework.distributed.backends.support.flat_gradients import FlatGradients
from framework.distributed.control.coordinator import Coordinator
from framework.distributed.placement import Placement
from framework.errors import ConfigError
from framework.utils import devices
from framework.utils.process_state import evaluating, restoring_randomness


@dataclass(frozen=True)
class World:
    """What a backend knows of the job."""

    coordinator: Coordinator
    placement: Placement
    device: torch.device
    prepares: bool  # Whether this rank downloads and builds before the others.
    tp_size: int = 1  # So many neighbouring ranks split each layer, and work on the same samples. A backend sets it.

    @property
    def rank(self) -> int:
        return self.coordinator.rank

    @property
    def size(self) -> int:
        return self.coordinator.world_size

    @property
    def dp_rank(self) -> int:
        """Give the data-parallel rank, which decides the samples that this process gets."""
        return self.rank // self.tp_size

    @property
    def dp_size(self) -> int:
        return self.size // self.tp_size

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp_size

    def exchange(self, name: str, value: Any) -> list[Any]:
        """A barrier that gives every rank's JSON `value` to all, such as an address to connect to."""
        return self.coordinator.gather(name, value)


TALLY_SIZE = 256
# Gives a module's own tensors their device and values. Called on parents before their children.
Materialise = Callable[[nn.Module], None]
# Each item is a config key, and the reason why the backend cannot keep the promises with its value.
UnsupportedSettings = Iterator[tuple[str, str]]


class Backend:
    """A project's backend overrides `all_reduce` and, as it needs them, `setup`, `abort` and `teardown`."""

    max_world_size: int | None = None
    shards_state = False  # Whether each rank holds, and must save, a part of the state.
    shards_optimizer = False  # Whether each rank holds only a part of the optimizer's state.
    shards_passes = False  # Whether a forward pass holds collectives, so that all ranks must decode equally long.
    layer_sharding_key: str | None = None  # The key by which each call of a layer holds a collective, if one does.
    verifiable = True  # Whether `lockstep verify` can run it on several workers, and read its gradients.
    exposes_gradients = True  # Whether `finish_backward` leaves them in each parameter's `grad`.
    can_freeze = True  # Whether a parameter that trained at the start can be left out of later steps.
    keeps_strides = True  # Whether parameters may be channels-last. Shards have to be contiguous.
    holds_quantized = True  # Whether it can hold frozen weights that bitsandbytes has packed into bytes.
    orders_sums = False  # Whether it can add in a fixed order. On several ranks, that takes all_to_all and all_gather.
    saving_group: Any = None  # If so, a process group for the saves alone, since they run beside training.

    # If the size is above 0, each rank holds the whole state, and `finish_backward` sums the tally with the gradients.
    loss_tally_size = 0
    loss_tally: list[float] = []  # noqa: RUF012

    _model_check: Callable[[Callable[[], object]], None] | None = None  # Gets a forward pass, before the first one.
    _train_module: nn.Module | None = None
    _summed_at_once: Sequence[Tensor] = ()  # The parameters whose gradients `finish_backward` sums.
    _phase = "default"
    _flat: dict[str, FlatGradients] | None = None  # By phase.
    _saved_buffers: set[str] | None = None
    _undo: ExitStack | None = None

    def unsupported_settings(self, training: Training, targets: Mapping[str, Any]) -> UnsupportedSettings:
        """Name what the backend cannot do, before any worker starts. `targets` has the components' classes."""
        return iter(())

    def check_world_size(self, size: int) -> None:
        """Raise if it cannot lay out that many workers."""

    def setup(self, world: World) -> None:
        self.world = world

    def keep_passes_local(self) -> bool:
        """Ask, before `wrap`, that no collective run inside a forward or backward pass. Return whether none will."""
        return True

    def wrap(self, train_module: nn.Module, materialise: Materialise) -> nn.Module:
        """Put the model and its losses on the device. Return what to call for a training pass."""
        self._place(train_module, materialise)
        self._summed_at_once = list(train_module.parameters())
        shapes = self.world.exchange("parameters", repr([tuple(item.shape) for item in self._summed_at_once]))
        if odd := [rank for rank, theirs in enumerate(shapes) if theirs != shapes[0]]:
            raise ConfigError(f"model: its parameters have other shapes on rank {odd[0]} than on rank 0.")
        for parameter in self._summed_at_once:
            self._take_rank_zeros([parameter])
        self.share_buffers()
        return train_module

    def begin_training(self, wrapped: nn.Module, optimizer: Optimizer, training: Training) -> nn.Module:
        """Return what to call for a training pass, once the weights and the optimizer's state have been restored."""
        return wrapped

    def check_model(self, forward: Callable[[], object]) -> None:
        """Check once that the wrapped model computes alike. Each pass of training or evaluation calls this first."""
        if (check := self._model_check) and self._train_module:
            with evaluating(self._train_module), restoring_randomness():  # So that there is no dropout.
                check(forward)
            self._model_check = None

    def abandon_pass(self) -> bool:
        """Undo what a pass that failed on every rank has left, and return whether another can follow."""
        return not self.shards_state

    def begin_phase(self, phase: str) -> None:
        """Note an update rule's phase before its backward pass. Phases may train and run different modules."""
        self._phase = phase

    def accumulating(self) -> AbstractContextManager[Any]:
        """Return the context for the passes of each micro-batch but an update's last."""
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def finish_backward(self) -> None:
        """Leave every rank with the sum, not the mean, of all gradients, after an update's last micro-batch."""
        trainable = [parameter for parameter in self._summed_at_once if parameter.requires_grad]
        self._flat = by_phase = self._flat or {}
        if self._phase not in by_phase or list(map(id, trainable)) != list(map(id, by_phase[self._phase].parameters)):
            by_phase[self._phase] = FlatGradients(trainable, self.loss_tally_size)
        self.loss_tally = by_phase[self._phase].sum(self.all_reduce, self.loss_tally, self.world.device)
        self.share_buffers()

    def share_buffers(self) -> None:
        """Rank 0's buffers, such as BatchNorm's running statistics, become everyone's."""
        assert self._train_module is not None
        if self._saved_buffers is None:  # The rest are constants or caches, whose size may differ among ranks.
            self._saved_buffers = self._train_module.state_dict().keys() & {
                name for name, buffer in self._train_module.named_buffers() if buffer.layout == torch.strided
            }
        if saved := self._saved_buffers:
            self._take_rank_zeros(buffer for name, buffer in self._train_module.named_buffers() if name in saved)

    def step(self, clip_and_step: Callable[[], None]) -> None:
        """Turn the gradients into new weights."""
        clip_and_step()

    def plain_state(self) -> AbstractContextManager[Any]:
        """Every rank enters this to save the state, or to load weights. An engine's own layout is set aside in it."""
        return nullcontext()

    def all_reduce(self, tensor: Tensor) -> None:
        """Sum a floating-point or int32 tensor over the data-parallel ranks, in place, with the same bits on each."""
        raise NotImplementedError(f"{type(self).__name__} needs an all_reduce(tensor).")

    def broadcast(self, data: Tensor, source: int) -> None:
        """Give a flat tensor of bytes the values that it has on rank `source`."""
        from_sums.broadcast(data, self.world.rank == source, self.all_reduce)

    def all_to_all(self, received: Tensor, sizes: list[int], sent: Tensor) -> None:
        """Deal equal slices of a flat tensor to the ranks, and receive `sizes` elements from each in turn."""
        raise NotImplementedError(f"{type(self).__name__} needs an all_to_all(received, sizes, sent).")

    def all_gather(self, whole: Tensor, part: Tensor) -> None:
        """Fill a flat tensor with each rank's `part` in turn."""
        raise NotImplementedError(f"{type(self).__name__} needs an all_gather(whole, part).")

    def gather(self, value: Any) -> list[Any]:
        """Every rank's picklable value, on rank 0; elsewhere, an empty list."""
        world = self.world
        return from_sums.collect(value, range(world.size), world.rank == 0, world, self.all_reduce)

    def share(self, value: Any, source: int) -> Any:
        """The picklable value of rank `source`, on every rank."""
        return from_sums.collect(value, [source], True, self.world, self.all_reduce)[0]

    def abort(self) -> None:
        """Release whatever waits for another rank. Any thread may call this after a failure."""

    def teardown(self, failed: bool) -> None:
        """Undo `setup` and `wrap`, however far they got."""
        train_module, self._train_module, self._summed_at_once, self._flat = self._train_module, None, (), None
        with self._undoing:
            if train_module is not None:
                train_module.zero_grad()
                if self.world.device.type not in ("cpu", "xla"):
                    # After an error on the device, every call raises it again, which must not replace the first cause.
                    with suppress(RuntimeError) if failed else nullcontext():
                        train_module.cpu()
                        gc.collect()
                        devices.release_memory(self.world.device)

    @property
    def _undoing(self) -> ExitStack:
        """What `teardown` unwinds, last of all."""
        self._undo = self._undo or ExitStack()
        return self._undo

    def _set_variables(self, **values: object) -> None:
        """Set environment variables until teardown. None removes one."""
        for name, value in values.items():
            self._undoing.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)

    def _default_variables(self, **values: object) -> None:
        self._set_variables(**{name: value for name, value in values.items() if name not in os.environ})

    def _place(self, train_module: nn.Module, materialise: Materialise) -> nn.Module:
        self._train_module = train_module
        for module in train_module.modules():
            materialise(module)
        return devices.place(train_module, self.world.device)

    @torch.no_grad()
    def _take_rank_zeros(self, tensors: Iterable[Tensor]) -> None:
        """Give the tensors rank 0's values, with one broadcast for each type."""
        by_type: dict[torch.dtype, list[Tensor]] = {}
        for tensor in tensors:
            by_type.setdefault(tensor.dtype, []).append(tensor)
        for members in by_type.values():
            flat = torch.cat([tensor.flatten() for tensor in members])
            self.broadcast(flat.view(torch.uint8), 0)
            parts = flat.split([tensor.numel() for tensor in members])
            torch._foreach_copy_(members, [part.view_as(tensor) for tensor, part in zip(members, parts, strict=True)])


def _set_variable(name: str, value: object) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = str(value)
