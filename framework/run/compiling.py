"""`training.compile`: whether it pays, and whether it works here. Both are known before the first update."""

from contextlib import ExitStack, closing

import torch
from torch import nn

from framework.config.schema import Training
from framework.data.loading.loaders import Position
from framework.data.loading.transforms import BatchTransforms
from framework.distributed.across_ranks import AcrossRanks
from framework.distributed.backends.base import Backend
from framework.distributed.backends.ddp import DDP
from framework.distributed.backends.single import Single
from framework.errors import SettingError
from framework.factory.datasets import Data
from framework.factory.loaders import build_loader
from framework.factory.speedups.speed import unsafe_part
from framework.run.job import Job
from framework.run_folder.shared_choices import shared_choice
from framework.step.compiling import compiled_layers, is_mostly_repeated_layers, repeated_layers, untimed_reductions
from framework.step.cuda_graphs.inputs import shape_of
from framework.step.train_module import TrainModule
from framework.step.transfer import Transfer, tensors_in, to_device, to_host
from framework.utils.activity import doing
from framework.utils.console import log
from framework.utils.determinism import AttentionInOrder
from framework.utils.process_state import evaluating, restoring_randomness, scratch_buffers

_KEY = "training.compile"
# Compiling saves time for each number that a layer puts out: on an H100, about 10 ps in a transformer and 3 ps in a
# ResNet. These are the numbers in a run at which that equals the time to compile a layer, or a whole model.
_PAYS_FOR_LAYERS, _PAYS_FOR_A_MODEL = 2e12, 3e13
_COMPILER_REPEATS = torch.__version__ >= "2.10"  # An older one always chooses its kernels by timing them.


def arrange_compiling(
    job: Job,
    train_module: TrainModule,
    backend: Backend,
    data: Data,
    transforms: BatchTransforms | None,
    updates: int | None,
) -> None:
    """All ranks call this, once the model is on its device."""
    settings = job.config.settings.training
    wanted: bool | str = settings.compile
    if wanted == "auto":
        wanted = job.coordinator.on_rank_zero(
            "compiling",
            lambda: shared_choice(job.config, _KEY, _what_pays(train_module, backend, data, settings, updates or 0)),
        )
        if wanted == "layers" and not repeated_layers(train_module.model):
            wanted = True  # Another trial of the sweep has chosen, for another model.
    if wanted and any(hasattr(module, "graph_inputs") for module in train_module.model.modules()):
        wanted = "layers"  # Such a model lays its batch out in Python first.
    if wanted == "layers" and not repeated_layers(train_module.model):
        raise SettingError(_KEY, "the model has no list of like layers, as a transformer has. Set it to true or false.")
    with ExitStack() as undo:
        if wanted and settings.deterministic and _COMPILER_REPEATS:
            undo.enter_context(untimed_reductions())
        if wanted in (True, "max-autotune"):
            train_module.compile_training("max-autotune-no-cudagraphs" if wanted == "max-autotune" else None)
            undo.callback(train_module.stop_compiling)
        if wanted == "layers" or (wanted and settings.compile == "auto"):
            log.info("Compiling the model. This takes up to a few minutes.")
            with job.coordinator.no_timeout(), doing("compiling"):
                own = _first_pass(train_module, backend, data, settings, transforms, wanted == "layers", undo)
            problem = next(filter(None, job.coordinator.gather("compiled", own)), None)
            if problem and settings.compile != "auto":
                remedy = "Set it to false; a run that has begun also needs checkpoint.resume=force."
                raise SettingError(_KEY, f"compiling fails here: {problem}\n{remedy}")
            if problem:
                log.warning(f"Going on without compiling: {problem}")
                undo.close()
                wanted = False
        job.teardown.enter_context(undo.pop_all())
    if settings.compile == "auto":
        job.take_choices({_KEY: wanted})


def _what_pays(train_module: TrainModule, backend: Backend, data: Data, settings: Training, updates: int) -> bool | str:
    """Judge by the size of the whole run and not by a clock, so that one command makes one choice at any world size."""
    spans_ranks = settings.sync_batchnorm or any(isinstance(loss, AcrossRanks) for loss in train_module.losses.values())
    if unsafe_part(train_module) or train_module.rule is not None or spans_ranks or not _can_try(backend):
        return False
    if settings.deterministic and not _COMPILER_REPEATS:
        log.info("Going on without compiling, since torch before 2.10 would not give the same bits in each run.")
        return False
    numbers = _outputs_of_a_sample(train_module, data, backend.world.device) * settings.batch_size * updates
    if is_mostly_repeated_layers(train_module.model):
        return "layers" if numbers > _PAYS_FOR_LAYERS else False
    has_one_shape = all("input_ids" not in batch for batch in data.first_batches["train"].values())
    return has_one_shape and numbers > _PAYS_FOR_A_MODEL


def _outputs_of_a_sample(train_module: TrainModule, data: Data, device: torch.device) -> int:
    sizes: list[int] = []

    def count(_: nn.Module, __: object, output: object) -> None:
        sizes.extend(tensor.numel() for tensor in tensors_in(output))

    with ExitStack() as hooks, evaluating(train_module), restoring_randomness():
        for module in train_module.model.modules():
            if next(module.children(), None) is None:
                hooks.enter_context(module.register_forward_hook(count))
        train_module(to_device(next(iter(data.first_batches["train"].values())), device), device.type, 1, scored=False)
    return sum(sizes)


def _can_try(backend: Backend) -> bool:
    """Other backends keep the gradients, or have collectives inside a pass."""
    return isinstance(backend, Single | DDP)


def _first_pass(
    train_module: TrainModule,
    backend: Backend,
    data: Data,
    settings: Training,
    transforms: BatchTransforms | None,
    by_layers: bool,
    undo: ExitStack,
) -> str | None:
    """Compile on the run's first micro-batch, wherever the run goes on from, and leave no trace. Return a failure."""
    device, here = backend.world.device, settings.model_copy(update={"num_workers": 0})
    loader = build_loader(data.readers["train"], here, backend, training=True, transforms=transforms)
    with closing(loader.local_batches(Position(), 1)) as local_batches:
        first = next(local_batches).micro_batches[0]
    if settings.orders_sums and backend.orders_sums:  # Kernels are tuned for the first shape, and must be everyone's.
        first = backend.share(first._replace(batch=to_host(first.batch)), 0)
    (batch,) = Transfer(device)([first])
    if by_layers:
        undo.enter_context(compiled_layers(repeated_layers(train_module.model), repr(shape_of(batch))))
    if not _can_try(backend) or train_module.rule is not None:
        return None
    try:
        with scratch_buffers(train_module), restoring_randomness():
            scales = dict.fromkeys(train_module.loss_weights, 1.0)
            loss, _ = train_module(batch, device.type, len(first.indices), scales)
            # Not backward(), which DDP would take for an update's.
            with AttentionInOrder(device, settings.deterministic, by_layers).backward_of(loss):
                torch.autograd.grad(
                    loss, [own for own in train_module.parameters() if own.requires_grad], allow_unused=True
                )
    except Exception as error:  # If the fault is not the compiler's, the first update raises it again.
        cause = getattr(error, "inner_exception", error)  # Torch wraps the compiler's own.
        return f"{type(cause).__name__}: {str(cause).strip()}".splitlines()[0][:200]
    return None
