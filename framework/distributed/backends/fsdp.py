"""Parameters, gradients and optimizer state sharded over the ranks, with FSDP2."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch.distributed as dist
from pydantic import PositiveInt
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from framework.config.run_hash import flatten
from framework.config.schema import Training
from framework.distributed.backends.base import Materialise, UnsupportedSettings, World
from framework.distributed.backends.process_group import NO_TIMEOUT, ProcessGroupBackend, Transport
from framework.distributed.backends.support.guards import CallOrder, UsedParameters
from framework.distributed.backends.support.tensor_plan import STYLES, TensorPlan
from framework.distributed.mesh import Meshes, build_meshes, check_layout
from framework.errors import ConfigError, abridge, suggest
from framework.utils.console import log
from framework.utils.process_state import RandomState, restoring_randomness, scratch_buffers


class FSDP(ProcessGroupBackend):
    """Shards the parameters, gradients and optimizer state over the ranks, with `fully_shard`.

    Args:
        shard_modules: The modules that are gathered only while they run, by class name or pattern. The rest is gathered
            for a whole pass.
        activation_checkpointing: Whether those modules are computed again in the backward pass, to save memory.
        transport: The library that carries tensors between ranks. `auto` takes NCCL on GPUs and gloo on CPUs.
        tensor_parallel: The number of ranks that split each layer between them.
        tensor_plan: How each layer is split, such as `{blocks.*.up: colwise}`. By default it is a transformers model's
            own plan.
        replicas: The number of copies of the model. Each is sharded over its own ranks.
    """

    shards_state = shards_passes = shards_optimizer = True
    keeps_strides = holds_quantized = False
    _used: UsedParameters | None = None
    _meshes: Meshes | None = None
    _plan: TensorPlan | None = None

    def __init__(
        self,
        shard_modules: Sequence[str] = (),
        activation_checkpointing: bool = False,
        transport: Transport = "auto",
        tensor_parallel: PositiveInt = 1,
        tensor_plan: dict[str, Any] | None = None,
        replicas: PositiveInt = 1,
    ) -> None:
        super().__init__(transport)
        if activation_checkpointing and not shard_modules:
            raise ValueError("activation_checkpointing applies to shard_modules, which is empty.")
        self._patterns, self._recomputes = shard_modules, activation_checkpointing
        self.layer_sharding_key = "backend.shard_modules" if shard_modules else None
        self._tensor_parallel, self._given_plan, self._replicas = tensor_parallel, flatten(tensor_plan or {}), replicas
        for pattern, style in self._given_plan.items():
            if style not in STYLES:
                raise ValueError(f"tensor_plan.{pattern}: there is no style '{style}'. {suggest(str(style), STYLES)}")

    def unsupported_settings(self, training: Training, targets: Mapping[str, Any]) -> UnsupportedSettings:
        if self._tensor_parallel > 1 and training.precision == "fp16":
            yield "training.precision", "the loss scaler of fp16 does not go with backend.tensor_parallel. Use bf16."

    def check_world_size(self, size: int) -> None:
        check_layout(size, self._replicas, self._tensor_parallel)

    def setup(self, world: World) -> None:
        self.check_world_size(world.size)
        super().setup(replace(world, tp_size=self._tensor_parallel))
        self.saving_group = dist.new_group(backend="gloo", timeout=NO_TIMEOUT)

    def _make_groups(self) -> None:
        self._meshes = build_meshes(self.world.device.type, self._replicas, self._tensor_parallel, NO_TIMEOUT)
        self._group = self._meshes.data_group

    def keep_passes_local(self) -> bool:
        return False

    def wrap(self, train_module: nn.Module, materialise: Materialise) -> nn.Module:
        self._train_module = train_module
        _refuse_gradient_hooks(train_module)
        units = self._units(train_module)
        assert self._meshes
        mesh, split = self._meshes.data, self._meshes.tensor
        plan = self._plan = TensorPlan(train_module.get_submodule("model"), self._given_plan, split) if split else None
        self._model_check = plan.check if plan else None
        visited: set[nn.Module] = set()

        def shard(module: nn.Module) -> None:
            """A unit is sharded as soon as it has values, so no rank ever holds the whole model."""
            visited.add(module)
            materialise(module)
            if isinstance(module, nn.RNNBase):
                # On CUDA it would move the gathered weights into cuDNN's buffer, which FSDP never fills again.
                module.flatten_parameters = _leave_in_place  # type: ignore[method-assign]
            for parameter in module.parameters(recurse=False):
                if not parameter.is_contiguous():
                    parameter.data = parameter.data.contiguous()
            if plan:
                plan.apply(module)
            for child in module.children():
                if child not in visited:
                    shard(child)
            if module in units and self._recomputes:
                _recompute_in_backward(module)
            if module in units or module is train_module:
                sharded = fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=_kept_whole(module))
                # Losses come already divided by their count, so gradients are summed.
                sharded.set_gradient_divide_factor(1.0)
                sharded.set_force_sum_reduction_for_comms(True)

        shard(train_module)
        whole = _kept_whole(train_module)
        self._summed_at_once = [parameter for parameter in train_module.parameters() if parameter in whole]
        for parameter in self._summed_at_once:
            parameter.data = parameter.data.to(self.world.device)
        if hasattr(train_module, "set_reduce_scatter_unused_params"):  # Not in torch 2.9.
            train_module.set_reduce_scatter_unused_params(True)  # type: ignore[operator]
        self._call_order = CallOrder(self.world.coordinator, "drop from backend.shard_modules what some passes skip")
        self._call_order.watch(train_module, units)
        self._used = UsedParameters(train_module, units)
        return train_module

    def begin_phase(self, phase: str) -> None:
        super().begin_phase(phase)
        self._call_order.begin_phase(phase)

    def abandon_pass(self) -> bool:
        assert self._used
        if not (reset := getattr(self._train_module, "reset_iter_state", None)):  # Not in torch 2.9.
            return False
        reset()
        self._used.forget()
        return True

    def finish_backward(self) -> None:
        assert self._used
        self._used.drop_unused_gradients(self.on_any_rank)
        super().finish_backward()
        if self._plan and self._train_module is not None:
            self._plan.finish_backward(self._train_module)

    def teardown(self, failed: bool) -> None:
        # DTensor's caches keep the mesh for good, and newer meshes keep their group, with its sockets. There is no
        # public way to let go of it, so this does nothing where the attribute is absent.
        getattr(self._meshes and self._meshes.whole, "_pg_registry", {}).clear()
        self._used = self._meshes = self._plan = self._model_check = self.saving_group = None
        super().teardown(failed)

    def _units(self, train_module: nn.Module) -> dict[nn.Module, str]:
        """The modules to shard one by one, with their names."""
        of_rule = {name: module for name, module in train_module.named_modules() if name.startswith("rule.")}
        modules = of_rule | dict(train_module.get_submodule("model").named_modules())
        units: dict[nn.Module, str] = {}
        for pattern in self._patterns:
            found = {module: name for name, module in modules.items() if _matches(pattern, name, module)}
            if not found:
                names = {*modules, *(type(module).__name__ for module in modules.values())} - {""}
                raise ConfigError(f"backend.shard_modules: no module matches '{pattern}'. {suggest(pattern, names)}")
            if any(isinstance(module, nn.ModuleList | nn.ModuleDict) for module in found):
                raise ConfigError(f"backend.shard_modules: '{pattern}' is never called itself. Use '{pattern}.*'.")
            units |= found
        # A gradient inside the forward pass would free a unit's weights before the real backward pass needs them.
        whole = tuple(f"{name}." for name in getattr(train_module.rule, "second_order", ()))
        units = _of_other_types(modules) | units
        units = {module: name for module, name in units.items() if not f"{name}.".startswith(whole)}
        # One rank's batch may have images while another's has none.
        skipped = {
            inner
            for part in modules.values()
            for own in getattr(part, "image_input_modules", ())
            for inner in own.modules()
        }
        units = {module: name for module, name in units.items() if module not in skipped}
        if tied := [module for module in units if _shares_weights(module, train_module)]:
            shown = abridge(units[module] for module in tied)
            log.info(f"{shown}: sharded with the rest of the model, since a weight is shared with another module.")
        return {module: name for module, name in units.items() if module not in tied}


def _refuse_gradient_hooks(module: nn.Module) -> None:
    """Sharding replaces each parameter, and leaves its hooks behind."""
    whole = _kept_whole(module)
    if hooked := [
        name.removeprefix("model.")
        for name, item in module.named_parameters()
        if item not in whole and (item._backward_hooks or item._post_accumulate_grad_hooks)  # noqa: SLF001 - Torch cannot list hooks.
    ]:
        raise ConfigError(
            f"backend=fsdp would drop the gradient hooks of {abridge(hooked, 3)}. Use backend=ddp, or change the "
            "weight in forward, as torch.nn.utils.parametrize does."
        )


def _leave_in_place() -> None:
    pass


def _kept_whole(module: nn.Module) -> set[Any]:
    """Scalars cannot be sharded, and nor can embeddings with sparse gradients."""
    sparse = {
        part.weight for part in module.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.sparse
    }
    return sparse | {parameter for parameter in module.parameters() if not parameter.dim()}


def _of_other_types(modules: dict[str, nn.Module]) -> dict[nn.Module, str]:
    """One unit trains parameters of one type."""
    types = {
        name: {p.dtype for p in module.parameters(recurse=False) if p.requires_grad and p.dim()}
        for name, module in modules.items()
    }
    counts = Counter(dtype for own in types.values() for dtype in own)
    usual = types[""] or {dtype for dtype, _ in counts.most_common(1)}
    return {modules[name]: name for name, own in types.items() if own - usual}


def _shares_weights(unit: nn.Module, root: nn.Module) -> bool:
    inside, own = set(unit.modules()), set(unit.parameters())
    return any(not own.isdisjoint(other.parameters(recurse=False)) for other in root.modules() if other not in inside)


def _matches(pattern: str, name: str, module: nn.Module) -> bool:
    """By class name or by dotted name, where `*` stands for one level."""
    return pattern == type(module).__name__ or (name.count(".") == pattern.count(".") and fnmatchcase(name, pattern))


def _recompute_in_backward(module: nn.Module) -> None:
    @contextmanager
    def replay(state: RandomState) -> Iterator[None]:
        # Torch replays its own generators, but neither NumPy's and Python's, nor does it spare the buffers.
        with restoring_randomness(), scratch_buffers(module):
            state.restore()
            yield

    def contexts() -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
        return nullcontext(), replay(RandomState())

    module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False, context_fn=contexts)
