"""ZeRO stages 1 to 3, with DeepSpeed's engine."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from framework.config.schema import Training
from framework.contracts import implements
from framework.distributed.backends.base import Materialise, UnsupportedSettings, World
from framework.distributed.backends.process_group import ProcessGroupBackend, Transport
from framework.distributed.backends.support.guards import CallOrder, parameters_behind
from framework.distributed.backends.support.zero_state import ZeroState
from framework.errors import ConfigError, LockstepError, abridge
from framework.utils.console import log
from framework.utils.imports import optional, require

# ZeRO steps slices of one flat tensor, which gives the same result only if each element is treated alone.
_ELEMENTWISE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.Adamax, torch.optim.RMSprop)
_INSTEAD = "Use backend=ddp or fsdp."


class DeepSpeed(ProcessGroupBackend):
    """Trains with DeepSpeed's ZeRO.

    Args:
        stage: Stage 1 shards the optimizer's state, 2 the gradients too, and 3 the parameters too.
        transport: The library that carries tensors between ranks. `auto` takes NCCL on GPUs and gloo on CPUs.
    """

    keeps_strides = verifiable = can_freeze = exposes_gradients = holds_quantized = False
    shards_optimizer = True
    _engine: Any = None
    _state: ZeroState | None = None

    def __init__(self, stage: Literal[1, 2, 3] = 2, transport: Transport = "auto") -> None:
        super().__init__(transport)
        self._stage, self.shards_passes = stage, stage == 3
        self.layer_sharding_key = "backend.stage" if stage == 3 else None

    @staticmethod
    def check_arguments() -> None:
        require("deepspeed")

    def unsupported_settings(self, training: Training, targets: Mapping[str, Any]) -> UnsupportedSettings:
        if training.precision == "fp16":
            yield "training.precision", "DeepSpeed's loss scale would not be saved. Use bf16, or backend=ddp or fsdp."
        if training.compiles and self._stage == 3:
            yield "training.compile", "does not work with ZeRO stage 3. Use backend.stage=2."
        if (rule := targets.get("update_rule")) and (not isinstance(rule, type) or implements(rule, "update")):
            yield "update_rule._target_", f"has update(), and ZeRO makes one backward pass and one step. {_INSTEAD}"
        for key in (key for key in targets if key.startswith("optimizers.")):
            yield key, f"ZeRO steps the one `optimizer` alone. {_INSTEAD}"
        if targets.get("optimizer") not in _ELEMENTWISE:
            names = abridge(kind.__name__ for kind in _ELEMENTWISE)
            yield "optimizer._target_", f"under ZeRO, only torch's {names} give the same result. {_INSTEAD}"
        for key, target in targets.items():
            if key.startswith("callbacks.") and implements(target, "before_step"):
                yield f"{key}._target_", f"has before_step, and ZeRO keeps the gradients to itself. {_INSTEAD}"
            if key.startswith("callbacks.") and hasattr(target, "evaluation_weights") and self._stage == 3:
                yield f"{key}._target_", "needs the whole weights, which ZeRO stage 3 shards. Use backend.stage=2."

    def setup(self, world: World) -> None:
        self._set_variables(DS_ACCELERATOR=world.device.type, LOCAL_RANK=world.device.index or 0)
        self._library = library = optional("deepspeed")
        # Its all-reduce through shared memory takes 90 s to compile, and leaves files in /dev/shm.
        library.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        self._undoing.enter_context(warnings.catch_warnings())  # These would come at each collective.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
        self._undoing.callback(library.utils.logger.setLevel, library.utils.logger.level)
        library.utils.logger.setLevel("ERROR")  # It would call every optimizer but Adam untested.
        super().setup(world)  # After the import, which would bind the group as a default argument, and keep it.

    def keep_passes_local(self) -> bool:
        return False

    def wrap(self, train_module: nn.Module, materialise: Materialise) -> nn.Module:
        super().wrap(train_module, materialise)
        self._summed_at_once = ()
        return train_module

    def begin_training(self, wrapped: nn.Module, optimizer: Optimizer, training: Training) -> nn.Module:
        self._trainable: dict[Tensor, str] = {
            item: name for name, item in wrapped.named_parameters() if item.requires_grad
        }
        self._state = state = ZeroState(optimizer, self._library)
        self._library.init_distributed(torch.distributed.get_backend(), dist_init_required=False)
        self._undoing.callback(self._forget_process_group)
        # Or it would make a group of its own, which times out before distributed.timeout, and which `abort` misses.
        self._library.utils.groups._WORLD_GROUP = torch.distributed.group.WORLD  # noqa: SLF001 - It has no setter.
        config = self._config(training)
        self._engine, *_ = self._library.initialize(model=wrapped, optimizer=state.flat_optimizer, config=config)
        self._undoing.callback(self._engine.destroy)
        state.scatter(self._engine.optimizer)
        if self._stage == 3:
            log.info("At ZeRO stage 3, callbacks see empty parameters, and can neither read nor change the weights.")
            owners = {module: name for name, module in wrapped.named_modules() if list(module.parameters(False))}
            CallOrder(self.world.coordinator, "ZeRO stage 3 cannot skip a module").watch(wrapped, owners)
        engine: nn.Module = self._engine
        return engine

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        self._engine.set_gradient_accumulation_boundary(False)
        yield
        self._engine.set_gradient_accumulation_boundary(True)

    def backward(self, loss: Tensor) -> None:
        used = parameters_behind(loss)
        if used != self._trainable.keys():
            odd = [self._trainable.get(item, "one that was frozen") for item in used ^ self._trainable.keys()]
            raise ConfigError(
                f"backend=deepspeed needs every pass to train the same parameters, unlike {abridge(sorted(odd), 4)}.\n"
                f"Freeze those that are never used. If only some passes use them: {_INSTEAD}"
            )
        self._engine.backward(loss * self.world.size)  # It takes the mean over the ranks.

    def step(self, clip_and_step: Callable[[], None]) -> None:
        assert self._state
        self._state.follow_schedule()
        self._engine.optimizer.refresh_fp32_params()  # Or its own copy would undo what a callback does to weights.
        self._engine.step()
        if not self._engine.was_step_applied():
            raise LockstepError("the gradient is not finite. Check the data, or lower the learning rate.")

    @contextmanager
    def plain_state(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._state and self._train_module:
                stack.enter_context(
                    self._library.zero.GatheredParameters(self._train_module.parameters(), modifier_rank=0)
                )
                stack.enter_context(self._state.gathered(keep=self.world.rank == 0))
            yield

    def teardown(self, failed: bool) -> None:
        self._engine = self._state = None
        self._trainable = {}
        super().teardown(failed)

    def _config(self, training: Training) -> dict[str, Any]:
        """Lockstep splits the batch and scales the losses itself. Autocast runs inside the model."""
        size = training.known_micro_batch_size or -(-training.batch_size // self.world.size)
        return {
            "train_micro_batch_size_per_gpu": size,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": training.clip_norm or 0.0,
            "zero_optimization": {"stage": self._stage},
            "zero_allow_untested_optimizer": True,
        }

    def _forget_process_group(self) -> None:
        """DeepSpeed keeps the group in globals, where a later run in this process would find it dead."""
        self._library.comm.destroy_process_group()
        self._library.comm.comm.cdb = None
        self._owns_group = False
