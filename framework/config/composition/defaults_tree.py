"""Hydra's tree of defaults for `config=`. Where Hydra would ask for a `+` or an `override`, it is given one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hydra._internal import defaults_list as hydras
from hydra.core.default_element import DefaultsTreeNode, GroupDefault, InputDefault, ResultDefault

from framework.config.composition.hydra_calls import LoadCounter
from framework.config.composition.overrides import Override
from framework.config.composition.repository import MARKER, Entry, Repository
from framework.config.tree import COMMAND_LINE, COMPONENT_MAPS, COMPONENTS, as_list
from framework.errors import ConfigError

Node = DefaultsTreeNode | InputDefault


@dataclass
class DefaultsTree:
    repository: Repository
    root: DefaultsTreeNode
    defaults_list: list[ResultDefault]
    choices: dict[str, Any]
    typed: list[Entry]  # The command line's choices.
    warnings: list[str]


class _Choices(hydras.Overrides):
    """Notes a group that is chosen twice, where Hydra's own class would raise. Hydra meets the later choice first."""

    def __init__(self, repository: Any) -> None:
        super().__init__(repository, [])
        self.seen: dict[str, Entry] = {}
        self.twice: list[tuple[str, Entry, Entry]] = []
        self.overriding: list[tuple[str, Entry]] = []

    def add_override(self, parent_config_path: str, default: GroupDefault) -> None:
        self.overriding.append((default.get_override_key(), entry_of(default)))
        super().add_override(parent_config_path, default)

    def is_overridden(self, default: InputDefault) -> bool:
        """Hydra asks this of every entry, also of one with a list of options."""
        if isinstance(default, GroupDefault):
            if (key := default.get_override_key()) in self.seen:
                self.twice.append((key, entry_of(default), self.seen[key]))
                vars(default)["is_outdone"] = True
            self.seen.setdefault(key, entry_of(default))
        return super().is_overridden(default)

    def is_deleted(self, default: InputDefault) -> bool:
        return super().is_deleted(default) or "is_outdone" in vars(default)

    def delete(self, default: Any) -> None:
        default.deleted = True
        if deletion := self.deletions.get(default.get_override_key()):
            deletion.used = True


def entry_of(default: InputDefault) -> Entry:
    """Hydra makes some itself: `_self_`, and one for each of a list of options."""
    return vars(default).get("entry") or Entry(None, "")


def default_of(node: Node) -> InputDefault:
    return node.node if isinstance(node, DefaultsTreeNode) else node


def walk(node: Node) -> Iterator[Node]:
    yield node
    for child in (node.children or []) if isinstance(node, DefaultsTreeNode) else []:
        yield from walk(child)


def key_of(entry: Entry) -> str:
    """Return the key by which Hydra overrides an entry at the top of the config."""
    default: Any = entry.default
    probe = GroupDefault(group=default.group, package=default.package, value=default.value)
    probe.update_parent("", "")
    return probe.get_override_key()


def _adds_up(entry: Entry) -> bool:
    return isinstance(entry.default, GroupDefault) and entry.keeps_place and key_of(entry) in COMPONENT_MAPS


def _takes_earlier_place(entry: Entry) -> bool:
    """Return whether the entry takes an earlier choice's place. If not, that is dropped and this one stays."""
    if not isinstance(entry.default, GroupDefault) or not entry.keeps_place:
        return False
    return entry.is_meant_to_override or key_of(entry).partition("/")[0] in COMPONENTS


def _overriders(root: DefaultsTreeNode) -> list[Entry]:
    """Return the entries that override an option, in the order in which they stand."""
    markers = [default for node in walk(root) if (default := default_of(node)).get_config_path() == MARKER]
    return [entry for entry in map(entry_of, markers) if entry.mode == "override"]


def _drop_all_but_last(root: DefaultsTreeNode) -> bool:
    """Keep only the last of several overrides. Hydra would follow the outermost file's."""
    entries = _overriders(root)
    outdone = [
        entry
        for index, entry in enumerate(entries)
        for later in entries[index + 1 :]
        if entry.keeps_place and key_of(later) == key_of(entry)
        if later.keeps_place or not entry.is_meant_to_override  # Hydra lets an `override` outrank an option's.
    ]
    for entry in outdone:
        entry.mode = "dropped"
    return bool(outdone)


