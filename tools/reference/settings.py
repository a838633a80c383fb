"""The keys of a config: their types from the schema, and their defaults and meanings from defaults.yaml."""

import inspect
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from framework.config.projects import DEFAULTS
from framework.config.schema import Section, Settings
from framework.config.yaml_file import read_yaml
from tools.reference.markdown import table, type_text, value_text


def settings_tables() -> Iterator[str]:
    file, text = read_yaml(DEFAULTS), DEFAULTS.read_text().splitlines()
    values, lines = dict(file.content), dict(file.lines)
    for index, choice in enumerate(values["defaults"]):
        values |= choice
        lines |= dict.fromkeys(choice, lines[f"defaults.{index}"])

    def rows(section: type[Section], own: dict[str, Any], prefix: str) -> Iterator[tuple[str, ...]]:
        for name, field in section.model_fields.items():
            if not _is_section(field.annotation):
                meaning = _comment_above(text, lines[prefix + name], prefix + name)
                yield f"`{prefix}{name}`", type_text(field.annotation), value_text(own[name]), meaning
            elif prefix:
                yield from rows(field.annotation, own[name], f"{prefix}{name}.")

    header = ("Key", "Type", "Default", "Meaning")
    yield f"## Components\n\n{table(header, rows(Settings, values, ''))}"
    for name, field in Settings.model_fields.items():
        if _is_section(field.annotation):
            yield f"## {name}\n\n{table(header, rows(field.annotation, values[name], f'{name}.'))}"


def _is_section(annotation: Any) -> bool:
    return inspect.isclass(annotation) and issubclass(annotation, Section)


def _comment_above(text: list[str], line: int, key: str) -> str:
    comment = list(takewhile(lambda above: above.lstrip().startswith("#"), reversed(text[: line - 1])))
    if not comment:
        raise LookupError(f"{DEFAULTS}:{line}: {key} has no comment above it that gives its meaning.")
    return " ".join(above.lstrip("# ") for above in reversed(comment))
