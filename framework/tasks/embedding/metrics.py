"""The metrics of embeddings. Each reports nothing for a split of the other kind, so validation may be of either."""

from collections.abc import Mapping, Sequence

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from framework.metrics.correlation import Spearman

_SCORES_AT_ONCE = 2**22
_ROUNDING = 1e-6  # Cosines that lie so close are tied, since the same tokens round otherwise in another micro-batch.


class PairSpearman:
    """Spearman's rank correlation between the scores of pairs of texts and the cosines of their embeddings."""

    higher_is_better = True
    output_key = "similarities"

    def __init__(self) -> None:
        self._spearman, self._has_scores = Spearman(), False

    def reset(self) -> None:
        self._spearman.reset()
        self._has_scores = False

    def update(self, similarities: Tensor, targets: Mapping[str, Tensor]) -> None:
        if "scores" in targets:
            self._spearman.update(similarities[:, 0], targets["scores"])
            self._has_scores = True

    def compute(self) -> float | dict[str, float]:
        return self._spearman.compute() if self._has_scores else {}


class _Retrieval:
    """Each distinct first text is a query, which ranks the split's distinct positives and negatives by their cosine."""

    higher_is_better = True
    output_key = ("embedding", "pairs")

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._queries: dict[int, Tensor] = {}
        self._passages: dict[int, Tensor] = {}
        self._right: dict[tuple[int, int], None] = {}

    def update(self, embeddings: tuple[Tensor, Tensor], targets: Mapping[str, Tensor]) -> None:
        if "scores" in targets:
            return
        for query, passages, (query_id, *ids) in zip(*embeddings, targets["text_ids"].tolist(), strict=True):
            self._right[query_id, ids[0]] = None
            self._queries.setdefault(query_id, query)
            for passage, number in zip(passages, ids, strict=True):
                if number and number not in self._passages:
                    self._passages[number] = passage.clone()

    def _ranks(self) -> list[list[int]]:
        """Return, for each query, the ranks of its positives from 1. A passage that ties with one comes before it."""
        passages = nn.functional.normalize(torch.stack(list(self._passages.values())).float(), dim=1)
        places, ids = {number: place for place, number in enumerate(self._passages)}, torch.tensor(list(self._passages))
        # Small tensors that outlived each table of scores would keep the allocator from reusing its room.
        ranks: dict[int, list[int]] = {query: [] for query in self._queries}
        pairs, rows = list(self._right), max(1, _SCORES_AT_ONCE // len(passages))
        for start in range(0, len(pairs), rows):
            some = pairs[start : start + rows]
            queries = nn.functional.normalize(torch.stack([self._queries[query] for query, _ in some]).float(), dim=1)
            scores, right = queries @ passages.T, torch.tensor([[places[passage]] for _, passage in some])
            is_before = ~(scores < scores.gather(1, right) - _ROUNDING)
            # A query's own text may be another row's passage, and is no answer to it.
            is_before &= ids != torch.tensor([[query] for query, _ in some])
            for (query, _), rank in zip(some, is_before.scatter_(1, right, True).sum(1).tolist(), strict=True):
                ranks[query].append(rank)
        return list(ranks.values())


class RetrievalRecall(_Retrieval):
    """The share of a query's positives that are among its first k passages, as `at_K`, averaged over the queries.

    Args:
        k: The ranks at which recall is measured.
    """

    def __init__(self, k: Sequence[PositiveInt] = (1, 5, 10)) -> None:
        super().__init__()
        self._k = k

    def compute(self) -> dict[str, float]:
        if not self._right:
            return {}
        ranks = self._ranks()
        return {f"at_{k}": sum(sum(n <= k for n in own) / len(own) for own in ranks) / len(ranks) for k in self._k}


class RetrievalMRR(_Retrieval):
    """The mean reciprocal rank: 1 divided by the rank of a query's first positive, averaged over the queries."""

    def compute(self) -> float | dict[str, float]:
        return sum(1 / min(own) for own in self._ranks()) / len(self._queries) if self._right else {}
