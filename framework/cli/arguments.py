"""Arguments that several commands share."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from framework.errors import ConfigError

if TYPE_CHECKING:
    from framework.config.resolved import Config


def split_experiment(arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    """The value of `config=`, and the overrides."""
    named = [argument.removeprefix("config=") for argument in arguments if argument.startswith("config=")]
    if len(named) > 1:
        raise ConfigError("config= is given twice. To combine files, name one in the other's defaults list.")
    if not named and not any(argument.startswith(("model", "dataset")) for argument in arguments):
        meant = next((f" Did you mean config={argument}?" for argument in arguments if "=" not in argument), "")
        raise ConfigError(f"Name an experiment, as in config=digits; `lockstep list` shows them.{meant}")
    return named[0] if named else None, [argument for argument in arguments if not argument.startswith("config=")]


def compose_from(options: argparse.Namespace, fallback: Sequence[str] = ()) -> "Config":
    """`fallback` stands in where the arguments name no experiment."""
    from framework.config.composition.compose import compose

    names_one = any(argument.startswith("config=") for argument in options.overrides)
    return compose(*split_experiment([*(() if names_one else fallback), *options.overrides]))
