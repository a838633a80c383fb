"""What makes a run fast changes nothing else about it. Speed itself is measured in tools/benchmarks."""

import json
import re
import threading

import pytest
import torch

import framework
from framework.checkpoint import manager
from framework.checkpoint.format import SavedState
from framework.training import data_wait
from tests.support import runs
from tests.support.leftovers import snapshot

SHORT = "training.max_updates=12"


class Inspector:
    seen = None

    def after_update(self, run):
        Inspector.seen = run


INSPECT = f"callbacks.inspect={{_target_:{__name__}.Inspector}}"


class ReleasesTheDisk:
    """Lets the first write go on only once training is past it."""

    gate = threading.Event()

    def after_update(self, run):
        if run.update == 7:
            self.gate.set()


def saved_tensors(run, update):
    saved = SavedState(run / "checkpoints" / f"update-{update:08}")
    return saved.read([saved.metadata["weights"], saved.metadata["optimization"]["state"]], lambda _: None)


def test_training_goes_on_during_a_save_and_does_not_change_it(tmp_path, monkeypatch):
    words = [SHORT, "training.checkpoint_interval=4", "checkpoint.max_to_keep=null", "optimizer=adamw"]
    runs.train(tmp_path / "foreground", *words, "checkpoint.background=false")
    ReleasesTheDisk.gate.clear()
    released = []
    monkeypatch.setattr(manager, "refresh", lambda _: released.append(ReleasesTheDisk.gate.wait(20)))
    before = snapshot()
    runs.train(tmp_path / "background", *words, f"callbacks.gate={{_target_:{__name__}.ReleasesTheDisk}}")
    assert snapshot() == before
    assert released == [True] * 3
    for update in (4, 8, 12):
        ours, theirs = (saved_tensors(tmp_path / name, update) for name in ("background", "foreground"))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_failed_write_stops_the_run_and_a_failed_run_finishes_its_write(tmp_path, monkeypatch):
    words = ["training.max_updates=100000", "training.checkpoint_interval=4"]
    with pytest.raises(framework.RunFailed, match="planted"):
        runs.train(tmp_path / "run", *words, fault="raise:0:train:5")
    assert runs.checkpoints(tmp_path / "run") == ["update-00000004"]

    def refuse(_):
        raise OSError(122, "Disk quota exceeded")

    monkeypatch.setattr(manager, "checksum", refuse)
    with pytest.raises(framework.RunFailed, match=r"Disk quota exceeded\. The last good one is intact"):
        runs.train(tmp_path / "run", *words)
    assert runs.checkpoints(tmp_path / "run") == ["update-00000004"]


@pytest.mark.parametrize(
    ("optimizer", "fused"),
    [("AdamW", True), ("Adam,fused:false", False), ("Adam,foreach:true", None), ("SGD,lr:0.1", None)],
)
def test_adam_is_fused_unless_the_config_says_otherwise(tmp_path, optimizer, fused):
    runs.train(tmp_path / "run", "training.max_updates=1", f"optimizer={{_target_:torch.optim.{optimizer}}}", INSPECT)
    assert Inspector.seen.optimizer.defaults["fused"] is fused


def test_channels_last_changes_the_layout_alone_and_resumes_exactly(tmp_path):
    words = ["dataset=digits", "model=convnet", "optimizer=adamw", "training.max_updates=6", INSPECT]
    for name, is_last in (("false", False), ("auto", True)):
        runs.train(tmp_path / name, *words, f"training.channels_last={name}")
        assert Inspector.seen.model.features[3].weight.is_contiguous() != is_last
    assert runs.result(tmp_path / "auto")["test"] == pytest.approx(runs.result(tmp_path / "false")["test"], abs=1e-4)
    runs.interrupt(tmp_path / "resumed", 3, *words)
    runs.train(tmp_path / "resumed", *words)
    assert runs.gap(tmp_path / "resumed", tmp_path / "auto") == 0


@pytest.mark.compiler
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_compiled_model_keeps_its_names_and_result_and_resumes_exactly(tmp_path, device):
    words = [SHORT, "dataset.size=28", "training.micro_batch_size=7", f"training.device={device}", *runs.FULL_PRECISION]
    plain, compiled = [*words, "model.dropout=0"], "training.compile=true"
    runs.train(tmp_path / "eager", *plain)
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(framework.RunFailed, match="recompile"):
        runs.train(tmp_path / "refused", *plain, compiled)
    runs.train(tmp_path / "compiled", *plain, compiled)
    assert runs.gap(tmp_path / "eager", tmp_path / "compiled") < 1e-5
    words += [compiled, f"training.cuda_graph={device == 'cuda'}"]
    runs.train(tmp_path / "straight", *words)
    runs.interrupt(tmp_path / "resumed", 5, *words)
    runs.train(tmp_path / "resumed", *words)
    assert runs.gap(tmp_path / "straight", tmp_path / "resumed") == 0


def test_each_log_line_has_the_wait_for_data_and_a_long_one_draws_one_hint(tmp_path, monkeypatch, capsys):
    clock = iter(range(10**6))
    monkeypatch.setattr(data_wait, "time", type("Clock", (), {"perf_counter": lambda: next(clock)}))
    runs.train(tmp_path / "run")
    output = capsys.readouterr().out
    assert re.findall(r"train .* data (\d+)%", runs.log_of(tmp_path / "run")) == ["50"] * 8
    assert output.count("Hint: Training waits for data 50% of the time. Try training.num_workers=2") == 1
    assert "data" not in str(runs.history(tmp_path / "run"))


def test_the_profiler_writes_a_trace_and_a_table_and_stops_with_the_run(tmp_path):
    words = [SHORT, "callbacks.profile={_target_:framework.training.Profiler,skip:2,updates:3}"]
    with pytest.raises(framework.RunFailed):
        runs.train(tmp_path / "run", *words, fault="raise:0:train:4")
    assert not torch.autograd._profiler_enabled()
    runs.train(tmp_path / "run", *words)
    events = json.loads((tmp_path / "run" / "logs" / "profile-rank0.json").read_text())["traceEvents"]
    assert sum(event["name"] == "Optimizer.step#SGD.step" for event in events) == 3
    assert "aten::addmm" in (tmp_path / "run" / "logs" / "profile-rank0.txt").read_text()


@pytest.mark.parametrize("dataset", ["Points", "Streams"])
def test_loader_workers_are_started_once_for_each_split(tmp_path, monkeypatch, dataset):
    words = [f"dataset={{_target_:lab.parts.{dataset}}}", "training.max_updates=20", "training.evaluation_interval=6"]
    runs.train(tmp_path / "none", *words)
    starts, start = [], torch.utils.data.DataLoader.__iter__
    monkeypatch.setattr(torch.utils.data.DataLoader, "__iter__", lambda self: starts.append(1) or start(self))
    before = snapshot()
    runs.train(tmp_path / "three", *words, "training.num_workers=3")
    assert len(starts) == 3
    assert snapshot() == before
    assert runs.history(tmp_path / "three") == runs.history(tmp_path / "none")
