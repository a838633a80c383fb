"""The ways in which a GPU differs, each shown with none. Those marked `gpu` repeat it on a card."""

import copy
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import framework
from framework.factory.surgery.recurrent import adapt_recurrent_layers
from framework.step.cuda_graphs import checks, hint
from framework.step.runner import StepRunner
from framework.step.train_module import TrainModule
from framework.utils import cgroups, devices, memory, recorder
from tests.devices import parts
from tests.step.test_cuda_graphs import Flawed
from tests.support import runs
from tests.support.tape import TapeRecorder

SHORT = ["training.max_updates=8", "optimizer.lr=0.01"]
ON_EACH = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def model(name, arguments=""):
    return f"model={{_target_:{parts.__name__}.{name}{arguments}}}"


def train(name, *words):
    return runs.train(name, *SHORT, *words, config="digits")


@pytest.fixture
def one_device(monkeypatch):
    def pretend(kind):
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(kind))
        monkeypatch.setattr(getattr(torch, kind), "device_count", lambda: 1)

    return pretend


@ON_EACH
def test_an_lstm_learns_under_fsdp_what_it_learns_alone(device):
    words = [model("Recurrent", f",like_cudnn:{device == 'cpu'}"), f"training.device={device}", *runs.FULL_PRECISION]
    train("alone", *words, "backend=single")
    train("sharded", *words, "backend=fsdp")
    assert runs.gap("alone", "sharded") < 1e-4


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(3, 5, 3, dropout=0.5, bidirectional=True, proj_size=2),
        lambda: nn.GRU(3, 5, 2, dropout=0.5, batch_first=True),
        lambda: nn.RNN(3, 5, 2, dropout=0.5, nonlinearity="relu", bias=False),
    ],
)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers_run_one_by_one_give_what_torch_gives(layer, packed):
    ours = copy.deepcopy(theirs := layer().eval())
    adapt_recurrent_layers(ours, torch.device("cuda"), "fp32")
    inputs = torch.randn(4, 4, 3)
    inputs = nn.utils.rnn.pack_padded_sequence(inputs, [4, 3, 3, 1]) if packed else inputs
    state = theirs(inputs)[1]
    results = [module(inputs, state) for module in (ours, theirs)]
    torch.testing.assert_close(*[(output.data, last) for output, last in results])
    assert not torch.equal(*(ours.train()(inputs)[0].data for _ in range(2)))


def test_memory_is_limited_by_any_cgroup_above_the_process(tmp_path, monkeypatch):
    for group, limit in (("job", "1000"), ("job/step", "max")):
        (folder := tmp_path / group).mkdir()
        for name, text in {"max": limit, "current": "400", "stat": "anon 300\ninactive_file 100\n"}.items():
            (folder / f"memory.{name}").write_text(text)
    Path("groups").write_text("0::/job/step\n")
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_OWN_GROUPS", Path("groups"))
    assert memory.available_memory() == 700


