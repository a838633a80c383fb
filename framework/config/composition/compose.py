"""Defaults, then the experiment, then the overrides: one validated config."""

import os
import re
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydra.core.utils import setup_globals
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from framework.config import projects, run_hash
from framework.config.composition.layers import COMMAND_LINE, Layers
from framework.config.composition.overrides import Override, Overrides, parse_overrides, plain
from framework.config.composition.sources import Sources
from framework.config.resolved import Config
from framework.config.schema import Settings, validate
from framework.config.tree import Tree, as_list, dotted, error_at
from framework.config.yaml_file import YamlFile
from framework.errors import suggest
from framework.utils.files import RunFolder, check_format

Experiment = str | os.PathLike[str] | Mapping[str, Any] | None


def compose(experiment: Experiment, overrides: Overrides = (), sources: Sources | None = None) -> Config:
    sources = sources or Sources()
    parsed = parse_overrides(overrides)
    named_projects = _projects_named_in(parsed)
    file = _read_experiment(experiment, named_projects, sources)
    layers = Layers(str(file.path), named_projects, sources)
    layers.add_file(sources.read(projects.DEFAULTS))
    # A default is never the mistake: point at the experiment, where the remedy goes.
    layers.tree.origins = {"": str(file.path)}
    layers.add_file(file)
    is_saved = _adopt_saved_config(layers.tree, file)
    for override in parsed:
        layers.add_override(override)
    tree = layers.tree
    reads_clock = "${now:" in repr(tree.values)
    settings = validate(_resolve(tree), tree.origins)
    name = file.path.parent.name if is_saved else file.path.stem
    settings = _with_absolute_paths(settings, tree.origins, layers.user_projects, name)
    return Config(
        settings=settings, origins=tree.origins, command=sys.argv, reads_clock=reads_clock, started_at=time.time()
    )


def _projects_named_in(overrides: list[Override]) -> list[Path]:
    """Known before composing, because they may hold the experiment and its groups."""
    named = [folder for item in overrides if item.path == ("env", "user_dir") for folder in as_list(item.value)]
    return [Path(str(folder)).expanduser().resolve() for folder in named if "${" not in str(folder)]


def _read_experiment(experiment: Experiment, user_projects: list[Path], sources: Sources) -> YamlFile:
    if experiment is None or isinstance(experiment, Mapping):
        return YamlFile(Path("config"), plain(experiment or {}), {}, None)
    return sources.read(sources.find_experiment(os.fspath(experiment), user_projects))


def _adopt_saved_config(tree: Tree, file: YamlFile) -> bool:
    """A run's own config means the folder that it lies in, even if that has been moved.

    A copy of it, or a file that extends it, is a new experiment and gets a folder of its own.
    """
    if "format_version" not in tree.values:
        return False
    check_format(file.path, tree.values.pop("format_version"))
    folder = RunFolder(file.path.parent)
    if file.path == folder.config and folder.record.exists():
        tree.values["env"]["save_dir"] = str(folder.root).replace("${", r"\${")
        return True
    if RunFolder(str(tree.values["env"]["save_dir"])).record.exists() and (
        "format_version" in file.content or "save_dir" not in (file.content.get("env") or {})
    ):
        tree.values["env"]["save_dir"] = None
    return False


def _resolve(tree: Tree) -> dict[str, Any]:
    setup_globals()  # Hydra's resolvers, such as ${now:%Y-%m-%d}.
    try:
        values: Any = OmegaConf.to_container(OmegaConf.create(tree.values), resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        key = str(error.full_key)
        raise error_at(tree.origins, key, f"needs a value. Add {key}=... to the command.") from None
    except OmegaConfBaseException as error:
        problem = str(error).splitlines()[0]
        if missing := re.match("Interpolation key '(.*)' not found", problem):
            problem += ". " + suggest(missing[1], run_hash.flatten(tree.values), shown=0)
        raise error_at(tree.origins, str(error.full_key), problem) from None
    return values


def _with_absolute_paths(settings: Settings, origins: dict[str, str], found: list[Path], name: str) -> Settings:
    """A path from the command line is relative to where that was typed; one from a file, to `env.work_dir`."""
    env = settings.env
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
    if source := settings.checkpoint.init_from:
        checkpoint = settings.checkpoint.model_copy(update={"init_from": absolute(source, "checkpoint", "init_from")})
        settings = settings.model_copy(update={"checkpoint": checkpoint})
    default_dir = f"runs/{name}-{run_hash.digest(run_hash.hashed_settings(settings))}"
    paths = {
        "work_dir": str(work_dir),
        "save_dir": absolute(env.save_dir or default_dir, "env", "save_dir"),
        "data_dir": absolute(env.data_dir, "env", "data_dir"),
        "user_dir": user_dirs[0] if len(user_dirs) == 1 else user_dirs or None,
    }
    return settings.model_copy(update={"env": env.model_copy(update=paths)})
