"""`lockstep doctor`, in one worker: what a job would find when it starts."""

import socket
import time
import uuid
from contextlib import suppress
from pathlib import Path

import torch

from framework.distributed.backends.base import Backend, World
from framework.errors import LockstepError, WriteError, abridge, full_disk
from framework.run.job import Job
from framework.run_folder.result import Result
from framework.utils.console import log, table
from framework.utils.files import RunFolder, refresh

_ELEMENTS = 2**20
_DISK_SECONDS = 5  # A network file system may show a new file late.


def diagnose(job: Job) -> Result:
    world, folder = job.enter_world(), job.config.folder
    own = {"host": socket.gethostname(), "node": world.placement.node, "device": str(world.device)}
    own |= {"cores": world.placement.cores, "address": world.placement.address, "run folder": _sees(folder, world)}
    ranks = world.exchange("findings", own)
    log.info(f"Workers: {world.size}, nodes: {world.placement.nodes}. Every rank has reached rank 0.")
    log.info(table([["rank", *own], *([rank, *found.values()] for rank, found in enumerate(ranks))]))
    if blind := sorted({found["host"] for found in ranks if found["run folder"] != "seen"}):
        raise LockstepError(
            f"{abridge(blind)} cannot see or write {folder.root}. Set env.save_dir to a disk that all nodes share."
        )
    backend = job.start_backend(world)
    seconds = _time_all_reduce(backend, backend.world)
    log.info(f"One all-reduce of 4 MiB took {1000 * seconds:.1f} ms, with backend={type(backend).__name__.lower()}.")
    return Result({}, folder.root)


def _sees(folder: RunFolder, world: World) -> str:
    """Whether a file that rank 0 has just written shows here, and can be written to."""
    path = folder.live / f"doctor-{world.coordinator.on_rank_zero('name', lambda: uuid.uuid4().hex)}"
    if world.rank == 0:
        with suppress(OSError):
            folder.live.mkdir(parents=True, exist_ok=True)
            path.touch()
    world.coordinator.barrier("file written")
    try:
        finding = _try_to_write(path)
        world.coordinator.barrier("file seen")
    finally:
        if world.rank == 0:
            with suppress(OSError):
                path.unlink()
    return finding


def _try_to_write(path: Path) -> str:
    deadline = time.monotonic() + _DISK_SECONDS
    try:
        while not path.exists() and time.monotonic() < deadline:
            time.sleep(0.2)
            refresh(path.parent)
        with path.open("r+") as file:
            file.write(".")  # An empty file fits on a full disk.
    except OSError as error:
        if no_room := full_disk(error):
            raise WriteError(no_room.errno, no_room.strerror, str(path.parents[1])) from None
        return "NOT SEEN" if isinstance(error, FileNotFoundError) else str(error.strerror)
    return "seen"


def _time_all_reduce(backend: Backend, world: World) -> float:
    """The second, since the first also connects the ranks."""
    for _ in range(2):
        values = torch.ones(_ELEMENTS, device=world.device)
        world.coordinator.barrier("all-reduce")
        began = time.perf_counter()
        backend.all_reduce(values)
        total = values[-1].item()
        seconds = time.perf_counter() - began
        if total != world.dp_size:
            raise LockstepError(f"the all-reduce summed a 1 from each of {world.dp_size} ranks to {total}.")
    return seconds
