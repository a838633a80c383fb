"""Arguments that several commands share."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from framework.config.config_name import ConfigName
from framework.errors import ConfigError


def add_hydra_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("in place of config=, with exactly Hydra's meaning")
    group.add_argument("--config-path", "-cp", metavar="FOLDER", help="the folder of configs")
    group.add_argument("--config-name", "-cn", metavar="NAME", help="the primary config in it (default: config)")
    group.add_argument("--config-dir", "-cd", metavar="FOLDER", help="another folder to search, after that one")


def split_experiment(
    options: argparse.Namespace, fallback: Sequence[str] = ()
) -> tuple[str | ConfigName | None, list[str]]:
    """The experiment, and the overrides. `fallback` stands in where no experiment is named."""
    arguments = list(options.overrides)
    named = [argument.removeprefix("config=") for argument in arguments if argument.startswith("config=")]
    if options.config_path or options.config_name or options.config_dir:
        if named:
            raise ConfigError("Name the experiment either with config= or with Hydra's --config-* flags.")
        return _config_name(options), arguments
    if len(named) > 1:
        raise ConfigError("config= is given twice. To combine files, name one in the other's defaults list.")
    if not named and fallback:
        return fallback[0], [*fallback[1:], *arguments]
    if not named and not any(argument.startswith(("task=", "model", "dataset")) for argument in arguments):
        meant = next((f" Did you mean config={argument}?" for argument in arguments if "=" not in argument), "")
        raise ConfigError(f"Name an experiment, as in config=digits, or a task; `lockstep list` shows them.{meant}")
    return named[0] if named else None, [argument for argument in arguments if not argument.startswith("config=")]


def _config_name(options: argparse.Namespace) -> ConfigName:
    path, directory = (
        Path(text).expanduser().resolve() if text else None for text in (options.config_path, options.config_dir)
    )
    if not path and not directory:
        raise ConfigError("--config-name needs the folder that holds it. Add --config-path FOLDER.")
    return ConfigName(options.config_name or "config", path, directory)
