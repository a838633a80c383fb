"""Finding the base models that a `model/` with adapters leaves out. Nothing is fetched."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from framework.config.default_arguments import with_values
from framework.errors import ConfigError, abridge
from framework.models.lora.base_weights import fetch_remedy
from framework.models.pretrained.sources import cached_folder

Base = str | os.PathLike[str] | Mapping[str, str | os.PathLike[str]] | None


def find_bases(records: Mapping[str, Mapping[str, Any]], named: Base, trust: bool) -> dict[str, Path]:
    """Return each part's base model by its path. A lone named folder is for the model's own or only network."""
    if named and not records:
        raise ConfigError("base is for a model that was trained with model.lora. This one holds all its weights.")
    # A network that a constructor of the user's builds is loaded by that constructor, wherever it looks.
    records = {path: own for path, own in records.items() if own["key"] or own["library"] == "timm"}
    if named and not records:
        raise ConfigError("base cannot reach a network that the model's own code builds. Make it a part of the config.")
    if named and not isinstance(named, Mapping):
        if len(records) > 1 and "" not in records:
            raise ConfigError(
                f"The model has several base models. Give base a folder for each of {abridge(_names(records))}."
            )
        named = {records["" if "" in records else next(iter(records))]["name"]: named}
    folders: Mapping[str, Any] = named if isinstance(named, Mapping) else {}
    if unknown := folders.keys() - set(_names(records)):
        raise ConfigError(f"The model has no base model '{min(unknown)}', only {abridge(_names(records))}.")
    return {path: _find(record, folders.get(record["name"]), trust) for path, record in records.items()}


def _names(records: Mapping[str, Mapping[str, Any]]) -> list[str]:
    return [record["name"] for record in records.values()]


def _find(record: Mapping[str, Any], named: Any, trust: bool) -> Path:
    name = record["name"]
    if named or os.path.isabs(name):
        folder: Path | None = Path(named or name).expanduser()
    else:  # Another revision may have the same weights, which their checksum shows.
        folder = cached_folder(name, record["revision"]) or cached_folder(name, None)
    if folder is None or not folder.is_dir():
        place = f"there is no folder {folder}" if folder else "it is not in the cache"
        raise ConfigError(
            f"The model's adapters need the base model {name}, and {place}.\n"
            f"{fetch_remedy(record)}\nThen name the folder as base (--base)."
        )
    is_plain = any(folder.glob("model.safetensors*")) and not (folder / "adapter_config.json").exists()
    if not is_plain and not (trust and record["library"] == "transformers"):
        raise ConfigError(f"{folder} is no base model in safetensors. Name another or, for a pickle, pass trust=True.")
    return folder


def with_bases(spec: Mapping[str, Any], records: Mapping[str, Mapping[str, Any]], folders: Mapping[str, Path]) -> Any:
    """The spec of a model whose parts load transformers' weights from those folders, under their saved configs."""
    loading: dict[str, Any] = {}
    for path, folder in folders.items():
        if records[path]["library"] == "transformers":
            loading |= {f"{records[path]['key']}.name": str(folder), f"{records[path]['key']}.pretrained": True}
    return with_values({"model": spec}, loading)["model"]
