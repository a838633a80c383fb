"""From a batch's scores to each row's next token, in fixed shapes and with no wait for the device.

A sampled token is the highest score after Gumbel noise, since rounding then changes it only at a near tie. The noise is
a hash of the row's key and the token's number, so it is the same in every batch and on every device.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

_GROUP = 256  # Tokens. A group is drawn and then a token in it, which takes far less noise than a number for each.


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_k: int | None
    top_p: float | None

    def draw(self, scores: Tensor, keys: Tensor, number: Tensor | int) -> Tensor:
        """The `number`th token of each row's text, with the shape (rows, 1)."""
        scores = self._likeliest(scores.float() / self.temperature)
        groups = nn.functional.pad(scores, (0, -scores.shape[1] % _GROUP), value=-math.inf).unflatten(1, (-1, _GROUP))
        of_tokens, of_groups = _gumbel(keys, number, _GROUP + groups.shape[1]).tensor_split([_GROUP], 1)
        group = (groups.logsumexp(2) + of_groups).argmax(1, keepdim=True)
        within = groups.gather(1, group[..., None].expand(-1, 1, _GROUP))[:, 0]
        return group * _GROUP + (within + of_tokens).argmax(1, keepdim=True)

    def _likeliest(self, scores: Tensor) -> Tensor:
        """Tokens that tie with the last one that is kept stay too, since devices sort them differently."""
        if not self.top_k and not self.top_p:
            return scores
        best = scores.topk(min(self.top_k or scores.shape[1], scores.shape[1])).values
        if self.top_p:
            shares = best.softmax(1)
            best = best.masked_fill(shares.cumsum(1) - shares >= self.top_p, math.inf)
        return scores.masked_fill(scores < best.amin(1, keepdim=True), -math.inf)


@dataclass(frozen=True)
class Rules:
    """Each of these rules has the meaning that it has for transformers' `generate`."""

    stop_ids: tuple[int, ...]
    suppressed: tuple[int, ...]
    min_new_tokens: int
    repetition_penalty: float
    no_repeat_ngram_size: int
    sampling: Sampling | None


class Chooser:
    def __init__(self, rules: Rules, vocabulary: int, device: torch.device) -> None:
        self.rules = rules
        self._is_stop, self._is_suppressed = (
            torch.isin(torch.arange(vocabulary), torch.tensor(ids, dtype=torch.long)).to(device)
            for ids in (rules.stop_ids, rules.suppressed)
        )

    def __call__(self, scores: Tensor, tokens: Tensor, is_text: Tensor, keys: Tensor, number: Tensor) -> Tensor:
        """`is_text` marks the `tokens` that a row has so far, which are adjacent. Gives the shape (rows, 1)."""
        rules = self.rules
        if (penalty := rules.repetition_penalty) != 1:
            scores = scores.float()
            lowered = torch.where(scores < 0, scores * penalty, scores / penalty)
            scores = torch.where(_among(tokens, is_text, scores.shape[1]), lowered, scores)
        if 0 < (size := rules.no_repeat_ngram_size) <= tokens.shape[1]:
            scores = scores.masked_fill(_repeats(tokens, is_text, size, scores.shape[1]), -math.inf)
        if rules.min_new_tokens:
            scores = scores.masked_fill(self._is_stop & (number < rules.min_new_tokens), -math.inf)
        if rules.suppressed:
            scores = scores.masked_fill(self._is_suppressed, -math.inf)
        return rules.sampling.draw(scores, keys, number) if rules.sampling else scores.argmax(1, keepdim=True)


def _among(tokens: Tensor, counts: Tensor, vocabulary: int) -> Tensor:
    """Mark, for each row, the tokens of the vocabulary that are among the row's `tokens` that count."""
    found = tokens.new_zeros(len(tokens), vocabulary + 1, dtype=torch.bool)
    return found.scatter_(1, tokens.masked_fill(~counts, vocabulary).clamp(max=vocabulary), True)[:, :-1]


def _repeats(tokens: Tensor, is_text: Tensor, size: int, vocabulary: int) -> Tensor:
    """The tokens that would complete an n-gram that the row already has."""
    end = (is_text * torch.arange(1, tokens.shape[1] + 1, device=tokens.device)).amax(1, keepdim=True)
    latest = tokens.gather(1, (end + torch.arange(1 - size, 0, device=tokens.device)).clamp(min=0))
    ngrams, is_whole = tokens.unfold(1, size, 1), is_text.unfold(1, size, 1).all(2)
    return _among(ngrams[..., -1], is_whole & (ngrams[..., :-1] == latest[:, None]).all(2), vocabulary)


def _gumbel(keys: Tensor, number: Tensor | int, count: int) -> Tensor:
    steps = torch.arange(1, count + 1, device=keys.device) + number * count
    bits = _mix(keys[:, None] + steps * _signed(0x9E3779B97F4A7C15))
    # Single precision is too coarse near 1, where the draws of the rare tokens win.
    uniform = (_shifted(bits, 12).double() + 0.5) / 2**52
    return -(-uniform.log()).log().float()


def _mix(values: Tensor) -> Tensor:
    """`seeding.mix` for a device, whose integers of 64 bits have a sign."""
    values = (values ^ _shifted(values, 30)) * _signed(0xBF58476D1CE4E5B9)
    values = (values ^ _shifted(values, 27)) * _signed(0x94D049BB133111EB)
    return values ^ _shifted(values, 31)


def _shifted(values: Tensor, bits: int) -> Tensor:
    return (values >> bits) & (2 ** (64 - bits) - 1)


def _signed(value: int) -> int:
    return value - 2**64
