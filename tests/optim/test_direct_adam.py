"""The short way to the fused kernel, beside the optimizer's own `step`."""

import copy
from contextlib import ExitStack

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from framework.optim.direct_adam import step_directly


def backward(model, update):
    """The last layer has a gradient only now and then."""
    model.zero_grad()
    inputs = torch.full((2, 3), update + 1.0).cumsum(1).sin()
    (model if update % 2 else model[0])(inputs).square().sum().backward()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("options", [{}, {"maximize": True, "betas": (0.5, 0.9), "eps": 1e-3}], ids=str)
def test_weights_and_state_have_the_bits_of_torchs_step(kind, options):
    def train(model, is_direct):
        groups = [{"params": model[0].parameters(), "weight_decay": 0.3}, {"params": model[1].parameters(), "lr": 0.02}]
        optimizer, taken = kind(groups, lr=0.1, fused=True, **options), []
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for update in range(6):
            backward(model, update)
            taken.append(is_direct and step_directly(optimizer))
            if not taken[-1]:
                optimizer.step()
            scheduler.step()
        return taken, [model.state_dict(), optimizer.state_dict()["state"]]

    model = nn.Sequential(nn.Linear(3, 20), nn.Linear(20, 2))
    (taken, ours), (_, theirs) = (train(copy.deepcopy(model), is_direct) for is_direct in (True, False))
    assert taken == [False, False, True, True, True, True]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("case", ["hook", "global hook", "profiler", "wrapped", "subclass", "amsgrad", "unfused"])
def test_a_step_that_may_do_more_is_left_to_the_optimizer(case):
    model, kind = nn.Sequential(nn.Linear(3, 2)), torch.optim.AdamW
    kind = type("Own", (kind,), {}) if case == "subclass" else kind
    optimizer = kind(model.parameters(), fused=case != "unfused", amsgrad=case == "amsgrad")
    backward(model, 0)
    optimizer.step()
    before = copy.deepcopy(model.state_dict())
    with ExitStack() as stack:
        if case == "hook":
            optimizer.register_step_pre_hook(lambda *_: None)
        elif case == "global hook":
            stack.enter_context(register_optimizer_step_post_hook(lambda *_: None))
        elif case == "profiler":
            stack.enter_context(torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]))
        elif case == "wrapped":
            optimizer.step = lambda: kind.step(optimizer)
        assert not step_directly(optimizer)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
