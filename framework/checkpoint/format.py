"""The checkpoint format: tensors in a torch.distributed.checkpoint, and all else in a metadata beside it.

The metadata says what was saved, so any layout can load it, into an optimizer that has made no step.
"""

import io
import warnings
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from framework.checkpoint.tensors_only import read_state, tensor_reader
from framework.utils.files import flush_to_disk
from framework.utils.sharded import is_sharded, local_part

METADATA_FILE = "state.pt"
_REFERENCE = "lockstep.tensor"

Keys = tuple[str, ...]
# The tensor whose device and sharding a saved one should take, if any.
Template = Callable[[Keys], Tensor | None]


class Snapshot:
    """A state, ready to be written. Rank 0 has all that is not sharded."""

    def __init__(self, state: Mapping[str, Any], rank: int) -> None:
        self._rank = rank
        self._tensors: dict[str, Tensor] = {}
        self._keys_by_identity: dict[int, str] = {}
        metadata, self._metadata = _map_leaves(state, self._detach), io.BytesIO()
        if rank == 0:
            torch.save(metadata, self._metadata)
        _library()  # An import in another thread could be under way when loader workers are forked.

    @property
    def nbytes(self) -> int:
        return sum(local_part(tensor).nbytes for tensor in self._tensors.values())

    def copy_to_host(self) -> None:
        """Copy the tensors to the CPU, so that training may go on to change the originals."""
        self._tensors = {key: tensor.to("cpu", copy=True) for key, tensor in self._tensors.items()}

    def write_tensors(self, folder: Path, group: Any) -> None:
        """With a process `group`, every rank must call this."""
        with _plain_errors():
            # Copying ahead would use CUDA, and in a new thread that means GPU 0, whichever the rank has.
            writer = _library().FileSystemWriter(folder, per_thread_copy_ahead=0)
            _library().save(self._tensors, storage_writer=writer, process_group=group, no_dist=group is None)

    def write_metadata(self, folder: Path) -> None:
        (folder / METADATA_FILE).write_bytes(self._metadata.getbuffer())
        flush_to_disk(folder / METADATA_FILE)

    def _detach(self, keys: Keys, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if not is_sharded(value) and (value.dim() == 0 or value.numel() == 0 or value.layout != torch.strided):
            return value.detach().cpu().clone()
        key = self._keys_by_identity.setdefault(id(value), "/".join(keys))
        if self._rank == 0 or is_sharded(value):
            self._tensors[key] = value.detach()
        return (_REFERENCE, key, tuple(value.shape), value.dtype)


class SavedState:
    """Only a run's own checkpoint is `trusted` to hold any object, whose unpickling can run code."""

    def __init__(self, folder: Path, trusted: bool = False) -> None:
        self._folder, path = folder, folder / METADATA_FILE
        self.metadata: dict[str, Any] = (
            torch.load(path, map_location="cpu", weights_only=False) if trusted else read_state(path)
        )

    def read(self, part: Any, template: Template) -> Any:
        """A part of the metadata with its tensors. Each rank reads what it needs, with no collective."""
        tensors: dict[str, Tensor] = {}

        def allocate(keys: Keys, value: Any) -> Any:
            if not is_reference(value):
                return value
            _, key, shape, dtype = value
            if key not in tensors:
                like = template(keys)
                fits = like is not None and not is_lazy(like) and like.shape == shape
                tensors[key] = (
                    torch.empty_like(like, dtype=dtype)
                    if fits and like is not None
                    else torch.empty(shape, dtype=dtype)
                )
            return tensors[key]

        filled = _map_leaves(part, allocate)
        if tensors:
            with _plain_errors():
                _library().load(tensors, storage_reader=tensor_reader(self._folder), no_dist=True)
        return filled


def on_host(state: Any) -> list[Keys]:
    """Return the keys under which a state holds tensors that are on the CPU."""
    found: list[Keys] = []
    _map_leaves(state, lambda keys, value: found.append(keys) if isinstance(value, Tensor) and value.is_cpu else None)
    return found


def put_on(device: torch.device, state: Any, kept_on_host: Collection[Keys] | None) -> Any:
    """A state from a run on the CPU does not say which stay. There, only bytes do, as a generator's state must."""

    def place(keys: Keys, value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.is_cpu:
            return value
        return (
            value
            if (value.dtype == torch.uint8 if kept_on_host is None else keys in kept_on_host)
            else value.to(device)
        )

    return _map_leaves(state, place)


def is_reference(value: Any) -> bool:
    return type(value) is tuple and len(value) == 4 and isinstance(value[0], str) and value[0] == _REFERENCE


def shape_of(value: Any) -> tuple[int, ...] | None:
    """Return the shape of a leaf of the metadata, or None if it is no tensor."""
    return value[2] if is_reference(value) else tuple(value.shape) if isinstance(value, Tensor) else None


def dtype_of(value: Any) -> torch.dtype:
    dtype: torch.dtype = value[3] if is_reference(value) else value.dtype
    return dtype


def _map_leaves(value: Any, function: Callable[[Keys, Any], Any], keys: Keys = ()) -> Any:
    if type(value) in (dict, OrderedDict):
        return {key: _map_leaves(item, function, (*keys, str(key))) for key, item in value.items()}
    if type(value) in (list, tuple) and not is_reference(value):
        return type(value)(_map_leaves(item, function, (*keys, str(index))) for index, item in enumerate(value))
    return function(keys, value)


def _library() -> Any:
    """Imported late, for its cost."""
    import torch.distributed.checkpoint as library

    # ... not in use, as no_dist asked. catch_warnings would not be safe in the thread that saves.
    warnings.filterwarnings("ignore", "torch.distributed is", module=r"(framework|torch\.distributed\.checkpoint)\b")
    warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # Torch 2.9's writer trips its own warning.
    return library


@contextmanager
def _plain_errors() -> Iterator[None]:
    """The library's exception is no `Exception`, and buries the cause in every rank's traceback."""
    try:
        yield
    except _library().CheckpointException as failure:
        cause, _ = next(iter(failure.failures.values()))
        raise cause from None
