"""The files of `config=`, as Hydra asks for them. Their defaults lists are first put in Hydra's terms."""

import copy
import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from hydra._internal.config_repository import ConfigRepository
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra.core.default_element import ConfigDefault, GroupDefault, InputDefault
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf

from framework.config import projects
from framework.config.composition import hydra_calls
from framework.config.composition.composed import HYDRA
from framework.config.composition.interpolation import references
from framework.config.composition.sources import Sources
from framework.config.schema import Settings
from framework.config.tree import COMPONENTS, as_list, is_component
from framework.config.yaml_file import MAX_DEPTH, YamlFile
from framework.errors import ConfigError, suggest

MAX_FILES = 1000
MARKER = "_marker_"  # An empty config, which keeps an entry's place in the list.
_EMPTY = OmegaConf.create()


@dataclass(eq=False)
class Entry:
    """An entry of a defaults list, a choice in a file's body, or a choice on the command line."""

    default: InputDefault | None  # None for `keys`.
    place: str
    # What Hydra is told. An entry that `adds` names its option as a config, and so is beyond overriding.
    mode: Literal["plain", "override", "adds", "dropped"] = "plain"
    is_settled: bool = False  # It has been an override, and found nothing to override.
    is_meant_to_override: bool = False  # By its spelling. If it is plain now, one of Lockstep's defaults gives way.
    is_global: bool = False  # Its file's keys stand at the top of the config.
    keeps_place: bool = False  # As an override, it replaces a component where it stands.
    keys: tuple[Any, ...] = ()  # These keys of the body follow a choice in it.

    def __deepcopy__(self, memo: object) -> "Entry":
        return self  # Hydra copies a list before it walks it.

    @property
    def option(self) -> Any:
        """Give the option as it is written, whatever overrides it. It is a name, a list of names, or None."""
        return getattr(self.default, "value", None)

    def for_hydra(self) -> list[InputDefault]:
        default: Any = copy.copy(self.default)
        marker = ConfigDefault(path=f"/{MARKER}", package="_global_")
        found: list[InputDefault]
        if default is None:
            found = [marker]
        elif self.mode == "adds":
            paths = [f"{default.group}/{option}" for option in as_list(default.value)]
            found = [ConfigDefault(path=path, package=default.package, optional=default.optional) for path in paths]
            found = found or [marker]
        elif isinstance(default, GroupDefault):
            default.override = self.mode == "override"
            found = [marker] if default.override and (self.keeps_place or self.is_global) else []
            if self.mode != "dropped":
                found.append(default)
        else:
            found = [default]
        for item in found:
            vars(item)["entry"] = self
        return found


