"""What a rank's Python stack says about where it is."""

import gc
import sys
import traceback
from types import FrameType

_COMPILING = ("torch._dynamo.convert_frame", "torch._inductor.compile_fx")
_WAITING = {
    "torch.distributed": "a collective",
    "torch.autograd": "the backward pass's collectives",
    "horovod": "a collective",
    "framework.distributed.backends.horovod": "a collective",
}


def whereabouts(thread: int) -> dict[str, object]:
    """The innermost place outside torch, and whether the thread waits for other ranks there, or compiles."""
    frames = _frames(thread)
    modules = [str(frame.f_globals.get("__name__")) for frame in frames]
    outside = next((frame for frame, module in zip(frames, modules, strict=True) if not _is_library(module)), None)
    place = f"{outside.f_code.co_name} ({outside.f_code.co_filename}:{outside.f_lineno})" if outside else "start-up"
    waits_in = next((text for prefix, text in _WAITING.items() if modules and modules[0].startswith(prefix)), None)
    return {
        "place": f"{waits_in}, from {place}" if waits_in else place,
        "waiting": waits_in is not None,
        "no_timeout": any(module in _COMPILING for module in modules),
    }


def format_stack(thread: int) -> str:
    frames = _frames(thread)
    return "".join(traceback.format_stack(frames[0])) if frames else ""


def _frames(thread: int) -> list[FrameType]:
    # In Python 3.11, a collection that starts inside this call can deadlock the interpreter.
    collecting = gc.isenabled()
    gc.disable()
    try:
        innermost = sys._current_frames().get(thread)  # noqa: SLF001 - Python documents it.
    finally:
        if collecting:
            gc.enable()
    return [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []


def _is_library(module: str) -> bool:
    top = module.partition(".")[0]
    return top in ("torch", "horovod", "deepspeed") or top in sys.stdlib_module_names
