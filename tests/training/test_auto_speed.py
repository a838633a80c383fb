"""What `auto` becomes in the settings for speed, and what a run does where a fast path fails."""

import warnings
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn

import framework
from framework.run import compiling, speed_settings
from framework.utils import determinism, devices
from framework.utils.process_state import restoring_process_state
from tests.support import runs, writers
from tests.support.multimodal import TINY, shop, write_shop

SHORT = ["training.max_updates=4", "loggers=null"]


def saved(run):
    return yaml.safe_load((run / "config.yaml").read_text())


@pytest.fixture
def with_bf16(monkeypatch):
    monkeypatch.setattr(devices, "has_native_bf16", lambda _: True)
    monkeypatch.setattr(devices, "memory", lambda _: 2**20)


class SeesTorch:
    def after_update(self, run):
        SeesTorch.seen = torch.get_deterministic_debug_mode(), torch.backends.cuda.cudnn_sdp_enabled()


class Unmasked:
    def __call__(self, batch):
        return {key: value for key, value in batch.items() if key != "text_mask"}


class NeedsFp32(nn.Module):
    def __init__(self, num_classes: int):
        super().__init__()
        self.head = nn.Linear(64, num_classes)

    def forward(self, batch):
        scores = self.head(batch["image"].flatten(1))
        scores.detach().cpu().numpy()  # NumPy has no bf16.
        return {"scores": scores}


class Rebuilds(nn.Module):
    """A loss with no targets."""

    def forward(self, output, batch):
        output["scores"].detach().numpy()
        return (output["scores"] - batch["x"][:, :3]).square().sum()


class OwnRule:
    def forward(self, model, batch, phase):
        return model(batch)


class Numbers(framework.DatasetBuilder):
    def __init__(self, mean: float = 0, name: str = "targets"):
        self.mean, self.name = mean, name

    def load(self, split):
        rows = torch.randn(40, 11, generator=torch.Generator().manual_seed(len(split)))
        return [{"id": number, "x": row[:8], self.name: row[8:] + self.mean} for number, row in enumerate(rows)]


def test_a_cpu_computes_in_fp32_and_packs_and_sorts_texts(tmp_path):
    write_shop("shop")
    words = [*shop("shop"), *TINY["text_only"], *SHORT, "training.batch_size=8", "training.micro_batch_size=4"]
    runs.train(tmp_path / "run", *words, f"callbacks.it._target_={__name__}.SeesTorch", config=None)
    config = saved(tmp_path / "run")
    expected = {"precision": "fp32", "tf32": False, "compile": False, "fixed_shapes": False, "sort_by_length": True}
    assert {key: config["training"][key] for key in expected} == expected
    assert (config["model"]["text_encoder"]["packed"], config["dataset"]["text_processor"]["buckets"]) == (True, None)
    assert "training.precision=fp32" in runs.log_of(tmp_path / "run")
    assert SeesTorch.seen == (1, False)
    assert (torch.get_deterministic_debug_mode(), torch.backends.cuda.cudnn_sdp_enabled()) == (0, True)


def test_fixed_shapes_pad_texts_to_a_few_lengths(tmp_path):
    write_shop("shop")
    runs.train(tmp_path / "run", *shop("shop"), *TINY["text_only"], *SHORT, "training.fixed_shapes=true", config=None)
    config = saved(tmp_path / "run")
    assert config["model"]["text_encoder"]["packed"] is False
    assert config["dataset"]["text_processor"]["buckets"][:3] == [16, 32, 48]


def test_a_run_keeps_its_precision_on_another_device(tmp_path, monkeypatch):
    words = ["model.dropout=0", "training.max_updates=6"]
    with monkeypatch.context() as patch:
        patch.setattr(devices, "has_native_bf16", lambda _: True)
        runs.train(tmp_path / "whole", *words)
        runs.interrupt(tmp_path / "moved", 3, *words)
    runs.train(tmp_path / "moved", *words)
    runs.train(tmp_path / "here", *words)
    assert [saved(tmp_path / name)["training"]["precision"] for name in ("moved", "here")] == ["bf16", "fp32"]
    assert runs.gap(tmp_path / "moved", tmp_path / "whole") == 0 < runs.gap(tmp_path / "here", tmp_path / "whole")


def test_a_model_that_fails_in_bf16_trains_in_fp32_and_says_why(tmp_path, with_bf16, capsys):
    runs.train(tmp_path / "run", *SHORT, f"model={{_target_:{__name__}.NeedsFp32}}", config="digits")
    assert saved(tmp_path / "run")["training"]["precision"] == "fp32"
    assert capsys.readouterr().err.count("Going on without bf16") == 1


@pytest.mark.parametrize(
    ("arguments", "loss", "more", "precision"),
    [
        ("mean:0", "torch.nn.MSELoss", [], "bf16"),
        ("mean:2000", "torch.nn.MSELoss", [], "fp32"),
        ("name:other", f"{__name__}.Rebuilds", [], "fp32"),
        ("mean:0", "torch.nn.MSELoss", [f"update_rule={{_target_:{__name__}.OwnRule}}"], "fp32"),
    ],
)
def test_bf16_is_left_out_where_it_would_round_targets_away_or_might_fail(with_bf16, arguments, loss, more, precision):
    words = [f"dataset={{_target_:{__name__}.Numbers,{arguments}}}", "model.num_classes=3", "metrics=null"]
    runs.train("run", *SHORT, *words, f"losses.cross_entropy={{_target_:{loss}}}", *more)
    assert saved(Path("run"))["training"]["precision"] == precision


