"""Laying files over one another: Hydra's defaults lists and config groups, under the replace-or-merge rule."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from framework.config import projects
from framework.config.composition.overrides import Override
from framework.config.composition.sources import Sources
from framework.config.tree import COMPONENT_MAPS, COMPONENTS, KeyPath, Tree, as_list, dotted, is_component
from framework.config.yaml_file import MAX_DEPTH, YamlFile
from framework.errors import ConfigError, suggest

COMMAND_LINE = "command line"
MAX_FILES = 1000


class Layers:
    def __init__(self, source: str, user_projects: list[Path], sources: Sources) -> None:
        self.tree = Tree(source)
        self.user_projects = list(user_projects)
        self._open_files: list[Path] = []
        self._files_read = 0
        self._sources = sources

    def add_project(self, project: Path | None) -> None:
        if project and project not in self.user_projects:
            self.user_projects.append(project)

    def add_file(self, file: YamlFile, package: KeyPath = ()) -> None:
        """Apply the entries of the file's defaults list, and its own keys last or where `_self_` stands."""
        self._files_read += 1
        if file.path in self._open_files or len(self._open_files) > MAX_DEPTH or self._files_read > MAX_FILES:
            chain = " -> ".join(path.name for path in [*self._open_files, file.path][-6:])
            raise ConfigError(f"{file.path}: defaults: the files extend each other without end ({chain}).")
        self._open_files.append(file.path)
        if file.package not in (None, "_group_"):
            package = tuple(part for part in str(file.package).split(".") if part != "_global_")
        if not package:
            self._add_projects_of(file)
        elif is_component(file.content):  # It replaces what was there, but not the parts that its own defaults choose.
            self.tree.clear(package, file.place("_target_"))
        for entry, place in _defaults_list(file):
            if entry == "_self_":
                self._add_own_keys(file, package)
            elif isinstance(entry, str):
                self.add_file(self._sources.read(self._find_base(entry, file, package, place)), package)
            else:
                self._add_group_entry(entry, package, place)
        self._open_files.pop()

    def add_override(self, override: Override) -> None:
        if override.deletes:
            self.tree.delete(override.path, COMMAND_LINE)
        elif override.group:
            self._choose(override.group, override.value, override.path, COMMAND_LINE)
        else:
            self._set(override.path, override.value, lambda _: COMMAND_LINE)

    def _add_projects_of(self, file: YamlFile) -> None:
        self.add_project(self._sources.project_of(file.path))
        env = file.content.get("env")
        for folder in as_list(env.get("user_dir") if isinstance(env, dict) else None):
            if isinstance(folder, str) and Path(folder).expanduser().is_dir():
                self.add_project(Path(folder).expanduser().resolve())

    def _add_own_keys(self, file: YamlFile, package: KeyPath) -> None:
        def origin(path: KeyPath) -> str:
            return file.place(dotted(path[len(package) :]))

        content = {key: value for key, value in file.content.items() if key != "defaults"}
        if package and is_component(content):
            for key, value in content.items():
                self.tree.merge((*package, key), value, origin)
        elif package:
            self.tree.merge(package, content, origin)
        else:
            for key, value in content.items():
                self._set((key,), value, origin)

    def _set(self, path: KeyPath, value: Any, origin: Callable[[KeyPath], str]) -> None:
        if len(path) == 1 and isinstance(value, str) and "${" not in value and self._is_group(str(path[0])):
            self._choose(path[0], value, path, origin(path))
        else:
            self.tree.merge(path, value, origin)

    def _is_group(self, name: str) -> bool:
        return name in COMPONENTS or bool(self._options(name))

    def _add_group_entry(self, entry: dict[str, Any], package: KeyPath, place: str) -> None:
        ((key, option),) = entry.items()
        *keywords, name = str(key).split()
        group, _, destination = name.partition("@")
        base = () if group.startswith("/") else package
        group = "/".join([*base, group.strip("/")])
        if "optional" in keywords and option not in self._options(group):
            return
        path = (*package, *destination.split(".")) if destination else tuple(group.split("/"))
        for choice in as_list(option) or [None]:
            self._choose(group, choice, path, place)

    def _choose(self, group: str, option: Any, path: KeyPath, place: str) -> None:
        if option is None:
            self.tree.merge(path, None, lambda _: place)
            return
        options = self._options(group)
        if not options:
            raise ConfigError(f"{place}: {group}: no such config group. {suggest(group, COMPONENTS)}")
        if str(option) not in options:
            raise ConfigError(f"{place}: {group}: there is no option '{option}'. {suggest(str(option), options)}")
        file = self._sources.read(options[str(option)])
        if file.package is None and dotted(path) not in COMPONENT_MAPS:
            self.tree.clear(path, place)
        self.add_file(file, path)

    def _find_base(self, name: str, file: YamlFile, package: KeyPath, place: str) -> Path:
        """The file that another one extends: beside it, or else in the same group of any project."""
        group = () if name.startswith("/") else package
        folders = [file.path.parent, *(root.joinpath(*group) for root in self._sources.roots(self.user_projects))]
        candidates = [Path(name)] if name.startswith("/") else []
        candidates += [folder / name.lstrip("/") for folder in folders]
        for candidate in candidates:
            for path in (Path(f"{candidate}{suffix}") for suffix in ("", *projects.SUFFIXES)):
                if path.is_file() and path.resolve() != file.path:
                    return path.resolve()
        known = projects.group_options("", folders).keys() - {file.path.stem}
        raise ConfigError(f"{place}: defaults: there is no other config '{name}'. {suggest(name, known)}")

    def _options(self, group: str) -> dict[str, Path]:
        return self._sources.group_options(group, self.user_projects)


def _defaults_list(file: YamlFile) -> Iterator[tuple[Any, str]]:
    entries = as_list(file.content.get("defaults"))
    for index, entry in enumerate(entries if "_self_" in entries else [*entries, "_self_"]):
        place = file.place(f"defaults.{index}")
        if not isinstance(entry, str) and not (isinstance(entry, dict) and len(entry) == 1):
            raise ConfigError(f"{place}: defaults: each entry is '- another_file' or '- group: option'.")
        yield entry, place
