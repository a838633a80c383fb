"""Every node ends soon, names the culprit and leaves no process."""

import signal
import time

import pytest

from tests.support import runs
from tests.support.launches import await_update, lab_command
from tests.support.processes import TRAIN, wait_until

pytestmark = pytest.mark.cluster

HEARTBEAT = 5
ENDLESS = "training.max_updates=1000000"
PHASES = {"preparation": "prepare", "training": "train:8", "evaluation": "eval", "saving": "save:10"}


def static_node(cluster, start, run, node, workers, *overrides, fault=""):
    words = ["launcher=static", "launcher.nnodes=2", "launcher.master_addr=node1", "launcher.master_port=29500"]
    words += [f"launcher.node_rank={node}", f"launcher.nproc_per_node={workers}", f"env.data_dir=data{node}"]
    words += [f"distributed.heartbeat_timeout={HEARTBEAT}", "training.num_workers=1", *overrides]
    return lab_command(start, run, *words, program=cluster.train_on(f"node{node + 1}"), fault=fault)


def both_nodes(cluster, start, run, workers, *overrides, fault=""):
    return [static_node(cluster, start, run, node, workers, *overrides, fault=fault) for node in range(2)]


def assert_end(commands, since, limit, code=1):
    for command in commands:
        command.expect(code, deadline=max(0.0, since + limit - time.time()))
    for command in commands:
        command.assert_leaves_nothing(within=max(0.0, since + limit - time.time()))


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("first", [True, False], ids=["rank 0", "another rank"])
@pytest.mark.parametrize("action", ["raise", "KILL", "STOP"])
def test_a_fault_in_one_rank(cluster, start, tmp_path, action, first, phase):
    run, workers = tmp_path / "run", 2 if phase == "training" else 1
    rank, host = (0, "node1") if first else (2 * workers - 1, "node2")
    fault = f"{action}:{rank}:{PHASES[phase]}"
    if phase == "preparation":  # Meanwhile the other node is deep in a download of its own.
        fault += f",sleep100:{1 - rank}:prepare"
    words = ["training.checkpoint_interval=5", "distributed.prepare_on=node"]
    commands = both_nodes(cluster, start, run, workers, *words, fault=fault)
    struck = wait_until(
        lambda: [e for e in runs.events(run, "fault") if e["action"] == action], explain=lambda: commands[0].output
    )
    assert_end(commands, struck[0]["time"], 15 + HEARTBEAT * (action == "STOP"))
    for command in commands:
        assert command.output.splitlines()[-1].startswith(f"Error: rank {rank} on {host} failed"), command.output
    status = runs.status(run)
    assert (status["state"], status["failure"]["rank"], status["failure"]["host"]) == ("failed", rank, host)
    assert {"raise": "the planted fault", "KILL": "killed", "STOP": "frozen"}[action] in status["error"]
    if phase != "preparation":
        assert status["failure"]["update"] - {"training": 8, "evaluation": 20, "saving": 10}[phase] in (0, 1)
    if phase == "saving":
        runs.train(run, "training.max_updates=50")
        assert runs.events(run, "start")[-1]["update"] == (5 if action == "raise" else 10)  # The survivor's.


@pytest.mark.parametrize(("action", "rank"), [("KILL", 3), ("STOP", 0)])
def test_a_fault_under_srun_where_no_launcher_watches(cluster, start, tmp_path, action, rank):
    run = tmp_path / "run"
    srun = [cluster.client("srun"), "--nodes=2", "--ntasks-per-node=2", TRAIN]
    command = lab_command(
        start, run, f"distributed.heartbeat_timeout={HEARTBEAT}", program=srun, fault=f"{action}:{rank}:train:8"
    )
    (struck,) = wait_until(lambda: runs.events(run, "fault"), explain=lambda: command.output)
    assert command.wait(struck["time"] + 15 + HEARTBEAT * (action == "STOP") - time.time()) != 0
    assert command.output.count(f"Error: rank {rank} on node{1 + rank // 2} failed") == 3
    command.assert_leaves_nothing()


