"""A run's config, as far as it may be followed when the folder comes from somebody else.

What to compute is taken from the folder. Where and how to run it never is.
"""

import functools
import glob
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from framework.config.composition.compose import compose
from framework.config.composition.sources import Sources
from framework.config.default_arguments import with_values
from framework.config.projects import DEFAULTS
from framework.config.resolved import Config
from framework.config.signatures import Signature, locate
from framework.config.tree import as_list, is_component
from framework.config.yaml_file import YamlFile, read_yaml
from framework.errors import ConfigError, DataError, abridge
from framework.inference.trust import names_timm_files
from framework.public import PUBLIC
from framework.utils.files import RunFolder, read_json

_TAKEN = (
    *("format_version", "defaulted", "dataset", "model", "losses", "metrics", "update_rule", "batch_transforms"),
    *("optimizer", "optimizers", "scheduler", "parameter_groups", "callbacks", "training", "checkpoint", "generation"),
)
_IN_THIS_PROCESS = {"num_workers": 0, "worker_start_method": None, "device": "auto"}
_SHIPPED = {
    f"framework.{package}.{name}"
    for package in ("data", "models", "losses", "metrics", "rules", "tasks", "optim", "training")
    for name in PUBLIC[f"framework.{package}"]
}
_TORCHS = re.compile(
    r"(torch\.nn|torch\.optim(\.lr_scheduler)?|torchmetrics(\.classification|\.regression)?)\.[A-Z]\w*"
)
_INTERPOLATION, _URL = re.compile(r"(?<!\\)(\\\\)*\$\{"), re.compile(r"\s*[\w+.:-]+://")
_NEVER_OPENED = {"classes", "words", "target_names", "table_columns", "system", "prompt_prefix", "prompt_suffix"}


def harmless_config(folder: RunFolder, overrides: list[str]) -> Config:
    """Compose the run's config, or raise an error that says what would need --trust."""
    file = read_yaml(folder.config).as_primary()
    content = {key: value for key, value in file.content.items() if key in _TAKEN}
    record = read_json(folder.record)
    problems = [*_needing_trust(content), *_in_record(record), *_filled_in(content, record), *_links(folder)]
    if problems:
        raise ConfigError(f"{abridge(dict.fromkeys(problems), 3)}. If you trust the folder, add --trust.")
    _refuse_other_work_dir(file.content)
    training = content.get("training")
    content |= {"training": (training if isinstance(training, dict) else {}) | _IN_THIS_PROCESS}
    return compose(folder.config, overrides, _sources_with(replace(file, content=content, package=None)))


def _sources_with(file: YamlFile) -> Sources:
    """Config groups that lie in the folder, and a project that lies around it, are not read."""

    def read(path: Path) -> YamlFile:
        if path == file.path.resolve():
            return replace(file, path=path)
        if not path.is_relative_to(DEFAULTS.parent):
            raise ConfigError(f"{file.path} takes in {path}. If you trust the folder, add --trust.")
        return read_yaml(path)

    sources = Sources()
    sources.read, sources.project_of = functools.cache(read), functools.cache(lambda path: None)
    return sources


def _needing_trust(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        yield from _in_mapping(value, key)
    elif isinstance(value, list):
        for item in value:
            yield from _needing_trust(item, key)
    elif isinstance(value, str):
        if _INTERPOLATION.search(value):
            yield f"{key} reads the environment or another key"
        elif _URL.match(value) and not _NEVER_OPENED & set(key.split(".")):
            yield f"{key} names a URL"


def _in_mapping(spec: Mapping[Any, Any], key: str) -> Iterator[str]:
    target = str(spec["_target_"]) if is_component(spec) else None
    if target and target not in _SHIPPED and not _TORCHS.fullmatch(target):
        yield f"{key} names other code ({target})"
        return
    for name, value in spec.items():
        own = f"{key}.{name}".lstrip(".")
        if (name == "trust" and value) or (name == "_args_" and target in _SHIPPED):
            yield f"{own} is set"
        elif name == "config" and names_timm_files(value):
            yield f"{own} names other files"
        elif not (target in _SHIPPED and _is_default_url(str(target), name, value)):
            yield from _needing_trust(value, own)


def _is_default_url(target: str, name: str, value: Any) -> bool:
    """Return whether a URL is an argument's own default, such as the source of a shipped dataset."""
    if not isinstance(value, str) or not _URL.match(value):
        return False
    parameter = Signature(locate(target)).named.get(name)
    return parameter is not None and bool(parameter.default == value)


def _in_record(record: Mapping[str, Any]) -> Iterator[str]:
    """Its values fill the arguments that the config leaves out."""
    for key, name, value in _entries({part: record.get(part) for part in ("info", "pretrained")}):
        if _NEVER_OPENED & set(key.split(".")):
            continue
        if name in ("trust", "config", "options") and value:
            yield f"run.json sets {key}"
        elif any(isinstance(item, str) and _URL.match(item) for item in as_list(value)):
            yield f"{key}, in run.json, names a URL"


def _filled_in(content: dict[str, Any], record: Mapping[str, Any]) -> Iterator[str]:
    """A run keeps the recorded value of each key that its config leaves open."""
    try:
        # Each alone, since one may hide another.
        variants = {key: with_values(content, {key: value}) for key, value in (record.get("filled") or {}).items()}
    except (TypeError, ValueError, LookupError, AttributeError):
        raise DataError("The run's run.json does not fit its config.yaml. Copy the folder again.") from None
    for key, variant in variants.items():
        section, _, name = key.partition(".")
        if section not in _TAKEN or (section == "training" and name in {"", *_IN_THIS_PROCESS}):
            yield f"run.json sets {key}"
        yield from _needing_trust(variant)


def _entries(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    for name, value in values.items():
        yield f"{prefix}{name}", name, value
        if isinstance(value, Mapping):
            yield from _entries(value, f"{prefix}{name}.")


def _links(folder: RunFolder) -> Iterator[str]:
    """Predicting writes to these, and a link could lead to any file of the user's."""
    for top in (folder.logs, folder.predictions, folder.evaluations):
        for path in [top] if top.is_symlink() else top.rglob("*"):
            if path.is_symlink():
                yield f"{path} is a link"


def _refuse_other_work_dir(content: Mapping[str, Any]) -> None:
    """It is not entered, since Python and the system load code from the current folder. So relative paths move."""
    env, dataset = content.get("env"), content.get("dataset")
    work_dir = Path(str(env.get("work_dir") or ".") if isinstance(env, dict) else ".")
    if not isinstance(dataset, dict) or not os.path.isdir(work_dir) or work_dir.samefile("."):
        return
    texts = [item for *_, value in _entries(dataset) for item in as_list(value) if isinstance(item, str) and item]
    starts = {text.removeprefix("./").partition("/")[0] or "." for text in texts if not text.startswith(("/", "~"))}
    if any(text.startswith(("/", "~")) for text in texts):
        starts.discard(".")  # The default root, beside absolute paths.
    if any(glob.glob(start, root_dir=base) for start in starts for base in (work_dir, ".")):
        raise ConfigError(f"The data's paths are relative to {work_dir}. Make the report from there, or add --trust.")
