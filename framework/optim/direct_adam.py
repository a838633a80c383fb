"""A step of torch's fused Adam or AdamW on a CPU, by the same kernel and without the Python around it.

That Python takes a tenth of a small model's update. It serves hooks, the profiler, rarer options and the first step,
which makes the state, so any of those gets the optimizer's own `step`.
"""

import os
from typing import Any

import torch
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_TORCH_OPTIM = os.path.dirname(torch.optim.__file__)
# Given a plain number, torch would make such a tensor for each parameter.
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


def step_directly(optimizer: Optimizer) -> bool:
    """False, with nothing done, where `optimizer.step()` might do anything else."""
    if type(optimizer) not in (Adam, AdamW) or _is_watched(optimizer):
        return False
    calls = [_tensors(optimizer, group) for group in optimizer.param_groups]
    if None in calls:
        return False
    with torch.no_grad():
        for group, tensors in zip(optimizer.param_groups, calls, strict=True):
            if tensors:
                _step(group, *tensors)
    # Without this mark, which only torch's own step sets, a scheduler warns that it has stepped first.
    optimizer._opt_called = True  # type: ignore[attr-defined]  # noqa: SLF001
    return True


def _is_watched(optimizer: Optimizer) -> bool:
    hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks  # noqa: SLF001 - Torch cannot list hooks.
    if hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks or torch.autograd._profiler_enabled():  # noqa: SLF001 - Torch's own step asks the same.
        return True
    for step in (optimizer.step, type(optimizer).step):  # A scheduler wraps it, and so may a user's code.
        if not (code := getattr(step, "__code__", None)) or not code.co_filename.startswith(_TORCH_OPTIM):
            return True
    return False


def _tensors(optimizer: Optimizer, group: dict[str, Any]) -> list[tuple[Any, ...]] | None:
    """The kernel's five lists, or none for a group without gradients. None if the group is no plain case."""
    if not group["fused"] or group["amsgrad"] or group["differentiable"] or type(group["betas"][0]) is not float:
        return None
    rows = []
    for parameter in group["params"]:
        if (gradient := parameter.grad) is not None:
            state = optimizer.state.get(parameter)
            if not state or type(gradient) is not torch.Tensor or not gradient.is_cpu or gradient.is_sparse:
                return None
            rows.append((parameter, gradient, state["exp_avg"], state["exp_avg_sq"], state["step"]))
    return list(zip(*rows, strict=True))


def _step(group: dict[str, Any], parameters: Any, gradients: Any, means: Any, squares: Any, steps: Any) -> None:
    torch._foreach_add_(steps, _ONE, alpha=1.0)
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    options = {name: group[name] for name in ("lr", "weight_decay", "eps", "maximize", "amsgrad")}
    kernel(
        parameters, gradients, means, squares, [], steps, beta1=group["betas"][0], beta2=group["betas"][1], **options
    )
