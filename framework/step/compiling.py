"""Compiling a transformer's layer once, for all its layers and all lengths."""

import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def repeated_layers(module: nn.Module) -> list[nn.Module]:
    """The members of each stack of like layers in it."""
    children = list(module.children())
    kinds = {(type(child), *(own.shape for own in child.parameters())) for child in children}
    is_stack = isinstance(module, nn.ModuleList) or (isinstance(module, nn.Sequential) and len(children) > 1)
    if is_stack and len(kinds) == 1 and next(children[0].children(), None) is not None:
        return children
    return [layer for child in children for layer in repeated_layers(child)]


def is_mostly_repeated_layers(model: nn.Module) -> bool:
    """Judge by the layers' share of the weights, leaving out embeddings and an output layer of their shape."""
    embeddings = {module.weight.shape for module in model.modules() if isinstance(module, nn.Embedding)}
    total = sum(parameter.numel() for parameter in model.parameters() if parameter.shape not in embeddings)
    return 2 * sum(own.numel() for layer in repeated_layers(model) for own in layer.parameters()) > total


def untimed_reductions() -> AbstractContextManager[Any]:
    """Keep the compiler from timing kernels that round differently in order to choose among them."""
    from torch._inductor import config

    patched: AbstractContextManager[Any] = config.patch(deterministic=True)
    return patched


@contextmanager
def compiled_layers(layers: list[nn.Module], first_shape: str) -> Iterator[None]:
    """Compile the layers for training. Torch tunes the kernels, and so their rounding, for the first shape it sees.

    So each start of a run must begin with the same batch, and may not take kernels that were tuned for another: neither
    from torch's cache on disk, whose key gets `first_shape`, nor from an earlier run in this process.
    """
    from torch._dynamo import config as dynamo_config  # The compiler's options have no public home.
    from torch.fx.experimental import _config as shapes_config

    fresh = types.FunctionType(_forward.__code__.replace(), _forward.__globals__)
    compiled = torch.compile(fresh, dynamic=True)
    with ExitStack() as undo:
        settings: list[tuple[Any, str, Any]] = [
            (torch.compiler.config, "cache_key_tag", torch.compiler.config.cache_key_tag + first_shape),
            (dynamo_config, "skip_nnmodule_hook_guards", False),  # A callback may add a hook later.
            (dynamo_config, "specialize_float", True),  # Or torch compiles twice, to find them constant.
            (shapes_config, "use_duck_shape", False),  # A length may equal a width by chance.
        ]
        for owner, name, value in settings:
            undo.enter_context(owner.patch(name, value))
        for layer in layers:
            if "forward" not in vars(layer):
                vars(layer)["forward"] = types.MethodType(_choosing(compiled), layer)
                undo.callback(vars(layer).pop, "forward")
        yield


def _forward(layer: nn.Module, *arguments: Any, **options: Any) -> Any:
    return type(layer).forward(layer, *arguments, **options)


def _choosing(compiled: Callable[..., Any]) -> Callable[..., Any]:
    def forward(layer: nn.Module, *arguments: Any, **options: Any) -> Any:
        states = arguments[0] if arguments else None
        if not (layer.training and torch.is_grad_enabled() and isinstance(states, Tensor)):
            return _forward(layer, *arguments, **options)
        if not states.requires_grad:
            if not any(parameter.requires_grad for parameter in layer.parameters()):
                return _forward(layer, *arguments, **options)
            states = states.detach().requires_grad_()  # Or the first layer under LoRA would be compiled on its own.
        return compiled(layer, states, *arguments[1:], **options)

    return forward
