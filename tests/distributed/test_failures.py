"""Two ranks that no launcher watches: whatever goes wrong, both stop soon, with one cause, and leave nothing."""

import pytest

from tests.support import runs
from tests.support.ranks import assert_finished, run_jobs

pytestmark = [pytest.mark.ranks, pytest.mark.timeout(500)]

SHORT = "training.max_updates=12"
BRANCHING = ["model={_target_:lab.parts.Branching}", "backend=fsdp", "backend.shard_modules=[body,rare]"]
SAVING = ["training.checkpoint_interval=2", "training.sampling=sequential", "dataset.flaw=poison"]
JOBS = {
    "clean": [
        SHORT,
        "training.num_workers=1",
        "callbacks.meddler={_target_:lab.parts.Meddler}",
        "training.deterministic=true",
    ],
    "prepare-raises": ["fault=raise:0:prepare"],
    "prepare-barrier": ["fault=barrier:0:prepare"],
    "slow-prepare": [SHORT, "fault=sleep6:0:prepare", "distributed.timeout=4"],
    "train-raises": ["fault=raise:0:train:3", "training.num_workers=1"],
    "val-raises": ["fault=raise:1:eval"],
    "val-raises-fsdp": ["fault=raise:1:eval", "backend=fsdp"],
    "save-raises": ["fault=raise:0:save:10", "training.checkpoint_interval=5"],
    "unreadable": ["dataset.flaw=unreadable", "training.num_workers=2"],
    "nan": SAVING,
    "nan-bf16": [*SAVING, "training.precision=bf16"],
    "barriers": ["callbacks.own={_target_:lab.parts.OwnBarrier}"],
    "stuck": ["fault=sleep7:1:train:3", "distributed.timeout=4"],
    "skipped-module": [*BRANCHING, "distributed.timeout=4"],
    "shorter": ["dataset.flaw='shorter on rank 1'"],
    "unsorted": ["dataset={_target_:lab.parts.Listing,root:files,unsorted:true}", "distributed.prepare_on=node"],
    "self-sharding": ["dataset={_target_:lab.parts.Streams,kind:self-sharding}", "training.num_workers=2"],
    "other-settings": ["optimizer.lr='${oc.decode:${oc.env:RANK}}'"],
    "micro-batches": ["training.sync_batchnorm=true"],
    "ctrl-c": ["fault=INT:1:train:5", "training.num_workers=1"],
    "ctrl-c-fsdp": ["fault=INT:0:train:5", "backend=fsdp"],
    "signal-in-prepare": ["fault=USR1:0:prepare"],
    "timed-saves": [
        SHORT,
        "callbacks.pace={_target_:lab.parts.Pace,seconds:0.05}",
        "training.checkpoint_minutes=0.002",
        "training.deterministic=true",  # As in "clean", with which it is compared.
        "checkpoint.max_to_keep=null",
    ],
}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("failures")
    (folder / "files").mkdir()
    for number in range(20):
        (folder / "files" / str(number)).write_text("1")
    return folder, run_jobs(folder, 2, JOBS)


def cause(lab, name, code=1):
    """The one error that both ranks give."""
    ranks = lab[1][name]
    assert [rank["code"] for rank in ranks] == [code, code], ranks
    assert ranks[0]["error"] == ranks[1]["error"]
    assert max(rank["seconds"] for rank in ranks) < 15
    return ranks[0]["error"]


def test_teardown_after_success_failure_and_ctrl_c_leaves_nothing(lab):
    assert {name: rank["left"] for name, ranks in lab[1].items() for rank in ranks if rank["left"]} == {}


