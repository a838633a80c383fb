"""`launcher=ray` on a running cluster, whose nodes cannot see the user's project."""

import os
import shutil
import signal
import sys
import tempfile
import time

import psutil
import pytest

from tests.support import runs
from tests.support.launches import await_update
from tests.support.processes import TRAIN, wait_until

pytestmark = pytest.mark.engine

ADDRESS = "127.0.0.1:6400"
TWO_NODES = """
import time
from ray.cluster_utils import Cluster
node = {"num_cpus": 1, "resources": {"TPU": 0}}
head = node | {"gcs_server_port": 6400, "include_dashboard": False}
Cluster(initialize_head=True, head_node_args=head).add_node(**node)
print("started", flush=True)
time.sleep(600)
"""
FREE_CPUS = f"import ray; ray.init('{ADDRESS}'); print('free:', ray.available_resources().get('CPU'))"


@pytest.fixture
def project(isolated, start, tmp_path):
    """A copy of the lab, which the cluster's two nodes have an empty folder in place of."""
    shutil.copytree(runs.LAB, project := tmp_path / "laptop" / "lab")
    hidden = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs none {project.parent} && exec "$@"', "-"]
    env = {"LAB_EVENTS": runs.events_folder(tmp_path / "run"), "LAB_PACE": 0.1}
    with tempfile.TemporaryDirectory(prefix="ray-") as folder:  # Socket names allow only a short path.
        cluster = start(*isolated, *hidden, sys.executable, "-c", TWO_NODES, env=env | {"RAY_TMPDIR": folder})
        wait_until(lambda: "started" in cluster.output, 60, lambda: cluster.output)
        yield project
        cluster.kill()


def test_a_shipped_project_outlives_a_lost_actor_and_saves_at_a_signal(isolated, project, start, tmp_path, one_process):
    run, pace = tmp_path / "run", ["callbacks.pace._target_=lab.parts.Pace", "callbacks.pace.seconds=0"]
    words = [f"config={project}/configs/noisy.yaml", f"env.save_dir={run}", *pace, "training.checkpoint_interval=4"]
    ray = ["launcher=ray", f"launcher.address={ADDRESS}", "launcher.workers=2"]
    command = start(*isolated, TRAIN, *words, *ray, folder=project)
    await_update(run, 6, command)
    (victim,) = {event["pid"] for event in runs.events(run, "update") if event["rank"] == 0}
    os.kill(victim, signal.SIGKILL)
    await_update(run, 12, command, since=time.time())
    command.process.send_signal(signal.SIGINT)
    output = command.expect(130)
    for words_of_the_workers in (
        "Workers: 2, nodes: 2, backend: ddp",
        "with new actors",
        "Continuing from",
        "Saved at",
    ):
        assert words_of_the_workers in output
    pids = {event["pid"] for event in runs.events(run, "update")}
    assert len(pids) == 4
    assert command.process.pid not in pids
    wait_until(lambda: not any(map(psutil.pid_exists, pids)), 10)
    assert "free: 2.0" in start(*isolated, sys.executable, "-c", FREE_CPUS).expect(0)
    assert str(project) in (run / "config.yaml").read_text().partition("user_dir")[2].partition("work_dir")[0]
    start(TRAIN, *words, folder=project).expect(0)
    assert runs.gap(run, one_process) <= 1e-5


def test_gpus_are_waited_for_and_no_cpu_trains_in_their_place(isolated, start):
    words = ["config=digits", "launcher=ray", "launcher.gpus_per_worker=1", "distributed.timeout=2"]
    assert "had no room for 1 x {'CPU': 1, 'GPU': 1}" in start(*isolated, TRAIN, *words).expect(1, deadline=90)


def test_an_address_where_no_cluster_is_fails_at_once(isolated, start):
    command = start(*isolated, TRAIN, "config=digits", "launcher=ray", "launcher.address=127.0.0.1:6399")
    assert "launcher.address: no Ray cluster answers at 127.0.0.1:6399" in command.expect(2, deadline=60)
