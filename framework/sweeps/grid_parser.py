"""A grid from the command line, in Hydra's grammar for sweeps."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Transformer
from hydra.errors import HydraException

from framework.config.composition.overrides import Override, parse_override, refuse_deep_nesting
from framework.errors import ConfigError
from framework.sweeps.grid import MAX_TRIALS, LogUniform, Uniform


@dataclass
class SweepArguments:
    grid: dict[str | tuple[str, ...], Any] = field(default_factory=dict)
    fixed: list[Override] = field(default_factory=list)
    slurm: dict[str, Any] = field(default_factory=dict)
    prefixes: dict[str, str] = field(default_factory=dict)  # The + or ++ of a key that varies.


def parse_arguments(arguments: Sequence[str]) -> SweepArguments:
    """`a=1,2`, `a=range(3)` and `a=interval(0,1)` vary; `a,b=[1,2],[3,4]` vary together; `slurm.*` are job options."""
    found = SweepArguments()
    for argument in arguments:
        key, _, text = argument.partition("=")
        if key.startswith("slurm."):
            _add_slurm_option(found.slurm, argument)
        elif (values := _swept(key, text)) is None:
            found.fixed.append(parse_override(argument))
        else:
            keys = [Override.of(name.strip(), None) for name in key.split(",")]
            names = tuple(item.key for item in keys)
            found.prefixes |= {item.key: item.prefix for item in keys}
            found.grid[names if len(names) > 1 else names[0]] = values
    return found


def _add_slurm_option(options: dict[str, Any], argument: str) -> None:
    """Values stay text, since SLURM has commas, colons and brackets of its own."""
    key, equals, value = argument.removeprefix("slurm.").partition("=")
    if not equals:
        raise ConfigError(f"command line: '{argument}' is not of the form key=value. Put no spaces around '='.")
    if key.startswith("extra."):
        options.setdefault("extra", {})[key.removeprefix("extra.")] = True if value.lower() == "true" else value
    elif key == "setup":
        options.setdefault("setup", []).append(value)
    else:
        options[key] = value


def _swept(key: str, text: str) -> Any:
    """The values that a word sweeps, or None if it sets one."""
    refuse_deep_nesting(key, text)
    try:
        parsed = OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        if "," in text and not set(text) & set("[]{}'\"()"):  # Such as données,autres, which Hydra wants in quotes.
            return [parse_override(f"key={part}").value for part in text.split(",")]
        return None
    if isinstance(interval := parsed.value(), IntervalSweep):
        law = LogUniform if "log" in interval.tags else Uniform
        return law(interval.start or 0, interval.end or 0, integer=isinstance(interval.start, int))
    if parsed.is_choice_sweep() or parsed.is_range_sweep():
        if parsed.is_choice_sweep() and not hasattr(parsed.value(), "list"):
            raise ConfigError(f"command line: {key}: glob() is not supported. List the options; see `lockstep list`.")
        values = itertools.islice(parsed.sweep_iterator(Transformer.identity), MAX_TRIALS + 1)
        return [parsed._convert_value(value) for value in values]  # noqa: SLF001 - Hydra has no public call for this.
    return [parsed.value()] if "," in key else None