@pytest.mark.parametrize(
    ("name", "rank", "when"),
    [
        ("prepare-raises", 0, "before the first update"),
        ("train-raises", 0, "at update 3"),
        ("val-raises", 1, "at update 20"),
        ("val-raises-fsdp", 1, "at update 20"),
        ("save-raises", 0, "at update 10"),
    ],
)
def test_an_exception_is_the_cause_on_every_rank_and_in_the_status(lab, name, rank, when):
    error = cause(lab, name)
    assert error.startswith(f"rank {rank} on ")
    assert error.endswith(f"failed {when}: RuntimeError: the planted fault")
    assert (runs.status(lab[0] / name)["state"], runs.status(lab[0] / name)["error"]) == ("failed", error)


def test_a_failed_save_leaves_the_checkpoint_before_it(lab):
    assert runs.checkpoints(lab[0] / "save-raises") == ["update-00000005"]


def test_a_barrier_in_prepare_data_fails_at_once_with_the_remedy(lab):
    assert "One rank runs 'prepare_data' alone" in cause(lab, "prepare-barrier")
    assert not runs.events(lab[0] / "prepare-barrier", "load")


def test_a_preparation_longer_than_the_timeout_is_no_hang(lab):
    assert_finished(lab[1]["slow-prepare"])


def test_an_error_in_a_loader_worker_stops_all_ranks_with_its_own_words(lab):
    assert "sample-50.jpg is cut short" in cause(lab, "unreadable", code=2)


@pytest.mark.parametrize("name", ["nan", "nan-bf16"])
def test_a_nan_on_rank_one_names_the_update_and_ids_and_reaches_no_checkpoint(lab, name):
    error = cause(lab, name)
    assert error.startswith("rank 1 on ")
    assert "at update 3: the loss 'cross_entropy' is nan on the samples with ids 32, 33, 34, 35." in error
    assert runs.checkpoints(lab[0] / name) == ["update-00000002"]


def test_ranks_at_different_barriers_fail_at_once(lab):
    error = cause(lab, "barriers")
    assert "'only for rank 0'" in error
    assert "'only for rank 1'" in error


def test_a_stuck_rank_is_named_with_who_waits_and_every_stack_is_logged(lab):
    error = cause(lab, "stuck")
    assert error.startswith("rank 1 on ")
    assert "Waiting in a collective" in error
    assert "Missing, in _act (" in error
    logs = lab[0] / "stuck" / "logs"
    assert "in all_reduce" in (logs / "rank0.log").read_text()
    assert "time.sleep(" in (logs / "rank1.log").read_text()


def test_a_sharded_module_that_one_rank_skips_is_named(lab):
    error = cause(lab, "skipped-module")
    assert "sharded module rare" in error
    assert "backend.shard_modules" in error


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("shorter", "the length of the train split is 100 here, and 101 on rank 0"),
        ("unsorted", "sample 0 of the train split is id 9 here, and id 0 on rank 0"),
        ("self-sharding", "Remove any use of get_worker_info"),
        ("other-settings", "optimizer.lr is '1' for rank 1"),
        ("micro-batches", "needs one micro-batch a rank"),
    ],
)
def test_what_would_be_silently_wrong_is_refused(lab, name, words):
    assert words in cause(lab, name, code=2)
    assert name == "self-sharding" or not runs.events(lab[0] / name, "update")


@pytest.mark.parametrize("name", ["ctrl-c", "ctrl-c-fsdp"])
def test_ctrl_c_to_one_rank_makes_all_save_one_update(lab, name):
    update = runs.status(lab[0] / name)["update"]
    assert f"Interrupted by SIGINT. Saved at update {update};" in cause(lab, name, code=130)
    assert update in (5, 6)
    assert runs.checkpoints(lab[0] / name) == [f"update-{update:08}"]
    assert runs.status(lab[0] / name)["state"] == "interrupted"


def test_a_signal_during_preparation_stops_all_ranks(lab):
    assert cause(lab, "signal-in-prepare", code=138) == "Interrupted by SIGUSR1."


def test_saves_by_the_clock_change_nothing(lab):
    assert len(runs.checkpoints(lab[0] / "timed-saves")) > 2
    assert runs.gap(lab[0] / "timed-saves", lab[0] / "clean") == 0
