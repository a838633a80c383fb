"""The losses of embeddings, over all samples of an update, whichever rank and micro-batch has them."""

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from framework.contracts import Batch, Output
from framework.errors import entry
from framework.losses.gradient_cache import Pairs, WholeUpdateLoss


class EmbeddingLoss(WholeUpdateLoss):
    """Makes each text pick its positive out of all passages of the update or, with scores, order the pairs by them.

    These are sentence-transformers' `MultipleNegativesRankingLoss` and `CoSENTLoss`. No copy of a right answer counts
    as a wrong one, and a passage that the update holds several times counts once.

    Args:
        scale: The number by which cosines are multiplied, which is the inverse of a temperature.
    """

    graph_safe = True

    def __init__(self, scale: PositiveFloat = 20.0) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, output: Output, batch: Batch) -> Tensor:
        ids, scores = batch["targets"]["text_ids"], batch["targets"].get("scores")
        if scores is None:
            vectors = torch.cat([entry(output, "embedding", "output")[:, None], entry(output, "pairs", "output")], 1)
            rows = nn.functional.normalize(vectors.float(), dim=2).flatten(1)
        else:
            rows, ids = torch.stack([entry(output, "similarities", "output")[:, 0].float(), scores], 1), ids[:, :1]
        # The marks are the first text's id, a 1, and the ids of the passages, of which a scored pair has none.
        return self.over_update(Pairs(rows, torch.cat([ids[:, :1], torch.ones_like(ids[:, :1]), ids[:, 1:]], 1)))

    def compare(self, own: Pairs, everyone: Pairs, *learned: Tensor) -> Tensor:
        with torch.autocast(own.rows.device.type, enabled=False):
            return self._cosent(everyone) * len(own.rows) if own.marks.shape[1] == 2 else self._in_batch(own, everyone)

    def _in_batch(self, own: Pairs, everyone: Pairs) -> Tensor:
        places = own.marks.shape[1] - 1
        vectors, passages = (pairs.rows.unflatten(1, (places, -1)) for pairs in (own, everyone))
        anchors, ids = vectors[:, 0] * self.scale, everyone.marks[:, 2:].flatten()
        right = (anchors * vectors[:, 1]).sum(1, keepdim=True)
        # Copies share one passage's weight. Dropping all but the first would depend on how the update is cut.
        scores = anchors @ passages[:, 1:].flatten(0, 1).T - _count_in(ids, ids).float().log()
        known = _pair_ids(everyone.marks[:, 0], everyone.marks[:, 2])
        is_no_negative = (
            (_count_in(known, _pair_ids(own.marks[:, :1], ids)) > 0) | (ids == own.marks[:, :1]) | (ids == 0)
        )
        scores = torch.cat([right, scores.masked_fill(is_no_negative, -torch.inf)], 1)
        return -scores.log_softmax(1)[:, 0].sum()

    def _cosent(self, everyone: Pairs) -> Tensor:
        """The update has one such loss, which each of its samples counts (Huang et al., 2024)."""
        # From the highest score down, with padding last, a running sum covers all that should lie above a pair.
        keys, order = (-everyone.rows[:, 1].detach()).masked_fill(~everyone.is_sample, torch.inf).sort(stable=True)
        cosines, higher = everyone.rows[:, 0].index_select(0, order) * self.scale, torch.searchsorted(keys, keys)
        gaps = cosines + (-cosines).logcumsumexp(0).index_select(0, (higher - 1).clamp(min=0))
        return nn.functional.pad(gaps.masked_fill((higher == 0) | keys.isinf(), -torch.inf), (1, 0)).logsumexp(0)


def _pair_ids(anchors: Tensor, passages: Tensor) -> Tensor:
    return (anchors // 2).bitwise_xor(passages)


def _count_in(known: Tensor, values: Tensor) -> Tensor:
    """Count how often each value is among `known`, with no table of all against all and no wait for the device."""
    ordered, values = known.sort().values, values.contiguous()
    return torch.searchsorted(ordered, values, right=True) - torch.searchsorted(ordered, values)
