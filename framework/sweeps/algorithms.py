"""Optuna's samplers and pruners, by name."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from framework.config.composition.overrides import parse_override
from framework.config.signatures import Signature
from framework.errors import ConfigError, suggest
from framework.utils.imports import optional, require

Algorithm = dict[str, Any]  # Its `name`, and its arguments.

# The others keep a state of their own beside the trials, which a search that is continued would have lost.
_CLASSES = {
    "sampler": {"tpe": "TPESampler", "gp": "GPSampler", "random": "RandomSampler"},
    "pruner": {
        "median": "MedianPruner",
        "percentile": "PercentilePruner",
        "halving": "SuccessiveHalvingPruner",
        "hyperband": "HyperbandPruner",
        "threshold": "ThresholdPruner",
    },
}


def read_algorithm(kind: str, given: str | Mapping[str, Any] | None) -> Algorithm | None:
    """Read `NAME`, `NAME,key=value`, or a dict with a `name`. It is built once, to check it."""
    if given is None:
        return None
    if isinstance(given, str):
        name, *words = (word.strip() for word in given.split(","))
        given = {"name": name.lower()} | {item.key: item.value for item in map(parse_override, words)}
    if not isinstance(given, Mapping):
        raise ConfigError(f"{kind}: should be a name, or a dict of a `name` and arguments, not {given!r:.80}.")
    if (name := str(given.get("name"))) not in _CLASSES[kind]:
        raise ConfigError(f"{kind}: there is no '{name}'. {suggest(name, _CLASSES[kind])}")
    if name == "gp":
        require("scipy")
    if type(given.get("seed", 0)) is not int:
        raise ConfigError(f"{kind}: its seed should be a whole number.")
    # Optuna's `auto` places the rungs once a trial has finished, and would then lack the scores of the earlier ones.
    algorithm = ({"min_resource": 1} if name == "halving" else {}) | dict(given)
    if "auto" in (algorithm.get("min_resource"), algorithm.get("max_resource", name == "hyperband" and "auto")):
        key = "min_resource" if name == "halving" else "max_resource"
        raise ConfigError(f"pruner: {name} needs a number of validations, as in {name},{key}=20.")
    with quiet_optuna():
        build(kind, algorithm)
    return algorithm


def build(kind: str, algorithm: Mapping[str, Any]) -> Any:
    target = getattr(optional(f"optuna.{kind}s"), _CLASSES[kind][algorithm["name"]])
    arguments, known = {key: value for key, value in algorithm.items() if key != "name"}, Signature(target).named
    if unknown := arguments.keys() - known.keys():
        key = min(unknown)
        raise ConfigError(f"{kind}: {algorithm['name']} has no argument '{key}'. {suggest(key, known)}")
    try:
        return target(**arguments)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{kind}: {algorithm['name']} refused its arguments: {error}") from None


@contextmanager
def quiet_optuna() -> Iterator[Any]:
    """Keep Optuna from announcing each study."""
    optuna = optional("optuna")
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield optuna
    finally:
        optuna.logging.set_verbosity(before)
