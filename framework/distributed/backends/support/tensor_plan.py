"""Which layers tensor parallelism splits, and how: by the user's plan, or by that of a transformers model."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

from framework.distributed.backends.support.plan_check import PlanCheck
from framework.distributed.mesh import divisors
from framework.errors import SettingError, abridge, suggest
from framework.utils.sharded import local_part

# By transformers' names. The last is for a small layer between two split ones, such as a norm of each head.
_SUMMED = "replicated_with_grad_allreduce"
_SPLITS: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": lambda: ColwiseParallel(output_layouts=Replicate()),
    "rowwise_split_input": lambda: RowwiseParallel(input_layouts=Replicate()),
}
STYLES = (*_SPLITS, _SUMMED)
_KEY = "backend.tensor_parallel"


class TensorPlan:
    def __init__(self, model: nn.Module, given: Mapping[str, str], mesh: DeviceMesh) -> None:
        self._mesh, self._names = mesh, {module: name for name, module in model.named_modules()}
        self._styles = dict(_as_given(model, given) if given else _as_transformers_plans(model))
        if not set(self._styles.values()) & _SPLITS.keys():
            remedy = "Name its layers, as in backend.tensor_plan={up:colwise,down:rowwise}."
            raise SettingError(_KEY, f"the model has no plan of its own. {remedy}")
        self._check(model)
        self._is_checked = False
        self.check = PlanCheck(self._styles, self._names, mesh.get_group()) if given else None

    def apply(self, module: nn.Module) -> None:
        """Every rank has the same values, so each keeps its own part, and none is sent."""
        if style := _SPLITS.get(self._styles.get(module, "")):
            parallelize_module(module, self._mesh, style(), src_data_rank=None)

    def finish_backward(self, root: nn.Module) -> None:
        group = self._mesh.get_group()
        for module in (module for module, style in self._styles.items() if style == _SUMMED):
            for parameter in (own for own in module.parameters() if own.grad is not None):
                dist.all_reduce(local_part(parameter.grad), group=group)
        if not self._is_checked:
            self._is_checked = True
            self._refuse_partial_gradients(root, group)

    def _check(self, model: nn.Module) -> None:
        owners = [parameter for _, parameter in model.named_parameters(remove_duplicate=False)]
        shared = {parameter for parameter, count in Counter(owners).items() if count > 1}
        sizes = {}
        for module, style in ((module, style) for module, style in self._styles.items() if style != _SUMMED):
            name = self._names[module]
            if type(module).forward is not nn.Linear.forward or module.weight in shared:
                kind = "shares its weight" if isinstance(module, nn.Linear) else f"is a {type(module).__name__}"
                raise SettingError(_KEY, f"splits plain Linear layers, and {name} {kind}. Use another plan, or none.")
            sizes[f"the width of {name}"] = module.weight.shape[style.startswith("row")]  # type: ignore[index]
        heads = dict(_head_counts(model, self._styles))
        for what, size in (heads | sizes).items():
            if size % self._mesh.size():
                fitting = divisors(math.gcd(dist.get_world_size(), *heads.values(), *sizes.values()))
                message = f"is {self._mesh.size()}, and does not divide {what}, {size}."
                raise SettingError(_KEY, f"{message} On these workers, these would: {abridge(fitting)}.")

    def _refuse_partial_gradients(self, root: nn.Module, group: Any) -> None:
        """A whole layer inside a split stretch sees a part of the features, and would learn from that part alone."""
        split = {own for module, style in self._styles.items() if style != _SUMMED for own in module.parameters()}
        whole = {name: own.grad for name, own in root.named_parameters() if own not in split and own.grad is not None}
        if not whole:
            return
        norms = torch.stack([torch.linalg.vector_norm(local_part(gradient)).float() for gradient in whole.values()])
        dist.all_reduce(extremes := torch.stack([norms, -norms]), dist.ReduceOp.MAX, group)
        differs = (extremes.sum(0) > 1e-2 * extremes[0] + 1e-6 * extremes[0].max()).tolist()
        if odd := [name.removeprefix("model.") for name, own in zip(whole, differs, strict=True) if own]:
            raise SettingError(
                "backend.tensor_plan",
                f"the ranks get different gradients for {abridge(odd[::-1], 3)}, so the plan does not fit the model. "
                f"Follow each colwise layer by a rowwise one, and give a layer between them the style {_SUMMED}.",
            )


def _matching(root: nn.Module, pattern: str) -> list[nn.Module]:
    named = root.named_modules()
    return [module for name, module in named if name.count(".") == pattern.count(".") and fnmatchcase(name, pattern)]


def _as_given(model: nn.Module, plan: Mapping[str, str]) -> Iterator[tuple[nn.Module, str]]:
    for pattern, style in plan.items():
        if not (found := _matching(model, pattern)):
            advice = suggest(pattern, [name for name, _ in model.named_modules() if name])
            raise SettingError("backend.tensor_plan", f"no module matches '{pattern}'. {advice}")
        yield from ((module, style) for module in found)


def _as_transformers_plans(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Embeddings and the last layer stay whole, and are sharded like any other weight."""
    for part in _base_models(model):
        for pattern, style in (getattr(part.config, "base_model_tp_plan", None) or {}).items():
            for module in (own for own in _matching(part, pattern) if not isinstance(own, nn.Embedding)):
                if style not in STYLES:
                    message = f"the plan of {part.config.model_type} has the style '{style}', which is not supported."
                    raise SettingError(_KEY, f"{message} Give one of your own, in backend.tensor_plan.")
                yield module, style


def _base_models(model: nn.Module) -> list[Any]:
    return [part for part in model.modules() if hasattr(part, "base_model_prefix") and part.base_model is part]


def _head_counts(model: nn.Module, styles: Mapping[nn.Module, str]) -> Iterator[tuple[str, int]]:
    """Yield the numbers of heads in the models whose attention runs on a rank's own heads."""
    for part in _base_models(model):
        if any(
            styles.get(module) == "colwise" and re.search("att(n|ention)", name)
            for name, module in part.named_modules()
        ):
            for key, what in (("num_attention_heads", "attention"), ("num_key_value_heads", "key-value")):
                if count := getattr(part.config, key, None):
                    yield f"the number of {what} heads", count
