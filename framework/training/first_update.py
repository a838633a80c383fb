"""What the first update shows of a model that makes parameters, writes to them, or keeps state that is not saved."""

from typing import Any

import torch
from torch import nn

from framework.distributed.backends.base import Backend
from framework.errors import SettingError, abridge
from framework.optim.optimizers import Optimizers
from framework.utils.console import log

_LARGEST_WATCHED = 2**20  # Elements of a buffer.


class FirstUpdateCheck:
    def __init__(self, model: nn.Module, optimizers: Optimizers, backend: Backend) -> None:
        self._model, self._optimizers, self._backend = model, optimizers, backend
        self._names = {name for name, _ in model.named_parameters()}
        self._unsaved = _unsaved_state(model, optimizers)

    def __call__(self) -> None:
        """Every rank calls this."""
        trained = set(self._optimizers.parameters_outside([]))
        new = ((name, item) for name, item in self._model.named_parameters() if name not in self._names)
        if late := [name for name, item in new if item.requires_grad and item not in trained]:
            message = f"made {abridge(late, 3)} in the first update, so no optimizer trains it."
            raise SettingError("model", f"{message} Build it in the constructor; nn.LazyLinear finds its own size.")
        _warn_of_diverged_replicas(self._model, self._backend)
        before, now = self._unsaved, _unsaved_state(self._model, self._optimizers)
        if changed := [name for name in before if name in now and _has_changed(before[name], now[name])]:
            log.warning(
                f"The first update changed {abridge(changed, 3)}, which is not saved. If the result depends on it, a "
                "resume and model/ will differ: keep it in a persistent buffer, or in the optimizer's state."
            )
        before.clear()


def _unsaved_state(model: nn.Module, optimizers: Optimizers) -> dict[str, Any]:
    """Counters and non-persistent buffers, of the parts that do not say themselves what they save."""
    parts: dict[str, Any] = {
        name: part for name, part in model.named_modules() if type(part).get_extra_state is nn.Module.get_extra_state
    }
    parts |= {item.key: item.optimizer for item in optimizers.named.values()}
    found: dict[str, Any] = {}
    for prefix, part in parts.items():
        if getattr(type(part), "state_dict", None) not in (nn.Module.state_dict, torch.optim.Optimizer.state_dict):
            continue
        own: dict[str, Any] = {name: value for name, value in vars(part).items() if type(value) is int}
        for name in getattr(part, "_non_persistent_buffers_set", ()):
            if (buffer := getattr(part, name, None)) is not None and buffer.numel() <= _LARGEST_WATCHED:
                own[name] = buffer.clone()
        found |= {f"{prefix}.{name}".lstrip("."): value for name, value in own.items()}
    return found


def _has_changed(before: Any, now: Any) -> bool:
    """A cache grows, or notes a length. State counts up from near zero, or changes in its place."""
    if isinstance(before, int):
        return before in (0, 1) and now == before + 1
    is_alike = before.layout == torch.strided and (before.shape, before.dtype) == (now.shape, now.dtype)
    return is_alike and not torch.allclose(before, now, 0, 0, True)


@torch.no_grad()
def _warn_of_diverged_replicas(model: nn.Module, backend: Backend) -> None:
    if backend.world.size == 1 or backend.shards_state:
        return
    parameters = {name: item for name, item in model.named_parameters() if item.is_floating_point() and item.numel()}
    norms = [torch.linalg.vector_norm(item).float() for item in parameters.values()]
    own = dict(zip(parameters, torch.stack(norms).tolist() if norms else [], strict=True))
    everyone = backend.gather(own)
    # Threads and GPUs may add up in different orders.
    if odd := [
        name for name in own if any(abs(theirs.get(name, 0) - own[name]) > 1e-4 * own[name] for theirs in everyone)
    ]:
        log.warning(
            f"The workers hold different values of {abridge(odd, 3)}, so the result depends on their number. "
            "A forward pass must not write to a parameter: do that in a callback, or use one worker."
        )
