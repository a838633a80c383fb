"""One process: resuming, early stopping, checkpoints, precision, callbacks and teardown."""

import gc
import math
import shutil
from collections import Counter
from contextlib import suppress

import pytest
import torch
from torch.overrides import TorchFunctionMode

import framework
from framework.errors import ConfigError, LockstepError
from tests.support import runs
from tests.support.leftovers import snapshot
from tests.support.runs import gap

EMA = "callbacks.ema={_target_:framework.training.EMA,decay:0.5}"
SCRIPTED = [
    "metrics.score={_target_:lab.parts.Scripted,values:[1,5,2,4,3,9]}",
    "callbacks.counter={_target_:lab.parts.Counter}",
    "training.early_stop={patience:3,metric:score}",
    "training.evaluation_interval=3",
    "checkpoint.max_to_keep=1",
]


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def other(tmp_path):
    return tmp_path / "other"


def parameters(run):
    return torch.cat([value.flatten() for value in runs.weights(run).values()])


@pytest.mark.parametrize(
    "words",
    [
        ["scheduler=plateau", "scheduler.patience=0", "training.evaluation_interval=2", "optimizer.lr=1"],
        ["scheduler={_target_:torch.optim.lr_scheduler.OneCycleLR,max_lr:0.1}", "optimizer=adamw", EMA],
        [
            "scheduler={_target_:torch.optim.lr_scheduler.SequentialLR,interval:update,milestones:[5],schedulers:["
            "{_target_:torch.optim.lr_scheduler.LinearLR},{_target_:torch.optim.lr_scheduler.CosineAnnealingLR}]}",
            "parameter_groups={no_decay:true,lr:{head:0.01}}",
        ],
        [
            "training.precision=fp16",
            "training.clip_norm=0.5",
            "scheduler=warmup_cosine",
            "model.norm=true",
            "dataset.size=100",
        ],
        ["training.precision=bf16", "training.sampling=balanced", "scheduler=multi_step", "scheduler.milestones=[9]"],
        [
            "model={_target_:lab.parts.Branching}",
            "optimizer=adam",
            "scheduler=warmup_linear",
            "training.sampling=sequential",
        ],
        ["dataset={_target_:lab.parts.Streams}", "scheduler=warmup_linear", "training.evaluation_interval=null"],
    ],
    ids=["plateau", "one cycle, ema", "nested, groups", "fp16", "bf16, balanced", "late parameters", "stream"],
)
def test_a_resume_from_any_update_is_exact(run, other, words):
    words = [*words, "training.max_updates=20"]
    runs.train(other, *words)
    for update in (1, 4, 8, 9, 14):  # In evaluations, at an epoch's end, at a log line, and between them.
        runs.interrupt(run, update, *words)
    runs.train(run, *words)
    assert gap(run, other) == 0
    assert runs.history(run) == runs.history(other)
    assert runs.samples_by_update(run) == runs.samples_by_update(other)
    assert len({rate for _, rate in runs.samples_by_update(run).values()}) > 1


def test_a_crash_makes_updates_again_but_logs_none_twice(run, other):
    with pytest.raises(framework.RunFailed):
        runs.train(run, "training.checkpoint_interval=10", fault="raise:0:train:29")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"update": 29, "spl')
    runs.train(run)
    runs.train(other)
    assert runs.history(run) == runs.history(other)
    assert gap(run, other) == 0


def test_evaluating_logging_and_saving_more_often_changes_no_weight(run, other):
    words = ["model.norm=true", "dataset.size=100", EMA, "training.max_updates=10"]
    runs.train(run, *words, *(f"training.{kind}_interval=1" for kind in ("evaluation", "log", "checkpoint")))
    runs.train(other, *words)
    assert gap(run, other) == 0


def test_early_stopping_survives_interruptions_and_exports_the_early_best(run, other, tmp_path):
    straight = runs.train(other, *SCRIPTED)
    for update in (7, 13):  # After every second evaluation.
        runs.interrupt(run, update, *SCRIPTED)
    assert runs.train(run, *SCRIPTED)["test"]["loss"] == straight["test"]["loss"]
    assert runs.status(run)["update"] == runs.status(other)["update"] == 15
    assert runs.checkpoints(run) == ["update-00000006", "update-00000015"]
    best = runs.train(tmp_path / "best", "training.max_updates=6")
    assert gap(run, tmp_path / "best") == 0
    assert (runs.result(run)["val"]["loss"], straight["test"]["loss"]) == (best["val"]["loss"], best["test"]["loss"])


def test_the_last_weights_compete_for_best_between_two_intervals(run, other):
    runs.train(run, *SCRIPTED, "training.max_updates=4")
    runs.train(other, "training.max_updates=4")
    assert gap(run, other) == 0