def test_adapters_go_on_from_a_run_that_held_its_base_in_another_precision():
    writers.write_chats("rows.jsonl", writers.conversations(4))
    model = framework.models.CausalLM(config={"n_embd": 8, "n_layer": 1, "n_head": 2}, vocab_size=330, eos_id=1)
    for part in (model.network, writers.tokenizer()):
        part.save_pretrained("base")
    words = [*writers.on("base", "rows.jsonl"), "model.lora=true", "training.max_updates=1"]
    runs.train("cpu", *words, config=None)
    runs.train("gpu", *words, "model.dtype=bfloat16", "checkpoint.init_from=cpu", config=None)
    runs.train("back", *words, "checkpoint.init_from=gpu", config=None)
    assert "Starting from the weights" in runs.log_of(Path("back"))


@pytest.mark.parametrize(("lora", "dtype"), [("true", "bfloat16"), ("{bias:all}", "float32"), ("null", "float32")])
def test_only_a_frozen_base_is_held_in_bf16(tmp_path, with_bf16, lora, dtype):
    writers.write_chats("rows.jsonl", writers.conversations(4))
    model = framework.models.CausalLM(config={"n_embd": 8, "n_layer": 1, "n_head": 2}, vocab_size=330, eos_id=1)
    for part in (model.network, writers.tokenizer()):
        part.save_pretrained("base")
    words = [*writers.on("base", "rows.jsonl"), f"model.lora={lora}", "training.max_updates=1"]
    runs.train(tmp_path / "run", *words, config=None)
    assert saved(tmp_path / "run")["model"]["dtype"] == dtype
    assert {tensor.dtype for tensor in runs.weights(tmp_path / "run").values()} == {torch.float32}


@pytest.fixture
def compiles_by_itself(monkeypatch):
    """As on a GPU, in a run that is long enough."""
    choices = speed_settings._choices
    monkeypatch.setattr(speed_settings, "_choices", lambda *given: choices(*given) | {"training.compile": "auto"})
    monkeypatch.setattr(compiling, "_PAYS_FOR_A_MODEL", 1e4)


@pytest.mark.compiler
def test_without_a_compiler_a_run_says_so_and_trains_the_same_weights(tmp_path, compiles_by_itself, capsys):
    def broken(*_):
        raise RuntimeError("No working C++ compiler found")

    words = [*SHORT, "model=mlp"]
    runs.train(tmp_path / "eager", *words, "training.compile=false", config="digits")
    with torch.compiler.set_stance(force_backend=broken):
        runs.train(tmp_path / "auto", *words, config="digits")
    assert capsys.readouterr().err.count("Going on without compiling") == 1
    assert "No working C++ compiler" in runs.log_of(tmp_path / "auto")
    assert saved(tmp_path / "auto")["training"]["compile"] is False
    assert runs.gap(tmp_path / "auto", tmp_path / "eager") == 0


def test_a_short_run_or_a_model_of_ones_own_is_not_compiled(tmp_path, compiles_by_itself):
    runs.train(tmp_path / "own", "training.max_updates=40")
    runs.train(tmp_path / "short", "training.max_updates=1", "training.batch_size=2", "model=mlp", config="digits")
    assert [saved(tmp_path / name)["training"]["compile"] for name in ("own", "short")] == [False, False]


def test_an_operation_with_no_deterministic_kernel_is_named_once(monkeypatch):
    said = []
    monkeypatch.setattr(determinism.log, "warning", said.append)
    with warnings.catch_warnings(action="always"), restoring_process_state(), ExitStack() as undo:
        determinism.use_deterministic_kernels("auto", undo)
        for _ in range(2):
            torch.zeros(3).put_(torch.tensor([0, 0]), torch.ones(2))
    assert said == ["put_ has no deterministic kernel, so a repeated run may differ in rounding."]


@pytest.mark.gpu
def test_a_text_model_that_is_compiled_whole_replays(tmp_path):
    write_shop("shop")
    words = [*shop("shop"), *TINY["text_only"], "training.batch_size=8", "training.drop_last=true"]
    runs.train(tmp_path / "run", *words, "training.max_updates=8", "training.compile=true", config=None)
    assert "Recorded a CUDA graph" in runs.log_of(tmp_path / "run")
    assert "Going on without" not in runs.log_of(tmp_path / "run")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["digits", "text_only", "bert with no mask"])
def test_with_no_key_set_a_gpu_replays_in_bf16_and_repeats_to_the_bit(tmp_path, name):
    write_shop("shop")
    bert = "model.config={model_type:bert,hidden_size:64,num_attention_heads:2,num_hidden_layers:1,intermediate_size:8}"
    unmasked = f"{{_target_:{__name__}.Unmasked}}"
    words = {
        "digits": [],
        "text_only": [*shop("shop"), *TINY["text_only"]],
        "bert with no mask": [*shop("shop"), *TINY["transformers"][:2], bert, f"batch_transforms.it={unmasked}"],
    }[name]
    for run in ("first", "second"):
        config = "digits" if name == "digits" else None
        runs.train(tmp_path / run, *words, "training.batch_size=8", "training.max_updates=30", config=config)
    assert saved(tmp_path / "first")["training"]["precision"] == "bf16"
    assert "Recorded a CUDA graph" in runs.log_of(tmp_path / "first")
    assert "Going on without" not in runs.log_of(tmp_path / "first")
    assert runs.gap(tmp_path / "first", tmp_path / "second") == 0
