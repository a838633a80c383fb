"""One rank of the SyncBatchNorm test: compares its part with one BatchNorm over the joined batch."""

import copy
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from framework.distributed.sync_batchnorm import SyncBatchNorm

SIZES = [(5, 2), (7, 0), (1, 3)]  # Uneven, and empty.
LAYERS = [
    (lambda: nn.BatchNorm2d(3), (3, 4, 5)),
    (lambda: nn.BatchNorm1d(3, momentum=None), (3,)),
    (lambda: nn.BatchNorm3d(3, affine=False), (3, 2, 2, 2)),
    (lambda: nn.BatchNorm1d(3, track_running_stats=False), (3, 6)),
]


def check(make, shape, rank, device):
    plain = make().to(device)
    for parameter in plain.parameters():
        nn.init.normal_(parameter)
    ours = SyncBatchNorm(copy.deepcopy(plain), dist.all_reduce)
    for training, sizes in [*((True, sizes) for sizes in SIZES), (False, SIZES[0])]:
        whole = (3 * torch.randn(sum(sizes), *shape) + 10).to(device).requires_grad_()
        upstream = torch.randn(whole.shape).to(device)
        part = whole.detach().split(sizes)[rank].clone().requires_grad_()
        expected, output = plain.train(training)(whole), ours.train(training)(part)
        plain.zero_grad()
        ours.zero_grad()
        expected.backward(upstream)
        output.backward(upstream.split(sizes)[rank])
        assert_close(output, expected.split(sizes)[rank])
        assert_close(part.grad, whole.grad.split(sizes)[rank])
        for own, reference in zip(ours.parameters(), plain.parameters(), strict=True):
            dist.all_reduce(own.grad)
            assert_close(own.grad, reference.grad, rtol=1e-5, atol=5e-5)
        assert_close(ours.state_dict(), plain.state_dict())


if __name__ == "__main__":
    rank, store, device = int(sys.argv[1]), sys.argv[2], sys.argv[3]
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    torch.manual_seed(0)
    for make, shape in LAYERS:
        check(make, shape, rank, device)
    print(f"{len(LAYERS)} layers agree")
    dist.destroy_process_group()
