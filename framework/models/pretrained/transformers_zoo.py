"""Building transformers' models: pretrained, or from a config alone, which is how a saved model comes back."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from framework.data.builder import Needs
from framework.errors import abridge, suggest
from framework.models.pretrained import four_bit
from framework.models.pretrained.sources import Source, note_source
from framework.utils.console import log
from framework.utils.imports import optional
from framework.utils.pretrained import fetching

# Keys that can name code to download and run. A saved model's config is not trusted with them.
_NAMING_CODE = ("auto_map", "attn_implementation", "experts_implementation", "quantization_config", "use_kernels")
_TAKING_WHOLE_MASKS = ("bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta", "t5")
_FROM_POSITION_ZERO = ("albert", "bart", "bert", "deberta", "deberta-v2", "distilbert", "electra", "gpt2", "modernbert")
_MASKED = -30_000  # Added to a score. Half precision holds it too.


def library() -> Any:
    return optional("transformers")


def make_config(name: str | None, settings: Mapping[str, Any] | None, defaults: Mapping[str, Any]) -> Any:
    """The config of `name` or, without one, of `defaults["model_type"]`; then changed by `settings`."""
    settings = _harmless(settings or {})
    if "transformers_version" in settings:  # A whole config, as `saved_config` gave it.
        return library().AutoConfig.for_model(**settings)
    if name:
        with fetching(name) as transformers:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    else:
        values = {key: value for key, value in defaults.items() if value is not None} | settings
        config = library().AutoConfig.for_model(values.pop("model_type"))
        settings = {key: value for key, value in values.items() if key in settings or hasattr(config, key)}
        if "vocab_size" in settings:  # The default's special tokens are numbers of another vocabulary.
            settings = {key: None for key in ("bos_token_id", "eos_token_id") if hasattr(config, key)} | settings
    for key, value in settings.items():
        if not hasattr(config, key):
            raise ValueError(f"config.{key}: {config.model_type} has no such setting. {suggest(key, config.to_dict())}")
        inner = getattr(config, key)
        setattr(config, key, type(inner)(**inner.to_dict() | value) if hasattr(inner, "to_dict") else value)
    return config


def derived_config(name: str | None, settings: Mapping[str, Any] | None, defaults: Mapping[str, Any]) -> Any:
    """Work as `make_config` does, but derive a new model's other settings, such as a head's size, from those given."""
    config = make_config(name, settings, defaults)
    if name or "transformers_version" in (settings or {}):
        return config
    given = {*defaults, *_harmless(settings or {}), "bos_token_id", "eos_token_id"} - {"model_type"}
    values = {config.attribute_map.get(key, key): getattr(config, key) for key in given if hasattr(config, key)}
    try:
        return type(config)(**values)
    except optional("huggingface_hub.errors").StrictDataclassError as error:
        raise ValueError(f"config: {' '.join(str(error).split())}") from None


def build(
    class_name: str,
    name: str | None,
    config: Any,
    pretrained: bool,
    dtype: torch.dtype = torch.float32,
    quantize: four_bit.Quantization | None = None,
) -> Any:
    kind = model_class(class_name)
    if quantize and not (name and pretrained):
        raise ValueError("quantize is for pretrained weights. Name some, or set it to null.")
    if not (name and pretrained):
        is_auto = hasattr(kind, "from_config")
        network = kind.from_config(config, trust_remote_code=False, dtype=dtype) if is_auto else kind(config)
        note_source(network.parameters(), None)
        return network
    method = (getattr(config, "quantization_config", None) or {}).get("quant_method")
    if method and (quantize or method == "bitsandbytes"):
        raise ValueError(f"{name} is quantised already. Name the model that it was made from, with quantize=nf4.")
    options = four_bit.loading_options(kind, config, dtype) if quantize else {}
    log.info(f"Loading the pretrained {name}")
    with fetching(name):
        network, report = kind.from_pretrained(
            name,
            config=config,
            dtype=dtype,
            trust_remote_code=False,
            use_kernels=False,  # On a GPU, the first eval() would download code, and round otherwise from then on.
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    if new := sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}):
        log.info(f"{name} has no fitting weights for {abridge(new, 4)}, which start at random.")
    if quantize:
        four_bit.finish_loading(network, new)
    note_source(network.parameters(), None)
    loaded = (parameter for key, parameter in network.named_parameters() if key not in new)
    note_source(loaded, Source("transformers", name))
    return network.train()


def model_class(name: str) -> Any:
    transformers = library()
    kind = getattr(transformers, name, None)
    if not name.startswith("AutoModel") and not (
        isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    ):
        kind = None
    if kind is None:
        raise ValueError(f"transformers has no model class '{name}'. {suggest(name, dir(transformers), shown=0)}")
    return kind


def saved_config(config: Any) -> dict[str, Any]:
    """The arguments that build the same network with no download."""
    return {"name": None, "config": _harmless(json.loads(config.to_json_string(use_diff=False)))}


def text_needs(name: str | None, settings: Mapping[str, Any] | None, defaults: Mapping[str, Any]) -> Needs:
    """Ask for the model's own tokenizer, and for no more tokens than it has positions for."""
    config = make_config(name, settings, defaults).get_text_config()
    # RoBERTa's positions begin at 2.
    most = (
        {"max_length": config.max_position_embeddings - 2} if getattr(config, "max_position_embeddings", 0) > 4 else {}
    )
    if most and config.model_type in _FROM_POSITION_ZERO:
        most["positions"] = config.max_position_embeddings
    return {"text": ({"tokenizer": name} if name else {}) | most}


def takes_whole_mask(config: Any) -> bool:
    return config.model_type in _TAKING_WHOLE_MASKS and not getattr(config, "is_decoder", False)


def attention_mask(network: Any, mask: Tensor) -> Tensor:
    """Given a mask of two dimensions, the library looks whether it masks anything, and so waits for the GPU."""
    if mask.is_cpu or not takes_whole_mask(network.config):
        return mask.long()  # As tokenizers give it. Some models subtract it from 1.
    return additive_mask(mask, network.dtype)


def additive_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn a mask of each text's tokens, or of its pairs of tokens, into numbers to add."""
    return (~mask.reshape(mask.shape[0], 1, -1, mask.shape[-1])).to(dtype) * _MASKED


def check_vocabulary(network: Any, vocab_size: int | None) -> None:
    known = network.config.get_text_config().vocab_size
    if vocab_size and vocab_size > known:
        raise ValueError(
            f"it knows {known:,} tokens, and the dataset's tokenizer has {vocab_size:,}. Use its own. If tokens were "
            f"added to that, call resize_token_embeddings({vocab_size}) on the model, and save it beside the tokenizer."
        )


def _harmless(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _harmless(value) if isinstance(value, Mapping) else value
        for key, value in settings.items()
        if not str(key).startswith("_") and key not in _NAMING_CODE
    }
