"""Retrieval, ranked over the whole split."""

from collections.abc import Sequence

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

_SCORES_AT_ONCE = 2**24


class RecallAtK:
    """Gives how often a right answer is among the first k, as `text_to_image@K`, `image_to_text@K` and their `mean`.

    An image counts once, however many texts it has. A wrong answer that ties with the right one comes before it.
    Without `image_ids`, each sample has an image of its own.

    Args:
        k: The ranks at which recall is measured.
    """

    higher_is_better = True
    output_key, target_key = ("image_embeds", "text_embeds"), "image_id"

    def __init__(self, k: Sequence[PositiveInt] = (1, 5, 10)) -> None:
        self._k = k
        self.reset()

    def reset(self) -> None:
        self._parts: list[tuple[Tensor, ...]] = []
        self._samples = 0

    def update(self, embeddings: tuple[Tensor, Tensor], image_ids: Tensor | None = None) -> None:
        first, self._samples = self._samples, self._samples + len(embeddings[0])
        ids = torch.arange(first, self._samples) if image_ids is None else image_ids
        self._parts.append((*(nn.functional.normalize(part.float(), dim=1) for part in embeddings), ids))

    def compute(self) -> dict[str, float]:
        images, texts, ids = map(torch.cat, zip(*self._parts, strict=True))
        distinct, owners = ids.unique(return_inverse=True)
        first = torch.full_like(distinct, len(ids)).scatter_reduce(0, owners, torch.arange(len(ids)), "amin")
        images = images[first]
        ranks = {
            "text_to_image": _ranks(texts, ids, images, distinct),
            "image_to_text": _ranks(images, distinct, texts, ids),
        }
        values = {f"{name}@{k}": float((found < k).double().mean()) for name, found in ranks.items() for k in self._k}
        return {"mean": sum(values.values()) / len(values)} | values


def _ranks(queries: Tensor, query_ids: Tensor, candidates: Tensor, candidate_ids: Tensor) -> Tensor:
    """Count, for each query, the wrong candidates that come before its best right one."""
    ranks, rows = [], max(1, _SCORES_AT_ONCE // len(candidates))
    for some, ids in zip(queries.split(rows), query_ids.split(rows), strict=True):
        scores, is_right = some @ candidates.T, ids[:, None] == candidate_ids
        best = scores.masked_fill(~is_right, -torch.inf).amax(1, keepdim=True)
        ranks.append((~(scores < best) & ~is_right).sum(1))
    return torch.cat(ranks)
