"""Arguments that several commands share."""

from collections.abc import Sequence

from framework.errors import ConfigError


def split_experiment(words: Sequence[str]) -> tuple[str | None, list[str]]:
    """The value of `config=`, and the overrides."""
    named = [word.removeprefix("config=") for word in words if word.startswith("config=")]
    if len(named) > 1:
        raise ConfigError("config= is given twice. To combine files, name one in the other's defaults list.")
    if not named and not any(word.startswith(("model", "dataset")) for word in words):
        meant = next((f" Did you mean config={word}?" for word in words if "=" not in word), "")
        raise ConfigError(f"Name an experiment, as in config=digits; `lockstep list` shows them.{meant}")
    return named[0] if named else None, [word for word in words if not word.startswith("config=")]
