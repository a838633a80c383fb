"""The keys that an experiment set for a component, when another component takes its place.

Hydra keeps them all, and the new component then fails on those that it does not know. Here it gets those that its
signature takes, and the others are named.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from framework.config import projects
from framework.config.composition.composed import HYDRA
from framework.config.run_hash import flatten
from framework.config.signatures import BadTarget, Signature, locate
from framework.config.tree import KeyPath, Replaced, Tree, dotted, is_component
from framework.errors import abridge

_NOT_THE_EXPERIMENTS = (str(projects.DEFAULTS.parent), HYDRA)
# Lockstep reads these itself, whatever the constructor takes.
_ENTRY_KEYS = {
    "scheduler": ("interval", "metric"),
    "losses": ("for_task", "output_key", "target_key"),
    "metrics": ("for_task", "output_key", "target_key", "from_logits"),
    "optimizers": ("modules", "scheduler", "clip_norm"),
}


class KeptKeys:
    def __init__(self, tree: Tree, user_projects: Sequence[Path]) -> None:
        self._tree, self._user_projects = tree, user_projects
        self.keys: list[str] = []  # These keys were kept.
        self._dropped: dict[str, tuple[Any, str]] = {}  # By dotted key: its value, and where it was set.

    def keep(self, since: int, overrule: bool, is_other_option: bool = False) -> None:
        """Give the experiment's keys to the components that the tree has replaced since it had replaced `since`.

        With `overrule`, they also win over the new component's own values. With `is_other_option`, the keys were set
        for another option than the one that they lie over, since Hydra puts a choice in the place of the earlier one.
        """
        replaced = self._tree.replaced[since:]
        del self._tree.replaced[since:]
        for old in replaced:
            if is_other_option:
                old.values.pop("_target_", None)
                _forget_shipped_parts(old, old.path)
            self._restore(old, old.path, _experiments_part(old), overrule)

    def warnings(self) -> list[str]:
        """Name what was dropped, unless it has been set again."""
        for old in self._tree.replaced:
            self._drop(old, old.path, _experiments_part(old))
        by_place: dict[str, list[str]] = {}
        for key, (value, place) in self._dropped.items():
            if self._tree.origins.get(key, HYDRA).startswith(_NOT_THE_EXPERIMENTS):
                by_place.setdefault(place.rpartition(":")[0] or place, []).append(f"{key}={value}")
        return [f"Replacing a component drops {abridge(keys, 40)}, from {place}." for place, keys in by_place.items()]

    def _restore(self, old: Replaced, path: KeyPath, values: Mapping[str, Any], overrule: bool) -> None:
        new = self._tree.get(path)
        if not isinstance(new, dict):
            self._drop(old, path, values)
            return
        for name, value in values.items():
            key = (*path, name)
            if isinstance(value, dict) and isinstance(new.get(name), dict) and not is_component(value):
                self._restore(old, key, value, overrule)
            elif name in new and not overrule and new[name] != "???":
                continue
            elif name in new or self._takes(old, path, name, value):
                self._tree.merge(key, value, lambda inner: old.origins[dotted(inner)])
                self.keys += flatten({name: value}, f"{dotted(path)}.")
            else:
                self._drop(old, path, {name: value})

    def _drop(self, old: Replaced, path: KeyPath, values: Mapping[str, Any]) -> None:
        for key, value in flatten(values, f"{dotted(path)}.").items():
            self._dropped[key] = value, old.origins[key]

    def _takes(self, old: Replaced, path: KeyPath, name: str, value: Any) -> bool:
        new = self._tree.get(path)
        is_plain_map = isinstance(value, dict) and not any(key.endswith("_target_") for key in flatten(value))
        if not is_component(new):
            # In a map of parts, such as a model's heads, these are the arguments of a part that is gone.
            return not (is_plain_map and any(map(is_component, new.values())))
        target = str(new["_target_"])
        if target == old.at(path).get("_target_") or _is_entry_key(path, name, value, target):
            return True
        try:
            with projects.importable(self._user_projects):
                kind = locate(target)
                signature = Signature(kind)
        except BadTarget:
            return True  # The check of the components says what is wrong with the target.
        if is_plain_map and is_component(old.at((*path, name))):
            return False  # The arguments of a part that the new component has not chosen.
        if "_target_" not in repr(value) and "${" not in repr(value):
            try:
                signature.convert(name, value)
            except BadTarget:
                return False
        # The constructor of nn.Module has **kwargs, and takes none.
        owner = next((own for own in getattr(kind, "__mro__", ()) if "__init__" in vars(own)), None)
        has_no_constructor = owner is not None and owner.__module__ == "torch.nn.modules.module"
        return name in signature.named or (signature.open_ended and not has_no_constructor)


def _forget_shipped_parts(old: Replaced, path: KeyPath) -> None:
    """Their classes are the new option's too, and say nothing of what the experiment's keys were meant for."""
    for name, value in old.at(path).items():
        if isinstance(value, dict):
            if old.origins.get(dotted((*path, name, "_target_")), "").startswith(_NOT_THE_EXPERIMENTS):
                value.pop("_target_", None)
            _forget_shipped_parts(old, (*path, name))


def _is_entry_key(path: KeyPath, name: str, value: Any, target: str) -> bool:
    group = "scheduler" if path[-1] == "scheduler" else path[0] if len(path) == 2 else None
    if path == ("model",) and name == "lora":
        return target.startswith("framework.models.")
    if group == "losses" and name == "weight":
        return isinstance(value, int | float)
    return name in _ENTRY_KEYS.get(str(group), ()) or name in ("_partial_", "_recursive_", "_convert_")


def _experiments_part(old: Replaced) -> dict[str, Any]:
    """Return the old component's keys, without its `_target_` and what Lockstep's own options had set."""

    def part(values: Mapping[str, Any], path: KeyPath) -> dict[str, Any]:
        own = {}
        for name, value in values.items():
            key = (*path, name)
            if isinstance(value, dict) and value:
                if inner := part(value, key):
                    own[name] = inner
            elif value not in ("???", "auto") and not old.origins.get(dotted(key), HYDRA).startswith(
                _NOT_THE_EXPERIMENTS
            ):
                own[name] = value
        return own

    return {name: value for name, value in part(old.values, old.path).items() if name != "_target_"}
