"""All that graphs ask of CUDA itself."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

Replay = Callable[[], None]

_ROOM = 2.5


class Recorder:
    """Its graphs share their memory, so what one leaves is good only until a graph of another update is replayed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = _stream_of(device)
        self._pool = torch.cuda.graph_pool_handle()

    def forget_graphs(self) -> None:
        """Call it when all graphs have been dropped. Their pool of memory then cannot be used again."""
        self._pool = torch.cuda.graph_pool_handle()

    def has_room(self, size: int | None = None) -> bool:
        """Return whether `size` bytes are free or, by default, enough for one more graph and eager passes beside it."""
        needed = _ROOM * self._of_a_pass if size is None else size
        if torch.cuda.mem_get_info(self._device)[0] < needed:
            torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self._device)[0] >= needed

    @functools.cached_property
    def _of_a_pass(self) -> int:
        """Read before the first check, whose copies raise the peak."""
        return torch.cuda.max_memory_allocated(self._device) - torch.cuda.memory_allocated(self._device)

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Run eagerly where graphs are recorded. A wait for the device raises here, and so spoils no recording."""
        main, mode = torch.cuda.current_stream(self._device), torch.cuda.get_sync_debug_mode()
        self._stream.wait_stream(main)
        try:
            with warnings.catch_warnings(action="ignore"):  # That the mode is a prototype.
                torch.cuda.set_sync_debug_mode("error")
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.synchronize(self._device)

    def record(self, work: Callable[[], None]) -> Replay:
        """Python runs `work`, and the device does not."""
        graph = torch.cuda.CUDAGraph()
        try:
            # The outer context puts the stream back, which a failed recording does not.
            # Other threads use CUDA meanwhile: NCCL's watchdog, and the one that pins batches.
            with (
                torch.cuda.stream(torch.cuda.current_stream(self._device)),
                torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
            ):
                work()
        except Exception:
            # The generator's state may still believe that it is being recorded, and would refuse every draw.
            generator = torch.cuda.default_generators[self._device.index]
            generator.graphsafe_set_state(generator.clone_state())
            raise
        return graph.replay


@functools.cache
def _stream_of(device: torch.device) -> torch.cuda.Stream:
    """One for the process, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


def recorder_for(device: torch.device) -> Recorder | None:
    return Recorder(device) if device.type == "cuda" else None
