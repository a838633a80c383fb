"""What every backend and launcher must do, and the runs that show it. The docs list both."""

import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support import runs
from tests.support.processes import ROOT
from tests.support.ranks import assert_finished

XLA_PYTHON = ROOT / ".venv-xla" / "bin" / "python"
EXPERIMENT = [
    *("optimizer=adamw", "optimizer.lr=0.01", "parameter_groups.no_decay=true", "training.clip_norm=0.5"),
    *("scheduler=multi_step", "scheduler.milestones=[5,15,25]", "scheduler.gamma=0.7"),
    *("training.max_updates=30", "training.checkpoint_interval=10"),
    *("callbacks.late._target_=lab.faults.Latecomer", "callbacks.moments._target_=lab.faults.Moments"),
]


@dataclass(frozen=True)
class Subject:
    """`ranks` are started from outside, as by torchrun. With one, `words` may have a launcher start `workers`."""

    words: str
    ranks: int = 1
    workers: int = 0
    python: Path = Path(sys.executable)
    model: tuple[str, ...] = ()

    @property
    def world_size(self):
        return self.workers or self.ranks

    @property
    def launch(self):
        """Subjects with the same one share their processes. XLA can neither enter SPMD late, nor leave it."""
        return self.ranks, self.python, bool(self.workers), "spmd" in self.words

    def experiment(self, *more):
        return [*EXPERIMENT, *self.model, *self.words.split(), *more]

    def jobs(self, name):
        """One run fails on this subject, goes on under ddp, and comes back to finish. Launches are dear."""
        fault = f"fault=raise:{self.world_size - 1}:train:13"
        jobs = {
            f"{name}/chain#fails": self.experiment(fault, "training.max_updates=15"),
            f"{name}/chain#ddp": [*EXPERIMENT, *self.model, "backend=ddp", "training.max_updates=20"],
            f"{name}/chain#ends": self.experiment(),
        }
        if not self.workers:
            jobs[f"{name}/unbroken"] = self.experiment()
            jobs[f"{name}/resumed#stops"] = self.experiment("fault=TERM:0:train:12")
            jobs[f"{name}/resumed#ends"] = self.experiment()
        return jobs


# Dropout draws other masks on another kind of device.
_XLA = {"python": XLA_PYTHON, "model": ("model.dropout=0",)}
BACKENDS = {
    "single": Subject("backend=single"),
    "ddp": Subject("backend=ddp backend.bucket_mb=0.0001", 3),
    "fsdp": Subject("backend=fsdp backend.shard_modules=[Linear]", 3),
    "horovod": Subject("backend=horovod", 3),
    **{f"deepspeed, stage {stage}": Subject(f"backend=deepspeed backend.stage={stage}", 3) for stage in (1, 2, 3)},
    "xla": Subject("backend=xla", **_XLA),
    "xla, SPMD": Subject("backend=xla backend.spmd=true", **_XLA),
    "a project's own": Subject("backend._target_=lab.backends.OverBarriers", 3),
}
_STATIC = "launcher.nnodes=1 launcher.node_rank=0 launcher.master_addr=127.0.0.1 launcher.master_port=29400"
LAUNCHERS = {
    "local": Subject("launcher.nproc_per_node=2 backend=fsdp", workers=2),
    "static": Subject(f"launcher=static {_STATIC} launcher.nproc_per_node=2", workers=2),
    "elastic": Subject(
        "launcher=elastic launcher.max_nodes=1 launcher.nproc_per_node=2 launcher.max_restarts=0", workers=2
    ),
    "horovod, with horovod": Subject("launcher=horovod launcher.workers=2 backend=horovod", workers=2),
    **{
        f"ray, with {backend}": Subject(f"launcher=ray launcher.workers=2 backend={backend}", workers=2)
        for backend in ("ddp", "fsdp", "horovod")
    },
}
SUBJECTS = BACKENDS | LAUNCHERS


