"""`status.json`: what a run is doing, or how it ended."""

import threading
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from typing import Any

from framework.errors import DataError, Failure, LockstepError
from framework.run_folder.lock import RunLock, lock_owner
from framework.utils.files import FORMAT_VERSION, RunFolder, read_json, write_json
from framework.utils.secrets import redact

_FIELDS = {"state", "update"}


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def read_status(folder: RunFolder) -> dict[str, Any]:
    """The file's content, with the state `lost` for a job that says it runs but shows no sign of life."""
    owner = lock_owner(folder)
    status = read_json(folder.status)
    if status and (missing := _FIELDS - status.keys()):
        raise DataError(f"{folder.status} is damaged: it has no {min(missing)}. Restore it from a copy, or remove it.")
    if status.get("state") == "running" and not (owner and owner.is_alive(folder)):
        status["state"] = "lost"
    return status


def last_known_update(folder: RunFolder) -> int | None:
    return read_json(folder.status).get("update") or None


def failure_fields(failure: Failure) -> dict[str, Any]:
    if failure.kind == "interrupted":
        return {"state": "interrupted", "seconds_left": None}
    failure = replace(failure, message=redact(failure.message), traceback=redact(failure.traceback))
    return {"state": "failed", "seconds_left": None, "error": str(failure), "failure": asdict(failure)}


def report_for_rank_zero(folder: RunFolder, token: str, failure: Failure) -> None:
    """Record a failure from another rank, when rank 0 may be in no state to. Never in a later job's place."""
    if failure.rank != 0:
        return
    with suppress(OSError, LockstepError):
        owner, status = lock_owner(folder), read_json(folder.status)
        if owner and owner.token == token and status.get("state") == "running":
            update = max(status["update"], failure.update or 0)
            write_json(folder.status, status | failure_fields(failure) | {"update": update, "updated_at": now()})


class StatusWriter:
    """Keeps the file and the lock fresh from a thread, so that the loop never waits for the disk."""

    def __init__(self, folder: RunFolder, lock: RunLock, world_size: int, period: float) -> None:
        self._folder, self._lock, self._period = folder, lock, period
        self._fields: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "state": "running",
            "update": read_json(folder.status).get("update", 0),
            "total_updates": None,
            "seconds_left": None,
            "world_size": world_size,
            "error": None,
        }
        self._writing = threading.Lock()
        self._ended = threading.Event()
        self._write()
        self._thread = threading.Thread(target=self._refresh, name="lockstep-status", daemon=True)
        self._thread.start()

    def note_progress(self, update: int, total_updates: int | None, seconds_left: float | None) -> None:
        if not self._ended.is_set():
            left = None if seconds_left is None else round(seconds_left)
            self._fields.update(update=update, total_updates=total_updates, seconds_left=left)

    def confirm_lock(self) -> None:
        self._lock.renew()

    def finish(self, state: str = "finished") -> None:
        self._end({"state": state, "seconds_left": None})

    def fail(self, failure: Failure) -> None:
        # The disk may be the cause; that must not hide the failure.
        with suppress(OSError, LockstepError):
            self._end(failure_fields(failure))

    def close(self) -> None:
        self._ended.set()
        self._thread.join()
        if self._fields["state"] == "failed":
            with suppress(OSError, LockstepError):  # Once more: a save that filled the disk has been removed by now.
                self._write()

    def _end(self, fields: dict[str, Any]) -> None:
        if not self._ended.is_set():
            self._ended.set()
            self._fields.update(fields)
            self._write()

    def _refresh(self) -> None:
        while not self._ended.wait(self._period):
            with suppress(OSError, LockstepError):  # The next save meets the same trouble, and reports it.
                self._write()

    def _write(self) -> None:
        with self._writing:
            self._lock.renew()
            write_json(self._folder.status, self._fields | {"updated_at": now()})
