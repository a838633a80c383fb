"""Reading a checkpoint's two pickles, or a `.ckpt` file, without running anything that they name.

torch's `weights_only` refuses a whole file for one object, and a checkpoint may hold any in a callback's state.
"""

import codecs
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from framework.errors import DataError

_STORAGES = {
    **{"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"},
    **{"ComplexDouble": "complex128", "ComplexFloat": "complex64"},
}
_INDEX_CLASSES = (
    *("Metadata", "TensorStorageMetadata", "ChunkStorageMetadata", "TensorProperties", "MetadataIndex", "StorageMeta"),
    *("_MEM_FORMAT_ENCODING", "_StorageInfo"),
)


class _Unread:
    """Stands for any other class, function or object, and takes whatever unpickling does to it."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def _ignore(self, *arguments: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = _ignore

    def __call__(self, *arguments: Any) -> "_Unread":
        return self


def _tensor(storage: Tensor, offset: int, shape: Any, strides: Any, *rest: Any) -> Tensor:
    dtype = next((item for item in rest if isinstance(item, torch.dtype)), storage.dtype)
    return storage.view(dtype).as_strided(shape, strides, offset)


def _sparse(layout: torch.layout, parts: Any) -> Tensor:
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts[:3], check_invariants=True)
    return torch.sparse_compressed_tensor(*parts, layout=layout, check_invariants=True)


_KNOWN: dict[tuple[str, str], Any] = {
    ("collections", "OrderedDict"): OrderedDict,
    ("__builtin__", "set"): set,
    ("_codecs", "encode"): lambda text, _: codecs.latin_1_encode(text)[0],
    ("torch", "Size"): torch.Size,
    ("torch.serialization", "_get_layout"): lambda name: {str(own): own for own in _of_torch(torch.layout)}[name],
    ("torch._utils", "_rebuild_tensor_v2"): _tensor,
    ("torch._utils", "_rebuild_tensor_v3"): _tensor,
    ("torch._utils", "_rebuild_sparse_tensor"): _sparse,
    ("torch.storage", "UntypedStorage"): torch.uint8,
    **{("torch", f"{name}Storage"): getattr(torch, dtype) for name, dtype in _STORAGES.items()},
}


def _of_torch(kind: type) -> list[Any]:
    return [value for value in vars(torch).values() if type(value) is kind]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], classes: Mapping[tuple[str, str], Any]) -> None:
        super().__init__(file)
        self._known = {**_KNOWN, **{("torch", str(dtype)[6:]): dtype for dtype in _of_torch(torch.dtype)}, **classes}

    def find_class(self, module: str, name: str) -> Any:
        return self._known.get((module, name)) or type("_Unread", (_Unread,), {})


def read_state(path: Path) -> dict[str, Any]:
    with _explaining(path):
        state = _read_saved(path)
        return {**state, "evaluated": dict(state["evaluated"])}


def read_ckpt(path: Path) -> dict[str, Any]:
    """Return the state dict in a file that Lightning saved, or that holds a state dict alone."""
    with _explaining(path, "a whole .ckpt file"):
        state = _read_saved(path)
        return dict(state.get("state_dict", state))


def _read_saved(path: Path) -> Any:
    """Read what `torch.save` wrote."""
    with zipfile.ZipFile(path) as archive:
        (folder,) = {name.partition("/")[0] for name in archive.namelist()}

        class WithStorages(_Unpickler):
            def persistent_load(self, reference: Any) -> Tensor:
                content = bytearray(archive.read(f"{folder}/data/{reference[2]}"))
                return torch.frombuffer(content, dtype=reference[1]) if content else torch.empty(0, dtype=reference[1])

        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            raise ValueError("it is compressed")
        with archive.open(f"{folder}/data.pkl") as file:
            return WithStorages(file, {}).load()


def tensor_reader(folder: Path) -> Any:
    """The library's reader would unpickle its index, and any entry that the index says is no tensor."""
    from torch.distributed.checkpoint import FileSystemReader, filesystem, metadata

    classes = {
        (module.__name__, name): getattr(module, name)
        for module in (metadata, filesystem)
        for name in _INDEX_CLASSES
        if hasattr(module, name)
    }
    with _explaining(folder / ".metadata"), (folder / ".metadata").open("rb") as file:
        index = _Unpickler(file, classes).load()
        if any(type(entry) is not metadata.TensorStorageMetadata for entry in index.state_dict_metadata.values()):
            raise ValueError("it lists more than tensors")

    class Reader(FileSystemReader):
        def read_metadata(self, *arguments: Any, **keywords: Any) -> Any:
            return index

    return Reader(folder)


def readable(entries: Mapping[str, Any]) -> dict[str, Any]:
    """The same entries, unless one holds an object which was not read."""
    if unread := [name for name, value in entries.items() if _holds_unread(value)]:
        raise DataError(
            f"The saved state of {', '.join(unread)} is an object, and only a run's own checkpoints are unpickled.\n"
            "Evaluate it in its run, with train config=RUN run_type=test, or take other parts with "
            "checkpoint.init_mapping."
        )
    return dict(entries)


def _holds_unread(value: Any) -> bool:
    if isinstance(value, dict):
        return _holds_unread([*value, *value.values()])
    if isinstance(value, list | tuple | set):
        return any(map(_holds_unread, value))
    return isinstance(value, _Unread) or (isinstance(value, type) and issubclass(value, _Unread))


@contextmanager
def _explaining(path: Path, what: str = "part of a Lockstep checkpoint") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A damaged pickle can raise any.
        raise DataError(f"{path} is not {what} ({error!s:.100}). Copy it again.") from None
