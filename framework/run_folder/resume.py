"""Whether a training command may use a run folder: to start, to continue, or only to show its result."""

from dataclasses import dataclass
from typing import Any

import framework
from framework.checkpoint.store import CheckpointStore, unused_name
from framework.config import projects, recorded, run_hash
from framework.config.default_arguments import left_out
from framework.config.migration import injected_names
from framework.config.resolved import Config
from framework.errors import ConfigError, abridge
from framework.run_folder.provenance import describe_start
from framework.utils.console import log
from framework.utils.files import FORMAT_VERSION, RunFolder, read_json, write_json, write_text
from framework.utils.secrets import keys_with_secrets


@dataclass(frozen=True)
class ResumeDecision:
    finished: bool = False  # Nothing is left to do.
    start_over: bool = False  # What the folder holds is to be moved aside.


def decide(config: Config, restarted: bool) -> ResumeDecision:
    """Decide from what the folder holds, and change nothing. A `restarted` job continues what it began."""
    folder, resume = config.folder, config.settings.checkpoint.resume
    record = recorded.read_record(folder)
    if not record:
        _refuse_foreign_files(config)
        _refuse_starting_over(config)
        return ResumeDecision()
    if resume is False and not restarted:
        return ResumeDecision(start_over=True)
    changed = recorded.differences(record, config)
    has_checkpoint = bool(CheckpointStore(folder.checkpoints).newest_first())
    if not has_checkpoint and not folder.weights.exists():
        return ResumeDecision(start_over=bool(changed) and folder.metrics.exists())
    changed_files = projects.changed_code(record["code"], config.user_projects)
    if not changed and not changed_files and read_json(folder.status).get("state") == "finished":
        return ResumeDecision(finished=True)
    if not has_checkpoint:
        raise ConfigError(
            f"{folder.root} has a model but no checkpoint to continue from.\n"
            "Start from its weights in another env.save_dir with checkpoint.init_from, or set checkpoint.resume=false."
        )
    conflicts = {key: pair for key, pair in changed.items() if not _extends(key, changed)}
    if (conflicts or changed_files) and resume != "force":
        raise ConfigError(_refusal(folder, conflicts, changed_files))
    return ResumeDecision()


def binding_record(config: Config) -> dict[str, Any]:
    """The folder's record, if its values hold. Those of a run that has saved nothing yet are chosen anew."""
    folder = config.folder
    has_saved = folder.weights.exists() or CheckpointStore(folder.checkpoints).newest_first()
    return recorded.read_record(folder) if has_saved else {}


def settings_digest(config: Config) -> str:
    """Checkpoints hold it, to tell whether the run has been extended or forced since. It changes only then."""
    record = binding_record(config)
    if "settings_digest" in record and not recorded.differences(record, config):
        return str(record["settings_digest"])
    return run_hash.digest(run_hash.hashed_settings(config.masked_settings))


def move_aside(folder: RunFolder) -> None:
    aside = unused_name(folder.root.with_name(f"{folder.root.name}.old"))
    aside.mkdir()
    for path in folder.contents():
        path.rename(aside / path.name)
    log.info(f"Starting over. The earlier run is now in {aside}.")


def mark_as_run(folder: RunFolder) -> None:
    """Written before anything else, so that a start cut short is not mistaken for the user's own files."""
    if not folder.record.exists():
        versions = {"format_version": FORMAT_VERSION, "release": framework.__version__}
        write_json(folder.record, versions | {"settings": {}, "filled": {}, "code": {}, "starts": []})


def record_start(config: Config, code: dict[str, str], world_size: int) -> None:
    folder, record = config.folder, recorded.read_record(config.folder)
    write_json(folder.record, record | {"starts": [*record["starts"], describe_start(config, world_size)]})
    if not CheckpointStore(folder.checkpoints).newest_first():
        adopt_settings(config, settings_digest(config), code, None, {})


def adopt_settings(
    config: Config, digest: str, code: dict[str, str], info: dict[str, Any] | None, pretrained: dict[str, Any]
) -> None:
    """Make these the run's settings. With a checkpoint, only once it has loaded: a failed try must lose nothing."""
    defaults = left_out(config.settings.model_dump(), injected_names({"info": info, "pretrained": pretrained}))
    config = config.model_copy(update={"defaulted": defaults | config.defaulted})
    write_text(config.folder.config, config.to_saved_yaml())
    fields = {
        "settings": run_hash.hashed_settings(config.masked_settings),
        "filled": recorded.filled_values(config, binding_record(config)),
        "settings_digest": digest,
        "code": code,
        "info": info,
        "pretrained": pretrained,
        "paths": data_paths(config),
        "secrets": keys_with_secrets(run_hash.flatten(config.settings.model_dump())),
    }
    write_json(config.folder.record, recorded.read_record(config.folder) | fields)


def data_paths(config: Config) -> list[str | None]:
    """Return the paths that do not name the run's folder, although other paths may mean other data."""
    return [config.settings.env.data_dir, config.settings.env.work_dir]


def _extends(key: str, changed: dict[str, tuple[Any, Any]]) -> bool:
    """A limit that is raised or lifted, or that takes the place of the other one."""
    if key not in run_hash.LENGTHS:
        return False
    before, now = changed[key]
    if before is None:
        return any(changed[other][1] is None for other in run_hash.LENGTHS if other in changed)
    return bool(now is None or now > before)


def _refuse_starting_over(config: Config) -> None:
    if config.older_run:
        changed = recorded.differences(recorded.read_record(RunFolder(config.older_run)), config)
        raise ConfigError(
            f"{config.older_run} holds this experiment as another release of Lockstep began it, with other values "
            f"for {abridge(list(changed))}.\nContinue it with: train config={config.older_run}\n"
            "Or add checkpoint.resume=false, once, to start a new run beside it."
        )


def _refuse_foreign_files(config: Config) -> None:
    folder = config.folder
    if folder.root.exists() and not folder.root.is_dir():
        raise config.error("env.save_dir", f"{folder.root} is a file. Name a folder.")
    # A batch job's own output often goes to logs/, and ours have other names.
    if taken := [path.name for path in folder.contents() if path != folder.logs]:
        message = f"{folder.root} is not a run folder, and a run would overwrite its {abridge(taken)}. Name another."
        raise config.error("env.save_dir", message)


def _refusal(folder: RunFolder, conflicts: dict[str, tuple[Any, Any]], changed_files: list[str]) -> str:
    lines = [f"  {key}: was {before!r:.60}, is {now!r:.60}" for key, (before, now) in conflicts.items()]
    lines += [f"  {name}: the code has changed" for name in changed_files]
    if len(lines) > 5:
        lines[4:] = [f"  and {len(lines) - 4} more; see {folder.config}"]
    return "\n".join(
        [
            f"{folder.root} holds a run that was made with other settings or code:",
            *lines,
            "checkpoint.resume=force goes on regardless; checkpoint.resume=false moves it aside and starts over.",
            *([f"To continue it with its own settings: train config={folder.root}"] if conflicts else []),
        ]
    )
