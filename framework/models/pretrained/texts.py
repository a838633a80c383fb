"""The padding and pooling that a pretrained text model wants."""

import json
from pathlib import Path
from typing import Any

from framework.utils.pretrained import explaining_downloads, fetching

_POOLINGS = {"cls": "first", "mean": "mean", "max": "max", "lasttoken": "last"}
# By the older settings of sentence-transformers, in the order in which it joins them.
_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
}
_MODES |= {"weightedmean_tokens": "weightedmean", "lasttoken": "lasttoken"}


def is_read_at_full_length(config: Any) -> bool:
    """SigLIP's embedding is at the last position, and it was trained with no mask."""
    return bool(config.get_text_config().model_type.startswith("siglip"))


def padding_of(config: Any) -> dict[str, Any]:
    """For most models, padding on the right gives what no padding would."""
    text = config.get_text_config()
    if is_read_at_full_length(config):
        return {"padding": "full", "max_length": text.max_position_embeddings}
    return {"padding": "left"} if getattr(text, "summary_type", None) == "last" else {}


def pooling_of(name: str, config: Any) -> str | None:
    """Raises ValueError for a sentence model whose vectors Lockstep's encoder would not give."""
    if config.get_text_config().model_type.startswith(("siglip", "clip")):
        return "own"
    modules = {entry["type"].rpartition(".")[2]: entry["path"] for entry in read_settings(name, "modules.json") or ()}
    if "Pooling" not in modules:  # No model of sentence-transformers.
        return "last" if getattr(config, "summary_type", None) == "last" else None
    modes = pooling_modes(read_settings(name, f"{modules['Pooling']}/config.json") or {})
    pooling = _POOLINGS.get(modes[0]) if len(modes) == 1 else None
    if not pooling or "Dense" in modules:
        left_out = "Dense layer" if pooling else f"pooling ({', '.join(modes)})"
        raise ValueError(
            f"Lockstep lacks the {left_out} of {name}, so its vectors would differ from sentence-transformers'. "
            f"To train on from the layers below, set the encoder's pooling, as in pooling={pooling or 'mean'}."
        )
    return pooling


def pooling_modes(settings: dict[str, Any]) -> list[str]:
    """Read the config of sentence-transformers' module `Pooling`."""
    modes = settings.get("pooling_mode") or [
        mode for key, mode in _MODES.items() if settings.get(f"pooling_mode_{key}")
    ]
    return [modes] if isinstance(modes, str) else modes or ["mean"]


def read_settings(name: str, file: str) -> Any:
    """Return the JSON in one of a checkpoint's files, or None if it has no such file."""
    with explaining_downloads(name):
        path = file_of(name, file)
        return path and json.loads(Path(path).read_bytes())


def file_of(name: str, file: str) -> str | None:
    with fetching(name) as transformers:
        # Offline, a file that the cache lacks counts as absent.
        lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        path: str | None = transformers.utils.cached_file(name, file, **lenient)
        return path
