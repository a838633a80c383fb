"""Who is let into a job. The ranks are coordinators in this process, on loopback."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from framework.distributed.control import address, client
from framework.distributed.control.address import RendezvousAddress, fixed_address
from framework.distributed.control.coordinator import Coordinator
from framework.distributed.control.handshake import GREETING
from framework.distributed.control.state import Limits
from framework.distributed.topology import Topology
from framework.errors import ConfigError
from tests.support.processes import free_port

TOKEN = "sixteen letters or more"


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def join(port):
    with ExitStack() as ranks:

        def start(rank, folder="run", size=2):
            rendezvous = fixed_address(("127.0.0.1", port), True, Path(folder, ".live").absolute())
            coordinator = Coordinator(Topology(rank=rank, world_size=size), Limits(20, 20, 20), rendezvous, {})
            return ranks.enter_context(closing(coordinator))

        yield start


def assert_meet(*ranks):
    with ThreadPoolExecutor(len(ranks)) as threads:
        assert list(threads.map(lambda own: own.gather("start", own.rank), ranks)) == [[0, 1]] * 2
    for own in ranks:
        own.leave()


def answer_to(port, words):
    """All that rank 0 sends before it hangs up."""
    answer = b""
    with socket.create_connection(("127.0.0.1", port), 20) as connection, suppress(ConnectionError):
        connection.sendall(words)
        while block := connection.recv(4096):
            answer += block
    return answer


def test_strangers_are_dropped_and_change_nothing(join, port):
    first = join(0)
    (file,) = Path("run/.live").iterdir()
    assert file.stat().st_mode & 0o077 == 0
    hello = {"protocol": "lockstep-2", "token": "", "rank": 1, "host": "other", "process": "other/1", "shared": {}}
    for words in (json.dumps(hello).encode() + b"\n", b"GET / HTTP/1.1\r\n" * 9, b"[" * 10**5):
        assert len(answer_to(port, words)) <= len(GREETING) + 32
    with ExitStack() as stack:
        silent = [stack.enter_context(socket.create_connection(("127.0.0.1", port), 5)) for _ in range(70)]
        assert len(silent[0].makefile("rb").read()) <= len(GREETING) + 32  # It ends, to make room.
        second = join(1)
        assert_meet(first, second)
    assert answer_to(port, b"") == b""
    assert (first.failure, second.failure) == (None, None)


def test_a_rank_tells_nothing_to_another_program_on_the_port(join, port, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_JOB_TOKEN", TOKEN)
    with socket.create_server(("127.0.0.1", port)) as other:
        second = join(1)
        other.settimeout(20)
        with other.accept()[0] as connection:
            connection.sendall(GREETING + bytes(64) + b'{"type": "welcome", "host": "other"}\n')
            heard = connection.makefile("rb").read()
    assert len(heard) == 64
    assert TOKEN.encode() not in heard
    assert_meet(join(0), second)


def test_ranks_that_share_no_disk_meet_by_a_token_from_the_environment(join, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_JOB_TOKEN", "short")
    with pytest.raises(ConfigError, match="too easy to guess"):
        join(0)
    monkeypatch.setenv("LOCKSTEP_JOB_TOKEN", TOKEN)
    assert_meet(join(0, "here"), join(1, "there"))
    assert not Path("here").exists()


def test_a_rank_that_cannot_see_the_token_says_so_and_fails_nobody(join, monkeypatch):
    monkeypatch.setattr(client, "TOKEN_SECONDS", 0.2)
    first = join(0)
    with pytest.raises(ConfigError, match=r"(?s)cannot see its token, in .*elsewhere.*same settings.*_JOB_TOKEN"):
        join(1, "elsewhere").barrier("start")
    monkeypatch.setattr(client, "TOKEN_SECONDS", 20)
    assert_meet(first, join(1))


def test_two_nodes_with_one_rank_are_refused(join, monkeypatch):
    first = join(0, size=3)
    for host in ("one", "other"):
        monkeypatch.setattr(client, "socket", SimpleNamespace(gethostname=lambda host=host: host))
        join(1, size=3)
    with pytest.raises(ConfigError, match="second process with that rank"):
        first.barrier("start")


@pytest.mark.parametrize(
    ("told", "own_name", "variable", "expected"),
    [
        ("on-ib0", "192.0.2.1", "eth0", "198.51.100.1"),
        ("behind-a-nat", "198.51.100.1", "", "198.51.100.1"),
        (None, "198.51.100.1", "", "198.51.100.1"),
        (None, "127.0.1.1", "", "192.0.2.1"),
        (None, "192.0.2.1", "ib0,eth0", "198.51.100.1"),
        (None, "192.0.2.1", "lo", "127.0.0.1"),
    ],
)
def test_rank_zero_chooses_one_interface(monkeypatch, told, own_name, variable, expected):
    interfaces = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth0": "192.0.2.1", "ib0": "198.51.100.1"}
    entries = {name: [SimpleNamespace(family=socket.AF_INET, address=own)] for name, own in interfaces.items()}
    names = {"on-ib0": "198.51.100.1", "behind-a-nat": "203.0.113.1", socket.gethostname(): own_name}
    listen, asked = address.listen, []
    monkeypatch.setattr("psutil.net_if_addrs", lambda: entries)
    monkeypatch.setattr(address, "addresses_of", lambda hosts: [names[host] for host in hosts])
    monkeypatch.setattr(address, "default_interface", lambda: "eth0")
    monkeypatch.setattr(address, "listen", lambda own, port: asked.append(own) or listen("127.0.0.1"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", variable)
    listener, endpoint = RendezvousAddress(told and (told, 1), "address.json").host()
    listener.close()
    assert asked == endpoint.hosts == [expected]
