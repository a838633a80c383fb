"""What a saved model's model.json holds beside its specs: their default arguments, and the source of each secret."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from framework.config.default_arguments import left_out, locate_key, with_changed_defaults, with_values
from framework.config.migration import injected_names, upgraded_model
from framework.config.resolved import Config
from framework.config.secret_values import restored, texts_in
from framework.errors import ConfigError, DataError, SettingError
from framework.utils.files import read_json
from framework.utils.secrets import HIDDEN

SPECS = ("model", "processors", "task")  # The entries that are built.


def completed(description: dict[str, Any], config: Config, info: Mapping[str, Any]) -> dict[str, Any]:
    """What is saved. `info` is the dataset's, which fills in arguments as the pretrained checkpoints do."""
    specs = {key: description[key] for key in SPECS}
    # A processor has another key here than in the config, so a secret is known by its argument's name and its text.
    given = dict(texts_in(config.settings.model_dump()))
    known = {(key.rpartition(".")[2], given[key]): secret for key, secret in config.secrets.items()}
    secrets = {key: own for key, text in texts_in(specs) if (own := known.get((key.rpartition(".")[2], text)))}
    return with_values(description, {key: secret.masked for key, secret in secrets.items()}) | {
        "defaulted": left_out(specs, injected_names(description | {"info": info})),
        "secrets": {key: secret.stored for key, secret in secrets.items()},
    }


def with_secrets(saved: dict[str, Any], file: Path) -> dict[str, Any]:
    """Only for a folder that is trusted, since it names the variables to read."""
    stored = saved.get("secrets", {})
    try:
        saved = with_values(saved, {key: restored(key, text) for key, text in stored.items()})
    except SettingError as error:
        raise ConfigError(f"{file}: {error}") from None
    for key in stored:
        holder, name = locate_key(saved, key)
        if stored[key] == HIDDEN and isinstance(holder, dict):  # It was typed in. The argument gets its default.
            del holder[name]
    return saved


def read_description(file: Path) -> dict[str, Any]:
    """In today's format, with each argument whose default has changed since the model was saved."""
    saved = read_json(file)
    try:
        saved = upgraded_model(saved)
        specs: dict[str, Any] = {key: saved[key] for key in SPECS if key in saved}
        return saved | with_changed_defaults(specs, saved.get("defaulted", {}))
    except RecursionError:
        raise DataError(f"{file} is nested too deeply to be a model.") from None
    except (TypeError, AttributeError, LookupError, ValueError) as cause:
        raise DataError(f"{file} does not describe a model ({cause!s:.200}). Copy it again.") from cause
