"""Events for tests to read, and faults on request. Both go through the environment, so the config stays the same.

LAB_EVENTS names a folder. LAB_FAULT is ACTION:RANK:PHASE[:UPDATE], or several joined by commas; RANK may be *.
"""

import atexit
import hashlib
import json
import os
import signal
import socket
import time
from pathlib import Path

import torch
import torch.distributed as dist

from framework.distributed.environment import read_topology
from framework.utils.console import last_line_time


def record(event, **details):
    if folder := os.environ.get("LAB_EVENTS"):
        entry = {"event": event, "rank": read_topology().rank, "pid": os.getpid(), "host": socket.gethostname()}
        with (Path(folder) / f"{os.getpid()}.jsonl").open("a") as file:
            file.write(json.dumps({**entry, "time": time.time(), **details}) + "\n")


def strike(phase, update=None):
    for fault in filter(None, os.environ.get("LAB_FAULT", "").split(",")):
        action, rank, wanted, *when = fault.split(":")
        if wanted == phase and rank in ("*", str(read_topology().rank)) and when in ([], [str(update)]):
            record("fault", action=action)
            _act(action)


def _act(action):
    if action == "raise":
        raise RuntimeError("the planted fault")
    if action == "linger":
        atexit.register(time.sleep, 1000)
    elif action == "barrier":
        dist.barrier()
    elif action == "await":  # Two lines on the screen, since the first may have been under way.
        for _ in range(2):
            before, deadline = last_line_time(), time.monotonic() + 30
            while last_line_time() == before and time.monotonic() < deadline:
                time.sleep(0.01)
    elif action.startswith("sleep"):
        time.sleep(float(action.removeprefix("sleep")))
    else:
        os.kill(os.getpid(), getattr(signal, f"SIG{action}"))


class _StrikesWhenWritten:
    """Rank 0 pickles this after the tensors are on disk: half way through a save."""

    def __init__(self, update):
        self.update = update

    def __reduce__(self):
        strike("save", self.update)
        return int, ()


class Witness:
    may_stop = False

    def on_start(self, run):
        self.run = run
        record("start", update=run.update, world_size=run.world_size)

    def after_update(self, run):
        ids = [int(number) for batch in run.batches for number in batch["id"]]
        record("update", update=run.update, ids=ids, lr=run.optimizer.param_groups[0]["lr"], world_size=run.world_size)
        strike("train", run.update)

    def state_dict(self):
        if self.run.rank:
            strike("save", self.run.update)
        return {"trap": _StrikesWhenWritten(self.run.update)}

    def load_state_dict(self, state):
        pass


class Latecomer:
    """The last rank comes late to a barrier."""

    may_stop = False

    def on_start(self, run):
        time.sleep(0.3 * (run.rank == run.world_size - 1))
        record("before barrier")
        run.barrier("lab")
        record("after barrier", timers=_collectives_timers())


def _collectives_timers():
    """The seconds after which each of torch's process groups gives up on a late rank."""
    groups = dist.distributed_c10d._world.pg_map
    return [group._get_backend(torch.device("cpu")).options._timeout.total_seconds() for group in groups]


class Moments:
    """Records a digest of this rank's optimizer state, and what the backend has done to the process."""

    may_stop = False

    def on_end(self, run):
        tensors = [value for state in run.optimizer.state.values() for value in state.values()]
        tensors = [tensor for tensor in tensors if not hasattr(tensor, "placements")]
        digest = hashlib.sha256(b"".join(tensor.cpu().numpy().tobytes() for tensor in tensors)).hexdigest()
        record(
            "moments", digest=digest, count=len(tensors), debug=os.environ.get("PT_XLA_DEBUG"), device=run.device.type
        )


class Shrink:
    """Changes the weights behind the optimizer's back."""

    may_stop = False

    def after_update(self, run):
        run.model.head.weight.data.mul_(0.99)


class Sharding:
    """Records how XLA has laid out a pass's inputs."""

    may_stop = False

    def on_start(self, run):
        import torch_xla

        def note(module, arguments):
            record("sharding", layout=torch_xla._XLAC._get_xla_sharding_spec(arguments[0]["x"]))

        run.model.register_forward_pre_hook(note)


class Closer:
    def on_start(self, run):
        pass

    def close(self):
        strike("close")


class Striker:
    """A witness for batches that have no ids."""

    may_stop = False

    def after_update(self, run):
        strike("train", run.update)


class Clock:
    """A witness for any batch. It slows the run down, so that a strike from outside can fall anywhere in it."""

    may_stop = False

    def on_start(self, run):
        record("start", update=run.update)

    def after_update(self, run):
        record("update", update=run.update)
        time.sleep(float(os.environ.get("LAB_PACE", "0")))
