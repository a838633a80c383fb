"""Clusters that are not the tests' own. Containers and pods are simulated through their variables, on real hosts."""

import re
import shlex
import sys

import pytest

from tests.support import docs, runs
from tests.support.launches import assert_prepared_once, lab_command
from tests.support.processes import BIN, ROOT, TRAIN

pytestmark = pytest.mark.cluster

TWO = "launcher.nproc_per_node=2"
NODES = ("node1", "node2")
# What enroot's hook for PyTorch images exports in each task.
PYXIS = "RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID"
PYXIS += ' MASTER_ADDR=node1 MASTER_PORT=29600 exec "$@"'


def pod(number, port):
    """As Kubeflow's operator sets them for two pods with nprocPerNode: 2."""
    master = {"MASTER_ADDR": "node1", "MASTER_PORT": port}
    variables = master | {f"PET_{name}": value for name, value in master.items()}
    return variables | {
        "RANK": number,
        "WORLD_SIZE": 4,
        "PET_NODE_RANK": number,
        "PET_NNODES": 2,
        "PET_NPROC_PER_NODE": 2,
    }


def recipe(start):
    (text,) = [text for _, text in docs.blocks(ROOT / "docs" / "clusters.md") if text.startswith(start)]
    return text


@pytest.mark.parametrize("form", ["container", "pods", "mpich"])
def test_every_worker_trains(cluster, start, tmp_path, one_process, form):
    run = tmp_path / "run"
    if form == "pods":
        assert re.search(r"nprocPerNode: .*\n(.*\n)+ +command: \[train, ", recipe("# job.yaml"))
        programs = [[*cluster.on(node), TRAIN] for node in NODES]
        commands = [lab_command(start, run, program=own, env=pod(number, 29601)) for number, own in enumerate(programs)]
    elif form == "container":
        line = recipe("srun --nodes=2 --ntasks-per-node=1 --gpus").replace("\\\n", "")
        options = [
            word for word in shlex.split(line.partition(" train ")[0])[1:] if not re.search("container|gpus", word)
        ]
        commands = [
            lab_command(start, run, TWO, program=[cluster.client("srun"), *options, "sh", "-c", PYXIS, "-", TRAIN])
        ]
    else:
        mpiexec = [cluster.client("salloc"), "--nodes=2", "mpiexec.hydra", "-n", "4", "-ppn", "2", TRAIN]
        commands = [lab_command(start, run, program=mpiexec)]
    for command in commands:
        command.expect(0)
    assert_prepared_once(run, world_size=4)
    hosts = {event["rank"]: event["host"] for event in runs.events(run, "update")}
    assert hosts[0] == hosts[1] != hosts[2] == hosts[3]
    assert runs.gap(run, one_process) < 1e-5


def test_train_in_the_shell_of_several_tasks_names_the_command_to_use(cluster, start):
    terminal = "import os, pty, sys; "
    terminal += "main, own = os.pipe(); os.write(own, sys.argv[1].encode()); os.dup2(main, 0); pty.spawn(sys.argv[2:])"
    typed = f"{TRAIN} config=digits; echo code $?; exit\n"
    output = start(sys.executable, "-c", terminal, typed, cluster.client("srun"), "-n4", "--pty", "bash").expect(0, 90)
    assert re.search(r"one of the 4 tasks of `srun --pty`.*`srun --overlap --ntasks=4 train.*code 2", output, re.DOTALL)


def test_a_loopback_address_for_several_machines_exits_2_on_each(cluster, start, tmp_path):
    words = ["launcher=static", "launcher.nnodes=2", "launcher.master_addr=localhost", "launcher.master_port=29602"]
    commands = [
        lab_command(start, tmp_path / "run", *words, f"launcher.node_rank={number}", program=cluster.train_on(node))
        for number, node in enumerate(NODES)
    ]
    for command in commands:
        assert "Set launcher.master_addr to a name of rank 0's machine" in command.expect(2)
        command.assert_leaves_nothing()


def test_doctor_shows_each_rank_and_leaves_nothing(cluster, start, tmp_path):
    srun = [cluster.client("srun"), "--nodes=2", "--ntasks-per-node=1"]
    output = start(*srun, BIN / "lockstep", "doctor", TWO).expect(0)
    assert output.count("Ranks come from the variables of a SLURM step") == 1
    rows = re.findall(r"(?m)^(\d) +(node\d) +(\d) +cpu +\d+ +10\.77\.0\.1\d +seen$", output)
    assert rows == [("0", "node1", "0"), ("1", "node1", "0"), ("2", "node2", "1"), ("3", "node2", "1")]
    assert re.search(r"One all-reduce of 4 MiB took [\d.]+ ms, with backend=ddp", output)
    assert not (tmp_path / "runs").exists()


def test_doctor_names_the_node_that_has_a_disk_of_its_own(cluster, start, tmp_path):
    (tmp_path / "runs").mkdir()
    own_disk = ["sh", "-c", 'mount -t tmpfs none runs && exec "$@"', "-"]
    commands = [
        start(
            *cluster.on(node),
            *own_disk * number,
            BIN / "lockstep",
            "doctor",
            "launcher.nproc_per_node=1",
            env=pod(number, 29603) | {"LOCKSTEP_JOB_TOKEN": "since they share no disk"},
        )
        for number, node in enumerate(NODES)
    ]
    for command in commands:
        assert "node2 cannot see or write" in command.expect(1)
