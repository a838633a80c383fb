"""A composed and validated config, as workers get it and as a run folder keeps it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict

from framework.config.default_arguments import left_out, locate_key, with_values
from framework.config.run_hash import flatten
from framework.config.schema import Settings
from framework.config.secret_values import Secret, escaped
from framework.config.tree import as_list, error_at
from framework.config.yaml_file import yaml_text
from framework.errors import ConfigError
from framework.utils.files import FORMAT_VERSION, RunFolder


class Config(BaseModel):
    model_config = ConfigDict(frozen=True)

    settings: Settings
    origins: dict[str, str]  # Dotted key -> the file and line that set it.
    command: list[str]
    reads_clock: bool  # It used ${now:...}, so a second composition would differ.
    started_at: float  # When the command began, for training.max_minutes.
    defaulted: dict[str, Any] = {}  # A stored run's default arguments of shipped components, by dotted key.
    secrets: dict[str, Secret] = {}  # By the dotted key of each text that holds any.
    settled: list[str] = []  # The keys whose values Lockstep chose, or took from the run's record.
    kept_keys: list[str] = []  # The experiment's keys that a chosen option has taken over.
    older_run: str | None = None  # A run of another release, which this command may be meant to continue.
    warnings: list[str] = []  # They arose in composing, and whoever starts the run shows them.
    quiet: bool = False  # Nothing goes to the screen.
    diagnoses: bool = False  # The workers run `lockstep doctor`, and train nothing.
    inspects: int = 0  # For `lockstep inspect`: the samples to show of each split.
    range_test: tuple[float, float, int] | None = None  # For `lockstep find-lr`: its two rates, and its updates.
    trusts_checkpoints: bool = True  # Whether an evaluation may unpickle those of its own run.
    pruner: dict[str, Any] | None = None  # For a sweep's trial: a component that says when to give it up.
    shared_choices: str | None = None  # For a sweep's trial: the file with what `auto` became in the other trials.
    project_copies: list[str] | None = None  # For workers on machines that may not have `env.user_dir`.

    @property
    def folder(self) -> RunFolder:
        return RunFolder(str(self.settings.env.save_dir))

    @property
    def user_projects(self) -> list[Path]:
        return [Path(folder) for folder in self.project_copies or as_list(self.settings.env.user_dir)]

    @property
    def masked_settings(self) -> Settings:
        """Give the settings with *** for each secret, as they are hashed, recorded and compared."""
        return masked_settings(self.settings, self.secrets)

    @property
    def secret_texts(self) -> list[str]:
        return [part for secret in self.secrets.values() for part in secret.parts]

    def error(self, key: str, message: str) -> ConfigError:
        return error_at(self.origins, key, message)

    def values_by_key(self) -> dict[str, Any]:
        """Return each setting by its dotted key, with the default arguments of shipped components."""
        values = self.settings.model_dump()
        return left_out(values) | self.defaulted | flatten(values)

    def with_settled(self, by_key: Mapping[str, Any]) -> "Config":
        """The same config, with values for keys that it left open."""
        values = self.settings.model_dump()
        places = {key: locate_key(values, key) for key in by_key}
        own = {key: by_key[key] for key, (holder, name) in places.items() if name in holder}
        return self.model_copy(
            update={
                "settings": Settings.model_validate(with_values(values, own)),
                "defaulted": self.defaulted | {key: value for key, value in by_key.items() if key not in own},
                "settled": sorted({*self.settled, *by_key}),
            }
        )

    def to_yaml(self) -> str:
        return self._as_yaml(self.settings.model_dump())

    def to_saved_yaml(self) -> str:
        """Leave out what belongs to one start, so that the file continues or evaluates the run from anywhere."""
        values = self.settings.model_dump(exclude={"launcher": True, "run_type": True, "checkpoint": {"resume"}})
        text = self._as_yaml({"format_version": FORMAT_VERSION, **values})
        listed = yaml.safe_dump({"defaulted": sorted(self.defaulted)}, default_flow_style=None, width=110)
        return f"{text}# The arguments above that the experiment left to their defaults.\n{listed}"

    def _as_yaml(self, values: dict[str, Any]) -> str:
        stored = {key: secret.stored for key, secret in self.secrets.items() if key.partition(".")[0] in values}
        return yaml_text(with_values(_escaped(with_values(values, self.defaulted)), stored))


def masked_settings(settings: Settings, secrets: Mapping[str, Secret]) -> Settings:
    if not secrets:
        return settings
    masks = {key: secret.masked for key, secret in secrets.items()}
    return Settings.model_validate(with_values(settings.model_dump(), masks))


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return escaped(value) if isinstance(value, str) else value
