"""Where in its files each weight of a pretrained model lies, so that `training.meta_init` reads one at a time."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
from torch import Tensor

from framework.errors import SettingError, abridge
from framework.utils.pretrained import fetching

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_REMEDY = "Load it once with transformers, write it with save_pretrained(), and name that folder."


class StoredWeight(NamedTuple):
    file: str
    key: str

    def read(self) -> Tensor:
        """The file is opened anew, so that its pages do not pile up in this process."""
        with safetensors.safe_open(self.file, "pt") as file:
            tensor: Tensor = file.get_tensor(self.key)
            return tensor


def stored_weight(tensor: Tensor) -> StoredWeight | None:
    return getattr(tensor, "lockstep_stored_weight", None)


def note_stored_weights(network: Any, name: str) -> None:
    """`network` is on the meta device. Every weight must be found: none is left to chance."""
    with fetching(name) as transformers:
        files = _files_of(transformers.utils, name)
        with suppress(OSError):
            network.generation_config = transformers.GenerationConfig.from_pretrained(name)
    stored: dict[str, tuple[StoredWeight, list[int]]] = {}
    for path in files:
        with safetensors.safe_open(path, "pt") as file:
            stored |= {key: (StoredWeight(path, key), file.get_slice(key).get_shape()) for key in list(file.keys())}
    own, prefix = network.state_dict(keep_vars=True), f"{network.base_model_prefix}."
    for key, tensor in own.items():
        found, shape = stored.get(key) or stored.get(key.removeprefix(prefix)) or (None, None)
        if found and shape == list(tensor.shape):
            if stored_weight(tensor) and not stored_weight(tensor).read().equal(found.read()):  # type: ignore[union-attr]
                raise SettingError("training.meta_init", f"{name} ties {key} to a weight with other values. {_REMEDY}")
            tensor.lockstep_stored_weight = found
    if missing := [key for key, tensor in own.items() if not stored_weight(tensor)]:
        message = f"reads each weight under its own name, and {name} has none that fits {abridge(missing, 3)}."
        raise SettingError("training.meta_init", f"{message} {_REMEDY}")


def _files_of(utilities: Any, name: str) -> list[str]:
    """Return the files of weights that transformers would choose, from its cache."""

    def fetch(file: str) -> str | None:
        with suppress(OSError):
            return str(utilities.cached_file(name, file))
        return None

    if single := fetch(_SINGLE):
        return [single]
    if not (index := fetch(_INDEX)):
        raise SettingError("training.meta_init", f"reads safetensors files, and {name} has none. {_REMEDY}")
    parts = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
    return [str(utilities.cached_file(name, part)) for part in parts]
