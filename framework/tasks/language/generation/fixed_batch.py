"""A batch of texts that grows by a token at a time, in tensors that keep their addresses."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from framework.tasks.language.generation.fixed_cache import FixedCache, PromptAttention, TokenAttention, put
from framework.tasks.language.generation.sampling import Chooser, Rules


class FixedBatch:
    """Prompts are padded on the left, so all rows write to one column. Its methods return the scores that they used."""

    def __init__(self, rows: int, columns: int, rules: Rules, device: torch.device) -> None:
        self.rules = rules
        self.tokens = torch.zeros(rows, columns, dtype=torch.long, device=device)
        self._starts, self._keys = self.tokens.new_zeros(rows, 1), self.tokens.new_zeros(rows)
        self._place = self.tokens.new_zeros(1)  # The column of the latest token.
        self._number = self.tokens.new_zeros(1)  # How many tokens each text has been given.
        self._columns = torch.arange(columns, device=device)
        self._cache = FixedCache(rows, columns)
        # Given a mask of four dimensions, the library makes none.
        self._unused = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device)
        self._chooser: Chooser | None = None

    def start(
        self, network: Any, inputs: Mapping[str, Tensor], is_padded: bool, keys: Tensor, generated: int, copies: int = 1
    ) -> Tensor:
        """Read the prompts, and generate each one's first token. `generated` counts the tokens of earlier rounds.

        Where each prompt stands in `copies` rows on end, it is read only once.
        """
        rows, width = inputs["input_ids"].shape
        self._cache.clear()
        self.tokens.zero_()[:rows, :width] = inputs["input_ids"]
        self._starts.fill_(width - 1)[:rows] = width - inputs["attention_mask"].sum(1, keepdim=True)
        self._keys[:rows] = keys
        self._place.fill_(width - 1)
        self._number.fill_(generated)
        is_text = self._is_text(rows, width)
        given = {name: value for name, value in inputs.items() if name != "input_ids" or "inputs_embeds" not in inputs}
        given["position_ids"] = (self._columns[:width] - self._starts[:rows]).clamp(min=0)
        given = {name: value[::copies] for name, value in given.items()}
        attend = PromptAttention(self._cache, is_text[::copies] if is_padded else None, copies)
        return self._next_token(network, given, attend, is_text)

    def advance(self, network: Any, rows: int, columns: int) -> Tensor:
        """Generate one more token in each of the first `rows`, whose texts lie within the first `columns`."""
        is_text = self._is_text(rows, columns)
        given = {"input_ids": self.tokens[:rows].index_select(1, self._place)}
        given["position_ids"] = self._place - self._starts[:rows]
        return self._next_token(network, given, TokenAttention(self._cache, is_text, self._place), is_text)

    def take_back(self) -> None:
        """Undo one `advance`."""
        self._place.sub_(1)
        self._number.sub_(1)

    def move_row(self, source: int, target: int) -> None:
        self._cache.move_row(source, target)
        for rows in (self.tokens, self._starts, self._keys):
            rows[target].copy_(rows[source])

    def _is_text(self, rows: int, columns: int) -> Tensor:
        return (self._columns[:columns] >= self._starts[:rows]) & (self._columns[:columns] <= self._place)

    def _next_token(self, network: Any, inputs: dict[str, Tensor], attend: Any, is_text: Tensor) -> Tensor:
        inputs = inputs | {"attention_mask": self._unused}
        scores: Tensor = network(**inputs, attend=attend, use_cache=False, logits_to_keep=1).logits[:, -1]
        rows, columns = is_text.shape
        if len(scores) < rows:
            scores = scores[:, None].expand(-1, rows // len(scores), -1).flatten(0, 1)
        self._chooser = self._chooser or Chooser(self.rules, scores.shape[1], scores.device)
        chosen = self._chooser(scores, self.tokens[:rows, :columns], is_text, self._keys[:rows], self._number)
        put(self.tokens[:rows], 1, self._place.add_(1), chosen)
        self._number.add_(1)
        return scores
