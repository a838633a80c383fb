"""Importing this makes `second` the process's accelerator, for good. Its tensors compute on the CPU.

Like a GPU, it refuses to mix its tensors with the CPU's. `WAITS` lists each place where the host would wait for one.
It has no streams, graphs, cuDNN or NCCL. The registration is private to torch, so it stays out of the product.
"""

import traceback

import torch
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("second")
torch.autograd.set_multithreading_enabled(False)
torch.second.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
torch.second.manual_seed = torch.default_generator.manual_seed

DEVICE, WAITS, aten = torch.device("second", 0), [], torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_READING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def note_wait(what):
    frames = [frame for frame in traceback.extract_stack() if frame.filename != __file__]
    frame = next(frame for frame in reversed(frames) if "/torch/" not in frame.filename)
    WAITS.append(f"{what} at {frame.filename}:{frame.lineno}")


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        tensor.values_on_host = values
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _compute(operation, *args, **(kwargs or {}))


def _check(operation, tensors, args, kwargs):
    kind = operation.overloadpacket
    if kind in (aten.copy_, aten._to_copy):
        other = args[1].device if kind is aten.copy_ else kwargs.get("device") or DEVICE
        waits = args[0].device.type != other.type and not (kwargs.get("non_blocking") or any(args[2:]))
        tensors = []
    elif kind in _INDEXING:
        waits = any(index is not None and (index.is_cpu or index.dtype == torch.bool) for index in args[1])
        tensors = tensors[:1]
    else:
        waits = not _READING.isdisjoint(operation.tags)
    takes_scalars = kind not in (aten.stack, aten.cat)
    if any(tensor.is_cpu and (tensor.dim() or not takes_scalars) for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got second:0 and cpu.")
    if waits:
        note_wait(kind.__name__)


def _compute(operation, *args, **kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    _check(operation, tensors, args, kwargs)
    stays = (kwargs.get("device") or DEVICE).type == DEVICE.type
    written = {id(getattr(own, "values_on_host", own)): own for own in tensors if operation._schema.is_mutable}
    if stays and kwargs.get("device"):
        kwargs["device"] = torch.device("cpu")
    args, kwargs = tree_map(lambda leaf: getattr(leaf, "values_on_host", leaf), (args, kwargs))

    def wrapped(leaf):
        if not stays or not isinstance(leaf, torch.Tensor):
            return leaf
        return written[id(leaf)] if id(leaf) in written else OnDevice(leaf)

    return tree_map(wrapped, operation(*args, **kwargs))


_kernels, _fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
for _factory in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step, aten.eye.default):
    _kernels.impl(_factory, lambda *args, own=_factory, **kwargs: _compute(own, *args, **kwargs), "PrivateUse1")
_kernels.impl("_copy_from", lambda source, to, *_: _compute(aten.copy_.default, to, source), "PrivateUse1")
for _layer in (aten.lstm.input, aten.gru.input):  # Their fused cells exist for GPUs alone.
    _kernels.impl(_layer, decomposition_table[_layer], "AutogradPrivateUse1")
_fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")  # Autocast is on, and casts nothing.
