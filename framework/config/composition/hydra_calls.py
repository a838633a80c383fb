"""Calling Hydra: its search path, its global state, and its errors as ours."""

import importlib
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.singleton import Singleton
from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import OmegaConfBaseException

from framework.config import projects
from framework.config.composition.overrides import Override
from framework.config.tree import COMMAND_LINE, COMPONENTS, as_list
from framework.config.yaml_file import YamlFile
from framework.errors import ConfigError, suggest

# This counts the loads of one config. Hydra loads it two or three times for each place that it has in the tree.
_MAX_LOADS = 400


def search_path(main: Path | None, others: Sequence[str]) -> ConfigSearchPath:
    path = create_config_search_path(f"file://{main}" if main else None)
    for entry in others:
        path.prepend("command-line", entry, SearchPathQuery(provider="schema"))
    return path


def named_search_path(primary: YamlFile, overrides: Sequence[Override]) -> list[str]:
    """`hydra.searchpath`, as it is written."""
    node = primary.content.get("hydra")
    typed = [item.value for item in overrides if item.path == ("hydra", "searchpath")]
    return list(map(str, as_list(typed[0] if typed else node.get("searchpath") if isinstance(node, dict) else None)))


@contextmanager
def registrations(entries: Sequence[str], user_projects: Sequence[Path], place: str) -> Iterator[None]:
    """Import the modules of `hydra.searchpath`, which register the user's resolvers and ConfigStore nodes."""
    modules = [name for entry in entries for name in re.findall(r"^(?:pkg|structured)://([\w.]+)$", entry)]
    if not modules:
        yield
        return
    with projects.importable(user_projects):
        for name in modules:
            try:
                importlib.import_module(name)
            except Exception as error:
                message = f"importing {name} failed: {type(error).__name__}: {error}. Check env.user_dir."
                raise ConfigError(f"{place}: hydra.searchpath: {message}") from None
        yield


class LoadCounter:
    """Hydra follows a cycle of defaults lists until Python's stack ends."""

    def __init__(self) -> None:
        self._loads = Counter[str]()

    def count(self, config_path: str, file: YamlFile | None) -> None:
        self._loads[config_path] += 1
        if file and self._loads[config_path] > _MAX_LOADS:
            place = file.place("defaults")
            raise ConfigError(f"{place}: defaults: '{config_path}' is included without end. Remove the cycle.")


@contextmanager
def calling_hydra(files: Mapping[str, YamlFile], primary: YamlFile, overrides: Sequence[Override]) -> Iterator[None]:
    """Apply the rules of the installed Hydra, whatever `version_base` the calling program has set.

    `files` holds those that have been loaded, by their path in Hydra.
    """
    before = Singleton._instances.pop(version.VersionBase, None)  # noqa: SLF001 - Hydra cannot unset its version.
    version.setbase(None)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"provider=.*, path=[\w.]+ is not available")  # A module, not a package.
            yield
    except MissingConfigException as error:
        raise _missing(error, files, primary, overrides) from None
    except (HydraException, OmegaConfBaseException, ValueError, KeyError, TypeError, RecursionError) as error:
        raise _refusal(error, files, primary, overrides) from None
    finally:
        Singleton._instances.pop(version.VersionBase)  # noqa: SLF001 - Hydra cannot unset its version.
        if before:
            Singleton._instances[version.VersionBase] = before  # noqa: SLF001 - Hydra cannot unset its version.


def _missing(
    error: MissingConfigException, files: Mapping[str, YamlFile], primary: YamlFile, overrides: Sequence[Override]
) -> ConfigError:
    group, _, name = str(error.missing_cfg_file).rpartition("/")
    place = _place_of(name, group, files, overrides) or str(primary.path)
    if group.startswith("hydra/"):
        remedy = "Remove the choice: Lockstep has its own logs, sweeps (-m) and SLURM options (slurm.*)."
        return ConfigError(f"{place}: {group}: there is no option '{name}'. {remedy}")
    if error.options is None:
        near = projects.group_options("", [Path(place.rpartition(":")[0] or ".").parent / group.rpartition("/")[2]])
        return ConfigError(f"{place}: defaults: there is no config '{error.missing_cfg_file}'. {suggest(name, near)}")
    if not error.options:
        return ConfigError(f"{place}: {group}: no such config group. {suggest(group, COMPONENTS)}")
    return ConfigError(f"{place}: {group}: there is no option '{name}'. {suggest(name, error.options)}")


def _place_of(option: str, group: str, files: Mapping[str, YamlFile], overrides: Sequence[Override]) -> str | None:
    """Find where an option was chosen. Hydra names only the list whose entry it overrides."""
    leaf = group.rpartition("/")[2]

    def chooses(key: str, value: Any) -> bool:
        return leaf in key and any(str(item).rpartition("/")[2] == option for item in as_list(value))

    if any(chooses(item.key, item.value) for item in overrides):
        return COMMAND_LINE
    for file in files.values():
        content = file.content if isinstance(file.content, dict) else {}
        for index, entry in enumerate(as_list(content.get("defaults"))):
            pairs = entry.items() if isinstance(entry, dict) else [(leaf, str(entry).partition("@")[0])]
            if any(chooses(str(key), value) for key, value in pairs):
                return file.place(f"defaults.{index}")
        if content.get(group) == option:
            return file.place(group)
    return None


def _refusal(
    error: Exception, files: Mapping[str, YamlFile], primary: YamlFile, overrides: Sequence[Override]
) -> ConfigError:
    lines = str(error).splitlines() + str(error.__cause__ or "").splitlines()[:1]
    message = " ".join(" ".join(lines[:12]).split())
    named = re.match(r"In '?([^':]+)'?: ", message)
    if named and named[1] in files:
        return ConfigError(f"{files[named[1]].place('defaults')}: {message[named.end() :]}")
    is_typed = any(re.search(rf"['+~ ]{re.escape(item.key)}['=]", message) for item in overrides)
    return ConfigError(f"{COMMAND_LINE if is_typed else primary.path}: {message}")
