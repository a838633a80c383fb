"""Loading weights alone into a model, under any backend."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from framework.checkpoint.extra_state import read_extras
from framework.checkpoint.format import SavedState, dtype_of, shape_of
from framework.checkpoint.tensors_only import read_ckpt, readable
from framework.errors import ConfigError, DataError, abridge, suggest
from framework.utils.sharded import shard_like

LOSS_WEIGHTS = "losses.safetensors"


class _CheckpointWeights:
    def __init__(self, path: Path, part: str, trusted: bool) -> None:
        self._saved = SavedState(path, trusted)
        self._entries = below(self._saved.metadata["evaluated"], part)
        self.shapes = {name: shape_of(value) for name, value in self._entries.items()}

    def dtype_of(self, name: str) -> torch.dtype:
        return dtype_of(self._entries[name])

    def read(self, sources: Mapping[str, str], like: Mapping[str, Any]) -> dict[str, Any]:
        wanted = readable({name: self._entries[source] for name, source in sources.items()})
        return dict(self._saved.read(wanted, lambda keys: like.get(keys[0]) if len(keys) == 1 else None))


class _FileWeights:
    def __init__(self, path: Path) -> None:
        try:
            self._file = safetensors.safe_open(path, "pt")
        except (safetensors.SafetensorError, FileNotFoundError) as error:
            raise DataError(f"{path} is not a whole safetensors file ({error}). Copy it again.") from None
        names = self._file.keys()
        self.shapes: dict[str, Any] = {name: tuple(self._file.get_slice(name).get_shape()) for name in names}
        self._extras = read_extras(path)
        self.shapes |= dict.fromkeys(self._extras)

    def dtype_of(self, name: str) -> torch.dtype:
        return self._file.get_tensor(name).dtype

    def read(self, sources: Mapping[str, str], like: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: self._extras[source]
            if source in self._extras
            else _shard_like(self._file.get_tensor(source), like[name])
            for name, source in sources.items()
        }


class _CkptWeights:
    def __init__(self, path: Path) -> None:
        self._entries = read_ckpt(path)
        self.shapes = {name: shape_of(value) for name, value in self._entries.items()}

    def dtype_of(self, name: str) -> torch.dtype:
        return dtype_of(self._entries[name])

    def read(self, sources: Mapping[str, str], like: Mapping[str, Any]) -> dict[str, Any]:
        wanted = readable({name: self._entries[source] for name, source in sources.items()})
        return {name: _shard_like(own, like[name]) if torch.is_tensor(own) else own for name, own in wanted.items()}


def _shard_like(whole: Tensor, like: Any) -> Tensor:
    if getattr(like, "layout", torch.strided) != torch.strided:  # A file holds a sparse tensor as a dense one.
        return whole.to_sparse(layout=like.layout)
    return shard_like(whole, like)


def load_for_evaluation(model: nn.Module, losses: nn.Module, path: Path, trusted: bool) -> None:
    """The model's weights and, where its losses learn any, theirs."""
    load_weights(model, path, {}, trusted, is_same_model=True)
    source = path if path.is_dir() else path.with_name(LOSS_WEIGHTS)
    if losses.state_dict() and source.exists():
        load_what_is_there(losses, source, "losses", trusted)


def load_weights(
    model: nn.Module, path: Path, mapping: Mapping[str, str], trusted: bool = False, is_same_model: bool = False
) -> None:
    """Load a checkpoint or a .safetensors file: all of it, or the submodules in `mapping` (name there -> name here)."""
    source = _open(path, "model", trusted)
    if not mapping:
        fit_buffers(model, source.shapes, source.dtype_of, any_shape=is_same_model)
    own = model.state_dict()
    sources: dict[str, str] = {}
    for there, here in mapping.items() or [("", "")]:
        found = below({name: name for name in source.shapes}, there)
        if not found:
            raise ConfigError(
                f"checkpoint.init_mapping: {path} has no '{there}'. {suggest(there, _prefixes(source.shapes))}"
            )
        if not below(own, here):
            raise ConfigError(f"checkpoint.init_mapping: the model has no '{here}'. {suggest(here, _prefixes(own))}")
        sources |= {".".join(filter(None, (here, rest))): name for rest, name in found.items()}
    wanted = [name for name in own if any(below({name: None}, here) for here in mapping.values() or [""])]
    problems = [f"{name} is not in the model" for name in sources if name not in own]
    problems += [f"{name} is not there" for name in _unfilled(model, wanted, sources)]
    problems += [
        f"{name} has shape {list(source.shapes[theirs] or ())} there and {list(own[name].shape)} here"
        for name, theirs in sources.items()
        if isinstance(own.get(name), Tensor)
        and not is_lazy(own[name])
        and source.shapes[theirs] != tuple(own[name].shape)
    ]
    if problems:
        problem = f"The weights in {path} do not fit the model: {abridge(problems, 4)}."
        if cause := _known_cause(source.shapes, own):
            raise ConfigError(f"{problem}\n{cause}")
        remedy = "To start from a part of them, name it in checkpoint.init_mapping, such as {features: features}."
        raise ConfigError(f"{problem}\n{remedy}", problem=problem)
    load_into(model, source.read(sources, own), strict=False)


