"""Finding a mark of the chat template that a model with a frozen last layer could never learn to generate."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from framework.errors import SettingError
from framework.tasks.language.models.base import language_model_in

# This is a share of a usual vector's length. The end mark of SmolLM2 lies 0.14 from any other, and that of T5 0.94.
_ALIKE = 0.02
_ROWS_AT_ONCE = 8192


@torch.no_grad()
def refuse_untrained_marks(model: nn.Module, info: Mapping[str, Any]) -> None:
    """A base model has never seen its template's marks, and gives them all the score of its other unused tokens."""
    marks, language_model = info.get("scored_marks"), language_model_in(model)
    if not marks or not language_model or not any(hasattr(layer, "lora_A") for layer in language_model.modules()):
        return
    network: Any = language_model.network
    head = network.get_output_embeddings()
    if head is None or any(parameter.requires_grad for parameter in head.parameters()):
        return
    numbers, pieces = torch.tensor(list(marks.values())), head.weight.split(_ROWS_AT_ONCE)
    distances = torch.cat([torch.cdist(head.weight[numbers].float(), rows.float()) for rows in pieces], 1)
    distances[torch.arange(len(numbers)), numbers] = torch.inf
    usual = torch.cat([rows.float().norm(dim=1) for rows in pieces]).median()
    for mark, nearest in zip(marks, distances.min(1).values, strict=True):
        if nearest < _ALIKE * usual:
            name = next(name for name, layer in network.named_modules() if layer is head).rpartition(".")[2]
            raise SettingError(
                "model.lora.modules_to_save",
                f"the answers hold {mark}, which this model was never trained to write: its last layer cannot tell it "
                "from other unused tokens, and adapters leave that layer frozen.\n"
                f"Set it to [{name}], start from the instruction-tuned model, or set dataset.template=transcript.",
            )
