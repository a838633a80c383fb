"""What may be shown of a run's settings and its error outside its folder."""

from typing import Any

from framework.config.run_hash import flatten
from framework.config.yaml_file import read_yaml
from framework.utils.files import RunFolder, read_json
from framework.utils.secrets import HIDDEN, redact, without_secrets


def public_settings(folder: RunFolder) -> dict[str, Any]:
    """Return the run's settings by dotted key, without their secrets."""
    return without_secrets(_saved(folder), read_json(folder.record).get("secrets", ()))


def public_text(folder: RunFolder, text: str) -> str:
    """An error may quote a setting."""
    saved = _saved(folder)  # That of format 1 holds its secrets.
    for key, shown in public_settings(folder).items():
        if shown == HIDDEN and saved[key]:
            text = text.replace(str(saved[key]), HIDDEN)
    return redact(text)


def _saved(folder: RunFolder) -> dict[str, Any]:
    values = read_yaml(folder.config).as_primary().content if folder.config.exists() else {}
    return {key: value for key, value in flatten(values).items() if key not in ("format_version", "defaulted")}
