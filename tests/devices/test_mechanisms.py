"""The ways in which a GPU differs, each shown with none. Those marked `gpu` repeat it on a card."""

import copy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import framework
from framework.factory.recurrent import adapt_recurrent_layers
from framework.step.runner import StepRunner
from framework.utils import cgroups, devices, memory
from tests.devices import parts
from tests.support import runs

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
    assert parts.SeesTF32.seen == seen
    assert (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == (False, True)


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