class _Builder:
    def __init__(self, repository: Repository, chosen: list[Override]) -> None:
        self._repository, self._deletions = repository, [item for item in chosen if item.prefix == "~"]
        self.typed = [_typed_entry(item) for item in chosen if item.prefix != "~"]
        self._with_hydra = False
        repository.entries[repository.primary] += self.typed

    def settle(self) -> tuple[list[ResultDefault], DefaultsTreeNode, _Choices]:
        """Each entry changes its mode three times at most, so this ends."""
        while True:
            choices = self._choices()
            self._repository.counter = LoadCounter()
            repository: Any = self._repository
            found = hydras._create_defaults_list(repository, repository.primary, choices, self._with_hydra, False)  # noqa: SLF001 - Hydra has no public call for this.
            changed = self._add_hydra() or self._resolve_twice(choices) or self._resolve_unused(choices)
            if not (changed or _drop_all_but_last(found[1])):
                return *found, choices

    def use_hydra(self) -> None:
        self._with_hydra = True

    def _choices(self) -> _Choices:
        choices = _Choices(self._repository)
        for entry in self.typed:
            if not _adds_up(entry) and (entry.is_meant_to_override or entry.mode == "dropped"):
                choices.override_choices[key_of(entry)] = entry.option
                choices.override_metadata[key_of(entry)] = hydras.OverrideMetadata(external_override=True)
        choices.deletions = {item.key: hydras.Deletion(item.value) for item in self._deletions}
        return choices

    def _add_hydra(self) -> bool:
        """Hydra's own ten configs are read only for a config that speaks of them."""
        if self._with_hydra:
            return False
        files = self._repository.files.items()
        self._with_hydra = any("hydra" in f"{name} {file.content} {file.package}" for name, file in files)
        return self._with_hydra

    def _resolve_twice(self, choices: _Choices) -> bool:
        for _, earlier, later in sorted(choices.twice, key=lambda item: item[0].count("/")):
            typed = next((entry for entry in (later, earlier) if entry in self.typed and not _adds_up(entry)), None)
            if typed and not typed.is_settled:
                # Hydra lets a + join a list of options, or name an option again.
                may_join = isinstance(earlier.option, list) or earlier.option == later.option
                typed.mode = "adds" if may_join and not typed.is_meant_to_override else "dropped"
                typed.is_settled = True
            elif _adds_up(later) or (earlier is not later and not later.is_settled and _takes_earlier_place(later)):
                later.mode = "adds" if _adds_up(later) else "override"
            else:
                continue
            return True
        return False

    def _resolve_unused(self, choices: _Choices) -> bool:
        """What overrides nothing is added to its list. A component comes first, since it may bring the rest."""
        waiting = [entry for entry in self.typed if entry.mode == "dropped" and not entry.is_settled]
        for entry in sorted(waiting, key=lambda entry: key_of(entry).count("/")):
            if _adds_up(entry) or not choices.override_metadata[key_of(entry)].used:
                is_list = isinstance(entry.option, list)
                entry.mode = "adds" if is_list else "plain"
                return True
        for key, entry in sorted(choices.overriding, key=lambda item: item[0].count("/")):
            if _adds_up(entry) or not choices.override_metadata[key].used:
                entry.mode, entry.is_settled = "plain", True
                return True
        return False


def _typed_entry(override: Override) -> Entry:
    group, _, package = override.key.partition("@")
    value = override.value
    options = [str(item) for item in value] if isinstance(value, list) else None if value is None else str(value)
    default = GroupDefault(group=group, package=package or None, value=options)
    mode: Any = "plain" if override.prefix and not isinstance(value, list) else "dropped"
    return Entry(default, COMMAND_LINE, mode, is_meant_to_override=not override.prefix, keeps_place=True)


def build(repository: Repository, chosen: list[Override], needs_hydra: bool) -> DefaultsTree:
    builder = _Builder(repository, chosen)
    if needs_hydra:
        builder.use_hydra()
    defaults, root, choices = builder.settle()
    for key, deletion in choices.deletions.items():
        if not deletion.used and key not in (*COMPONENTS, *COMPONENT_MAPS):
            raise ConfigError(f"{COMMAND_LINE}: ~{key}: no defaults list chooses it, so it cannot be removed.")
    listed = [default for default in defaults if default.config_path != MARKER]
    return DefaultsTree(repository, root, listed, choices.known_choices, builder.typed, _added(root, choices))


def _added(root: DefaultsTreeNode, choices: _Choices) -> list[str]:
    """Metrics and loggers leave the result alone. More callbacks or losses than Hydra would give do not."""
    adding = [entry for node in walk(root) if (entry := entry_of(default_of(node))).mode == "adds"]
    last = {key_of(entry): entry for entry in adding if entry.is_meant_to_override or entry.place != COMMAND_LINE}
    warnings = []
    for key, entry in last.items():
        first = choices.override_choices.get(key, choices.seen[key].option if key in choices.seen else None)
        earlier = [other.option for other in adding[: adding.index(entry)] if key_of(other) == key]
        own = as_list(entry.option)
        kept = dict.fromkeys(name for options in (first, *earlier) for name in as_list(options) if name not in own)
        if own and kept and key not in ("metrics", "loggers"):
            warnings.append(
                f"{entry.place}: {key}={','.join(own)} adds to {','.join(kept)}, where Hydra would replace it. "
                f"To remove an entry, set {key}.NAME=null."
            )
    return warnings
