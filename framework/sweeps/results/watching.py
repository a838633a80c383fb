"""Looking at a sweep, waiting for it, and cancelling it."""

import os
import shutil
import signal
import socket
import time
from contextlib import nullcontext, suppress

from rich.live import Live

from framework.errors import ConfigError, LockstepError
from framework.run_folder.lock import lock_owner
from framework.sweeps import slurm_queue, states
from framework.sweeps.ledger import SweepFolder
from framework.sweeps.results.display import render, screen
from framework.sweeps.results.exports import export
from framework.sweeps.results.table import ResultTable, build_table
from framework.utils.console import log

_FIRST_PAUSE, _LAST_PAUSE = 1.0, 30.0  # Seconds between looks, growing: the controller serves a whole cluster.
_PATIENCE = 10  # Failures of squeue in a row.


def look(folder: SweepFolder, records: bool = False) -> ResultTable:
    """With `records`, the ledger is brought up to date too."""
    with folder.editing() if records else nullcontext(folder.read()) as ledger:
        states.refresh(ledger, folder, queue_is_needed=records)
    table = build_table(ledger, folder)
    with suppress(PermissionError):  # A colleague's sweep.
        export(table, folder)
    return table


def show(folder: SweepFolder, until_done: bool, records: bool = False) -> ResultTable:
    console, table = screen(), look(folder, records)
    if until_done and _is_active(table):
        with Live(render(table, folder), console=console, transient=True, auto_refresh=False) as live:
            pause, failures = _FIRST_PAUSE, 0
            while _is_active(table):
                time.sleep(pause)
                on_slurm = any(outcome.trial.slurm_job for outcome in table.outcomes)
                pause = min(1.05 * pause, _LAST_PAUSE if on_slurm else 2.0)
                try:
                    table, failures = look(folder, records), 0
                except LockstepError:
                    if (failures := failures + 1) >= _PATIENCE:
                        raise
                live.update(render(table, folder), refresh=True)
    console.print(render(table, folder))
    return table


def cancel(folder: SweepFolder) -> None:
    """Cancel only the jobs that bear this sweep's name, since SLURM gives an id out again in time."""
    if not folder.ledger.exists():
        raise ConfigError(f"There is no sweep in {folder.root}. Name its folder with --folder.")
    with folder.editing() as ledger:
        states.refresh(ledger, folder)
        active = [trial for trial in ledger.trials if trial.state in states.ACTIVE]
        if folder.slurm.exists() and (shutil.which("scancel") or any(trial.slurm_job for trial in active)):
            slurm_queue.call("scancel", f"--name={ledger.job_name}")
        for runner in filter(None, {ledger.sampler, *(trial.runner for trial in active)}):
            owner = lock_owner(folder.runner(runner))
            if owner and owner.is_alive(folder.runner(runner)) and owner.host != socket.gethostname():
                raise LockstepError(f"the sweep runs on {owner.host}, as pid {owner.pid}. Cancel it there.")
            if owner and owner.is_alive(folder.runner(runner)):
                os.kill(owner.pid, signal.SIGTERM)
    log.info(f"Cancelled {len(active)} trials. Those that were running save first; running the sweep again goes on.")


def _is_active(table: ResultTable) -> bool:
    return any(outcome.trial.state in states.ACTIVE for outcome in table.outcomes)
