"""The config decides the result. One launch for each world size runs every case; the tests compare the folders."""

import json
import shutil

import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score

import framework
from framework.checkpoint.format import SavedState
from tests.support import runs
from tests.support.ranks import assert_finished, run_jobs
from tests.support.runs import gap
from tests.training.plain_loop import train_plainly

pytestmark = [pytest.mark.ranks, pytest.mark.slow, pytest.mark.timeout(900)]

BUCKETS = ["backend=ddp", "backend.bucket_mb=1e-4"]  # Or these small models would be summed in one micro-batch.
BACKENDS = {"ddp": ["backend=ddp"], "fsdp": ["backend=fsdp", "backend.shard_modules=[body,head]"]}
SHORT = "training.max_updates=12"
SKLEARN = [
    "metrics.f1={_target_:torchmetrics.F1Score,task:multiclass,average:macro}",
    "metrics.auc={_target_:torchmetrics.AUROC,task:multiclass}",
    "prediction.split=val",
    SHORT,
]
STATEFUL = [
    "optimizer={_target_:torch.optim.AdamW,lr:0.02}",
    "scheduler={_target_:torch.optim.lr_scheduler.MultiStepLR,milestones:[11,20],gamma:0.5,interval:update}",
    "callbacks.ema={_target_:framework.training.EMA,decay:0.9}",
    "training.clip_norm=0.5",
    "training.max_updates=30",
]
TOKENS = ["dataset={_target_:lab.parts.Tokens}", "model.dropout=0", "training.sampling=sequential"]
TOKENS += ["training.max_updates=6", "training.log_interval=1"]
BRANCHING = ["model={_target_:lab.parts.Branching}", "losses.own={_target_:framework.losses.ModelLoss,weight:0.01}"]
STREAM = ["dataset={_target_:lab.parts.Streams}", "training.max_updates=null", "training.max_epochs=2"]
SHARDED = [*STREAM, "dataset.kind=sharded"]
# The weight makes the first gradients overflow, so that the scale leaves its first value.
FP16 = ["training.precision=fp16", SHORT, "losses.cross_entropy.weight=8", "optimizer.lr=0.01"]
FP16 += ["training.checkpoint_interval=1", "checkpoint.max_to_keep=null"]

# Each runs on one process, and on three ranks under both backends.
RAGGED = {
    "stateful": STATEFUL,
    "tokens": TOKENS,
    "class-weights": ["losses.cross_entropy.class_weights=[1,1,9]", "model.dropout=0", SHORT],
    "one-micro-batch-a-rank": ["training.micro_batch_size=null", "model.dropout=0", SHORT],
    "tiny-splits": ["dataset.size=2", "dataset.val_size=1", "dataset.test_size=2", SHORT],
    "balanced": ["training.sampling=balanced", SHORT],
    "stream": STREAM,
    "stop": ["callbacks.stop={_target_:lab.parts.StopOnLastRank,update:9}"],
    "sync-norm": [
        "model.norm=true",
        "model.dropout=0",
        "training.sync_batchnorm=true",
        "dataset.size=100",
        "training.micro_batch_size=null",
        SHORT,
    ],
    "unfrozen": ["model={_target_:lab.parts.Awkward}", "callbacks.thaw={_target_:lab.parts.Thaw}", SHORT],
    "meta": ["training.meta_init=true", SHORT],
}
# Micro-batches of four: BatchNorm over two samples would blow up the rounding.
NORM = ["model.norm=true", "dataset.size=100", "training.batch_size=16", SHORT]


def common_jobs(world):
    jobs = {
        f"noisy-{world}-{backend}-{workers}": [*choice, f"training.num_workers={workers}"]
        for backend, choice in BACKENDS.items()
        for workers in (0, 2)
    }
    return jobs | {f"sklearn-{world}": SKLEARN, f"sklearn-{world}#predict": [*SKLEARN, "run_type=predict"]}


def stopped_and_continued(name, words, update):
    return {f"{name}#stop": [*words, f"fault=TERM:*:train:{update}"], name: words}


