"""Telling a run whose GPU waits for Python that graphs would help."""

import torch

from framework.utils.console import log

_FIRST, _WATCHED = 10, 20  # Updates.


class GraphHint:
    """The GPU is waiting if it has finished an update's passes by the time that the host has queued the step."""

    def __init__(self, device: torch.device, unsafe: str) -> None:
        self._device, self._unsafe = device, unsafe
        self._passes_done: torch.Event | None = None
        self._updates = self._waits = 0

    def after_passes(self) -> None:
        self._updates += 1
        if _FIRST < self._updates <= _FIRST + _WATCHED:
            self._passes_done = torch.accelerator.current_stream(self._device).record_event()

    def after_step(self) -> None:
        if self._passes_done is None:
            return
        self._waits += self._passes_done.query()
        self._passes_done = None
        if self._updates == _FIRST + _WATCHED and self._waits > _WATCHED / 2:
            log.info(
                f"Hint: The GPU waits for Python. If what {self._unsafe} does depends only on the shapes of its "
                "inputs, give it the attribute graph_safe = True, and CUDA graphs will replay its updates."
            )
