"""Running trials side by side from this process, each in a slot of its own."""

import functools
import os
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing

from framework.distributed.signals import acknowledge, handling_stop_signals, pausing_descendants, signal_when_orphaned
from framework.errors import Interrupted
from framework.sweeps import states
from framework.sweeps.executors.claim import Claim
from framework.sweeps.executors.slots import Slot
from framework.sweeps.executors.trial_main import begin_output, command_for
from framework.sweeps.ledger import SweepFolder, Trial, label
from framework.utils.console import log

_POLL_SECONDS = 0.1
Commands = Sequence[tuple[Trial, list[str]]]  # Each trial with the srun command for it, or none.


class Runner:
    def __init__(self, folder: SweepFolder, slots: list[Slot], claim: Claim) -> None:
        self._folder, self._free = folder, list(slots)
        self._running: dict[subprocess.Popen[bytes], tuple[Trial, Slot]] = {}
        self._signal: int | None = None
        self._claim = claim

    def run(self, trials: Commands, more: Callable[[], Commands] = list) -> None:
        """`more` is asked whenever a slot is free, until it gives none. A stop signal lets those that run save."""
        waiting, has_more = deque(trials), True
        with closing(self), handling_stop_signals(self._on_signal), pausing_descendants():
            while self._running or (has_more and not self._signal):
                while has_more and self._free and not self._signal:
                    waiting = waiting or deque(more())
                    if (has_more := bool(waiting)) and not self._signal:
                        self._start(*waiting.popleft(), self._free.pop(0))
                time.sleep(_POLL_SECONDS)
                for process in [process for process in self._running if process.poll() is not None]:
                    self._note_end(process)
                self._claim.renew_if_due()
        if self._signal:
            raise Interrupted(self._signal, "The sweep has stopped; the same command goes on.")

    def close(self) -> None:
        for process, (_, slot) in self._running.items():
            process.send_signal(slot.stop_signal)
        for process in self._running:
            process.wait()
        self._claim.close()

    def _start(self, trial: Trial, srun: list[str], slot: Slot) -> None:
        command, variables = command_for(self._folder.job_spec(trial))
        if slot.nodes:
            # --overlap, since an interactive shell may be a step that holds the allocation's cores.
            command = [*srun, "--overlap", f"--nodelist={','.join(slot.nodes)}", *command]
        # A pod's count of workers is for one job, and not for each trial.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PET_")}
        prepare: Callable[[], None] = functools.partial(_prepare_child, slot)
        with begin_output(self._folder.output(trial), "started") as output:
            process = subprocess.Popen(
                command,
                env=inherited | variables | slot.variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=prepare,
            )
        self._running[process] = trial, slot
        log.info(f"Trial {trial.name} started: {label(trial.values)}".removesuffix(": "))

    def _note_end(self, process: subprocess.Popen[bytes]) -> None:
        trial, slot = self._running.pop(process)
        self._free.append(slot)
        if code := process.returncode:
            with self._folder.output(trial).open("a") as output:
                ending = f"signal {-code}" if code < 0 else f"exit code {code}"
                output.write("Stopped: the sweep was stopped.\n" if self._signal else f"It ended with {ending}.\n")
        with self._folder.editing() as ledger:
            (recorded,) = [item for item in ledger.trials if item.name == trial.name]
            recorded.runner = None
            states.refresh(ledger.model_copy(update={"trials": [recorded]}), self._folder)
        log.info(f"Trial {trial.name} {recorded.state}{f': {recorded.cause}' if recorded.cause else '.'}")

    def _on_signal(self, number: int) -> None:
        insists = self._signal == number == signal.SIGINT
        if not self._signal:
            acknowledge(number, "the running trials save, then stop")
        self._signal = number
        for process, (_, slot) in list(self._running.items()):
            process.send_signal((signal.SIGTERM if slot.nodes else signal.SIGKILL) if insists else slot.stop_signal)


def _prepare_child(slot: Slot) -> None:
    signal_when_orphaned(slot.stop_signal)
    if slot.cores and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, slot.cores)
