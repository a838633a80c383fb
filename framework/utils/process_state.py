"""Putting back what a run changes in its process."""

import os
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn


@contextmanager
def restoring_process_state() -> Iterator[None]:
    """Environment variables, the exception hook, torch's global flags and the random generators."""
    environment, hook = dict(os.environ), sys.excepthook
    cudnn = torch.backends.cudnn
    with ExitStack() as undo:
        undo.enter_context(restoring_randomness())
        undo.callback(setattr, sys, "excepthook", hook)
        undo.callback(_restore_environment, environment)
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        undo.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
        undo.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        yield


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


class RandomState:
    """The state of the three generators that users' code draws from on the CPU."""

    def __init__(self) -> None:
        self._states = torch.get_rng_state(), np.random.get_state(), random.getstate()

    def restore(self) -> None:
        torch.set_rng_state(self._states[0])
        np.random.set_state(self._states[1])
        random.setstate(self._states[2])


@contextmanager
def restoring_randomness() -> Iterator[None]:
    before = RandomState()
    try:
        yield
    finally:
        before.restore()


@contextmanager
def scratch_buffers(model: nn.Module) -> Iterator[None]:
    """Let a pass that must leave no trace write to copies of the model's buffers."""
    originals = [(module, *item) for module in model.modules() for item in module.named_buffers(recurse=False)]
    originals = [item for item in originals if not nn.parameter.is_lazy(item[2])]
    for module, name, buffer in originals:
        setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        for module, name, buffer in originals:
            # A cache that has grown stays: the module has noted its new size.
            if getattr(getattr(module, name), "shape", None) == buffer.shape:
                setattr(module, name, buffer)


@contextmanager
def overriding(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    """Hide a method, parameter or buffer behind `value`, and leave the module's own tables as they are."""
    own = vars(module).get(name)  # Activation checkpointing sets a `forward`.
    vars(module)[name] = value
    try:
        yield
    finally:
        del vars(module)[name]
        if own is not None:
            vars(module)[name] = own


def modes_of(model: nn.Module) -> dict[nn.Module, bool]:
    return {module: module.training for module in model.modules()}


def set_modes(modes: Mapping[nn.Module, bool]) -> None:
    """Set the modes through `train()`, in which a layer may do more, such as merging an adapter's weights."""
    for module, mode in modes.items():
        if module.training != mode:
            module.train(mode)
            module.training = mode


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluating leaves no trace: not in buffers, nor in the mode of a part that the user has frozen."""
    modes = modes_of(model)
    model.eval()
    try:
        with torch.no_grad(), scratch_buffers(model):
            yield
    finally:
        set_modes(modes)
