"""The padding and pooling that a pretrained text model wants."""

import json
from pathlib import Path
from typing import Any

from framework.utils.pretrained import fetching

_POOLINGS = {"cls": "first", "mean": "mean", "max": "max", "lasttoken": "last"}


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
    modules = {entry["type"].rpartition(".")[2]: entry["path"] for entry in _read(name, "modules.json") or ()}
    if "Pooling" not in modules:  # No model of sentence-transformers.
        return "last" if getattr(config, "summary_type", None) == "last" else None
    settings = _read(name, f"{modules['Pooling']}/config.json") or {}
    modes = settings.get("pooling_mode") or [
        key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
        for key, is_on in settings.items()
        if key.startswith("pooling_mode_") and is_on
    ]
    modes = [modes] if isinstance(modes, str) else modes
    pooling = _POOLINGS.get(modes[0]) if len(modes) == 1 else None
    if not pooling or "Dense" in modules:
        left_out = "Dense layer" if pooling else f"pooling ({', '.join(modes) or 'unknown'})"
        raise ValueError(
            f"Lockstep lacks the {left_out} of {name}, so its vectors would differ from sentence-transformers'. "
            f"To train on from the layers below, set the encoder's pooling, as in pooling={pooling or 'mean'}."
        )
    return pooling


def _read(name: str, file: str) -> Any:
    with fetching(name) as transformers:
        # Offline, a file that the cache lacks counts as absent.
        lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        path = transformers.utils.cached_file(name, file, **lenient)
        return path and json.loads(Path(path).read_bytes())
