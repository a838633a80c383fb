"""Modules in the styles of Lightning's tutorials and of lightning-hydra-template. None knows of Lockstep.

Each constructor seeds torch, so that Lightning and Lockstep start from the same weights.
"""

import copy
from collections import defaultdict

import lightning as L
import pytorch_lightning as pl
import torch
import torchmetrics
from lit.data import points
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader


def mlp(outputs=3, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, outputs))


class AutoEncoder(pl.LightningModule):
    """The first tutorial, with its loaders on the module."""

    def __init__(self, lr=1e-2):
        super().__init__()
        self.save_hyperparameters()
        self.encoder, self.decoder = mlp(2), nn.Linear(2, 6)

    def forward(self, x):
        return self.encoder(x)

    def _reconstruction_loss(self, batch):
        x, _ = batch
        return F.mse_loss(self.decoder(self.encoder(x)), x)

    def training_step(self, batch, batch_idx):
        loss = self._reconstruction_loss(batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self._reconstruction_loss(batch), prog_bar=True)

    def test_step(self, batch):
        self.log("test_loss", self._reconstruction_loss(batch))

    def configure_optimizers(self):
        return optim.Adam(self.parameters(), lr=self.hparams.lr)

    def setup(self, stage):
        self.samples = {"train": points(50, 0), "val": points(30, 1), "test": points(9, 2)}

    def train_dataloader(self):
        return DataLoader(self.samples["train"], batch_size=16)

    def val_dataloader(self):
        return DataLoader(self.samples["val"], batch_size=8)

    def test_dataloader(self):
        return DataLoader(self.samples["test"], batch_size=4)


class Template(L.LightningModule):
    def __init__(self, net, optimizer, scheduler):
        super().__init__()
        self.save_hyperparameters(logger=False, ignore=["net"])
        self.net, self.criterion = net, nn.CrossEntropyLoss()
        self.train_acc = torchmetrics.Accuracy(task="multiclass", num_classes=3)
        self.val_acc, self.test_acc = self.train_acc.clone(), self.train_acc.clone()
        self.train_loss, self.val_loss = torchmetrics.MeanMetric(), torchmetrics.MeanMetric()
        self.val_acc_best = torchmetrics.MaxMetric()

    def forward(self, x):
        return self.net(x)

    def on_train_start(self):
        self.val_acc_best.reset()

    def model_step(self, batch):
        x, y = batch
        logits = self.forward(x)
        return self.criterion(logits, y), torch.argmax(logits, dim=1), y

    def training_step(self, batch, batch_idx):
        loss, preds, targets = self.model_step(batch)
        self.train_loss(loss)
        self.train_acc(preds, targets)
        self.log("train/loss", self.train_loss, on_step=False, on_epoch=True, prog_bar=True)
        self.log("train/acc", self.train_acc, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        loss, preds, targets = self.model_step(batch)
        self.val_loss(loss)
        self.val_acc(preds, targets)
        self.log("val/loss", self.val_loss, on_step=False, on_epoch=True)
        self.log("val/acc", self.val_acc, on_step=False, on_epoch=True)

    def on_validation_epoch_end(self):
        self.val_acc_best(self.val_acc.compute())
        self.log("val/acc_best", self.val_acc_best.compute(), sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.test_acc(*self.model_step(batch)[1:])
        self.log("test/acc", self.test_acc)

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(params=self.trainer.model.parameters())
        scheduler = self.hparams.scheduler(optimizer=optimizer)
        config = {"scheduler": scheduler, "monitor": "val/loss", "interval": "epoch", "frequency": 1}
        return {"optimizer": optimizer, "lr_scheduler": config}


class Classifier(L.LightningModule):
    def __init__(self, lr=0.3):
        super().__init__()
        self.net, self.lr = mlp(), lr

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return optim.SGD(self.parameters(), lr=self.lr, momentum=0.5)


class Plateau(Classifier):
    """It keeps lists of outputs, and its schedule watches a value that is logged after the validation."""

    def __init__(self):
        super().__init__()
        self.training_outputs, self.validation_outputs = [], defaultdict(list)

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        correct = (logits.argmax(1) == batch[1]).sum().item()
        self.training_outputs.append({"loss": loss, "correct": correct, "index": batch_idx, "logits": logits})
        return {"loss": loss}

    def on_train_epoch_end(self):
        outputs = self.training_outputs
        self.log("mean_of_batches", torch.stack([own["loss"] for own in outputs]).mean())
        self.log("correct", float(sum(own["correct"] * own["index"] for own in outputs)))
        self.log("last_logit", torch.cat([own["logits"] for own in outputs])[-5, 0])
        self.log("gap", self.trainer.callback_metrics["val_median"] - outputs[-1]["loss"])
        outputs.clear()

    def validation_step(self, batch, batch_idx):
        self.validation_outputs["losses"].extend(F.cross_entropy(self(batch[0]), batch[1], reduction="none").tolist())

    def on_validation_epoch_end(self):
        self.log("val_median", self.all_gather(torch.tensor(self.validation_outputs["losses"])).median())
        self.log("val_count", float(len(self.validation_outputs["losses"])))
        self.validation_outputs.clear()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "mean_of_batches"}


class EpochMetrics(Classifier):
    def __init__(self):
        super().__init__()
        options = {"task": "multiclass", "num_classes": 3, "average": "macro"}
        kinds = (torchmetrics.F1Score, torchmetrics.Precision, torchmetrics.AUROC)
        self.train_metrics = torchmetrics.MetricCollection([kind(**options) for kind in kinds], prefix="train_")
        self.val_metrics = self.train_metrics.clone(prefix="val_")

    def training_step(self, batch, batch_idx):
        self.log_dict(self.train_metrics(self(batch[0]).softmax(1), batch[1]))
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        self.log_dict({f"whole_{name}": value for name, value in self.train_metrics.compute().items()})
        self.train_metrics.reset()

    def validation_step(self, batch, batch_idx):
        self.val_metrics.update(self(batch[0]).softmax(1), batch[1])
        self.log_dict(self.val_metrics)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.7), lr_scheduler.ExponentialLR(optimizer, 0.9)]


