"""Optimizers inside another, as in SAM or Lookahead. torch's own state dict leaves them out."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer


def _inside(outer: Optimizer) -> dict[str, Optimizer]:
    """One that has a `state_dict` of its own sees to them itself."""
    own = vars(outer).items() if type(outer).state_dict is Optimizer.state_dict else ()
    return {name: value for name, value in own if isinstance(value, Optimizer)}


def state_dict(outer: Optimizer, names: Mapping[int, str]) -> dict[str, Any]:
    return {
        name: {names[id(parameter)]: values for parameter, values in inner.state.items() if id(parameter) in names}
        for name, inner in _inside(outer).items()
        if inner.state is not outer.state
    }


@contextmanager
def loading(outer: Optimizer, saved: Mapping[str, Any], names: Mapping[int, str]) -> Iterator[None]:
    """Around the outer one's `load_state_dict`, which replaces the groups and the state that they may share."""
    inside, groups, state = _inside(outer), outer.param_groups, outer.state
    sharing = {name for name, inner in inside.items() if inner.param_groups[0] is groups[0]}
    yield
    for name, inner in inside.items():
        if inner.state is state:
            inner.state = outer.state
        elif name in saved:
            known = [names.get(id(parameter)) for group in inner.param_groups for parameter in group["params"]]
            own = {index: saved[name][key] for index, key in enumerate(known) if key in saved[name]}
            inner.load_state_dict(inner.state_dict() | {"state": own})
        if name in sharing:
            inner.param_groups = outer.param_groups
