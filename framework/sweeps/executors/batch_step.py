"""A SLURM job's batch step: it runs the trial with srun, and requeues the job once that has saved."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from framework.distributed.signals import STOP_SIGNALS, handling_stop_signals
from framework.errors import LockstepError
from framework.run_folder.status import now
from framework.sweeps import slurm_queue
from framework.sweeps.executors.trial_main import begin_output, command_for
from framework.utils.files import read_json

# The exit codes of a run that has saved: after a stop signal, or at training.max_minutes.
_SAVED = {128 + number for number in (*STOP_SIGNALS, signal.SIGALRM)}


def run(batch_file: str, python_path: str) -> int:
    batch, env = json.loads(Path(batch_file).read_text()), os.environ
    job = (
        f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
        if "SLURM_ARRAY_JOB_ID" in env
        else env["SLURM_JOB_ID"]
    )
    job_spec, output_path, status = map(Path, batch["trials"][int(env.get("SLURM_ARRAY_TASK_ID", "0"))])
    requeues, limit = int(env.get("SLURM_RESTART_COUNT", "0")), batch["max_requeues"]
    used_up = f"Stopped: slurm.max_requeues ({limit}) is used up. Running the sweep again goes on."
    with begin_output(output_path, f"job {job}, after {requeues} requeues") as output:
        if requeues > limit:  # SLURM's own doing, after a preemption or a lost node.
            print(used_up, file=output)
            return 1
        command, variables = command_for(job_spec, python_path)
        began = now()
        step = subprocess.Popen([*batch["srun"], *command], env=env | variables, stdout=output, stderr=output)
        # srun passes this signal on, whereas it answers SIGTERM by killing the tasks.
        with handling_stop_signals(lambda _: step.send_signal(signal.SIGUSR1)):
            code = step.wait()
            if code in _SAVED and not _has_failed(status, began):
                print(used_up if requeues == limit else _requeue(job, batch["job_name"]), file=output)
    return code if code >= 0 else 128 - code


def _has_failed(status_file: Path, since: str) -> bool:
    """srun gives the highest of its tasks' codes, so one that was told to stop can hide one that failed."""
    status = read_json(status_file)
    return bool(status.get("state") == "failed" and status["updated_at"] >= since)


def _requeue(job: str, name: str) -> str:
    """A job that is no longer RUNNING has been cancelled, or SLURM is requeueing it."""
    try:
        found = slurm_queue.jobs_named(name).get(job)
        if not found or found.state != "RUNNING":
            return "Stopped: SLURM ended its job."
        slurm_queue.call("scontrol", "requeue", job)
    except LockstepError as error:
        return f"Stopped: it could not be requeued: {' '.join(str(error).split())}"
    return "Stopped: its job was requeued."


if __name__ == "__main__":
    sys.exit(run(*sys.argv[1:]))
