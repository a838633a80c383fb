"""Whether a run's ranks can rescue its last update, and when they do."""

from framework.checkpoint.manager import Checkpointer
from framework.errors import Failure, SettingError
from framework.run.deadline import TEARDOWN_SECONDS
from framework.run.job import Job
from framework.step.runner import StepRunner
from framework.training.rescue import Phases, Rescue
from framework.training.state import TrainingState
from framework.utils.console import EVERY_RANK, log


def arrange_rescue(job: Job, state: TrainingState, step: StepRunner, checkpointer: Checkpointer) -> Phases:
    """Call this last of a run's parts, so that it is the first to be torn down, while the state is still there."""
    settings, coordinator, backend = job.config.settings, job.coordinator, step.backend
    wanted, name = settings.checkpoint.rescue, type(backend).__name__.lower()
    if coordinator.world_size == 1 or wanted is False:
        return Phases()
    if wanted is True and not backend.loss_tally_size:
        raise SettingError("checkpoint.rescue", f"needs backend=ddp or horovod, and not {name}. Set it to auto.")
    is_tried = backend.world.device.type == "cpu" or getattr(backend, "transport", None) == "gloo"
    if not backend.loss_tally_size or (wanted == "auto" and not is_tried):
        reason = "over NCCL, it needs checkpoint.rescue=true" if backend.loss_tally_size else f"{name} has no rescue"

        def explain(failure: Failure) -> None:
            if failure.kind == "lost" and coordinator.rank == int(failure.rank == 0):
                message = f"The last update is not saved: {reason}. The run goes on from the newest checkpoint."
                log.warning(message, extra=EVERY_RANK)

        coordinator.on_failure(explain)
        return Phases()
    rescue = Rescue(state, step, checkpointer, job.config.folder, settings.training.log_interval)

    def wait_for_the_pass(failure: Failure) -> None:
        if rescue.is_due(failure):
            job.allow(failure, TEARDOWN_SECONDS + min(2 * rescue.update_seconds, settings.checkpoint.rescue_seconds))

    def save() -> None:
        if (failure := coordinator.failure) and rescue.is_due(failure):
            job.allow(failure, settings.checkpoint.rescue_seconds)
            rescue.save(failure)
            job.allow(failure, TEARDOWN_SECONDS)

    coordinator.on_failure(wait_for_the_pass)
    job.teardown.callback(save)
    return rescue
