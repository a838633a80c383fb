"""Two nodes of two workers, under every launch form."""

import pytest

from tests.support import runs
from tests.support.launches import assert_prepared_once, await_update, lab_command
from tests.support.processes import BIN, TRAIN, wait_until

pytestmark = pytest.mark.cluster

TWO = "launcher.nproc_per_node=2"
FORMS = [
    "srun, a task a node",
    "srun, a task a worker",
    "static",
    "torchrun",
    "srun torchrun",
    "mpirun",
    "mpirun, a task a node",
]


def launch(form, cluster, start, run, *overrides, fault=""):
    """Return the started commands: one for each node, or one for both."""

    def command(program, *words):
        return lab_command(start, run, *words, *overrides, program=program, fault=fault)

    srun = [cluster.client("srun"), "--nodes=2", "--label"]
    torchrun = [BIN / "torchrun", "--nnodes=2", "--nproc-per-node=2"]
    if form == "srun, a task a node":
        return [command([*srun, "--ntasks-per-node=1", TRAIN], TWO)]
    if form == "srun, a task a worker":
        return [command([*srun, "--ntasks-per-node=2", TRAIN])]
    if form == "srun torchrun":
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=node1:29400", "--rdzv-id=job"]
        return [command([*srun, "--ntasks-per-node=1", *torchrun, *rendezvous, "-m", "framework"])]
    if form == "static":
        words = [
            "launcher=static",
            "launcher.nnodes=2",
            "launcher.master_addr=node1",
            "launcher.master_port=29500",
            TWO,
        ]
        return [command([*cluster.on(f"node{n + 1}"), TRAIN], *words, f"launcher.node_rank={n}") for n in range(2)]
    if form == "torchrun":
        torchrun += ["--master-addr=node1", "--master-port=29501"]
        return [
            command([*cluster.on(f"node{n + 1}"), *torchrun, f"--node-rank={n}", "-m", "framework"]) for n in range(2)
        ]
    # Open MPI starts its daemons through srun, inside an allocation.
    spawns = form == "mpirun, a task a node"
    mpirun = [
        "mpirun",
        "--allow-run-as-root",
        "--bind-to",
        "none",
        "--tag-output",
        "--npernode",
        "1" if spawns else "2",
    ]
    return [command([cluster.client("salloc"), "--nodes=2", "--ntasks-per-node=2", *mpirun, TRAIN], *[TWO] * spawns)]


@pytest.mark.parametrize("form", FORMS)
def test_data_is_prepared_once_and_the_result_is_one_processs(cluster, start, tmp_path, one_process, form):
    run = tmp_path / "run"
    for command in launch(form, cluster, start, run, fault="sleep2:0:prepare"):
        command.expect(0)
        command.assert_leaves_nothing()
    assert_prepared_once(run, world_size=4)
    hosts = {event["rank"]: event["host"] for event in runs.events(run, "update")}
    assert hosts[0] == hosts[1] != hosts[2] == hosts[3]
    assert "nodes: 2" in (run / "logs" / "rank0.log").read_text()
    assert runs.gap(run, one_process) < 1e-5


@pytest.mark.parametrize(
    ("form", "fault", "words"),
    [*((form, "raise", "the planted fault") for form in FORMS[:3]), (FORMS[1], "barrier", "cannot hold a barrier")],
)
def test_a_failed_preparation_ends_every_node_with_rank_zeros_cause(cluster, start, tmp_path, form, fault, words):
    run = tmp_path / "run"
    commands = launch(form, cluster, start, run, fault=f"{fault}:0:prepare")
    wait_until(lambda: runs.events(run, "fault"), explain=lambda: commands[0].output)
    for command in commands:
        command.expect(1, deadline=30)
        command.assert_leaves_nothing()
    tasks = [command.output for command in commands]
    if form != "static":
        lines = commands[0].output.splitlines()
        tasks = [
            "\n".join(line for line in lines if line.startswith(f"{n}:")) for n in range(2 if "node" in form else 4)
        ]
        assert all(f"srun: error: {node}" in commands[0].output for node in ("node1", "node2"))
    for output in tasks:
        assert "Error: rank 0 on node1 failed before the first update" in output
        assert words in output
    assert not runs.events(run, "load")


def test_with_node_local_disks_each_nodes_first_rank_prepares(cluster, start, tmp_path):
    run = tmp_path / "run"
    launch("mpirun", cluster, start, run, "distributed.prepare_on=node", "training.max_updates=2")[0].expect(0)
    assert sorted((event["rank"], event["host"]) for event in runs.events(run, "prepare ended")) == [
        (0, "node1"),
        (2, "node2"),
    ]


def test_a_requeued_job_saves_and_goes_on_even_with_resume_false(cluster, start, tmp_path, one_process):
    run = tmp_path / "run"
    script = tmp_path / "job.sh"
    script.write_text('#!/bin/bash\n[ -n "$SLURM_RESTART_COUNT" ] || export LAB_PACE=1\nsrun "$@"\n')
    sbatch = [cluster.client("sbatch"), "--wait", "--parsable", "--nodes=2", "--ntasks-per-node=1", script, TRAIN]
    pace = "callbacks.pace={_target_:lab.parts.Pace,seconds:0}"
    job = lab_command(start, run, TWO, pace, "checkpoint.resume=false", program=sbatch)
    await_update(run, 3, job)
    start(cluster.client("scontrol"), "requeue", job.output.strip()).expect(0)
    job.expect(0)
    starts = [event["update"] for event in runs.events(run, "start") if event["rank"] == 0]
    assert len(starts) == 2
    assert 3 <= starts[1] < 50
    assert runs.gap(run, one_process) < 1e-5
