"""What a user does with a Lightning module beside training it, and what is refused."""

import os
import pickle
import subprocess
import sys
from collections import Counter

import lightning as L
import pytest
import torch
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from torch import nn
from torch.nn import functional as F
from torch.utils import data

import framework
from framework.training.attributes import is_same, mapped
from tests.support import runs
from tests.support.processes import ROOT

PROJECT = ROOT / "tests" / "projects" / "lit"
POINTS = {"_target_": "lit.data.Points"}
SAMPLES = data.TensorDataset(torch.randn(20, 6, generator=torch.Generator().manual_seed(0)), torch.arange(20) % 3)
CUT = {"training.micro_batch_size": "auto", "training.deterministic": True}  # One worker then cuts each batch too.


def train(folder, model, dataset=POINTS, **overrides):
    model = {"_target_": f"lit.modules.{model}"} if isinstance(model, str) else model
    config = {"model": model, "dataset": dataset, "training": {"max_epochs": 2}, "env": {"user_dir": str(PROJECT)}}
    return framework.train(config, {"env.save_dir": str(folder), **overrides})


class Plain(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(6, 3)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def train_dataloader(self):
        return data.DataLoader(SAMPLES, batch_size=10)


def variant(**methods):
    globals()["Variant"] = type("Variant", (Plain,), methods | {"__module__": __name__})
    return {"_target_": f"{__name__}.Variant"}


def test_a_data_module_is_prepared_once_and_split_alike_in_each_stage(tmp_path):
    dataset, run = {"_target_": "lit.data.Downloaded", "data_dir": str(tmp_path / "data")}, tmp_path / "run"
    result = train(run, "Classifier", dataset)
    assert len((tmp_path / "data" / "prepared").read_text().splitlines()) == 1
    fit, test = (torch.load(tmp_path / "data" / f"setup-{stage}-0-{os.getpid()}.pt") for stage in ("fit", "test"))
    assert fit == test
    saved = (run / "config.yaml").read_text()
    assert "batch_size: 12" in saved
    assert "optimizer: null" in saved
    assert runs.status(run)["update"] == 10
    assert train(run, "Classifier", dataset) == result  # It has finished.
    assert framework.train(run / "config.yaml", ["run_type=test"])["test"] == result["test"]

    framework.train(run / "config.yaml", ["run_type=predict"])
    rows, model = runs.json_lines(run / "predictions" / "test.jsonl"), framework.load_model(run, trust=True)
    assert [row["id"] for row in rows] == list(range(6))
    assert torch.allclose(torch.tensor([row["prediction"] for row in rows]), model.module(torch.eye(6)), atol=1e-6)
    assert model.predict(input_0=torch.eye(6)[2])["scores"] == pytest.approx(rows[2]["prediction"], abs=1e-6)


def test_layers_that_setup_builds_are_there_after_training(tmp_path):
    result = train(tmp_path, "FineTuning")
    assert framework.train(tmp_path / "config.yaml", ["run_type=val"])["val"] == result["val"]
    module = framework.load_model(tmp_path, trust=True).module
    assert runs.gap(module.state_dict(), tmp_path) == 0


def test_early_stopping_watches_a_logged_name_and_the_best_weights_are_kept(tmp_path):
    stopping = {"training.early_stop.metric": "val_loss", "training.early_stop.patience": 2, "training.max_epochs": 50}
    result = train(tmp_path, "Classifier", **stopping, **{"model.lr": 2.0})
    losses = [row["val_loss"] for row in runs.history(tmp_path) if row["split"] == "val"]
    assert len(losses) < 50
    assert result["val"]["val_loss"] == min(losses) == losses[-3]


def test_an_extended_run_and_a_validation_at_the_start_change_nothing(tmp_path):
    train(tmp_path / "straight", "SummedLoss", **{"training.max_updates": 7})
    train(tmp_path / "extended", "SummedLoss", **{"training.max_updates": 5, "training.evaluate_at_start": True})
    framework.train(tmp_path / "extended" / "config.yaml", ["training.max_updates=7"])
    assert runs.gap(tmp_path / "straight", tmp_path / "extended") == 0
    first = [[row for row in runs.history(tmp_path / run) if row["update"] == 4] for run in ("straight", "extended")]
    assert first[0] == first[1]


def test_each_half_works_without_the_other(tmp_path):
    """The data module tells the MLP its classes, and the module reads a plain dataset's tuples."""
    result = train(tmp_path / "data", {"_target_": "lit.modules.mlp"})
    assert result["test"]["num_samples"] == 21
    splits = {"_target_": "framework.data.Splits", "train": {"_target_": "lit.data.points", "count": 40, "seed": 0}}
    result = train(tmp_path / "module", "Classifier", splits | {"val_fraction": 0.25})
    assert result["val"].keys() == {"val_loss", "num_samples"}


def test_a_config_that_names_a_loss_still_means_forward(tmp_path):
    """So does a run that began with the default loss, as the last release let it."""
    result = train(
        tmp_path / "named", "Classifier", **{"losses.cross_entropy._target_": "framework.losses.CrossEntropy"}
    )
    assert train(tmp_path / "named", "Classifier") == result
    assert "accuracy" in runs.result(tmp_path / "named")["val"]
    assert "training_step() is not called" in runs.log_of(tmp_path / "named")


def test_the_engine_imports_neither_lightning_nor_torchmetrics():
    script = "import sys, framework.launchers.start; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True, timeout=200)
    assert "framework.lightning.steps" in imported.stdout.split()
    assert not {"lightning", "pytorch_lightning", "torchmetrics"} & set(imported.stdout.split())


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.filterwarnings("ignore")
def test_init_from_reads_a_ckpt_and_runs_none_of_it(tmp_path):
    module, quiet = Plain(), {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = L.Trainer(max_steps=1, accelerator="cpu", enable_checkpointing=False, **quiet)
    trainer.fit(module)
    module.hparams.update(planted=Planted(str(tmp_path / "ran")), layer=nn.Linear(2, 2), optimizer=torch.optim.Adam)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    frozen = variant(configure_optimizers=lambda self: torch.optim.SGD(self.parameters(), lr=0))
    train(tmp_path / "run", frozen, None, **{"checkpoint.init_from": str(tmp_path / "last.ckpt")})
    assert runs.gap(tmp_path / "run", module.state_dict()) == 0
    assert not (tmp_path / "ran").exists()
    torch.load(tmp_path / "last.ckpt", weights_only=False)
    assert (tmp_path / "ran").exists()
    (tmp_path / "cut.ckpt").write_bytes(pickle.dumps({}))
    with pytest.raises(framework.DataError, match=r"not a whole \.ckpt"):
        train(tmp_path / "other", frozen, None, **{"checkpoint.init_from": str(tmp_path / "cut.ckpt")})


def contrastive(self, batch, batch_idx):
    features = self(batch[0])
    return F.cross_entropy(features @ features.T, torch.arange(len(features)))


def writes_to_a_weight(self, batch, batch_idx):
    self.net.bias.data = 0.9 * self.net.bias.data
    return Plain.training_step(self, batch, batch_idx)


def noisy_sum(self, batch, batch_idx):
    return (self(batch[0]) + 0.1 * torch.rand(len(batch[0]), 3)).square().sum()


def test_a_random_sum_is_known_for_a_sum(tmp_path):
    model = variant(training_step=noisy_sum, configure_optimizers=lambda self: torch.optim.SGD(self.parameters(), 1e-3))
    train(tmp_path / "whole", model, None)
    train(tmp_path / "cut", model, None, **{"training.micro_batch_size": 2})
    losses = [runs.history(tmp_path / run)[-1]["loss"] for run in ("whole", "cut")]
    assert losses[1] == pytest.approx(losses[0], rel=0.1)


def writes_to_its_batch(self, batch, batch_idx):
    batch[0] /= 2
    return F.cross_entropy(self(batch[0]), batch[1], ignore_index=2)  # Its targets are counted in a pass of their own.


def thaws_itself(self, batch, batch_idx):
    if self.current_epoch:
        self.net.bias.requires_grad_(True)
        self.optimizers().param_groups[0]["lr"] = 0.5
    return Plain.training_step(self, batch, batch_idx)


def make_foreign_meter(self):
    from lit.modules import AverageMeter

    self.meter = AverageMeter()


def reads_meter(self, batch, batch_idx):
    loss = Plain.training_step(self, batch, batch_idx) / (1 + self.meter.count)
    self.meter.update(1, len(batch[0]))
    return loss


def counts_from_zero(self, batch, batch_idx):
    self.counts.append((batch[1] < self.limit).float().sum())
    return Plain.training_step(self, batch, batch_idx)


def log_counts(self):
    self.limit = 1
    self.log("count", sum(self.counts))


@pytest.mark.parametrize(
    "methods",
    [
        {"training_step": writes_to_its_batch},
        {"training_step": thaws_itself, "on_fit_start": lambda self: self.net.bias.requires_grad_(False)},
        {"training_step": counts_from_zero, "on_train_epoch_end": log_counts, "limit": 0}
        | {"on_fit_start": lambda self: setattr(self, "counts", [])},
        {"training_step": reads_meter, "on_fit_start": make_foreign_meter},
        {"setup": lambda self, stage: self.register_buffer("mask", torch.tensor([1, torch.nan]), persistent=False)}
        | {"on_train_epoch_end": lambda self: self.log("size", float(len(self.mask)))},
    ],
)
def test_a_cut_batch_gives_what_the_whole_one_does(methods, tmp_path):
    train(tmp_path / "whole", variant(**methods), None)
    train(tmp_path / "cut", variant(**methods), None, **CUT)
    assert runs.gap(tmp_path / "whole", tmp_path / "cut") < 1e-6
    runs.assert_same_history(tmp_path / "cut", tmp_path / "whole")


class Annealed(Plain):
    def __init__(self):
        super().__init__()
        self.hparams.scale, self.is_warming_up = 1.0, False
        self.noise = torch.Generator().manual_seed(0)

    def on_train_start(self):
        make_foreign_meter(self)
        self.is_warming_up = True

    def training_step(self, batch, batch_idx):
        batch[0] += torch.randn(6, generator=self.noise)
        return reads_meter(self, batch, batch_idx) * self.hparams.scale * (0.1 if self.is_warming_up else 1)

    def on_train_epoch_end(self):
        self.hparams.scale, self.is_warming_up = 3 * self.hparams.scale, False


def test_a_resume_keeps_hparams_generators_and_what_the_first_hooks_would_set_again(tmp_path):
    model, stops = {"_target_": f"{__name__}.Annealed"}, {"_target_": "lit.stops.Stops", "update": 3}
    train(tmp_path / "straight", model, None)
    with pytest.raises(framework.Interrupted):
        train(tmp_path / "resumed", model, None, **{"callbacks.stops": stops})
    framework.train(tmp_path / "resumed" / "config.yaml")
    assert runs.gap(tmp_path / "resumed", tmp_path / "straight") == 0


def noisy_mean_and_sum(self, batch, batch_idx):
    means = self(batch[0])
    return (means + torch.randn_like(means)).square().mean() + 0.01 * means.square().sum()


def contrastive_later(self, batch, batch_idx):
    return (contrastive if self.global_step > 2 else Plain.training_step)(self, batch, batch_idx)


def contrastive_once(self, batch, batch_idx):
    return (contrastive if (self.current_epoch, batch_idx) == (0, 1) else Plain.training_step)(self, batch, batch_idx)


def mixup(self, batch, batch_idx):
    (x, y), share = batch, torch.distributions.Beta(1.0, 1.0).sample()
    scores = self(share * x + (1 - share) * x.roll(1, 0))
    return share * F.cross_entropy(scores, y) + (1 - share) * F.cross_entropy(scores, y.roll(1, 0))


@pytest.mark.parametrize("step", [contrastive, contrastive_later, noisy_mean_and_sum, writes_to_a_weight, mixup])
def test_a_step_whose_parts_do_not_add_up_gets_whole_batches(step, tmp_path):
    train(tmp_path / "whole", variant(training_step=step), None)
    train(tmp_path / "cut", variant(training_step=step), None, **CUT)
    assert runs.gap(tmp_path / "whole", tmp_path / "cut") < 1e-6
    assert runs.log_of(tmp_path / "cut").count("now gets the whole batch") == 1
    assert "now gets the whole batch" not in runs.log_of(tmp_path / "whole")


def test_the_trainer_describes_the_run(tmp_path):
    seen = []

    def note(self, *arguments):
        own = self.trainer
        assert (own.state.fn, own.state.stage) == (TrainerFn.FITTING, RunningStage.VALIDATING)
        seen.append((own.precision, own.callbacks, own.num_val_batches, own.strategy.root_device))

    train(tmp_path, variant(validation_step=note), **{"training.precision": "bf16"})
    assert seen[0] == ("bf16-mixed", [], [5], torch.device("cpu"))


def test_values_are_compared_and_copied_in_one_way():
    first, second = ({"counts": Counter(a=2), "mask": torch.tensor([torch.nan])} for _ in range(2))
    first["self"], second["self"] = first, second
    assert not is_same(first, second)  # It ends, although they hold themselves.
    assert is_same(first["mask"], second["mask"])
    assert is_same(mapped(first["counts"], int), second["counts"])


def loader(**options):
    return {"train_dataloader": lambda self: data.DataLoader(SAMPLES, **options)}


def nothing(self, *arguments):
    pass


def two_optimizers(self):
    return [torch.optim.SGD([own], lr=0.1) for own in self.parameters()]


def plateau(self):
    optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
    return {
        "optimizer": optimizer,
        "lr_scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer),
        "monitor": "x",
    }


WEIGHTED = loader(batch_size=5, sampler=data.WeightedRandomSampler(torch.arange(20.0), 20))
FEWER = loader(batch_size=5, sampler=data.WeightedRandomSampler(torch.arange(20.0), 10))


@pytest.mark.parametrize(
    ("methods", "overrides", "message"),
    [
        ({"automatic_optimization": False}, {}, "automatic_optimization = False.*update_rule"),
        ({"configure_optimizers": two_optimizers}, {}, "2 optimizers"),
        ({"configure_optimizers": plateau}, {}, "monitors 'x', which has not been logged"),
        ({}, {"optimizer.lr": 0.1}, "optimizer: is set, and Variant.configure_optimizers"),
        ({}, {"metrics.accuracy.top_k": 2}, "Give the metric to self.log"),
        ({}, {"run_type": "test"}, r"has no test_step\(\)"),
        ({"optimizer_step": nothing}, {}, r"optimizer_step\(\), which Lockstep does not call"),
        ({"training_epoch_end": nothing}, {}, r"training_epoch_end\(\).*on_train_epoch_end"),
        ({"on_epoch_end": nothing}, {}, r"on_epoch_end\(\), which is no hook"),
        ({"validation_steps": nothing}, {}, "validation_steps.*validation_step"),
        ({"on_train_start": lambda self: self.trainer.profiler}, {}, "no self.trainer.profiler"),
        ({"on_train_end": lambda self: nn.init.zeros_(self.net.bias)}, {}, "wrote to net.bias"),
        (WEIGHTED, {}, "sampler WeightedRandomSampler.*training.sampling=weighted"),
        (FEWER, {"training.sampling": "weighted"}, "num_samples=20 and replacement=True"),
        ({"training_step": contrastive_once}, CUT, "from update 2 on.*the loss is neither.*micro_batch_size=10"),
        ({"on_train_start": lambda self: self.trainer.strategy.launcher}, {}, "no self.trainer.strategy.launcher"),
        ({"on_train_start": lambda self: self.logger.experiment.log({})}, {}, "no self.logger.experiment.log"),
        (loader(batch_sampler=[[0, 1]]), {}, "batch_sampler list"),
        ({"train_dataloader": lambda self: {"a": data.DataLoader(SAMPLES)}}, {}, "gives a dict"),
    ],
)
def test_what_is_not_done_is_refused_by_name(methods, overrides, message, tmp_path):
    with pytest.raises(framework.LockstepError, match=f"(?s){message}") as refusal:
        train(tmp_path, variant(**methods), None, **overrides)
    assert refusal.value.exit_code == 2


def test_a_backend_that_shards_only_the_optimizer_is_refused_too(tmp_path, monkeypatch):
    monkeypatch.setattr(framework.distributed.Single, "shards_optimizer", True)  # As DeepSpeed declares.
    with pytest.raises(framework.ConfigError, match=r"shards the training state.*backend=ddp"):
        train(tmp_path, variant(), None)


def test_the_remedies_of_those_refusals_work(tmp_path):
    train(tmp_path / "weighted", variant(**WEIGHTED), None, **{"training.sampling": "weighted"})
    sizes = {"training.micro_batch_size": 10, "training.batch_size": 20}
    train(tmp_path / "pairs", variant(training_step=contrastive), None, **sizes)
    train(tmp_path / "own", variant(configure_optimizers=L.LightningModule.configure_optimizers), None)
    assert [runs.status(tmp_path / run)["update"] for run in ("weighted", "pairs", "own")] == [8, 2, 4]
