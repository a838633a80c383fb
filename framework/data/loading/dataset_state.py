"""What a dataset keeps between two samples: its epoch, and open files."""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from framework.utils.seeding import key, seed_all


class DatasetState:
    """The state of a dataset and of those inside it. Splits may share one, so they share `epochs` too."""

    def __init__(self, dataset: Any = None, epochs: dict[int, int] | None = None) -> None:
        self.parts = parts = list(_parts(dataset))
        self._as_loaded = [(part, dict(vars(part))) for part in parts if hasattr(part, "__dict__")]
        self._with_epochs = [part for part in parts if callable(getattr(part, "set_epoch", None))]
        self._epochs = {} if epochs is None else epochs

    def __getstate__(self) -> dict[str, Any]:
        return {"_with_epochs": self._with_epochs, "_epochs": {}, "_as_loaded": [], "parts": []}

    def set_epoch(self, epoch: int, seed: int) -> None:
        for part in self._with_epochs:
            if self._epochs.get(id(part)) != epoch:
                seed_all(key(seed, "set_epoch", epoch))
                part.set_epoch(epoch)
                self._epochs[id(part)] = epoch

    def forget_handles(self) -> None:
        """A dataset opens a file at its first sample so that each loader worker has its own. Checks have read some."""
        for part, before in self._as_loaded:
            if any(hasattr(value, "close") and value is not before.get(name) for name, value in vars(part).items()):
                vars(part).clear()
                vars(part).update(before)
                self._epochs.clear()


def _parts(dataset: Any, depth: int = 0) -> Iterator[Any]:
    """Yield a dataset and those inside it, as `Subset`, `ConcatDataset` and most wrappers hold them."""
    if dataset is None or depth > 8:
        return
    yield dataset
    held = getattr(dataset, "__dict__", {})
    several = held.get("datasets", held.get("parts_by_task"))
    several = several.values() if isinstance(several, dict) else several if isinstance(several, list | tuple) else ()
    for inner in (held.get("dataset"), *several):
        yield from _parts(inner, depth + 1)


def reopen_inherited_files() -> None:
    """Forked processes share the position in an open file, so one's seek() would move another's read()."""
    folder = "/proc/self/fd"
    for number in map(int, os.listdir(folder) if os.path.isdir(folder) else ()):
        with suppress(OSError):
            is_read = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if is_read and stat.S_ISREG(os.fstat(number).st_mode):
                own = os.open(f"{folder}/{number}", os.O_RDONLY)
                os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, number, os.get_inheritable(number))
                os.close(own)
