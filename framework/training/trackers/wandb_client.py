"""A run in Weights & Biases. Offline it cannot be asked what it has, so the run folder records that."""

import uuid
from collections.abc import Sequence
from typing import Any

import wandb

from framework.records.public_settings import public_settings
from framework.training.trackers.outbox import Media
from framework.training.trackers.tracked_run import Ending, Row, TrackedRun
from framework.utils.files import SWEEP_FILE, read_json, write_json


class WandBClient:
    def __init__(self, run: TrackedRun, name: str | None, group: str | None, **options: Any) -> None:
        self._path = run.record
        self._record = read_json(run.record) or {"id": uuid.uuid4().hex[:12], "sent": {}}
        write_json(self._path, self._record)
        sweep = f"{run.sweep.name}-{read_json(run.sweep / SWEEP_FILE)['token']}" if run.sweep else None
        # The program, its arguments and its output would be the uploader's.
        settings = wandb.Settings(console="off", save_code=False, x_disable_meta=True, x_save_requirements=False)
        self._run = wandb.init(
            id=self._record["id"],
            resume="allow",
            dir=run.home,
            name=name or run.name,
            group=group or sweep,
            settings=settings,
            **options,
        )
        self._run.config.update(public_settings(run.folder), allow_val_change=True)
        self._run.define_metric("*", step_metric="update")
        self._run.summary["state"] = "running"

    def add_rows(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self._log_once(row.split, row.update, row.values)
        write_json(self._path, self._record)

    def add_media(self, media: Media) -> None:
        values: dict[str, Any] = {f"{name}/{media.split}": wandb.Image(own) for name, own in media.pictures.items()}
        if media.texts:
            rows = [[own["prompt"], own["text"], "".join(own["references"][:1])] for own in media.texts]
            values[f"texts/{media.split}"] = wandb.Table(["prompt", "text", "reference"], rows)
        self._log_once(media.kind, media.update, values)
        write_json(self._path, self._record)

    def end(self, ending: Ending) -> None:
        self._run.summary.update({"state": ending.state, "error": ending.error, **ending.results})
        self._run.finish(exit_code=int(ending.state in ("failed", "lost")))

    def _log_once(self, kind: str, update: int, values: dict[str, Any]) -> None:
        if update > self._record["sent"].get(kind, -1):
            self._run.log({"update": update, **values})
            self._record["sent"][kind] = update