def three_rank_jobs():
    jobs = common_jobs(3)
    for backend, choice in BACKENDS.items():
        jobs |= {f"{name}-{backend}": [*words, *choice] for name, words in RAGGED.items()}
        jobs |= {f"branching-{backend}": [*BRANCHING, f"backend={backend}"], f"norm-{backend}": [*NORM, *choice]}
        jobs |= stopped_and_continued(f"resumed-{backend}", [*STATEFUL, *choice], 10)
    jobs |= {f"{name}-buckets": [*RAGGED[name], *BUCKETS] for name in ("stateful", "unfrozen")}
    jobs |= {"branching-buckets": [*BRANCHING, *BUCKETS]}
    jobs |= stopped_and_continued("resumed-buckets", [*STATEFUL, *BUCKETS], 10)
    jobs["recomputed"] = [*NORM, *BACKENDS["fsdp"], "backend.activation_checkpointing=true"]
    jobs["moved-to-fsdp#stop"] = [*STATEFUL, "fault=TERM:*:train:10"]
    jobs |= {"sharded": SHARDED} | stopped_and_continued("sharded-resumed", [*SHARDED, "training.num_workers=2"], 5)
    return jobs


def two_rank_jobs():
    fsdp = BACKENDS["fsdp"]
    jobs = common_jobs(2) | {"fp16": [*FP16, *fsdp]} | stopped_and_continued("fp16-resumed", [*FP16, *fsdp], 5)
    jobs["graphs"] = [*STATEFUL, *BUCKETS, "training.cuda_graph=true"]
    jobs["background"] = [*STATEFUL, *fsdp, "training.checkpoint_interval=4", "training.cuda_graph=true"]
    jobs["moved-to-fsdp"] = [*STATEFUL, *fsdp]
    jobs["resharded#2"] = [*STATEFUL, *fsdp, "fault=TERM:*:train:10"]
    jobs["stream-moved#2"] = [*STREAM, "fault=TERM:*:train:3"]
    jobs["fine-tuned"] = [*fsdp, SHORT, "checkpoint.init_from=noisy-3-ddp-0", "checkpoint.init_mapping={body:body}"]
    return jobs


def four_rank_jobs():
    jobs = common_jobs(4) | {"noisy-4-fsdp-0#predict": [*BACKENDS["fsdp"], "run_type=predict"]}
    return jobs | {"resharded#4": [*STATEFUL, *BACKENDS["fsdp"], "fault=TERM:*:train:21"], "stream-moved#4": STREAM}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exact")
    outcomes = run_jobs(folder, 3, three_rank_jobs()) | run_jobs(folder, 2, two_rank_jobs())
    outcomes |= run_jobs(folder, 4, four_rank_jobs())
    for name, words in (common_jobs(1) | RAGGED | {"noisy": [], "branching": BRANCHING, "norm": NORM}).items():
        runs.train(folder / name.partition("#")[0], *words)
    return folder, outcomes


@pytest.fixture
def folder(lab):
    return lab[0]


@pytest.fixture
def outcomes(lab):
    return lab[1]


def assert_like_logs(first, second, tolerance=1e-5):
    assert [row.keys() for row in runs.history(first)] == [row.keys() for row in runs.history(second)]
    for ours, theirs in zip(runs.history(first), runs.history(second), strict=True):
        assert ours.pop("grad_norm", 0) == pytest.approx(theirs.pop("grad_norm", 0), rel=10 * tolerance)  # Of any size.
        assert ours == pytest.approx(theirs, abs=tolerance)


def test_every_job_ends_as_planned_and_leaves_nothing(outcomes):
    for name, ranks in outcomes.items():
        code = 2 if name == "stream-moved#4" else 143 if name.endswith(("#stop", "#2", "#4")) else 0
        assert [rank["code"] for rank in ranks] == [code] * len(ranks), (name, ranks)
        assert not any(rank["left"] for rank in ranks), (name, ranks)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("world", [1, 2, 3, 4])
def test_weights_do_not_depend_on_the_layout(folder, world, backend, workers):
    run = folder / f"noisy-{world}-{backend}-{workers}"
    assert (runs.status(run)["world_size"], runs.status(run)["update"]) == (world, 50)
    assert gap(run, folder / "noisy") < 1e-5
    assert runs.samples_by_update(run) == runs.samples_by_update(folder / "noisy")
    assert_like_logs(run, folder / "noisy")


