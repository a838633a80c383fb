"""What has become of each trial, from its run folder and the queue."""

import functools
import re
import shutil
from pathlib import Path
from typing import Any

from framework.errors import DataError
from framework.run_folder.lock import lock_owner
from framework.run_folder.status import read_status
from framework.sweeps import slurm_queue
from framework.sweeps.ledger import Ledger, State, SweepFolder, Trial

ACTIVE, DONE = ("queued", "running"), ("finished", "pruned")
_TAIL_BYTES = 8192
_MAX_CAUSE = 160


def refresh(ledger: Ledger, folder: SweepFolder, queue_is_needed: bool = True) -> None:
    """The queue is read first: a job that ends meanwhile has written its status by then."""
    asks = any(trial.slurm_job and trial.state in ACTIVE for trial in ledger.trials)
    queue = slurm_queue.jobs_named(ledger.job_name) if asks and (queue_is_needed or shutil.which("squeue")) else None

    is_at_work = functools.cache(functools.partial(is_alive, folder))
    for trial in ledger.trials:
        if trial.slurm_job:
            job = (queue or {}).get(trial.slurm_job)
            is_held = job is not None or (
                queue is None and trial.state in ACTIVE and not folder.run(trial).status.exists()
            )
        else:
            job, is_held = None, bool(trial.runner and is_at_work(trial.runner))
        trial.state, trial.cause = _judge(trial, folder, is_held)
        if job and trial.state == "queued":
            trial.state, trial.cause = ("running", None) if job.state == "RUNNING" else ("queued", job.reason)


def is_alive(folder: SweepFolder, runner: str) -> bool:
    owner = lock_owner(folder.runner(runner))
    return bool(owner and owner.is_alive(folder.runner(runner)))


def _judge(trial: Trial, folder: SweepFolder, is_held: bool) -> tuple[State, str | None]:
    try:
        status = read_status(folder.run(trial))
    except DataError as error:
        return "failed", str(error)
    state = status.get("state")
    if state in (*DONE, "running"):
        return state, None
    if is_held:
        return "queued", None
    if trial.state in ("new", *DONE):  # If it was done, its folder has been removed.
        return "new", None
    if trial.state in ("cancelled", "interrupted", "failed"):
        return trial.state, trial.cause  # Nothing has had it since.
    return _ending(status if status.get("updated_at", "") >= str(trial.submitted_at) else {}, trial, folder)


def _ending(status: dict[str, Any], trial: Trial, folder: SweepFolder) -> tuple[State, str | None]:
    """Say how a trial ended whose job is gone. A `status` from before its submission does not count."""
    if status.get("state") == "failed":
        return "failed", _one_line(status["error"])
    lines = _last_attempt(folder.output(trial))
    if errors := [line for line in lines if line.startswith("Error: ")]:
        return "failed", _one_line(errors[-1].removeprefix("Error: "))
    if notes := [line for line in lines if line.startswith("Stopped: ")]:
        return "interrupted", notes[-1].removeprefix("Stopped: ")
    if status.get("state") == "interrupted":
        return "interrupted", None
    if not lines:
        hint = "; if unasked, see slurm/" if trial.slurm_job else ""
        return "cancelled", f"its job ended before the trial began{hint}"
    return "failed", _one_line(f"it ended without a word. Its last output: {lines[-1]}")


def _last_attempt(output: Path) -> list[str]:
    if not output.exists():
        return []
    with output.open("rb") as file:
        file.seek(max(0, output.stat().st_size - _TAIL_BYTES))
        text = re.split(r"(?m)^=== ", file.read().decode(errors="replace"))[-1]
    return [line for line in text.splitlines()[1:] if line.strip()]


def _one_line(text: str) -> str:
    line = text.strip().splitlines()[0]
    return line if len(line) <= _MAX_CAUSE else line[: _MAX_CAUSE - 3] + "..."
