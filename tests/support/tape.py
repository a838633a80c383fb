"""A stand-in for CUDA's recorder, for machines without a GPU.

It has the traits that can make a graph wrong: Python runs only once, each operation keeps the tensors that it first
had, recording changes nothing, and reading a value fails. It proves nothing about CUDA itself.
"""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps, self.before = [], {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing operation")
        for tensor in _tensors([args, kwargs]):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in self.before:
                self.before[storage.data_ptr()] = storage, storage.clone()
        result = operation(*args, **(kwargs or {}))
        if operation.namespace in ("aten", "bitsandbytes") and not operation.is_view:
            self.steps.append((operation, args, kwargs or {}, _tensors(result)))
        return result

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, outputs in self.steps:
            for output, value in zip(outputs, _tensors(operation(*args, **kwargs)), strict=True):
                if output.data_ptr() != value.data_ptr():
                    output.data.copy_(value)


class TapeRecorder:
    def has_room(self, size=None):
        return True

    def forget_graphs(self):
        pass

    @contextmanager
    def rehearsing(self):
        with _Tape():
            yield

    def record(self, work):
        state = torch.get_rng_state()
        with _Tape() as tape:
            work()
        for storage, copy in tape.before.values():
            storage.copy_(copy)
        torch.set_rng_state(state)
        return tape.replay
