"""`training.micro_batch_size: auto`. All ranks call these together, and come to one size.

A trial measures a small micro-batch, and goes on to a larger one only as far as that measure shows to be safe. So
it does not rely on running out of memory, which kills a process on a CPU and cannot be undone in a sharded pass.
"""

import functools
import math
import shlex
from collections.abc import Callable, Sequence

from framework.config.schema import Training
from framework.data.loading.sampler import MicroBatchSplitter
from framework.distributed.across_ranks import AcrossRanks
from framework.distributed.backends.base import World
from framework.errors import SettingError
from framework.factory.layer_kinds import has_batch_norm, noise_in
from framework.factory.loaders import largest_batch, short_batches
from framework.factory.memory_budget import Budget, can_measure, memory_budget
from framework.factory.trial_passes import TrialPasses
from framework.run.job import Job
from framework.run_folder.resume import binding_record
from framework.step.train_module import TrainModule
from framework.utils.activity import doing
from framework.utils.console import log

KEY = "training.micro_batch_size"
_NEED = "micro_batch_bytes"
# Under deterministic=true the world size may not count, so a batch is cut for this many workers. BatchNorm keeps
# at least as many samples.
_DETERMINISTIC_PIECES = 8
_MOST_GROWTH = 8  # From one trial to the next, since a loss that compares samples grows faster than their number.
_QUICK_BYTES = 2**26  # On a CPU, a larger pass would delay the start, and is not tried if it plainly fits.
_ONE_SAMPLE_REMEDY = (
    "Use activation checkpointing (activation_checkpointing=true under model or backend), LoRA (model.lora=true), "
    "several GPUs with backend=fsdp, or shorter samples."
)


def settle_whole_batches(job: Job, train_module: TrainModule) -> None:
    """Settle one micro-batch a rank where a setting needs that. Call it before the backend wraps the model."""
    settings = job.config.settings.training
    spans_ranks = any(isinstance(loss, AcrossRanks) for loss in train_module.losses.values())
    if settings.sync_batchnorm or (settings.compiles and spans_ranks):
        job.settle(KEY, lambda: None)


@doing("finding the micro-batch size")
def settle_micro_batches(job: Job, trial: TrialPasses, splits: Sequence[str]) -> Training:
    """Return the settings with the size to use. One that Lockstep chose at an earlier start is checked again."""
    job.runs_passes = True
    settings, root, world = job.config.settings.training, trial.root, trial.backend.world
    trains, earlier = job.config.settings.run_type == "train", settings.known_micro_batch_size
    if settings.micro_batch_size is None or (needed := _recorded_need(job, earlier) if earlier else math.inf) is None:
        return settings
    is_exact = settings.orders_sums
    samples = largest_batch(trial.data.readers["train"], settings) if trains else settings.batch_size
    wanted = _without_memory(job, root, world, is_exact, samples)
    share = settings.batch_size if is_exact else wanted  # The most that one worker could take at once.
    if world.device.type == "cpu":  # A few long samples keep it busy, and more only take memory.
        wanted = min(wanted, getattr(root.rule, "cpu_micro_batch_size", wanted))
    sizes = _even_cuts(wanted, by_halves=is_exact)
    if trains and has_batch_norm(root) and (earlier or not can_measure(world) or not trial.takes_lone_samples()):
        batches = [settings.batch_size, *short_batches(trial.data.readers["train"], settings)]
        sizes = _without_lone_samples(sizes, batches)
    size = earlier or sizes[-1]
    if can_measure(world) and splits:
        budget = memory_budget(job.components, root, trial.backend, settings, trains)
        may_change = not is_exact and (not trains or (KEY in job.config.settled and not noise_in(root, job.components)))
        # Most runs continue where they began, and then read no sample for a trial.
        if not trains or needed > budget.planned or (may_change and size > sizes[-1]):
            trial.find_longest(splits, trains)
            size = _tried_size(job, trial, budget, sizes, may_change)
        if trains and not earlier and size < samples:
            size = _kept_for_comparisons(trial, budget, size, share, samples)
        if is_exact and trains and not earlier and size < sizes[-1] and budget.depends_on_layout:
            problem = "under training.deterministic=true, auto cannot go by memory that the workers share."
            raise SettingError(KEY, f"{problem} Here {size} fits: set {KEY}={size}.")
    if trains and not earlier and size < min(samples, share) and has_batch_norm(root):
        log.info(f"BatchNorm normalises over micro-batches of {size}, not the batch of {samples}. {KEY} changes that.")
    if is_exact and samples < settings.batch_size and world.dp_size > 1:
        log.info(f"Workers may idle, since a batch has only {samples} samples. Set training.batch_size={samples}.")
    if size != earlier and (trains or not earlier):
        one_a_rank = not is_exact and size >= wanted  # Sorted by length, the first rank would get all the long ones.
        unsorted = {"training.sort_by_length": False} if one_a_rank and settings.sort_by_length == "auto" else {}
        job.take_choices({KEY: size, **unsorted})
    return job.config.settings.training.model_copy(update={"micro_batch_size": size})


