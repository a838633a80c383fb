"""`model.quantize=nf4`: a pretrained network whose linear layers bitsandbytes holds in four bits.

transformers quantises each weight as it reads it, so the network is never whole in full precision. That happens on the
CPU, and the scales are not quantised a second time, so every worker and device gets the same bits.
"""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from framework.errors import SettingError, abridge
from framework.utils.imports import optional, require

Quantization = Literal["nf4"]
_KEY = "model.quantize"


def loading_options(kind: Any, config: Any, dtype: torch.dtype) -> dict[str, Any]:
    """Return what `from_pretrained` of the class `kind` needs, to load in four bits and compute in `dtype`."""
    require("bitsandbytes")
    with torch.device("meta"):
        outline = kind.from_config(config, trust_remote_code=False)
    if any(".experts." in name and own.dim() == 3 for name, own in outline.named_parameters()):
        message = f"bitsandbytes cannot quantise the experts of a {config.model_type}, which are most of its weights."
        raise SettingError(_KEY, f"{message} Set it to null.")
    settings = optional("transformers").BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    return {"quantization_config": settings, "device_map": {"": "cpu"}}


def finish_loading(network: Any, at_random: list[str]) -> None:
    """`at_random` names the weights that the checkpoint lacks."""
    layers = [name for name, own in network.named_modules() if isinstance(own, optional("bitsandbytes").nn.Linear4bit)]
    if lacking := [name for name in layers if f"{name}.weight" in at_random]:
        message = f"the checkpoint has no weights for {abridge(lacking, 3)}, and a layer in four bits cannot learn any."
        raise SettingError(_KEY, f"{message} Set it to null.")
    del network.config.quantization_config  # In a saved config, it would say that the files hold four bits.
    _keep_layout(network)


def is_quantized(tensor: Tensor) -> bool:
    return getattr(tensor, "quant_state", None) is not None


def quantized_layers(network: nn.Module) -> dict[str, Any]:
    return {name: own for name, own in network.named_modules() if any(map(is_quantized, own.parameters(False)))}


def count_weights(parameter: Any) -> int:
    """A byte holds two quantised weights."""
    return int((parameter.quant_state.shape if is_quantized(parameter) else parameter.shape).numel())


def compute_in_float32(network: Any) -> None:
    """Keep the four bits, and cast all else."""
    nn.Module.float(network)  # transformers' own method refuses a quantised network.
    _keep_layout(network)
    for layer in quantized_layers(network).values():
        layer.compute_dtype = layer.weight.quant_state.dtype = torch.float32


def dequantize(network: Any) -> None:
    """Put back ordinary layers, with the values that the four bits stand for."""
    for name, layer in quantized_layers(network).items():
        weight = optional("bitsandbytes.functional").dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        is_linear = layer.source_cls is nn.Linear  # Or it is GPT-2's Conv1D, whose weight is transposed.
        with torch.device("meta"):
            plain = nn.Linear(*reversed(weight.shape)) if is_linear else layer.source_cls(*weight.shape)
        plain.weight = nn.Parameter(weight if is_linear else weight.T.contiguous(), requires_grad=False)
        plain.bias = layer.bias
        network.set_submodule(name, plain)
    network.hf_quantizer.remove_quantization_config(network)
    network.is_loaded_in_4bit = False


def _keep_layout(network: nn.Module) -> None:
    """On some CPUs, an evaluation would repack each weight for a kernel that rounds to bf16 and has no gradient."""
    for layer in quantized_layers(network).values():
        layer.support_avx512bf16_for_cpu = False
