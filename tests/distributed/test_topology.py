import socket

import pytest
import torch

from framework.distributed.environment import read_topology, slurm_gpus_on_node, unused_slurm_nodes
from framework.distributed.placement import cpu_quota, place
from framework.errors import ConfigError
from framework.utils import cgroups, devices
from framework.utils.network import addresses_of
from tests.support import runs

BATCH = {
    "SLURM_JOB_ID": "9",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_NTASKS": "4",
    "SLURM_JOB_NUM_NODES": "2",
}
STEP = BATCH | {"SLURM_STEP_ID": "1", "SLURM_STEP_NUM_TASKS": "7", "SLURM_STEP_NUM_NODES": "4"}
STEP |= {"SLURM_STEP_TASKS_PER_NODE": "2(x3),1", "SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_NODEID": "2"}
MPI = {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}
MPI |= {"OMPI_COMM_WORLD_LOCAL_SIZE": "2", "OMPI_COMM_WORLD_NODE_RANK": "1"}
HOROVOD = {"HOROVOD_RANK": "2", "HOROVOD_SIZE": "3", "HOROVOD_LOCAL_RANK": "0", "HOROVOD_CROSS_RANK": "1"}
TORCHRUN = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "0"}
TORCHRUN |= {"MASTER_ADDR": "localhost", "MASTER_PORT": "29500", "TORCHELASTIC_RUN_ID": "none"}
MASTER = {"MASTER_ADDR": "job-master-0", "MASTER_PORT": "23456"}
PYXIS = STEP | MASTER | {"RANK": "5", "WORLD_SIZE": "7", "LOCAL_RANK": "1"}
TRAIN_JOB = {"PET_NNODES": "3", "PET_NODE_RANK": "2", "PET_NPROC_PER_NODE": "auto"}
TRAIN_JOB |= {f"PET_{name}": value for name, value in MASTER.items()}
PYTORCH_JOB = TRAIN_JOB | MASTER | {"PET_NPROC_PER_NODE": "8", "RANK": "2", "WORLD_SIZE": "24"}
MPICH = {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
A_TASK_A_NODE = STEP | {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_TASKS_PER_NODE": "1(x4)", "SLURM_PROCID": "2"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ("none", 0, 1, 0, 1, 0)),
        (BATCH, ("none", 0, 1, 0, 1, 0)),
        (STEP, ("slurm", 5, 7, 1, 2, 2)),
        (STEP | {"SLURM_PROCID": "6", "SLURM_LOCALID": "0", "SLURM_NODEID": "3"}, ("slurm", 6, 7, 0, 1, 3)),
        (BATCH | {"SLURM_STEP_ID": "4294967290", "SLURM_STEP_NUM_TASKS": "1"}, ("none", 0, 1, 0, 1, 0)),
        (STEP | MPI, ("mpi", 3, 4, 1, 2, None)),
        (STEP | MPI | HOROVOD, ("horovod", 2, 3, 0, 1, None)),
        (STEP | MPI | TORCHRUN, ("torchrun", 1, 2, 1, 2, 0)),
        (PYXIS, ("slurm", 5, 7, 1, 2, 2)),
        (TRAIN_JOB, ("kubernetes", 2, 3, 0, 1, 2)),
        (PYTORCH_JOB, ("kubernetes", 2, 3, 0, 1, 2)),
        (PYTORCH_JOB | TORCHRUN, ("torchrun", 1, 2, 1, 2, 0)),
        (STEP | MPICH, ("mpi", 3, 4, 1, 2, None)),
        (STEP | {"PMI_RANK": "5", "PMI_SIZE": "7"}, ("slurm", 5, 7, 1, 2, 2)),
        (STEP | {"RANK": "11", "WORLD_SIZE": "14", "LOCAL_RANK": "3"}, ("environment", 11, 14, 3, 1, None)),
    ],
)
def test_the_innermost_source_is_taken_whole(variables, expected):
    found = read_topology(variables)
    assert (found.source, found.rank, found.world_size, found.local_rank, found.local_size, found.node) == expected
    assert found.problem is None