class Bert(L.LightningModule):
    """After the GLUE tutorial."""

    def __init__(self, learning_rate=3e-3):
        from transformers import BertConfig, BertForSequenceClassification

        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        config = BertConfig(vocab_size=30, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
        self.model, self.outputs = BertForSequenceClassification(config), []

    def forward(self, **inputs):
        return self.model(**inputs)

    def training_step(self, batch, batch_idx):
        return self(**batch)[0]

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        loss, logits = self(**batch)[:2]
        self.outputs.append({"loss": loss, "preds": logits.argmax(1), "labels": batch.labels})

    def on_validation_epoch_end(self):
        preds, labels = (torch.cat([own[name] for own in self.outputs]).numpy() for name in ("preds", "labels"))
        self.log("val_loss", torch.stack([own["loss"] for own in self.outputs]).mean())
        self.log_dict({"accuracy": (preds == labels).mean()})
        self.outputs.clear()

    def configure_optimizers(self):
        from transformers import get_linear_schedule_with_warmup

        named = list(self.model.named_parameters())
        groups = [
            {"params": [own for name, own in named if "bias" not in name], "weight_decay": 0.1},
            {"params": [own for name, own in named if "bias" in name], "weight_decay": 0.0},
        ]
        optimizer = optim.AdamW(groups, lr=self.hparams.learning_rate, eps=1e-5)
        scheduler = get_linear_schedule_with_warmup(optimizer, 2, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step", "frequency": 1}]


class LanguageModel(L.LightningModule):
    """Its loss is a mean over tokens, of which each text has another number."""

    def __init__(self):
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        torch.manual_seed(0)
        sizes = {"vocab_size": 30, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
        no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
        self.model = GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes, **no_dropout))

    def loss(self, batch):
        ids, mask = batch["input_ids"], batch["attention_mask"]
        return self.model(ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100)).loss

    def training_step(self, batch, batch_idx):
        self.log("train_loss", loss := self.loss(batch), on_epoch=True)
        self.log("tokens", batch["attention_mask"].sum().float(), reduce_fx="sum", on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("perplexity", self.loss(batch).exp(), batch_size=int(batch["attention_mask"].sum()))

    def configure_optimizers(self):
        return [{"optimizer": optim.SGD(self.parameters(), lr=0.05)}]


class SummedLoss(Classifier):
    """A loss that is a sum, as in many a VAE, with an annealed term and counters of its own."""

    def __init__(self):
        super().__init__(lr=0.01)
        self.beta, self.seen, self.correct, self.worst = 0.0, 0, torch.zeros(3), 0.0

    def on_train_epoch_start(self):
        self.beta = 0.1 * self.current_epoch

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        loss = F.cross_entropy(logits, y, reduction="sum") + self.beta * logits.square().sum()
        self.seen += len(y)
        self.correct += torch.bincount(y[logits.argmax(1) == y], minlength=3)
        self.log_dict({"summed": loss, "step_number": float(self.global_step)})
        return loss

    def validation_step(self, batch, batch_idx):
        batch[0] /= 2
        self.logger.experiment.add_text(f"batch {batch_idx}", "seen", self.global_step)
        self.worst = max(0.9 * self.worst, F.cross_entropy(self(batch[0]), batch[1]).item())

    def on_validation_epoch_end(self):
        self.log_dict({"worst": self.worst, "seen": float(self.seen), "correct_2": self.correct[2]})


class FineTuning(L.LightningModule):
    """It builds its head in `setup`, thaws its backbone after an epoch, and weights its classes."""

    def __init__(self):
        super().__init__()
        self.backbone = mlp(5)
        self.register_buffer("weights", torch.tensor([1.0, 0.2, 4.0]))

    def setup(self, stage):
        if stage == "fit":
            torch.manual_seed(1)
            self.head = nn.Linear(5, self.trainer.datamodule.num_classes)

    def forward(self, x):
        return self.head(self.backbone(x))

    def on_fit_start(self):
        self.backbone.requires_grad_(False)

    def on_train_epoch_end(self):
        self.backbone.requires_grad_(True)

    def training_step(self, batch, batch_idx):
        return F.nll_loss(self(batch[0]).log_softmax(1), batch[1], weight=self.weights)

    def validation_step(self, batch, batch_idx):
        self.log("val_acc", (self(batch[0]).argmax(1) == batch[1].to(self.device)).float().mean())

    def configure_optimizers(self):
        optimizer = optim.SGD(self.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
        batches = len(self.trainer.datamodule.train_dataloader())
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.2, epochs=self.trainer.max_epochs, steps_per_epoch=batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class MeanTeacher(Classifier):
    """It uses the hooks of each batch."""

    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)
        self.register_buffer("center", torch.zeros(3))
        self.batches = 0

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return (batch[0] * (1.5 if self.trainer.training else 0.5), batch[1])

    def on_train_batch_start(self, batch, batch_idx):
        self.batches += 1

    def training_step(self, batch, batch_idx):
        scores, taught = self(batch[0]), self.teacher(batch[0])
        loss = F.cross_entropy(scores, batch[1]) + F.mse_loss(scores, taught - self.center) / self.batches
        self.center = 0.9 * self.center + 0.1 * taught.mean(0)
        return {"loss": loss, "scores": scores}

    def on_before_optimizer_step(self, optimizer):
        norm = torch.stack([own.grad.norm() for own in self.net.parameters()]).norm()
        self.log("norm", norm, on_epoch=True, reduce_fx="max")

    def on_train_batch_end(self, outputs, batch, batch_idx):
        for theirs, own in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            theirs.data.lerp_(own.data, 0.1)
        self.log("spread", outputs["scores"].std() + batch[0].max() + outputs["loss"])
        self.log("next_rate", self.optimizers().param_groups[0]["lr"])

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step", "frequency": 2}]


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.eye(3))
        self.register_buffer("usage", torch.zeros(3), persistent=False)

    def forward(self, z):
        chosen = F.one_hot(torch.cdist(z, self.codes).argmin(1), 3).float()
        if self.training:
            self.codes.data.lerp_(chosen.T @ z.detach() / (chosen.sum(0)[:, None] + 1), 0.2)
            self.usage.lerp_(chosen.mean(0), 0.2)
        return z + (chosen @ self.codes - z).detach() - self.usage


