"""Arguments that several commands share."""

from collections.abc import Sequence

from framework.errors import ConfigError


def split_experiment(arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    """The value of `config=`, and the overrides."""
    named = [argument.removeprefix("config=") for argument in arguments if argument.startswith("config=")]
    if len(named) > 1:
        raise ConfigError("config= is given twice. To combine files, name one in the other's defaults list.")
    if not named and not any(argument.startswith(("model", "dataset")) for argument in arguments):
        meant = next((f" Did you mean config={argument}?" for argument in arguments if "=" not in argument), "")
        raise ConfigError(f"Name an experiment, as in config=digits; `lockstep list` shows them.{meant}")
    return named[0] if named else None, [argument for argument in arguments if not argument.startswith("config=")]