class Repository:
    """Has the methods of Hydra's IConfigRepository that its defaults list needs."""

    def __init__(self, primary: YamlFile, user_projects: list[Path], more: list[str], sources: Sources) -> None:
        self.user_projects, self._sources, self._more = list(user_projects), sources, more
        self.files: dict[str, YamlFile] = {MARKER: YamlFile(Path(MARKER), {}, {}, None)}
        self.entries: dict[str, list[Entry]] = {MARKER: []}
        self.own_keys: dict[str, tuple[Any, ...]] = {}  # Where `_self_` stands for a part of the body.
        self.counter = hydra_calls.LoadCounter()
        is_loose = primary.path.is_absolute() and "configs" not in primary.path.parts
        self._main = (primary.path.parent,) if is_loose else ()
        self.primary = self._add_base(primary, "", [])

    def load_config(self, config_path: str) -> ConfigResult | None:
        if config_path not in self.files and not self._load(config_path):
            return None
        file = self.files[config_path]
        self.counter.count(config_path, None if config_path == MARKER else file)
        defaults = [default for entry in self.entries[config_path] for default in entry.for_hydra()]
        defaults = [] if all(default.is_self() for default in defaults) else defaults
        # Hydra wants the overrides last, and follows the first that it meets.
        ordered = [item for item in defaults if not item.is_override()]
        ordered += [item for item in reversed(defaults) if item.is_override()]
        package = None if file.package == "_group_" else file.package
        return ConfigResult("lockstep", str(file.path), _EMPTY, {"package": package}, ordered)

    def config_exists(self, config_path: str) -> bool:
        return config_path in self.files or self._load(config_path)

    def group_exists(self, config_path: str) -> bool:
        return bool(self.get_group_options(config_path))

    def get_group_options(self, group_name: str, results_filter: ObjectType = ObjectType.CONFIG) -> list[str]:
        return sorted({*self._options(group_name), *self._others.get_group_options(group_name)})

    def get_sources(self) -> list[ConfigSource]:
        return []

    def chooses(self, name: str, value: Any) -> bool:
        """Whether `name: value` chooses from a group, in a file's body or on the command line."""
        options = self._options(name)
        if name == projects.TASK_GROUP and not self._has_own_group(name):
            # Many Hydra projects keep a plain value under this name, and read it as ${task}.
            read = (key[:1] for file in self.files.values() for _, key in references(file.content))
            return str(value) in options and (name,) not in read
        return name in COMPONENTS or bool(options) or (name not in Settings.model_fields and self.group_exists(name))

    def _has_own_group(self, name: str) -> bool:
        is_shipped = all(path.is_relative_to(projects.DEFAULTS.parent) for path in self._options(name).values())
        return not is_shipped or self._others.group_exists(name)

    @functools.cached_property
    def _others(self) -> ConfigRepository:
        """Hydra's own configs, its plugins', those of `hydra.searchpath`, and the ConfigStore."""
        return ConfigRepository(hydra_calls.search_path(None, self._more))

    @property
    def _roots(self) -> tuple[Path, ...]:
        return (*(project / "configs" for project in self.user_projects), *self._main, *self._sources.standing_roots)

    def _options(self, group: str) -> dict[str, Path]:
        return self._sources.group_options(group, self._roots)

    def _load(self, config_path: str) -> bool:
        group, _, name = config_path.rpartition("/")
        if path := self._options(group).get(name.removesuffix(".yaml")):
            self._add(config_path, self._sources.read(path), [])
        elif name != "None" and (loaded := self._others.load_config(config_path)):
            content: Any = OmegaConf.to_container(loaded.config, enum_to_str=True)
            if isinstance(content, dict):
                content.pop("defaults", None)
            is_hydras = loaded.provider == "hydra" or config_path.startswith("hydra/")
            origin = HYDRA if is_hydras else f"{loaded.path}/{config_path}"
            self.files[config_path] = YamlFile(Path(origin), content, {}, loaded.header["package"])
            self.entries[config_path] = [self._entry(item, origin, False) for item in loaded.defaults_list or []]
        return config_path in self.files

    def _add_base(self, file: YamlFile, group: str, extending: list[YamlFile]) -> str:
        """A file that is extended gets a name of its own each time, since it may lie anywhere."""
        if file in extending or len(extending) > MAX_DEPTH or len(self.files) > MAX_FILES:
            chain = " -> ".join(item.path.name for item in [*extending, file][-6:])
            raise ConfigError(f"{file.path}: defaults: the files extend each other without end ({chain}).")
        name = file.path.stem
        if f"{group}/{name}".lstrip("/") in self.files or self._options(group).get(name, file.path) != file.path:
            name += f"~{len(self.files)}"
        self._add(f"{group}/{name}".lstrip("/"), file, extending)
        return name

    def _add(self, config_path: str, file: YamlFile, extending: list[YamlFile]) -> None:
        group = config_path.rpartition("/")[0]
        is_global = file.package == "_global_" or (file.package in (None, "_group_") and not group)
        is_global |= bool(extending and file.package is None and extending[-1].package == "_global_")
        self.files[config_path], self.entries[config_path] = file, []
        if not is_global and not isinstance(file.content, dict):
            return
        if is_global:
            self._add_projects_of(file.as_primary())
        for default, place in _parsed_defaults(file):
            if isinstance(default, GroupDefault):
                if is_global and group and not self.group_exists(f"{group}/{default.group}"):
                    default.group = "/" + str(default.group).lstrip("/")
            elif not default.is_self():
                self._find_base(default, place, group, is_global, [*extending, file])
            keeps_place = is_global and not (group and default.is_override())
            self.entries[config_path].append(replace(self._entry(default, place, keeps_place), is_global=is_global))
            if default.is_self() and is_global:
                self._add_choices_in_body(config_path, file)

    def _entry(self, default: InputDefault, place: str, keeps_place: bool) -> Entry:
        overrides = default.is_override()
        # In an experiment the later choice wins, with the keyword or without.
        mode: Any = "override" if overrides and not keeps_place else "plain"
        return Entry(default, place, mode, is_meant_to_override=overrides, keeps_place=keeps_place)

    def _add_choices_in_body(self, config_path: str, file: YamlFile) -> None:
        """`model: mlp` becomes an entry after `_self_`, and the keys after it follow."""
        keys: list[Any] = []
        parts = [keys]
        for key, value in file.content.items():
            if isinstance(value, str) and "${" not in value and key != "defaults" and self.chooses(str(key), value):
                parts += [[key], keys := []]
            else:
                keys.append(key)
        self.own_keys[config_path] = tuple(parts[0])
        for (key,), following in zip(parts[1::2], parts[2::2], strict=True):
            choice = GroupDefault(group=f"/{key}", value=file.content[key])
            self.entries[config_path] += [
                self._entry(choice, file.place(key), True),
                Entry(None, file.place(key), keys=tuple(following)),
            ]

    def _find_base(self, default: Any, place: str, group: str, is_global: bool, extending: list[YamlFile]) -> None:
        """Seek a base config beside the file, and then in each project. Hydra handles any that is not found here."""
        name, file = str(default.path), extending[-1]
        within = "" if name.startswith("/") else group
        folders = [file.path.parent, *(root / within for root in self._roots), *(self._roots if is_global else ())]
        candidates = [folder / name.lstrip("/") for folder in folders]
        if name.startswith("/"):
            candidates.insert(0, Path(name))
        paths = (Path(f"{candidate}{suffix}") for candidate in candidates for suffix in ("", *projects.SUFFIXES))
        found = next((path.resolve() for path in paths if path.is_file() and path.resolve() != file.path), None)
        if found and default.package is None and _stays_here(name, group, is_global, self._sources.read(found)):
            default.path = self._add_base(self._sources.read(found), group, extending)
        elif not found and "${" not in name and not self._others.config_exists(f"{within}/{name}".lstrip("/")):
            known = projects.group_options("", folders).keys() - {file.path.stem}
            raise ConfigError(f"{place}: defaults: there is no other config '{name}'. {suggest(name, known)}")

    def _add_projects_of(self, file: YamlFile) -> None:
        for project in [self._sources.project_of(file.path), *projects.named_in(file.content)]:
            if project and project not in self.user_projects:
                self.user_projects.append(project)


