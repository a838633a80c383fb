"""What either form of the command gives, before it is resolved and checked."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.default_element import ResultDefault

from framework.config.composition.overrides import Override
from framework.config.tree import KeyPath, Tree
from framework.config.yaml_file import YamlFile

HYDRA = "Hydra's defaults"  # The origin of what Hydra itself puts under `hydra`.


@dataclass
class Composed:
    tree: Tree  # Over Lockstep's defaults. It has Hydra's own settings under `hydra`, if the config names them.
    primary: YamlFile
    files: list[YamlFile]
    user_projects: list[Path]
    defaults_list: list[ResultDefault]
    choices: dict[str, Any]
    values: list[Override] = field(default_factory=list)  # The overrides that choose from no group.
    warnings: list[str] = field(default_factory=list)
    kept_keys: list[str] = field(default_factory=list)  # The experiment's, which a chosen option has taken over.
    is_saved: bool = False  # The primary config is a run's own.
    conversions: dict[KeyPath, Callable[[Any], Any]] = field(default_factory=dict)  # For typed interpolations.
