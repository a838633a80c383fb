import pytest
import torch
from torch import nn

import framework
from framework.optim.groups import parameter_groups


@pytest.mark.parametrize(
    ("decay", "expected"),
    [
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.85355, 0.5, 0.14645]),
        ("none", [0.5, *[1] * 5]),
    ],
)
def test_warm_up_and_decay(decay, expected):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = framework.optim.WarmupDecay(optimizer, total_updates=6, warmup_updates=2, decay=decay)
    rates = []
    for _ in range(6):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert rates == pytest.approx(expected, abs=1e-5)


def test_each_parameter_gets_the_rate_of_its_longest_prefix_and_no_decay_if_bias_or_norm():
    encoder = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm([2, 2], bias=False))
    model = nn.ModuleDict({"enc": encoder, "encore": nn.Linear(2, 2, bias=False)})
    groups = [group.options for group in parameter_groups(model, [], {"enc": 0.1, "enc.1": 0.2}, no_decay=True)]
    names = {parameter: name for name, parameter in model.named_parameters()}
    found = {names[p]: (group.get("lr"), group.get("weight_decay")) for group in groups for p in group["params"]}
    assert found == {
        "encore.weight": (None, None),
        "enc.0.weight": (0.1, None),
        "enc.0.bias": (0.1, 0),
        "enc.1.weight": (0.2, 0),
    }
