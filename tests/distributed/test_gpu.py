"""The CUDA paths, with two gloo ranks on one card where they need several."""

import gc

import pytest
import torch

import framework
from framework.factory.surgery.recurrent import adapt_recurrent_layers
from tests.step.cases import WITNESS
from tests.support import runs
from tests.support.multimodal import TINY, shop, write_shop
from tests.support.ranks import assert_finished, run_jobs

pytestmark = pytest.mark.gpu

CUDA = ["training.device=cuda", "training.deterministic=true", "training.max_updates=12", *runs.FULL_PRECISION]
CUDA += ["training.fixed_order=false"]


class Keeper:
    """Keeps the model past the run's end."""

    model = None

    def on_start(self, run):
        Keeper.model = run.model


class ForbidsSyncs:
    def after_update(self, run):
        torch.cuda.set_sync_debug_mode("error" if 2 <= run.update < 6 else "default")


@pytest.mark.parametrize("fault", ["", "raise:0:train:3", "INT:0:train:3"])
@pytest.mark.parametrize("backend", ["single", "ddp", "fsdp"])
def test_teardown_frees_the_device(tmp_path, backend, fault):
    runs.train(tmp_path / "warm", *CUDA)  # cuBLAS keeps a workspace for good.
    before = torch.cuda.memory_allocated()
    try:
        runs.train(
            tmp_path / "run", *CUDA, f"backend={backend}", f"+callbacks.keep._target_={__name__}.Keeper", fault=fault
        )
    except (framework.RunFailed, framework.Interrupted):
        assert fault
    gc.collect()
    assert {parameter.device.type for parameter in Keeper.model.parameters()} == {"cpu"}
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_an_ordinary_update_makes_no_sync(tmp_path, precision):
    words = [f"training.precision={precision}", "training.clip_norm=1", "optimizer=adamw"]
    try:
        runs.train(tmp_path / "run", *CUDA, *words, f"+callbacks.forbid._target_={__name__}.ForbidsSyncs")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert runs.status(tmp_path / "run")["state"] == "finished"


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("config", ["digits_gan", "digits_distillation"])
def test_a_rule_resumes_to_the_bit(tmp_path, config, precision):
    words = [*CUDA, f"training.precision={precision}", f"env.user_dir={runs.LAB}", WITNESS]
    runs.train(tmp_path / "whole", *words, config=config)
    with pytest.raises(framework.Interrupted):
        runs.train(tmp_path / "run", *words, config=config, fault="TERM:*:train:5")
    runs.train(tmp_path / "run", *words, config=config)
    assert runs.gap(tmp_path / "run", tmp_path / "whole") == 0


def test_two_gloo_ranks_on_one_card_agree_with_one_and_tear_down(tmp_path):
    shared = [*CUDA, "backend=ddp", "backend.transport=gloo"]
    jobs = {"ddp": shared, "raises": [*shared, "fault=raise:1:train:3"], "ctrl-c": [*shared, "fault=INT:1:train:3"]}
    outcomes = run_jobs(tmp_path, 2, jobs)
    assert_finished(outcomes["ddp"])
    assert [[rank["code"] for rank in outcomes[name]] for name in ("raises", "ctrl-c")] == [[1, 1], [130, 130]]
    assert not any(rank["left"] for ranks in outcomes.values() for rank in ranks)
    runs.train(tmp_path / "one", *CUDA)
    assert runs.gap(tmp_path / "one", tmp_path / "ddp") < 1e-5


def test_two_gloo_ranks_on_one_card_have_the_bits_of_one_under_a_fixed_order(tmp_path):
    ordered = [*CUDA, "training.fixed_order=true", "training.micro_batch_size=2", "training.clip_norm=0.5"]
    jobs = {"eager": [*ordered, "training.cuda_graph=false"], "graphs": [*ordered, "training.cuda_graph=true"]}
    shared = ["backend=ddp", "backend.transport=gloo"]
    outcomes = run_jobs(tmp_path, 2, {name: [*words, *shared] for name, words in jobs.items()})
    for name, words in jobs.items():
        assert_finished(outcomes[name])
        runs.assert_same_bits(tmp_path / name, runs.train(tmp_path / f"one-{name}", *words).save_dir)


RECURRENT = "model={_target_:tests.devices.parts.Recurrent,dropout:0.5}"


class Sums:
    total = None

    def after_update(self, run):
        bias = next(run.model.parameters()).detach()
        self.total = bias.clone() if self.total is None else self.total + bias

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class CountsOnHost(framework.losses.CrossEntropy):
    def count(self, batch):
        return torch.tensor(len(batch["targets"]))


@pytest.mark.parametrize("name", ["text_only", "mmbt", "vilt", "vilbert", "cnn_lstm", "recurrent dropout"])
def test_transformers_and_recurrent_layers_make_no_sync(name):
    write_shop("shop")
    config, words = (None, [*shop("shop"), *TINY[name]]) if name in TINY else ("digits", [RECURRENT])
    words += ["training.batch_size=16", f"callbacks.forbid._target_={__name__}.ForbidsSyncs", "training.num_workers=0"]
    try:
        runs.train("run", *CUDA, *words, "training.precision=bf16", config=config)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert runs.status("run")["state"] == "finished"


def test_bf16_runs_no_lstm_in_fp16():
    adapt_recurrent_layers(lstm := torch.nn.LSTM(4, 4).cuda(), torch.device("cuda"), "bf16")
    with torch.autocast("cuda", torch.bfloat16):
        assert lstm(torch.randn(2, 3, 4, device="cuda"))[0].dtype == torch.float32


def test_a_callbacks_tensors_an_average_and_a_count_on_the_host_resume_and_leave_the_generator_alone():
    words = [
        *CUDA,
        f"callbacks.sums._target_={__name__}.Sums",
        f"losses.cross_entropy._target_={__name__}.CountsOnHost",
    ]
    words += ["callbacks.average._target_=framework.training.EMA", "checkpoint.background=auto"]
    before = torch.cuda.get_rng_state()
    runs.train("whole", *words)
    runs.interrupt("run", 5, *words)
    runs.train("run", *words)
    assert runs.gap("run", "whole") == 0
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_a_failed_capture_leaks_no_memory():
    words = [
        *CUDA,
        "model={_target_:tests.step.test_cuda_graphs.Flawed,flaw:reads a value}",
        "training.cuda_graph=true",
    ]
    peaks = []
    for updates in (30, 30, 600):
        torch.cuda.reset_peak_memory_stats()
        runs.train(f"run{len(peaks)}", *words, f"training.max_updates={updates}")
        peaks.append(torch.cuda.max_memory_reserved())
    assert peaks[2] <= peaks[1] + 2**22
