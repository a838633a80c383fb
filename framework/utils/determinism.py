"""`training.deterministic`: kernels that give the same bits each time."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch import Tensor

from framework.errors import SettingError
from framework.utils.console import log

Mode = Literal["auto", True, False]

_HAS_NONE = re.compile(
    r"(.+?) (does not have a deterministic implementation|defaults to a non-deterministic algorithm)"
)
_ATTENTION = ("Attention", "varlen_attn")  # In the names of a backward pass's nodes.

named_operations: set[str] = set()  # The current run has met these operations, which have no deterministic kernel.


def use_deterministic_kernels(mode: Mode, undo: ExitStack) -> None:
    """`restoring_process_state` puts torch's own switch back."""
    if mode is False:
        return
    if torch.__version__ < "2.10":  # Later ones need no fixed workspace.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # Not use_deterministic_algorithms(), which takes seconds to import the compiler.
    torch.set_deterministic_debug_mode("warn" if mode == "auto" else "error")
    torch.backends.cudnn.benchmark = False  # It would choose kernels by a stopwatch.
    options: Any = torch.utils.deterministic
    undo.callback(setattr, options, "fill_uninitialized_memory", options.fill_uninitialized_memory)
    options.fill_uninitialized_memory = False  # That only helps to find bugs, and costs a kernel for each new tensor.
    if mode == "auto":
        undo.enter_context(_naming_exceptions())


@contextmanager
def explaining_refusals() -> Iterator[None]:
    """Torch refuses an operation with a plain RuntimeError, whose advice is for those who have called it themselves."""
    try:
        yield
    except (RuntimeError, SettingError) as error:
        found = _HAS_NONE.match(str(error.__cause__ or error))
        if not found:
            raise
        problem = f"is true, and {found[1]} has no deterministic kernel on this device."
        raise SettingError("training.deterministic", f"{problem} Use another operation, or set it to auto.") from error


@contextmanager
def _naming_exceptions() -> Iterator[None]:
    """Torch reports them as warnings, whose advice is for those who have called it themselves."""
    show = warnings.showwarning

    def name_once(message: Warning | str, *rest: Any, **options: Any) -> None:
        if not (found := _HAS_NONE.match(str(message))):
            show(message, *rest, **options)
        elif found[1] not in named_operations:
            named_operations.add(found[1])
            log.warning(f"{found[1]} has no deterministic kernel, so a repeated run may differ in rounding.")

    warnings.showwarning = name_once
    try:
        yield
    finally:
        warnings.showwarning = show
        named_operations.clear()


class AttentionInOrder:
    """Torch takes attention's deterministic backward kernels only while it is set to refuse operations that have none.

    Under `auto` nothing may be refused, so that setting is made for the attention nodes alone.
    """

    def __init__(self, device: torch.device, mode: Mode, has_compiled_layers: bool) -> None:
        self._is_needed = mode == "auto" and device.type == "cuda"
        self._names = (*_ATTENTION, "CompiledFunction") if has_compiled_layers else _ATTENTION

    @contextmanager
    def backward_of(self, loss: Tensor) -> Iterator[None]:
        if not self._is_needed:
            yield
            return
        for node in _nodes_named(loss, self._names):
            node.register_prehook(lambda *_: torch.set_deterministic_debug_mode("error"))
            node.register_hook(lambda *_: torch.set_deterministic_debug_mode("warn"))
        try:
            yield
        finally:
            torch.set_deterministic_debug_mode("warn")


def _nodes_named(loss: Tensor, names: tuple[str, ...]) -> list[Any]:
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    kinds = {kind for kind in set(map(type, nodes)) if any(name in kind.__name__ for name in names)}
    return [node for node in nodes if type(node) in kinds]
