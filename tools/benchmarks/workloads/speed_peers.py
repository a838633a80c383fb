"""One run of a peer: python -m workloads.speed_peers WORKLOAD plain|lightning|lightning-tuned [COMPILE_MODE]"""

import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader
from workloads.speed import WORKLOADS, Clock, Workload, build_model, pair

from framework.data.loading.sampler import BatchSampler


def loader(workload: Workload, updates: int, rank: int) -> DataLoader[Any]:
    """Lockstep's own batches, so that losses can be compared closely. Peers get them free, and as one long epoch."""
    dataset, on_gpu = workload.dataset(), workload.device == "cuda"
    sampler = BatchSampler(len(dataset), workload.batch_size, seed=0)
    batches = [sampler.samples(update + 1).reshape(workload.ranks, -1)[rank].tolist() for update in range(updates)]
    return DataLoader(dataset, batch_sampler=batches, num_workers=8 * on_gpu, pin_memory=on_gpu)


def plain(workload: Workload) -> None:
    clock, model = Clock(workload), build_model(workload).to(workload.device)
    network, several, rank = model, workload.ranks > 1, int(os.environ.get("RANK", "0"))
    if several:
        dist.init_process_group("gloo")
        network = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), workload.rate, fused=True)
    batches = loader(workload, clock.last, rank)
    clock.begin(model)
    for batch in batches:
        inputs, targets = (tensor.to(workload.device, non_blocking=True) for tensor in pair(batch))
        optimizer.zero_grad()
        if workload.device == "cuda":
            with torch.autocast("cuda", torch.bfloat16):
                loss = nn.functional.cross_entropy(network(inputs), targets)
        else:
            loss = nn.functional.cross_entropy(network(inputs), targets)
        loss.backward()
        optimizer.step()
        clock.tick()
    clock.finish(model, rank)
    if several:
        dist.destroy_process_group()


def lightning(workload: Workload, tuned: bool, compile_mode: str | None = None) -> None:
    """Even the default has no progress bar and no checkpoints. Tuned, it is bare: it logs nothing at all."""
    import lightning

    clock, model = Clock(workload), build_model(workload)
    if tuned:
        model.to(memory_format=torch.channels_last)

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.network = torch.compile(model, mode=compile_mode) if compile_mode else model

        def on_train_start(self) -> None:
            clock.begin(model)

        def training_step(self, batch: Any, _: int) -> Tensor:
            inputs, targets = pair(batch)
            loss = nn.functional.cross_entropy(self.network(inputs), targets)
            if not tuned:
                self.log("loss", loss)
            return loss

        def on_train_batch_end(self, *_: object) -> None:
            clock.tick()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), workload.rate, fused=True)

    quiet = dict.fromkeys(("enable_progress_bar", "enable_checkpointing", "enable_model_summary"), False)
    trainer = lightning.Trainer(
        max_steps=clock.last,
        use_distributed_sampler=False,
        accelerator=workload.device,
        devices=workload.ranks,
        strategy="ddp" if workload.ranks > 1 else "auto",
        precision="bf16-mixed" if workload.device == "cuda" else "32-true",
        **({"barebones": True} if tuned else quiet),
    )
    trainer.fit(Module(), loader(workload, clock.last, trainer.global_rank))
    clock.finish(model, trainer.global_rank)


if __name__ == "__main__":
    name, peer, *mode = sys.argv[1:]
    torch.backends.cudnn.benchmark = True
    if peer == "plain":
        plain(WORKLOADS[name])
    else:
        lightning(WORKLOADS[name], peer == "lightning-tuned", *mode)
