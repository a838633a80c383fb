"""Whether a class is one of Lockstep's models, or a user's subclass of one."""

import inspect
from typing import Any


def extends(target: Any, package: str = "framework.models") -> bool:
    """Whether `target` is a class of that package, or inherits from one."""
    kinds = target.__mro__ if inspect.isclass(target) else [target]
    return any(f"{getattr(kind, '__module__', '')}.".startswith(f"{package}.") for kind in kinds)
