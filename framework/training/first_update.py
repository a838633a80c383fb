"""What the first update shows of a model that makes parameters, or writes to them."""

import torch
from torch import nn

from framework.distributed.backends.base import Backend
from framework.errors import SettingError, abridge
from framework.optim.optimizers import Optimizers


class FirstUpdateCheck:
    def __init__(self, model: nn.Module, optimizers: Optimizers, backend: Backend) -> None:
        self._model, self._optimizers, self._backend = model, optimizers, backend
        self._names = {name for name, _ in model.named_parameters()}

    def __call__(self) -> None:
        """Every rank calls this."""
        trained = set(self._optimizers.parameters_outside([]))
        new = ((name, item) for name, item in self._model.named_parameters() if name not in self._names)
        if late := [name for name, item in new if item.requires_grad and item not in trained]:
            message = f"made {abridge(late, 3)} in the first update, so no optimizer trains it."
            raise SettingError("model", f"{message} Build it in the constructor; nn.LazyLinear finds its own size.")
        _refuse_diverged_replicas(self._model, self._backend)


@torch.no_grad()
def _refuse_diverged_replicas(model: nn.Module, backend: Backend) -> None:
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
        raise SettingError(
            "model",
            f"the workers hold different values of {abridge(odd, 3)}, so the result would depend on their number.\n"
            "A forward pass must not write to a parameter: do that in a callback, or use one worker.",
        )
