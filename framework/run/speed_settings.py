"""What `auto` becomes in the settings that trade rounding or dropout's masks for speed. All ranks call these."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from framework.config.default_arguments import components_in
from framework.contracts import Batch, declares, implements
from framework.data.loading.batches import SampleReader
from framework.data.loading.inspection import single_samples
from framework.data.loading.streams import is_stream
from framework.distributed.backends.base import World
from framework.distributed.backends.xla import XLA
from framework.factory.datasets import Data
from framework.factory.speedups.padding import gains_from_sorting, has_lengths
from framework.factory.speedups.speed import unsafe_part
from framework.run.job import Job
from framework.step.train_module import TrainModule
from framework.step.transfer import to_device
from framework.utils import devices
from framework.utils.console import log
from framework.utils.determinism import use_deterministic_kernels
from framework.utils.process_state import evaluating, restoring_randomness

# Lengths of text. Each is a shape to record, and a micro-batch is padded to the next.
_BUCKETS = [16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096]
_TRAIN_BASE_WEIGHTS = ("modules_to_save", "trainable_token_indices", "bias")  # These are keys of `model.lora`.
_SHARE_FOR_A_TRIAL = 0.25  # This is a share of the device's memory.
_INSPECTED_SAMPLES = 32
_MOST_ROUNDING = 0.03  # This is a share of a number's deviation. Standardised numbers lose a twentieth of that.


def settle_for_device(job: Job, world: World) -> None:
    """Settle and apply what depends on the device, before the data and the model are built."""
    job.settle_all(lambda: _choices(job, world.device))
    settings = job.config.settings.training
    if settings.precision != "auto":
        devices.check_precision(world.device, settings.precision)
    # Torch starts with `convolutions`, and only a GPU has that to turn off.
    if settings.tf32 is True or (settings.tf32 is False and world.device.type == "cuda"):
        devices.allow_tf32(settings.tf32 is True, job.teardown)
    devices.avoid_cudnn_attention(job.teardown)
    use_deterministic_kernels(settings.deterministic, job.teardown)
    if settings.cpu_threads != "auto":
        torch.set_num_threads(settings.cpu_threads)
        if settings.cpu_threads > world.placement.cores:
            log.warning(
                f"training.cpu_threads is {settings.cpu_threads}, and a worker's share of the cores is "
                f"{world.placement.cores}. The run keeps that number, which decides how it rounds, and may be slow."
            )


def settle_precision(job: Job, train_module: TrainModule, data: Data, world: World) -> None:
    """Code of the user's own gets bf16 once it has run a sample in it. torch.nn.BCELoss, for one, refuses to."""
    precision = job.settle("training.precision", lambda: _tried_precision(train_module, data, world.device))
    train_module.dtype = devices.PRECISIONS[precision]


def settle_sorting(job: Job, train_module: TrainModule, data: Data) -> None:
    reader, settings = data.readers["train"], job.config.settings.training
    if settings.sort_by_length is True and not has_lengths(reader) and (is_stream(reader.dataset) or data.may_reorder):
        log.warning("training.sort_by_length does nothing here. It needs a dataset with indices and `lengths`.")
    mixes_samples = bool(job.components.group("batch_transforms")) or unsafe_part(train_module) is not None
    job.settle(
        "training.sort_by_length", lambda: gains_from_sorting(reader, train_module.model, settings, mixes_samples)
    )


def _choices(job: Job, device: torch.device) -> dict[str, Any]:
    """Choose the keys that need neither the data nor the model. The others are settled later."""
    settings, on_cuda, has_bf16 = job.config.settings.training, device.type == "cuda", devices.has_native_bf16(device)
    fixed = settings.fixed_shapes
    if fixed == "auto":
        fixed = on_cuda or settings.compiles or job.components["backend"].target is XLA
    choices: dict[str, Any] = {"training.tf32": has_bf16, "training.fixed_shapes": fixed}
    if settings.orders_sums:  # No other number suits every world size, and the same command must repeat at each.
        choices["training.cpu_threads"] = 1
    if not on_cuda or job.config.settings.run_type != "train":
        choices["training.compile"] = False
    is_open = settings.micro_batch_size == "auto" and job.config.settings.run_type == "train"
    if not is_open and (settings.known_micro_batch_size or settings.batch_size) >= settings.batch_size:
        choices["training.sort_by_length"] = False
    if not has_bf16 or _is_all_shipped(job):
        choices["training.precision"] = "bf16" if has_bf16 else "fp32"
    precision = choices.get("training.precision") if settings.precision == "auto" else settings.precision
    return choices | _arguments(job, device, fixed, precision)


