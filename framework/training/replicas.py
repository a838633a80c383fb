"""Whether the ranks still hold the same weights. A forward pass that writes to its parameters parts them."""

import torch
from torch import nn

from framework.distributed.backends.base import Backend
from framework.errors import abridge
from framework.utils.console import log


@torch.no_grad()
def warn_of_diverged_replicas(model: nn.Module, backend: Backend) -> None:
    """Every rank calls this."""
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