def report_idle_ranks(job: Job, world: World, continues: bool) -> None:
    settings = job.config.settings.training
    count = MicroBatchSplitter(settings.known_micro_batch_size, 0, world.dp_size).count(settings.batch_size)
    size = settings.batch_size // world.dp_size
    # Where even micro-batches leave a rank over, smaller ones would make no update shorter.
    is_wasteful = not size or (settings.known_micro_batch_size or 0) > math.ceil(settings.batch_size / world.dp_size)
    if count >= world.dp_size or not (continues or is_wasteful):
        return
    if not size:
        remedy = f"Start fewer workers, or a run with a training.batch_size of at least {world.dp_size}."
    else:
        size = size if settings.batch_size % world.dp_size == 0 or not is_wasteful else size + 1
        remedy = _how_to_change(job, size) if continues else f"To use them, set {KEY}={size}."
    idle, pieces = (world.dp_size - count) * world.tp_size, "micro-batch" if count == 1 else "micro-batches"
    say = log.warning if continues else log.info
    say(f"{idle} of {world.size} workers will idle, since an update has {count} {pieces}. {remedy}")


def out_of_memory(job: Job, error: BaseException) -> SettingError:
    """For an allocation that has failed in the course of a run."""
    settings = job.config.settings.training
    size = settings.known_micro_batch_size or math.ceil(settings.batch_size / job.coordinator.world_size)
    size, cause = min(size, settings.batch_size), ". ".join(str(error).split(". ")[:2]).rstrip(".")
    if not job.runs_passes:
        problem = f"rank {job.coordinator.rank} ran out of memory before any pass: {cause:.200}."
        remedy = "No batch size helps. Shard a large model with backend=fsdp and training.meta_init=true"
        return SettingError("model", f"{problem}\n{remedy}, or load less data at once.")
    problem = f"rank {job.coordinator.rank} ran out of memory, with micro-batches of {size}: {cause:.200}."
    if size == 1:
        remedy = f"Not even one sample fits. {_ONE_SAMPLE_REMEDY}"
    elif job.config.settings.run_type == "train" and binding_record(job.config):
        remedy = _how_to_change(job, size // 2)
    else:
        remedy = f"Set {KEY}={size // 2}; each update keeps its {settings.batch_size} samples."
    return SettingError(KEY, f"{problem}\n{remedy}")


def describe_need(job: Job, trial: TrialPasses) -> dict[str, list[float]]:
    """For the record of this start: the size, and the bytes that a pass takes at most."""
    size = job.config.settings.training.known_micro_batch_size or 0
    bounds = [peak * max(1, size / tried) for tried, peak in trial.peaks.items() if 0 < peak < math.inf]
    return {_NEED: [size, math.ceil(min(bounds))]} if bounds else {}


def _recorded_need(job: Job, size: int) -> float | None:
    """The bytes of a pass, as an earlier start found them. None for a size that the user set, which is never tried."""

    def read() -> str | None:
        record = binding_record(job.config)
        if record.get("filled", {}).get(KEY) != size:
            return None
        needs = dict(start[_NEED] for start in record["starts"] if _NEED in start)
        return str(needs.get(size, math.inf))  # JSON has no infinity.

    need = job.coordinator.on_rank_zero("recorded micro-batch size", read)
    return None if need is None else float(need)


def _tried_size(job: Job, trial: TrialPasses, budget: Budget, sizes: list[int], may_change: bool) -> int:
    """`may_change` says that nothing known speaks against another size than an earlier start's."""
    settings, world = job.config.settings.training, trial.backend.world
    # An update's samples are all held at once, and those of the next may have arrived.
    held = 2 * math.ceil(settings.batch_size / world.dp_size) * max(case.nbytes for case in trial.cases)
    planned = budget.planned - min(held, budget.planned / 2)
    peak = functools.partial(trial.peak, limit=budget.most)
    quick = _QUICK_BYTES if world.device.type == "cpu" else math.inf

    def choose() -> int:
        # With no room for headroom, it takes the largest that needs hardly more than the smallest.
        fitting = _largest_fitting(sizes, peak, planned, quick)
        fitting = fitting or _largest_fitting(sizes, peak, min(1.1 * peak(sizes[0]), budget.most), quick)
        if not fitting:
            raise _too_large(sizes[0], budget)
        return fitting

    earlier, backend = settings.known_micro_batch_size, trial.backend
    # ZeRO shards gradients and weights only once training begins, so a trial cannot show that nothing fits.
    shards_later = job.config.settings.run_type == "train" and backend.shards_optimizer and not backend.shards_state
    if shards_later and peak(sizes[0]) > budget.most:
        log.info(f"The model does not fit before it is sharded, so auto cannot measure it. A larger {KEY} may fit.")
        return earlier or sizes[0]
    if not earlier:
        return choose()
    steps = [own for own in _even_cuts(earlier, by_halves=True) if own >= min(sizes[0], earlier)]
    if _largest_fitting(steps, peak, budget.most, quick) == earlier or peak(earlier) <= budget.most:
        leaves_ranks_idle = earlier > sizes[-1]
        return choose() if leaves_ranks_idle and may_change and trial.treats_samples_apart() else earlier
    if job.config.settings.run_type != "train" or (may_change and trial.treats_samples_apart()):
        return choose()
    problem = f"the run began with micro-batches of {earlier}, which do not fit in the memory here."
    raise SettingError(KEY, f"{problem}\n{_how_to_change(job, choose())}")


def _kept_for_comparisons(trial: TrialPasses, budget: Budget, size: int, share: int, samples: int) -> int:
    """Return a worker's whole `share` in place of `size`, if a loss compares the samples with each other."""
    # A sharded pass that runs out of memory ends the job, and the check runs four samples.
    is_tight = trial.backend.shards_state and size == 1
    if is_tight or not (names := trial.comparing_losses(budget.most)):
        return size
    cause = f"losses.{names[0]} changes when a batch is cut, as one does that compares samples or returns a mean"
    if size < share and trial.peak(share, budget.most) > budget.most:
        problem = f"{cause}, and {min(share, samples)} samples do not fit in memory at once."
        remedy = f"To take the loss over micro-batches of {size}, set {KEY}={size}."
        raise SettingError(KEY, f"{problem}\n{remedy} Or save memory. {_ONE_SAMPLE_REMEDY}")
    if (size := max(size, share)) < samples:
        log.warning(f"{cause}. It sees each worker's {size} samples alone. For all {samples}, set {KEY}={samples}.")
    else:
        log.info(f"{cause}, so one worker runs each batch whole.")
    return size


def _without_memory(job: Job, root: TrainModule, world: World, is_exact: bool, samples: int) -> int:
    """The size if memory were no limit. `samples` is the most that a batch really has."""
    batch_size = job.config.settings.training.batch_size
    if is_exact:
        least = min(batch_size, _DETERMINISTIC_PIECES) if has_batch_norm(root) else 1
        return max(least, math.ceil(batch_size / _DETERMINISTIC_PIECES))
    launcher = job.components["launcher"]
    workers = (launcher.ask("most_nodes") or 0) * job.coordinator.topology.local_size or launcher.ask("most_workers")
    shares = max(world.dp_size, (workers or 0) // world.tp_size)
    return math.ceil(samples / shares) if shares > 1 else batch_size


def _even_cuts(size: int, by_halves: bool) -> list[int]:
    """Return the sizes that cut a batch evenly, rising. Any other needs as many passes as the next smaller one."""
    if by_halves:
        return sorted({math.ceil(size / 2**power) for power in range(size.bit_length() + 1)})
    few = range(1, math.isqrt(size) + 2)  # Either the pieces or their samples are that few.
    pieces = {*few, *(math.ceil(size / samples) for samples in few)}
    return sorted({math.ceil(size / count) for count in pieces})


def _without_lone_samples(sizes: list[int], batches: list[int]) -> list[int]:
    """BatchNorm may fail on a micro-batch of one. Each size that leaves one gives way to the next that does not."""

    def next_without(size: int) -> int:
        larger = range(max(size, 2), batches[0] + 1)
        return next((own for own in larger if all(rest == 1 or rest % own != 1 for rest in batches)), size)

    return sorted(set(map(next_without, sizes)))


def _largest_fitting(sizes: list[int], peak: Callable[[int], float], budget: float, quick: float) -> int | None:
    """It tries a size that is expected to fit, or else the next above its first, to learn how the memory grows."""
    fitting: list[int] = []
    size = next((own for own in sizes if own > 1), 1)  # Many models cannot take one sample.
    while True:
        if peak(size) <= budget:
            fitting.append(size)
        elif not (sizes := [own for own in sizes if own < size]):
            return None
        if not fitting:
            size = sizes[-1]
            continue
        before, best = [0, *fitting][-2:]
        reach = best * budget / max(peak(best), 1)  # If all of the memory grew with the samples.
        if best == size < sizes[-1] <= reach / 4:  # The largest plainly fits.
            if peak(best) * sizes[-1] / best > quick:
                return sizes[-1]
            size = sizes[-1]
            continue
        if before:  # Gradients do not grow, and may be most of it.
            growth = max(peak(best) - peak(before), 1) / (best - before)
            reach = max(reach, min(2 * best, best + (budget - peak(best)) / growth))
        elif peak(best) > budget / 2 and (following := [own for own in sizes if best < own <= 2 * best]):
            reach = max(reach, following[0])
        if not (larger := [own for own in sizes if best < own <= min(reach, _MOST_GROWTH * best)]):
            return best
        size = larger[-1] if best == size else larger[len(larger) // 2]


def _too_large(size: int, budget: Budget) -> SettingError:
    what = "one sample does" if size == 1 else f"{size} samples, the fewest that BatchNorm can take here, do"
    if budget.most <= 0:
        room = f"The optimizer's state alone needs {-budget.most / 2**20:,.0f} MB more than a worker has."
    else:
        room = f"Beside the weights and the optimizer's state, a worker has {budget.most / 2**20:,.0f} MB."
    regardless = f"If there is more room than Lockstep can see, such as swap space, set {KEY}={size}."
    return SettingError(KEY, f"{what} not fit in memory. {room}\n{_ONE_SAMPLE_REMEDY}\n{regardless}")


def _how_to_change(job: Job, size: int) -> str:
    return (
        f"To go on with micro-batches of {size}, which changes dropout's masks and BatchNorm's batches: "
        f"train config={shlex.quote(str(job.config.folder.root))} {KEY}={size} checkpoint.resume=force"
    )