@ON_EACH
@pytest.mark.parametrize(
    ("value", "seen"), [("convolutions", (False, True)), ("true", (True, True)), ("false", (False, False))]
)
def test_tf32_is_set_for_the_run_alone(device, value, seen):
    train(
        "run", f"training.tf32={value}", f"training.device={device}", f"callbacks.it._target_={parts.__name__}.SeesTF32"
    )
    assert parts.SeesTF32.seen == ((False, True) if (device, value) == ("cpu", "false") else seen)
    assert (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == (False, True)


def test_tf32_is_set_also_after_a_script_has_used_torchs_newer_switch():
    matmul = torch.backends.cuda.matmul
    try:
        matmul.fp32_precision = "tf32"
        with ExitStack() as undo:
            devices.allow_tf32(False, undo)
            assert (matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == (False, False)
        assert (matmul.fp32_precision, torch.backends.cudnn.allow_tf32) == ("tf32", True)
    finally:
        matmul.allow_tf32 = False


@ON_EACH
def test_running_out_of_memory_names_the_key(device):
    with pytest.raises(framework.LockstepError, match=r"micro-batches of 16(.|\n)*training.micro_batch_size=8"):
        train("run", model("TooLarge"), "training.micro_batch_size=16", f"training.device={device}")


def test_apples_gpu_is_mentioned_and_chosen_only_by_name(one_device):
    with pytest.raises(framework.ConfigError, match="is mps, but no such GPU"):
        train("absent", "training.device=mps")
    one_device("mps")
    assert (devices.choose("mps").type, devices.choose("auto").type) == ("mps", "cpu")
    with pytest.raises(framework.ConfigError, match="is cuda, but no such GPU"):
        devices.choose("cuda")


def test_a_model_is_not_loaded_onto_a_device_that_is_absent():
    with pytest.raises(framework.ConfigError, match="no such GPU is visible"):
        framework.load_model("run", device="mps")


def test_verify_says_when_it_moves_to_the_cpu(one_device, monkeypatch, capsys):
    from framework.cli.lockstep import main
    from framework.verify.checks import Verification

    one_device("cuda")
    monkeypatch.setattr(Verification, "findings", lambda _: [])
    main(["verify", "config=digits"])
    assert "The trials run on the CPU" in capsys.readouterr().out


def test_a_failed_capture_ends_copies_on_a_second_stream(monkeypatch):
    runners, close = [], StepRunner.close
    monkeypatch.setattr(StepRunner, "close", lambda runner: (runners.append(runner), close(runner)))
    flawed = "model={_target_:tests.step.test_cuda_graphs.Flawed,flaw:reads a value}"
    runs.train("run", flawed, "training.cuda_graph=true", "training.max_updates=6")
    assert not runners[0]._transfer.overlaps


def test_all_runs_of_a_process_record_on_one_stream(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: object())
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    first, second = (recorder.Recorder(torch.device("cuda", 9)) for _ in range(2))
    assert (first._stream is second._stream, first._pool is second._pool) == (True, False)


def test_a_replay_is_compared_on_the_device_and_one_pair_of_numbers_is_fetched(monkeypatch):
    fetched, tensors = [], [torch.ones(3, device="meta") for _ in range(5)]
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: fetched.append(tensor.shape) or [0.0, 1.0])
    with checks.restoring(tensors) as before:  # A meta tensor refuses to be copied to the host.
        checks.compare("weights", tensors, checks.copies_of(tensors), 1e-4, before)
    assert fetched == [(2,)]


def test_a_compiled_model_meets_the_recorded_batch_before_it_is_recorded(monkeypatch):
    seen, forward = [], Flawed.forward
    monkeypatch.setattr(Flawed, "forward", lambda model, batch: seen.append("words" in batch) or forward(model, batch))
    monkeypatch.setattr(TrainModule, "is_compiled_whole", True)
    monkeypatch.setattr(TapeRecorder, "record", lambda *_: seen.append("records") or 1 / 0)
    words = [f"model={{_target_:{Flawed.__module__}.Flawed}}", "dataset.flaw=words", "training.cuda_graph=true"]
    runs.train("run", *words, "training.max_updates=4")
    assert seen[seen.index("records") - 2 : seen.index("records")] == [True, False]


def test_bert_gets_a_whole_mask_on_a_device_even_where_the_batch_has_none():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    bert, masks = (
        framework.models.TransformersModel(config={"model_type": "bert", **sizes}, vocab_size=9).to("meta"),
        [],
    )
    bert.network.forward = lambda input_ids, attention_mask: masks.append(attention_mask.shape) or {"logits": input_ids}
    bert({"input_ids": torch.zeros(2, 5, dtype=torch.long, device="meta")})
    assert (bert.graph_safe, masks) == (True, [(2, 1, 1, 5)])


@pytest.mark.parametrize("waits", [True, False])
def test_a_run_whose_gpu_waits_for_python_is_told_of_graphs_once(monkeypatch, waits):
    said, event = [], SimpleNamespace(query=lambda: waits)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda _: SimpleNamespace(record_event=lambda: event))
    monkeypatch.setattr(hint.log, "info", said.append)
    watch = hint.GraphHint(torch.device("cuda"), "Mine")
    for _ in range(100):
        watch.after_passes()
        watch.after_step()
    assert ["Mine" in line and "graph_safe = True" in line for line in said] == [True] * waits


def test_an_average_takes_one_operation_for_all_tensors():
    run = SimpleNamespace(model=nn.Sequential(*(nn.Linear(2, 2) for _ in range(9))), update=1)
    average = framework.training.EMA()
    average.on_start(run)
    with torch.profiler.profile() as profile:
        average.after_update(run)
    assert [event.name for event in profile.events() if "lerp" in event.name and not event.cpu_parent] == [
        "aten::_foreach_lerp_"
    ]


@pytest.mark.gpu
def test_verify_with_more_workers_than_gpus_passes_on_the_cpu(capsys):
    from framework.cli.lockstep import main

    assert not main(["verify", "config=digits", "--updates=4", f"--workers={torch.cuda.device_count() + 1}"])
    assert "The trials run on the CPU" in capsys.readouterr().out
