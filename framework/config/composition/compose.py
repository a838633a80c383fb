"""Defaults, then the experiment, then the overrides: one validated config."""

import os
import re
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from framework.config import projects, run_hash
from framework.config.composition import exact, hydra_calls, hydra_node, interpolation
from framework.config.composition.composed import Composed
from framework.config.composition.hydra_node import RUN_FOLDER
from framework.config.composition.layers import compose_conveniently
from framework.config.composition.overrides import Override, Overrides, parse_overrides, plain
from framework.config.composition.saved import SavedConfig
from framework.config.composition.sources import Sources
from framework.config.config_name import ConfigName
from framework.config.older_runs import with_older_run
from framework.config.resolved import Config, masked_settings
from framework.config.schema import Settings, validate
from framework.config.secret_values import Secret, find_secrets, refuse_left_out, variables_in
from framework.config.tree import (
    COMMAND_LINE,
    COMPONENTS,
    Tree,
    as_list,
    dotted,
    error_at,
    locating_settings,
    with_text_replaced,
)
from framework.config.yaml_file import YamlFile
from framework.errors import suggest
from framework.utils.files import is_url
from framework.utils.secrets import HIDDEN, masked_word

Experiment = str | os.PathLike[str] | Mapping[str, Any] | ConfigName | None


def compose(
    experiment: Experiment, overrides: Overrides = (), sources: Sources | None = None, in_sweep: bool = False
) -> Config:
    """A sweep names its trials' folders later, so there a setting that refers to the run folder holds RUN_FOLDER."""
    sources, parsed = sources or Sources(), parse_overrides(overrides)
    primary, user_projects = _primary_of(experiment, parsed, sources)
    with _registrations(primary, parsed, user_projects, sources):
        saved = SavedConfig(primary)
        composed = _compose(experiment, primary, parsed, user_projects, sources, saved)
        tree = composed.tree
        warnings = composed.warnings + hydra_node.unhonoured(tree, composed.choices, in_sweep)
        values, read = _resolve(composed, parsed, in_sweep)
    defaulted = saved.take_defaulted(values, tree.origins)
    name = primary.path.parent.name if composed.is_saved else primary.path.stem
    if experiment is None:
        name = str(composed.choices.get(projects.TASK_GROUP) or name)
    settings = validate(values, tree.origins)
    secrets = find_secrets(settings.model_dump(), variables_in(read))
    with locating_settings(tree.origins):
        refuse_left_out(secrets)

    def default_dir(settings: Settings) -> str:
        hashed = run_hash.hashed_settings(masked_settings(settings, secrets)) | run_hash.comparable(defaulted)
        return f"runs/{name}-{run_hash.digest(hashed)}"

    config = Config(
        settings=_with_absolute_paths(settings, tree.origins, composed.user_projects, default_dir),
        origins=tree.origins,
        command=[_without_secrets(word, secrets) for word in sys.argv],
        reads_clock="${now:" in read,
        started_at=time.time(),
        defaulted=defaulted,
        secrets=secrets,
        kept_keys=composed.kept_keys,
        warnings=[_without_secrets(warning, secrets) for warning in warnings],
    )
    if in_sweep:
        return config
    if not settings.env.save_dir:
        config = with_older_run(config)
    if RUN_FOLDER in repr(values):
        placed = with_text_replaced(config.settings.model_dump(), RUN_FOLDER, str(config.folder.root))
        config = config.model_copy(update={"settings": Settings(**placed)})
    return config


def compose_unchecked(experiment: Experiment, overrides: Overrides) -> Composed:
    sources, parsed = Sources(), parse_overrides(overrides)
    primary, user_projects = _primary_of(experiment, parsed, sources)
    with _registrations(primary, parsed, user_projects, sources):
        return _compose(experiment, primary, parsed, user_projects, sources, SavedConfig(primary))