@dataclass
class Evidence:
    subject: Subject
    folder: Path
    outcomes: dict  # By job, of each process that was started from outside.
    reference: Path  # The same experiment under `single`, without a break.

    @property
    def chain(self):
        return self.folder / "chain"

    def events(self, job, kind):
        began, ended = self.outcomes[job][0]["times"]
        return [
            event for event in runs.events(self.folder / job.partition("#")[0], kind) if began < event["time"] < ended
        ]


def prepared_once(evidence):
    ranks = list(range(evidence.subject.world_size))
    for job in ("chain#fails", "chain#ends"):
        assert [event["rank"] for event in evidence.events(job, "prepare began")] == [0]
        (prepared,), loads = evidence.events(job, "prepare ended"), evidence.events(job, "load")
        assert sorted({event["rank"] for event in loads}) == ranks
        assert min(event["time"] for event in loads) > prepared["time"]
        loopers = {(event["rank"], event["pid"]) for event in evidence.events(job, "update")}
        assert sorted(rank for rank, _ in loopers) == ranks
        pids = {pid for _, pid in loopers}
        assert len(pids) == len(ranks)
        assert (evidence.outcomes[job][0]["pid"] in pids) == (not evidence.subject.workers)  # A driver runs no loop.


def barriers(evidence):
    before, after = (evidence.events("chain#ends", f"{side} barrier") for side in ("before", "after"))
    assert len(before) == len(after) == evidence.subject.world_size
    assert before[-1]["time"] < after[0]["time"]
    # An engine's own timer would overrule distributed.timeout, and name no rank.
    assert all(seconds >= 7 * 24 * 3600 for event in after for seconds in event["timers"])


def same_weights(evidence):
    assert_finished(evidence.outcomes["chain#ends"])
    for run in ["chain", *["unbroken"] * (not evidence.subject.workers)]:
        assert runs.gap(evidence.folder / run, evidence.reference) <= 1e-5


def exact_evaluation(evidence):
    for outcome in evidence.outcomes["chain#ends"]:
        for split, expected in runs.result(evidence.reference).items():
            assert outcome["result"][split] == expected | {"loss": pytest.approx(expected["loss"], abs=1e-5)}


def resume(evidence):
    expected = runs.samples_by_update(evidence.reference)
    made = evidence.events("chain#ends", "update")
    assert sorted({event["update"] for event in made}) == list(range(21, 31))
    for update in range(21, 31):
        parts = [event for event in made if event["update"] == update]
        assert (sorted(number for part in parts for number in part["ids"]), parts[0]["lr"]) == expected[update]
    if not evidence.subject.workers:
        assert {outcome["code"] for outcome in evidence.outcomes["resumed#stops"]} == {143}
        assert runs.gap(evidence.folder / "resumed", evidence.folder / "unbroken") == 0


def to_and_from_ddp(evidence):
    assert_finished(evidence.outcomes["chain#ddp"])
    starts = [{event["update"] for event in evidence.events(f"chain#{job}", "start")} for job in ("ddp", "ends")]
    assert starts == [{10}, {20}]
    assert runs.gap(evidence.chain, evidence.reference) <= 1e-5


def error_on_one_rank(evidence):
    (fault,) = evidence.events("chain#fails", "fault")
    for outcome in evidence.outcomes["chain#fails"]:
        assert outcome["code"] == 1
        assert outcome["error"].startswith(f"rank {evidence.subject.world_size - 1} on ")
        assert outcome["error"].endswith("failed at update 13: RuntimeError: the planted fault")
        assert outcome["times"][1] - fault["time"] < 30


def teardown(evidence):
    assert {
        job: [outcome["left"] for outcome in ranks if outcome["left"]] for job, ranks in evidence.outcomes.items()
    } == {job: [] for job in evidence.outcomes}
    assert [path.name for path in (evidence.chain / ".live").iterdir() if path.is_dir()] == []


CHECKS = {
    "Prepared once": prepared_once,
    "Barriers": barriers,
    "Weights": same_weights,
    "Evaluation": exact_evaluation,
    "Resume": resume,
    "To and from `ddp`": to_and_from_ddp,
    "Error": error_on_one_rank,
    "Teardown": teardown,
}