def test_a_process_starts_workers_only_where_it_is_its_nodes_only_one():
    by_hand = MASTER | {"RANK": "1", "WORLD_SIZE": "2"}
    in_container = A_TASK_A_NODE | MASTER | {"RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "0"}
    nodes = [by_hand, in_container, TRAIN_JOB, PYTORCH_JOB, MPICH | {"MPI_LOCALNRANKS": "1"}]
    last_of_uneven = STEP | {"SLURM_PROCID": "6", "SLURM_NODEID": "3"}
    workers = [by_hand | {"LOCAL_RANK": "0"}, by_hand | {"MASTER_ADDR": "localhost"}, PYXIS, MPICH, last_of_uneven]
    assert [read_topology(variables).leads_node for variables in nodes + workers] == [True] * 5 + [False] * 5
    assert [read_topology(variables).workers_per_node for variables in (TRAIN_JOB, PYTORCH_JOB)] == [None, 8]
    assert {read_topology(variables).address for variables in nodes[:4]} == {("job-master-0", 23456)}


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        (
            STEP | {"RANK": "0", "WORLD_SIZE": "1"},
            "RANK=0 and WORLD_SIZE=1 contradict SLURM_PROCID=5 and SLURM_STEP_NUM",
        ),
        (A_TASK_A_NODE | {"RANK": "2", "WORLD_SIZE": "32"}, "WORLD_SIZE=32 contradict SLURM_PROCID=2"),
        (PYXIS | {"RANK": "0"}, "RANK=0 and WORLD_SIZE=7 contradict"),
        (PYTORCH_JOB | {"WORLD_SIZE": "4"}, "contradict PET_NODE_RANK=2 and PET_NNODES=3"),
        (MPICH | {"RANK": "0", "WORLD_SIZE": "2"}, "contradict PMI_RANK=3 and PMI_SIZE=4"),
        ({"PET_NNODES": "1:4"}, "launcher=elastic launcher.min_nodes=1 launcher.max_nodes=4"),
    ],
)
def test_variables_that_contradict_each_other_start_no_smaller_job(variables, words, tmp_path, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=words):
        runs.train(tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_link_local_address_is_tried_last(monkeypatch):
    known = {"node1": [("fe80::1", 0, 0, 2), ("2001:db8::1", 0, 0, 0)], "192.0.2.1": [("192.0.2.1", 0)]}

    def look_up(host, *_, **__):
        if host not in known:
            raise socket.gaierror
        return [(None, None, None, None, place) for place in known[host]]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    assert addresses_of(["unknown", "node1", "192.0.2.1"]) == ["2001:db8::1", "192.0.2.1", "fe80::1%2"]


def test_torchruns_port_is_never_bound_again():
    assert read_topology(TORCHRUN).address is None


def test_each_step_and_restart_meets_under_another_key():
    steps = [STEP, STEP | {"SLURM_STEP_ID": "2"}, STEP | {"SLURM_RESTART_COUNT": "1"}, STEP | {"SLURM_JOB_ID": "10"}]
    assert len({read_topology(step).job for step in steps}) == 4


def test_a_batch_script_without_srun_is_noticed():
    assert (unused_slurm_nodes(BATCH), unused_slurm_nodes(STEP), unused_slurm_nodes({})) == (1, 0, 0)


@pytest.mark.parametrize(("name", "value"), [("RANK", "two"), ("RANK", "2")])
def test_impossible_variables_are_refused(name, value):
    with pytest.raises(ConfigError, match=r"RANK|rank 2"):
        read_topology(TORCHRUN | {name: value})


def test_open_mpi_variables_alone_name_the_missing_setting(tmp_path, monkeypatch):
    for name, value in MPI.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=r"launcher\.master_addr"):
        runs.train(tmp_path / "run")


def test_a_task_that_sees_one_gpu_uses_it_whatever_its_local_rank(monkeypatch):
    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda: torch.device("cuda"))
    for visible, expected in ((1, [0] * 4), (4, [0, 1, 2, 3])):
        monkeypatch.setattr("torch.cuda.device_count", lambda visible=visible: visible)
        assert [str(devices.choose("auto", local_rank)) for local_rank in range(4)] == [f"cuda:{n}" for n in expected]
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    with pytest.raises(ConfigError, match="no such GPU is visible"):
        devices.choose("cuda")


def member(host, cpus, addresses=("127.0.0.1", "127.0.0.1"), quota=None):
    return {"host": host, "node": None, "cpus": list(cpus), "quota": quota, "addresses": addresses}


def test_hosts_number_the_nodes_and_ranks_get_their_share_of_cores_and_the_right_address():
    remote = ("192.0.2.2", "192.0.2.1")
    ranks = [
        member("a", range(8)),
        member("b", range(2), remote),
        member("a", range(8)),
        member("b", range(2, 8), remote),
    ]
    places = place(ranks)
    assert [(found.node, found.leads_node) for found in places] == [(0, True), (1, True), (0, False), (1, False)]
    assert [found.cores for found in places] == [4, 2, 4, 6]
    assert [found.address for found in places] == ["192.0.2.1", "192.0.2.2"] * 2


def test_a_containers_quota_limits_the_cores():
    assert place([member("a", range(64), quota=6.0)] * 2)[0].cores == 3


@pytest.mark.parametrize(
    ("line", "files", "expected"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 2.5),
        ("4:cpu,cpuacct:/docker/a", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 12),
    ],
)
def test_the_quota_is_the_least_that_slurm_or_a_cgroup_gives(tmp_path, monkeypatch, line, files, expected):
    for name, text in {"groups": line, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_OWN_GROUPS", tmp_path / "groups")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "12")
    assert cpu_quota() == expected


def test_gpus_that_are_bound_to_tasks_are_not_taken_for_the_nodes():
    assert slurm_gpus_on_node(STEP | {"SLURM_GPUS_ON_NODE": "4"}) == 4
    assert slurm_gpus_on_node(STEP | {"SLURM_GPUS_ON_NODE": "1", "SLURM_GPUS_PER_TASK": "1"}) is None
    for tres, gpus in {"cpu=4": 4, "cpu:4": 4, "cpu=4,gres/gpu=1": None, "gres:gpu:a100:1": None}.items():
        assert slurm_gpus_on_node(STEP | {"SLURM_GPUS_ON_NODE": "4", "SLURM_TRES_PER_TASK": tres}) == gpus