def _without_secrets(word: str, secrets: Mapping[str, Secret]) -> str:
    """Hide the secrets in one KEY=VALUE of the command, also in one that a later word overrides."""
    key, equals, value = masked_word(word).partition("=")
    if not equals:
        key, value = "", key
    for part in sorted((part for secret in secrets.values() for part in secret.parts), key=len, reverse=True):
        value = re.sub(rf"(?<![\w.]){re.escape(part)}(?![\w.])", HIDDEN, value)
    return key + equals + value


def _primary_of(experiment: Experiment, overrides: list[Override], sources: Sources) -> tuple[YamlFile, list[Path]]:
    named = _projects_named_in(overrides)
    if isinstance(experiment, ConfigName):
        is_shipped = experiment.project in (projects.SHIPPED, *projects.shipped_projects())
        return exact.primary_of(experiment, sources), named if is_shipped else [*named, experiment.project]
    if experiment is None or isinstance(experiment, Mapping):
        return YamlFile(Path("config"), plain(experiment or {}), {}, None), named
    roots = (*(project / "configs" for project in named), *sources.standing_roots)
    return sources.read(sources.find_experiment(os.fspath(experiment), roots)).as_primary(), named


def _registrations(
    primary: YamlFile, overrides: list[Override], named: list[Path], sources: Sources
) -> AbstractContextManager[None]:
    entries = hydra_calls.named_search_path(primary, overrides)
    around = sources.project_of(primary.path) or ConfigName("", primary.path.resolve().parent, None).project
    found = [*named, *projects.named_in(primary.content), around]
    return hydra_calls.registrations(entries, found, primary.place("hydra.searchpath"))


def _compose(
    experiment: Experiment,
    primary: YamlFile,
    overrides: list[Override],
    user_projects: list[Path],
    sources: Sources,
    saved: SavedConfig,
) -> Composed:
    defaults = sources.read(projects.DEFAULTS)
    tree = sources.once("defaults", lambda: compose_conveniently(defaults, [], Tree(""), [], sources).tree).copy()
    tree.origins = {"": str(primary.path)}  # A default is never the mistake: the remedy goes into the experiment.
    if isinstance(experiment, ConfigName):
        return exact.compose_exactly(experiment, primary, overrides, tree, user_projects, sources)
    return compose_conveniently(primary, overrides, tree, user_projects, sources, saved.adopt)


def _resolve(composed: Composed, overrides: list[Override], in_sweep: bool) -> tuple[dict[str, Any], str]:
    """Lockstep's keys and those that nothing reads, and the unresolved text of all that they read."""
    tree = composed.tree
    helpers = interpolation.helper_keys(tree.values, composed.files)
    keys = [key for key in tree.values if key not in helpers]
    if projects.TASK_GROUP in keys:
        _refuse_unknown_task(composed)
    if "hydra" in tree.values:
        _place_run(composed, overrides, in_sweep)
    _waive_training_split(tree.values)
    interpolation.refuse_explosion(tree)
    interpolation.refuse_unread(tree, composed.values, helpers)
    read = interpolation.reached(tree.values, keys)
    text, needed = " ".join(read.values()), dict(tree.values)
    if "hydra" in needed and not re.search(r"\$\{hydra[:.]\s*\$", text):
        # Hydra's whole node would take OmegaConf longer than the config does.
        needed["hydra"] = interpolation.only(needed["hydra"], [path[1:] for path in read if path[:1] == ("hydra",)])
    with interpolation.hydras_resolvers():
        resolver = interpolation.Resolver(tree, needed)
        values = {key: resolver.get(key) if key in Settings.model_fields else None for key in keys}
    for (*parents, name), convert in composed.conversions.items():
        node: Any = values
        for key in parents if parents and values.get(parents[0]) else ():
            node = node[key]
        if node is not values:
            node[name] = convert(node[name])
    values |= {key: None for key in COMPONENTS if values.get(key) == {}}  # From an empty option, as in scheduler=none.
    return values, text


