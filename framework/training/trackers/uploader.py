"""The process that keeps a tracker level with a run folder. The run can kill it, however a server hangs."""

import io
import json
import os
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock

from framework.distributed.signals import STOP_SIGNALS, signal_when_orphaned
from framework.training.trackers.tracked_run import Client, LoggedRow, Outbox, TrackedRun, numbers
from framework.utils.files import RunFolder
from framework.utils.secrets import redact

OPTIONS = "LOCKSTEP_TRACKER_OPTIONS"  # Not among the arguments, which other users of the machine can see.
_PERIOD, _LONGEST_PAUSE, _ORPHAN_SECONDS = 1.0, 60.0, 5.0


class _Redacting(io.TextIOWrapper):
    """MLflow prints its server's URL, with the login."""

    def write(self, text: str) -> int:
        super().write(redact(text))
        return len(text)


class _Uploader:
    def __init__(self, run: TrackedRun, connect: Callable[[], Client], problems: TextIO) -> None:
        self._run, self._connect, self._problems = run, connect, problems
        self._client: Client | None = None
        self._sent_bytes = dict.fromkeys([run.folder.metrics, run.folder.speed], 0)
        self._has_told = False

    def follow(self, has_ended: threading.Event) -> None:
        pause = _PERIOD
        while True:
            is_last = has_ended.is_set()
            try:
                self._send(is_last)
                pause = _PERIOD
            except Exception as error:
                self._tell(error)
                pause = min(2 * pause, _LONGEST_PAUSE)
            if is_last:
                return
            has_ended.wait(pause)

    def _send(self, is_last: bool) -> None:
        client = self._client = self._client or self._connect()
        for path in filter(Path.exists, self._sent_bytes):
            with path.open("rb") as file:
                file.seek(self._sent_bytes[path])
                whole_lines = file.read().rpartition(b"\n")
            if rows := [json.loads(line) for line in whole_lines[0].splitlines()]:
                client.add_rows([LoggedRow(row["update"], row["split"], numbers(row["split"], row)) for row in rows])
            self._sent_bytes[path] += len(whole_lines[0]) + len(whole_lines[1])
        for media in Outbox(self._run.folder, self._run.tracker).drain():
            client.add_media(media)
        if is_last:
            client.end(ending := self._run.ending())
            if ending.state == "finished":
                self._run.complete.touch()

    def _tell(self, error: Exception) -> None:
        print("".join(traceback.format_exception(error, chain=False)), file=sys.stderr, flush=True)
        if not self._has_told:
            self._has_told = True
            with suppress(BrokenPipeError):
                print(redact(" ".join(f"{type(error).__name__}: {error}".split()))[:200], file=self._problems)


def _client_for(run: TrackedRun, options: dict[str, Any]) -> Client:
    if run.tracker == "mlflow":
        from framework.training.trackers.mlflow_client import MLflowClient

        return MLflowClient(run, **options)
    from framework.training.trackers.wandb_client import WandBClient

    return WandBClient(run, **options)


def _watch(parent: int, has_ended: threading.Event) -> None:
    """The run's loader workers hold the pipe open too, so its end alone would not show that the run was killed."""
    while os.getppid() == parent:
        if has_ended.is_set():
            time.sleep(0.2)
        elif select.select([0], [], [], 0.2)[0]:
            has_ended.set()
    has_ended.set()
    time.sleep(_ORPHAN_SECONDS)
    os.killpg(0, signal.SIGKILL)


def main(tracker: str, save_dir: str, parent: str) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal_when_orphaned(signal.SIGCONT)
    problems = os.fdopen(os.dup(1), "w", buffering=1, errors="replace")
    os.dup2(2, 1)  # What the libraries print goes to the log.
    sys.stdout = sys.stderr = _Redacting(sys.stderr.buffer, "utf-8", "backslashreplace", line_buffering=True)
    run, options = TrackedRun(RunFolder(Path(save_dir)), tracker), json.loads(os.environ.pop(OPTIONS))
    threading.Thread(target=_watch, args=(int(parent), has_ended := threading.Event()), daemon=True).start()
    run.home.mkdir(parents=True, exist_ok=True)
    with FileLock(run.home / "lock"):  # The uploader of a killed start may still be at work.
        run.complete.unlink(missing_ok=True)
        _Uploader(run, lambda: _client_for(run, options), problems).follow(has_ended)


if __name__ == "__main__":
    main(*sys.argv[1:])
