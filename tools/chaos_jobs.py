"""The experiments and layouts that the chaos tool draws from, on generated data."""

import random
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

from tests.support import runs, tables, writers

COMMON = [f"env.user_dir={runs.LAB}", "callbacks.clock={_target_:lab.faults.Clock}", "loggers=null"]
COMMON += ["training.device=cpu", "training.max_epochs=null", "training.max_updates=48", "training.log_interval=7"]
COMMON += ["training.evaluation_interval=16", "training.checkpoint_interval=10", "training.batch_size=12"]
COMMON += ["training.micro_batch_size=4", "distributed.heartbeat_timeout=3", "distributed.timeout=10"]
_EMA = "callbacks.ema={_target_:framework.training.EMA,decay:0.9}"
_DIGITS = ["config=digits", "dataset.shift=1", "optimizer=sgd", "optimizer.lr=0.1"]
EXPERIMENTS = {
    "dropout": [*_DIGITS, "model=mlp", "model.dropout=0.2", "training.num_workers=1", _EMA],
    "batch norm": [*_DIGITS, "model.channels=[4]", "model.batch_norm=true", "training.early_stop.patience=9", _EMA],
    "mixup": [*_DIGITS, "model=mlp", "batch_transforms=mixup"],
    "gan": ["config=digits_gan"],
    "distillation": ["config=digits_distillation"],
    "table": ["config=fuel_economy", "dataset.root={data}/FUEL", "model.table_encoder.size=16"],
    "sound": ["dataset=audio_folder", "dataset.root={data}/sounds", "model=audio_only"],
    "shards": ["dataset=shards", "dataset.train={data}/shards/train-*", "dataset.val={data}/shards/val-*", "model=mlp"],
    "chat": writers.on("{data}/models/llama", "{data}/chats.jsonl"),
}
EXPERIMENTS["sound"] += ["model.audio_encoder.channels=[8]", "dataset.audio_processor.time_masks=1"]
EXPERIMENTS["shards"] += ["dataset.image_processor.size=8"]
_ON = "launcher.nproc_per_node="
LAYOUTS = {
    "ddp": [f"{_ON}2", "backend=ddp"],
    "ddp in buckets": [f"{_ON}3", "backend=ddp", "backend.bucket_mb=0.001"],
    "fsdp": [f"{_ON}2", "backend=fsdp"],
    "replicas": [f"{_ON}4", "backend=fsdp", "backend.replicas=2"],
    "tensor parallel": [f"{_ON}4", "backend=fsdp", "backend.tensor_parallel=2"],
    "elastic": ["launcher=elastic", "launcher.max_nodes=2", f"{_ON}1"],
}
# Imported once, before the commands are forked.
IMPORTS = ("transformers.models.llama.modeling_llama", "torchvision.transforms.v2", "torch.distributed.fsdp")


@dataclass(frozen=True)
class Job:
    experiment: str
    layout: str

    @classmethod
    def draw(cls, generator: random.Random) -> "Job":
        layout = generator.choices(list(LAYOUTS), [6, 3, 3, 1, 1, 3])[0]
        # In an elastic job the world size changes, and only SGD keeps its rounding under 1e-5.
        fitting = {"tensor parallel": ["chat"], "elastic": ["dropout", "mixup"]}.get(layout, list(EXPERIMENTS))
        return cls(generator.choice(fitting), layout)

    @property
    def nodes(self) -> int:
        return 2 if self.layout == "elastic" else 1

    @property
    def keeps_every_update(self) -> bool:
        """A GAN's update is half made once its discriminator has stepped, and a best checkpoint may be in flight."""
        return self.layout.startswith("ddp") and self.experiment not in ("gan", "batch norm")

    def words(self, data: Path, is_reference: bool = False) -> list[str]:
        layout = LAYOUTS["ddp" if is_reference and self.layout == "elastic" else self.layout]
        return [word.replace("{data}", str(data)) for word in (*EXPERIMENTS[self.experiment], *COMMON, *layout)]


def write_data(folder: Path) -> None:
    folder.mkdir()
    with chdir(folder):
        tables.write_fuel("FUEL")
        tables.write_sounds("sounds")
        tables.write_shards("shards")
        writers.save_models("models")
        writers.write_chats("chats.jsonl", writers.conversations(24))