def _refuse_unknown_task(composed: Composed) -> None:
    """Lockstep has no setting of this name, and nothing reads it, so it was meant as a choice from the group."""
    group, tree = projects.TASK_GROUP, composed.tree
    known = projects.group_options(group, projects.search_path(composed.user_projects))
    if isinstance(name := tree.values[group], str) and name not in known:
        remedy = f"{suggest(name, known)} For a project's own task, set env.user_dir to the project's folder."
        raise error_at(tree.origins, group, f"there is no task '{name}'. {remedy}")


def _waive_training_split(values: dict[str, Any]) -> None:
    """An evaluation that names the file to score needs none to train on."""
    dataset = values.get("dataset")
    evaluates = values.get("run_type") in ("val", "test", "predict") and isinstance(dataset, dict)
    if evaluates and values["dataset"].get("train") == "???" and any(map(values["dataset"].get, ("val", "test"))):
        values["dataset"]["train"] = None


def _place_run(composed: Composed, overrides: list[Override], in_sweep: bool) -> None:
    """`hydra.run.dir` and `env.save_dir` are one folder. Lockstep's key wins, as does a run's own config."""
    tree = composed.tree
    hydra_node.fill(composed, overrides)
    node, env = tree.values["hydra"], tree.values["env"]
    if hydra_node.sets_run_dir(tree) and not in_sweep and not env["save_dir"]:
        env["save_dir"], tree.origins["env.save_dir"] = "${hydra:run.dir}", tree.origins["hydra.run.dir"]
    elif "${hydra" not in str(env["save_dir"]) or not hydra_node.sets_run_dir(tree):
        node["run"]["dir"] = RUN_FOLDER


def _projects_named_in(overrides: list[Override]) -> list[Path]:
    """Known before composing, because they may hold the experiment and its groups."""
    named = [folder for item in overrides if item.path == ("env", "user_dir") for folder in as_list(item.value)]
    return [Path(str(folder)).expanduser().resolve() for folder in named if "${" not in str(folder)]


def _with_absolute_paths(
    settings: Settings, origins: dict[str, str], found: list[Path], default_dir: Callable[[Settings], str]
) -> Settings:
    """A path from the command line is relative to where that was typed; one from a file, to `env.work_dir`."""
    env = settings.env
    named = {f"env.{key}": value for key, value in env} | {"checkpoint.init_from": settings.checkpoint.init_from}
    for key, value in named.items():
        if urls := list(filter(is_url, as_list(value))):
            raise error_at(origins, key, f"{urls[0]} is a URL. Name a folder on a disk that is mounted.")
    work_dir = Path(env.work_dir or ".").expanduser().resolve()
    if not work_dir.is_dir():
        raise error_at(origins, "env.work_dir", f"{work_dir} is not a folder. Set it to where the run's data now lies.")

    def absolute(path: str, *key: str) -> str:
        base = Path.cwd() if origins.get(dotted(key)) == COMMAND_LINE else work_dir
        return str((base / Path(path).expanduser()).resolve())

    user_dirs = [*map(str, found), *(absolute(folder, "env", "user_dir") for folder in as_list(env.user_dir))]
    user_dirs = list(dict.fromkeys(user_dirs))
    for folder in user_dirs:
        if not Path(folder).is_dir():
            raise error_at(origins, "env.user_dir", f"{folder} is not a folder. Set it to the project's folder.")
    if RUN_FOLDER in str(env.save_dir):
        raise error_at(origins, "env.save_dir", "refers to the run folder, which it is to name. Set hydra.run.dir.")
    if source := settings.checkpoint.init_from:
        checkpoint = settings.checkpoint.model_copy(update={"init_from": absolute(source, "checkpoint", "init_from")})
        settings = settings.model_copy(update={"checkpoint": checkpoint})
    paths = {
        "work_dir": str(work_dir),
        "save_dir": absolute(env.save_dir or default_dir(settings), "env", "save_dir"),
        "data_dir": env.data_dir if RUN_FOLDER in env.data_dir else absolute(env.data_dir, "env", "data_dir"),
        "user_dir": user_dirs[0] if len(user_dirs) == 1 else user_dirs or None,
    }
    return settings.model_copy(update={"env": env.model_copy(update=paths)})
