"""One start of a sweep: check every trial, enter the new ones in the ledger, and start what is left to do."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from framework.config import projects, run_hash
from framework.config.composition.compose import Experiment
from framework.config.composition.hydra_node import RUN_FOLDER
from framework.config.composition.overrides import Override
from framework.config.composition.sources import Sources
from framework.config.snapshot import Snapshot, take_snapshot
from framework.config.tree import with_text_replaced
from framework.distributed.placement import usable_cpus
from framework.run_folder.status import now
from framework.sweeps import states
from framework.sweeps.algorithms import Algorithm
from framework.sweeps.executors.claim import Claim
from framework.sweeps.executors.local import Runner
from framework.sweeps.executors.slots import Slot, allocation_slots, machine_slots, visible_gpus
from framework.sweeps.executors.slurm import Submitter
from framework.sweeps.executors.slurm_options import SlurmOptions
from framework.sweeps.executors.trial_main import begin_output, without_secret_values, write_job_spec
from framework.sweeps.executors.turns import submit_in_turns
from framework.sweeps.grid import Values
from framework.sweeps.ledger import Ledger, Ranking, SweepFolder, Trial, label
from framework.sweeps.older_trials import adopt_older_trials, with_older_defaults
from framework.sweeps.planning import Planned, blaming, check_components, plan
from framework.sweeps.pruning import Pruner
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
    pruner: Algorithm | None

    @property
    def submits(self) -> bool:
        return self.slurm is not None and not self.in_allocation


def _refuse_typed_secrets(trial: Planned) -> None:
    varied = [value for value in trial.values.values() if isinstance(value, str)]  # The ledger holds these.
    for key, secret in trial.config.secrets.items():
        if secret.is_typed or any(part in text for part in secret.parts for text in varied):
            raise trial.config.error(
                key,
                "holds a secret, and a trial starts from a file that anyone with the folder can read.\n"
                "Put the secret in a variable, and write ${oc.env:NAME} in its place.",
            )


class SweepController:
    def __init__(self, request: Request) -> None:
        self.request, self._folder = request, request.folder
        self.names: set[str] = set()  # It names this grid's trials, once they are entered.
        # Files are read and copied once, so that an edit does not reach the later trials of a long search.
        self._sources = Sources()
        self._snapshot: Snapshot | None = None
        self._warned: set[str] = set()
        self.planned, self._ranking = self._checked(request.grid)
        self.study = run_hash.digest(self.planned[0].settings)

    def plan(self, grid: list[Values]) -> list[Planned]:
        return self._checked(grid)[0]

    def dry_run(self) -> None:
        """Print what `start` would do, and write nothing."""
        states.refresh(ledger := self._folder.read(), self._folder)
        work = self.enter(ledger, self.planned)
        self.show(ledger, work, [planned for _, planned in work])
        print(f"Would start {len(work)} of {len(self.planned)} trials, in {self._folder.root}")

    def show(self, ledger: Ledger, work: Work, submitted: list[Planned]) -> None:
        for trial, _ in work:
            print(f"{trial.name}  {label(trial.values)}".rstrip())
        for workers, jobs in Counter(map(self.workers, submitted)).items() if self.request.submits else ():
            print(f"\n{self.submitter(self.request.at_once).script(ledger.job_name, workers, jobs)}")

    def start(self) -> None:
        """Start the trials. Return once they have ended or, on SLURM, once their jobs are submitted."""
        with self._folder.editing() as ledger:
            states.refresh(ledger, self._folder)
            if not (work := self.enter(ledger, self.planned)):
                log.info("No trial is left to start.")
                return
            slots = [] if self.request.submits else self.slots([planned for _, planned in work], len(work))
            self.write_job_specs(work, ledger)
            go_on = self._submit(ledger, work) if self.request.submits else self._queue_here(work, slots)
        go_on()

    def enter(self, ledger: Ledger, trials: list[Planned]) -> Work:
        """Add those that the ledger lacks. Return those that are to be started."""
        ledger.ranking = self._ranking
        adopt_older_trials(ledger, trials, self._folder)
        known, work = {run_hash.full_digest(trial.settings): trial for trial in ledger.trials}, []
        due = ["new", "interrupted", "cancelled"]
        if self.request.retry_failed:
            due.append("failed")
        for planned in trials:
            trial = known.get(key := run_hash.full_digest(planned.settings))
            if trial is None:
                trial = Trial(name=f"{len(ledger.trials) + 1:03}", values=planned.values, settings=planned.settings)
                ledger.trials.append(known.setdefault(key, trial))
            self.names.add(trial.name)
            trial.values, trial.study = trial.values | planned.values, self.study
            if trial.state in due:
                work.append((trial, planned))
        return work

    def write_job_specs(self, work: Work, ledger: Ledger) -> None:
        """A trial that has begun keeps its code. One that failed gets today's, which may hold the remedy."""
        if self._snapshot is None:
            user_projects = [project for planned in self.planned for project in planned.config.user_projects]
            self._snapshot = take_snapshot(self._folder.code, list(dict.fromkeys(user_projects)))
        current = self._snapshot
        for trial, planned in work:
            has_begun = self._folder.run(trial).record.exists()
            earlier = Snapshot(self._folder.code / trial.code) if trial.code and has_begun else current
            keeps_code = trial.state != "failed" and all(
                earlier.copy_of(p).exists() for p in planned.config.user_projects
            )
            snapshot = earlier if keeps_code else current
            # After an upgrade, the trial keeps its project, and today's Lockstep goes on from its run folder.
            library = snapshot.library if snapshot.has_schema_of(current) else current.library
            config = with_older_defaults(planned.config, trial, ledger)
            self._write_job_spec(trial, replace(planned, config=config), snapshot, library)
            begin_output(self._folder.output(trial), "submitted").close()
            trial.code, trial.submitted_at = snapshot.root.name, now()
            trial.slurm_job = trial.runner = trial.cause = None
            trial.state = "new"  # Until a job has it.
        if len(versions := {trial.code.partition("-")[0] for trial in ledger.trials if trial.code}) > 1:
            self._warn(f"The code has changed: this sweep's trials now come from {len(versions)} versions of it.")

    def workers(self, planned: Planned) -> int:
        return self.request.slurm.workers_of(planned) if self.request.slurm else planned.workers or 1

    def slots(self, trials: list[Planned], most: int) -> list[Slot]:
        request = self.request
        if request.slurm:
            return allocation_slots(request.slurm.nodes, request.at_once)[:most]
        gpus = [] if all(planned.config.settings.training.device == "cpu" for planned in trials) else visible_gpus()
        return machine_slots(max(map(self.workers, trials)), most, request.at_once, usable_cpus(), gpus)

    def commands(self, work: Work) -> list[tuple[Trial, list[str]]]:
        slurm = self.request.slurm
        return [(trial, slurm.srun(self.workers(planned)) if slurm else []) for trial, planned in work]

    def submitter(self, at_once: int | None) -> Submitter:
        assert self.request.slurm
        snapshot = self._snapshot or Snapshot(self._folder.code / "SNAPSHOT")
        return Submitter(self._folder, self.request.slurm, at_once, snapshot.library)

    def _checked(self, grid: list[Values]) -> tuple[list[Planned], Ranking]:
        request = self.request
        planned = plan(request.experiment, request.fixed, grid, request.prefixes, self._sources)
        for trial in planned:
            for warning in trial.config.warnings:
                self._warn(warning)
            with blaming(trial.values):
                self.workers(trial)
            _refuse_typed_secrets(trial)
        nodes, gpus = (request.slurm.nodes, request.slurm.gpus) if request.slurm else (1, 0)
        return planned, check_components(planned, nodes, gpus or 1, request.metric)

    def _warn(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            log.warning(warning)

    def _submit(self, ledger: Ledger, work: Work) -> Callable[[], None]:
        """Return what is left to do once the ledger is free."""
        submitter = self.submitter(self.request.at_once)
        jobs = submitter.submit(ledger, trials := [(trial, self.workers(planned)) for trial, planned in work])
        waiting = [item for item in trials if not item[0].slurm_job]
        if jobs:
            count = len(trials) - len(waiting)
            log.info(f"Submitted {count} of {len(self.planned)} trials, as SLURM job {', '.join(jobs)}.")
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
        claim = Claim(self._folder)
        for trial, _ in work:
            trial.runner, trial.state = claim.name, "queued"
        log.info(f"Running {len(work)} of {len(self.planned)} trials, {len(slots)} at a time, in {self._folder.root}")
        return lambda: Runner(self._folder, slots, claim).run(self.commands(work))

    def _write_job_spec(self, trial: Trial, planned: Planned, snapshot: Snapshot, library: Path) -> None:
        config, originals = without_secret_values(planned.config), planned.config.user_projects
        config["settings"] = settings = with_text_replaced(
            config["settings"], RUN_FOLDER, str(self._folder.run(trial).root)
        )
        settings["env"]["save_dir"] = str(self._folder.run(trial).root)
        config["shared_choices"] = str(self._folder.choices)
        copies = [snapshot.copy_of(project) for project in originals]
        settings["env"]["user_dir"] = [str(copy) for copy in copies] or None
        if self.request.slurm and self.request.slurm.gpus:
            settings["launcher"]["nproc_per_node"] = self.workers(planned)
        if projects.changed_code(read_json(self._folder.run(trial).record).get("code", {}), copies):
            settings["checkpoint"]["resume"] = "force"
        if self.request.pruner:
            own = {"folder": str(self._folder.root), "trial": trial.name, "algorithm": self.request.pruner}
            config["pruner"] = {"_target_": f"{Pruner.__module__}.{Pruner.__name__}", **own}
        write_job_spec(self._folder.job_spec(trial), config, [str(library), *snapshot.import_path(originals)])
