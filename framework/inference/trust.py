"""What a saved model may name, unless its folder is trusted."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from framework.config.tree import is_component
from framework.errors import DataError, NeedsTrust, abridge
from framework.public import PUBLIC

# Not every public name: a saved model has no business starting a run or a download.
_SAFE = {f"framework.models.{name}" for name in PUBLIC["framework.models"]}
_SAFE |= {f"framework.data.{name}" for name in PUBLIC["framework.data"] if name.endswith("Processor")}
_SAFE |= {f"framework.tasks.{name}" for name in PUBLIC["framework.tasks"]}
# Their `name` is one of a library's own list. For any other, it is a folder or a repository on the hub.
_NAMED_FROM_A_LIST = {
    f"framework.models.{name}" for name in ("TimmEncoder", "TorchvisionEncoder", "TorchvisionClassifier")
}
_NAMING_FILES = ("name", "pretrained", "weights", "tokenizer", "options", "config", "model_class")


def refuse_foreign_code(specs: dict[str, Any], file: Path) -> None:
    try:
        components = list(_components_in(specs))
    except RecursionError:
        raise DataError(f"{file} is nested too deeply to be a model.") from None
    if foreign := sorted({str(spec["_target_"]) for spec in components} - _SAFE):
        problem = f"{file} names code that is not Lockstep's: {abridge(foreign)}.\nLoading it would run that code."
        raise NeedsTrust(f"{problem} If you trust the folder, pass trust=True, or --trust.", problem=problem)
    # An export names no weights to fetch, and the libraries would unpickle some that they are pointed to.
    for spec in components:
        if _names_other_files(spec):
            problem = f"{file} asks {spec['_target_']} for other files."
            raise NeedsTrust(f"{problem} If you trust it, pass trust=True.", problem=problem)


def without_file_names(values: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the names of files from values that fill a spec's open arguments, such as a dataset's info."""
    return {name: value for name, value in values.items() if name not in _NAMING_FILES}


def names_timm_files(config: Any) -> bool:
    """A config of transformers may wrap a timm model, and pass options on to it."""
    if not isinstance(config, dict):
        return False
    names_source = any(":" in str(config.get(key)) for key in ("architecture", "backbone"))
    has_path = any(config.get(key) for key in ("checkpoint_path", "pretrained_cfg_overlay", "pretrained", "file"))
    return names_source or has_path or any(map(names_timm_files, config.values()))


def _names_other_files(spec: Mapping[str, Any]) -> bool:
    # A partial gets its arguments later, and one that stands in for a processor gets a text as its `name`.
    if spec.get("weights") or spec.keys() & {"_args_", "_partial_"} or isinstance(spec.get("tokenizer"), str):
        return True
    if spec["_target_"] in _NAMED_FROM_A_LIST:
        return bool(spec.get("pretrained", "weights" not in spec))
    # Even with `pretrained: false`, a name makes transformers read that folder's or repository's config.
    return bool(spec.get("name")) or names_timm_files(spec.get("config"))


def _components_in(value: Any) -> Iterator[Mapping[str, Any]]:
    if is_component(value):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _components_in(item)