def _is_all_shipped(job: Job) -> bool:
    values = job.config.settings.model_dump(include={"model", "losses", "update_rule"})
    return all(str(spec["_target_"]).startswith("framework.") for _, spec in components_in(values))


def _arguments(job: Job, device: torch.device, fixed_shapes: bool, precision: str | None) -> dict[str, Any]:
    """Choose the arguments of text processors, text encoders and language models, anywhere in the config."""
    lora = job.components.lora
    is_base_frozen = lora is not None and all(lora.get(name) in (None, "none") for name in _TRAIN_BASE_WEIGHTS)
    may_pack = device.type == "cpu" and not fixed_shapes  # Any other device would be asked for the lengths.
    parts = {part.key: part for part in job.components["model"].with_nested()}

    def held_in(owner: str) -> str:
        has_base = arguments.get(f"{owner}.name") and arguments.get(f"{owner}.pretrained", True)  # Or it is trained.
        return "bfloat16" if has_base and is_base_frozen and precision == "bf16" else "float32"

    rules: dict[tuple[str, str], Callable[[str], Any]] = {
        ("dataset", "buckets"): lambda _: _BUCKETS if fixed_shapes else None,
        ("model", "packed"): lambda owner: may_pack and bool(parts[owner].ask("can_pack")),
        ("model", "dtype"): held_in,
    }
    arguments, found = job.config.values_by_key(), {}
    for key, value in arguments.items():
        owner, _, name = key.rpartition(".")
        rule = rules.get((key.partition(".")[0], name))
        if rule and value == "auto" and str(arguments.get(f"{owner}._target_")).startswith("framework."):
            found[key] = rule(owner)
    return found


def _tried_precision(train_module: TrainModule, data: Data, device: torch.device) -> str:
    parameters = list(train_module.parameters())
    is_large = sum(own.nbytes for own in parameters) > _SHARE_FOR_A_TRIAL * devices.memory(device)
    if is_large or any(own.is_meta for own in parameters):
        return "bf16"
    if implements(train_module.rule, "forward") and not declares(train_module.rule, "runs_in_bf16"):
        log.info("Computing in fp32, since an update rule's forward() cannot be tried in bf16 before the first update.")
        return "fp32"
    split, batches = next(iter(data.first_batches.items()))
    for task, batch in batches.items():
        if name := _entry_lost_to_rounding(data.readers[split], task, batch):
            log.info(f"Computing in fp32, since bf16 would round away small differences in the samples' {name}.")
            return "fp32"
    devices.place(train_module, device)
    batch = next(iter(batches.values()))

    def failure(precision: str, scored: bool) -> str | None:
        train_module.dtype = devices.PRECISIONS[precision]
        try:
            with evaluating(train_module), restoring_randomness():
                train_module(to_device(batch, device), device.type, 1, scored=scored)
        except Exception as error:
            return str(error).strip().partition("\n")[0]
        return None

    try:
        for scored in (True, False):  # A loss may need no targets, or lack them in this split.
            if (problem := failure("bf16", scored)) is None:
                break
            if not failure("fp32", scored):
                log.warning(f"Going on without bf16, in which the model or a loss fails: {problem:.200}")
                return "fp32"
    finally:
        devices.place(train_module, devices.CPU)
    return "bf16"  # If both precisions fail, the run says so when it gets there.


def _entry_lost_to_rounding(reader: SampleReader, task: str | None, first: Batch) -> str | None:
    """An input or target with numbers such as years or latitudes. In bf16, the year after 2000 is 2008."""
    names = [
        name
        for name, value in first.items()
        if isinstance(value, Tensor) and value.is_floating_point() and value.dim() <= 2 and not value.is_sparse
    ]
    with restoring_randomness():
        samples = list(single_samples(reader, task, _INSPECTED_SAMPLES)) if names else []
    for name in names:
        alike = [own[name] for own in samples if getattr(own.get(name), "shape", None) == first[name].shape]
        if len(alike) > 1:
            values = torch.cat(alike).cpu().double()
            rounding = (values - values.bfloat16()).square().mean(0).sqrt()
            if ((rounding > _MOST_ROUNDING * values.std(0)) & (values != values[0]).any(0)).any():
                return f"entry {name!r}"
    return None
