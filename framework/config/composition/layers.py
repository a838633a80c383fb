"""`config=`: laying the files of Hydra's tree over one another, under the replace-or-merge rule."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hydra.core.default_element import DefaultsTreeNode, GroupDefault

from framework.config import projects
from framework.config.composition import defaults_tree, hydra_calls
from framework.config.composition.composed import COMMAND_LINE, HYDRA, Composed
from framework.config.composition.defaults_tree import DefaultsTree, Node, default_of, entry_of, key_of, walk
from framework.config.composition.overrides import Override, in_order
from framework.config.composition.repository import MARKER, Entry, Repository
from framework.config.composition.sources import Sources
from framework.config.run_hash import flatten
from framework.config.tree import COMPONENT_MAPS, COMPONENTS, KeyPath, Tree, dotted, is_component
from framework.config.yaml_file import YamlFile
from framework.errors import abridge

_HOLDERS = (*COMPONENTS, *COMPONENT_MAPS)
_TARGETS = [f"{name}._target_" for name in COMPONENTS]  # To change one is what the user asked for.
_COMPONENT_PATHS = [(name,) for name in COMPONENTS]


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
    merged = tree.copy(replaces=False)
    layers = _Layers(tree, defaults, defaults.root)
    layers.lay(defaults.root)
    is_saved = before_overrides(tree)
    layers.add_overrides(overrides, chosen)
    warnings = list(defaults.warnings)
    if tree.has_replaced or defaults.unreplaced is not defaults.root:
        as_hydra = _Layers(merged, defaults, defaults.unreplaced)
        as_hydra.lay_overriders_first()
        as_hydra.lay(defaults.unreplaced)
        before_overrides(merged)
        as_hydra.add_overrides(overrides, chosen)
        warnings += _dropped(tree, merged)
    found = defaults.repository.user_projects
    files = list(defaults.repository.files.values())
    composed = Composed(tree, primary, files, found, defaults.defaults_list, defaults.choices)
    composed.warnings, composed.is_saved = warnings, is_saved
    composed.values = [item for item in overrides if item not in chosen]
    return composed


def _chooses(override: Override, repository: Repository) -> bool:
    if override.group or isinstance(override.value, dict) or len(override.path) > 1:
        return bool(override.group)
    is_value = (override.name in _HOLDERS and override.value is None) or "${" in str(override.value)
    return (override.prefix == "~" or not is_value) and repository.is_group(override.name)


class _Layers:
    def __init__(self, tree: Tree, defaults: DefaultsTree, root: DefaultsTreeNode) -> None:
        self._tree, self._repository, self._typed = tree, defaults.repository, defaults.typed
        self._nodes = [node for node in walk(root) if not default_of(node).is_deleted()]
        self._laid: list[Entry] = []

    def lay_overriders_first(self) -> None:
        """Where Hydra would have them, if Lockstep's defaults were in the list."""
        for node in self._nodes:
            entry = entry_of(default_of(node))
            if entry.is_meant_to_override and entry.mode == "plain" and _package_of(node)[:1] in _COMPONENT_PATHS:
                self.lay(node)
                self._laid.append(entry)

    def lay(self, node: Node, holder: Node | None = None) -> None:
        default = default_of(node)
        entry = entry_of(default)
        if (
            default.is_deleted()
            or entry in self._laid
            or (self._tree.replaces and entry in self._typed and holder is not None)
        ):
            return  # The command line's choices take their turn among its values.
        if default.is_virtual():
            for child in self._children(node):
                self.lay(child)
        elif default.get_config_path() == MARKER:
            self._lay_marker(entry, holder)
        elif default.get_name() is None:
            self._set_null(_package_of(node), entry.place)
        else:
            self._lay_file(node)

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
            elif self._tree.replaces:
                for node in self._nodes:
                    if entry_of(default_of(node)) is entry:
                        self.lay(node)

    def _add_value(self, override: Override) -> None:
        if override.prefix == "~":
            self._tree.delete(override.path, COMMAND_LINE)
        else:
            self._tree.merge(override.path, override.value, lambda _: COMMAND_LINE)

    def _lay_file(self, node: Node) -> None:
        default, package = default_of(node), _package_of(node)
        file = self._file_of(node)
        if self._replaces(node) and (isinstance(default, GroupDefault) or is_component(file.content)):
            self._tree.clear(package, file.place("_target_"))  # Before the parts that its own defaults choose.
        for child in self._children(node) or [node]:
            if child is node or default_of(child).is_self():
                self._lay_keys(file, package, self._repository.own_keys.get(default.get_config_path()))
            else:
                self.lay(child, node)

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
        """Lay a component's option once more, over what the config has set since Hydra's place for it."""
        for node in self._nodes if self._tree.replaces else []:
            if isinstance(default := default_of(node), GroupDefault) and default.get_override_key() == key:
                if default.get_name() is None:
                    self._set_null(_package_of(node), place)
                elif self._replaces(node):
                    self._lay_file(node)

    def _set_null(self, package: KeyPath, place: str) -> None:
        if self._tree.replaces and package and package[0] in _HOLDERS:
            self._tree.merge(package, None, lambda _: place)
            self._tree.has_replaced = True

    def _replaces(self, node: Node) -> bool:
        """An option with a `_target_` does, and so does one for a component's map of parts, such as its heads."""
        package = _package_of(node)
        if not package or package[0] == "hydra" or not self._tree.replaces:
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


def _dropped(tree: Tree, merged: Tree) -> list[str]:
    """The keys that Hydra would keep. Those of Lockstep's own options are nothing that the experiment set."""
    ours, shipped = flatten(tree.values), (str(projects.DEFAULTS.parent), HYDRA)
    by_place: dict[str, list[str]] = {}
    for key, value in flatten(merged.values).items():
        place = merged.origins.get(key, HYDRA)
        is_kept = repr(ours.get(key)) == repr(value)
        if not (is_kept or value == "???" or key in _TARGETS or place.startswith(shipped)):
            by_place.setdefault(place.rpartition(":")[0] or place, []).append(f"{key}={value}")
    return [
        f"Replacing a component whole drops {abridge(keys, 40)}, from {place}. To keep a key, set it again."
        for place, keys in by_place.items()
    ]
