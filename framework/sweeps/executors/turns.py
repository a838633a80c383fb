"""Submitting a sweep in turns, where SLURM lets a user queue fewer jobs than it has trials."""

import time
from collections.abc import Sequence
from contextlib import closing

from framework.distributed.signals import handling_stop_signals
from framework.errors import Interrupted
from framework.sweeps import states
from framework.sweeps.executors.claim import Claim
from framework.sweeps.executors.slurm import Submitter
from framework.sweeps.ledger import Trial

_FIRST_PAUSE, _LAST_PAUSE = 2.0, 60.0  # Seconds between tries, growing: the controller serves a whole cluster.


def submit_in_turns(submitter: Submitter, waiting: Sequence[tuple[Trial, int]], claim: Claim) -> None:
    """The ledger is free between turns, so that the sweep can be looked at or cancelled."""
    workers, pause = {trial.name: count for trial, count in waiting}, _FIRST_PAUSE
    signals: list[int] = []
    with closing(claim), handling_stop_signals(signals.append):
        while workers:
            until = time.monotonic() + pause
            while time.monotonic() < until and not signals:
                time.sleep(0.1)
                claim.renew_if_due()
            with submitter.folder.editing() as ledger:
                if signals:  # Never during a submission, whose jobs the ledger would lack.
                    raise Interrupted(signals[0], f"{len(workers)} trials are not submitted; the same command goes on.")
                states.refresh(ledger, submitter.folder)
                trials = [(trial, workers[trial.name]) for trial in ledger.trials if trial.runner == claim.name]
                jobs = submitter.submit(ledger, trials)
                workers = {trial.name: count for trial, count in trials if not trial.slurm_job}
            pause = _FIRST_PAUSE if jobs else min(1.5 * pause, _LAST_PAUSE)
