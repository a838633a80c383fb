"""A worker from start to end: it finishes, or it stops soon and says which rank failed and why."""

import signal
from collections.abc import Callable
from contextlib import ExitStack, closing

import torch

from framework.config import run_hash
from framework.config.resolved import Config
from framework.config.tree import locating_settings
from framework.distributed.control.address import RendezvousAddress
from framework.distributed.control.coordinator import Coordinator
from framework.distributed.control.server import room_for_connections
from framework.distributed.control.state import Limits
from framework.distributed.signals import acknowledge, handling_stop_signals
from framework.distributed.topology import Topology
from framework.errors import ConfigError, DataError, Failure, Interrupted, LockstepError
from framework.factory.components import Components
from framework.run.deadline import FINISHED_TEARDOWN_SECONDS, Deadline
from framework.run.doctor import diagnose
from framework.run.evaluating import evaluate
from framework.run.job import Job
from framework.run.micro_batches import out_of_memory
from framework.run.range_test import run_range_test
from framework.run.summary import inspect_data
from framework.run.training import TrainingRun
from framework.run_folder.result import Result
from framework.utils.activity import doing
from framework.utils.console import screen_output, show_error
from framework.utils.determinism import explaining_refusals
from framework.utils.devices import is_out_of_memory
from framework.utils.library_warnings import warning_once
from framework.utils.secrets import hiding


def run_worker(
    config: Config,
    components: Components,
    topology: Topology,
    rendezvous: RendezvousAddress | None,
    on_fatal_error: Callable[[Failure], None] = lambda failure: show_error(failure.as_error()),
    tell_launcher: Callable[[float], None] = lambda seconds: None,
) -> Result:
    """Call inside `experiment_scope`. `on_fatal_error` reports a failure that ends the process at once."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        raise ConfigError(
            "A process group already exists. Lockstep makes its own: remove the call to init_process_group."
        )
    settings = config.settings
    timeout = settings.distributed.timeout
    arrival = (rendezvous and rendezvous.arrival_timeout) or timeout
    limits = Limits(settings.distributed.heartbeat_timeout, timeout, arrival, topology.world_size)
    with (
        screen_output(is_main_process=topology.rank == 0 and not config.quiet),
        hiding(config.secret_texts),
        warning_once(on_screen=topology.rank == 0),
        room_for_connections(topology.world_size),
        closing(Deadline(on_fatal_error, tell_launcher)) as deadline,
        closing(Coordinator(topology, limits, rendezvous, _shared_settings(config))) as coordinator,
    ):
        job = Job(config, components, coordinator, ExitStack(), deadline.extend)
        with handling_stop_signals(_SignalHandler(job)), job.teardown:
            if rendezvous:
                coordinator.on_failure(deadline.start)
            try:
                with locating_settings(config.origins), explaining_refusals():
                    result = _work(job)
            except BaseException as error:
                failure = coordinator.fail(error)
                if (
                    topology.world_size == 1
                    and isinstance(error, ConfigError | DataError)
                    and coordinator.update is None
                ):
                    raise
                raise failure.as_error() from error
            coordinator.leave()
            if rendezvous:
                late = f"the run finished, but its teardown took over {FINISHED_TEARDOWN_SECONDS} s."
                deadline.start(
                    Failure.of(LockstepError(late), topology.rank, coordinator.update), FINISHED_TEARDOWN_SECONDS
                )
            return result


@doing("setting up")
def _work(job: Job) -> Result:
    if job.config.diagnoses:
        return diagnose(job)
    if job.config.inspects:
        return inspect_data(job, job.config.inspects)
    try:
        if job.config.range_test:
            return run_range_test(job, *job.config.range_test)
        return TrainingRun(job).run() if job.config.settings.run_type == "train" else evaluate(job)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise out_of_memory(job, error) from error


def _shared_settings(config: Config) -> dict[str, object]:
    """What all ranks must agree on. Any of these can change which barriers and collectives a rank enters."""
    values = run_hash.flatten(config.masked_settings.model_dump(exclude={"launcher", "env", "loggers"}))
    local = ("training.num_workers", "training.worker_start_method")
    shared: dict[str, object] = {key: repr(value) for key, value in values.items() if key not in local}
    shared["env.save_dir"] = config.settings.env.save_dir
    return shared


class _SignalHandler:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._received = False

    def __call__(self, number: int) -> None:
        coordinator = self._job.coordinator
        # A scheduler signals a launcher and its workers, which so get each signal twice; only Ctrl-C is pressed again.
        insists = self._received and number == signal.SIGINT and coordinator.topology.source != "lockstep"
        if not insists and (self._received or coordinator.failure):
            return
        self._received = True
        if insists or not self._job.stops_at_safe_points:
            raise Interrupted(number, "Stopped at once, without saving." if insists else "")
        coordinator.request_pause(number)
        if coordinator.rank == 0:
            acknowledge(number, "saving, then stopping")
