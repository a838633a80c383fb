"""A run in Weights & Biases.

Online, the server says how many steps it has, and a journal says which row each step was. Offline, a row counts as
sent once it is in wandb's own files.
"""

import uuid
from collections.abc import Sequence
from typing import Any

import wandb

from framework.run_folder.history import read_history
from framework.run_folder.public_settings import public_settings
from framework.training.trackers.tracked_run import Ending, LoggedRow, Media, TrackedRun
from framework.utils.files import SWEEP_FILE, append, read_json, to_json, write_json, write_text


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
            dir=str(run.home),
            name=name or run.name,
            group=group or sweep,
            settings=settings,
            **options,
        )
        self._run.log({}, commit=False)  # Until something is logged, a resumed run gives 0 as its step.
        self._journal, self._step = run.home / "steps.jsonl", self._run.step
        arrived = [row for row in read_history(self._journal) if self._run.offline or row["step"] < self._step]
        write_text(self._journal, "".join(to_json(row) + "\n" for row in arrived))
        self._sent: dict[str, int] = dict(self._record["sent"])
        for row in arrived:
            self._sent[row["kind"]] = max(row["update"], self._sent.get(row["kind"], -1))
        self._run.config.update(public_settings(run.folder), allow_val_change=True)
        self._run.define_metric("*", step_metric="update")
        self._run.summary["state"] = "running"

    def add_rows(self, rows: Sequence[LoggedRow]) -> None:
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
        if update <= self._sent.get(kind, -1):
            return
        if self._run.offline:
            self._run.log({"update": update, **values})
            self._record["sent"][kind] = update
        else:
            append(self._journal, (to_json({"step": self._step, "kind": kind, "update": update}) + "\n").encode())
            self._run.log({"update": update, **values})
        self._sent[kind], self._step = update, self._step + 1
