"""The one module that knows how devices differ. CUDA graphs and NCCL, which exist for CUDA alone, are apart."""

import resource
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from framework.errors import SettingError
from framework.utils.imports import optional

CPU = torch.device("cpu")
PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}

_COPIED_AT_ONCE = ("cpu", "mps", "xla")  # On MPS, a copy that does not block may read memory that has been freed.


def accelerator(wanted: str = "auto") -> str | None:
    """The type of device that `training.device` means here. None for the CPU, or where it is absent."""
    found = torch.accelerator.current_accelerator()
    kind = "cuda" if found is None else found.type
    is_meant = kind == wanted or (wanted == "auto" and kind != "mps")  # MPS lacks operations, and rounds otherwise.
    return kind if is_meant and _module(kind).device_count() else None


def count(wanted: str = "auto") -> int:
    """It starts no driver, so a process may still fork."""
    return int(_module(kind).device_count()) if (kind := accelerator(wanted)) else 0


def choose(wanted: str, local_rank: int = 0) -> torch.device:
    if kind := accelerator(wanted):
        # With one GPU a task, SLURM shows each task only its own, whatever its local rank.
        return torch.device(kind, local_rank % count(wanted))
    if wanted in ("auto", "cpu"):
        return CPU
    remedy = "It needs a Mac with Apple's own chip" if wanted == "mps" else "Check the job's GPU request"
    raise SettingError("training.device", f"is {wanted}, but no such GPU is visible. {remedy}, or use auto.")


def activate(device: torch.device, undo: ExitStack) -> None:
    """Make it the current one, until `undo` puts that and its generator back."""
    if device.type == "cpu":
        return
    module = _module(device.type)
    if getattr(module, "is_initialized", bool)():  # Asking before that would start the driver on GPU 0.
        undo.callback(torch.accelerator.set_device_index, torch.accelerator.current_device_index())
    torch.accelerator.set_device_index(device.index)
    keep_generator(device, undo)


def keep_generator(device: torch.device, undo: ExitStack) -> None:
    """Have `undo` put back the state of an accelerator's generator."""
    if hasattr(module := _module(device.type), "get_rng_state"):
        undo.callback(module.set_rng_state, module.get_rng_state(device), device)


def has_native_bf16(device: torch.device) -> bool:
    """The GPUs that compute in bfloat16 have TF32 too."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def avoid_cudnn_attention(undo: ExitStack) -> None:
    """Torch prefers it on new GPUs. It plans anew for each shape, which made language models five times slower."""
    undo.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
    torch.backends.cuda.enable_cudnn_sdp(False)


def allow_tf32(allowed: bool, undo: ExitStack) -> None:
    """Torch's older switch sets its newer one too, but cannot be read once a user's code has set the newer."""
    backends: Any = torch.backends
    for library, newer in ((backends.cuda.matmul, backends.cuda.matmul), (backends.cudnn, backends.cudnn.conv)):
        undo.callback(setattr, library, "allow_tf32", newer.fp32_precision == "tf32")
        with warnings.catch_warnings(action="ignore"):  # Torch 2.9 warns of the older.
            library.allow_tf32 = allowed


def check_precision(device: torch.device, precision: str) -> None:
    """Autocast would warn, and compute in fp32."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            autocast(device.type, PRECISIONS[precision])
        except (UserWarning, RuntimeError, AssertionError) as error:
            reason = str(error).strip().splitlines()[0]
            raise SettingError("training.precision", f"this {device.type} has no {precision}: {reason}") from None


def autocast(device_type: str, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    return torch.autocast(device_type, dtype) if dtype else nullcontext()


def seed(device: torch.device, value: int) -> None:
    module = optional("torch_xla") if device.type == "xla" else _module(device.type)
    (getattr(module, "manual_seed", None) or module.manual_seed_all)(value)


def has_streams(device: torch.device) -> bool:
    """Return whether the device has streams, and with them pinned memory."""
    return device.type not in _COPIED_AT_ONCE and hasattr(_module(device.type), "Stream")


def place(module: nn.Module, device: torch.device) -> nn.Module:
    """Moving to a device such as XLA makes a new parameter for each name, which would untie those that share one."""
    first_names = {parameter: name for name, parameter in module.named_parameters()}
    ties = [(name, first_names[parameter]) for name, parameter in module.named_parameters(remove_duplicate=False)]
    module.to(device)
    for name, first in ties:
        owner, _, attribute = name.rpartition(".")
        if module.get_parameter(name) is not module.get_parameter(first):
            setattr(module.get_submodule(owner), attribute, module.get_parameter(first))
    return module


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """To a GPU, without waiting for the work that is queued there."""
    if device.type == "mps" and tensor.dtype == torch.float64:  # It has none, and Python's floats are collated so.
        tensor = tensor.float()
    return tensor.to(device, non_blocking=device.type not in _COPIED_AT_ONCE)


def send(small: Tensor, device: torch.device) -> Tensor:
    """As `move`, for a tensor that is not pinned yet."""
    return small if device.type == "cpu" else move(small.pin_memory() if has_streams(device) else small, device)


def fetch(tensors: list[Tensor]) -> list[Tensor]:
    """On the host, after one wait for all."""
    queued = {tensor.device for tensor in tensors if tensor.device.type not in _COPIED_AT_ONCE}
    copies = [tensor.to(CPU, non_blocking=tensor.device in queued and not tensor.is_sparse) for tensor in tensors]
    for device in queued:
        synchronize(device)
    return copies


def synchronize(device: torch.device) -> None:
    torch.accelerator.current_stream(device).synchronize()


def memory(device: torch.device) -> int:
    """Return the device's memory in bytes, or 0 if it has none of its own or does not say."""
    describe: Callable[..., Any] | None = getattr(_module(device.type), "get_device_properties", None)
    return int(describe(device).total_memory) if describe else 0


def peak_memory(device: torch.device) -> int:
    """In bytes: the most that tensors have taken of a GPU or, on any other device, this process of the host."""
    if device.type != "cpu" and (allocated := getattr(_module(device.type), "max_memory_allocated", None)):
        return int(allocated(device))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def release_memory(device: torch.device) -> None:
    getattr(_module(device.type), "empty_cache", bool)()


def is_out_of_memory(error: BaseException) -> bool:
    marks = ("MPS backend out of memory", "DefaultCPUAllocator: can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(mark in str(error) for mark in marks)


def _module(kind: str) -> Any:
    return getattr(torch, kind, None)