def _stays_here(name: str, group: str, is_global: bool, base: YamlFile) -> bool:
    """Hydra puts `- folder/file` under the key `folder`. An experiment in a folder is simply extended."""
    folder = name.rpartition("/")[0].strip("/")
    if not folder:
        return not (group and name.startswith("/") and not is_global)
    if not is_global:
        return name.startswith("/") and folder == group
    keys = set(base.content) - {"defaults", "format_version"} if isinstance(base.content, dict) else {None}
    is_experiment = keys <= Settings.model_fields.keys() and not is_component(base.content) and bool(base.content)
    has_own_package = folder.partition("/")[0] in (*Settings.model_fields, "hydra") or base.package is not None
    return ".." in name or Path(name).is_file() or (is_experiment and not has_own_package)


def _parsed_defaults(file: YamlFile) -> list[tuple[InputDefault, str]]:
    entries = as_list(file.content.get("defaults"))
    parser, parsed = ConfigRepository(ConfigSearchPathImpl()), []
    for index, entry in enumerate(entries if "_self_" in entries else [*entries, "_self_"]):
        place = file.place(f"defaults.{index}")
        if isinstance(entry, dict):  # Options may be named by numbers.
            entry = {str(key): str(value) if type(value) in (int, float) else value for key, value in entry.items()}
        try:
            parsed.append((parser._create_defaults_list(str(file.path), OmegaConf.create([entry]))[0], place))  # noqa: SLF001 - Hydra has no public call for this.
        except (ValueError, AssertionError):
            raise ConfigError(f"{place}: defaults: each entry is '- another_file' or '- group: option'.") from None
    return parsed
