"""A whole model on each rank, with Horovod's collectives."""

import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from framework.distributed.backends.base import TALLY_SIZE, Backend, World
from framework.utils.imports import optional, require
from framework.utils.network import interface_of

_NO_TIMEOUT_SECONDS = 7 * 24 * 3600  # The coordinator decides when a wait is a hang, and says why.
_POLL_SECONDS = 0.0001


class Horovod(Backend):
    """Sums all gradients at once after an update's last micro-batch. Each rank's optimizer then makes the same step.

    So no optimizer state is ever broadcast, which Horovod would do by making a step of its own.
    """

    loss_tally_size = TALLY_SIZE
    _hvd: Any = None

    @staticmethod
    def check_arguments() -> None:
        require("horovod")

    def setup(self, world: World) -> None:
        super().setup(world)
        hvd = optional("horovod.torch")
        self._describe_job()
        self._default_variables(
            HOROVOD_GLOO_IFACE=interface_of(world.placement.address),
            HOROVOD_GLOO_TIMEOUT_SECONDS=_NO_TIMEOUT_SECONDS,
            HOROVOD_STALL_CHECK_DISABLE=1,
            HOROVOD_LOG_LEVEL="fatal",  # Every rank would echo another's end.
        )
        hvd.init()
        self._hvd = hvd
        self._undoing.callback(hvd.shutdown)

    def all_reduce(self, tensor: Tensor) -> None:
        # Horovod cannot sum bf16, and takes only what is contiguous.
        dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
        summed = tensor.detach().to(self._device_for(tensor), dtype).contiguous()
        self._await(self._hvd.allreduce_async_(summed, name=_name(summed), op=self._hvd.Sum))
        if (summed.device, summed.dtype) != (tensor.device, tensor.dtype) or not tensor.is_contiguous():
            tensor.copy_(summed)

    def broadcast(self, data: Tensor, source: int) -> None:
        sent = data.to(self._device_for(data))
        self._await(self._hvd.broadcast_async_(sent, source, name=f"{_name(data)} from {source}"))
        if sent is not data:
            data.copy_(sent)

    def _device_for(self, tensor: Tensor) -> torch.device:
        """A Horovod that was built without CUDA, as by tools/install-horovod, sums on the host."""
        return tensor.device if tensor.is_cuda and self._hvd.cuda_built() else torch.device("cpu")

    def _await(self, handle: int) -> None:
        """Horovod's own wait keeps a core busy, and never ends if the other rank has frozen."""
        while not self._hvd.poll(handle):
            self.world.coordinator.raise_failure()
            time.sleep(_POLL_SECONDS)
        self._hvd.synchronize(handle)

    def _describe_job(self) -> None:
        """Horovod learns of the job from variables. Setting them here lets it run under any launcher."""
        world = self.world
        nodes, ports = zip(*world.exchange("horovod", [world.placement.node, self._serve_rendezvous()]), strict=True)
        counters = defaultdict[int, Iterator[int]](itertools.count)
        local_ranks = [next(counters[node]) for node in nodes]
        local_rank = local_ranks[world.rank]
        self._set_variables(
            HOROVOD_CONTROLLER="gloo",
            HOROVOD_CPU_OPERATIONS="gloo",
            HOROVOD_ELASTIC=None,  # After a change of hosts, workers start anew.
            HOROVOD_GLOO_RENDEZVOUS_ADDR=world.placement.rank_zero_address,
            HOROVOD_GLOO_RENDEZVOUS_PORT=ports[0],
            HOROVOD_HOSTNAME=f"node{world.placement.node}",
            HOROVOD_RANK=world.rank,
            HOROVOD_SIZE=world.size,
            HOROVOD_LOCAL_RANK=local_rank,
            HOROVOD_LOCAL_SIZE=nodes.count(world.placement.node),
            HOROVOD_CROSS_RANK=local_ranks[: world.rank].count(local_rank),
            HOROVOD_CROSS_SIZE=local_ranks.count(local_rank),
        )

    def _serve_rendezvous(self) -> int | None:
        """Start, on rank 0, the server through which gloo's ranks find each other. Return its port."""
        if self.world.rank != 0:
            return None
        http, host = optional("horovod.runner.http.http_server"), self.world.placement.rank_zero_address
        server = self._undoing.enter_context(http.RendezvousHTTPServer((host, 0), http.RendezvousHandler, False))
        thread = threading.Thread(target=server.serve_forever, args=[0.05], name="lockstep-horovod", daemon=True)
        thread.start()
        self._undoing.callback(thread.join)
        self._undoing.callback(server.shutdown)
        return int(server.server_port)


def _name(tensor: Tensor) -> str:
    """Horovod remembers what it has negotiated under a name, and is then quicker."""
    return f"{tensor.dtype} {list(tensor.shape)}"
