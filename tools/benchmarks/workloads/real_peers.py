"""One run of a peer: python -m workloads.real_peers WORKLOAD FOLDER default|best"""

import csv
import functools
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from workloads.real import IMAGE_SIZE, JOBS, MAX_LENGTH, Job, Timer


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def with_trainer(job: Job, folder: Path, best: bool, timer: Timer) -> float:
    """Its best groups the whole epoch by length, so its updates are no longer random batches. Tokenizing is free."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    train, test = read_rows(folder / "train.csv"), read_rows(folder / "test.csv")
    classes = sorted({row["category"] for row in train})

    def encoded(rows: list[dict[str, str]]) -> list[dict[str, Any]]:
        options = {"truncation": True, "max_length": MAX_LENGTH, "return_token_type_ids": False}
        return [{**tokenizer(row["text"], **options), "labels": classes.index(row["category"])} for row in rows]

    class Classifier(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = transformers.AutoModel.from_pretrained(job.model, add_pooling_layer=False)
            self.head = nn.Linear(self.network.config.hidden_size, len(classes))

        def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> dict[str, Tensor]:
            tokens, mask = self.network(input_ids, attention_mask).last_hidden_state, attention_mask[..., None]
            scores = self.head((tokens * mask).sum(1) / mask.sum(1))
            return {"loss": nn.functional.cross_entropy(scores, labels), "logits": scores}

    class Timing(transformers.TrainerCallback):
        def on_epoch_begin(self, *_: Any, **__: Any) -> None:
            timer.on_start()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            timer.after_update()

    # It would group fewer batches at once in this short epoch than in a whole one, and so pad more.
    grouping = transformers.trainer_pt_utils
    grouping.get_length_grouped_indices = functools.partial(grouping.get_length_grouped_indices, mega_batch_mult=50)
    arguments = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=job.batch_size,
        num_train_epochs=1,
        learning_rate=job.rate,
        lr_scheduler_type="constant",
        **({"train_sampling_strategy": "group_by_length", "disable_tqdm": True} if best else {}),
    )
    collator = transformers.DataCollatorWithPadding(tokenizer)
    trainer = transformers.Trainer(Classifier(), arguments, collator, encoded(train), callbacks=[Timing()])
    trainer.train()
    scores, labels, _ = trainer.predict(encoded(test))
    return float((scores.argmax(1) == labels).mean())


def with_lightning(job: Job, folder: Path, best: bool, timer: Timer) -> float:
    """Its best is bare, channels-last and fused."""
    import lightning
    import timm
    import torchvision

    sizes = {"img_size": IMAGE_SIZE} if job.model.startswith("vit") else {}
    model = timm.create_model(job.model, pretrained=True, num_classes=5, **sizes)
    model = model.to(memory_format=torch.channels_last) if best else model
    settings = timm.data.resolve_model_data_config(model) | {"input_size": (3, IMAGE_SIZE, IMAGE_SIZE)}
    transform = timm.data.create_transform(**settings)
    train, test = (torchvision.datasets.ImageFolder(folder / split, transform) for split in ("train", "test"))

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.network = model

        def training_step(self, batch: Any, _: int) -> Tensor:
            return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

        def on_train_epoch_start(self) -> None:
            timer.on_start()

        def on_train_batch_end(self, *_: object) -> None:
            timer.after_update()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), job.rate, weight_decay=0, fused=best or None)

    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=best)
    trainer.fit(Module(), DataLoader(train, job.batch_size, shuffle=True))
    with torch.no_grad():
        hits = [model.eval()(images).argmax(1) == labels for images, labels in DataLoader(test, job.batch_size)]
    return float(torch.cat(hits).float().mean())


if __name__ == "__main__":
    name, folder, mode = sys.argv[1:]
    torch.manual_seed(0)
    timer, run = Timer(), with_trainer if JOBS[name].is_text else with_lightning
    timer.on_end(accuracy=run(JOBS[name], Path(folder), mode == "best", timer))
