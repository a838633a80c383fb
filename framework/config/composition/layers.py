"""`config=`: laying the files of Hydra's tree over one another, under the replace-or-merge rule."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hydra.core.default_element import DefaultsTreeNode, GroupDefault

from framework.config.composition import defaults_tree, hydra_calls
from framework.config.composition.composed import Composed
from framework.config.composition.defaults_tree import DefaultsTree, Node, default_of, entry_of, key_of, walk
from framework.config.composition.kept_keys import KeptKeys
from framework.config.composition.overrides import Override, in_order
from framework.config.composition.repository import MARKER, Entry, Repository
from framework.config.composition.sources import Sources
from framework.config.tree import COMMAND_LINE, COMPONENT_MAPS, COMPONENTS, KeyPath, Tree, dotted, is_component
from framework.config.yaml_file import YamlFile

_HOLDERS = (*COMPONENTS, *COMPONENT_MAPS)


def compose_conveniently(
    primary: YamlFile,
    overrides: list[Override],
    tree: Tree,
    user_projects: list[Path],
    sources: Sources,
    before_overrides: Callable[[Tree], bool] = lambda _: False,
) -> Composed:
    search_path = hydra_calls.named_search_path(primary, overrides)
    source = (primary.path, repr(primary.content), *user_projects, *search_path)

    def repository() -> Repository:
        with hydra_calls.calling_hydra({}, primary, []):
            return Repository(primary, user_projects, search_path, sources)

    groups = sources.once(source, repository)
    overrides = in_order(overrides, lambda item: _chooses(item, groups))
    chosen = [item for item in overrides if _chooses(item, groups)]
    needs_hydra = any("hydra" in f"{item.key} {item.value}" for item in overrides)

    def build() -> DefaultsTree:
        own = repository()
        with hydra_calls.calling_hydra(own.files, primary, chosen):
            return defaults_tree.build(own, chosen, needs_hydra)

    defaults = sources.once((source, repr(chosen), needs_hydra), build)
    found = defaults.repository.user_projects
    kept = KeptKeys(tree, found)
    layers = _Layers(tree, defaults, kept)
    layers.lay(defaults.root)
    is_saved = before_overrides(tree)
    layers.add_overrides(overrides, chosen)
    warnings = defaults.warnings + kept.warnings()
    files = list(defaults.repository.files.values())
    composed = Composed(tree, primary, files, found, defaults.defaults_list, defaults.choices)
    composed.warnings, composed.is_saved, composed.kept_keys = warnings, is_saved, kept.keys
    composed.values = [item for item in overrides if item not in chosen]
    return composed


def _chooses(override: Override, repository: Repository) -> bool:
    if override.group or isinstance(override.value, dict) or len(override.path) > 1:
        return bool(override.group)
    is_value = (override.name in _HOLDERS and override.value is None) or "${" in str(override.value)
    return (override.prefix == "~" or not is_value) and repository.chooses(override.name, override.value)


class _Layers:
    def __init__(self, tree: Tree, defaults: DefaultsTree, kept: KeptKeys) -> None:
        self._tree, self._repository, self._typed, self._kept = tree, defaults.repository, defaults.typed, kept
        self._nodes = [node for node in walk(defaults.root) if not default_of(node).is_deleted()]

    def lay(self, node: Node, holder: Node | None = None) -> None:
        default = default_of(node)
        entry = entry_of(default)
        if default.is_deleted() or (entry in self._typed and holder is not None):
            return  # The command line's choices take their turn among its values.
        if default.is_virtual():
            for child in self._children(node):
                self.lay(child)
        elif default.get_config_path() == MARKER:
            self._lay_marker(entry, holder)
        elif default.get_name() is None:
            self._set_null(_package_of(node), entry.place)
        else:
            # Hydra would have an override of one of Lockstep's defaults before all of the experiment's keys.
            self._lay_file(node, keys_overrule=entry.is_meant_to_override and _is_in_component(node))

    def add_overrides(self, overrides: list[Override], chosen: list[Override]) -> None:
        typed = iter(self._typed)
        for override in overrides:
            if override not in chosen:
                self._add_value(override)
            elif override.prefix == "~":
                if len(override.path) == 1:
                    self._set_null(override.path, COMMAND_LINE)
            elif (entry := next(typed)).mode == "dropped":
                self._replace(key_of(entry), COMMAND_LINE)
            else:
                for node in self._nodes:
                    if entry_of(default_of(node)) is entry:
                        self.lay(node)

    def _add_value(self, override: Override) -> None:
        if override.prefix == "~":
            self._tree.delete(override.path, COMMAND_LINE)
            return
        since = len(self._tree.replaced)
        self._tree.merge(override.path, override.value, lambda _: COMMAND_LINE)
        if override.keeps_arguments:
            self._kept.keep(since, overrule=True)

    def _lay_file(self, node: Node, keys_overrule: bool, is_other_option: bool = False) -> None:
        """An option keeps the keys that the experiment set. With `keys_overrule`, those win over its own."""
        default, package, since = default_of(node), _package_of(node), len(self._tree.replaced)
        file = self._file_of(node)
        if self._replaces(node) and (isinstance(default, GroupDefault) or is_component(file.content)):
            self._tree.clear(package, file.place("_target_"))  # Before the parts that its own defaults choose.
        for child in self._children(node) or [node]:
            if child is node or default_of(child).is_self():
                self._lay_keys(file, package, self._repository.own_keys.get(default.get_config_path()))
            else:
                self.lay(child, node)
        if isinstance(default, GroupDefault):
            self._kept.keep(since, keys_overrule, is_other_option)

    def _lay_keys(self, file: YamlFile, package: KeyPath, keys: tuple[Any, ...] | None) -> None:
        def origin(path: KeyPath) -> str:
            return file.place(dotted(path[len(package) :]))

        if not isinstance(file.content, dict):
            self._tree.merge(package, file.content, origin)
            return
        if package:
            self._tree.merge(package, {}, origin)
        for key in file.content if keys is None else keys:
            if key != "defaults":
                self._tree.merge((*package, key), file.content[key], origin)

    def _lay_marker(self, entry: Entry, holder: Node | None) -> None:
        if entry.default is None and holder:
            self._lay_keys(self._file_of(holder), _package_of(holder), entry.keys)
        elif entry.mode == "adds":
            self._set_null((key_of(entry),), entry.place)
        elif entry.keeps_place:
            self._replace(key_of(entry), entry.place)

    def _replace(self, key: str, place: str) -> None:
        """Lay a component's option once more, in place of a class that the config has named since Hydra's place."""
        for node in self._nodes:
            if isinstance(default := default_of(node), GroupDefault) and default.get_override_key() == key:
                if default.get_name() is None:
                    self._set_null(_package_of(node), place)
                elif self._replaces(node):
                    is_other_option = default.get_name() != entry_of(default).option
                    self._lay_file(node, keys_overrule=True, is_other_option=is_other_option)

    def _set_null(self, package: KeyPath, place: str) -> None:
        if package and package[0] in _HOLDERS:
            self._tree.note_replaced(package)
            self._tree.merge(package, None, lambda _: place)

    def _replaces(self, node: Node) -> bool:
        """An option with a `_target_` does, and so does one for a component's map of parts, such as its heads."""
        package = _package_of(node)
        if not package or package[0] == "hydra":
            return False
        if any(is_component(file.content) for file in self._files_at(package, node)):
            return True
        is_inside = len(package) > 1 and package[0] in _HOLDERS and self._file_of(node).package is None
        return is_inside and not is_component(self._tree.get(package))

    def _files_at(self, package: KeyPath, node: Node) -> Iterator[YamlFile]:
        for part in walk(node):
            default = default_of(part)
            is_file = not (default.is_self() or default.is_deleted() or default.get_name() is None)
            if is_file and _package_of(part) == package:
                yield self._file_of(part)

    def _file_of(self, node: Node) -> YamlFile:
        return self._repository.files[default_of(node).get_config_path()]

    def _children(self, node: Node) -> list[Node]:
        return list(node.children or []) if isinstance(node, DefaultsTreeNode) else []


def _package_of(node: Node) -> KeyPath:
    return tuple(filter(None, default_of(node).get_final_package().split(".")))


def _is_in_component(node: Node) -> bool:
    return any(name in COMPONENTS for name in _package_of(node)[:1])
