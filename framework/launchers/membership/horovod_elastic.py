"""One slot of an elastic `horovodrun`.

The process that horovodrun started outlives every change of hosts, because it never enters a collective: the worker
under it does. Whatever a dead peer does to that worker, even an abort in native code, a new one takes its place.
"""

import http.client
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import replace

from framework.config.resolved import Config
from framework.distributed.control.address import RendezvousAddress, address_file
from framework.distributed.topology import Topology
from framework.errors import Interrupted, LockstepError
from framework.factory.components import Components
from framework.launchers.membership.restarts import Round, check_elastic, take_part
from framework.launchers.nodes import check_world
from framework.launchers.processes.prefork import PreforkedWorker
from framework.run_folder.result import Result
from framework.utils.imports import optional

_MAX_RESTARTS = 1000  # horovodrun has --reset-limit for that.


def follow_horovodrun(
    config: Config, components: Components, first: Topology, preforked: list[PreforkedWorker]
) -> Result:
    check_elastic(config)
    check_world(max(2, first.world_size), components)
    with closing(_Driver(config, first)) as driver:
        return take_part(config, driver, 1, _MAX_RESTARTS, preforked)


class _Driver:
    """horovodrun's side of the job, which decides the ranks of each round."""

    def __init__(self, config: Config, first: Topology) -> None:
        self._first, self._has_begun = first, False
        self._address = os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"], int(os.environ["HOROVOD_GLOO_RENDEZVOUS_PORT"])
        self._slot = f"{os.environ['HOROVOD_HOSTNAME']}:{first.local_rank}"
        # A new host is given its ranks before it has done its imports.
        patience = max(10.0, config.settings.distributed.heartbeat_timeout)
        file = address_file(config.folder.live, str(first.job))
        self._rendezvous = RendezvousAddress(file=file, job=first.job, arrival_timeout=patience)
        self._changed = threading.Event()
        key = optional("horovod.runner.common.util.secret").make_secret_key()
        listener = optional("horovod.runner.elastic.worker").WorkerNotificationService
        self._service = listener(key, os.environ.get("HOROVOD_GLOO_IFACE"), self)
        announce = optional("horovod.runner.http.http_client").put_data_into_kvstore
        announce(*self._address, "worker_addresses", self._slot, (self._service.addresses(), key))

    def handle_hosts_updated(self, *_: object) -> None:
        self._changed.set()

    def has_changed(self) -> bool:
        return self._changed.is_set()

    def next_round(self, keep_waiting: Callable[[], bool], lost_rank: int | None) -> Round | None:
        if not keep_waiting():
            return None
        topology = self._ask_for_ranks(keep_waiting) if self._has_begun else self._first
        self._has_begun = True
        if topology is None:
            return None
        topology = replace(topology, source="lockstep", restarted=True, launcher_pid=os.getpid(), is_elastic=False)
        return Round([topology], replace(self._rendezvous, one_machine=topology.one_machine))

    def close(self) -> None:
        self._service.shutdown()

    def _ask_for_ranks(self, keep_waiting: Callable[[], bool]) -> Topology | None:
        """The answer comes once every slot has asked or ended."""
        self._changed.clear()
        answer: Future[bytes] = Future()
        threading.Thread(target=self._request, args=[answer], name="lockstep-horovodrun", daemon=True).start()
        while not answer.done():
            with suppress(TimeoutError):
                answer.exception(timeout=10)
            if not keep_waiting():
                return None
        rank, size, local_rank, local_size, *_ = map(int, answer.result().split(b","))
        if rank < 0:
            raise Interrupted(signal.SIGTERM, "horovodrun has taken this host out of the job.")
        sizes = {"world_size": size, "local_size": local_size, "one_machine": size == local_size}
        return replace(self._first, rank=rank, local_rank=local_rank, **sizes)  # type: ignore[arg-type]

    def _request(self, answer: Future[bytes]) -> None:
        try:
            with closing(http.client.HTTPConnection(*self._address)) as connection:
                connection.request("GET", f"/rank_and_size/{self._slot}")
                answer.set_result(connection.getresponse().read())
        except (OSError, http.client.HTTPException) as error:
            answer.set_exception(LockstepError(f"horovodrun no longer answers ({error}). Its output may say why."))
