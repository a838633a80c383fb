"""One start of a sweep: check every trial, enter the new ones in the ledger, and start what is left to do."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from framework.config import projects, run_hash
from framework.config.composition.compose import Experiment
from framework.config.composition.hydra_node import RUN_FOLDER
from framework.config.composition.overrides import Override
from framework.config.snapshot import Snapshot, take_snapshot
from framework.config.tree import with_text_replaced
from framework.distributed.placement import usable_cpus
from framework.records.status import now
from framework.sweeps import states
from framework.sweeps.executors.claim import Claim
from framework.sweeps.executors.local import Runner
from framework.sweeps.executors.slots import Slot, allocation_slots, machine_slots, visible_gpus
from framework.sweeps.executors.slurm import Submitter
from framework.sweeps.executors.slurm_options import SlurmOptions
from framework.sweeps.executors.trial_main import begin_output, write_job_spec
from framework.sweeps.executors.turns import submit_in_turns
from framework.sweeps.grid import Values
from framework.sweeps.ledger import Ledger, SweepFolder, Trial, label
from framework.sweeps.planning import Planned, blaming, check_components, plan
from framework.utils.console import log
from framework.utils.files import read_json

Work = list[tuple[Trial, Planned]]


@dataclass(frozen=True)
class Request:
    experiment: Experiment
    fixed: Sequence[Override]
    grid: list[Values]
    folder: SweepFolder
    slurm: SlurmOptions | None  # None runs the trials on this machine.
    in_allocation: bool
    at_once: int | None
    metric: str | None
    retry_failed: bool
    prefixes: Mapping[str, str]

    @property
    def submits(self) -> bool:
        return self.slurm is not None and not self.in_allocation


class SweepController:
    def __init__(self, request: Request) -> None:
        self._request, self._folder, slurm = request, request.folder, request.slurm
        self.names: set[str] = set()  # Of this grid's trials, once they are entered.
        self._planned = plan(request.experiment, request.fixed, request.grid, request.prefixes)
        for trial in self._planned:
            with blaming(trial.values):
                self._workers(trial)
        nodes, gpus = (slurm.nodes, slurm.gpus) if slurm else (1, 0)
        self._ranking = check_components(self._planned, nodes, gpus or 1, request.metric)

    def dry_run(self) -> None:
        """Print what `start` would do, and write nothing."""
        ledger = self._folder.read()
        work = self._enter(ledger)
        for trial, _ in work:
            print(f"{trial.name}  {label(trial.values)}".rstrip())
        if self._request.submits:
            submitter = self._submitter(Snapshot(self._folder.code / "SNAPSHOT"))
            for workers, jobs in Counter(self._workers(planned) for _, planned in work).items():
                print(f"\n{submitter.script(ledger.job_name, workers, jobs)}")
        print(f"Would start {len(work)} of {len(self._planned)} trials, in {self._folder.root}")

    def start(self) -> None:
        """On SLURM, this returns once the jobs are submitted. Otherwise, once the trials have ended."""
        with self._folder.editing() as ledger:
            if not (work := self._enter(ledger)):
                log.info("No trial is left to start.")
                return
            slots = [] if self._request.submits else self._slots(work)
            snapshot = self._write_job_specs(work, ledger)
            go_on = self._submit(ledger, work, snapshot) if self._request.submits else self._queue_here(work, slots)
        go_on()

    def _submit(self, ledger: Ledger, work: Work, snapshot: Snapshot) -> Callable[[], None]:
        """Return what is left to do once the ledger is free."""
        submitter, trials = self._submitter(snapshot), [(trial, self._workers(planned)) for trial, planned in work]
        jobs = submitter.submit(ledger, trials)
        waiting = [item for item in trials if not item[0].slurm_job]
        if jobs:
            count = len(trials) - len(waiting)
            log.info(f"Submitted {count} of {len(self._planned)} trials, as SLURM job {', '.join(jobs)}.")
        if not waiting:
            return lambda: None
        claim = Claim(self._folder)
        for trial, _ in waiting:
            trial.runner, trial.state = claim.name, "queued"
        log.info(
            f"SLURM lets you queue no more jobs. This command stays, and submits the other {len(waiting)} as jobs end. "
            "If you stop it, the same command goes on."
        )
        return lambda: submit_in_turns(submitter, waiting, claim)

    def _queue_here(self, work: Work, slots: list[Slot]) -> Callable[[], None]:
        runner, slurm = Runner(self._folder, slots), self._request.slurm
        for trial, _ in work:
            trial.runner, trial.state = runner.claim.name, "queued"
        log.info(f"Running {len(work)} of {len(self._planned)} trials, {len(slots)} at a time, in {self._folder.root}")
        commands = [(trial, slurm.srun(self._workers(planned)) if slurm else []) for trial, planned in work]
        return lambda: runner.run(commands)

    def _enter(self, ledger: Ledger) -> Work:
        """Add the trials that the ledger lacks. Return those of this grid that are to be started."""
        states.refresh(ledger, self._folder)
        ledger.ranking = self._ranking
        known, work = {run_hash.full_digest(trial.settings): trial for trial in ledger.trials}, []
        due = ("new", "interrupted", "cancelled", *["failed"] * self._request.retry_failed)
        for planned in self._planned:
            trial = known.get(run_hash.full_digest(planned.settings))
            if trial is None:
                trial = Trial(name=f"{len(ledger.trials) + 1:03}", values=planned.values, settings=planned.settings)
                ledger.trials.append(trial)
            self.names.add(trial.name)
            trial.values |= planned.values
            if trial.state in due:
                work.append((trial, planned))
        return work

    def _write_job_specs(self, work: Work, ledger: Ledger) -> Snapshot:
        """A trial that has begun keeps its code. One that failed gets today's, which may hold the remedy."""
        user_projects = [project for _, planned in work for project in planned.config.user_projects]
        current = take_snapshot(self._folder.code, list(dict.fromkeys(user_projects)))
        for trial, planned in work:
            has_begun = self._folder.run(trial).record.exists()
            earlier = Snapshot(self._folder.code / trial.code) if trial.code and has_begun else current
            keeps_code = trial.state != "failed" and all(
                earlier.copy_of(p).exists() for p in planned.config.user_projects
            )
            snapshot = earlier if keeps_code else current
            # After an upgrade, the trial keeps its project, and today's Lockstep goes on from its run folder.
            library = snapshot.library if snapshot.has_schema_of(current) else current.library
            self._write_job_spec(trial, planned, snapshot, library)
            begin_output(self._folder.output(trial), "submitted").close()
            trial.code, trial.submitted_at = snapshot.root.name, now()
            trial.slurm_job = trial.runner = trial.cause = None
            trial.state = "new"  # Until a job has it.
        if len(versions := {trial.code.partition("-")[0] for trial in ledger.trials if trial.code}) > 1:
            log.warning(f"The code has changed: this sweep's trials now come from {len(versions)} versions of it.")
        return current

    def _write_job_spec(self, trial: Trial, planned: Planned, snapshot: Snapshot, library: Path) -> None:
        config, originals = planned.config.model_dump(), planned.config.user_projects
        config["settings"] = settings = with_text_replaced(
            config["settings"], RUN_FOLDER, str(self._folder.run(trial).root)
        )
        settings["env"]["save_dir"] = str(self._folder.run(trial).root)
        copies = [snapshot.copy_of(project) for project in originals]
        settings["env"]["user_dir"] = [str(copy) for copy in copies] or None
        if self._request.slurm and self._request.slurm.gpus:
            settings["launcher"]["nproc_per_node"] = self._workers(planned)
        if projects.changed_code(read_json(self._folder.run(trial).record).get("code", {}), copies):
            settings["checkpoint"]["resume"] = "force"
        write_job_spec(self._folder.job_spec(trial), config, [str(library), *snapshot.import_path(originals)])

    def _workers(self, planned: Planned) -> int:
        return self._request.slurm.workers_of(planned) if self._request.slurm else planned.workers or 1

    def _slots(self, work: Work) -> list[Slot]:
        request = self._request
        if request.slurm:
            return allocation_slots(request.slurm.nodes, request.at_once)[: len(work)]
        on_cpu = all(planned.config.settings.training.device == "cpu" for _, planned in work)
        workers = max(self._workers(planned) for _, planned in work)
        return machine_slots(workers, len(work), request.at_once, usable_cpus(), [] if on_cpu else visible_gpus())

    def _submitter(self, snapshot: Snapshot) -> Submitter:
        assert self._request.slurm
        return Submitter(self._folder, self._request.slurm, self._request.at_once, snapshot.library)
