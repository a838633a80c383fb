"""Which layer each parameter belongs to, for `parameter_groups.layer_decay`."""

from collections.abc import Iterator
from itertools import count

from torch import nn


def depths_below_top(model: nn.Module) -> dict[nn.Parameter, int]:
    """0 for a head, 1 for the last block, and so on down to the embeddings. Each encoder is counted by itself."""
    encoders = [part for name, part in model.named_children() if name.endswith("_encoder")]
    depths: dict[nn.Parameter, int] = {}
    for part in encoders or [model]:
        layers = _layers_of_timm(part) or _layers_by_blocks(part) or _layers_by_weights(part, has_head=not encoders)
        top = max(layers.values(), default=0) + 1
        depths |= {parameter: top - layer for parameter, layer in layers.items()}
    return depths


def _layers_of_timm(root: nn.Module) -> dict[nn.Parameter, int]:
    """Its models say themselves how they are divided."""
    network = next((module for module in root.modules() if hasattr(module, "group_matcher")), None)
    if network is None:
        return {}
    from timm.models import group_parameters

    layers = group_parameters(network, network.group_matcher(coarse=False), reverse=True)  # type: ignore[operator]
    classifier = network.get_classifier()  # type: ignore[operator]
    head = set(classifier.parameters()) if isinstance(classifier, nn.Module) else set()
    own = {parameter: layers[name] for name, parameter in network.named_parameters() if name in layers}
    top = min((layer for parameter, layer in own.items() if parameter in head), default=None)
    return {parameter: layer for parameter, layer in own.items() if top is None or layer < top}


def _layers_by_blocks(root: nn.Module) -> dict[nn.Parameter, int]:
    """What comes before the first block is layer 0. What follows a block joins it; after the last, only a norm does."""
    blocks = list(_blocks_in(root))
    numbers = {parameter: number for number, block in enumerate(blocks, 1) for parameter in block.parameters()}
    layers, layer, in_head = dict[nn.Parameter, int](), 0, False
    for module in root.modules() if blocks else ():
        for parameter in module.parameters(recurse=False):
            layer = numbers.get(parameter, layer)
            in_head |= layer == len(blocks) and parameter not in numbers and "Norm" not in type(module).__name__
            if not in_head:
                layers.setdefault(parameter, layer)
    return layers


def _blocks_in(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists that repeat one kind of module, itself made of others."""
    members = [child for child in module.children() if next(child.parameters(), None) is not None]
    repeats = len(members) > 1 and len(set(map(type, members))) == 1 and next(members[0].children(), None) is not None
    if isinstance(module, nn.ModuleList | nn.Sequential) and repeats:
        yield from members
    else:
        for member in members:
            yield from _blocks_in(member)


def _layers_by_weights(root: nn.Module, has_head: bool) -> dict[nn.Parameter, int]:
    """In a model without blocks, each matrix or kernel begins a layer."""
    layers, numbers, layer = {}, count(), 0
    for parameter in root.parameters():
        layers[parameter] = layer = next(numbers) if parameter.dim() > 1 else layer
    return {parameter: own for parameter, own in layers.items() if own < layer or not has_head}
