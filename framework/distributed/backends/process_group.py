"""What the backends on torch.distributed share: the process group's life, and its collectives."""

import os
import threading
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, it would bind our group as a default argument, and keep it for good.
from torch import Tensor

from framework.distributed.backends.base import Backend, World
from framework.distributed.backends.support.connections import NewConnections
from framework.distributed.control.address import listen
from framework.errors import ConfigError, SettingError
from framework.utils.network import interface_of

Transport = Literal["auto", "gloo", "nccl"]

# The coordinator decides when a wait is a hang, and says why. Torch's own timer must not fire first.
NO_TIMEOUT = timedelta(days=7)


class ProcessGroupBackend(Backend):
    def __init__(self, transport: Transport = "auto") -> None:
        self._transport = transport
        self._uses_nccl = self._owns_group = False
        self._aborting: threading.Thread | None = None
        self._connections: NewConnections | None = None
        self._group: Any = None  # It holds the data-parallel ranks. None is the whole job.

    @property
    def transport(self) -> Transport:
        """What `setup` has chosen."""
        return "nccl" if self._uses_nccl else "gloo"

    def setup(self, world: World) -> None:
        super().setup(world)
        coordinator, on_gpu = world.coordinator, world.device.type == "cuda"
        if self._transport == "nccl" and not on_gpu:
            raise ConfigError("backend.transport: nccl needs GPUs. Use auto or gloo.")
        if world.device.type not in ("cpu", "cuda"):
            message = f"backend {type(self).__name__} cannot sum gradients on {world.device.type}."
            raise SettingError("training.device", f"{message} Use one worker and backend=single, or the cpu.")
        self._uses_nccl = on_gpu and self._transport != "gloo"
        if self._uses_nccl:
            self._refuse_shared_gpus()
        # Left alone, gloo listens on whatever the host's name resolves to: the network for a run on one machine,
        # and on many clusters a loopback address that no other node can reach.
        if interface := interface_of(world.placement.address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            if world.placement.nodes == 1:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        self._connections = NewConnections()
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if self._uses_nccl else "gloo",
            store=self._open_store(),
            rank=coordinator.rank,
            world_size=coordinator.world_size,
            timeout=NO_TIMEOUT,
        )
        self._owns_group = True
        self._make_groups()
        self._connections.stop_recording()

    def _make_groups(self) -> None:
        """Make the process groups that a failure must interrupt."""

    def all_reduce(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor, group=self._group)

    def broadcast(self, data: Tensor, source: int) -> None:
        dist.broadcast(data, self._counterpart(source), self._group)

    def all_to_all(self, received: Tensor, sizes: list[int], sent: Tensor) -> None:
        dist.all_to_all_single(received, sent, sizes, [len(sent) // len(sizes)] * len(sizes), self._group)

    def all_gather(self, whole: Tensor, part: Tensor) -> None:
        places, own = list(whole.split(len(part))), self.world.dp_rank
        if not part.is_cpu:
            dist.all_gather(places, part, self._group)
            return
        # Gloo's all_gather goes through a fresh copy of the whole, which takes three times as long.
        others = {self._counterpart(rank): place for rank, place in enumerate(places) if rank != own}
        transfers: list[Any] = [dist.irecv(place, rank, self._group) for rank, place in others.items()]
        transfers += [dist.isend(part, rank, self._group) for rank in others]
        places[own].copy_(part)
        for transfer in transfers:
            transfer.wait()

    def on_any_rank(self, flags: list[bool]) -> list[bool]:
        """Return whether any rank has each flag set. A rank that has them all set does not wait for the device."""
        counts = torch.tensor(flags, dtype=torch.int32).to(self.world.device, non_blocking=True)
        self.all_reduce(counts)
        return flags if all(flags) else [count > 0 for count in counts.tolist()]

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.world.dp_size if self.world.rank == 0 else None
        if self.world.tp_rank == 0:  # The others have the same values.
            dist.gather_object(value, values, 0, self._group)
        return values or []

    def share(self, value: Any, source: int) -> Any:
        box = [value]
        dist.broadcast_object_list(box, self._counterpart(source), self._group)
        return box[0]

    def _counterpart(self, dp_rank: int) -> int:
        """The rank there that holds the same part of each layer as this one."""
        return dp_rank * self.world.tp_size + self.world.tp_rank

    def abort(self) -> None:
        if self._connections and not self._uses_nccl:
            self._connections.shut_down()
        # Destroying an NCCL group waits for its peers. Even the abort can block, so it gets a thread.
        if self._owns_group and self._uses_nccl and not self._aborting:
            assert dist.group.WORLD
            self._aborting = threading.Thread(target=dist.group.WORLD.abort, name="lockstep-abort", daemon=True)
            self._aborting.start()

    def teardown(self, failed: bool) -> None:
        if failed:
            self.abort()
        if self._aborting:
            self._aborting.join()
        try:
            super().teardown(failed)
        finally:
            self._connections = self._group = None
            if self._owns_group:
                self._owns_group = False
                dist.destroy_process_group()

    def _open_store(self) -> dist.Store:
        coordinator = self.world.coordinator
        if coordinator.rendezvous is None:
            return dist.HashStore()
        address = self.world.placement.rank_zero_address
        if coordinator.rank != 0:
            return dist.TCPStore(address, coordinator.gather("process group")[0], timeout=NO_TIMEOUT)
        listener = listen(address)  # Given only a port, the store would listen on every interface.
        port = listener.getsockname()[1]
        store = dist.TCPStore(address, port, is_master=True, timeout=NO_TIMEOUT, master_listen_fd=listener.detach())
        coordinator.gather("process group", port)
        return store

    def _refuse_shared_gpus(self) -> None:
        identity = str(torch.cuda.get_device_properties(self.world.device).uuid)

        def check(gpus: list[str]) -> list[None]:
            if len(set(gpus)) < len(gpus):
                raise ConfigError(
                    f"{len(gpus)} workers have only {len(set(gpus))} GPUs, and NCCL needs one each.\n"
                    "Start fewer workers, set training.device=cpu, or share with backend=ddp backend.transport=gloo."
                )
            return [None] * len(gpus)

        self.world.coordinator.deal("devices", identity, check)
