"""The peer for recovery time: a plain DDP loop with a checkpoint, for torchrun."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from parts import note_update

dist.init_process_group("gloo")
model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
checkpoint = Path("checkpoint.pt")
if checkpoint.exists():
    model.load_state_dict(torch.load(checkpoint))
wrapped, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.AdamW(model.parameters())
for update in range(1, 1_000_000):
    optimizer.zero_grad()
    wrapped(torch.randn(16, 64)).square().mean().backward()
    optimizer.step()
    note_update(dist.get_rank(), dist.get_world_size())
    if update % 10 == 0 and dist.get_rank() == 0:
        torch.save(model.state_dict(), "partial.pt")
        os.replace("partial.pt", checkpoint)