def _known_cause(theirs: Mapping[str, Any], own: Mapping[str, Any]) -> str | None:
    """DataParallel, torch.compile and Lightning each put a name in front."""
    if len({any(".lora_A." in name for name in names) for names in (theirs, own)}) > 1:
        return (
            "Only one of the two has model.lora. Give this run the other's, which is null if it had none. Or write the "
            "other run with `lockstep export RUN --format transformers`, and give that folder as the model's name."
        )
    for prefix in sorted(_prefixes(dict.fromkeys(list(theirs)[-1:]))):
        if below(theirs, prefix).keys() == own.keys():
            return f"Their names start with '{prefix}'. Set 'checkpoint.init_mapping={{{prefix}:null}}'."
    return None


def fit_buffers(
    model: nn.Module, shapes: Mapping[str, Any], dtype: Callable[[str], torch.dtype], any_shape: bool
) -> None:
    """A forward pass may fill a buffer that was None or empty, or change its length."""
    modules, buffers = (
        dict(model.named_modules(remove_duplicate=False)),
        dict(model.named_buffers(remove_duplicate=False)),
    )
    device = next((parameter.device for parameter in model.parameters()), None)
    for name, shape in shapes.items():
        prefix, _, leaf = name.rpartition(".")
        if shape is None or (owner := modules.get(prefix)) is None:
            continue
        if (own := buffers.get(name)) is None:
            if getattr(owner, leaf, "absent") is None:
                with suppress(KeyError):  # It is an attribute, or a parameter such as a missing bias.
                    owner.register_buffer(leaf, torch.empty(shape, dtype=dtype(name), device=device))
        elif not is_lazy(own) and tuple(own.shape) != shape and (any_shape or not own.numel()):
            setattr(owner, leaf, own.new_empty(shape))


def load_what_is_there(module: nn.Module, path: Path, part: str = "model", trusted: bool = False) -> None:
    """Load the entries that both have, and leave the rest."""
    source, own = _open(path, part, trusted), module.state_dict()
    load_into(module, source.read({name: name for name in own if name in source.shapes}, own), strict=False)


def _open(path: Path, part: str, trusted: bool) -> _CheckpointWeights | _FileWeights | _CkptWeights:
    if path.is_dir():
        return _CheckpointWeights(path, part, trusted)
    return _CkptWeights(path) if path.suffix == ".ckpt" else _FileWeights(path)


def load_into(module: nn.Module, state: Mapping[str, Any], strict: bool = True) -> None:
    """Load `state` through the module's own state dict, whose version numbers some layers insist on."""
    versioned = module.state_dict()
    versioned.clear()
    versioned.update(state)
    module.load_state_dict(versioned, strict=strict)


def _unfilled(model: nn.Module, wanted: list[str], sources: Mapping[str, str]) -> list[str]:
    """A tied parameter needs only one of its names."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    filled = {id(parameters[name]) for name in sources if name in parameters}
    missing = [name for name in wanted if name not in sources]
    return [name for name in missing if id(parameters.get(name)) not in filled]


def below(entries: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The entries at or under a dotted prefix, without it."""
    if not prefix:
        return dict(entries)
    return {name[len(prefix) + 1 :]: value for name, value in entries.items() if f"{name}.".startswith(f"{prefix}.")}


def _prefixes(entries: Mapping[str, Any]) -> set[str]:
    return {".".join(name.split(".")[:depth]) for name in entries for depth in (1, 2, 3)}
