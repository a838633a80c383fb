import pytest

from framework.distributed.control.coordinator import Coordinator
from framework.distributed.control.state import JobState, Limits
from framework.distributed.topology import Topology
from framework.errors import Failure, LockstepError

LIMITS = Limits(heartbeat_timeout=60, timeout=300, arrival=300)


class Job:
    """Four ranks on two hosts, around a hub."""

    def __init__(self, joined=4):
        self.sent = []
        self.state = JobState(4, 2, LIMITS, lambda message, _: self.sent.append(message), lambda: 7)
        for rank in range(joined):
            self.state.join(rank, f"host{rank // 2}")

    def arrive(self, name, *ranks):
        for rank in ranks:
            self.state.receive(rank, {"type": "arrive", "name": name, "value": rank, "to": "all"})

    def wait(self, seconds, beating=range(4), **reports):
        for second in range(seconds):
            for rank in beating:
                report = reports.get(f"rank{rank}", {})
                moves = second if report.get("moving") else 0
                self.state.receive(rank, {"type": "beat", "moves": moves, "place": "load", **report})
            self.state.tick(1)

    def of_type(self, kind):
        return [message for message in self.sent if message["type"] == kind]


def test_a_barrier_releases_only_when_all_have_arrived():
    job = Job()
    job.arrive("a", 3, 0, 1)
    assert not job.sent
    job.arrive("a", 2)
    assert job.sent == [{"type": "release", "runs": [[0, 1], [1, 1], [2, 1], [3, 1]]}]


def test_what_a_barrier_sends_to_a_rank_does_not_grow_with_the_ranks():
    sent, ranks = [], range(1024)
    state = JobState(1024, 8, LIMITS, lambda message, to: sent.append((message, list(to or ranks))), lambda: 7)
    for rank in ranks:
        state.join(rank, f"host{rank // 8}")
    for to, values in (("all", {5: True}), ("rank 0", dict.fromkeys(ranks, "own")), ("each", {0: list(ranks)})):
        for rank in ranks:
            state.receive(rank, {"type": "arrive", "name": to, "value": values.get(rank, False), "to": to})
    assert [message["runs"] for message, to in sent if 9 in to] == [
        [[False, 5], [True, 1], [False, 1018]],
        [],
        [[9, 1]],
    ]
    assert Limits(60, 1, 1, ranks=1024).beat == 4
    assert Limits(60, 1, 1, ranks=16_384).beat == 12


def test_only_the_first_failure_counts():
    job = Job()
    job.state.receive(2, {"type": "fail", "failure": vars(Failure("error", 2, "host1", 7, "first"))})
    job.state.disconnected(1)
    assert [message["failure"]["message"] for message in job.sent] == ["first"]


def test_a_rank_that_said_goodbye_is_not_missed():
    job = Job()
    job.state.receive(3, {"type": "leave"})
    job.state.disconnected(3)
    job.wait(100, beating=range(3))
    assert job.state.failure is None


def test_a_silent_host_is_named_after_the_heartbeat_timeout():
    job = Job()
    job.wait(60, beating=[0, 1])
    assert job.state.failure is None
    job.wait(1, beating=[0, 1])
    assert str(job.state.failure).startswith("rank 2 on host1 failed at update 7: no heartbeat for 60 s")
    assert "Also silent: rank 3 on host1" in job.state.failure.message


def test_a_node_that_never_comes_is_named_while_waiting_and_at_the_end():
    job = Job(joined=2)
    job.wait(300, beating=[0, 1], rank0={"no_timeout": True})
    notices = [message["notice"] for message in job.sent if "notice" in message]
    assert 2 < len(notices) < 8
    assert all("ranks 2, 3 (node 1)" in notice for notice in notices)
    job.wait(1, beating=[0, 1])
    assert "never came in 300 s (distributed.timeout). Missing: ranks 2, 3 (node 1)" in str(job.state.failure)


def test_a_stuck_rank_is_told_from_those_that_wait_for_it():
    job = Job()
    job.arrive("loaded", 0, 1)
    job.wait(301, rank3={"waiting": True, "place": "a collective"})
    assert job.state.failure.rank == 2
    for words in (
        "barrier 'loaded': ranks 0, 1 on host0",
        "Missing, in load: rank 2",
        "Waiting in a collective: rank 3",
    ):
        assert words in job.state.failure.message


@pytest.mark.parametrize("report", [{"no_timeout": True}, {"moving": True}], ids=["download or compile", "evaluation"])
def test_slow_work_is_no_hang(report):
    job = Job()
    job.wait(3 * 3600, rank0=report)
    assert job.state.failure is None


def test_a_pause_falls_on_the_first_safe_point_that_no_rank_has_passed():
    job = Job()
    job.state.receive(0, {"type": "pause", "signal": 0})
    job.state.receive(1, {"type": "pause", "signal": 15})
    for rank, passed in enumerate([8, 8, 9, 8]):
        job.state.receive(rank, {"type": "position", "passed": passed})
    assert job.sent == [{"type": "hold"}, {"type": "resume", "at": 10, "signal": 15}]


def test_an_ordinary_safe_point_sends_nothing():
    coordinator = Coordinator(Topology(), LIMITS, None, {})
    coordinator.client.send = pytest.fail
    assert [coordinator.safe_point() for _ in range(3)] == [None] * 3


def test_a_barrier_inside_work_for_rank_zero_raises():
    coordinator = Coordinator(Topology(), LIMITS, None, {})
    with pytest.raises(LockstepError, match="'inner' was entered inside 'prepare_data'"):
        coordinator.on_rank_zero("prepare_data", lambda: coordinator.barrier("inner"))


def test_rank_zero_leaving_after_the_last_barrier_fails_no_slower_rank():
    coordinator = Coordinator(Topology(), LIMITS, None, {})
    coordinator.leave()
    coordinator.accept_failure(Failure("lost", 0, "host0", 7, "its connection ended"))
    assert coordinator.failure is None


def test_a_lone_worker_can_pause_twice():
    coordinator = Coordinator(Topology(), LIMITS, None, {})
    for number in (0, 15):
        coordinator.request_pause(number)
        assert [coordinator.safe_point(), coordinator.safe_point()] == [number, None]