def test_a_plain_loop_agrees_and_the_comparison_can_fail(folder, tmp_path):
    first, last = train_plainly()
    assert gap(last, folder / "noisy-3-fsdp-2") < 1e-5
    assert gap(first, last) > 0.1
    runs.train(tmp_path / "other", "training.seed=1")
    assert gap(tmp_path / "other", folder / "noisy") > 0.1


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", [*RAGGED, "branching"])
def test_ragged_cases_on_three_ranks_equal_one_process(folder, case, backend):
    assert gap(folder / f"{case}-{backend}", folder / case) < 1e-5
    assert_like_logs(folder / f"{case}-{backend}", folder / case)


@pytest.mark.parametrize("case", ["tokens", "class-weights"])
def test_any_cut_of_the_batch_equals_one_micro_batch(folder, tmp_path, case):
    runs.train(tmp_path / "whole", *RAGGED[case], "training.micro_batch_size=null")
    assert gap(tmp_path / "whole", folder / f"{case}-ddp") < 1e-5
    assert_like_logs(tmp_path / "whole", folder / f"{case}-ddp")


def test_an_update_with_every_target_masked_has_loss_zero(folder):
    losses = {row["update"]: row["loss"] for row in runs.history(folder / "tokens-fsdp") if row["split"] == "train"}
    assert losses[2] == losses[5] == 0
    assert all(0 < losses[update] < 5 for update in (1, 3, 4, 6))


def test_losses_that_only_some_micro_batches_report_are_combined_by_name(folder):
    row = runs.history(folder / "branching-ddp")[0]
    parts = row["loss/cross_entropy"] + 0.01 * (row["loss/own/size"] + row["loss/own/rare"])
    assert row["loss"] == pytest.approx(parts)


def test_a_stop_from_one_rank_ends_all_at_that_update_with_one_save(folder, outcomes):
    assert_finished(outcomes["stop-ddp"])
    assert max(runs.samples_by_update(folder / "stop-ddp")) == 9
    assert runs.checkpoints(folder / "stop-ddp") == ["update-00000009"]


def test_plain_batch_norm_keeps_the_weights_and_fillers_leave_its_statistics_alone(folder):
    assert gap(folder / "norm-ddp", folder / "norm") < 1e-5
    assert gap(folder / "norm-fsdp", folder / "norm-ddp") < 1e-5
    assert gap(folder / "recomputed", folder / "norm-fsdp") == 0
    # A full batch has four micro-batches, and the epoch's last has one.
    assert runs.weights(folder / "norm-ddp")["body.1.num_batches_tracked"] == 11 * 4 + 1


@pytest.mark.parametrize("case", ["stateful", "unfrozen", "branching"])
def test_ddps_buckets_give_the_same(folder, case):
    assert gap(folder / f"{case}-buckets", folder / case) < 1e-5


def test_two_ranks_replay_graphs_under_ddp_and_say_that_fsdp_cannot(folder):
    assert gap(folder / "graphs", folder / "stateful") < 1e-5
    for rank in (0, 1):
        log = (folder / "graphs" / "logs" / f"rank{rank}.log").read_text()
        assert "Recorded" in log
        assert "without CUDA graphs" not in log
    assert "backend FSDP needs collectives" in (folder / "background" / "logs" / "rank0.log").read_text()


def test_shards_that_were_written_in_the_background_resume(folder):
    shutil.rmtree(folder / "background" / "checkpoints" / "update-00000030")
    (folder / "background" / "status.json").unlink()
    runs.train(folder / "background", *STATEFUL)
    assert runs.events(folder / "background", "start")[-1]["update"] == 28
    assert gap(folder / "background", folder / "stateful") < 1e-5


@pytest.mark.parametrize("backend", [*BACKENDS, "buckets"])
def test_a_resume_on_three_ranks_is_exact_to_the_bit(folder, backend):
    resumed, straight = folder / f"resumed-{backend}", folder / f"stateful-{backend}"
    assert [event["update"] for event in runs.events(resumed, "start")] == [0, 0, 0, 10, 10, 10]
    assert gap(resumed, straight) == 0
    assert runs.history(resumed) == runs.history(straight)
    # Stopped a quarter into an epoch, one update before a milestone; no update is made twice.
    assert runs.samples_by_update(resumed) == runs.samples_by_update(straight)
    assert [runs.samples_by_update(resumed)[update][1] for update in (11, 12)] == [0.02, 0.01]


