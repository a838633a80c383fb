"""A composed and validated config, as workers get it and as a run folder keeps it."""

import re
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from pydantic import BaseModel, ConfigDict

from framework.config.schema import Settings
from framework.config.tree import as_list, error_at
from framework.errors import ConfigError
from framework.utils.files import FORMAT_VERSION, RunFolder


class Config(BaseModel):
    model_config = ConfigDict(frozen=True)

    settings: Settings
    origins: dict[str, str]  # Dotted key -> the file and line that set it.
    command: list[str]
    reads_clock: bool  # It used ${now:...}, so a second composition would differ.
    started_at: float  # When the command began, for training.max_minutes.
    warnings: list[str] = []  # Of composing, for whoever starts the run to show.
    quiet: bool = False  # Nothing goes to the screen.
    diagnoses: bool = False  # The workers run `lockstep doctor`, and train nothing.
    inspects: int = 0  # For `lockstep inspect`: the samples to show of each split.
    trusts_checkpoints: bool = True  # Whether an evaluation may unpickle those of its own run.
    pruner: dict[str, Any] | None = None  # For a sweep's trial: a component that says when to give it up.
    project_copies: list[str] | None = None  # For workers on machines that may not have `env.user_dir`.

    @property
    def folder(self) -> RunFolder:
        return RunFolder(str(self.settings.env.save_dir))

    @property
    def user_projects(self) -> list[Path]:
        return [Path(folder) for folder in self.project_copies or as_list(self.settings.env.user_dir)]

    def error(self, key: str, message: str) -> ConfigError:
        return error_at(self.origins, key, message)

    def to_yaml(self) -> str:
        return OmegaConf.to_yaml(_escaped(self.settings.model_dump()))

    def to_saved_yaml(self) -> str:
        """Without what belongs to one start, so that it continues or evaluates the run from anywhere."""
        values = self.settings.model_dump(exclude={"launcher": True, "run_type": True, "checkpoint": {"resume"}})
        return OmegaConf.to_yaml(_escaped({"format_version": FORMAT_VERSION, **values}))


def _escaped(value: Any) -> Any:
    """Text that holds `${` stays text when the file is read again."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
