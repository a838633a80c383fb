"""A config that a run saved, as the experiment of another command."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from framework.config import migration
from framework.config.default_arguments import components_in, locate_key, with_values
from framework.config.snapshot import moved_with
from framework.config.tree import Tree, as_list
from framework.config.yaml_file import YamlFile
from framework.errors import DataError
from framework.utils.files import RunFolder, check_format, read_json


class SavedConfig:
    """The handling of a config that a run has saved. For any other experiment, it does nothing."""

    def __init__(self, file: YamlFile) -> None:
        self._file = file
        self._defaulted: dict[str, str | None] = {}  # Dotted key -> the place that set it, before any override.
        self._targets: dict[str, Any] = {}

    def adopt(self, tree: Tree) -> bool:
        """Take in a saved config before the overrides apply. Return whether it stands for the run in its folder.

        A copy of it, or a file that extends it, is a new experiment and gets a folder of its own.
        """
        if "format_version" not in tree.values:
            return False
        file, version = self._file, tree.values.pop("format_version")
        check_format(file.path, version)
        folder = RunFolder(file.path.parent)
        is_own = file.path == folder.config and folder.record.exists()
        keys = _upgrade(tree, folder if is_own else None) if version == 1 else tree.values.pop("defaulted", None)
        self._defaulted = {str(key): tree.origins.get(str(key)) for key in as_list(keys)}
        self._targets = _targets_in(tree.values)
        env = tree.values["env"]
        if is_own:
            env["save_dir"] = str(folder.root).replace("${", r"\${")
            if named := as_list(env["user_dir"]):
                env["user_dir"] = [moved_with(str(project), folder.root) for project in named]
        elif RunFolder(str(env["save_dir"])).record.exists() and (
            "format_version" in file.content or "save_dir" not in (file.content.get("env") or {})
        ):
            env["save_dir"] = None
        return is_own

    def take_defaulted(self, values: dict[str, Any], origins: Mapping[str, str]) -> dict[str, Any]:
        """Move the default arguments that no override has set out of `values`. Another class has its own defaults."""
        targets, taken = _targets_in(values), {}
        # Arguments come before their `_target_`, which goes too only if nothing else is left.
        for key in sorted(self._defaulted, key=lambda key: key.endswith("._target_")):
            holder, name = locate_key(values, key)
            owner = key.rpartition(".")[0]
            if owner not in self._targets or not isinstance(holder, dict) or name not in holder:
                continue
            if origins.get(key) != self._defaulted[key] or (name == "_target_" and len(holder) > 1):
                continue
            value = holder.pop(name)
            if targets.get(owner) == self._targets[owner]:
                taken[key] = value
            if name == "_target_":
                holder, name = locate_key(values, owner)
                del holder[name]
        return taken


def _targets_in(values: dict[str, Any]) -> dict[str, Any]:
    return {key: spec["_target_"] for key, spec in components_in(values)}


def _upgrade(tree: Tree, folder: RunFolder | None) -> list[str]:
    """Write out what format 1 left to its defaults, and return the keys of the arguments among that."""
    record: dict[str, Any] = {}
    with suppress(DataError):  # Whoever needs a damaged record says so.
        record = read_json(folder.record) if folder else {}
    tree.values = with_values(tree.values, {f"metrics.{name}": None for name in migration.unused_metrics(record)})
    settings = {key: value for key, value in migration.implied_settings().items() if key not in tree.origins}
    settings |= migration.renamed_values(tree.values)
    arguments = migration.implied_arguments(tree.values, record)
    tree.values = with_values(tree.values, settings | arguments)
    tree.origins |= dict.fromkeys(settings | arguments, tree.origins[""])
    return list(arguments)