def test_a_checkpoint_moves_between_world_sizes_and_backends(folder):
    runs.train(folder / "resharded", *STATEFUL)
    assert [event["world_size"] for event in runs.events(folder / "resharded", "start")] == [2, 2, 4, 4, 4, 4, 1]
    for run in ("resharded", "moved-to-fsdp"):
        assert gap(folder / run, folder / "stateful") < 1e-5
        assert_like_logs(folder / run, folder / "stateful")


def test_fp16_under_fsdp_resumes_its_loss_scale(folder):
    def scaler(run, update):
        return SavedState(folder / run / "checkpoints" / f"update-{update:08}").metadata["optimization"]["scaler"]

    saved = scaler("fp16-resumed", 5)
    assert saved["scale"] < 2**16
    assert saved["_growth_tracker"] > 0
    assert scaler("fp16-resumed", 6) == saved | {"_growth_tracker": saved["_growth_tracker"] + 1}
    assert scaler("fp16-resumed", 12) == scaler("fp16", 12)
    assert gap(folder / "fp16-resumed", folder / "fp16") == 0


def test_fine_tuning_under_fsdp_equals_one_process(folder, tmp_path):
    source = f"checkpoint.init_from={folder / 'noisy-3-ddp-0'}"
    runs.train(tmp_path / "tuned", SHORT, source, "checkpoint.init_mapping={body:body}")
    assert gap(tmp_path / "tuned", folder / "fine-tuned") < 1e-5


def test_uneven_shards_give_each_sample_once_an_epoch_and_resume_exactly(folder):
    seen = [number for ids, _ in runs.samples_by_update(folder / "sharded").values() for number in ids]
    assert sorted(seen) == sorted([*range(101)] * 2)
    assert gap(folder / "sharded-resumed", folder / "sharded") == 0
    assert runs.result(folder / "sharded")["val"]["num_samples"] == 101


def test_a_stream_is_refused_at_another_world_size(outcomes):
    for rank in outcomes["stream-moved#4"]:
        assert "world size 2" in rank["error"]
        assert "world size 4" in rank["error"]


@pytest.mark.parametrize("world", [1, 2, 3, 4])
def test_metrics_equal_scikit_learns_on_the_written_predictions(folder, world):
    run = folder / f"sklearn-{world}"
    rows = runs.json_lines(run / "predictions" / "val.jsonl")
    assert [row["id"] for row in rows] == list(range(101))
    generator = torch.Generator().manual_seed(104)
    inputs = torch.randn(101, 8, generator=generator)
    targets = (inputs[:, :3] + 0.5 * torch.randn(101, 3, generator=generator)).argmax(1).sort().values.numpy()
    predicted = [row["prediction"] for row in rows]
    probabilities = np.asarray(torch.tensor([row["scores"] for row in rows]).double().softmax(1))
    measured = runs.result(run)["val"]
    assert measured["num_samples"] == 101
    assert measured["accuracy"] == pytest.approx(accuracy_score(targets, predicted), abs=1e-6)
    assert measured["f1"] == pytest.approx(f1_score(targets, predicted, average="macro"), abs=1e-6)
    assert measured["auc"] == pytest.approx(roc_auc_score(targets, probabilities, multi_class="ovr"), abs=1e-6)


def test_four_ranks_predict_81_samples_once_each_in_order(folder):
    rows = runs.json_lines(folder / "noisy-4-fsdp-0" / "predictions" / "test.jsonl")
    assert [row["id"] for row in rows] == list(range(81))


def test_a_moved_fsdp_run_is_evaluated_by_one_process(folder, tmp_path):
    shutil.copytree(folder / "stateful-fsdp", tmp_path / "moved")
    (tmp_path / "moved" / "status.json").write_text(json.dumps({"state": "running"}))  # So it reads the checkpoint.
    measured = framework.train(tmp_path / "moved" / "config.yaml", ["run_type=test", "backend=single"])
    assert measured["test"] == pytest.approx(runs.result(folder / "stateful-fsdp")["test"], abs=1e-5)
    assert measured.save_dir.parent == tmp_path / "moved" / "eval"
