"""After an upgrade, a command's default folder may have another name. The run that it began is sought beside it."""

import glob
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import framework
from framework.config import projects, recorded, run_hash
from framework.config.resolved import Config
from framework.config.tree import COMMAND_LINE
from framework.errors import DataError
from framework.utils.files import RunFolder

_SHIPPED = tuple(str(projects.SHIPPED / name) for name in ("configs", "projects"))


def with_older_run(config: Config) -> Config:
    """The config, in the folder of an older release's run that has its settings; or naming one that nearly has."""
    if config.folder.record.exists() or config.settings.checkpoint.resume is False:
        return config
    for folder, record in _older_runs(config.folder):
        if not recorded.differences(record, config):
            env = config.settings.env.model_copy(update={"save_dir": str(folder.root)})
            settings = config.settings.model_copy(update={"env": env})
            return config.model_copy(update={"settings": settings, "older_run": None})
        is_near = differs_only_in_shipped_values(record, config) and _was_begun_with(record, config.command)
        if is_near or _repeats_shipped_experiment(record, config):
            config = config.model_copy(update={"older_run": str(folder.root)})
    return config


def differs_only_in_shipped_values(record: Mapping[str, Any], config: Config) -> bool:
    """Whether each difference is in a key that Lockstep sets or keeps, so that an upgrade may have caused it."""

    def is_shipped(key: str) -> bool:
        was_dropped = key in config.kept_keys and config.origins.get(key) != COMMAND_LINE  # Until 0.2.0.
        return was_dropped or config.origins.get(key, _SHIPPED[0]).startswith(_SHIPPED)

    return all(is_shipped(key) and not key.endswith("._target_") for key in recorded.differences(record, config))


def _older_runs(own: RunFolder) -> Iterator[tuple[RunFolder, dict[str, Any]]]:
    name = own.root.name.rpartition("-")[0]
    for path in sorted(own.root.parent.glob(f"{glob.escape(name)}-{'?' * 8}")):
        record: dict[str, Any] = {}
        with suppress(DataError, OSError):  # A damaged or newer run is no concern of this command.
            record = recorded.read_record(RunFolder(path))
        if record.get("settings") and record.get("release") != framework.__version__:
            yield RunFolder(path), record


def _repeats_shipped_experiment(record: Mapping[str, Any], config: Config) -> bool:
    """Whether the very command that began the run now gives other settings, such as another model."""
    words = _deciding_words(config.command)
    is_shipped = config.origins[""].startswith(_SHIPPED)
    return is_shipped and bool(words and record["starts"]) and words == _deciding_words(record["starts"][0]["command"])


def _deciding_words(command: list[str]) -> dict[str, str]:
    pairs = (word.lstrip("+~").partition("=") for word in command[1:])
    return {key: value for key, equals, value in pairs if equals and not run_hash.is_runtime_setting(key)}


def _was_begun_with(record: Mapping[str, Any], command: list[str]) -> bool:
    """False if the run's first command set a key that this one does not mention."""
    first = record["starts"][0]["command"] if record["starts"] else []
    return _deciding_words(first).keys() <= _deciding_words(command).keys()
