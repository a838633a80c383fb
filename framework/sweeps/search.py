"""A search that draws each setting from the results so far. Its process stays until the last draw is started."""

import math
import re
import statistics
import time
from contextlib import closing

from framework.config.run_hash import digest, full_digest
from framework.distributed.signals import handling_stop_signals
from framework.errors import ConfigError, Interrupted, LockstepError
from framework.sweeps import states
from framework.sweeps.algorithms import Algorithm
from framework.sweeps.controller import SweepController, Work
from framework.sweeps.executors.claim import Claim
from framework.sweeps.executors.local import Runner
from framework.sweeps.ledger import Ledger, Trial, label
from framework.sweeps.older_trials import adopt_older_trials, older_trials
from framework.sweeps.planning import Planned
from framework.sweeps.pruning import val_curve
from framework.sweeps.results.table import outcome_of
from framework.sweeps.space import Observation, Point, Space
from framework.utils.console import log

JOBS_AT_ONCE = 4  # On SLURM, by default. A draw learns only from the trials that have ended.
_FIRST_PAUSE, _LAST_PAUSE = 2.0, 30.0  # Seconds between looks at the queue, growing.
_SAME_FAILURES = 4
_PATIENCE = 10  # Failures of SLURM's commands in a row.


class Search:
    def __init__(self, controller: SweepController, space: Space, sampler: Algorithm) -> None:
        self._controller, self._space, self._sampler = controller, space, sampler
        self._request, self._folder = controller.request, controller.request.folder
        self._name = self._name_in(controller.study)
        self._planned: list[list[Planned]] = []  # For each draw.
        self._observed: dict[int, Observation] = {}  # It has the draws whose trials have all ended.

    def dry_run(self) -> None:
        ledger = self._folder.read()
        work, made = self._left_over(ledger), len(self._points(ledger))
        self._controller.show(ledger, work, self._controller.planned[:1])
        more = max(0, self._space.draws - made)
        print(f"Would continue {len(work)} trials and make {more} more draws, in {self._folder.root}")

    def start(self) -> None:
        with self._folder.editing() as ledger:
            if ledger.sampler and states.is_alive(self._folder, ledger.sampler):
                raise ConfigError(f"A search is running in {self._folder.root}. Stop it with --cancel, or let it end.")
            work = self._left_over(ledger)
            if not work and self._is_drawn(ledger):
                log.info("No trial is left to start.")
                return
            slots = [] if self._request.submits else self._controller.slots(self._controller.planned, self._most_trials)
            claim = Claim(self._folder)
            ledger.sampler = claim.name
            self._queue(work, ledger, claim)
            made = len(self._points(ledger))
        log.info(f"Searching in {self._folder.root}: {made} of {self._space.draws} draws are made.")
        if self._request.submits:
            self._run_on_slurm(work, claim)
        else:
            Runner(self._folder, slots, claim).run(self._controller.commands(work), lambda: self._next_here(claim))

    @property
    def left_out(self) -> int:
        """The draws whose settings could not run."""
        return self._planned.count([])

    @property
    def _most_trials(self) -> int:
        return self._space.draws * self._space.repeats

    def _next_here(self, claim: Claim) -> list[tuple[Trial, list[str]]]:
        with self._folder.editing() as ledger:
            return self._controller.commands(self._draw(ledger, claim))

    def _run_on_slurm(self, waiting: Work, claim: Claim) -> None:
        log.info("This command stays, and submits trials as others end. If you stop it, the same command goes on.")
        workers = {trial.name: self._controller.workers(planned) for trial, planned in waiting}
        pause, failures, signals = _FIRST_PAUSE, 0, list[int]()
        with closing(claim), handling_stop_signals(signals.append):
            while True:
                with self._folder.editing() as ledger:
                    if signals:  # Never during a submission, whose jobs the ledger would lack.
                        raise Interrupted(signals[0], "The search has stopped; the same command goes on.")
                    try:
                        jobs, failures = self._submit_more(ledger, claim, workers), 0
                    except LockstepError as error:
                        if isinstance(error, ConfigError) or (failures := failures + 1) >= _PATIENCE:
                            raise
                        jobs = []
                    if self._is_drawn(ledger) and all(trial.runner != claim.name for trial in ledger.trials):
                        return
                pause = _FIRST_PAUSE if jobs else min(1.2 * pause, _LAST_PAUSE)
                until = time.monotonic() + pause
                while time.monotonic() < until and not signals:
                    time.sleep(0.1)
                    claim.renew_if_due()

    def _submit_more(self, ledger: Ledger, claim: Claim, workers: dict[str, int]) -> list[str]:
        states.refresh(ledger, self._folder)

        def room() -> int:
            in_queue = sum(trial.state in states.ACTIVE and bool(trial.slurm_job) for trial in ledger.trials)
            return (self._request.at_once or JOBS_AT_ONCE) - in_queue

        while len(waiting := [t for t in ledger.trials if t.runner == claim.name]) < room() and not self._is_drawn(
            ledger
        ):
            workers |= {trial.name: self._controller.workers(planned) for trial, planned in self._draw(ledger, claim)}
        if not (due := waiting[: max(0, room())]):
            return []
        jobs = self._controller.submitter(at_once=None).submit(ledger, [(trial, workers[trial.name]) for trial in due])
        for trial in (trial for trial in due if trial.slurm_job):
            log.info(f"Trial {trial.name} is SLURM job {trial.slurm_job}: {label(trial.values)}")
        return jobs

    def _name_in(self, study: str | None) -> str:
        return digest([repr(self._space), self._sampler, study])

    def _adopt_older_draws(self, ledger: Ledger) -> None:
        """An upgrade may rename the study. Its draws are ours if one of its trials is."""
        for study in {trial.study for trial in older_trials(ledger)}:
            if self._name in ledger.draws or self._name_in(study) not in ledger.draws:
                continue
            planned = [own for point in ledger.draws[self._name_in(study)] for own in self._plan(point)]
            if any(trial.study == study for trial in adopt_older_trials(ledger, planned, self._folder)):
                ledger.draws[self._name] = ledger.draws.pop(self._name_in(study))

    def _points(self, ledger: Ledger) -> list[Point]:
        return ledger.draws.setdefault(self._name, [])

    def _is_drawn(self, ledger: Ledger) -> bool:
        return len(self._points(ledger)) >= self._space.draws

    def _left_over(self, ledger: Ledger) -> Work:
        states.refresh(ledger, self._folder)
        self._adopt_older_draws(ledger)
        self._planned = [self._plan(point) for point in self._points(ledger)]
        work = self._controller.enter(ledger, [planned for own in self._planned for planned in own])
        return list({trial.name: (trial, planned) for trial, planned in work}.values())

    def _draw(self, ledger: Ledger, claim: Claim) -> Work:
        """Draw until a new trial is needed. A draw that repeats an earlier setting takes that one's result."""
        self._refuse_to_repeat_a_failure(ledger)
        while not self._is_drawn(ledger):
            point = self._space.draw(self._sampler, ledger.ranking.maximise, self._observations(ledger))
            self._points(ledger).append(point)
            self._planned.append(self._plan(point))
            known = len(ledger.trials)
            self._controller.enter(ledger, self._planned[-1])
            new = {full_digest(trial.settings): trial for trial in ledger.trials[known:]}
            if work := [(new[key], own) for own in self._planned[-1] if (key := full_digest(own.settings)) in new]:
                self._queue(work, ledger, claim)
                return work
            if self._planned[-1]:
                log.info(f"Draw {len(self._planned)} repeats a setting that has been tried.")
        return []

    def _refuse_to_repeat_a_failure(self, ledger: Ledger) -> None:
        own = [trial for trial in ledger.trials if trial.name in self._controller.names]
        ended = [trial for trial in own if trial.state in ("failed", *states.DONE)]
        causes = {trial.cause and re.sub(r"rank \d+ on \S+", "", trial.cause) for trial in ended}
        if len(ended) >= _SAME_FAILURES and len(causes) == 1 and None not in causes:
            raise ConfigError(f"Every trial has failed alike: {ended[0].cause}\nMend that, and add --retry-failed.")

    def _plan(self, point: Point) -> list[Planned]:
        try:
            return self._controller.plan(self._space.trials_at(point))
        except ConfigError as error:  # Each value has passed alone, so it is this combination that cannot run.
            log.warning(f"A draw is left out. {error.problem or error}")
            return []

    def _queue(self, work: Work, ledger: Ledger, claim: Claim) -> None:
        self._controller.write_job_specs(work, ledger)
        for trial, _ in work:
            trial.runner, trial.state = claim.name, "queued"

    def _observations(self, ledger: Ledger) -> list[Observation]:
        known, seen = {full_digest(trial.settings): trial for trial in ledger.trials}, []
        for number, (point, planned) in enumerate(zip(self._points(ledger), self._planned, strict=True)):
            trials = [known[full_digest(own.settings)] for own in planned]
            seen.append(self._observed.get(number) or self._observe(point, trials, ledger.ranking.metric))
            if seen[-1].state != "RUNNING":
                self._observed[number] = seen[-1]
        return seen

    def _observe(self, point: Point, trials: list[Trial], metric: str) -> Observation:
        """A draw that failed ranks below all others, so that the sampler leaves that region."""
        if any(trial.state in states.ACTIVE for trial in trials):
            return Observation(point, "RUNNING", None, ())
        curves = [val_curve(self._folder, trial, metric) for trial in trials if trial.state in states.DONE]
        if not all(curves):
            raise ConfigError("sampler: it learns from val alone, and the dataset has no labelled val split.")
        if trials and all(trial.state == "finished" for trial in trials):
            score = statistics.fmean(outcome_of(trial, self._folder).scores[f"val/{metric}"] for trial in trials)
            return (
                Observation(point, "COMPLETE", score, ())
                if math.isfinite(score)
                else Observation(point, "PRUNED", None, ())
            )
        return Observation(point, "PRUNED", None, min(curves, key=len) if curves and len(curves) == len(trials) else ())