def test_after_a_cut_link_each_side_names_the_other(cluster, start, tmp_path):
    run = tmp_path / "run"
    commands = both_nodes(cluster, start, run, 2, ENDLESS)
    await_update(run, 5, commands[0])
    cluster.set_link("node2", "down")
    try:
        assert_end(commands, time.time(), HEARTBEAT + 15)
    finally:
        cluster.set_link("node2", "up")
    assert "Error: rank 2 on node2 failed" in commands[0].last_lines
    assert "Error: rank 0 on node1 failed" in commands[1].last_lines
    assert all("link to it is cut" in command.last_lines for command in commands)


@pytest.mark.parametrize("node", [0, 1])
def test_a_killed_launcher_ends_both_nodes(cluster, start, tmp_path, node):
    run = tmp_path / "run"
    commands = both_nodes(cluster, start, run, 2, ENDLESS)
    await_update(run, 5, commands[0])
    commands[node].process.kill()
    killed_at = time.time()
    assert_end([commands[1 - node]], killed_at, 15)
    commands[node].assert_leaves_nothing(within=killed_at + 15 - time.time())
    for words in (*(command.last_lines for command in commands), runs.status(run)["error"]):
        assert f"on node{node + 1} failed at update" in words
        assert "its launcher was killed" in words


@pytest.mark.parametrize(("node", "missing"), [(0, "ranks 2, 3 (node 1)"), (1, "rank 0 (node 0)")])
def test_a_node_that_never_starts_is_named_meanwhile_and_ends_the_job(cluster, start, tmp_path, node, missing):
    run = tmp_path / "run"
    command = static_node(cluster, start, run, node, 2, "distributed.timeout=9")
    wait_until(lambda: f"Waiting for {missing} to start" in command.output, explain=lambda: command.output)
    assert command.process.poll() is None
    assert_end([command], time.time(), 9 + 15)
    assert f"on node {1 - node} failed before the first update: it never came in 9 s" in command.last_lines
    assert node == 1 or missing in runs.status(run)["error"]


def test_a_save_may_take_45_seconds_after_any_warning_signal(cluster, start, tmp_path):
    """The three jobs run side by side, each under another launcher."""
    numbers = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
    words = [ENDLESS, "launcher.nproc_per_node=2", "training.checkpoint_interval=null"]
    words += ["callbacks.pace={_target_:lab.parts.Pace,seconds:0.2}"]
    program = cluster.train_on("node1")
    static = ["launcher.nnodes=1", "launcher.node_rank=0", "launcher.master_addr=node1", "launcher.master_port=29501"]
    launchers = [[], ["launcher=static", *static], ["launcher=elastic", "launcher.max_nodes=1"]]
    commands = {
        number: lab_command(start, tmp_path / number.name, *launcher, *words, program=program, fault="sleep45:0:save")
        for number, launcher in zip(numbers, launchers, strict=True)
    }
    for number, command in commands.items():
        await_update(tmp_path / number.name, 3, command)
        command.process.send_signal(number)
    for number, command in commands.items():
        command.expect(128 + number)
        status = runs.status(tmp_path / number.name)
        assert status["state"] == "interrupted"
        assert runs.checkpoints(tmp_path / number.name) == [f"update-{status['update']:08}"]


def test_a_job_that_is_suspended_as_a_whole_goes_on(cluster, start, tmp_path):
    run = tmp_path / "run"
    commands = both_nodes(cluster, start, run, 1, "callbacks.pace={_target_:lab.parts.Pace,seconds:0.1}")
    await_update(run, 5, commands[0])
    for number, pause in ((signal.SIGSTOP, 2 * HEARTBEAT), (signal.SIGCONT, 0)):
        for command in commands:
            command.signal_all(number)
        time.sleep(pause)
    assert_end(commands, time.time(), 60, code=0)
