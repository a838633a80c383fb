"""What the model's pretrained checkpoints decide. A run that has begun keeps to what it recorded, or to nothing."""

from collections.abc import Mapping
from typing import Any

from framework.config.instantiate import Component
from framework.data.builder import ANYTHING, Needs
from framework.inference.trust import without_file_names

Decisions = dict[str, dict[str, Any]]  # By a component's key: its checkpoint's name, needs and arguments.


def decide(model: Component, recorded: Mapping[str, Any] | None) -> Decisions:
    """Ask what each pretrained checkpoint decides. With a record, ask only one that has taken another's place."""
    decisions = {}
    for part in model.with_nested():
        before = (recorded or {}).get(part.key) if hasattr(part.target, "checkpoint_decides") else None
        name = part.argument("name")
        if before and (not name or before["name"].partition(" (")[0] == name):
            decisions[part.key] = _naming_no_files(before)
        elif (recorded is None or before) and (found := part.ask("checkpoint_decides")):
            given = found["arguments"].items()
            decisions[part.key] = found | {"arguments": {key: value for key, value in given if part.takes(key)}}
    return decisions


def _naming_no_files(decision: dict[str, Any]) -> dict[str, Any]:
    """Drop the names of files, since under `init_from` the record may be a stranger's."""
    needs = {name: without_file_names(own) for name, own in decision["needs"].items()}
    return decision | {"needs": needs, "arguments": without_file_names(decision["arguments"])}


def needs_of(model: Component, decisions: Decisions) -> Needs:
    """The inputs that the model's parts read, and how they want each processed."""
    needs: Needs = {}
    # A holder that feeds its parts something else, such as the frames of a clip, translates what they ask for.
    holders = [part for part in model.with_nested() if hasattr(part.target, "needs_of_part")]
    holder_of: dict[str, Any] = {inner.key: part.target for part in holders for inner in part.with_nested()[1:]}
    for part in model.with_nested():
        silent: dict[str, Any] = {} if part.path.startswith("framework.") else {ANYTHING: {}}
        for own in (part.ask("data_needs") or silent, decisions.get(part.key, {}).get("needs", {})):
            for name, wanted in (holder_of[part.key].needs_of_part(own) if part.key in holder_of else own).items():
                needs[name] = needs.get(name, {}) | wanted
    if "text" in needs and model.key not in decisions:
        needs.get("image", {}).pop("preset", None)  # An encoder's crop could cut off what the text is about.
    return needs


def arguments_of(decisions: Decisions) -> dict[str, dict[str, Any]]:
    return {key: own["arguments"] for key, own in decisions.items()}
