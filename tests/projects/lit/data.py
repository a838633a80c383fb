"""Data modules, as Lightning's users write them."""

import os
import socket
from pathlib import Path

import lightning as L
import pytorch_lightning as pl
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, random_split


def points(count, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 6, generator=generator)
    return TensorDataset(x, (x[:, :3] + torch.randn(count, 3, generator=generator)).argmax(1))


class Points(L.LightningDataModule):
    """In the style of lightning-hydra-template. An epoch's last batch of 2 leaves one of three ranks idle."""

    def __init__(self, data_dir="data/", batch_size=16, shuffle=False, drop_last=False):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.data_train = None

    @property
    def num_classes(self):
        return 3

    def setup(self, stage=None):
        self.batch_size_per_device = self.hparams.batch_size // self.trainer.world_size
        if not self.data_train:
            generator = torch.Generator().manual_seed(42)
            self.data_train, self.data_val, self.data_test = random_split(points(140, 0), (50, 69, 21), generator)

    def train_dataloader(self):
        options = {"shuffle": self.hparams.shuffle, "drop_last": self.hparams.drop_last}
        return DataLoader(self.data_train, batch_size=self.batch_size_per_device, **options)

    def val_dataloader(self):
        return DataLoader(self.data_val, batch_size=self.batch_size_per_device)

    def test_dataloader(self):
        return DataLoader(self.data_test, batch_size=8, drop_last=self.hparams.drop_last)

    def teardown(self, stage=None):
        pass

    def state_dict(self):
        return {}

    def load_state_dict(self, state_dict):
        pass


class Downloaded(L.LightningDataModule):
    """It notes who prepares it, and draws its splits anew in each stage, with no generator."""

    def __init__(self, data_dir):
        super().__init__()
        self.folder = Path(data_dir)

    def prepare_data(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "prepared").open("a") as file:
            file.write(f"{socket.gethostname()} {self.trainer.global_rank}\n")
        torch.save(points(90, 1).tensors, self.folder / "points.pt")

    def setup(self, stage):
        self.parts = random_split(TensorDataset(*torch.load(self.folder / "points.pt")), [50, 20, 20])
        indices = [part.indices for part in self.parts]
        torch.save(indices, self.folder / f"setup-{stage}-{self.trainer.global_rank}-{os.getpid()}.pt")

    def train_dataloader(self):
        return DataLoader(self.parts[0], batch_size=12, shuffle=True)

    def val_dataloader(self):
        return [DataLoader(self.parts[1], batch_size=12)]

    def test_dataloader(self):
        return DataLoader(self.parts[2], batch_size=12)

    def predict_dataloader(self):
        return DataLoader(torch.eye(6), batch_size=4)


class Texts(L.LightningDataModule):
    """Each batch is padded to its own longest text, and is of the type that a tokenizer gives."""

    def setup(self, stage):
        generator = torch.Generator().manual_seed(3)
        lengths = torch.randint(2, 12, (60,), generator=generator).tolist()
        self.texts = [torch.randint(1, 30, (length,), generator=generator) for length in lengths]

    def collate(self, texts):
        from transformers import BatchEncoding

        ids = pad_sequence(texts, batch_first=True)
        return BatchEncoding({"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids[:, 0] % 2})

    def train_dataloader(self):
        return DataLoader(self.texts[:37], batch_size=10, collate_fn=self.collate)

    def val_dataloader(self):
        return DataLoader(self.texts[37:], batch_size=5, collate_fn=self.collate)


class _Readings(IterableDataset):
    def __init__(self, count, seed):
        self.x = points(count, seed).tensors[0]

    def __iter__(self):
        return ({"x": x, "y": x.sum().sin(), "name": f"sensor {x[0] > 0}"} for x in self.x)


class Stream(pl.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(_Readings(55, 4), batch_size=16)

    def val_dataloader(self):
        return DataLoader(_Readings(40, 5), batch_size=7)
