"""A run in MLflow. The server is asked which steps it has, so that none is sent twice."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from framework.config.run_hash import digest
from framework.run_folder.public_settings import public_settings
from framework.training.trackers.tracked_run import Ending, LoggedRow, Media, TrackedRun
from framework.utils.files import RunFolder, read_json, to_json, write_json

_STATUS = {"finished": "FINISHED", "failed": "FAILED"}  # MLflow has only KILLED for the others.
_LONGEST_NAME, _LONGEST_VALUE = 250, 6000


class MLflowClient:
    def __init__(
        self,
        run: TrackedRun,
        tracking_uri: str | None,
        experiment: str | None,
        name: str | None,
        tags: Mapping[str, Any],
    ) -> None:
        # A request that is sent again blindly may log its steps twice.
        os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
        self._client = MlflowClient(tracking_uri)
        self._experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        own = {_name(key): str(value)[:_LONGEST_VALUE] for key, value in tags.items()} | {
            "lockstep.folder": str(run.folder.root)
        }
        if run.sweep:
            own["mlflow.parentRunId"] = self._parent(run.sweep)
        found = self._find_or_create(run.record, name or run.name, own)
        self._id = found.info.run_id
        self._client.update_run(self._id, "RUNNING")
        self._add_settings(public_settings(run.folder), found.data.params)
        self._steps: dict[str, set[int]] = {}

    def add_rows(self, rows: Sequence[LoggedRow]) -> None:
        now = int(time.time() * 1000)
        points = [(_name(key), value, row.update) for row in rows for key, value in row.values.items()]
        new = [Metric(key, value, now, update) for key, value, update in points if update not in self._steps_of(key)]
        known, self._steps = self._steps, {}  # After a failure, only the server knows what arrived.
        self._client.log_batch(self._id, metrics=new, synchronous=True)
        for metric in new:
            known[metric.key].add(metric.step)
        self._steps = known

    def add_media(self, media: Media) -> None:
        for name, picture in media.pictures.items():
            self._client.log_image(self._id, picture, f"{_name(name)}/{media.split}/{media.update:08}.png")
        if media.texts:
            self._client.log_text(self._id, to_json(media.texts, 2), f"texts/{media.split}/{media.update:08}.json")

    def end(self, ending: Ending) -> None:
        update = max((step for steps in self._steps.values() for step in steps), default=0)
        self.add_rows([LoggedRow(update, "result", ending.results)])
        self._tag({"lockstep.state": ending.state, "lockstep.error": ending.error or ""})
        self._client.set_terminated(self._id, _STATUS.get(ending.state, "KILLED"))

    def _steps_of(self, key: str) -> set[int]:
        if key not in self._steps:
            self._steps[key] = {metric.step for metric in self._client.get_metric_history(self._id, key)}
        return self._steps[key]

    def _add_settings(self, settings: Mapping[str, Any], logged: Mapping[str, str]) -> None:
        """A parameter can never change, so the new limit of an extended run becomes a tag."""
        texts = {_name(key): str(value)[:_LONGEST_VALUE] for key, value in settings.items()}
        new = [Param(key, text) for key, text in texts.items() if key not in logged]
        self._client.log_batch(self._id, params=new, synchronous=True)
        changed = {_name(f"changed.{key}"): text for key, text in texts.items() if logged.get(key, text) != text}
        self._tag(changed | {"lockstep.state": "running"})

    def _tag(self, tags: Mapping[str, str]) -> None:
        own = [RunTag(key, value[:_LONGEST_VALUE]) for key, value in tags.items()]
        self._client.log_batch(self._id, tags=own, synchronous=True)

    def _parent(self, sweep: Path) -> str:
        (home := RunFolder(sweep).trackers).mkdir(exist_ok=True)
        with FileLock(home / "mlflow.lock"):
            parent = self._find_or_create(home / "mlflow.json", sweep.name, {"lockstep.folder": str(sweep)})
        self._client.set_terminated(parent.info.run_id)  # It only holds the trials, and nothing else would end it.
        return str(parent.info.run_id)

    def _find_or_create(self, record: Path, name: str, tags: dict[str, str]) -> Run:
        """A run that was deleted, or is on another server, is made anew."""
        if known := read_json(record).get("id"):
            try:
                if (found := self._client.get_run(known)).info.lifecycle_stage == "active":
                    return found
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        created = self._client.create_run(self._experiment_id(), tags=tags, run_name=name)
        write_json(record, {"id": created.info.run_id})
        return created

    def _experiment_id(self) -> str:
        if not self._experiment and (given := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return given
        name = self._experiment or "lockstep"
        try:
            found = self._client.get_experiment_by_name(name)
            return str(found.experiment_id if found else self._client.create_experiment(name))
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another run was quicker.
                raise
            return self._experiment_id()


def _name(key: str) -> str:
    """MLflow takes few signs in a name, and none that could be read as another path."""
    name = "/".join(map(_part, key.replace("@", "_at_").split("/")))
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 9]}_{digest(name)[:8]}"


def _part(text: str) -> str:
    """One that loses a sign gets a digest, so that it stays apart from those that had another."""
    kept = re.sub(r"[^\w. -]|^\.+", "_", text) or "_"
    return kept if kept == text else f"{kept}{digest(text)[:6]}"
