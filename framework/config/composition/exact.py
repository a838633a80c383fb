"""`--config-name`: Hydra composes and applies every override. Lockstep only lays the result over its defaults."""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository
from hydra._internal.defaults_list import create_defaults_list
from hydra.core.default_element import ResultDefault
from hydra.core.override_parser import types
from hydra.core.utils import JobRuntime
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import AnyNode, Container, DictConfig, OmegaConf, ValueNode, open_dict

from framework.config import projects
from framework.config.composition import hydra_calls
from framework.config.composition.composed import HYDRA, Composed
from framework.config.composition.overrides import Override
from framework.config.composition.sources import Sources
from framework.config.config_name import ConfigName
from framework.config.tree import COMMAND_LINE, KeyPath, Tree, dotted
from framework.config.yaml_file import YamlFile
from framework.errors import ConfigError, suggest


class _Repository(CachingConfigRepository):
    """Hydra's own, with the lines of each file, and with Lockstep's options after the user's."""

    def __init__(self, loader: "_Loader") -> None:
        super().__init__(loader.repository)
        self._loader, self._counter = loader, hydra_calls.LoadCounter()

    def load_config(self, config_path: str) -> ConfigResult | None:
        files = self._loader.files
        if config_path not in files:
            name = config_path.removesuffix(".yaml") + ".yaml"
            folders = [Path(source.path) for source in self.get_sources() if source.scheme() == "file"]
            if found := next((folder / name for folder in folders if (folder / name).is_file()), None):
                files[config_path] = self._loader.read(found)  # Its errors and limits come before Hydra's.
                if re.match(rb"\xef\xbb\xbf#\s*@package", found.read_bytes()):
                    raise ConfigError(f"{found}:1: a byte order mark hides the header from Hydra. Save it without one.")
        self._counter.count(config_path, files.get(config_path))
        return super().load_config(config_path)

    def group_exists(self, config_path: str) -> bool:
        """A group that only Lockstep has must not turn the user's `scheduler=null` into a choice."""
        own = [source for source in self.get_sources() if source.provider != "lockstep"]
        is_added = config_path in self._loader.added and super().group_exists(config_path)
        return is_added or any(source.is_group(config_path) for source in own)


class _Loader(ConfigLoaderImpl):
    def __init__(self, name: ConfigName, overrides: Sequence[Override], sources: Sources) -> None:
        path = hydra_calls.search_path(name.path, [f"file://{folder}" for folder in name.folders[bool(name.path) :]])
        for root in sources.standing_roots:
            path.prepend("lockstep", f"file://{root}", "schema")
        super().__init__(path)
        self.read, self.overrides, self.files = sources.read, list(map(_as_hydras, overrides)), dict[str, YamlFile]()
        self.added = {item.name for item in overrides if item.prefix == "+" and isinstance(item.value, str | list)}

    def repository_for(self, config_name: str | None) -> _Repository:
        repository = _Repository(self)
        self._process_config_searchpath(config_name, self.overrides, repository)
        return repository

    def _parse_overrides_and_create_caching_repo(self, config_name: str | None, overrides: list[str]) -> Any:
        """Ours are parsed already, since they may be a sweep's Python values."""
        return self.overrides, self.repository_for(config_name)


@dataclass
class _Groups:
    """The config after the defaults list and the overrides of groups and of `hydra`."""

    config: DictConfig
    hydra: dict[str, Any]
    defaults_list: list[ResultDefault]
    files: list[YamlFile]
    origins: dict[str, str] = field(default_factory=dict)


def primary_of(name: ConfigName, sources: Sources) -> YamlFile:
    for folder in name.folders:
        if not folder.is_dir():
            raise ConfigError(f"{COMMAND_LINE}: {folder} is not a folder. Name the one that holds the configs.")
    files = (folder / f"{name.name.removesuffix('.yaml')}.yaml" for folder in name.folders)
    found = next((file for file in files if file.is_file()), None)
    return sources.read(found).as_primary() if found else YamlFile(Path(name.name), {}, {}, None)