@pytest.mark.parametrize("victim", ["__0_0.distcp", "state.pt", "manifest.json", ".metadata"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(run, other, capsys, victim):
    runs.interrupt(run, 12, "training.checkpoint_interval=5")
    assert runs.checkpoints(run) == ["update-00000010", "update-00000012"]
    path = run / "checkpoints" / "update-00000012" / victim
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if victim != "manifest.json" else 0] ^= 0xFF
    path.write_bytes(content)
    runs.train(run)
    runs.train(other)
    assert f"update-00000012 is damaged: {victim}" in capsys.readouterr().err
    assert runs.events(run, "start")[-1]["update"] == 10
    assert gap(run, other) == 0


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_over_silently(run):
    runs.interrupt(run, 3)
    (run / "checkpoints" / "update-00000003" / "state.pt").unlink()
    with pytest.raises(LockstepError, match="every checkpoint"):
        runs.train(run)


class SpoilsGradient:
    def before_step(self, run):
        if run.update == 4:
            run.model.head.bias.grad.fill_(math.inf)


def test_weights_that_are_not_finite_reach_no_checkpoint(run):
    with pytest.raises(LockstepError, match=r"model\.head\.bias are not finite"):
        runs.train(run, f"callbacks.spoil._target_={__name__}.SpoilsGradient", "training.checkpoint_interval=2")
    assert runs.checkpoints(run) == ["update-00000002"]


def test_a_time_limit_saves_and_exits_like_a_signal(run):
    with pytest.raises(framework.Interrupted, match=r"training\.max_minutes\. Saved at update") as caught:
        runs.train(run, "training.max_minutes=0.03", "training.max_updates=1000000")
    assert caught.value.exit_code == 142
    assert runs.checkpoints(run)[-1].startswith(f"update-{runs.status(run)['update']:08}")


def test_ema_exports_the_average_of_the_weights(run, tmp_path):
    runs.train(run, EMA, "training.max_updates=2")
    runs.train(tmp_path / "steady", EMA, "callbacks.ema.warmup=false", "training.max_updates=2")
    steps = {
        "start": ["optimizer.lr=0", "training.max_updates=1"],
        "one": ["training.max_updates=1"],
        "two": ["training.max_updates=2"],
    }
    start, one, two = (parameters(runs.train(tmp_path / name, *words).save_dir) for name, words in steps.items())
    torch.testing.assert_close(parameters(tmp_path / "steady"), start / 4 + one / 4 + two / 2)
    torch.testing.assert_close(parameters(run), (start * 2 / 11 + one * 9 / 11) * 3 / 12 + two * 9 / 12)
    assert framework.train(run, ["run_type=test"])["test"] == runs.result(run)["test"]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_clipping_bounds_the_step(run, other, precision):
    words = ["optimizer={_target_:torch.optim.SGD,lr:1}", "training.max_updates=1", f"training.precision={precision}"]
    runs.train(run, *words, "training.clip_norm=0.01")
    runs.train(other, *words, "optimizer.lr=0")
    assert (parameters(run) - parameters(other)).norm() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_is_near_but_not_equal_to_full(run, other, precision):
    runs.train(run, "training.max_updates=10", f"training.precision={precision}")
    runs.train(other, "training.max_updates=10")
    assert 0 < gap(run, other) < 0.02


def test_fine_tuning_takes_the_mapped_submodules_only(run, other, tmp_path):
    runs.train(other)
    frozen = ["optimizer.lr=0", "training.max_updates=1", "dataset.classes=4"]
    with pytest.raises(ConfigError, match=r"head\.\w+ has shape .*\n.*init_mapping"):
        runs.train(run, *frozen, "checkpoint.init_from=other")
    with pytest.raises(ConfigError, match=r"has no 'bdy'\. Did you mean 'body'"):
        runs.train(run, *frozen, "checkpoint.init_from=other", "checkpoint.init_mapping.bdy=body")
    renamed = ["model={_target_:lab.parts.Wrapper}", "checkpoint.init_mapping.body.0=net.body.0"]
    runs.train(run, *frozen, "checkpoint.init_from=other/checkpoints/update-00000050", *renamed)
    assert torch.equal(runs.weights(run)["net.body.0.weight"], runs.weights(other)["body.0.weight"])
    shutil.rmtree(other)  # A resume needs its own checkpoint only.
    assert framework.train(run, ["training.max_updates=2"])["test"] == framework.train(run, ["run_type=test"])["test"]


def test_tied_weights_stay_tied_through_meta_init_resume_and_export(run):
    words = ["model={_target_:lab.parts.Tied}", "training.meta_init=true"]
    runs.interrupt(run, 3, *words)
    runs.train(run, *words)
    assert torch.equal(runs.weights(run)["first.weight"], runs.weights(run)["second.weight"])


def test_meta_init_refuses_a_tensor_that_nothing_fills(run):
    with pytest.raises(ConfigError, match="no reset_parameters"):
        runs.train(run, "model.ballast=4", "training.meta_init=true")


class Skewed(framework.DatasetBuilder):
    draws: list

    def load(self, split):
        Skewed.draws = []
        items = [{"id": n, "x": torch.zeros(8), "targets": int(n < 5)} for n in range(100)]
        return items if split == "train" else None

    def collate(self, items):
        self.draws.append(float(torch.rand(1, dtype=torch.float64)))
        return super().collate(items)


def test_balanced_sampling_evens_out_the_classes_and_repeats_get_fresh_augmentation(run):
    words = [
        "model.num_classes=2",
        "training.sampling=balanced",
        "training.micro_batch_size=1",
        "training.max_updates=32",
    ]
    assert runs.train(run, f"dataset._target_={__name__}.Skewed", *words) == {}
    rare = Counter(number < 5 for ids, _ in runs.samples_by_update(run).values() for number in ids)
    assert rare[True] == pytest.approx(200, abs=35)
    assert len(set(Skewed.draws)) == 400


def test_weighted_sampling_follows_the_splits_weights(run, other):
    runs.train(run, "training.sampling=weighted", "dataset.flaw=weighted")
    drawn = Counter(number for ids, _ in runs.samples_by_update(run).values() for number in ids)
    assert drawn.keys() == {3, 4}
    assert drawn[4] / drawn.total() == pytest.approx(0.9, abs=0.04)
    with pytest.raises(ConfigError, match="attribute `weights`"):
        runs.train(other, "training.sampling=weighted")


def test_a_test_split_without_labels_is_predicted_and_never_scored(run):
    assert list(runs.train(run, "dataset.flaw=unlabelled")) == ["val"]
    assert "test" not in {row["split"] for row in runs.history(run)}
    framework.train(run, ["run_type=predict"])
    assert len(runs.json_lines(run / "predictions" / "test.jsonl")) == 81
    with pytest.raises(ConfigError, match="run_type=predict"):
        framework.train(run, ["run_type=test"])


class Diary:
    entries: list

    def on_start(self, run):
        Diary.entries = [("start", run.update)]

    def before_step(self, run):
        self.entries.append(("step", run.update))

    def after_update(self, run):
        self.entries.append(("update", run.update))

    def after_evaluation(self, run, split, values):
        self.entries.append((split, run.update))
        run.request_stop()

    def on_end(self, run):
        self.entries.append(("end", run.update))


def test_the_order_of_hooks(run):
    runs.train(run, f"callbacks.diary._target_={__name__}.Diary", "training.evaluation_interval=2")
    assert Diary.entries == [
        ("start", 0),
        ("step", 1),
        ("update", 1),
        ("step", 2),
        ("update", 2),
        ("val", 2),
        ("test", 2),
        ("end", 2),
    ]


class ReadsOfComputedValues(TorchFunctionMode):
    """Counts, for each update, the calls that would make the host wait for a GPU. Ids never leave the host."""

    counts: Counter

    def __torch_function__(self, function, types, args=(), kwargs=None):
        reads = ("item", "tolist", "__bool__", "__float__", "__int__", "cpu", "numpy", "nonzero")
        if getattr(function, "__name__", "") in reads and not any(args[0] is batch["id"] for batch in self.run.batches):
            self.counts[self.run.update] += args[0].is_floating_point() or args[0].dtype == torch.bool
        return function(*args, **(kwargs or {}))

    def on_start(self, run):
        self.run, ReadsOfComputedValues.counts = run, Counter()
        self.__enter__()

    def on_end(self, run):
        self.__exit__(None, None, None)


def test_an_update_that_neither_logs_nor_saves_reads_no_computed_value(run):
    runs.train(
        run,
        f"callbacks.reads._target_={__name__}.ReadsOfComputedValues",
        "training.clip_norm=1",
        "training.max_updates=10",
        EMA,
    )
    assert set(+ReadsOfComputedValues.counts) == {1, 4, 7, 10}  # The first two are for the screen.


@pytest.mark.parametrize(
    "fault", ["", "raise:0:train:3", "raise:0:eval", "INT:0:train:3", "INT:0:train:3,INT:0:train:3"]
)
@pytest.mark.parametrize("backend", ["single", "ddp", "fsdp"])
def test_teardown_leaves_the_process_as_it_was(run, other, backend, fault):
    words = [f"backend={backend}", "training.num_workers=2", "training.max_updates=5", "training.deterministic=true"]
    words += [
        "callbacks.meddler={_target_:lab.parts.Meddler}",
        "loggers.tensorboard._target_=framework.training.TensorBoard",
    ]
    before = snapshot()
    with suppress(framework.RunFailed, framework.Interrupted):
        runs.train(run, *words, fault=fault)
    if fault and backend == "fsdp":
        gc.collect()  # The traceback kept the sharded model for a debugger, and the model its group's socket.
    assert snapshot() == before
    assert runs.status(run)["state"] == {"": "finished", "r": "failed", "I": "interrupted"}[fault[:1]]


def test_unfreezing_versions_extra_state_and_growing_caches_survive_resume_and_export(run, other):
    words = [
        "model={_target_:lab.parts.Awkward}",
        "callbacks.thaw._target_=lab.parts.Thaw",
        "training.evaluation_interval=4",
    ]
    runs.interrupt(run, 16, *words)
    trained = runs.train(run, *words)
    assert runs.train(other, *words) == trained
    assert framework.train(run, ["run_type=test"])["test"] == trained["test"]
