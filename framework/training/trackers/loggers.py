"""The trackers as the run sees them. Nothing here waits for a server while the run trains."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from PIL.Image import Image
from pydantic import NonNegativeFloat

from framework.training.trackers import uploader
from framework.training.trackers.tracked_run import Outbox
from framework.utils.activity import doing
from framework.utils.console import log
from framework.utils.files import RunFolder, read_json
from framework.utils.imports import import_path, require
from framework.utils.secrets import without_secrets
from framework.utils.telemetry import SWITCHES

_HURRIED_SECONDS = 4.0  # A failed run has little time left for its teardown.
_SHOWN = ("name", "group", "tags")  # The options that others see in the tracker.


class Tracker:
    def __init__(self, name: str, save_dir: Path, upload_seconds: float, options: Mapping[str, Any]) -> None:
        self._name, self._folder, self._upload_seconds = name, RunFolder(save_dir), upload_seconds
        self._outbox, self._has_warned = Outbox(self._folder, name), False
        self._output = self._folder.logs / f"{name}.log"
        self._output.parent.mkdir(parents=True, exist_ok=True)
        options = {**options, **without_secrets({key: options[key] for key in _SHOWN if key in options})}
        with self._output.open("a") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", uploader.__name__, name, str(save_dir), str(os.getpid())],
                env=SWITCHES | os.environ | {"PYTHONPATH": import_path(), uploader.OPTIONS: json.dumps(options)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                bufsize=0,
                start_new_session=True,  # It outlives Ctrl-C and a killed run by moments, to say how that ended.
            )
        assert self._process.stdin
        assert self._process.stdout
        self._to_uploader, self._problems = self._process.stdin, self._process.stdout
        os.set_blocking(self._problems.fileno(), False)

    def log(self, update: int, split: str, values: Mapping[str, Any]) -> None:
        """The uploader reads them from metrics.jsonl."""
        self._check()

    def log_pictures(self, update: int, split: str, pictures: Mapping[str, Image]) -> None:
        self._outbox.add(update, split, pictures, ())

    def log_texts(self, update: int, split: str, texts: Sequence[Mapping[str, Any]]) -> None:
        self._outbox.add(update, split, {}, texts)

    def close(self) -> None:
        """End the upload, once the run's status is final."""
        self._check()
        has_time = read_json(self._folder.status).get("state") in ("finished", "pruned") and not self._has_warned
        seconds = self._upload_seconds if has_time else min(self._upload_seconds, _HURRIED_SECONDS)
        try:
            with suppress(BrokenPipeError):
                self._to_uploader.write(b".")
            with doing(f"uploading to {self._name}"):
                self._process.wait(seconds)
            self._check()
        except subprocess.TimeoutExpired:
            self._check()
            self._warn(f"the upload was not complete {seconds:g} s after the run's end")
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._to_uploader.close()
            self._problems.close()

    def _check(self) -> None:
        if problem := self._problems.read(4096):
            self._warn(problem.decode(errors="replace").splitlines()[0])
        elif code := self._process.poll():
            self._warn(f"its uploader ended with code {code}")

    def _warn(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{self._name} may lack a part of this run: {problem.rstrip('.')}. The run is not affected, and "
                f"metrics.jsonl is whole. See {self._output}."
            )


class MLflow(Tracker):
    """Sends a run's settings and values to MLflow. What is left out here, MLflow decides, as by `MLFLOW_TRACKING_URI`.

    Args:
        save_dir: The run folder. Lockstep fills it in.
        tracking_uri: The server or the store.
        experiment: The experiment in MLflow.
        name: The run's name in MLflow.
        tags: Tags of the run, by name.
        upload_seconds: How long the upload may go on after the run has ended.
    """

    def __init__(
        self,
        save_dir: Path,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        name: str | None = None,
        tags: dict[str, str | int | float] | None = None,
        upload_seconds: NonNegativeFloat = 30.0,
    ) -> None:
        options = {"tracking_uri": tracking_uri, "experiment": experiment, "name": name, "tags": tags or {}}
        super().__init__("mlflow", save_dir, upload_seconds, options)

    @staticmethod
    def check_arguments() -> None:
        require("mlflow")


class WandB(Tracker):
    """Sends a run's settings and values to Weights & Biases. What is left out here, wandb decides, as by
    `WANDB_PROJECT`.

    Args:
        save_dir: The run folder. Lockstep fills it in.
        project: The project in Weights & Biases.
        entity: The user or team that owns it.
        name: The run's name there.
        group: The group of runs that it belongs to.
        tags: Tags of the run.
        mode: Whether values are uploaded, or only kept for `wandb sync`.
        upload_seconds: How long the upload may go on after the run has ended.
    """

    def __init__(
        self,
        save_dir: Path,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: list[str] | None = None,
        mode: Literal["online", "offline"] | None = None,
        upload_seconds: NonNegativeFloat = 30.0,
    ) -> None:
        options = {"project": project, "entity": entity, "name": name, "group": group, "tags": tags, "mode": mode}
        super().__init__("wandb", save_dir, upload_seconds, options)

    @staticmethod
    def check_arguments() -> None:
        require("wandb")
