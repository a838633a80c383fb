"""Three elastic nodes on three hosts."""

import random
import signal
import time

import pytest

from tests.support import runs
from tests.support.launches import await_update, lab_command
from tests.support.processes import wait_until

pytestmark = pytest.mark.cluster

HOSTS = ("login", "node1", "node2")  # Ranks follow the order of the names.
ELASTIC = ["launcher=elastic", "launcher.max_nodes=3", "training.checkpoint_interval=null"]
EMA = "callbacks.ema={_target_:framework.training.EMA,decay:0.9}"
ELASTIC += ["callbacks.pace={_target_:lab.parts.Pace,seconds:0.4}"]


class Job:
    def __init__(self, cluster, start, run, *words, fault=""):
        self.run = run
        for train in [cluster.train_on(host) for host in HOSTS]:  # So that no node comes seconds after the others.
            start(*train, "--help").expect(0)
        self._start = lambda host: lab_command(
            start, run, *ELASTIC, *words, program=cluster.train_on(host), fault=fault
        )
        self.nodes = {host: self._start(host) for host in HOSTS}

    def await_world(self, size, update=0):
        return await_update(self.run, update, next(iter(self.nodes.values())), since=time.time(), world_size=size)

    def kill(self, host):
        self.nodes.pop(host).kill()

    def revive(self, host):
        self.nodes[host] = self._start(host)

    def assert_finishes_like(self, reference):
        for node in self.nodes.values():
            node.expect(0)
            node.assert_leaves_nothing()
        assert runs.gap(self.run, reference) < 1e-5
        runs.assert_same_history(self.run, reference)


@pytest.mark.parametrize("victim", HOSTS)
def test_survivors_go_on_from_the_last_update_whichever_node_dies(cluster, start, tmp_path, victim):
    job = Job(cluster, start, tmp_path / "run", EMA)
    job.await_world(3, update=6)
    time.sleep(random.Random(victim).random())
    job.kill(victim)
    resumed = job.await_world(2)["update"]
    made = max(event["update"] for event in runs.events(job.run, "update") if event["world_size"] == 3)
    assert resumed in (made, made + 1)
    job.assert_finishes_like(runs.train(tmp_path / "unbroken", EMA).save_dir)
    assert all(f"on {victim} failed" in node.output for node in job.nodes.values())


@pytest.mark.parametrize("moment", ["while the survivors meet", "as they start"])
def test_a_second_node_dies_during_recovery(cluster, start, tmp_path, one_process, moment):
    job = Job(cluster, start, tmp_path / "run")
    job.await_world(3, update=6)
    seen = len(job.nodes["node1"].output)
    job.kill("login")
    sign = "Going on, with the nodes" if moment == "while the survivors meet" else "This is node"
    wait_until(lambda: sign in job.nodes["node1"].output[seen:], explain=lambda: job.nodes["node1"].output)
    job.kill("node1")
    job.assert_finishes_like(one_process)


def test_a_node_that_is_told_to_leave_loses_no_update_and_joins_again(cluster, start, tmp_path, one_process):
    """The newcomer has seen no restart, and the survivors have: the new attempt starts clean all the same."""
    job = Job(cluster, start, tmp_path / "run", fault="sleep1:0:prepare")
    job.await_world(3, update=2)
    leaving = job.nodes.pop("login")
    leaving.process.send_signal(signal.SIGTERM)
    leaving.expect(143)
    job.revive("login")
    job.await_world(3)
    job.assert_finishes_like(one_process)
    assert runs.samples_by_update(job.run) == runs.samples_by_update(one_process)
    prepared = [event["time"] for event in runs.events(job.run, "prepare ended")]
    assert (
        min(event["time"] for event in runs.events(job.run, "load") if event["pid"] == runs.events(job.run)[-1]["pid"])
        > prepared[-1]
    )


def test_an_error_that_repeats_ends_the_job(cluster, start, tmp_path):
    job = Job(cluster, start, tmp_path / "run", fault="raise:0:train:30")
    for node in job.nodes.values():
        assert "a restart would not help" in node.expect(1)
        assert "at update 30: RuntimeError: the planted fault" in node.last_lines
        node.assert_leaves_nothing()
    assert len(runs.events(job.run, "fault")) == 2