def compose_exactly(
    name: ConfigName,
    primary: YamlFile,
    overrides: list[Override],
    tree: Tree,
    user_projects: list[Path],
    sources: Sources,
) -> Composed:
    for_hydra = [item for item in overrides if item.path[0] == "hydra"]
    repository = sources.once(
        (name, "groups", repr(for_hydra)), lambda: _repository_of(name, primary, for_hydra, sources)
    )
    early = [item for item in overrides if item in for_hydra or _may_choose(item, repository)]
    groups = sources.once((name, repr(early)), lambda: _compose_groups(name, primary, early, overrides, sources))
    config, late = copy.deepcopy(groups.config), [item for item in overrides if item not in early]
    with hydra_calls.calling_hydra({}, primary, late):
        ConfigLoaderImpl._apply_overrides_to_config(list(map(_as_hydras, late)), config)  # noqa: SLF001 - Hydra has no public call for this.
    values: Any = OmegaConf.to_container(config, enum_to_str=True)
    typed = [item.path for item in overrides if item in late or (item.path[0] == "hydra" and not item.group)]

    def origin(path: KeyPath) -> str:
        if any(tuple(map(str, path[: len(own)])) == own != ("hydra",) for own in typed):
            return COMMAND_LINE
        return groups.origins.get(dotted(path), HYDRA if path[0] == "hydra" else str(primary.path))

    tree.merge((), values | {"hydra": groups.hydra}, origin)
    choices = groups.hydra["runtime"]["choices"]
    composed = Composed(tree, primary, groups.files, user_projects, groups.defaults_list, choices, late)
    composed.conversions = dict(_typed_interpolations(config, ()))
    return composed


def _may_choose(override: Override, repository: _Repository) -> bool:
    """Whether Hydra may take it for a choice from a group. If so, it needs a composition of its own."""
    return not isinstance(override.value, dict) and repository.delegate.group_exists(override.name)


def _repository_of(name: ConfigName, primary: YamlFile, overrides: list[Override], sources: Sources) -> _Repository:
    with hydra_calls.calling_hydra({}, primary, overrides):
        return _Loader(name, overrides, sources).repository_for(name.name)


def _compose_groups(
    name: ConfigName, primary: YamlFile, early: list[Override], overrides: list[Override], sources: Sources
) -> _Groups:
    loader = _Loader(name, early, sources)
    with hydra_calls.calling_hydra(loader.files, primary, overrides):
        parsed, repository = loader.overrides, loader.repository_for(name.name)
        if not repository.config_exists(name.name):
            near = suggest(name.name, projects.group_options("", name.folders))
            raise ConfigError(f"--config-name: there is no '{name.name}' in {name.folders[0]}. {near}")
        defaults = create_defaults_list(repository, name.name, parsed, prepend_hydra=True, skip_missing=False).defaults
        JobRuntime().set("name", "train")
        config = loader.load_configuration(name.name, [], RunMode.RUN)
    with open_dict(config):
        hydra: Any = OmegaConf.to_container(config.pop("hydra"), enum_to_str=True)
    groups = _Groups(config, hydra, defaults, list(loader.files.values()))
    for default in defaults:
        if file := loader.files.get(str(default.config_path)):
            prefix = f"{default.package}." if default.package else ""
            groups.origins |= {prefix[:-1]: str(file.path)} | {prefix + key: file.place(key) for key in file.lines}
    return groups


def _as_hydras(override: Override) -> types.Override:
    kinds = {"": "CHANGE", "+": "ADD", "++": "FORCE_ADD", "~": "DEL"}
    name, _, package = override.key.partition("@")
    kind = types.OverrideType[kinds[override.prefix]]
    return types.Override(kind, name, types.ValueType.ELEMENT, override.value, package or None, override.line)


def _typed_interpolations(node: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Callable[[Any], Any]]]:
    """A structured config converts what an interpolation gives to its field's type."""
    if isinstance(node, Container) and isinstance(content := node.__dict__["_content"], dict | list):
        for key, child in content.items() if isinstance(content, dict) else enumerate(content):
            yield from _typed_interpolations(child, (*path, key))
    elif isinstance(node, ValueNode) and not isinstance(node, AnyNode) and node._is_interpolation():  # noqa: SLF001 - OmegaConf's public test needs the parent.
        yield path, node.validate_and_convert
