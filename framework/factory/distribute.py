"""Putting the train module on a backend, and what then depends on the number of ranks."""

from collections.abc import Collection

from torch import nn

from framework.config.schema import Training
from framework.data.loading.sampler import MicroBatchSplitter
from framework.distributed.across_ranks import AcrossRanks, RankGroup
from framework.distributed.backends.base import Backend, World
from framework.distributed.fixed_order import fixed_order
from framework.distributed.sync_batchnorm import synchronise_batch_norms
from framework.errors import SettingError
from framework.factory.components import Components
from framework.factory.layer_kinds import has_dropout, noise_in
from framework.factory.speedups.speed import use_channels_last, use_fixed_shapes, wants_channels_last
from framework.factory.surgery.meta_init import Materialiser
from framework.factory.surgery.recurrent import adapt_recurrent_layers
from framework.step.train_module import TrainModule
from framework.utils.console import log


def distribute(train_module: TrainModule, backend: Backend, settings: Training, run_type: str) -> nn.Module:
    """Return the module to call for a training pass."""
    _refuse_sharded_layers(train_module.model, backend)
    if settings.orders_sums and backend.orders_sums:
        backend.keep_passes_local()
    if settings.sync_batchnorm and run_type == "train" and backend.world.dp_size > 1:
        synchronise_batch_norms(train_module, backend.all_reduce)
    adapt_recurrent_layers(train_module, backend.world.device, settings.precision)
    fill = Materialiser(train_module, settings.seed) if settings.meta_init else lambda _: None
    channels_last = wants_channels_last(train_module.model, settings)
    convolutions = {module for module in train_module.model.modules() if isinstance(module, nn.Conv2d)}

    def materialise(module: nn.Module) -> None:
        fill(module)
        if channels_last and isinstance(module, nn.Conv2d) and module in convolutions:
            use_channels_last(module, weight_too=backend.keeps_strides)

    use_fixed_shapes(train_module.model, settings)
    return backend.wrap(train_module, materialise)


def _refuse_sharded_layers(model: nn.Module, backend: Backend) -> None:
    """A model declares `calls_vary` if it calls its layers once for each sample, or for each token that it writes."""
    varying = [type(module).__name__ for module in model.modules() if getattr(module, "calls_vary", False)]
    if varying and backend.layer_sharding_key and backend.world.dp_size > 1:
        raise SettingError(
            backend.layer_sharding_key,
            f"makes all workers gather each layer together, and a {varying[0]} calls its layers a different number of "
            "times on each. Use backend=fsdp without shard_modules, ZeRO's stage 2, or backend=ddp.",
        )


def connect_ranks(train_module: TrainModule, backend: Backend, settings: Training, run_type: str) -> None:
    """Once the micro-batches are known: give the losses that work on the whole batch their way to the other ranks."""
    world = backend.world
    splitter = MicroBatchSplitter(settings.known_micro_batch_size, 0, world.dp_size)
    count, largest = splitter.count(settings.batch_size), max(splitter.lengths(settings.batch_size))
    losses = {f"losses.{name}": loss for name, loss in train_module.losses.items() if isinstance(loss, AcrossRanks)}
    synchronises = settings.sync_batchnorm and run_type == "train"
    if run_type == "train":
        _check_fixed_order(backend, settings, losses)
    if fixed_order(settings, backend):
        return  # Its passes hold no collectives.
    if count > world.dp_size and synchronises:
        message = f"needs one micro-batch a rank, and there are {count} for {world.dp_size}."
        raise SettingError("training.sync_batchnorm", f"{message} Set training.micro_batch_size=null.")
    if count > world.dp_size and losses and settings.compiles and run_type == "train":
        message = f"{min(losses)} runs each micro-batch twice, and compiled passes could drop out other units."
        raise SettingError("training.compile", f"{message} Turn it off, or set training.micro_batch_size=null.")
    if world.dp_size > 1:
        for loss in losses.values():
            loss.connect(RankGroup(backend.all_reduce, world.dp_rank, world.dp_size, largest))


def _check_fixed_order(backend: Backend, settings: Training, spanning_losses: Collection[str]) -> None:
    """Refuse what cannot give the same bits at any world size, or say what holds on this backend."""
    if not settings.orders_sums:
        return
    if not backend.orders_sums:
        log.warning(
            f"backend={type(backend).__name__.lower()} adds gradients in an order of its own. On another layout, "
            "this run would see the same samples and rates, but round otherwise. The same bits at any world size "
            "need backend=single or ddp."
        )
        return
    unordered = "For the same bits at one world size only, set training.fixed_order=false."
    by_rank = "makes one micro-batch a rank, so training.deterministic=true could not keep the bits at any world size."
    if settings.sync_batchnorm:
        raise SettingError("training.sync_batchnorm", f"{by_rank} Set training.sync_batchnorm=false. {unordered}")
    if spanning_losses and settings.compiles and (settings.known_micro_batch_size or 0) < settings.batch_size:
        message = f"under training.deterministic=true, {min(spanning_losses)} runs each micro-batch twice, and "
        raise SettingError(
            "training.compile", f"{message}compiled passes could drop out other units. Turn it off. {unordered}"
        )
    if settings.micro_batch_size is None:
        raise SettingError("training.micro_batch_size", f"null {by_rank} Set it to auto or a number. {unordered}")


def warn_of_layout_dependence(
    train_module: TrainModule, components: Components, settings: Training, world: World
) -> None:
    """Warn of the two settings under which a saved config does not fix the micro-batches or their masks."""
    if world.tp_size > 1 and has_dropout(train_module):
        log.warning("The model has dropout. Inside a split layer, its masks depend on backend.tensor_parallel.")
    if world.dp_size == 1 or settings.micro_batch_size is not None:
        return
    kinds = [kind for kind in noise_in(train_module, components) if kind != "BatchNorm" or not settings.sync_batchnorm]
    size = -(-settings.batch_size // world.dp_size)
    remedy = f"Set training.micro_batch_size={size}, in place of null, to get this run's result on any number."
    if settings.sync_batchnorm:
        remedy = "That is because training.sync_batchnorm makes one micro-batch a rank."
    if kinds:
        log.warning(f"The model has {' and '.join(kinds)}, so its result depends on the number of workers. {remedy}")