class Quantised(Classifier):
    """A layer keeps a moving average in its own buffer, as in a VQ-VAE."""

    def __init__(self):
        super().__init__()
        self.net.append(Codebook())


class Shrinking(Classifier):
    def training_step(self, batch, batch_idx):
        self.net[0].weight.data.mul_(0.95)
        return super().training_step(batch, batch_idx)


class LateTerm(Classifier):
    """In the middle of an epoch, a hook switches on a term that compares the samples."""

    def __init__(self):
        super().__init__()
        self.weight = 0.0

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.weight = 0.5 if self.global_step >= 6 else 0.0

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self.weight * self(batch[0]).mean(0).square().sum()


class Mixup(Classifier):
    def training_step(self, batch, batch_idx):
        torch.manual_seed(self.global_step)  # So that Lightning draws the same.
        (x, y), share, order = batch, torch.distributions.Beta(1.0, 1.0).sample(), torch.randperm(len(batch[0]))
        scores = self(share * x + (1 - share) * x[order])
        return share * F.cross_entropy(scores, y) + (1 - share) * F.cross_entropy(scores, y[order])


class Masked(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def training_step(self, batch, batch_idx):
        losses, mask = (self.net(batch["x"]) - batch["y"][:, None]).square(), batch["x"][:, :3] > -0.5
        return (losses * mask).sum() / mask.sum()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx), batch_size=len(batch["x"]))

    def configure_optimizers(self):
        return optim.SGD(self.parameters(), lr=0.1)


class AverageMeter:
    def __init__(self):
        self.total = self.count = 0

    def update(self, value, count):
        self.total += value * count
        self.count += count


class Regressor(pl.LightningModule):
    """On a stream of dicts, with a metric whose state cannot be added up, and a meter of its own."""

    def __init__(self):
        super().__init__()
        self.net, self.meter = mlp(1), AverageMeter()
        self.train_r, self.val_error = torchmetrics.PearsonCorrCoef(), torchmetrics.MeanAbsoluteError()

    def training_step(self, batch, batch_idx):
        predicted = self.net(batch["x"]).squeeze(1)
        loss = F.smooth_l1_loss(predicted, batch["y"])
        self.train_r.update(predicted, batch["y"])
        self.meter.update(loss.item(), len(batch["name"]))
        self.log("train_r", self.train_r, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        self.log("metered", self.meter.total / self.meter.count)

    def validation_step(self, batch, batch_idx):
        self.val_error.update(self.net(batch["x"]).squeeze(1), batch["y"])
        self.log("running_error", self.val_error.compute(), batch_size=len(batch["x"]))

    def configure_optimizers(self):
        return optim.RMSprop(self.parameters(), lr=0.01)
