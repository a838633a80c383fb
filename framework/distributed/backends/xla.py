"""One process that drives XLA's devices, such as a TPU host's."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from framework.config.schema import Training
from framework.distributed.backends.base import Materialise, UnsupportedSettings, World
from framework.distributed.backends.single import Single
from framework.errors import ConfigError
from framework.utils.imports import optional, require


class XLA(Single):
    """Trains with PyTorch/XLA, in one process.

    Args:
        spmd: Whether each micro-batch is sharded over all devices.
        debug: Whether each compilation is explained.
    """

    keeps_strides = orders_sums = holds_quantized = False
    _mesh: Any = None

    def __init__(self, spmd: bool = False, debug: bool = False) -> None:
        self._spmd, self._debug = spmd, debug

    @staticmethod
    def check_arguments() -> None:
        require("torch_xla")

    def unsupported_settings(self, training: Training, targets: Mapping[str, Any]) -> UnsupportedSettings:
        if training.precision == "fp16":
            yield "training.precision", "backend=xla has no loss scaling. Use bf16."
        if training.compiles:
            yield "training.compile", "backend=xla compiles every update itself. Turn this off."
        if training.device in ("cuda", "mps"):
            yield "training.device", "backend=xla takes the device that PJRT_DEVICE names. Use auto."

    def setup(self, world: World) -> None:
        if self._debug:
            self._set_variables(PT_XLA_DEBUG=1)
        self._default_variables(TF_CPP_MIN_LOG_LEVEL=2)  # Or SPMD warns of its own future at each compilation.
        self._xla, runtime = optional("torch_xla"), optional("torch_xla.runtime")
        # Its own is_spmd() reads a variable, which each run's teardown removes. The mode itself stays.
        if vars(self._xla).setdefault("lockstep_spmd", self._spmd) != self._spmd:
            raise ConfigError("backend.spmd: XLA cannot change this in a process that has used it. Start a new one.")
        if self._spmd:
            runtime.use_spmd()
            count = runtime.global_runtime_device_count()
            self._mesh = optional("torch_xla.distributed.spmd").Mesh(np.arange(count), (count,), ("data",))
        super().setup(replace(world, device=self._xla.device()))
        try:
            torch.ones(1, device=self.world.device, requires_grad=True).sum().backward()
        except RuntimeError as error:  # Autograd counts its devices once, at a process's first backward pass.
            advice = "If this process has trained before, import torch_xla before it does, or start a new one."
            raise ConfigError(f"backend=xla cannot run a backward pass ({error!s:.100}).\n{advice}") from None
        self._undoing.callback(self._xla.sync, wait=True)

    def keep_passes_local(self) -> bool:
        return False

    def wrap(self, train_module: nn.Module, materialise: Materialise) -> nn.Module:
        self._place(train_module, materialise)
        train_module.register_forward_pre_hook(self._before_pass)
        train_module.register_forward_hook(self._after_pass)
        return train_module

    def step(self, clip_and_step: Callable[[], None]) -> None:
        clip_and_step()
        self._xla.sync()

    def backward(self, loss: Tensor) -> None:
        loss.backward()
        self._xla.sync()  # One graph a micro-batch, however many there are.

    def _before_pass(self, train_module: nn.Module, arguments: tuple[Any, ...]) -> None:
        if self._mesh is None:
            return
        for value in arguments[0].values():
            if torch.is_tensor(value) and value.dim():
                spec = ("data", *[None] * (value.dim() - 1))
                optional("torch_xla.distributed.spmd").mark_sharding(value, self._mesh, spec)

    def _after_pass(self, train_module: nn.Module, *_: Any) -> None:
        if not train_module.training:  # Or each value that is read would run the pass again.
            self._xla.sync()
