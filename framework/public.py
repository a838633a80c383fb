"""Every public name, in one place. Saved configs hold these paths for good; all other paths may change."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

# Public module -> name -> the module that defines it.
PUBLIC: dict[str, dict[str, str]] = {
    "framework": {
        "train": "framework.launchers.start",
        "sweep": "framework.sweeps.entry",
        "Uniform": "framework.sweeps.grid",
        "LogUniform": "framework.sweeps.grid",
        "Choice": "framework.sweeps.grid",
        "Result": "framework.records.result",
        "DatasetBuilder": "framework.data.builder",
        "InMemory": "framework.data.in_memory",
        "download": "framework.data.downloads",
        "RunState": "framework.training.callbacks",
        "LockstepError": "framework.errors",
        "ConfigError": "framework.errors",
        "DataError": "framework.errors",
        "RunFailed": "framework.errors",
        "Interrupted": "framework.errors",
    },
    "framework.data": {
        "Digits": "framework.data.digits",
        "FashionMNIST": "framework.data.fashion_mnist",
        "ImageFolder": "framework.data.image_folder",
    },
    "framework.models": {
        "MLP": "framework.models.small",
        "ConvNet": "framework.models.small",
        "TorchvisionClassifier": "framework.models.torchvision_classifier",
    },
    "framework.losses": {"CrossEntropy": "framework.losses", "ModelLoss": "framework.losses"},
    "framework.metrics": {"Accuracy": "framework.metrics"},
    "framework.optim": {"WarmupDecay": "framework.optim"},
    "framework.training": {
        "EMA": "framework.training.averaging",
        "TensorBoard": "framework.training.tensorboard",
        "Profiler": "framework.training.profiler",
    },
    "framework.distributed": {
        "auto": "framework.distributed.backends.auto",
        "Single": "framework.distributed.backends.single",
        "DDP": "framework.distributed.backends.ddp",
        "FSDP": "framework.distributed.backends.fsdp",
    },
    "framework.launchers": {
        "Local": "framework.launchers.local",
        "Static": "framework.launchers.static",
        "Elastic": "framework.launchers.elastic",
    },
}


def lazy_exports(package: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, which import a public name only when it is used."""
    names = PUBLIC[package]

    def find(name: str) -> Any:
        if name in names:
            return getattr(import_module(names[name]), name)
        if f"{package}.{name}" in PUBLIC:
            return import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find, lambda: sorted(names)
