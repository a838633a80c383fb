"""Submitting trials as SLURM jobs, through submitit."""

import itertools
import json
import os
import re
import shlex
import sys
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from framework.errors import ConfigError, LockstepError, abridge
from framework.sweeps import slurm_queue
from framework.sweeps.executors.slurm_options import SlurmOptions
from framework.sweeps.ledger import Ledger, SweepFolder, Trial
from framework.utils.files import write_text

_MAX_ARRAY = 1000
_SITE_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS")
# A site's defaults. sbatch ranks them above a script's #SBATCH lines, so each is passed on only if no line sets it.
_SITE_DEFAULTS = {"account": "SBATCH_ACCOUNT", "partition": "SBATCH_PARTITION", "qos": "SBATCH_QOS"}
_SUBMIT_LIMIT = re.compile(r"Submit\w*Limit")  # As in AssocMaxSubmitJobLimit or QOSMaxSubmitJobPerUserLimit.


class _QueueFull(ConfigError):
    """The user may queue no more jobs now."""


class _Executor(submitit.SlurmExecutor):
    """Runs a command in place of submitit's pickled function, whose signal handler requeues before any save."""

    def __init__(self, folder: Path, command: str) -> None:
        super().__init__(folder)
        self._command = command

    @classmethod
    def affinity(cls) -> int:
        return 1  # A dry run needs no SLURM.

    @property
    def _submitit_command_str(self) -> str:
        return self._command

    def script(self, jobs: int) -> str:
        if jobs > 1:
            self.parameters["map_count"] = jobs
        return self._make_submission_file_text(self._command, "")


@dataclass(frozen=True)
class Submitter:
    folder: SweepFolder
    options: SlurmOptions
    at_once: int | None
    code: Path  # The snapshot that the batch step itself runs from.

    def __post_init__(self) -> None:
        if "%" in str(self.folder.root) or "\\" in str(self.folder.root) or not str(self.folder.root).isprintable():
            raise ConfigError(f"SLURM would misread the % or \\ in {self.folder.root}. Name another --folder.")

    def script(self, job_name: str, workers: int, jobs: int) -> str:
        return self._executor(job_name, workers, self.folder.slurm / "batch.json", []).script(min(jobs, _MAX_ARRAY))

    def submit(self, ledger: Ledger, trials: Sequence[tuple[Trial, int]]) -> list[str]:
        """Each trial comes with its workers a node. Those that agree in it share an array. Return the jobs' ids.

        Trials for which the user's limit on queued jobs leaves no room keep no `slurm_job`.
        """
        size, submitted = max(1, min(_MAX_ARRAY, slurm_queue.max_array_size())), list[str]()
        queue = slurm_queue.jobs_named(ledger.job_name)
        if unknown := queue.keys() - {trial.slurm_job for trial in ledger.trials}:
            raise LockstepError(
                f"a submission was cut short, and left jobs that the ledger lacks: {abridge(sorted(unknown))}. "
                "Wait for them or use --cancel, and run the sweep again."
            )
        # An array caps only itself, so under a cap it waits for the sweep's earlier jobs.
        earlier = {job.partition("_")[0] for job in queue} if self.at_once else set()
        for workers, group in itertools.groupby(sorted(trials, key=lambda item: item[1]), lambda item: item[1]):
            left = [trial for trial, _ in group]
            while members := left[:size]:
                try:
                    ids = self._submit(ledger.job_name, workers, members, sorted(earlier))
                except _QueueFull:
                    # An array that waits for the one before it should be as wide as the cap.
                    if len(members) > (smallest := self.at_once if self.at_once and earlier else 1):
                        size = max(smallest, len(members) // 2)
                        continue
                    if submitted or queue or slurm_queue.has_own_jobs():
                        return submitted
                    raise
                for trial, job in zip(members, ids, strict=True):
                    trial.slurm_job, trial.runner, trial.state = job, None, "queued"
                self.folder.write(ledger)
                submitted.append(ids[0].partition("_")[0])
                earlier, left = set(submitted[-1:]) if self.at_once else earlier, left[size:]
        return submitted

    def _submit(self, job_name: str, workers: int, trials: list[Trial], after: list[str]) -> list[str]:
        batch = self.folder.slurm / f"batch-{uuid.uuid4().hex[:8]}.json"
        content = {
            "trials": [
                [str(self.folder.job_spec(trial)), str(self.folder.output(trial)), str(self.folder.run(trial).status)]
                for trial in trials
            ],
            "srun": [*self.options.srun(workers), f"--cpus-per-task={self.options.cpus_per_task(workers)}"],
            "job_name": job_name,
            "max_requeues": self.options.max_requeues,
        }
        write_text(batch, json.dumps(content))
        executor = self._executor(job_name, workers, batch, after)
        typed = self.options.model_dump() | self.options.flags
        names = [*_SITE_VARIABLES, *(name for option, name in _SITE_DEFAULTS.items() if not typed.get(option))]
        settings = {name: os.environ[name] for name in names if name in os.environ}
        before = set(self.folder.slurm.iterdir()) - {batch}
        try:
            with submitit.helpers.clean_env():  # The variables of an allocation around us are not the new job's.
                os.environ.update(settings)
                return [job.job_id for job in executor.map_array(int, range(len(trials)))]
        except FailedJobError as error:
            for path in set(self.folder.slurm.iterdir()) - before:
                if path.suffix in (".pkl", ".json", ".sh"):  # Running jobs write their logs here meanwhile.
                    path.unlink()
            kind = _QueueFull if _SUBMIT_LIMIT.search(str(error)) else ConfigError
            raise kind(f"SLURM refused the job: {' '.join(str(error).split())}\nCheck the slurm.* options.") from None

    def _executor(self, job_name: str, workers: int, batch: Path, after: list[str]) -> _Executor:
        options = self.options
        python = ["env", f"PYTHONPATH={self.code}", sys.executable, "-P"]
        command = shlex.join(["exec", *python, "-m", "framework.sweeps.executors.batch_step", str(batch)])
        # The job's own PYTHONPATH, which its setup lines may have changed, goes on to the trial.
        executor = _Executor(self.folder.slurm, f'{command} "${{PYTHONPATH-}}"')
        waits = [options.dependency, after and "afterany:" + ":".join(after)]
        parameters: dict[str, Any] = {
            "job_name": job_name,
            "nodes": options.nodes,
            "ntasks_per_node": options.tasks_per_node(workers),
            "cpus_per_task": options.cpus_per_task(workers),
            "gpus_per_node": options.gpus_per_node or None,
            "mem": options.memory,
            "dependency": ",".join(filter(None, waits)) or None,  # type: ignore[arg-type]
            "signal_delay_s": options.warning,
            "array_parallelism": self.at_once or _MAX_ARRAY,
            "additional_parameters": {"requeue": True, **options.flags},
            "setup": options.setup or None,
            **options.model_dump(include={"partition", "account", "time", "constraint"}),
        }
        executor.update_parameters(**parameters, use_srun=False, stderr_to_stdout=True, wckey=None)
        return executor
